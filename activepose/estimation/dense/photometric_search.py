"""The search for an unconstrained pose in one image by render-and-compare, with successive halving."""

import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from activepose.estimation.dense.configs.photometric import PhotometricConfig
from activepose.estimation.dense.correspondences import CenterDetection, is_on_same_ray
from activepose.estimation.dense.object_model import ObjectModel
from activepose.estimation.dense.patch_matching import SCORING_DIAMETER_PIXELS, PatchCorrelation
from activepose.estimation.dense.pose_constraints import UNCONSTRAINED_POSE
from activepose.estimation.dense.view_prediction import DenseViewPrediction
from activepose.geometry.poses import Pose, make_pose, make_rotation_from_vector, transform_points

_AREA_MERIT_WEIGHT = 0.1  # Per unit of log area. Without it, a small pose on one part of the object would do as well.
_SEPARATION_MERIT_WEIGHT = 0.3
_SEARCH_RADIUS_DIAMETERS = 0.18
_SEARCH_PATCH_COUNT = 48
_RESTART_ANGLES = (-0.4, 0.4, math.pi)  # About each principal axis, in radians.
_DUPLICATE_DISTANCE = 0.04  # In diameters, and in log depth.


class ScoredPose(NamedTuple):
    """A pose in one image.

    Attributes:
        camera_from_body: The pose.
        agreement: Its `PatchCorrelation.agreement`.
        merit: Its result of `compute_merit`.
    """

    camera_from_body: Pose
    agreement: float
    merit: float


def compute_merit(correlation: PatchCorrelation) -> float:
    """Return the agreement, plus terms for the silhouette's area and color separation. It ranks poses in one image."""
    pair = correlation.pair
    area_merit = _AREA_MERIT_WEIGHT * pair.compute_log_area()
    return correlation.agreement + area_merit + _SEPARATION_MERIT_WEIGHT * pair.compute_color_separation()


class PhotometricSearch:
    """The best poses near one detection. Construction searches from the best grid rotations of a re-centered crop.

    Args:
        object_model: An object whose mesh has colors.
        view: The view of `detection`.
        detection: The initial center.
        config: The schedule.

    Attributes:
        poses: Distinct poses by descending merit. It is empty if the network finds the object absent.
    """

    def __init__(
        self,
        object_model: ObjectModel,
        view: DenseViewPrediction,
        detection: CenterDetection,
        config: PhotometricConfig,
    ) -> None:
        self._object_model = object_model
        self._view = view
        self._config = config
        self._remaining_restart_count = config.restart_count
        (prediction,) = view.predictor.predict_correspondences(view.pyramid, [detection])
        recentered_detection = detection._replace(center=prediction.center)
        (prediction,) = view.predictor.predict_correspondences(view.pyramid, [recentered_detection])
        self.poses: list[ScoredPose] = []
        if prediction.presence_probability > view.config.single_view.min_presence_probability:
            self.poses = self._optimize_poses(
                object_model.find_coarse_poses(prediction, view.observed, config.rotation_count)
            )

    def restart_from_best_pose(self) -> None:
        """Search again from the best pose, its tilts and its half turns, for as long as that finds a better one."""
        object_model = self._object_model
        while self._remaining_restart_count and self.poses[0].agreement < self._config.max_restart_agreement:
            self._remaining_restart_count -= 1
            best = self.poses[0]
            center = transform_points(best.camera_from_body, object_model.center)
            rotations = (
                best.camera_from_body[:3, :3] @ make_rotation_from_vector(angle * axis)
                for axis, angle in product(object_model.principal_axes, _RESTART_ANGLES)
            )
            new_poses = self._optimize_poses(
                [
                    best.camera_from_body,
                    *(object_model.translate_to_center(make_pose(rotation), center) for rotation in rotations),
                ]
            )
            poses = sorted(self.poses + new_poses, key=lambda pose: -pose.merit)
            indices = self._select_distinct_poses([pose.camera_from_body for pose in poses], self._config.rounds[-1][1])
            self.poses = [poses[index] for index in indices]
            if self._is_duplicate(best.camera_from_body, self.poses[0].camera_from_body):
                self._remaining_restart_count = 0

    def _optimize_poses(self, initial_poses: Sequence[Pose]) -> list[ScoredPose]:
        search_pixels = self._config.search_diameter_pixels
        radius = round(_SEARCH_RADIUS_DIAMETERS * search_pixels)
        poses = list(initial_poses)
        for correlation in self._correlate_poses(initial_poses, search_pixels, radius, _SEARCH_PATCH_COUNT):
            poses += correlation.search_similarities()
        poses = [poses[index] for index in self._select_distinct_poses(poses, len(poses))]
        for diameter_pixels, kept_count in self._config.rounds:
            correlations = self._correlate_poses(poses, diameter_pixels, max_patch_count=diameter_pixels)
            if len(correlations) > kept_count:
                correlations.sort(key=compute_merit, reverse=True)
            indices = self._select_distinct_poses([item.camera_from_body for item in correlations], kept_count)
            poses = [self._update_pose(correlations[index]) for index in indices]
        scored_poses = [
            ScoredPose(camera_from_body=item.camera_from_body, agreement=item.agreement, merit=compute_merit(item))
            for item in self._correlate_poses(poses, SCORING_DIAMETER_PIXELS, radius=0)
        ]
        return sorted(scored_poses, key=lambda pose: -pose.merit)

    def _correlate_poses(
        self, poses: Iterable[Pose], diameter_pixels: int, radius: int = 3, max_patch_count: int = 100
    ) -> list[PatchCorrelation]:
        """Poses that are not in front of the camera are left out."""
        object_model = self._object_model
        return [
            PatchCorrelation(object_model, self._view.pyramid, pose, diameter_pixels, radius, max_patch_count)
            for pose in poses
            if transform_points(pose, object_model.center)[2] > object_model.diameter / 2
        ]

    def _update_pose(self, correlation: PatchCorrelation) -> Pose:
        solution = self._object_model.initialize_solution(
            self._view.exact_prior, 0, correlation.camera_from_body, UNCONSTRAINED_POSE
        )
        return solution.solve_pose({0: [correlation.make_residuals()]}, max_iterations=2).get_camera_from_body(0)

    def _select_distinct_poses(self, poses: Sequence[Pose], max_count: int) -> list[int]:
        indices: list[int] = []
        for index, pose in enumerate(poses):
            if len(indices) < max_count and not any(self._is_duplicate(poses[other], pose) for other in indices):
                indices.append(index)
        return indices

    def _is_duplicate(self, pose_a: Pose, pose_b: Pose) -> bool:
        object_model = self._object_model
        center_a = transform_points(pose_a, object_model.center)
        center_b = transform_points(pose_b, object_model.center)
        return bool(
            np.abs(center_a[2] - center_b[2]) < _DUPLICATE_DISTANCE * center_a[2]
            and is_on_same_ray(center_a, center_b, _DUPLICATE_DISTANCE * object_model.diameter)
            and object_model.compute_rotation_distance(pose_a, pose_b) < _DUPLICATE_DISTANCE
        )
