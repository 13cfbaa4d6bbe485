"""Cheap comparisons of a small render with the color image, which tell apart poses that fit the depth equally well."""

from typing import NamedTuple

import cv2
import numpy as np

from activepose.geometry.edge_orientations import compute_edge_orientations, compute_orientation_field
from activepose.geometry.poses import Array

_KERNEL_3X3 = np.ones((3, 3), np.uint8)
_BACKGROUND_STEP = 8  # The depth of the background behind the object, in pixel sizes.
_MIN_EDGE_CURVATURE = 3  # The Laplacian of the depth on the near side of a step, in pixel sizes.
CHANCE_EDGE_AGREEMENT = 0.15

_MIN_COLOR_PIXEL_COUNT = 16
_BLACK_LEVEL = 0.08  # Added to each channel, since the hue of a dark pixel is noise.
_CHROMATICITY_SIGMA = 0.07
_LOG_GAIN_SIGMA = 0.7
_HALF_CONTRAST_SIGMA = 0.05
_CHROMATICITY_NOISE = 0.015


class ColorSupport(NamedTuple):
    """How well the render's visible colors match the image's.

    Attributes:
        agreement: The mean similarity of hue and brightness, from 0 to 1.
        correlation: The correlation of the chromaticities, from -1 to 1. It is near 0 for a uniform color.
        contrast: The strength of the rendered color pattern, from 0 to 1.
    """

    agreement: float
    correlation: float
    contrast: float


def find_contour_pixels(scaled_depth: Array) -> tuple[Array, Array]:
    """Find the near side of each step in a rendered depth image.

    Args:
        scaled_depth: (h, w) float32 rendered depth in pixel sizes, with 0 on the background.

    Returns:
        The (h, w) mask of n pixels, and their (n, 2) result of `compute_edge_orientations`.
    """
    is_object = scaled_depth > 0
    depth = np.where(is_object, scaled_depth, scaled_depth.max() + _BACKGROUND_STEP)
    is_contour = (cv2.Laplacian(depth, cv2.CV_32F) > _MIN_EDGE_CURVATURE) & is_object
    return is_contour, compute_edge_orientations(depth, is_contour, 5)


def count_supported_edges(image: Array, scaled_depth: Array, is_occluded: Array) -> float:
    """Count the visible contour pixels on image edges of the same orientation, in excess of chance.

    Unlike a fraction, this favors a pose that explains more edges.

    Args:
        image: (h, w, 3) uint8 crop.
        scaled_depth: (h, w) float32 rendered depth in pixel sizes, with 0 on the background.
        is_occluded: (h, w) pixels that another object hides.
    """
    is_contour, orientations = find_contour_pixels(scaled_depth)
    is_visible = cv2.dilate(is_occluded.view(np.uint8), _KERNEL_3X3)[is_contour] == 0
    orientations = orientations[is_visible]
    total = float((orientations * compute_orientation_field(image)[is_contour][is_visible]).sum())
    return total - CHANCE_EDGE_AGREEMENT * len(orientations)


def measure_color_support(image: Array, rendered_colors: Array, is_occluded: Array) -> ColorSupport:
    """Compare the mesh's colors with an image.

    Args:
        image: (h, w, 3) uint8 crop.
        rendered_colors: (h, w, 4) `Appearance.colors`.
        is_occluded: (h, w) pixels that another object hides.
    """
    blurred_colors = cv2.blur(rendered_colors, (3, 3)).reshape(-1, 4)
    indices = np.flatnonzero((blurred_colors[:, 3] > 0.99) & ~is_occluded.ravel())
    if len(indices) < _MIN_COLOR_PIXEL_COUNT:
        return ColorSupport(agreement=0.0, correlation=0.0, contrast=1.0)
    observed = cv2.blur(image, (3, 3)).reshape(-1, 3).take(indices, axis=0).T / np.float32(255)
    colors = np.stack([observed, blurred_colors.take(indices, axis=0)[:, :3].T], axis=1)
    observed_hues, rendered_hues = compute_chromaticities(colors).transpose(1, 0, 2)
    observed_levels, rendered_levels = colors.mean(axis=0) + _BLACK_LEVEL
    squared_errors = np.square(observed_hues - rendered_hues).sum(axis=0) / _CHROMATICITY_SIGMA**2
    squared_errors += np.square(np.log(observed_levels / rendered_levels) / _LOG_GAIN_SIGMA)
    variance = float(rendered_hues.var(axis=1).sum())
    return ColorSupport(
        contrast=variance / (variance + _HALF_CONTRAST_SIGMA**2),
        agreement=float(np.exp(-squared_errors / 2).mean()),
        correlation=float(correlate_chromaticities(observed_hues, rendered_hues, np.ones(len(indices), np.float32))),
    )


def compute_chromaticities(colors: Array) -> Array:
    """Normalize (3, ...) sRGB `colors`, from 0 to 1, so that their channels sum to 1."""
    raised_colors = colors + _BLACK_LEVEL
    return np.asarray(raised_colors / raised_colors.sum(axis=0))


def correlate_chromaticities(first: Array, second: Array, weights: Array) -> Array:
    """Return the (...) correlations of two (3, ..., n) arrays of chromaticities, with (..., n) sample `weights`."""
    weights = weights / (weights.sum(axis=-1, keepdims=True) + 1e-6)
    first, second = (values - np.vecdot(values, weights)[..., None] for values in (first, second))
    covariance, first_variance, second_variance = (
        np.vecdot(products.sum(axis=0), weights) for products in (first * second, first * first, second * second)
    )
    noise = _CHROMATICITY_NOISE**2
    return np.asarray(covariance / np.sqrt((first_variance + noise) * (second_variance + noise)))
