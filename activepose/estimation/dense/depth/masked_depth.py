"""The measured depth inside a predicted mask, and how accurate it is relative to the object's size."""

import math

import numpy as np

from activepose.estimation.dense.config import CORRESPONDENCE_STRIDE
from activepose.estimation.dense.correspondences import CorrespondencePrediction
from activepose.geometry.depth_map import DepthMap

CENTER_DEPTH = 0.12  # The typical distance from the visible surface to the center, in diameters.
_MIN_MEASURED_FRACTION = 0.2  # Of the visible mask.
_MAX_NOISE_SIGMA = 0.06  # In diameters. Noisier depth does not show an object's shape.
_MESH_TOLERANCE = 0.012  # In diameters.
_RELATIVE_TOLERANCE = 0.003  # Of the depth.
_TOLERANCE_SIGMAS = 2.0


def measure_masked_depth(prediction: CorrespondencePrediction) -> float | None:
    """Return the weighted median of the depth in the visible mask, in meters, or None if too little is measured."""
    depth_map = prediction.pyramid.depth_map
    if depth_map is None:
        return None
    grid_side = prediction.camera.width // CORRESPONDENCE_STRIDE
    depths = depth_map.resample_depth(prediction.camera.resize_to(grid_side, grid_side)).ravel()
    weights = np.square(prediction.visible_probabilities)
    order = depths.argsort()
    cumulative_weights = (weights * (depths > 0))[order].cumsum()
    if cumulative_weights[-1] <= _MIN_MEASURED_FRACTION * weights.sum():
        return None
    return float(depths[order[cumulative_weights.searchsorted(cumulative_weights[-1] / 2)]])


def has_usable_depth(prediction: CorrespondencePrediction, diameter: float) -> bool:
    """Return whether enough of the mask is measured, with little enough noise for an object of `diameter` meters."""
    depth_map = prediction.pyramid.depth_map
    if depth_map is None or (depth := measure_masked_depth(prediction)) is None:
        return False
    # The noise is scaled to the predicted distance, so that depth in a wrong unit is not ignored as noisy.
    return bool(depth_map.compute_noise_sigma(depth) * prediction.center[2] / depth < _MAX_NOISE_SIGMA * diameter)


def compute_depth_tolerance(depth_map: DepthMap, depth: float, diameter: float) -> float:
    """Return how far a correct surface at `depth` may be from its measurement. All three are in meters."""
    noise = _TOLERANCE_SIGMAS * depth_map.compute_noise_sigma(depth)
    return math.hypot(_MESH_TOLERANCE * diameter, _RELATIVE_TOLERANCE * depth, min(noise, 0.15 * diameter))
