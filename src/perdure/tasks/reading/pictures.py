"""Labelled images from a folder of class folders, from MNIST's idx files, or from a table."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from perdure.errors import InputError
from perdure.tasks.images import Pictures
from perdure.tasks.reading.decoding import open_bytes

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")


def visible(folder: Path) -> list[Path]:
    """A folder's entries, less what file managers, archivers and spreadsheets leave in it."""
    return sorted(child for child in folder.iterdir() if not child.name.startswith((".", "__", "~$")))


def image_files(folder: Path) -> list[Path]:
    found = []
    for child in visible(folder):
        found += image_files(child) if child.is_dir() else [child] if child.suffix.lower() in SUFFIXES else []
    return found


def open_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable image ({error}). Remove or replace it.") from None


def from_files(paths: Sequence[Path]) -> Pictures:
    """Each is decoded once now, so that a damaged one does not end the run hours in."""
    hashes = [hashlib.sha256(open_image(path).tobytes()).digest()[:16] for path in paths]
    return Pictures(lambda row: open_image(paths[row]), hashes, lambda row: str(paths[row]))


def read_image_folder(folder: Path) -> tuple[Pictures, list[str]]:
    files = [(path, child.name) for child in visible(folder) if child.is_dir() for path in image_files(child)]
    loose = [child for child in visible(folder) if child.suffix.lower() in SUFFIXES]
    if loose or not files:
        raise InputError(f"{folder} must hold a folder of images for each class, and no image outside them.")
    return from_files([path for path, _ in files]), [label for _, label in files]


def from_column(column: Any, source: str) -> Pictures:
    """From a datasets.Dataset whose one column holds images."""
    import datasets

    (name,) = column.column_names
    if not isinstance(column.features[name], datasets.Image):
        raise InputError(f"{source}: the column '{name}' does not hold images.")
    stored = (cell for chunk in column.with_format("arrow").iter(500) for cell in chunk[name].to_pylist())
    hashes = [hashlib.sha256(cell["bytes"] or Path(cell["path"]).read_bytes()).digest()[:16] for cell in stored]
    return Pictures(lambda row: column[row][name], hashes, lambda row: f"{source}, row {row + 1}")


def read_idx(images: Path, labels: Path) -> tuple[Pictures, list[str]]:
    pixels, classes = _idx(images, dimensions=3), _idx(labels, dimensions=1)
    if len(pixels) != len(classes):
        raise InputError(f"{images} has {len(pixels):,} images, but {labels} has {len(classes):,} labels.")
    return Pictures.of_array(pixels, str(images)), [str(label) for label in classes]


def _idx(path: Path, dimensions: int) -> np.ndarray:
    with open_bytes(path) as file:
        header = file.read(4 + 4 * dimensions)
        if len(header) != 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8, dimensions]):
            raise InputError(f"{path} is not an idx file of bytes in {dimensions} dimensions.")
        shape, content = np.frombuffer(header[4:], ">u4").tolist(), file.read()
    if not content or len(content) != math.prod(shape):
        raise InputError(f"{path} should hold {math.prod(shape):,} values and holds {len(content):,}. Copy it again.")
    return np.frombuffer(content, np.uint8).reshape(shape)
