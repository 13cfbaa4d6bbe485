"""The orientation of image edges as doubled angles, whose dot product ignores an edge's polarity."""

import cv2
import numpy as np

from activepose.geometry.poses import Array

_NOISE_GRADIENT = 12.0  # In units of Sobel's filter on 8-bit levels.
_TEXTURE_WEIGHT = 0.3  # Of the neighborhood's gradient energy, which an edge in a textured region must exceed.
_CHANNEL_ONES = np.ones((1, 3), np.float32)


def compute_orientation_field(image: Array) -> Array:
    """Compute the structure tensor's dominant orientation in each pixel.

    Args:
        image: (height, width, 3) uint8 image.

    Returns:
        (height, width, 2) cosine and sine of twice the gradient's angle, times a strength from 0 to 1.
    """
    gradient_x, gradient_y = (cv2.Sobel(image, cv2.CV_32F, *order) for order in ((1, 0), (0, 1)))
    xx, yy, xy = (
        cv2.GaussianBlur(cv2.transform(first * second, _CHANNEL_ONES), (5, 5), 1.0)
        for first, second in ((gradient_x, gradient_x), (gradient_y, gradient_y), (gradient_x, gradient_y))
    )
    energies = xx + yy
    norms = energies + _TEXTURE_WEIGHT * cv2.blur(energies, (15, 15)) + 3 * _NOISE_GRADIENT**2
    return cv2.merge([(xx - yy) / norms, 2 * xy / norms])


def compute_edge_orientations(image: Array, mask: Array, kernel_size: int) -> Array:
    """Return the (n, 2) cosine and sine of twice the gradient's angle, where `mask` is true in a float32 `image`."""
    x, y = (cv2.Sobel(image, cv2.CV_32F, *order, ksize=kernel_size)[mask] for order in ((1, 0), (0, 1)))
    return np.asarray(np.column_stack([x * x - y * y, 2 * x * y]) / (x * x + y * y + 1e-12)[:, None])
