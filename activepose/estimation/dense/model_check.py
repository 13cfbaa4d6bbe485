"""The model check: measure each view's pose without the scene's assumptions, and test those against it."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from activepose.estimation.dense.body_measurements import BodyMeasurements
from activepose.estimation.dense.cell_model import CheckResult, check_cell_model
from activepose.estimation.dense.chirality import Chirality, classify_chirality, is_recognized_in_flipped_images
from activepose.estimation.dense.correspondences import (
    CenterDetection,
    CorrespondencePrediction,
    is_on_same_ray,
    select_predictions_near_ray,
)
from activepose.estimation.dense.crop_prediction import CropRequest, predict_new_correspondences
from activepose.estimation.dense.depth.size_check import has_size_mismatch
from activepose.estimation.dense.estimator_config import DenseEstimatorConfig
from activepose.estimation.dense.hypothesis import MultiViewHypothesis
from activepose.estimation.dense.multi_view_matching import is_in_view
from activepose.estimation.dense.object_model import ObjectModel
from activepose.estimation.dense.pose_constraints import FIXED_POSE, UNCONSTRAINED_POSE
from activepose.estimation.dense.refinement import ContourRefiner
from activepose.estimation.dense.view_prediction import DenseViewPrediction, PoseHypothesis
from activepose.optimization.pose_measurement import PoseMeasurement
from activepose.optimization.pose_solver import ExtrinsicErrorModel, ExtrinsicPrior
from activepose.scenes.schema import Acceptance

# A hexagon of crop centers around the expected position, in diameters along the camera's axes.
_SEARCH_OFFSETS = [0.5 * np.array([np.cos(angle), np.sin(angle), 0.0]) for angle in np.arange(6) * np.pi / 3]


class ModelChecker:
    """Tests the instances in one set of views against the scene.

    Args:
        views: The single-view results.
        fixtures: Each fixture's accepted hypothesis, or None if it has none.
        acceptance: The realistic errors of the scene's assumptions.
        config: The estimator's thresholds.

    Attributes:
        acceptance: As given.
    """

    def __init__(
        self,
        views: Sequence[DenseViewPrediction],
        fixtures: Mapping[ObjectModel, MultiViewHypothesis | None],
        acceptance: Acceptance,
        config: DenseEstimatorConfig,
    ) -> None:
        self.acceptance = acceptance
        self._views = views
        self._config = config.model_check
        self._refiner = ContourRefiner(views[0].predictor, replace(config.refinement, levels=self._config.levels))
        exact_views = [replace(view.observed, mount_sigma=(0.0, 0.0)) for view in views]
        self._exact_prior = ExtrinsicPrior.from_error_model(ExtrinsicErrorModel(exact_views, {}))
        self._fixtures = [
            measurements
            for fixture, hypothesis in fixtures.items()
            if fixture.get_pose_constraint(views[0].observed) is FIXED_POSE
            and (measurements := self._measure_fixture(fixture, hypothesis)).by_view
        ]

    def check_instance(self, instance: MultiViewHypothesis, instances: Sequence[MultiViewHypothesis]) -> CheckResult:
        """Test one instance of a part.

        Args:
            instance: A refined hypothesis.
            instances: The refined hypotheses of any part that the images support.

        Returns:
            The likeliest fault, if any, and the covariance without the assumptions that the views cannot test.
        """
        object_model = instance.object_model
        poses = {
            view: PoseHypothesis(camera_from_body=instance.solution.get_camera_from_body(view), consistency=consistency)
            for view, consistency in instance.inlier_views.items()
        }
        # Without a cell, as in BOP, the scene is static by definition, so two views that agree are not contradicted.
        if self._views[0].observed.has_cell_poses or len(poses) == 1:
            poses |= self._find_conflicting_poses(instance, instances)
        # A fit to one view with six degrees of freedom made no assumption, so it already is that view's measurement.
        is_single_free_fit = (
            instance.solution.twist_basis.shape[1] == 6
            and len(instance.inlier_views) == 1
            and instance.inlier_views.keys() == instance.solution.view_equations.keys()
            and any(instance.edge_inlier_fractions.values())
        )
        by_view = {}
        for view, pose in poses.items():
            if is_single_free_fit and pose.consistency is instance.inlier_views.get(view):
                measurement = instance.solution.compute_view_measurement(view)
            else:
                measurement = self._measure_pose(object_model, view, pose, instance.merit_margin)
            # Views from one viewpoint share their errors, so together they count once.
            by_view[view] = replace(measurement, covariance=measurement.covariance / instance.view_weights.get(view, 1))
        depth_views = [view for view, pose in poses.items() if pose.consistency.depth is not None]
        part = BodyMeasurements(
            solution=instance.solution, symmetries=object_model.symmetries, by_view=by_view, depth_views=depth_views
        )
        result = check_cell_model(part, self._fixtures, self.acceptance, self._config)
        # A mirror image can make the views disagree. Any other fault spoils the mesh's fit, and so the comparison.
        if result.cause not in (None, "motion"):
            return result
        if has_size_mismatch(instance):
            return result._replace(cause="part_size")
        chirality = self._classify_chirality(instance)
        if chirality == "mirror_image":
            return result._replace(cause="mirror_image")
        return result._replace(is_chirality_undecided=chirality == "undecided")

    def has_confident_single_view_poses(self, instance: MultiViewHypothesis) -> bool:
        """Return whether every inlier view shows the part at some pose, even if the scene allows none that fits."""
        return all(
            _find_best_pose(
                self._views[view], instance.object_model, [consistency.prediction], self._config.min_confident_score
            )
            for view, consistency in instance.inlier_views.items()
        )

    def _classify_chirality(self, instance: MultiViewHypothesis) -> Chirality:
        if is_recognized_in_flipped_images(instance, self._views, self._config):
            return "mirror_image"
        # With six degrees of freedom, a mirror image that resembles the mesh can imitate it in any one view.
        if len(self._views) == 1 and instance.solution.twist_basis.shape[1] == 6:
            return "mesh"
        return classify_chirality(instance, self._config)

    def _measure_pose(
        self, object_model: ObjectModel, view: int, initial_pose: PoseHypothesis, merit_margin: float | None = None
    ) -> PoseMeasurement:
        """Refine a pose in one view alone, with six degrees of freedom."""
        consistency = initial_pose.consistency
        solution = object_model.initialize_solution(
            self._exact_prior, view, initial_pose.camera_from_body, UNCONSTRAINED_POSE
        )
        hypothesis = MultiViewHypothesis(
            object_model=object_model, solution=solution, inlier_views={view: consistency}, candidate_view_count=1
        )
        refined = self._refiner.refine_pose(replace(hypothesis, merit_margin=merit_margin))
        if refined.information is None:  # The refinement diverged, so only the correspondences are usable.
            refined = solution.solve_pose({view: consistency.residual_blocks}, max_iterations=1)
        return refined.compute_view_measurement(view)

    def _measure_fixture(self, fixture: ObjectModel, hypothesis: MultiViewHypothesis | None) -> BodyMeasurements:
        """Reuse the fit in its inlier views. Elsewhere, a confident pose reveals an error that it rejected."""
        by_view = {}
        depth_views = [] if hypothesis is None else hypothesis.depth_views
        for view_index, view in enumerate(self._views):
            if hypothesis is not None and view_index in hypothesis.inlier_views:
                by_view[view_index] = hypothesis.solution.compute_view_measurement(view_index)
            elif best := _find_best_pose(
                view, fixture, view.correspondence_predictions, self._config.min_confident_score
            ):
                by_view[view_index] = self._measure_pose(fixture, view_index, best)
                if best.consistency.depth is not None:
                    depth_views.append(view_index)
        solution = fixture.initialize_solution(self._exact_prior, 0, np.eye(4), FIXED_POSE)
        return BodyMeasurements(
            solution=solution, symmetries=fixture.symmetries, by_view=by_view, depth_views=depth_views
        )

    def _find_conflicting_poses(
        self, instance: MultiViewHypothesis, instances: Sequence[MultiViewHypothesis]
    ) -> dict[int, PoseHypothesis]:
        """Return the pose in each view that shows the part where neither `instance` nor another instance is."""
        object_model = instance.object_model
        typical_score = statistics.median(consistency.score for consistency in instance.inlier_views.values())
        min_score = self._config.min_conflict_score_ratio * typical_score
        tolerance = self._config.same_instance_distance * object_model.diameter
        others = _select_distinct_instances(instance, instances, tolerance)
        # Among several instances, an unexplained prediction is usually an occluded other one. It matters only if it
        # overlaps a pose that two views agree on, or if no later view confirms that pose.
        is_one_of_several = object_model.max_instance_count > 1 and len(instance.inlier_views) > 1
        gate = self._config.overlap_distance * object_model.diameter
        conflicting_poses = {}
        for view_index, view in enumerate(self._views):
            own = instance.inlier_views.get(view_index)
            candidates = view.correspondence_predictions
            if object_model.is_crowded:  # A pile always has unexplained predictions elsewhere.
                center = instance.solution.get_center_in_camera(view_index)
                candidates = select_predictions_near_ray(candidates, center, gate)
            if own is not None:
                view_min_score = max(min_score, own.score / self._config.explained_score_ratio)
                if is_one_of_several:
                    candidates = select_predictions_near_ray(candidates, own.prediction.center, gate)
            elif is_one_of_several and view_index < max(instance.inlier_views):
                continue
            elif is_in_view(instance.solution, view_index, view) and not object_model.is_crowded:
                view_min_score = self._config.min_missing_score_ratio * typical_score
                candidates = candidates + _search_for_moved_part(instance, view_index, view)
            else:
                view_min_score = min_score
            centers = [
                other.inlier_views[view_index].prediction.center for other in others if view_index in other.inlier_views
            ]
            predictions = [
                prediction
                for prediction in candidates
                if prediction.confidence > view_min_score
                and not any(is_on_same_ray(prediction.center, center, tolerance) for center in centers)
            ]
            if best := _find_best_pose(view, object_model, predictions, view_min_score):
                conflicting_poses[view_index] = best
        return conflicting_poses


def _search_for_moved_part(
    instance: MultiViewHypothesis, view_index: int, view: DenseViewPrediction
) -> list[CorrespondencePrediction]:
    """Search a view that should show `instance` and does not, since the detector can miss the part in clutter."""
    object_model = instance.object_model
    expected_center = instance.solution.get_center_in_camera(view_index)
    nearby_detections = [
        CenterDetection(object_index=object_model.index, center=expected_center + object_model.diameter * offset)
        for offset in _SEARCH_OFFSETS
    ]
    request = CropRequest(
        object_model=object_model,
        detections=view.get_fallback_detections(object_model) + nearby_detections,
        existing_predictions=view.correspondence_predictions,
    )
    return predict_new_correspondences(view.pyramid, [request], view.predictor, view.config.single_view)[0]


def _select_distinct_instances(
    instance: MultiViewHypothesis, instances: Sequence[MultiViewHypothesis], tolerance: float
) -> list[MultiViewHypothesis]:
    """Return the instances that cannot be `instance` at another pose."""
    part = instance.object_model.part
    assert part is not None
    others = [other for other in instances if other is not instance]
    same_part_count = 1 + sum(other.object_model is instance.object_model for other in others)
    if same_part_count <= part.spec.count[0]:
        return others

    def is_distinct(other: MultiViewHypothesis) -> bool:
        is_covisible = any(
            not is_on_same_ray(consistency.prediction.center, other.inlier_views[view].prediction.center, tolerance)
            for view, consistency in instance.inlier_views.items()
            if view in other.inlier_views
        )
        if is_covisible or other.object_model is not instance.object_model:
            return True
        # Two instances that no view shows together are distinct only if one is outside the other's views.
        is_missing = [
            len(hypothesis.inlier_views) < hypothesis.candidate_view_count for hypothesis in (instance, other)
        ]
        return same_part_count <= part.spec.count[1] and not all(is_missing)

    return [other for other in others if is_distinct(other)]


def _find_best_pose(
    view: DenseViewPrediction,
    object_model: ObjectModel,
    predictions: Sequence[CorrespondencePrediction],
    min_score: float,
) -> PoseHypothesis | None:
    """Return the object's best single-view pose for any of `predictions`, if it scores above `min_score`."""
    poses = [
        pose
        for prediction in predictions
        if prediction.object_index == object_model.index and prediction.confidence > min_score
        for pose in view.get_pose_hypotheses(prediction, object_model)
        if pose.consistency.score > min_score
        and (pose.consistency.depth is None or pose.consistency.logit > view.config.model_check.min_depth_logit)
    ]
    return max(poses, key=lambda pose: pose.consistency.score, default=None)
