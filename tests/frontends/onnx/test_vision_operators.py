"""Convolution, pooling, resizing and sampling operators, at random, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tensorweld as tw
from tests.ops.spatial import ints, seeds


def model_of(op, feeds, constants=(), outputs=1, opset=19, open_axes=(), **attrs):
    """One node. Its inputs are `feeds`, and then `constants`, of which None is left out."""
    names = [f"x{n}" for n in range(len(feeds))]
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [f"s{a}" if a in open_axes and name == "x0" else n for a, n in enumerate(array.shape)],
        )
        for name, array in zip(names, feeds, strict=True)
    ]
    given = {f"c{n}": array for n, array in enumerate(constants) if array is not None}
    names += [f"c{n}" if array is not None else "" for n, array in enumerate(constants)]
    results = [f"y{n}" for n in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, **attrs)],
        op,
        inputs,
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(array, name) for name, array in given.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    return model.SerializeToString(), {f"x{n}": array for n, array in enumerate(feeds)}


def assert_matches_peer(*args, **kwargs):
    model, feeds = model_of(*args, **kwargs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    expected = onnxruntime.InferenceSession(model, options).run(None, feeds)
    for result, wanted in zip(tw.compile(model).run(feeds).values(), expected, strict=True):
        np.testing.assert_allclose(result, wanted, 1e-4, 1e-4, strict=True, err_msg=str(kwargs))


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def random_windows(rng, seed):
    rank = seed % 3 + 1
    kernel = ints(rng, 2, 4, rank)
    attrs = {"kernel_shape": kernel, "strides": ints(rng, 1, 2, rank)}
    attrs["open_axes"] = (0, 2) if seed % 2 else ()
    if auto_pad := [None, "SAME_UPPER", None, "SAME_LOWER", "VALID"][seed % 5]:
        attrs["auto_pad"] = auto_pad
    else:
        attrs |= {"pads": ints(rng, 0, 1, 2 * rank), "dilations": ints(rng, 1, 2, rank)}
    return normal(rng, 2, 6, *ints(rng, 7, 10, rank)), kernel, attrs


@pytest.mark.parametrize("seed", seeds(2, 15))
def test_convolutions(seed):
    rng = np.random.default_rng(seed)
    x, kernel, attrs = random_windows(rng, seed)
    group = int(rng.choice([1, 2, 6]))
    weights = [normal(rng, 12, 6 // group, *kernel), normal(rng, 12)]
    assert_matches_peer("Conv", [x], weights, group=group, **attrs)
    if seed % 5 == 2:
        reach = zip(x.shape[2:], kernel, attrs["strides"], attrs["dilations"], strict=True)
        attrs["output_shape"] = [(n - 1) * s + (k - 1) * d - seed % 3 for n, k, s, d in reach]
        del attrs["pads"]
    weights = [normal(rng, 6, 3, *kernel), normal(rng, 3 * group)]
    assert_matches_peer("ConvTranspose", [x], weights, group=group, **attrs)


@pytest.mark.parametrize("seed", seeds(2, 15))
def test_pools(seed):
    rng = np.random.default_rng(seed)
    x, _, attrs = random_windows(rng, seed)
    attrs["ceil_mode"] = int(rng.integers(2))
    assert_matches_peer("MaxPool", [x], outputs=2, storage_order=int(rng.integers(2)), **attrs)
    assert_matches_peer("LpPool", [x], p=seed % 3 + 1, **attrs)
    if counted := int(rng.integers(2)):
        attrs.pop("dilations", None)
    assert_matches_peer("AveragePool", [x], count_include_pad=counted, **attrs)


def test_an_average_that_onnx_and_its_runtime_disagree_on_is_refused():
    attrs = {"kernel_shape": [3], "strides": [2], "dilations": [2], "count_include_pad": 1}
    model, _ = model_of("AveragePool", [np.ones((1, 1, 6), np.float32)], ceil_mode=1, **attrs)
    with pytest.raises(tw.UnsupportedError, match="count_include_pad"):
        tw.compile(model)


TRANSFORMS = [
    *("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"),
    *("half_pixel_symmetric", "tf_crop_and_resize"),
]


@pytest.mark.parametrize("seed", seeds(6, 54))
def test_resize(seed):
    rng = np.random.default_rng(seed)
    x = normal(rng, 2, 3, *ints(rng, 5, 17, 2))
    mode = ["nearest", "linear", "cubic"][(seed + seed // 6) % 3]
    attrs = {"mode": mode, "coordinate_transformation_mode": TRANSFORMS[seed % 6]}
    roi = np.float32([0, 0, 0.13, -0.21, 1, 1, 0.87, 1.1]) if seed % 6 == 5 else None
    if mode == "nearest":
        attrs["nearest_mode"] = rng.choice(
            ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
        )
    else:
        attrs["antialias"] = int(seed % 6 == 0 and rng.integers(2))
        attrs["exclude_outside"] = int(attrs["antialias"] or (mode == "cubic" and rng.integers(2)))
    targets = [None, np.int64([2, 3, *ints(rng, 2, 25, 2)])]
    if rng.integers(2):
        targets = [np.float32([1, 1, *rng.choice([0.5, 0.7, 1.5, 2, 3], 2)])]
    open_axes = (0, 2, 3) if rng.integers(2) else ()
    assert_matches_peer("Resize", [x], [roi, *targets], open_axes=open_axes, **attrs)


@pytest.mark.parametrize(
    ("op", "opset", "mode", "scales"),
    [("Upsample", 9, "linear", (2, 1.5)), ("Resize", 10, "nearest", (0.6, 2.5))],
)
def test_resize_before_opset_11(op, opset, mode, scales):
    x = normal(np.random.default_rng(0), 2, 3, 7, 5)
    assert_matches_peer(op, [x], [np.float32([1, 1, *scales])], opset=opset, mode=mode)


@pytest.mark.parametrize("seed", seeds(1, 8))
def test_regions(seed):
    rng = np.random.default_rng(seed)
    x, images = normal(rng, 2, 3, 13, 17), rng.integers(0, 2, 5)
    corners = rng.uniform(-4, 20, (5, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.2, 24, (5, 2))]).astype(np.float32)
    assert_matches_peer(
        *("RoiAlign", [x, boxes, images]),
        output_height=3,
        output_width=2,
        spatial_scale=0.7,
        mode=["avg", "max"][seed // 4],
        sampling_ratio=seed % 2 * 2,
        coordinate_transformation_mode=["half_pixel", "output_half_pixel"][seed // 2 % 2],
    )
    numbered = np.column_stack([images, boxes]).astype(np.float32)
    assert_matches_peer("MaxRoiPool", [x, numbered], pooled_shape=(3, 2), spatial_scale=0.7)


@pytest.mark.parametrize("seed", seeds(0, 18))
def test_grid_sample(seed):
    rng = np.random.default_rng(seed)
    assert_matches_peer(
        *("GridSample", [normal(rng, 2, 3, 5, 7), normal(rng, 2, 4, 9, 2)]),
        mode=["bilinear", "nearest", "bicubic"][seed % 3],
        padding_mode=["zeros", "border", "reflection"][seed // 3 % 3],
        align_corners=seed // 9,
    )


def test_a_deformable_convolution():
    rng = np.random.default_rng(0)
    shapes = (2, 6, 7, 9), (4, 3, 3, 2), (2, 36, 4, 8), (4,), (2, 18, 4, 8)
    feeds = [normal(rng, *shape) for shape in shapes]
    attrs = {"strides": (2, 1), "pads": (1, 0, 1, 1), "dilations": (1, 2)}
    assert_matches_peer("DeformConv", feeds, group=2, offset_group=3, **attrs)


def test_rare_operators():
    rng = np.random.default_rng(0)
    x = normal(rng, 2, 7, 3, 5)
    assert_matches_peer("LRN", [x], size=3, alpha=0.3, beta=0.6)
    assert_matches_peer("GlobalLpPool", [x], p=3)
    geometry = [np.int64([5, 7]), np.int64([2, 3])]
    attrs = {"strides": (1, 2), "pads": (1, 0, 0, 1), "dilations": (2, 1)}
    assert_matches_peer("Col2Im", [normal(rng, 2, 18, 12)], geometry, **attrs)


def test_a_kernel_that_outgrows_a_symbolic_input_fails_at_the_call():
    x, weight = np.ones((1, 2, 2, 9), np.float32), np.ones((3, 2, 3, 3), np.float32)
    model, feeds = model_of("Conv", [x], [weight], open_axes=(2,))
    with pytest.raises(tw.InputError, match=r"kernel \(3, 3\) must fit"):
        tw.compile(model).run(feeds)


def test_a_region_of_an_image_that_is_not_there_is_an_error():
    feeds = [np.ones((2, 1, 4, 4), np.float32), np.float32([[0, 0, 2, 2]]), np.int64([2])]
    model, feeds = model_of("RoiAlign", feeds, sampling_ratio=1)
    with pytest.raises(tw.InputError, match="out of range"):
        tw.compile(model).run(feeds)
