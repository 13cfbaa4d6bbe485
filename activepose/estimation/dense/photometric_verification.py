"""Replacement of the network's uncertain hypotheses by the results of the photometric search, for parts with colors."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from activepose.estimation.dense.correspondences import CenterDetection, CorrespondencePrediction, is_on_same_ray
from activepose.estimation.dense.depth.masked_depth import has_usable_depth
from activepose.estimation.dense.estimator_config import DenseEstimatorConfig
from activepose.estimation.dense.hypothesis import MultiViewHypothesis
from activepose.estimation.dense.multi_view_matching import MultiViewMatcher, is_in_view
from activepose.estimation.dense.object_model import ObjectModel
from activepose.estimation.dense.patch_matching import PatchCorrelation
from activepose.estimation.dense.photometric_search import PhotometricSearch, compute_merit
from activepose.estimation.dense.view_prediction import DenseViewPrediction
from activepose.geometry.poses import Pose
from activepose.optimization.pose_solver import ExtrinsicPrior, PoseSolution

_OVERLAP_DISTANCE = 0.3  # Between the rays of two centers, in diameters. Farther silhouettes are not compared.
_MAX_MERIT_MARGIN = 0.2
_CHANCE_CONSISTENCY_SCORE = 0.005


class _Candidate(NamedTuple):
    hypothesis: MultiViewHypothesis
    merit: float  # The mean over the views that contain its center.


class PhotometricVerifier:
    """Searches and ranks the poses of all parts in one set of views. It caches its searches.

    Args:
        views: The single-view results.
        prior: The distribution of the extrinsic errors.
        config: The estimator's thresholds.
    """

    def __init__(
        self, views: Sequence[DenseViewPrediction], prior: ExtrinsicPrior, config: DenseEstimatorConfig
    ) -> None:
        self._views = views
        self._prior = prior
        self._config = config
        self._thresholds = config.photometric
        self._searches: dict[tuple[ObjectModel, int, bytes], PhotometricSearch] = {}
        self._candidates: dict[tuple[ObjectModel, int, bytes], _Candidate | None] = {}
        self._verified: dict[tuple[MultiViewHypothesis, float], MultiViewHypothesis] = {}

    def collect_hypotheses(self, matchers: Sequence[MultiViewMatcher]) -> list[MultiViewHypothesis]:
        """Keep the hypotheses that need no search, and add the best poses of the instances that are still missing.

        Args:
            matchers: The matcher of each part.

        Returns:
            The hypotheses of all parts. An unchanged one is the same object as in an earlier call.
        """
        hypotheses: list[MultiViewHypothesis] = []
        candidates: list[_Candidate] = []
        free_counts = Counter[ObjectModel]()
        for matcher in matchers:
            object_model = matcher.object_model
            kept, confident_count = self._select_confident_hypotheses(matcher)
            free_counts[object_model] = object_model.max_instance_count - confident_count
            new_candidates = []
            if object_model.has_color_pattern and free_counts[object_model] > 0:
                new_candidates = self._search_part(matcher, kept, confident_count)
            hypotheses += kept if new_candidates else matcher.hypotheses
            candidates += new_candidates
        return hypotheses + self._assign_candidates(candidates, hypotheses, free_counts)

    def _select_confident_hypotheses(self, matcher: MultiViewMatcher) -> tuple[list[MultiViewHypothesis], int]:
        """Return the hypotheses that share a prediction with a confident one, and the number of such instances."""
        predictions: set[CorrespondencePrediction] = set()
        instance_count = 0
        for hypothesis in sorted(matcher.hypotheses, key=lambda hypothesis: -hypothesis.consistency_score):
            if self._is_confident(hypothesis):
                instance_count += predictions.isdisjoint(_get_predictions(hypothesis))
                predictions.update(_get_predictions(hypothesis))
        kept = [item for item in matcher.hypotheses if not predictions.isdisjoint(_get_predictions(item))]
        return kept, instance_count

    def _is_confident(self, hypothesis: MultiViewHypothesis) -> bool:
        return any(item.score >= self._thresholds.min_confident_score for item in hypothesis.inlier_views.values())

    def _search_part(
        self, matcher: MultiViewMatcher, kept: Sequence[MultiViewHypothesis], confident_count: int
    ) -> list[_Candidate]:
        object_model = matcher.object_model
        thresholds = self._thresholds
        free_count = object_model.max_instance_count - confident_count
        # Each instance has a detection in each view, so the best ones may all be of one instance.
        max_search_count = free_count * min(len(self._views), 2) + thresholds.extra_detection_count
        detections = self._find_detections(matcher, kept)[:max_search_count]
        if not detections:
            return []
        best_score = detections[0][1].score
        min_score = max(thresholds.min_detection_score, thresholds.min_detection_score_ratio * best_score)
        if confident_count:  # The network recognizes this part here, so its weak detections are other objects.
            min_score = self._config.single_view.confident_detection_score
        elif object_model.min_instance_count:
            min_score = min(min_score, best_score)
        searches = []
        for view_index, detection in detections:
            if detection.score < min_score:
                break
            key = (object_model, view_index, detection.center.tobytes())
            if key not in self._searches:
                self._searches[key] = PhotometricSearch(object_model, self._views[view_index], detection, thresholds)
            if self._searches[key].poses:
                searches.append((view_index, detection, self._searches[key]))
        merits = sorted((search.poses[0].merit for _, _, search in searches), reverse=True)[:free_count]
        candidates = []
        for view_index, detection, search in searches:
            is_competitive = search.poses[0].merit >= merits[-1] - thresholds.restart_merit_margin
            if is_competitive and detection.score >= thresholds.min_restart_detection_score:
                search.restart_from_best_pose()
            for pose, _, merit in search.poses:
                if merit < search.poses[0].merit - _MAX_MERIT_MARGIN / 2:
                    break
                key = (object_model, view_index, pose.tobytes())
                if key not in self._candidates:
                    self._candidates[key] = self._fit_candidate(object_model, view_index, pose)
                candidates.append(self._candidates[key])
        return [candidate for candidate in candidates if candidate is not None]

    def _find_detections(
        self, matcher: MultiViewMatcher, kept: Sequence[MultiViewHypothesis]
    ) -> list[tuple[int, CenterDetection]]:
        """Return the detections that `kept` does not explain, with their view indices, by descending score."""
        object_model = matcher.object_model
        tolerance = _OVERLAP_DISTANCE * object_model.diameter
        detections = [
            (view_index, detection)
            for view_index, view in enumerate(self._views)
            for detection in view.cropped_detections
            if detection.object_index == object_model.index and not _has_depth_near(view, detection, object_model)
        ]
        for hypothesis in matcher.hypotheses:  # The fallback search may have found one where nothing was cropped.
            view_index, consistency = max(hypothesis.inlier_views.items(), key=lambda item: item[1].score)
            if consistency.depth is not None:  # The depth search has ranked its rotations by their colors too.
                continue
            center = consistency.prediction.center
            if consistency.score >= self._thresholds.min_fallback_score and not any(
                index == view_index and is_on_same_ray(center, other.center, tolerance) for index, other in detections
            ):
                detection = CenterDetection(object_index=object_model.index, center=center, score=consistency.score)
                detections.append((view_index, detection))
        return [
            (view_index, detection)
            for view_index, detection in sorted(detections, key=lambda item: -item[1].score)
            if not any(
                is_on_same_ray(hypothesis.solution.get_center_in_camera(view_index), detection.center, tolerance)
                for hypothesis in kept
            )
        ]

    def _fit_candidate(self, object_model: ObjectModel, seed_view: int, camera_from_body: Pose) -> _Candidate | None:
        """Fit a pose to all views under the scene's constraint, and predict correspondences at the result."""
        constraint = object_model.get_pose_constraint(self._views[0].observed)
        solution = object_model.initialize_solution(self._prior, seed_view, camera_from_body, constraint)
        view_indices = [
            view_index
            for view_index, view in enumerate(self._views)
            if view_index == seed_view or is_in_view(solution, view_index, view)
        ]
        correlations: dict[int, PatchCorrelation] = {}
        for diameter_pixels in self._thresholds.fit_diameters_pixels:
            if not solution.is_in_front_of_cameras(view_indices):
                return None
            correlations = self._correlate_views(object_model, solution, view_indices, diameter_pixels)
            residuals = {view_index: [item.make_residuals()] for view_index, item in correlations.items()}
            solution = solution.solve_pose(residuals, max_iterations=2)
        if not solution.is_in_front_of_cameras(view_indices):
            return None

        min_agreement = self._thresholds.min_inlier_ratio * max(item.agreement for item in correlations.values())
        inlier_views = {}
        merits = []
        for view_index, correlation in correlations.items():
            view = self._views[view_index]
            detection = CenterDetection(
                object_index=object_model.index, center=solution.get_center_in_camera(view_index)
            )
            (prediction,) = view.predictor.predict_correspondences(view.pyramid, [detection])
            consistency = object_model.compute_consistency(prediction, solution.get_camera_from_body(view_index))
            log_score = math.log(consistency.score + _CHANCE_CONSISTENCY_SCORE)
            merits.append(compute_merit(correlation) + self._thresholds.network_merit_weight * log_score)
            if correlation.agreement >= min_agreement:
                inlier_views[view_index] = consistency
        hypothesis = MultiViewHypothesis(
            object_model=object_model,
            solution=solution,
            inlier_views=inlier_views,
            candidate_view_count=len(view_indices),
            photometric_agreements={view_index: correlations[view_index].agreement for view_index in inlier_views},
        )
        return _Candidate(hypothesis=hypothesis, merit=float(np.mean(merits)))

    def _correlate_views(
        self, object_model: ObjectModel, solution: PoseSolution, view_indices: Sequence[int], diameter_pixels: int
    ) -> dict[int, PatchCorrelation]:
        return {
            index: PatchCorrelation(
                object_model, self._views[index].pyramid, solution.get_camera_from_body(index), diameter_pixels
            )
            for index in view_indices
        }

    def _assign_candidates(
        self,
        candidates: Sequence[_Candidate],
        kept: Sequence[MultiViewHypothesis],
        free_counts: Counter[ObjectModel],
    ) -> list[MultiViewHypothesis]:
        """Select greedily by merit, so that similar parts do not claim the same object."""
        candidates = sorted(candidates, key=lambda candidate: -candidate.merit)
        claimed = [hypothesis for hypothesis in kept if candidates and self._is_confident(hypothesis)]
        selected = []
        for candidate in candidates:
            hypothesis = candidate.hypothesis
            if free_counts[hypothesis.object_model] > 0 and not any(
                self._is_same_object(hypothesis, other) for other in claimed
            ):
                free_counts[hypothesis.object_model] -= 1
                claimed.append(hypothesis)
                selected.append(self._attach_margin(candidate, candidates))
        listed_models = {hypothesis.object_model for hypothesis in (*kept, *selected)}
        for hypothesis, _ in candidates:
            if hypothesis.object_model not in listed_models and hypothesis.object_model.min_instance_count:
                listed_models.add(hypothesis.object_model)
                selected.append(self._get_verified_hypothesis(hypothesis, 0.0))
        return selected

    def _attach_margin(self, best: _Candidate, candidates: Sequence[_Candidate]) -> MultiViewHypothesis:
        """Record by how much `best` leads any other part or distinct rotation that explains the same object."""
        hypothesis = best.hypothesis
        object_model = hypothesis.object_model
        margin = _MAX_MERIT_MARGIN
        for other, merit in candidates:
            if best.merit - merit < margin and self._is_same_object(hypothesis, other):
                poses = (hypothesis.solution.frame_from_body, other.solution.frame_from_body)
                if (
                    other.object_model is not object_model
                    or object_model.compute_rotation_distance(*poses) >= self._config.same_pose_distance
                ):
                    margin = max(0.0, best.merit - merit)
        return self._get_verified_hypothesis(hypothesis, margin)

    def _get_verified_hypothesis(self, hypothesis: MultiViewHypothesis, margin: float) -> MultiViewHypothesis:
        verified = replace(hypothesis, merit_margin=margin, is_contested=margin < self._thresholds.min_merit_margin)
        return self._verified.setdefault((hypothesis, margin), verified)

    def _is_same_object(self, hypothesis_a: MultiViewHypothesis, hypothesis_b: MultiViewHypothesis) -> bool:
        """Return whether the silhouettes mostly overlap in the first inlier view of `hypothesis_a`."""
        view_index, consistency = next(iter(hypothesis_a.inlier_views.items()))
        pair = (hypothesis_a, hypothesis_b)
        center_a, center_b = (hypothesis.solution.get_center_in_camera(view_index) for hypothesis in pair)
        tolerance = _OVERLAP_DISTANCE * hypothesis_a.object_model.diameter
        if center_b[2] <= 0 or not is_on_same_ray(center_a, center_b, tolerance):
            return False
        mask_a, mask_b = (
            hypothesis.object_model.renderer.render_points(
                consistency.prediction.camera, hypothesis.solution.get_camera_from_body(view_index)
            )[..., 3]
            > 0
            for hypothesis in pair
        )
        return bool((mask_a & mask_b).sum() > self._thresholds.max_mask_iou * (mask_a | mask_b).sum())


def _has_depth_near(view: DenseViewPrediction, detection: CenterDetection, object_model: ObjectModel) -> bool:
    """Return whether the view has depth, unless a mask of the object near `detection` shows that it is unusable."""
    tolerance = _OVERLAP_DISTANCE * object_model.diameter
    return view.pyramid.depth_map is not None and all(
        has_usable_depth(prediction, object_model.diameter)
        for prediction in view.correspondence_predictions
        if prediction.object_index == object_model.index
        and is_on_same_ray(prediction.center, detection.center, tolerance)
    )


def _get_predictions(hypothesis: MultiViewHypothesis) -> list[CorrespondencePrediction]:
    return [consistency.prediction for consistency in hypothesis.inlier_views.values()]
