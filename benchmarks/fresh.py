"""Jobs that are measured in a new process, imports included: `JOB OUTPUT.npz ARGUMENT ...`.

Nothing heavy is imported at the top, so that each job pays for just what its engine needs.
"""

import re
import sys
import time
from pathlib import Path


def _feeds(path):
    import numpy as np

    with np.load(path) as arrays:
        return dict(arrays)


def peer_model(engine, model, feeds):
    from benchmarks import onnx_engines

    outputs = getattr(onnx_engines, engine)(model, _feeds(feeds))()
    return list(outputs.values()) if engine == "openvino" else outputs


def compiled_model(model, feeds):
    import tensorweld as tw

    return list(tw.compile(model).run(_feeds(feeds)).values())


def saved_model(model, feeds):
    import tensorweld as tw

    return list(tw.load(model, trust=True).run(_feeds(feeds)).values())


def one_kernel(engine):
    import numpy as np

    from benchmarks import array_engines
    from benchmarks.groups.arrays import relu_add

    x = np.linspace(-1, 1, 1024, dtype=np.float32)
    return [getattr(array_engines, engine)(relu_add, [x, x * x])()]


def long_chain(nodes):
    import numpy as np

    import tensorweld as tw

    def chain(x, y):
        # Two nodes a step. It settles on one value, so chains of any length can be compared.
        for _ in range(int(nodes) // 2):
            x = x * y + y
        return x

    x = np.linspace(-0.5, 0.5, 1000, dtype=np.float32)
    return [tw.jit(chain)(x, x)]


def many_rows(rows):
    import numpy as np

    import tensorweld as tw
    from benchmarks.groups.arrays import softmax

    x = np.tile(np.linspace(-3, 3, 1024, dtype=np.float32), (int(rows), 1))
    return [tw.jit(softmax)(x)[-1]]


def loop_kernel(name, engine):
    from benchmarks.loops.cases import CASES

    return CASES[name].call(engine)()


def generation(engine, model, length):
    from benchmarks.language.engines import ENGINES, counting_prompt

    return [list(ENGINES[engine](Path(model)).tokens(counting_prompt(int(length))))]


def main(job, output, *arguments):
    start = time.perf_counter()
    outputs = globals()[job](*arguments)
    seconds = time.perf_counter() - start
    # Not ru_maxrss, which starts from the parent's figure.
    kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    import numpy as np

    np.savez(output, *outputs, s=seconds, MB=kilobytes * 1024 / 1e6)


if __name__ == "__main__":
    main(*sys.argv[1:])
