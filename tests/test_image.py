"""The image transforms, against OpenCV and NumPy."""

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorweld as tw

rng = np.random.default_rng(0)
FRAME = rng.integers(0, 256, (46, 62, 3), np.uint8)
FLOATS = FRAME.astype(np.float32)
BOXES = np.array([[3, 5, 20, 31], [0, 0, 62, 46], [55, 40, 7, 6], [9, 9, 1, 1], [30, 2, 4, 3]])
BORDERS = {
    "constant": cv2.BORDER_CONSTANT,
    "edge": cv2.BORDER_REPLICATE,
    "reflect": cv2.BORDER_REFLECT_101,
    "symmetric": cv2.BORDER_REFLECT,
    "wrap": cv2.BORDER_WRAP,
}


def resized_crops(frame, boxes, size):
    return np.stack([cv2.resize(frame[y : y + h, x : x + w], size[::-1]) for x, y, w, h in boxes])


@pytest.mark.parametrize("frame", [FRAME, FLOATS], ids=["uint8", "float32"])
def test_crop_resize_matches_opencv(frame):
    crops = tw.image.crop_resize(frame, BOXES, (13, 11))
    assert crops.dtype == np.float32
    assert_allclose(crops, resized_crops(FLOATS, BOXES, (13, 11)), atol=5e-3)
    assert_allclose(crops, resized_crops(FRAME, BOXES, (13, 11)), atol=1)


def test_boxes_that_leave_the_frame_repeat_its_edge():
    boxes = np.array([[-5, -3, 20, 10], [50, 40, 30, 19], [100, -90, 8, 8]])
    padded = np.pad(FLOATS, [(100, 100), (100, 100), (0, 0)], "edge")
    expected = resized_crops(padded, boxes + np.array([100, 100, 0, 0]), (13, 11))
    assert_allclose(tw.image.crop_resize(FRAME, boxes, (13, 11)), expected, atol=5e-3)


def test_empty_and_senseless_boxes_give_zeros_and_far_ones_the_corner():
    empty = [[4, 4, 0, 5], [4, 4, 5, -2], [np.nan, 0, 5, 5], [0, 0, np.inf, 5], [0, -np.inf, 5, 5]]
    crops = tw.image.crop_resize(FRAME, [*empty, [1e30, 1e30, 5, 5], [-1e30, -3e9, 5, 5]], (3, 5))
    assert_array_equal(crops[:5], 0)
    assert_array_equal(
        crops[5:], np.broadcast_to(FRAME[[-1, 0], [-1, 0], None, None], (2, 3, 5, 3))
    )
    assert tw.image.crop_resize(FRAME, [], (3, 5)).shape == (0, 3, 5, 3)


def test_a_box_reads_nothing_outside_itself():
    frame = np.full((9, 9, 1), np.nan, np.float32)
    frame[2:5, 3:7] = 7
    assert_allclose(tw.image.crop_resize(frame, [[3, 2, 4, 3]], (7, 9)), 7, rtol=1e-6)


def test_a_box_may_start_between_pixels():
    ramp = np.add.outer(100 * np.arange(9), np.arange(12)).astype(np.float32)[..., None]
    [crop] = tw.image.crop_resize(ramp, [[2.25, 1.5, 4, 3]], (3, 4))
    assert_allclose(crop, ramp[1:4, 2:6] + 50.25, rtol=1e-6)


@pytest.mark.parametrize("size", [(92, 124), (17, 75)])
def test_resize_matches_opencv(size):
    modes = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
    results = tw.jit(lambda frame: [tw.image.resize(frame, size, mode) for mode in modes])(FRAME)
    assert [result.dtype for result in results] == [np.uint8, np.float32, np.float32]
    for result, mode in zip(results, modes.values(), strict=True):
        assert_allclose(result, cv2.resize(FLOATS, size[::-1], interpolation=mode), atol=5e-3)


def test_antialiasing_matches_pillow():
    from PIL import Image

    expected = Image.fromarray(FLOATS[..., 0]).resize((19, 11), Image.Resampling.BILINEAR)
    result = tw.image.resize(FRAME[..., :1], (11, 19), antialias=True)
    assert_allclose(result[..., 0], expected, atol=5e-3)


