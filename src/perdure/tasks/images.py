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

from perdure.errors import InputError
from perdure.models.network import Network
from perdure.tasks.rows import Encoded, Rows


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
            turned = (Image.fromarray(image).rotate(self.degrees, Image.Resampling.BILINEAR) for image in images)
            images = np.stack([np.asarray(image) for image in turned])
        if self.order is not None:
            if len(self.order) != images.shape[1] * images.shape[2]:
                raise InputError("This task permutes pixels, so its images must have the size that it trained on.")
            images = images.reshape(len(images), len(self.order), -1)[:, self.order].reshape(images.shape)
        return images


class Pictures:
    """The images of one split, opened on demand and shared by the tasks that are built from it."""

    def __init__(self, open_row: Callable[[int], Any], hashes: Sequence[bytes], name: Callable[[int], str]) -> None:
        self._open = open_row
        self._name = name
        self.hashes = hashes

    @classmethod
    def of_array(cls, pixels: np.ndarray, source: str) -> "Pictures":
        hashes = [hashlib.sha256(image).digest()[:16] for image in pixels]
        pictures = cls(lambda row: Image.fromarray(pixels[row]), hashes, lambda row: source)
        pictures.array = pixels
        return pictures

    def pixels(self, row: int) -> np.ndarray:
        """Bytes, grey or RGB."""
        image = self._open(int(row))
        if image.mode.startswith("I;16"):  # converting would clip it at 255
            return (np.asarray(image) >> 8).astype(np.uint8)
        return np.asarray(image.convert("L" if image.mode in ("L", "1", "LA") else "RGB"))

    @cached_property
    def array(self) -> np.ndarray:
        """All of them at once, for a model that needs one size."""
        images = [self.pixels(row) for row in range(len(self.hashes))]
        for row, image in enumerate(images):
            if image.shape != images[0].shape:
                raise InputError(
                    f"{self._name(row)} has the shape {list(image.shape)}, and {self._name(0)} has "
                    f"{list(images[0].shape)}. For model=mlp, and to be permuted, all images must have one shape."
                )
        return np.stack(images)


@dataclass
class ImageRows(Rows):
    kind: ClassVar[str] = "images"
    pictures: Pictures
    indices: np.ndarray
    transform: Transform = field(default_factory=Transform)

    def select(self, indices: np.ndarray) -> Self:
        return replace(self, targets=self.targets[indices], indices=self.indices[indices])

    def content(self) -> Iterable[bytes]:
        return [b"".join(self.keys())]

    def keys(self) -> Iterable[bytes]:
        return (self.pictures.hashes[row] for row in self.indices)

    def width(self) -> int:
        return self.transform.apply(self.pictures.array[:1]).size

    def encode(self, network: Network) -> Encoded:
        return _ImageInputs(self.targets, self, network.image_inputs)


@dataclass
class _ImageInputs(Encoded):
    rows: ImageRows
    prepare: Callable[[list[np.ndarray]], dict[str, Tensor]] | None  # None for a network that reads flat pixels

    def inputs(self, indices: np.ndarray) -> dict[str, Tensor]:
        pictures, transform, chosen = self.rows.pictures, self.rows.transform, self.rows.indices[indices]
        if self.prepare is None:
            return {
                "x": torch.from_numpy(np.divide(transform.apply(pictures.array[chosen]), 255, dtype="f4")).flatten(1)
            }
        return self.prepare([transform.apply(pictures.pixels(row)[None])[0] for row in chosen])
