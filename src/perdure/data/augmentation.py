"""`benchmark.augment`: random changes to a training image, before the model's own preprocessing."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from perdure.system.errors import InputError, suggest

Random = np.random.Generator


def _crop(image: Image.Image, share: float, random: Random) -> Image.Image:
    """Pad every side with black by this share of the image, and cut the old size out: 4 pixels of CIFAR's 32."""
    left, top = (int(random.integers(-(pad := round(share * side)), pad + 1)) for side in image.size)
    return image.crop((left, top, left + image.width, top + image.height))


def _resized_crop(image: Image.Image, least: float, random: Random) -> Image.Image:
    """Enlarge a part that has at least this share of the area, and is stretched by 3/4 to 4/3."""
    area, stretch = random.uniform(least, 1), (4 / 3) ** random.uniform(-1, 1)
    width, height = (
        side * min(1, math.sqrt(area * s)) for side, s in zip(image.size, (stretch, 1 / stretch), strict=True)
    )
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    box = left, top, min(left + width, image.width), min(top + height, image.height)
    return image.resize(image.size, Image.Resampling.BILINEAR, box)


def _flip(image: Image.Image, chance: float, random: Random) -> Image.Image:
    return ImageOps.mirror(image) if random.random() < chance else image


def _rotate(image: Image.Image, degrees: float, random: Random) -> Image.Image:
    return image.rotate(random.uniform(-degrees, degrees), Image.Resampling.BILINEAR)


def _jitter(image: Image.Image, most: float, random: Random) -> Image.Image:
    """Multiply brightness, contrast and saturation, each by a factor within 1 ± `most`."""
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(random.uniform(1 - most, 1 + most))
    return image


class _Transform(NamedTuple):
    function: Callable[[Image.Image, float, Random], Image.Image]
    usual: float
    largest: float = 1.0


_TRANSFORMS = {
    "crop": _Transform(_crop, 0.125),
    "resized_crop": _Transform(_resized_crop, 0.5),
    "flip": _Transform(_flip, 0.5),
    "rotate": _Transform(_rotate, 15.0, 180.0),
    "jitter": _Transform(_jitter, 0.25),
}
_NAMED = {"none": [], "crop_flip": ["crop", "flip"]}

Steps = Sequence[tuple[str, float]]  # each transform's name and amount


def parse(setting: Any) -> Steps:
    """From a name, or a list such as [resized_crop:0.05, flip]."""
    steps = []
    for given in setting if isinstance(setting, list) else [setting or "none"]:
        for entry in _NAMED.get(str(given), [str(given)]):
            name, _, amount = entry.partition(":")
            if name not in _TRANSFORMS:
                raise InputError(
                    f"benchmark.augment has no transform '{entry}'. {suggest(name, [*_NAMED, *_TRANSFORMS])}"
                )
            transform = _TRANSFORMS[name]
            try:
                number = float(amount or transform.usual)
            except ValueError:
                number = math.nan
            if not 0 < number <= transform.largest:
                raise InputError(
                    f"benchmark.augment: the amount in '{entry}' must be above 0 and at most {transform.largest:g}."
                )
            steps.append((name, number))
    return steps


def apply(steps: Steps, pixels: np.ndarray, random: Random) -> np.ndarray:
    """To one image's bytes, grey or RGB. It keeps its size."""
    image = Image.fromarray(pixels)
    for name, amount in steps:
        image = _TRANSFORMS[name].function(image, amount, random)
    return np.asarray(image)