def test_letterbox_keeps_the_proportions():
    for frame, inner, widths in [
        (FLOATS, (31, 23), (7, 7, 0, 0)),
        (FLOATS[:, :20], (16, 37), (0, 0, 7, 8)),
    ]:
        expected = cv2.copyMakeBorder(cv2.resize(frame, inner), *widths, 0, value=(1, 2, 3))
        assert_allclose(tw.image.letterbox(frame, (37, 31), (1, 2, 3)), expected, atol=5e-3)


def test_pad_matches_opencv_even_when_wider_than_the_image():
    small, widths = FRAME[:4, :5], (2, 9, 13, 0)
    results = tw.jit(lambda x: [tw.image.pad(x, widths, b, (9, 8, 300)) for b in BORDERS])(small)
    for result, border in zip(results, BORDERS.values(), strict=True):
        expected = cv2.copyMakeBorder(small, *widths, border, value=(9, 8, 300))
        assert_array_equal(result, expected, strict=True)


def test_crop_flip_and_to_planar_take_batches():
    @tw.jit
    def chain(frames):
        part = tw.image.crop(frames, (7, 3, 21, 9))
        return tw.image.to_planar(tw.image.flip(part)), tw.image.flip(part, "vertical")

    frames = np.stack([FRAME, FRAME[::-1]])
    planar, upside_down = chain(frames)
    assert_array_equal(planar, frames[:, 3:12, 27:6:-1].transpose(0, 3, 1, 2))
    assert_array_equal(upside_down, frames[:, 11:2:-1, 7:28])


SMOOTH = cv2.GaussianBlur(FLOATS, (0, 0), 2)
AFFINE = np.array([[0.83, 0.41, -6.3], [-0.37, 1.13, 9.2]])
HOMOGRAPHY = np.vstack([AFFINE, [0.003, -0.002, 1]])


@pytest.mark.parametrize(
    "border", ["constant", *(pytest.param(b, marks=pytest.mark.slow) for b in list(BORDERS)[1:])]
)
def test_warps_match_opencv_and_scipy(border):
    from scipy import ndimage

    options = {"borderMode": BORDERS[border], "borderValue": (120, 130, 140)}
    # OpenCV may round coordinates to a 32nd of a pixel.
    for ours, theirs, matrix in [
        (tw.image.warp_affine, cv2.warpAffine, AFFINE),
        (tw.image.warp_perspective, cv2.warpPerspective, HOMOGRAPHY),
    ]:
        result = ours(SMOOTH, matrix, (51, 67), border=border, fill=(120, 130, 140))
        assert_allclose(result, theirs(SMOOTH, matrix, (67, 51), **options), atol=1)
    mode = {"edge": "nearest", "reflect": "mirror", "symmetric": "reflect"}.get(border)
    expected = ndimage.affine_transform(
        FLOATS[..., 0], AFFINE[::-1, [1, 0, 2]], 0, (51, 67), order=1, mode=mode or f"grid-{border}"
    )
    result = tw.image.warp_affine(FRAME, AFFINE, (51, 67), border=border, inverse=True)
    assert_allclose(result[..., 0], expected, atol=1e-2)


def test_one_image_takes_many_matrices_and_a_singular_one_gives_the_fill():
    matrices = [[[1, 0, 2], [0, 1, -1]], [[0, 0, 0], [0, 0, 0]]]
    shifted, nothing = tw.image.warp_affine(FRAME, matrices, (9, 7), "nearest", fill=5)
    assert_array_equal(
        shifted, np.pad(FRAME[1:10, :5], [(0, 0), (2, 0), (0, 0)], constant_values=5)
    )
    assert_array_equal(nothing, 5)


