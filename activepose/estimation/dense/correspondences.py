"""Detections and dense 2D-3D correspondences, and the interface of whatever predicts them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from activepose.geometry.cameras import Camera
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.poses import Array


class CenterDetection(NamedTuple):
    """A candidate object center.

    Attributes:
        object_index: An index into `DenseConfig.bodies`.
        center: (3,) position in the camera frame, in meters.
        score: The detector's score, from 0 to 1.
    """

    object_index: int
    center: Array
    score: float = 1.0


@dataclass(frozen=True, eq=False)
class CorrespondencePrediction:
    """The correspondences of one crop. Cells are in row-major order. Points are in diameters from the center.

    Attributes:
        object_index: An index into `DenseConfig.bodies`.
        pyramid: The image that the crop is from.
        camera: The crop's camera.
        presence_probability: The probability that this object is at the center of the crop.
        center: (3,) predicted object center in the camera frame, in meters.
        mask_logits: (2, side, side) logits of the visible mask and the amodal mask.
        visible_probabilities: (cells,) visible mask.
        amodal_probabilities: (cells,) amodal mask.
        fragment_probabilities: (cells, fragments) distribution over the surface fragments.
        candidate_probabilities: (cells, k) probabilities of the k most likely fragments, in descending order.
        candidate_points: (cells, k, 3) surface point for each of those fragments.
        point_sigmas: (cells,) standard deviation of a candidate point on each axis.
    """

    object_index: int
    pyramid: ImagePyramid
    camera: Camera
    presence_probability: float
    center: Array
    mask_logits: Array
    visible_probabilities: Array
    amodal_probabilities: Array
    fragment_probabilities: Array
    candidate_probabilities: Array
    candidate_points: Array
    point_sigmas: Array

    @cached_property
    def confidence(self) -> float:
        """The certainty of the points and the mask, from 0 to 1: about the highest consistency score of any pose."""
        visible = self.visible_probabilities
        amodal = self.amodal_probabilities
        point_confidence = visible @ self.candidate_probabilities[:, :3].sum(axis=1) / (visible.sum() + 1e-6)
        return float(point_confidence * (amodal @ amodal) / (amodal.sum() + 1e-6) * self.presence_probability**0.25)


class CorrespondencePredictor(Protocol):
    """The learned part of the dense method. It may be called from several threads."""

    def detect_objects(self, pyramid: ImagePyramid, upscale_factor: float = 1.0) -> list[CenterDetection]:
        """Detect candidate object centers.

        Args:
            pyramid: The undistorted image.
            upscale_factor: The image scale, relative to the training scale.

        Returns:
            The detections of all objects, by descending score.
        """
        ...

    def predict_correspondences(
        self, pyramid: ImagePyramid, detections: Sequence[CenterDetection]
    ) -> list[CorrespondencePrediction]:
        """Predict correspondences in a crop around each detection.

        Args:
            pyramid: The undistorted image.
            detections: The object and the center of each crop. There may be none.

        Returns:
            One prediction for each detection, in order.
        """
        ...

    def close(self) -> None:
        """Free the predictor's resources. The estimator calls this when it is closed."""
        ...


def is_on_same_ray(point_a: Array, point_b: Array, tolerance: float) -> bool:
    """Return whether two (3,) camera-frame points share a ray, within `tolerance` meters at the depth of `point_a`."""
    return math.dist(point_a[:2], point_b[:2] * (point_a[2] / point_b[2])) < tolerance


def select_predictions_near_ray(
    predictions: Sequence[CorrespondencePrediction], point: Array, tolerance: float
) -> list[CorrespondencePrediction]:
    """Return the predictions for whose center `is_on_same_ray(point, center, tolerance)` holds, in their order."""
    centers = np.reshape([prediction.center for prediction in predictions], (-1, 3))
    distances = np.linalg.norm(centers[:, :2] * (point[2] / centers[:, 2:]) - point[:2], axis=1)
    return [predictions[index] for index in np.flatnonzero(distances < tolerance).tolist()]
