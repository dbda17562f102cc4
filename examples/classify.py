"""From a JPEG to ResNet-50's five likeliest labels, as one compiled plan.

    python -m examples.classify photo.jpg

Pillow decodes the file. The first run exports the model, which takes torch and transformers.
"""

import argparse
from collections.abc import Callable

import numpy as np

import tensorweld as tw

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SHORT_SIDE, CROP = 256, 224


def classifier(network: tw.Model) -> Callable:
    """A function from an RGB photo to its five best classes and their probabilities."""

    @tw.jit
    def classify(photo):
        height, width, _ = photo.shape
        short = min(height, width)
        height, width = SHORT_SIDE * height // short, SHORT_SIDE * width // short
        small = tw.image.resize(photo, (height, width), "bicubic", antialias=True)
        centre = tw.image.crop(small, ((width - CROP) // 2, (height - CROP) // 2, CROP, CROP))
        pixels = tw.image.to_planar(tw.image.normalize(centre, MEAN, STD, scale=1 / 255))
        probabilities = tw.nn.softmax(network(pixels[None])[0])
        best = np.argsort(-probabilities)[:5]
        return best, probabilities[best]

    return classify


def main() -> None:
    from PIL import Image, ImageOps

    parser = argparse.ArgumentParser(description="Name what a photo shows.")
    parser.add_argument("photo", help="a JPEG file")
    parser.add_argument("--report", action="store_true", help="also print the plan's kernels")
    arguments = parser.parse_args()
    try:
        with Image.open(arguments.photo) as image:
            photo = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    except OSError as error:
        parser.error(f"cannot read the photo: {error}")

    from transformers import AutoConfig

    from benchmarks.exports import MODELS

    labels = AutoConfig.from_pretrained("microsoft/resnet-50").id2label
    classify = classifier(tw.compile(MODELS["resnet50"].path()))
    for index, probability in zip(*classify(photo), strict=True):
        print(f"{probability:6.1%}  {labels[index]}")
    if arguments.report:
        print(classify.report(photo))


if __name__ == "__main__":
    main()
