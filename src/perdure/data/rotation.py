"""Rotating a whole batch of images to the bytes that Pillow gives. On small images its calls cost most of a run."""

import math
from functools import lru_cache

import numpy as np

_PIXELS_AT_A_TIME = 2**15  # so that the temporary arrays stay in the processor's cache


def rotate(images: np.ndarray, degrees: float) -> np.ndarray:
    """Anticlockwise round the centre, bilinearly, with black corners. `images` is bytes [images, height, width, …]."""
    count, height, width = images.shape[:3]
    corners, right, down, inside = _sources(height, width, degrees)
    planes = np.moveaxis(images.reshape(count, height * width, -1), 1, 2).reshape(-1, height * width)
    turned, size = np.zeros_like(planes), max(1, _PIXELS_AT_A_TIME // (height * width))
    for start in range(0, len(planes), size):
        top_left, top_right, low_left, low_right = planes[start : start + size].T[corners].astype(np.float64)
        top, low = top_left + (top_right - top_left) * right, low_left + (low_right - low_left) * right
        turned[start : start + size, inside] = (top + (low - top) * down).T
    return np.moveaxis(turned.reshape(count, -1, height * width), 1, 2).reshape(images.shape)


@lru_cache(maxsize=128)
def _sources(height: int, width: int, degrees: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Where the pixels `inside` come from: four `corners`, and how far `right` and `down` of the first."""
    angle = -math.radians(degrees % 360)
    cos, sin = round(math.cos(angle), 15), round(math.sin(angle), 15)
    rows, columns = np.indices((height, width)).reshape(2, -1) + 0.5
    x = cos * columns + sin * rows + (cos * -width / 2 + sin * -height / 2 + width / 2)
    y = -sin * columns + cos * rows + (-sin * -width / 2 + cos * -height / 2 + height / 2)
    inside = np.flatnonzero((x >= 0) & (x < width) & (y >= 0) & (y < height))
    (left, right), (top, down) = np.divmod(x[inside] - 0.5, 1), np.divmod(y[inside] - 0.5, 1)
    corners = [
        (top + lower).clip(0, height - 1) * width + (left + further).clip(0, width - 1)
        for lower in (0, 1)
        for further in (0, 1)
    ]
    return np.array(corners, np.intp), right[:, None], down[:, None], inside
