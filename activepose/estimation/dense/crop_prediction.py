"""Correspondence prediction for the detections of several objects in one image, in two batches of crops."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from activepose.estimation.dense.configs.single_view import SingleViewConfig
from activepose.estimation.dense.correspondences import (
    CenterDetection,
    CorrespondencePrediction,
    CorrespondencePredictor,
    is_on_same_ray,
)
from activepose.estimation.dense.object_model import ObjectModel
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.poses import Array


class CropRequest(NamedTuple):
    """Where to predict the correspondences of one object.

    Attributes:
        object_model: The object.
        detections: Its detections.
        existing_predictions: Earlier predictions in this view. Duplicates of these are dropped.
        max_count: The maximum number of crops to keep after the first batch.
    """

    object_model: ObjectModel
    detections: Sequence[CenterDetection]
    existing_predictions: Sequence[CorrespondencePrediction] = ()
    max_count: int | None = None


def predict_new_correspondences(
    pyramid: ImagePyramid, requests: Sequence[CropRequest], predictor: CorrespondencePredictor, config: SingleViewConfig
) -> list[list[CorrespondencePrediction]]:
    """Predict correspondences for each detection, and again around the predicted center if the crop is off it.

    Args:
        pyramid: The undistorted image.
        requests: The detections of each object.
        predictor: The networks.
        config: The selection thresholds.

    Returns:
        For each request, the new predictions by descending confidence.
    """
    first_batch = _predict_batch(pyramid, [request.detections for request in requests], predictor)
    centered_predictions: list[list[CorrespondencePrediction]] = [[] for _ in requests]
    centered_detections: list[list[CenterDetection]] = [[] for _ in requests]
    for index, (request, predictions) in enumerate(zip(requests, first_batch, strict=True)):
        object_model = request.object_model
        detections = dict(zip(predictions, request.detections, strict=True))
        selected = _select_confident_predictions(predictions, object_model, config, config.first_crop_threshold_factor)
        for prediction in selected[: request.max_count]:
            is_negligible = prediction.confidence < config.min_recentered_confidence
            if is_negligible or is_crop_centered(detections[prediction], prediction.center, object_model, config):
                centered_predictions[index].append(prediction)
            else:
                centered_detections[index].append(
                    CenterDetection(object_index=object_model.index, center=prediction.center)
                )
    second_batch = _predict_batch(pyramid, centered_detections, predictor)
    return [
        _select_new_predictions(kept + repeated, request, config)
        for request, kept, repeated in zip(requests, centered_predictions, second_batch, strict=True)
    ]


def is_crop_centered(
    detection: CenterDetection, center: Array, object_model: ObjectModel, config: SingleViewConfig
) -> bool:
    """Return whether the crop of `detection` is as near to (3,) `center` as the re-centered crops of training are."""
    has_scale = abs(math.log(center[2] / detection.center[2])) < config.max_log_scale_error
    return has_scale and is_on_same_ray(detection.center, center, config.max_center_offset * object_model.diameter)


def _predict_batch(
    pyramid: ImagePyramid, detection_lists: Sequence[Sequence[CenterDetection]], predictor: CorrespondencePredictor
) -> list[list[CorrespondencePrediction]]:
    all_detections = [detection for detections in detection_lists for detection in detections]
    predictions = iter(predictor.predict_correspondences(pyramid, all_detections))
    return [list(islice(predictions, len(detections))) for detections in detection_lists]


def _select_new_predictions(
    candidates: list[CorrespondencePrediction], request: CropRequest, config: SingleViewConfig
) -> list[CorrespondencePrediction]:
    tolerance = config.duplicate_distance * request.object_model.diameter
    predictions = list(request.existing_predictions)
    for candidate in _select_confident_predictions(candidates, request.object_model, config, 1.0):
        if not any(is_on_same_ray(prediction.center, candidate.center, tolerance) for prediction in predictions):
            predictions.append(candidate)
    return predictions[len(request.existing_predictions) :]


def _select_confident_predictions(
    predictions: list[CorrespondencePrediction],
    object_model: ObjectModel,
    config: SingleViewConfig,
    threshold_factor: float,
) -> list[CorrespondencePrediction]:
    """Return the most confident prediction for each possible instance, and any others near the best confidence."""
    min_presence = threshold_factor * config.min_presence_probability
    candidates = [prediction for prediction in predictions if prediction.presence_probability > min_presence]
    if not candidates:
        return []
    candidates.sort(key=lambda prediction: -prediction.confidence)
    min_confidence = threshold_factor * config.min_relative_confidence * candidates[0].confidence
    confident_count = sum(prediction.confidence >= min_confidence for prediction in candidates)
    return candidates[: max(confident_count, object_model.max_instance_count)]
