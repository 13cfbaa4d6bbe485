"""The depth search of one view of a pile. Each confident pose removes its pixels from the masks of later searches."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import cv2
import numpy as np

from activepose.estimation.dense.config import CORRESPONDENCE_STRIDE
from activepose.estimation.dense.consistency import ViewConsistency
from activepose.estimation.dense.correspondences import CenterDetection, CorrespondencePrediction, is_on_same_ray
from activepose.estimation.dense.depth.masked_depth import CENTER_DEPTH
from activepose.estimation.dense.object_model import ObjectModel
from activepose.estimation.dense.pixel_claims import get_pixel_claim
from activepose.estimation.dense.view_prediction import DenseViewPrediction, PoseHypothesis
from activepose.geometry.cameras import Camera
from activepose.geometry.image_pyramid import resample_image
from activepose.geometry.poses import Array, transform_points

_MAX_MASK_WIDTH = 640  # In pixels, as is the next.
_WINDOW_SIDE = 16
_WINDOW_SIZE = 0.6  # In diameters, as is the next.
_MAX_DEPTH_SPREAD = 0.25
_KERNEL_3X3 = np.ones((3, 3), np.uint8)
_EXPLAINED_LOGIT = -9.0


class PileSearch:
    """Finds the poses of one crowded part in one view that has depth.

    Args:
        object_model: The part.
        view: The view.
    """

    def __init__(self, object_model: ObjectModel, view: DenseViewPrediction) -> None:
        self._object_model = object_model
        self._view = view
        self._config = view.config.pile_search
        camera = view.pyramid.camera
        scale = min(1.0, _MAX_MASK_WIDTH / camera.width)
        self._camera = camera.resize_to(*(max(1, round(scale * side)) for side in camera.size))
        self._explained_mask = np.zeros((self._camera.height, self._camera.width), np.uint8)
        self._explained_count = 0

    def explain_pixels(self, consistency: ViewConsistency) -> None:
        """Mark the inliers of a pose in this view if it is confident, with a margin for the errors at edges."""
        if consistency.depth is not None and consistency.logit >= self._config.min_explaining_logit:
            camera, mask = get_pixel_claim(consistency)
            dilated_mask = cv2.dilate(mask, _KERNEL_3X3)
            self._explained_mask |= resample_image(dilated_mask, camera, self._camera, cv2.INTER_NEAREST)
            self._explained_count += 1

    def search_prediction(self, prediction: CorrespondencePrediction) -> list[PoseHypothesis]:
        """Return the poses that fit the unexplained part of a prediction's mask, the best first."""
        masked = self._remove_explained_pixels(prediction)
        if masked.visible_probabilities.sum() < self._config.min_unexplained_area * masked.amodal_probabilities.sum():
            return []
        return self._recenter_poses(self._view.get_pose_hypotheses(masked, self._object_model))

    def iter_unexplained_poses(self) -> Iterator[list[PoseHypothesis]]:
        """Search at the best proposals, until several searches in a row explain nothing.

        Yields:
            The poses at one proposal. The caller passes those that it keeps to `explain_pixels` before it continues.
        """
        failure_count = 0
        for center in islice(self._iter_proposals(), self._object_model.max_instance_count):
            explained_count = self._explained_count
            if poses := self.search_prediction(self._predict_correspondences(center)):
                yield poses
                failure_count = 0 if self._explained_count > explained_count else failure_count + 1
                if failure_count == self._config.max_failure_count:
                    return

    def _iter_proposals(self) -> Iterator[Array]:
        """Yield distinct centers by descending score. A score only falls, so it is updated when it is the highest."""
        queue = [
            (-detection.score, rank, detection)
            for rank, detection in enumerate(self._view.cropped_detections + self._view.deferred_detections)
            if detection.object_index == self._object_model.index
        ]
        heapq.heapify(queue)
        tolerance = self._config.proposal_distance * self._object_model.diameter
        centers: list[Array] = []
        while queue:
            _, rank, detection = heapq.heappop(queue)
            proposal = self._move_to_unexplained_surface(detection)
            if proposal.score < self._config.min_proposal_score:
                continue
            if queue and proposal.score < -queue[0][0]:
                heapq.heappush(queue, (-proposal.score, rank, detection))
            elif not any(is_on_same_ray(proposal.center, center, tolerance) for center in centers):
                centers.append(proposal.center)
                yield proposal.center

    def _move_to_unexplained_surface(self, detection: CenterDetection) -> CenterDetection:
        """Center a detection on the top unexplained surface in a window, and scale its score by that one's coverage."""
        depth_map = self._view.pyramid.depth_map
        assert depth_map is not None
        diameter = self._object_model.diameter
        camera = Camera.from_crop_center(detection.center, _WINDOW_SIZE * diameter / _WINDOW_SIDE, _WINDOW_SIDE)
        depth = depth_map.resample_depth(camera)
        rows, columns = np.nonzero((depth > 0) & ~self._resample_explained_mask(camera))
        if not len(rows):
            return detection._replace(score=0.0)
        depths = depth[rows, columns]
        is_on_top = depths < np.sort(depths)[len(depths) // 10] + _MAX_DEPTH_SPREAD * diameter
        x, y, z = np.array([columns, rows, depths])[:, is_on_top].mean(axis=1)
        return detection._replace(
            center=camera.unproject_pixels((x, y)) * (z + CENTER_DEPTH * diameter),
            score=detection.score * int(np.count_nonzero(is_on_top)) / _WINDOW_SIDE**2,
        )

    def _recenter_poses(self, poses: list[PoseHypothesis]) -> list[PoseHypothesis]:
        """Score the poses again in a crop around the best one, since an off-center crop misses rotations."""
        if not poses or poses[0].consistency.depth is None:
            return poses
        object_model = self._object_model
        best = poses[0].consistency
        center = transform_points(poses[0].camera_from_body, object_model.center)
        camera = best.prediction.camera
        crop_ray = camera.unproject_pixels((np.array(camera.size) - 1) / 2)
        is_centered = is_on_same_ray(center, crop_ray, self._config.max_center_offset * object_model.diameter)
        if is_centered or center[2] < object_model.diameter / 2 or best.logit < self._config.min_recentered_logit:
            return poses
        prediction = self._remove_explained_pixels(self._predict_correspondences(center))
        poses = [
            replace(pose, consistency=object_model.compute_consistency(prediction, pose.camera_from_body))
            for pose in poses
        ]
        if max(pose.consistency.logit for pose in poses) < self._config.min_certain_logit:
            poses += self._view.get_pose_hypotheses(prediction, object_model)
        return sorted(poses, key=lambda pose: -pose.consistency.logit)

    def _predict_correspondences(self, center: Array) -> CorrespondencePrediction:
        detection = CenterDetection(object_index=self._object_model.index, center=center)
        return self._view.predictor.predict_correspondences(self._view.pyramid, [detection])[0]

    def _resample_explained_mask(self, camera: Camera) -> Array:
        return resample_image(self._explained_mask, self._camera, camera, cv2.INTER_NEAREST) > 0

    def _remove_explained_pixels(self, prediction: CorrespondencePrediction) -> CorrespondencePrediction:
        is_explained = self._resample_explained_mask(prediction.camera)
        grid_side = prediction.camera.width // CORRESPONDENCE_STRIDE
        fractions = cv2.resize(is_explained.astype(np.float32), (grid_side, grid_side), interpolation=cv2.INTER_AREA)
        mask_logits = prediction.mask_logits.copy()
        mask_logits[0, is_explained] = _EXPLAINED_LOGIT
        visible_probabilities = prediction.visible_probabilities * (1 - fractions.ravel())
        return replace(prediction, mask_logits=mask_logits, visible_probabilities=visible_probabilities)
