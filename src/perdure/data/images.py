"""Rows of images, and the padding, rotation and permutation that make tasks of them."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from perdure.data import augmentation
from perdure.data.rotation import rotate
from perdure.data.rows import Encoded, Rows
from perdure.errors import InputError
from perdure.models.network import Network

WIDE_MODES = ("F", "I")
_WHITES = (1, 255, 65535)
_OVERSHOOT = 0.25  # of the range, by which resampling may leave it


def on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


@dataclass
class Transform:
    pad: int = 0  # black pixels on every side
    degrees: float = 0.0  # anticlockwise
    order: list[int] | None = None  # of the pixels, or of a row's numbers

    def apply(self, images: np.ndarray) -> np.ndarray:
        """To bytes [images, height, width] or [images, height, width, 3]."""
        if self.pad:
            count, height, width, *colours = images.shape
            padded = np.zeros((count, height + 2 * self.pad, width + 2 * self.pad, *colours), images.dtype)
            padded[:, self.pad : -self.pad, self.pad : -self.pad] = images  # np.pad is slow on a batch
            images = padded
        if self.degrees:
            images = rotate(images, self.degrees)
        if self.order is not None:
            if len(self.order) != images.shape[1] * images.shape[2]:
                raise InputError("This task permutes pixels, so its images must have the size that it trained on.")
            images = images.reshape(len(images), len(self.order), -1)[:, self.order].reshape(images.shape)
        return images


class Pictures:
    """The images of one split, opened on demand and shared by the tasks that are built from it.

    `hashes` identify their content. Without `as_viewed`, transparency is ignored and wide values are cut at 255,
    as under `benchmark.rules_version=1`.
    """

    def __init__(
        self,
        open_row: Callable[[int], Any],
        hashes: Sequence[bytes],
        name: Callable[[int], str],
        as_viewed: bool = True,
    ) -> None:
        self._open = open_row
        self._name = name
        self.as_viewed = as_viewed
        self.hashes = hashes
        #: For each image, something that is equal only for equal ones.
        self.keys = hashes

    @classmethod
    def of_array(cls, pixels: np.ndarray, source: str) -> "Pictures":
        hashes = [hashlib.sha256(image).digest()[:16] for image in pixels]
        pictures = cls(lambda row: Image.fromarray(pixels[row]), hashes, lambda row: source)
        pictures.array = pixels
        return pictures

    def pixels(self, row: int) -> np.ndarray:
        """Bytes, grey or RGB, as a viewer shows the image: what is transparent is white."""
        image = self._open(int(row))
        if image.mode.startswith("I;16"):  # converting would clip it at 255
            return (np.asarray(image) >> 8).astype(np.uint8)
        if self.as_viewed and image.mode in WIDE_MODES:
            return np.asarray(
                Image.fromarray(np.asarray(image, np.float32) * np.float32(255 / self.white)).convert("L")
            )
        mode = "L" if image.mode in ("L", "1", "LA") else "RGB"
        return np.asarray((on_white(image) if self.as_viewed else image).convert(mode))

    @cached_property
    def white(self) -> int:
        """The value that is white in images of floats or of 32-bit integers: 1, 255 or 65,535.

        Their files do not say. It is the least that holds all of the split's values, and so the same for all images.
        """
        highest = 0.0
        for row in range(len(self.hashes)):
            if (image := self._open(row)).mode in WIDE_MODES:
                low, high = float(np.min(image)), float(np.max(image))
                highest = max(highest, high if image.mode == "F" else max(high, 255))
                if not -_OVERSHOOT * max(1, high) <= low <= high <= _WHITES[-1]:
                    raise InputError(
                        f"{self._name(row)} has values from {low:g} to {high:g}, so black and white are unknown. "
                        "Save it with values from 0 to 1, 255 or 65,535."
                    )
        return next(white for white in _WHITES if highest <= white * (1 + _OVERSHOOT))

    @cached_property
    def array(self) -> np.ndarray:
        """All of them at once, for a model that needs one size."""
        images = [self.pixels(row) for row in range(len(self.hashes))]
        for row, image in enumerate(images):
            if image.shape != images[0].shape:
                raise InputError(
                    f"{self._name(row)} has the shape {list(image.shape)}, and {self._name(0)} has "
                    f"{list(images[0].shape)}. For model=mlp, for a module of your own, and to be permuted, "
                    "all images must have one shape."
                )
        return np.stack(images)


@dataclass
class ImageRows(Rows):
    kind: ClassVar[str] = "images"
    pictures: Pictures
    indices: np.ndarray
    transform: Transform = field(default_factory=Transform)
    augment: augmentation.Steps = ()

    def select(self, indices: np.ndarray) -> Self:
        return replace(self, targets=self.targets[indices], indices=self.indices[indices])

    def numbers(self) -> np.ndarray:
        return self.indices

    def content(self) -> Iterable[bytes]:
        return [b"".join(self.pictures.hashes[row] for row in self.indices)]

    def keys(self) -> Iterable[bytes]:
        return (self.pictures.keys[row] for row in self.indices)

    def width(self) -> int:
        return self.transform.apply(self.pictures.array[:1]).size

    def tensor_form(self) -> tuple[tuple[int, ...], str]:
        _, height, width, *colours = self.transform.apply(self.pictures.array[:1]).shape
        return (*(colours or [1]), height, width), "float32"

    def encode(self, network: Network) -> Encoded:
        return _ImageInputs(self.targets, self, network.image_inputs)


@dataclass
class _ImageInputs(Encoded):
    rows: ImageRows
    prepare: Callable[[list[np.ndarray]], dict[str, Tensor]] | None  # None for a network that reads flat pixels
    draw: int | None = None

    def augmented(self, draw: int) -> Encoded:
        return replace(self, draw=draw) if self.rows.augment else self

    def decodes_images(self) -> bool:
        return self.prepare is not None or bool(self.rows.augment)

    def keys(self) -> Iterable[bytes]:
        pictures = self.rows.pictures
        manner = hashlib.sha256(repr((self.rows.transform, pictures.as_viewed)).encode()).digest()
        return (hashlib.sha256(manner + key).digest() for key in self.rows.keys())  # noqa: SIM118 (not a dict)

    def inputs(self, indices: np.ndarray) -> dict[str, Tensor]:
        pictures, transform, chosen = self.rows.pictures, self.rows.transform, self.rows.indices[indices]
        if self.prepare is not None:
            return self.prepare([transform.apply(self._changed(row, pictures.pixels(row))[None])[0] for row in chosen])
        images = pictures.array[chosen]
        if self.draw is not None:
            images = np.stack(list(map(self._changed, chosen, images)))
        return {"x": torch.from_numpy(np.divide(transform.apply(images), 255, dtype="f4")).flatten(1)}

    def _changed(self, row: int, pixels: np.ndarray) -> np.ndarray:
        if self.draw is None:
            return pixels
        return augmentation.apply(self.rows.augment, pixels, np.random.default_rng([self.draw, row]))
