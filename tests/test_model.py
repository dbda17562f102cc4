"""`tw.compile` and calls to a `Model`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.ir.node import placeholder
from tests.frontends.onnx.text import ints, normal, parse

TABLE = normal(11, 3)
PROTO = parse(
    """(int64[batch, length] ids, float[batch, length] mask)
        => (float[batch, length, width] rows, float[batch, ?] total) {
        found = Gather(table, ids)  wide = Unsqueeze(mask, last)  rows = Mul(found, wide)
        total = ReduceSum<keepdims=0>(rows, middle) }""",
    table=TABLE,
    last=ints(-1),
    middle=ints(1),
)
IDS, MASK = ints(3, 1, 4, 1, 5, 9, 2, 6, 5, 3).reshape(2, 5), normal(2, 5)
ROWS = TABLE[IDS] * MASK[..., None]


@pytest.fixture(scope="module")
def model():
    return tw.compile(PROTO)


def test_inputs_and_outputs_are_described(model):
    assert [(x.name, x.dtype, x.shape) for x in (*model.inputs, *model.outputs)] == [
        ("ids", np.int64, ("batch", "length")),
        ("mask", np.float32, ("batch", "length")),
        ("rows", np.float32, ("batch", "length", 3)),
        ("total", np.float32, ("batch", 3)),
    ]


def test_calls_by_position_by_name_and_by_dict(model):
    results = model.run({"mask": MASK, "ids": IDS})
    assert list(results) == ["rows", "total"]
    for rows, total in (results.values(), model(IDS, MASK), model(IDS, mask=MASK)):
        np.testing.assert_array_equal(rows, ROWS)
        np.testing.assert_allclose(total, ROWS.sum(1), rtol=1e-5)


def test_a_path_and_bytes_compile_alike(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(PROTO.SerializeToString())
    for source in (path, str(path), path.read_bytes()):
        np.testing.assert_array_equal(tw.compile(source)(IDS, MASK)[0], ROWS)


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        np.asfortranarray,
        np.ndarray.tolist,
    ],
)
def test_any_layout_gives_the_same_result(model, disguise):
    np.testing.assert_array_equal(model(disguise(IDS), disguise(MASK))[0], ROWS, strict=True)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"ids": IDS}, "'mask' is missing"),
        ({"ids": IDS, "masks": MASK}, "no input 'masks'. Did you mean 'mask'"),
        ({"ids": IDS[0], "mask": MASK}, r"takes \(batch, length\). Add a batch axis: ids\[None\]"),
        ({"ids": IDS, "mask": MASK.astype(float)}, "float64, but the model takes float32"),
        ({"ids": (IDS + 0.5).tolist(), "mask": MASK}, "float64, but the model takes int64"),
        ({"ids": None, "mask": MASK}, "must be an array of int64, not NoneType"),
        ({"ids": [[1], [2, 3]], "mask": MASK}, "'ids' cannot be read as an array"),
        ({"ids": IDS, "mask": MASK[:, 1:]}, "size length: it is 5 in 'ids'.* 4 in 'mask'"),
        ({"ids": IDS, "mask": MASK[:1]}, "size batch: it is 2 in 'ids'.* 1 in 'mask'"),
        ({"ids": IDS + 2, "mask": MASK}, "out of range"),
        ([IDS, MASK], "must be a dict"),
    ],
)
def test_a_wrong_call_names_its_cause_and_leaves_the_model_usable(model, feeds, message):
    with pytest.raises(tw.InputError, match=message):
        model.run(feeds)
    np.testing.assert_array_equal(model(IDS, MASK)[0], ROWS)


def test_arguments_cannot_be_too_many_or_given_twice(model):
    with pytest.raises(tw.InputError, match="takes 2 inputs, but got 3"):
        model(IDS, MASK, MASK)
    with pytest.raises(tw.InputError, match="both by position and by name"):
        model(IDS, ids=IDS)


def test_an_initializer_that_is_also_an_input_may_be_replaced():
    model = tw.compile(parse("(float[3] x, float[3] w) => (y) { y = Sub(x, w) }", w=normal(3)))
    ones = np.ones(3, np.float32)
    assert [x.name for x in model.inputs] == ["x"]
    np.testing.assert_array_equal(model(ones, w=ones * 3), ones * -2)
    np.testing.assert_array_equal(model(ones), 1 - normal(3))


def test_outputs_never_share_memory():
    proto = parse("(float[3] x) => (x, w, a, b) { a = Neg(x)  b = Identity(a) }", w=normal(3))
    model, x = tw.compile(proto), normal(3) + 1
    for output in model(x):
        output += 1
    for found, wanted in zip(model(x), (normal(3) + 1, normal(3), -x, -x), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_threads_share_the_plans_that_are_made_on_demand():
    model = tw.compile(parse("(float[2, n] x, int64[1] axis) => (y) { y = ReduceMin(x, axis) }"))

    def call(n):
        x = normal(2, n + 1)
        return np.array_equal(model(x, ints(n % 2)), x.min(n % 2, keepdims=True))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(call, range(60)))


def test_a_graph_compiles_like_a_file():
    x = placeholder("x", np.float32, ["rows", 3])
    model = tw.compile(tw.Graph([x], {"y": x * 2}), shapes={"x": (9, 3)})
    assert model.outputs[0].shape == ("rows", 3)
    np.testing.assert_array_equal(model(x=TABLE), TABLE * 2)
    with pytest.raises(tw.InputError, match=r"takes \(rows, 3\)"):
        model(MASK)


def test_shape_hints_scale_the_report():
    def moved(report):
        return sum(kernel.bytes_moved for kernel in report.kernels)

    small, large = (tw.compile(PROTO, shapes={"ids": (n, 5)}) for n in (2, 2000))
    assert moved(large.report()) > 100 * moved(small.report())
    assert moved(large.report({"ids": IDS, "mask": MASK})) < moved(large.report()) / 100
    for hints in ({"idz": (1, 2)}, {"ids": (3,)}, {"ids": (-1, 2)}, [(1, 2)]):
        with pytest.raises(tw.InputError):
            tw.compile(PROTO, shapes=hints)


def test_verify_and_profile_take_what_run_takes(model):
    feeds = {"ids": IDS.tolist(), "mask": MASK}
    assert model.verify(feeds).ok
    assert len(model.profile(feeds).kernels) == len(model.report().kernels)


def test_the_public_modules_load_without_onnx():
    script = "import sys, tensorweld.model, tensorweld.onnx; sys.exit('onnx' in sys.modules)"
    root = tw.__path__[0] + "/.."
    assert subprocess.run([sys.executable, "-c", script], cwd=root).returncode == 0
