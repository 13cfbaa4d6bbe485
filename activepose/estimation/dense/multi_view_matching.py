"""Multi-view data association: project a single-view hypothesis into the other views, and fit it to its inliers."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from activepose.estimation.dense.consistency import ViewConsistency
from activepose.estimation.dense.correspondences import (
    CenterDetection,
    CorrespondencePrediction,
    CorrespondencePredictor,
    is_on_same_ray,
    select_predictions_near_ray,
)
from activepose.estimation.dense.crop_prediction import CropRequest, predict_new_correspondences
from activepose.estimation.dense.estimator_config import DenseEstimatorConfig
from activepose.estimation.dense.hypothesis import MultiViewHypothesis, evaluate_inlier_views
from activepose.estimation.dense.object_model import ObjectModel
from activepose.estimation.dense.pile_search import PileSearch
from activepose.estimation.dense.view_prediction import DenseViewPrediction, PoseHypothesis
from activepose.geometry.poses import Array, transform_points
from activepose.optimization.pose_solver import ExtrinsicPrior, PoseSolution


class MultiViewMatcher:
    """Builds the hypotheses of one object in one set of views. Construction matches the views' predictions.

    Args:
        object_model: The object.
        view_predictions: The single-view results. Predictions that matching adds are not stored in them.
        predictor: Predicts correspondences where a hypothesis expects the object and nothing was detected.
        prior: The distribution of the extrinsic errors.
        config: The estimator's thresholds.

    Attributes:
        object_model: As given.
    """

    def __init__(
        self,
        object_model: ObjectModel,
        view_predictions: Sequence[DenseViewPrediction],
        predictor: CorrespondencePredictor,
        prior: ExtrinsicPrior,
        config: DenseEstimatorConfig,
    ) -> None:
        self.object_model = object_model
        self._centers: dict[MultiViewHypothesis, list[float]] = {}
        self._hypotheses_by_prediction = defaultdict[CorrespondencePrediction, list[MultiViewHypothesis]](list)
        self._views = view_predictions
        self._predictor = predictor
        self._prior = prior
        self._config = config
        self._thresholds = config.matching
        self._constraint = object_model.get_pose_constraint(view_predictions[0].observed)
        self._predictions_by_view = [
            [
                prediction
                for prediction in view.correspondence_predictions
                if prediction.object_index == object_model.index
            ]
            for view in view_predictions
        ]
        self._searched_centers_by_view: list[list[Array]] = [[] for _ in view_predictions]
        self._pile_searches = {
            view_index: PileSearch(object_model, view)
            for view_index, view in enumerate(view_predictions)
            if object_model.is_crowded and view.pyramid.depth_map is not None
        }
        self._match_predictions(self._predictions_by_view)
        for view_index, search in self._pile_searches.items():
            for poses in search.iter_unexplained_poses():
                self._match_poses(view_index, poses)

    @property
    def hypotheses(self) -> list[MultiViewHypothesis]:
        """Every distinct pose that explains some prediction."""
        return list(self._centers)

    def make_crop_request(self, view_index: int, detections: Sequence[CenterDetection]) -> CropRequest:
        """Return the request for predictions at `detections` that the view does not have yet."""
        return CropRequest(
            object_model=self.object_model,
            detections=detections,
            existing_predictions=tuple(self._predictions_by_view[view_index]),
            max_count=self._thresholds.max_new_prediction_count,
        )

    def match_new_predictions(self, predictions_by_view: list[list[CorrespondencePrediction]]) -> None:
        """Extend `hypotheses` from the results of `make_crop_request` in the first views."""
        for view_index, predictions in enumerate(predictions_by_view):
            self._predictions_by_view[view_index].extend(predictions)
        self._match_predictions(predictions_by_view)

    def propagate_hypothesis(self, hypothesis: MultiViewHypothesis) -> MultiViewHypothesis | None:
        """Test a refined pose in the views that should show it and are not its inliers.

        Args:
            hypothesis: A hypothesis of this object, whose pose or cameras have improved since it was matched.

        Returns:
            The hypothesis with the views that confirm its pose added, and not yet fitted. None if no view does.
        """
        solution = hypothesis.solution
        best_score = max(consistency.score for consistency in hypothesis.inlier_views.values())
        min_score = self._config.single_view.relax_threshold(self._thresholds.min_inlier_score, best_score)
        inliers = dict(hypothesis.inlier_views)
        for view_index, view in enumerate(self._views):
            if view_index in inliers or not is_in_view(solution, view_index, view):
                continue
            pose = solution.get_camera_from_body(view_index)
            center = solution.get_center_in_camera(view_index)
            detection = CenterDetection(object_index=self.object_model.index, center=center)
            (prediction,) = self._predictor.predict_correspondences(view.pyramid, [detection])
            consistency = self.object_model.compute_consistency(prediction, pose)
            if consistency.score > min_score:
                inliers[view_index] = consistency
        if len(inliers) == len(hypothesis.inlier_views):
            return None
        candidate_view_count = max(hypothesis.candidate_view_count, len(inliers))
        return replace(hypothesis, inlier_views=inliers, candidate_view_count=candidate_view_count)

    def _match_predictions(self, predictions_by_view: list[list[CorrespondencePrediction]]) -> None:
        """Greedily start hypotheses from each unexplained prediction, the most confident first."""
        seeds = [
            (view_index, prediction)
            for view_index, predictions in enumerate(predictions_by_view)
            for rank, prediction in enumerate(predictions)
            # Without depth, the confidence bounds the score. Predictions are sorted by it.
            if prediction.confidence > self._thresholds.min_inlier_score or rank < self.object_model.min_instance_count
        ]
        for view_index, prediction in sorted(seeds, key=lambda seed: -seed[1].confidence):
            if self._is_prediction_explained(prediction):
                continue
            if view_index in self._pile_searches:
                poses = self._pile_searches[view_index].search_prediction(prediction)
            else:
                poses = self._views[view_index].get_pose_hypotheses(prediction, self.object_model)
            self._match_poses(view_index, poses)

    def _match_poses(self, view_index: int, poses: Sequence[PoseHypothesis]) -> None:
        """Start a hypothesis from each pose of one prediction. In a pile, the best one then explains its pixels."""
        new_hypotheses = []
        for seed in poses:
            existing = self._hypotheses_by_prediction[seed.consistency.prediction]
            if any(self._is_seed_redundant(hypothesis, view_index, seed) for hypothesis in existing):
                continue
            if (hypothesis := self._build_hypothesis(view_index, seed)) and self._merge_hypothesis(hypothesis):
                new_hypotheses.append(hypothesis)
        if best := max(new_hypotheses, key=lambda hypothesis: hypothesis.consistency_score, default=None):
            for inlier_view in self._pile_searches.keys() & best.inlier_views.keys():
                self._pile_searches[inlier_view].explain_pixels(best.inlier_views[inlier_view])

    def _is_prediction_explained(self, prediction: CorrespondencePrediction) -> bool:
        min_score = self._thresholds.explained_score_ratio * prediction.confidence
        return any(
            consistency.prediction is prediction and consistency.score > min_score
            for hypothesis in self._hypotheses_by_prediction[prediction]
            for consistency in hypothesis.inlier_views.values()
        )

    def _is_seed_redundant(self, hypothesis: MultiViewHypothesis, view_index: int, seed: PoseHypothesis) -> bool:
        """Return whether `hypothesis` explains the seed's prediction with the same rotation, or far better."""
        consistency = hypothesis.get_consistency(view_index, seed.consistency.prediction)
        if consistency is None:
            return False
        camera_from_body = hypothesis.solution.get_camera_from_body(view_index)
        distance = self.object_model.compute_rotation_distance(seed.camera_from_body, camera_from_body)
        min_score = self._thresholds.min_competitor_score_ratio * consistency.score
        return distance < self._config.same_pose_distance or seed.consistency.score < min_score

    def _merge_hypothesis(self, new_hypothesis: MultiViewHypothesis) -> bool:
        """Keep only the best of a new hypothesis and its duplicates, and return whether that is the new one."""
        solution = new_hypothesis.solution
        center = transform_points(solution.frame_from_body, solution.center).tolist()
        radius = self._config.same_pose_distance * solution.diameter
        neighbors = [other for other, other_center in self._centers.items() if math.dist(center, other_center) < radius]
        for consistency in new_hypothesis.inlier_views.values():
            neighbors += self._hypotheses_by_prediction[consistency.prediction]
        duplicates = [other for other in dict.fromkeys(neighbors) if self._is_same_pose(other, new_hypothesis)]
        best = max([*duplicates, new_hypothesis], key=lambda hypothesis: hypothesis.consistency_score)
        for duplicate in duplicates:
            if duplicate is not best:
                del self._centers[duplicate]
                for consistency in duplicate.inlier_views.values():
                    self._hypotheses_by_prediction[consistency.prediction].remove(duplicate)
        if best is new_hypothesis:
            self._centers[best] = center
            for consistency in best.inlier_views.values():
                self._hypotheses_by_prediction[consistency.prediction].append(best)
        return best is new_hypothesis

    def _is_same_pose(self, existing: MultiViewHypothesis, new: MultiViewHypothesis) -> bool:
        """Return whether refinement would merge them. Fits to the same predictions may differ greatly in depth."""
        shared_count = sum(
            existing.get_consistency(view_index, consistency.prediction) is not None
            for view_index, consistency in new.inlier_views.items()
        )
        if 2 * shared_count > len(new.inlier_views):
            compute_distance = self.object_model.compute_rotation_distance
        else:
            compute_distance = self.object_model.compute_pose_distance
        distance = compute_distance(existing.solution.frame_from_body, new.solution.frame_from_body)
        return distance < self._config.same_pose_distance

    def _build_hypothesis(self, seed_view: int, seed: PoseHypothesis) -> MultiViewHypothesis | None:
        """Add views to a seed one at a time, so that an outlier view is detected by its effect on the fit."""
        thresholds = self._thresholds
        min_score = self._config.single_view.relax_threshold(thresholds.min_inlier_score, seed.consistency.score)
        solution, seed_consistency = self._initialize_from_seed(seed_view, seed)
        inliers = {seed_view: seed_consistency}
        if len(self._views) == 1 and seed_consistency is seed.consistency and seed_consistency.depth is not None:
            # ICP has fitted the pose, and nothing constrains it, so the solve only gives it a covariance.
            solved = solution.solve_pose({seed_view: [seed_consistency.residuals]}, max_iterations=1)
            return MultiViewHypothesis(
                object_model=self.object_model,
                solution=replace(solution, information=solved.information, view_equations=solved.view_equations),
                inlier_views=inliers,
                candidate_view_count=1,
            )
        solution = _solve_correspondences(solution, inliers)
        if solution.prior_mahalanobis_squared > thresholds.max_mahalanobis_squared:
            return None
        if not solution.is_in_front_of_cameras([seed_view]):
            return None

        candidate_view_count = 1
        for view_index in range(len(self._views)):
            if view_index == seed_view or not is_in_view(solution, view_index, self._views[view_index]):
                continue
            candidate_view_count += 1
            match = self._find_best_match(solution, view_index, seed_consistency.depth is not None)
            if match is None or match.score < min_score / 2:
                continue
            trial = solution
            if len(inliers) < thresholds.incremental_view_count:
                trial = _solve_correspondences(solution, inliers | {view_index: match})
            gate = thresholds.max_mahalanobis_squared + 6 * (len(inliers) + 1)
            if trial.prior_mahalanobis_squared < gate and trial.is_in_front_of_cameras([seed_view, view_index]):
                match = self.object_model.compute_consistency(match.prediction, trial.get_camera_from_body(view_index))
                if match.score > min_score:
                    solution = trial
                    inliers[view_index] = match

        inliers = {
            view_index: consistency
            for view_index, consistency in evaluate_inlier_views(self.object_model, solution, inliers).items()
            if consistency.score > min_score
        }
        if not inliers:
            return None
        solution = _solve_correspondences(solution, inliers)
        if not solution.is_in_front_of_cameras(inliers):
            return None
        return MultiViewHypothesis(
            object_model=self.object_model,
            solution=solution,
            inlier_views=inliers,
            candidate_view_count=candidate_view_count,
        )

    def _initialize_from_seed(self, view_index: int, seed: PoseHypothesis) -> tuple[PoseSolution, ViewConsistency]:
        object_model = self.object_model
        solution = object_model.initialize_solution(self._prior, view_index, seed.camera_from_body, self._constraint)
        if self._constraint.twist_basis.shape[1] == 6:
            return solution, seed.consistency
        # The constrained pose may be symmetry-equivalent to the seed, or far from it, so associate the points again.
        seed_center = transform_points(seed.camera_from_body, object_model.center)
        camera_from_body = object_model.translate_to_center(solution.get_camera_from_body(view_index), seed_center)
        return solution, object_model.compute_consistency(seed.consistency.prediction, camera_from_body)

    def _find_best_match(self, solution: PoseSolution, view_index: int, has_depth: bool) -> ViewConsistency | None:
        """Return the best nearby prediction. Unless depth has fixed the position, it is scored at its own center."""
        object_model = self.object_model
        pose = solution.get_camera_from_body(view_index)
        matches = [
            object_model.compute_consistency(
                prediction,
                pose if has_depth else object_model.translate_to_center(pose, prediction.center),
            )
            for prediction in self._find_nearby_predictions(view_index, solution.get_center_in_camera(view_index))
        ]
        return max(matches, key=lambda match: match.score, default=None)

    def _find_nearby_predictions(self, view_index: int, center: Array) -> list[CorrespondencePrediction]:
        """Return the predictions within the gate of `center`, first predicting there if nothing has been."""
        gate = self._thresholds.gate_distance * self.object_model.diameter
        predictions = self._predictions_by_view[view_index]
        searched_centers = self._searched_centers_by_view[view_index]
        if not (
            select_predictions_near_ray(predictions, center, gate / 2)
            or any(is_on_same_ray(center, searched_center, gate / 2) for searched_center in searched_centers)
        ):
            searched_centers.append(center)
            detection = CenterDetection(object_index=self.object_model.index, center=center)
            request = self.make_crop_request(view_index, [detection])
            pyramid = self._views[view_index].pyramid
            predictions += predict_new_correspondences(pyramid, [request], self._predictor, self._config.single_view)[0]
        return select_predictions_near_ray(predictions, center, gate)


def is_in_view(solution: PoseSolution, view_index: int, view: DenseViewPrediction) -> bool:
    """Return whether the body is in front of the camera of `view`, with its center inside the image."""
    if not solution.is_in_front_of_cameras([view_index]):
        return False
    return bool(view.pyramid.contains_points(solution.get_center_in_camera(view_index)))


def _solve_correspondences(solution: PoseSolution, consistencies: dict[int, ViewConsistency]) -> PoseSolution:
    residuals_by_view = {view_index: consistency.residual_blocks for view_index, consistency in consistencies.items()}
    return solution.solve_pose(residuals_by_view, max_iterations=3)
