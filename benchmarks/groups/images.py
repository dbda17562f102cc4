"""Many regions of a video frame made ready for a network, beside OpenCV with NumPy."""

from functools import partial

import numpy as np

from benchmarks.workload import OURS, Call, Group, Row, Work

_BOXES, _HEIGHT, _WIDTH = 50, 128, 64
SIZE = _HEIGHT, _WIDTH
_MEAN, _DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
SCALE, SHIFT = 1 / (255 * _DEVIATION), -_MEAN / _DEVIATION


def frame_and_boxes() -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    frame = random.integers(0, 256, (1080, 1920, 3), np.uint8)
    sizes = random.integers((40, 80), (200, 400), (_BOXES, 2))
    corners = random.integers(0, (1920, 1080) - sizes)
    return frame, np.hstack([corners, sizes]).astype(np.int32)


def _opencv() -> Call:
    import cv2

    def with_opencv(frame, boxes):
        crops = np.empty((len(boxes), _HEIGHT, _WIDTH, 3), np.uint8)
        for crop, (x, y, width, height) in zip(crops, boxes.tolist(), strict=True):
            cv2.resize(frame[y : y + height, x : x + width], (_WIDTH, _HEIGHT), dst=crop)
        planes = crops.transpose(0, 3, 1, 2)[:, ::-1].astype(np.float32, order="C")
        planes *= SCALE[:, None, None]
        planes += SHIFT[:, None, None]
        return planes

    return partial(with_opencv, *frame_and_boxes())


def prepare(frame, boxes):
    import tensorweld as tw

    crops = tw.image.crop_resize(frame, boxes, SIZE)
    return (crops[..., ::-1] * SCALE + SHIFT).transpose(0, 3, 1, 2)


def _ours() -> Call:
    import tensorweld as tw

    return partial(tw.jit(prepare), *frame_and_boxes())


GROUP = Group(
    "Image pipelines",
    [
        Row(
            "50 boxes of 1080p to normalised 128x64 RGB planes",
            {"OpenCV": _opencv, OURS: _ours},
            target=2.0,
            # OpenCV rounds to uint8, and one such step is 0.7% of the largest value.
            tolerance=7e-3,
            # Each value reads four bytes and writes four.
            work=lambda: Work(0, 8 * _BOXES * _HEIGHT * _WIDTH * 3),
        )
    ],
)
