"""Inverse Transform based Domain Randomization (ITDR): equation 1 of Ren et al."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from activepose.estimation.estimate import Estimate, check_reference_frame
from activepose.estimation.estimator import Estimator, EstimatorCapabilities
from activepose.estimation.itdr.config import ItdrConfig, compute_itdr_image_size
from activepose.estimation.itdr.rectified_view import RectifiedView
from activepose.estimation.itdr.view_validation import find_camera_conflict, find_transform_conflict
from activepose.estimation.metadata import NETWORK_FILENAME, ModelMetadata
from activepose.estimation.observation import Observation
from activepose.estimation.onnx_session import open_onnx_session
from activepose.geometry.poses import Array, Pose, invert_pose, transform_points
from activepose.geometry.symmetry.pose_averaging import compute_mean_pose
from activepose.geometry.symmetry.symmetries import Symmetries
from activepose.scenes.observed import Observed
from activepose.scenes.scene import Scene

_MISDETECTION_ODDS_FLOOR = 0.01  # Views with lower odds of a misdetection get nearly equal weights.
_MAX_MISDETECTION_LOGIT = 30.0  # Prevents overflow.
_MIN_DETECTED_WEIGHT = 1 / (_MISDETECTION_ODDS_FLOOR + 1)  # That of a detection probability of one half.
_DEFAULT_TOLERANCE = 0.25  # In diameters, between one view's center and the mean.


@dataclass(frozen=True, eq=False)
class ItdrViewPrediction:
    """The pose predicted from one image.

    Attributes:
        observed: The view's camera and reported poses.
        reference_from_part: The predicted pose.
        weight: The weight in the mean, near 0 if the part is occluded. The paper uses equal weights.
    """

    observed: Observed
    reference_from_part: Pose
    weight: float = 1.0


class ItdrEstimator(Estimator[ItdrViewPrediction]):
    """Regresses a pose from each image, inverts each view's known transform, and averages.

    Args:
        model_directory: The directory with the ONNX graph.
        metadata: The contents of its `model.json`.
        config: The network's input and output geometry.
        scene: The scene that the model was trained on.
        device: Where the network runs, as for `Model`.
    """

    capabilities = EstimatorCapabilities(
        provides_covariance=False,
        provides_verdicts=False,
        supports_contour_correction=False,
        supports_tracking=False,
        requires_cell_poses=True,
        requires_trained_placement=True,
        predictions_retain_images=False,
    )

    def __init__(
        self, model_directory: Path, metadata: ModelMetadata, config: ItdrConfig, scene: Scene, device: str
    ) -> None:
        self._config = config
        self._scene = scene
        self._session = open_onnx_session(model_directory / NETWORK_FILENAME, metadata.graph_digest, device)
        self._input_names = [graph_input.name for graph_input in self._session.get_inputs()]

    @classmethod
    def from_directory(cls, model_directory: Path, metadata: ModelMetadata, scene: Scene, device: str) -> Self:
        return cls(model_directory, metadata, metadata.get_config(ItdrConfig, model_directory), scene, device)

    @staticmethod
    def compute_training_image_size(scene: Scene) -> tuple[int, int]:
        return compute_itdr_image_size(scene)

    def validate_view(self, observed: Observed) -> str | None:
        camera_conflict = find_camera_conflict(self._scene, self._config.image_size, observed)
        return camera_conflict or find_transform_conflict(self._scene, self._config.part, observed)

    def predict_view(self, observation: Observation) -> ItdrViewPrediction:
        view = RectifiedView(config=self._config, nominal_camera=self._scene.camera, observed=observation.observed)
        inputs = {
            "picture": view.rectify_image(observation.rgb),
            "hints": view.landmark_priors,
            "slant": view.view_direction,
        }
        outputs = self._session.run(None, {name: inputs[name][None] for name in self._input_names})
        position, rotation, landmarks, detection_logit = (batch[0] for batch in outputs)
        # The error of a misdetection dwarfs that of a correct detection, so its odds determine the variance.
        misdetection_odds = math.exp(min(-float(detection_logit), _MAX_MISDETECTION_LOGIT))
        return ItdrViewPrediction(
            observed=observation.observed,
            reference_from_part=view.decode_pose(position, rotation, landmarks),
            weight=1 / (_MISDETECTION_ODDS_FLOOR + misdetection_odds),
        )

    def fuse_views(
        self, view_predictions: Sequence[ItdrViewPrediction], relative_to: str | None = None
    ) -> list[Estimate]:
        predictions = [
            prediction for prediction in view_predictions if np.isfinite(prediction.reference_from_part).all()
        ]
        if not predictions:
            return []
        config = self._config
        reference = relative_to or config.reference
        check_reference_frame(reference, [prediction.observed for prediction in predictions])
        symmetries = self._scene.parts[config.part].symmetries
        estimate = fuse_itdr_predictions(
            predictions, config.part, config.reference, np.array(config.centre), symmetries
        )
        if self._has_disagreeing_view(predictions, estimate):
            return [replace(estimate, reference=reference, verdict="inconsistent", cause="motion")]
        return [replace(estimate, reference=reference)]

    def close(self) -> None:
        del self._session  # ONNX Runtime frees a session with its last reference.

    def _has_disagreeing_view(self, predictions: Sequence[ItdrViewPrediction], estimate: Estimate) -> bool:
        """Return whether a view that detects the part puts its center far from that of `estimate`."""
        acceptance = predictions[-1].observed.acceptance or self._scene.spec.acceptance
        tolerance = acceptance.tolerance or _DEFAULT_TOLERANCE * 2 * self._scene.parts[estimate.part].mesh.radius
        center = np.array(self._config.centre)
        min_weight = min(_MIN_DETECTED_WEIGHT, max(prediction.weight for prediction in predictions))
        return any(
            math.dist(
                transform_points(prediction.reference_from_part, center),
                transform_points(estimate.reference_from_part(prediction.observed), center),
            )
            > tolerance
            for prediction in predictions
            if prediction.weight >= min_weight
        )


def fuse_itdr_predictions(
    view_predictions: Sequence[ItdrViewPrediction], part: str, reference: str, center: Array, symmetries: Symmetries
) -> Estimate:
    """Invert each view's known transform, and compute the weighted mean pose.

    Args:
        view_predictions: At least one prediction.
        part: The part's name in the scene.
        reference: The name of the frame that the predictions are relative to.
        center: (3,) point in the part frame at which positions are averaged, in meters.
        symmetries: The part's symmetries.

    Returns:
        An accepted estimate without a covariance.
    """
    world_from_frames = np.array([prediction.observed.get_world_pose(part) for prediction in view_predictions])
    world_from_parts = [
        prediction.observed.get_world_pose(reference) @ prediction.reference_from_part
        for prediction in view_predictions
    ]
    frame_from_parts = list(invert_pose(world_from_frames) @ world_from_parts)
    weights = [prediction.weight for prediction in view_predictions]
    frame_from_part = compute_mean_pose(frame_from_parts, center, symmetries, weights)
    return Estimate(part=part, reference=reference, frame_from_part=frame_from_part)
