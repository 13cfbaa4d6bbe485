"""The test of a depth image's unit against the distances that the network predicts from the color image."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from activepose.estimation.dense.configs.depth import DepthSearchConfig
from activepose.estimation.dense.correspondences import CorrespondencePrediction
from activepose.estimation.dense.depth.masked_depth import CENTER_DEPTH, measure_masked_depth
from activepose.estimation.dense.depth.search import search_depth_poses
from activepose.estimation.dense.object_model import ObjectModel
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.scenes.observed import Observed

# The ratios of common units: decimal ones, inches and feet, and sensors' steps of 1/4, 1/5 and 1/8 mm.
_UNIT_FACTORS = np.array([2.54, 3.2808, 4, 5, 8, 10, 25.4, 39.37, 100, 304.8, 1000, 10_000])
_MIN_FACTOR = 2.2  # A smaller ratio could be a similar part of another size.
_MAX_PREDICTION_ERROR = 0.25  # Of the logarithm of a predicted distance.
_TESTED_PREDICTION_COUNT = 4
_MIN_CONFIRMING_LOGIT = 1.0


def find_unit_error(
    predictions: Sequence[CorrespondencePrediction],
    object_models: Sequence[ObjectModel],
    observed: Observed,
    config: DepthSearchConfig,
) -> str | None:
    """Test whether the objects fit the depth only after it is divided by a factor.

    A false detection on a distant background also has a wrong distance, so a ratio alone is no error.

    Args:
        predictions: The predictions of one view that has depth.
        object_models: All objects, by index.
        observed: The view's reported poses.
        config: The schedule of the search.

    Returns:
        A description of the error, or None.
    """
    log_ratios = {}
    for prediction in sorted(predictions, key=lambda prediction: -prediction.confidence):
        surface_depth = prediction.center[2] - CENTER_DEPTH * object_models[prediction.object_index].diameter
        if surface_depth > 0 and (depth := measure_masked_depth(prediction)) is not None:
            log_ratios[prediction] = math.log(depth / surface_depth)
    suspects = [prediction for prediction, log_ratio in log_ratios.items() if abs(log_ratio) > math.log(_MIN_FACTOR)]
    others = [prediction for prediction in log_ratios if prediction not in suspects]
    if sum(item.confidence for item in suspects) <= sum(item.confidence for item in others):
        return None

    def fits_depth(prediction: CorrespondencePrediction) -> bool:
        results = search_depth_poses(object_models[prediction.object_index], prediction, observed, config)
        return any(consistency.logit > _MIN_CONFIRMING_LOGIT for _, consistency in results)

    if any(map(fits_depth, others[:_TESTED_PREDICTION_COUNT])):
        return None
    for prediction in suspects[:_TESTED_PREDICTION_COUNT]:
        for factor in _list_candidate_factors(log_ratios[prediction]):
            if fits_depth(replace(prediction, pyramid=_divide_depth(prediction.pyramid, factor))):
                return (
                    f"the depth is about {factor:.5g} times the distance at which the color image shows "
                    f"{object_models[prediction.object_index].name}, so its unit is wrong. Divide the depth scale by "
                    f"{factor:.5g}, or correct the mesh's units"
                )
    return None


def _list_candidate_factors(log_ratio: float) -> list[float]:
    """Return the ratios of common units near a measured ratio, the nearest first, and then that ratio itself."""
    log_factors = math.copysign(1, log_ratio) * np.log(_UNIT_FACTORS)
    errors = np.abs(log_factors - log_ratio)
    nearest = errors.argsort()[: np.count_nonzero(errors < _MAX_PREDICTION_ERROR)]
    return [*np.exp(log_factors[nearest]).tolist(), float(f"{math.exp(log_ratio):.2g}")]


def _divide_depth(pyramid: ImagePyramid, factor: float) -> ImagePyramid:
    assert pyramid.depth_map is not None
    return ImagePyramid(*pyramid.get_level(math.inf), pyramid.depth_map.depth / factor)