def test_color_conversions_match_opencv():
    alpha, nv12 = np.dstack([FRAME, FRAME[..., 0]]), rng.integers(0, 256, (21, 18), np.uint8)
    cases = [
        *[(FRAME, "bgr", "rgb"), (FRAME, "bgr", "gray"), (FRAME, "rgb", "gray")],
        *[(FRAME, "rgb", "yuv"), (FRAME, "yuv", "bgr"), (FRAME[..., :1], "gray", "rgb")],
        *[(alpha, "bgra", "rgb"), (nv12, "nv12", "rgb"), (nv12, "nv12", "bgr")],
    ]
    results = tw.jit(lambda: [tw.image.convert_color(*case) for case in cases])()
    for result, (image, source, target) in zip(results, cases, strict=True):
        code = f"YUV2{target}_NV12" if source == "nv12" else f"{source}2{target}"
        expected = np.atleast_3d(cv2.cvtColor(image, getattr(cv2, f"COLOR_{code.upper()}")))
        assert (result.dtype, result.shape) == (np.uint8, expected.shape)
        assert_allclose(result.astype(int), expected, atol=1, err_msg=code)


def test_normalize_and_saturate_cast():
    mean, std = (0.4, 0.5, 0.6), np.array([0.2, 0.25, 0.3])
    result = tw.image.normalize(FRAME, mean, std, scale=1 / 255)
    assert result.dtype == np.float32
    assert_allclose(result, (FRAME / 255 - mean) / std, atol=1e-6)
    stretched = FLOATS * 1.5 - 60
    expected = np.rint(stretched).clip(0, 255).astype(np.uint8)
    assert_array_equal(tw.image.saturate_cast(stretched, np.uint8), expected, strict=True)


def test_gradients_reach_the_frame():
    weights = rng.standard_normal((5, 13, 11, 3), np.float32)
    grad = tw.grad(lambda x: (tw.image.crop_resize(x, BOXES, (13, 11)) * weights).sum())(FLOATS)
    linear_in_the_frame = (resized_crops(FLOATS, BOXES, (13, 11)) * weights).sum()
    assert (grad * FLOATS).sum() == pytest.approx(linear_in_the_frame, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("crop", (FRAME, (60, 0, 5, 5)), "leaves the image"),
        ("crop", (FRAME, (-1, 0, 5, 5)), "nothing below 0"),
        ("crop_resize", (FRAME, BOXES[:, :3], (4, 4)), r"must be \[n, 4\]"),
        ("crop_resize", (FRAME, BOXES[0], (4, 4)), r"must be \[n, 4\]"),
        ("crop_resize", (FRAME, [[1, 2], [3]], (4, 4)), "array of numbers"),
        ("crop_resize", (FRAME, BOXES, (0, 4)), "nothing below 1"),
        ("crop_resize", (FRAME, BOXES, 4), r"integers \(height, width\)"),
        ("crop_resize", (FRAME[:0], BOXES, (4, 4)), "no pixels"),
        ("resize", (FRAME[..., 0], (4, 4)), "channel axis"),
        ("resize", (FRAME, (4, 4), "lanczos"), "must be one of"),
        ("resize", (None, (4, 4)), "array of numbers"),
        ("convert_color", (FRAME[..., :2], "rgb", "gray"), "has 3 channels"),
        ("convert_color", (FRAME[..., 0], "nv12", "rgb"), "NV12 frame"),
        ("normalize", (FRAME, (1, 2), 1), "image has 3 channels"),
        ("warp_affine", (FRAME, HOMOGRAPHY, (4, 4)), r"\[..., 2, 3\]"),
    ],
)
def test_bad_arguments_get_a_clear_error(name, args, message):
    with pytest.raises(tw.InputError, match=message):
        getattr(tw.image, name)(*args)


def test_every_transform_is_a_transform_step_in_the_registry():
    roles = {fragment.name: fragment.role for fragment in tw.fusion_fragments()}
    assert {roles[name] for name in tw.image.__all__} == {tw.FusionRole.TRANSFORM_STEP}
    [node] = tw.jit(lambda x: tw.image.resize(x, (5, 7))).graph(FRAME).nodes
    assert (node.op.name, tw.fusion_role(node.op)) == ("resize", tw.FusionRole.TRANSFORM_STEP)
