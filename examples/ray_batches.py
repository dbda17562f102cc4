"""Batch inference with Ray Data: `python examples/ray_batches.py [MODEL.onnx]`.

The model is compiled once and pickled to the actors, each held to its share of the cores. It
must take one float array of rows. Without a file, a small built-in network is used.
"""

import argparse
import os
import pickle
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np

import tensorweld as tw


class Scorer:
    def __init__(self, pickled: bytes) -> None:
        # An actor on another kind of processor compiles the model again here.
        self.model = pickle.loads(pickled)

    def __call__(self, batch: dict) -> dict:
        return self.model.run({self.model.inputs[0].name: batch["data"]})


def score(model: tw.Model, rows: np.ndarray, actors: int, cores_each: int) -> np.ndarray:
    """The model's first output for each row, in order."""
    import ray.data

    ray.data.DataContext.get_current().execution_options.preserve_order = True
    scored = ray.data.from_numpy(np.array_split(rows, 4 * actors)).map_batches(
        Scorer,
        fn_constructor_args=(pickle.dumps(model),),
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_cpus=cores_each,
        # Ray counts cores but does not confine an actor to them, so the pool must be told.
        runtime_env={"env_vars": {"TENSORWELD_NUM_THREADS": str(cores_each)}},
    )
    return np.concatenate([batch[model.outputs[0].name] for batch in scored.iter_batches()])


@contextmanager
def local_cluster(workers: int, cores_each: int):
    """Worker nodes on this machine, which find each other on loopback and report to nobody."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray.cluster_utils

    small = {"object_store_memory": 200 << 20}
    # Even with usage statistics off, Ray's API server asks the clouds' metadata services where
    # it is running. Batch inference does not need that server.
    with mock.patch("ray._private.node.Node.start_api_server"):
        cluster = ray.cluster_utils.Cluster(True, head_node_args={"num_cpus": 0, **small})
    try:
        for _ in range(workers):
            cluster.add_node(num_cpus=cores_each, **small)
        ray.init(cluster.address)
        yield
    finally:
        ray.shutdown()
        cluster.shutdown()


def small_network() -> tw.Model:
    from onnx import numpy_helper, parser

    network = parser.parse_model("""<ir_version: 10, opset_import: ["": 17]>
        network (float[batch, 16] features) => (float[batch, 3] scores) {
            logits = MatMul(features, weights)
            scores = Softmax(logits)
        }""")
    weights = np.cos(np.arange(48, dtype=np.float32)).reshape(16, 3)
    network.graph.initializer.append(numpy_helper.from_array(weights, "weights"))
    return tw.compile(network)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--cores-each", type=int, default=1)
    arguments = parser.parse_args()

    model = tw.compile(arguments.model) if arguments.model else small_network()
    [spec] = model.inputs
    rows = np.random.default_rng(0).normal(size=(1000, *spec.shape[1:])).astype(spec.dtype)
    shares = arguments.actors, arguments.cores_each
    # Ray joins the cluster that RAY_ADDRESS names by itself.
    with nullcontext() if "RAY_ADDRESS" in os.environ else local_cluster(*shares):
        scores = score(model, rows, *shares)
    print(f"{len(scores)} rows, the same as on this machine: {np.array_equal(scores, model(rows))}")


if __name__ == "__main__":
    main()
