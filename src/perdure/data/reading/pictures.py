"""Labelled images from a folder of class folders, from MNIST's idx files, or from a table."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from perdure.data.images import WIDE_MODES, Pictures, on_white
from perdure.data.reading.decoding import open_bytes
from perdure.errors import InputError
from perdure.warning_log import warn

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_OTHER_IMAGES = (".avif", ".heic", ".heif", ".jfif", ".jp2", ".jxl", ".svg", ".dcm", ".exr", ".pbm", ".npy")


def visible(folder: Path) -> list[Path]:
    """A folder's entries, less what file managers, archivers and spreadsheets leave in it."""
    return sorted(child for child in folder.iterdir() if not child.name.startswith((".", "__", "~$")))


def image_files(folder: Path, suffixes: Sequence[str] = SUFFIXES) -> list[Path]:
    found = []
    for child in visible(folder):
        if child.is_dir():
            found += image_files(child, suffixes)
        elif child.suffix.lower() in suffixes:
            found.append(child)
    return found


def open_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable image ({error}). Remove or replace it.") from None


def from_files(paths: Sequence[Path], as_viewed: bool = True) -> Pictures:
    """Each is decoded once now, so that a damaged one does not end the run hours in."""
    hashes, keys, wide, blank = [], [], [], []
    for row, image in enumerate(map(open_image, paths)):
        hashes.append(hashlib.sha256(image.tobytes()).digest()[:16])
        keys.append(hashes[-1] + bytes(image.getpalette() or ()) if image.mode == "P" else hashes[-1])
        if image.mode in WIDE_MODES:
            wide.append(row)
        elif as_viewed and _vanishes_on_white(image):
            blank.append(paths[row])
    if blank:
        warn(
            f"{len(blank):,} images, such as {blank[0]}, are white on a transparent ground, which is read as white "
            "too. Save them on a ground of their own."
        )
    pictures = Pictures(lambda row: open_image(paths[row]), hashes, lambda row: str(paths[row]), as_viewed)
    pictures.keys = keys
    if wide:
        pictures.pixels(wide[0])  # which checks the range of them all
    return pictures


def _vanishes_on_white(image: Image.Image) -> bool:
    if not image.has_transparency_data or image.mode.startswith("I"):
        return False
    has_a_shape = np.ptp(np.asarray(image.convert("RGBA"))[..., 3]) > 0
    return bool(has_a_shape and np.asarray(on_white(image)).min() == 255)


def read_image_folder(folder: Path, as_viewed: bool = True) -> tuple[Pictures, list[str]]:
    files = [(path, child.name) for child in visible(folder) if child.is_dir() for path in image_files(child)]
    loose = [child for child in visible(folder) if child.suffix.lower() in SUFFIXES]
    if loose or not files:
        raise InputError(f"{folder} must hold a folder of images for each class, and no image outside them.")
    if unread := image_files(folder, _OTHER_IMAGES):
        warn(
            f"{len(unread):,} images, such as {unread[0]}, are in a format that is not read. Save them as PNG or JPEG."
        )
    return from_files([path for path, _ in files], as_viewed), [label for _, label in files]


def from_column(column: Any, source: str, as_viewed: bool = True) -> Pictures:
    """From a datasets.Dataset whose one column holds images."""
    import datasets

    (name,) = column.column_names
    if isinstance(fields := column.features[name], dict) and fields.keys() == {"bytes", "path"}:
        column = column.cast_column(name, datasets.Image())  # its layout, as pandas or pyarrow leave it
    if not isinstance(column.features[name], datasets.Image):
        raise InputError(f"{source}: the column '{name}' does not hold images.")
    stored = (cell for chunk in column.with_format("arrow").iter(500) for cell in chunk[name].to_pylist())
    hashes = [hashlib.sha256(cell["bytes"] or Path(cell["path"]).read_bytes()).digest()[:16] for cell in stored]
    pictures = Pictures(lambda row: column[row][name], hashes, lambda row: f"{source}, row {row + 1}", as_viewed)
    pictures.pixels(0)  # which checks the range of them all, if they are wide
    return pictures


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
