"""Coarse pose estimation by exhaustive search over a grid on SO(3). Symmetric objects need no special case."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from activepose.estimation.dense.config import CORRESPONDENCE_STRIDE, ObjectConfig
from activepose.estimation.dense.correspondences import CorrespondencePrediction
from activepose.estimation.dense.view_templates import ViewTemplates
from activepose.geometry.poses import Array, Pose, compute_view_alignment, make_pose
from activepose.scenes.symmetry_specs import parse_symmetry_spec

_ROLL_COUNT = 24
_GRID_SPACING = 0.25  # In radians, approximately, for both directions and rolls.
_OUTLIER_LIKELIHOOD = 0.01
_SCORE_MARGIN = 1.2  # The mean log likelihood by which a returned pose may trail the best.
_SUPPRESSION_ANGLE = math.radians(40)


class RotationScores(NamedTuple):
    """The admissible grid rotations for one crop, n in all, each with k template points.

    Attributes:
        template_indices: (n,) view direction of each rotation.
        rotations: (n, 3, 3) rotations from the body frame to a camera frame whose z axis is the center's ray.
        cell_indices: (n, k) cell of each point, in the row-major order of `compute_fragment_log_likelihoods`.
        scores: (n,) mean log likelihood of the points' fragments.
    """

    template_indices: Array
    rotations: Array
    cell_indices: Array
    scores: Array


class RotationSearch:
    """Templates of one object: for each grid rotation, the image offsets and the fragments of visible points.

    Args:
        object_config: The object's geometry.
        templates: Its visible points from each view direction.
    """

    def __init__(self, object_config: ObjectConfig, templates: ViewTemplates) -> None:
        self._object_config = object_config
        self._symmetry_rotations = parse_symmetry_spec(object_config.symmetries).sample_transforms(24)[:, :3, :3]
        rolls = Rotation.from_euler("z", np.arange(_ROLL_COUNT)[:, None] * 2 * np.pi / _ROLL_COUNT).as_matrix()
        rotations = rolls @ templates.rotations[:, None]
        self._rotations = rotations.reshape(-1, 3, 3)
        image_axes = rotations[:, :, :2].astype(np.float32).transpose(2, 0, 1, 3)
        # (2, rotations, points) orthographic projections, in diameters.
        self._image_offsets = (image_axes @ templates.points.mT).reshape(2, len(self._rotations), -1)
        self._fragment_indices = np.repeat(templates.fragment_indices, _ROLL_COUNT, axis=0)

    def find_coarse_poses(
        self, prediction: CorrespondencePrediction, direction_constraints: Array, tolerance: float, max_count: int
    ) -> list[Pose]:
        """Score the admissible rotations at the predicted center, and apply non-maximum suppression.

        Args:
            prediction: The correspondences of one crop.
            direction_constraints: (k, 2, 3) pairs of a direction in the body frame and in the camera frame.
            tolerance: The angle by which a pair may disagree, in radians.
            max_count: The maximum number of poses.

        Returns:
            Distinct `camera_from_body`, the best first.
        """
        view_alignment = compute_view_alignment(prediction.center)
        _, rotations, _, scores = self.score_rotations(prediction, direction_constraints, tolerance)
        is_candidate = scores >= scores.max(initial=-np.inf) - _SCORE_MARGIN
        rotations = rotations[is_candidate]
        scores = scores[is_candidate]

        poses: list[Pose] = []
        while len(scores) and len(poses) < max_count:
            best_rotation = rotations[scores.argmax()]
            traces = rotations.reshape(-1, 9) @ (best_rotation @ self._symmetry_rotations).reshape(-1, 9).T
            is_distinct = traces.max(axis=1) < 1 + 2 * math.cos(_SUPPRESSION_ANGLE)
            rotations = rotations[is_distinct]
            scores = scores[is_distinct]
            rotation = view_alignment @ best_rotation
            poses.append(make_pose(rotation, prediction.center - rotation @ self._object_config.centre))
        return poses

    def score_rotations(
        self, prediction: CorrespondencePrediction, direction_constraints: Array, tolerance: float
    ) -> RotationScores:
        """Project each admissible template at the predicted center. The arguments are those of `find_coarse_poses`."""
        view_alignment = compute_view_alignment(prediction.center)
        is_admissible = np.ones(len(self._rotations), bool)
        for direction_in_body, direction_in_camera in direction_constraints:
            projection = np.outer(direction_in_camera @ view_alignment, direction_in_body).ravel()
            is_admissible &= self._rotations.reshape(-1, 9) @ projection > math.cos(tolerance + _GRID_SPACING)
        indices = np.flatnonzero(is_admissible) if len(direction_constraints) else slice(None)

        camera = prediction.camera
        grid_side = camera.width // CORRESPONDENCE_STRIDE
        log_likelihoods = compute_fragment_log_likelihoods(prediction)
        diameter_cells = camera.fx * self._object_config.diameter / prediction.center[2] / CORRESPONDENCE_STRIDE
        center_cell = (camera.project(prediction.center) + 0.5) / CORRESPONDENCE_STRIDE + 1
        cells = self._image_offsets[:, indices] * np.float32(diameter_cells)
        cells += center_cell.astype(np.float32)[:, None, None]
        flat_indices, cell_indices = cells.clip(0, grid_side + 1, out=cells).astype(np.int32)
        cell_indices *= grid_side + 2
        cell_indices += flat_indices
        np.multiply(cell_indices, log_likelihoods.shape[2], out=flat_indices)
        flat_indices += self._fragment_indices[indices]
        point_count = flat_indices.shape[1]
        return RotationScores(
            template_indices=np.flatnonzero(is_admissible) // _ROLL_COUNT,
            rotations=self._rotations[indices],
            cell_indices=cell_indices,
            scores=log_likelihoods.take(flat_indices) @ np.full(point_count, 1 / point_count, np.float32),
        )


def compute_fragment_log_likelihoods(prediction: CorrespondencePrediction) -> Array:
    """Return the (rows + 2, columns + 2, fragments) log likelihoods of a crop's cells, with a border of outliers."""
    grid_side = prediction.camera.width // CORRESPONDENCE_STRIDE
    probabilities = prediction.fragment_probabilities * prediction.amodal_probabilities[:, None]
    probabilities = probabilities.reshape(grid_side, grid_side, -1)
    blurred = cv2.GaussianBlur(probabilities, (3, 3), 0.7).reshape(probabilities.shape)
    likelihoods = np.full((grid_side + 2, grid_side + 2, blurred.shape[2]), _OUTLIER_LIKELIHOOD, np.float32)
    likelihoods[1:-1, 1:-1] += blurred
    return np.log(likelihoods, out=likelihoods)
