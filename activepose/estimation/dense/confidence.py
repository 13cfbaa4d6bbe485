"""The calibrated score and covariance of a pose, and `confidence.json`, which stores a model's calibration."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, FiniteFloat, ValidationError
from scipy.special import stdtr

from activepose.errors import UserError
from activepose.estimation.dense.depth.features import RANKING_WEIGHTS
from activepose.estimation.evidence import PoseEvidence
from activepose.geometry.poses import Array
from activepose.io.atomic import write_atomic

CONFIDENCE_FILENAME = "confidence.json"
_CORRECT_ERROR_DIAMETERS = 0.2  # The score is the probability of a smaller error.
_ERROR_DEGREES_OF_FREEDOM = 5  # Of the Student's t distribution that models the heavy tails of pose errors.
ERROR_WEIGHT_FIELDS = ("along_ray_weights", "across_ray_weights", "rotation_weights")


class ConfidenceCalibration(BaseModel):
    """The contents of `confidence.json`. The field names are its keys.

    Weights are by feature name. A feature without a weight here has that of `DEFAULT_CALIBRATION`, or else 0.

    Attributes:
        format_version: The version of this file's format.
        support_weights: Give the logit that the images show the part at about this pose.
        along_ray_weights: Give the logarithm of the standard deviation of a view's position along its ray, as a
            fraction of the distance.
        across_ray_weights: The same across its ray, in diameters.
        rotation_weights: The same for the rotation about each axis, in radians.
        sample_count: The number of held-out estimates that it was fitted to.
    """

    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    support_weights: dict[str, FiniteFloat]
    along_ray_weights: dict[str, FiniteFloat]
    across_ray_weights: dict[str, FiniteFloat]
    rotation_weights: dict[str, FiniteFloat]
    sample_count: int = 0

    def compute_support_logit(self, features: Mapping[str, float]) -> float:
        """Return the log odds that the pose is correct, apart from a position error that its covariance allows."""
        return self._compute_weighted_sum("support_weights", features)

    def compute_covariance(self, evidence: PoseEvidence) -> Array:
        """Return the (6, 6) base covariance plus that of the errors that the fit does not model."""
        log_sigmas = [self._compute_weighted_sum(field, evidence.features) for field in ERROR_WEIGHT_FIELDS]
        information = np.tensordot(np.exp(-2 * np.array(log_sigmas)), compute_unit_information(evidence), 1)
        basis = evidence.twist_basis
        return evidence.base_covariance + basis @ np.linalg.inv(basis.T @ information @ basis) @ basis.T

    def _compute_weighted_sum(self, field: str, features: Mapping[str, float]) -> float:
        weights: dict[str, float] = getattr(DEFAULT_CALIBRATION, field) | getattr(self, field)
        return sum(weights.get(name, 0.0) * value for name, value in features.items())


# Fitted to held-out renders of several models. docs/confidence.md gives the method.
DEFAULT_CALIBRATION = ConfidenceCalibration(
    support_weights={
        "bias": 2.82,
        "edge_inlier_fraction": 1.39,
        "mask_iou": 0.34,
        "match_probability": 1.18,
        "merit_margin": 0.73,
        "outlier_view_count": -0.85,
        "photometric_agreement": 0.15,
        "photometric_search": 0.57,
        "presence": 0.33,
        "second_pass": -0.66,
        "surplus": -3.17,
        "viewpoint_count": 0.77,
        "visible_fraction": 0.86,
    }
    | RANKING_WEIGHTS,
    along_ray_weights={
        "rgbd_bias": -6.0,
        "bias": -3.93,
        "edge_inlier_fraction": -0.14,
        "mask_iou": -0.05,
        "match_probability": -0.14,
    },
    across_ray_weights={
        "bias": -5.06,
        "rgbd_bias": -4.8,
        "edge_inlier_fraction": -0.18,
        "mask_iou": -0.26,
        "match_probability": -0.25,
        "outlier_view_count": -0.05,
        "presence": 0.06,
        "viewpoint_count": -0.35,
        "visible_fraction": -0.35,
    },
    rotation_weights={
        "bias": -3.91,
        "rgbd_bias": -3.9,
        "edge_inlier_fraction": -0.56,
        "mask_iou": -0.27,
        "match_probability": -0.64,
        "outlier_view_count": -0.11,
        "presence": 0.08,
        "second_pass": 0.19,
        "viewpoint_count": -0.29,
        "visible_fraction": -0.49,
    },
)


def compute_unit_information(evidence: PoseEvidence) -> Array:
    """Compute the mean information of the views for unit standard deviations.

    Args:
        evidence: Gives the rays and their weights.

    Returns:
        (3, 6, 6) information for a unit standard deviation along the ray, across it, and in rotation.
    """
    squared_distances = (evidence.rays**2).sum(axis=1)
    projections = np.einsum("vi,vj,v->vij", evidence.rays, evidence.rays, 1 / squared_distances)
    information = np.zeros((3, 6, 6))
    information[0, :3, :3] = np.tensordot(evidence.view_weights / squared_distances, projections, 1)
    information[1, :3, :3] = (np.eye(3) - np.tensordot(evidence.view_weights, projections, 1)) / evidence.diameter**2
    information[2, 3:, 3:] = np.eye(3)
    return information


def compute_max_position_sigma(covariance: Array) -> float:
    """Return the standard deviation of the position along its worst axis, in meters, for a (6, 6) `covariance`."""
    return math.sqrt(max(0.0, np.linalg.eigvalsh(covariance[:3, :3])[-1]))


def compute_precision_probability(covariance: Array, diameter: float) -> float:
    """Return the probability of a position error under 0.2 diameters, along its worst axis."""
    sigma = max(compute_max_position_sigma(covariance), 1e-12)
    scale = sigma * math.sqrt(1 - 2 / _ERROR_DEGREES_OF_FREEDOM)
    return float(2 * stdtr(_ERROR_DEGREES_OF_FREEDOM, _CORRECT_ERROR_DIAMETERS * diameter / scale) - 1)


def read_calibration(model_directory: Path) -> ConfidenceCalibration:
    """Read a model's calibration.

    Args:
        model_directory: A dense model's directory.

    Returns:
        Its calibration, or `DEFAULT_CALIBRATION` if it has none.

    Raises:
        UserError: The file is corrupt, or has a newer format.
    """
    path = model_directory / CONFIDENCE_FILENAME
    if not path.is_file():
        return DEFAULT_CALIBRATION
    try:
        return ConfidenceCalibration.model_validate_json(path.read_bytes())
    except ValidationError as error:
        details = error.errors()[0]
        raise UserError(
            f"{path} is corrupt or from a newer activepose ({'.'.join(map(str, details['loc'])) or details['msg']}). "
            "Delete it, and run `activepose calibrate-confidence` on the model."
        ) from None


def write_calibration(calibration: ConfidenceCalibration, model_directory: Path) -> None:
    """Write a model's calibration atomically.

    Raises:
        UserError: `model_directory` cannot be written.
        DiskFullError: The disk is full.
    """
    path = model_directory / CONFIDENCE_FILENAME
    try:
        write_atomic(path, calibration.model_dump_json(indent=1).encode())
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror}. Calibrate a copy of the model.") from None
