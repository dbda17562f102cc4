import numpy as np
import pytest
from PIL import Image

import tensorweld as tw
from examples.classify import MEAN, STD, classifier


def photo(height, width):
    coarse = np.random.default_rng(0).integers(40, 216, (9, 13, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def assert_matches_peers(model, image, size, box):
    """Against Pillow, on floats so that it rounds nothing, and ONNX Runtime."""
    import onnxruntime
    from scipy.special import softmax

    bands = [band.convert("F").resize(size, Image.Resampling.BICUBIC) for band in image.split()]
    centre = np.dstack([band.crop(box) for band in bands])
    pixels = ((centre / 255 - MEAN) / STD).astype(np.float32).transpose(2, 0, 1)[None]
    [[logits]] = onnxruntime.InferenceSession(model).run(None, {"pixel_values": pixels})
    expected = softmax(logits)

    classify = classifier(tw.compile(model))
    best, probabilities = classify(np.asarray(image))
    np.testing.assert_allclose(probabilities, expected[best], rtol=2e-3)
    np.testing.assert_allclose(probabilities, np.sort(expected)[:-6:-1], rtol=2e-3)
    assert not any(kernel.on_host for kernel in classify.report(np.asarray(image)).kernels)
    assert len(classify.compilations) == 1


@pytest.mark.slow
def test_a_photo_goes_through_a_small_network_as_one_plan():
    from onnx import numpy_helper, parser

    model = parser.parse_model("""
        <ir_version: 9, opset_import: ["": 19]>
        small (float[n, 3, 224, 224] pixel_values) => (float[n, 11] logits) {
            features = Conv<strides = [31, 31]>(pixel_values, weight)
            pooled = GlobalMaxPool(features)
            logits = Flatten(pooled)
        }
    """)
    weight = np.random.default_rng(0).standard_normal((11, 3, 5, 5), np.float32) / 8
    model.graph.initializer.append(numpy_helper.from_array(weight, "weight"))
    assert_matches_peers(model.SerializeToString(), photo(601, 403), (256, 381), (16, 78, 240, 302))


@pytest.mark.models
def test_a_photo_goes_through_resnet50_as_one_plan():
    from benchmarks.exports import MODELS

    assert_matches_peers(MODELS["resnet50"].path(), photo(480, 640), (341, 256), (58, 16, 282, 240))
