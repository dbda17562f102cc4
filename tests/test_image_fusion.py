"""Image pipelines and convolutional layers are single kernels, and the report names them."""

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal

import tensorweld as tw
from tests.test_image import BOXES, FLOATS, FRAME, resized_crops

rng = np.random.default_rng(1)
MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def patterns_of(function, *args):
    [kernel] = function.report(*args).kernels
    assert not kernel.on_host
    return set(kernel.patterns)


def random_boxes(count, frame):
    sizes = rng.integers((40, 80), (200, 400), (count, 2))
    return np.hstack([rng.integers(0, frame.shape[1::-1] - sizes), sizes])


def test_many_boxes_of_a_frame_are_one_kernel_for_any_boxes():
    @tw.jit
    def prepare(frame, boxes):
        crops = tw.image.crop_resize(frame, boxes, (128, 64))
        rgb = tw.image.convert_color(crops, "bgr", "rgb")
        return tw.image.to_planar(tw.image.normalize(rgb, MEAN, STD, scale=1 / 255))

    frame = rng.integers(0, 256, (1080, 1920, 3), np.uint8)
    for count in (50, 50, 7, 1, 23):
        boxes = random_boxes(count, frame)
        crops = resized_crops(frame, boxes, (128, 64))[..., ::-1]
        expected = ((crops / 255 - MEAN) / STD).transpose(0, 3, 1, 2)
        assert_allclose(prepare(frame, boxes), expected, atol=1 / 255 / STD.min())
        assert {"batch_planes", "transform_region"} <= patterns_of(prepare, frame, boxes)
    assert prepare(frame, boxes[:0]).shape == (0, 3, 128, 64)
    assert len(prepare.compilations) == 1


@pytest.mark.parametrize(
    ("dtype", "channels"), [(np.uint8, 2), (np.uint8, 3), (np.int8, 4), (np.float16, 2)]
)
def test_pixels_that_are_read_as_words_are_right_up_to_the_last_one(dtype, channels):
    shrink = tw.jit(lambda x: tw.image.warp_affine(x, np.eye(2, 3), (7, 37), "nearest", "edge"))
    for shape in [(5, 9), (3, 4), (1, 1), (1, 2), (2, 1)]:
        frame = rng.integers(-100, 100, (*shape, channels)).astype(dtype)
        expected = np.pad(frame, [(0, 7 - shape[0]), (0, 37 - shape[1]), (0, 0)], "edge")
        assert_array_equal(shrink(frame), expected, strict=True)


def test_a_decoded_frame_is_converted_only_where_a_box_reads_it():
    @tw.jit
    def faces(nv12, boxes):
        return tw.image.crop_resize(tw.image.convert_color(nv12, "nv12", "bgr"), boxes, (24, 20))

    nv12 = rng.integers(0, 256, (720, 640), np.uint8)
    bgr = cv2.cvtColor(nv12, cv2.COLOR_YUV2BGR_NV12)
    boxes = random_boxes(3, bgr)
    assert_allclose(faces(nv12, boxes), resized_crops(bgr.astype("f"), boxes, (24, 20)), atol=1.01)
    [kernel] = faces.report(nv12, boxes).kernels
    assert kernel.flops < bgr.size * 2


def test_a_transform_folds_into_the_loads_of_what_reads_it():
    brightness = tw.jit(lambda x: np.sqrt(tw.image.resize(tw.image.flip(x), (9, 13))).sum(axis=-1))
    assert_allclose(brightness(FRAME), np.sqrt(cv2.resize(FLOATS[:, ::-1], (13, 9))).sum(-1), 1e-4)
    assert {"transform_region", "region_prologue"} <= patterns_of(brightness, FRAME)
    alone = tw.jit(lambda x: tw.image.resize(x, (9, 13)))
    assert {"transform_region", "region_prologue", "batch_planes"} & patterns_of(alone, FRAME) == {
        "transform_region"
    }


def test_planes_of_different_sizes_and_chains_share_a_launch_in_order():
    @tw.jit
    def batch(a, b, c):
        planes = [tw.image.flip(a), tw.image.flip(b, "vertical"), tw.image.flip(c), b]
        return np.stack([tw.image.resize(plane, (40, 56)) for plane in planes])

    a, b, c = (rng.random((*size, 3), np.float32) for size in [(90, 70), (31, 99), (64, 64)])
    expected = [cv2.resize(plane, (56, 40)) for plane in (a[:, ::-1], b[::-1], c[:, ::-1], b)]
    assert_allclose(batch(a, b, c), expected, atol=2e-5)
    assert "batch_planes" in patterns_of(batch, a, b, c)


def test_a_transform_from_outside_fuses_and_computes_its_own_result():
    @tw.custom_op
    def every_third_row(image):
        return image[::3, ::-1]

    class Outside:
        name, role = "outside.every_third_row", tw.FusionRole.TRANSFORM_STEP

        def matches(self, op):
            return op.name == "every_third_row"

    tw.register_fusion_fragment(Outside())
    chain = tw.jit(
        lambda x: np.tanh(every_third_row(tw.image.crop_resize(x, BOXES, (8, 9))[0]) / 99)
    )
    expected = np.tanh(resized_crops(FLOATS, BOXES, (8, 9))[0, ::3, ::-1] / 99)
    assert_allclose(chain(FRAME), expected, atol=1e-4)
    alone = tw.jit(lambda x: np.tanh(every_third_row(x)) + 1)
    assert {"transform_region", "region_prologue"} <= patterns_of(alone, FLOATS)
    assert "region_prologue" in patterns_of(chain, FRAME)


@pytest.mark.parametrize(("tail", "groups"), [("", 1), ("relu", 1), ("residual", 1), ("relu", 6)])
def test_batch_norm_and_an_activation_join_the_convolution(tail, groups):
    from onnx import helper, numpy_helper

    x = rng.standard_normal((2, 6, 9, 11), np.float32)
    shapes = {"w": (6, 6 // groups, 3, 3), "b": 6, "gamma": 6, "beta": 6, "mean": 6, "var": 6}
    weights = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    nodes = [
        helper.make_node("Conv", ["x", "w", "b"], ["c"], pads=[1] * 4, group=groups),
        helper.make_node("BatchNormalization", ["c", "gamma", "beta", "mean", "var"], ["n"]),
        helper.make_node(
            *(("Add", ["n", "x"]) if tail == "residual" else ("Identity", ["n"])), ["s"]
        ),
        helper.make_node("Relu" if tail else "Identity", ["s"], ["y"]),
    ]
    ends = ([helper.make_tensor_value_info(name, 1, x.shape)] for name in "xy")
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    model = tw.compile(helper.make_model(helper.make_graph(nodes, "layer", *ends, constants)))

    w, b, gamma, beta, mean, var = map(torch.tensor, weights.values())
    y = F.batch_norm(F.conv2d(torch.tensor(x), w, b, 1, 1, 1, groups), mean, var, gamma, beta)
    y = y.numpy() + (x if tail == "residual" else 0)
    assert_allclose(model(x), np.maximum(y, 0) if tail else y, 1e-4, 1e-4)
    [kernel] = model.report().kernels
    assert ("conv_bn_activation" in kernel.patterns) == (tail == "relu")
    assert "conv_bn" in kernel.patterns
