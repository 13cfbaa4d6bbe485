"""Coarse-to-fine multi-view refinement of a hypothesis against predicted masks and image edges."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from activepose.estimation.dense.configs.refinement import RefinementConfig, RefinementLevel
from activepose.estimation.dense.contour_correction import ContourResiduals
from activepose.estimation.dense.contour_matching import ImageEdgeMatcher, compute_silhouette_residuals
from activepose.estimation.dense.correspondences import (
    CenterDetection,
    CorrespondencePrediction,
    CorrespondencePredictor,
)
from activepose.estimation.dense.hypothesis import (
    DEFAULT_EDGE_INLIER_FRACTION,
    MultiViewHypothesis,
    evaluate_inlier_views,
)
from activepose.estimation.dense.object_model import ObjectModel
from activepose.estimation.dense.patch_matching import SCORING_DIAMETER_PIXELS, PatchCorrelation
from activepose.geometry.poses import Pose, transform_points
from activepose.optimization.pose_solver import PoseSolution
from activepose.optimization.residuals import PointToLineResiduals, ResidualBlock


class PoseRefiner(Protocol):
    """The refinement stage of the dense method. It may be called from several threads."""

    def refine_hypothesis(self, hypothesis: MultiViewHypothesis) -> MultiViewHypothesis:
        """Refine a hypothesis in all of its inlier views.

        Args:
            hypothesis: A result of multi-view matching.

        Returns:
            A hypothesis with a solved `solution`, and with `inlier_views` evaluated at that pose.
        """
        ...

    def refine_second_pass(self, hypothesis: MultiViewHypothesis) -> MultiViewHypothesis:
        """Spend more effort on a result of `refine_hypothesis` whose verdict is uncertain.

        Args:
            hypothesis: A result of `refine_hypothesis`.

        Returns:
            As `refine_hypothesis`, with `is_second_pass` set if the better of several predictions was selected.
        """
        ...


class ContourRefiner:
    """The `PoseRefiner` that fits correspondences, mask boundaries and image edges jointly.

    Args:
        predictor: Predicts the correspondences of the second pass.
        config: The schedules and weights.
    """

    def __init__(self, predictor: CorrespondencePredictor, config: RefinementConfig) -> None:
        self._predictor = predictor
        self._config = config

    def refine_hypothesis(self, hypothesis: MultiViewHypothesis) -> MultiViewHypothesis:
        """Run the schedule of `config` that suits the hypothesis's origin. See `PoseRefiner`."""
        levels = self._config.levels
        if hypothesis.merit_margin is not None:
            levels = self._config.photometric_levels
        elif len(hypothesis.depth_views) == len(hypothesis.inlier_views):
            levels = self._config.depth_levels
        refined = self._run_schedule(hypothesis, levels)
        if refined.depth_views and refined.merit_margin is None:  # The depth features include the colors.
            return refined
        return replace(refined, photometric_agreements=measure_agreements(refined))

    def refine_second_pass(self, hypothesis: MultiViewHypothesis) -> MultiViewHypothesis:
        """Predict again in crops centered on the refined pose, and search farther. This helps under occlusion."""
        if hypothesis.merit_margin is not None or hypothesis.depth_views:  # Their searches have covered that range.
            return hypothesis
        object_model = hypothesis.object_model
        solution = hypothesis.solution
        inlier_views = {}
        for view, previous in hypothesis.inlier_views.items():
            detection = CenterDetection(object_index=object_model.index, center=solution.get_center_in_camera(view))
            (prediction,) = self._predictor.predict_correspondences(previous.prediction.pyramid, [detection])
            recentered = object_model.compute_consistency(prediction, solution.get_camera_from_body(view))
            inlier_views[view] = max(previous, recentered, key=lambda consistency: consistency.score)
        refined = self._run_schedule(replace(hypothesis, inlier_views=inlier_views), self._config.second_pass_levels)
        return replace(refined, is_second_pass=True, photometric_agreements=measure_agreements(refined))

    def refine_pose(self, hypothesis: MultiViewHypothesis) -> PoseSolution:
        """Return the `solution` of `refine_hypothesis`, without evaluating the views at it."""
        return self._fit_levels(hypothesis, self._config.levels)[0]

    def _run_schedule(self, hypothesis: MultiViewHypothesis, levels: Sequence[RefinementLevel]) -> MultiViewHypothesis:
        solution, edge_inlier_fractions = self._fit_levels(hypothesis, levels)
        inlier_views = hypothesis.inlier_views
        if solution is not hypothesis.solution:
            inlier_views = evaluate_inlier_views(hypothesis.object_model, solution, inlier_views)
        return replace(
            hypothesis, solution=solution, inlier_views=inlier_views, edge_inlier_fractions=edge_inlier_fractions
        )

    def _fit_levels(
        self, hypothesis: MultiViewHypothesis, levels: Sequence[RefinementLevel]
    ) -> tuple[PoseSolution, dict[int, float]]:
        """Return the refined solution, and the edge inlier fraction of each view."""
        solution = hypothesis.solution
        edge_inlier_fractions: dict[int, float] = {}
        for level in self._select_levels(hypothesis, levels):
            views = {
                view: _ViewResiduals(hypothesis, solution, view, level, self._config)
                for view in hypothesis.inlier_views
            }
            for search_radius in level.search_radii:
                if search_radius:
                    for view, residuals in views.items():
                        camera_from_body = solution.get_camera_from_body(view)
                        edge_inlier_fractions[view] = residuals.match_image_edges(camera_from_body, search_radius)
                solution = solution.solve_pose(
                    {view: residuals.blocks for view, residuals in views.items()},
                    max_iterations=2,
                    information_weights=self._compute_information_weights(hypothesis, edge_inlier_fractions),
                )
                if not solution.is_in_front_of_cameras(views):  # The solver diverged, so keep the initial pose.
                    return hypothesis.solution, dict.fromkeys(views, 0.0)
        return solution, edge_inlier_fractions

    def _select_levels(
        self, hypothesis: MultiViewHypothesis, levels: Sequence[RefinementLevel]
    ) -> list[RefinementLevel]:
        """Drop the intermediate levels that are too near the images' own resolution to differ from the last."""
        solution = hypothesis.solution
        max_diameter_pixels = max(
            consistency.prediction.pyramid.camera.fx * solution.diameter / solution.get_center_in_camera(view)[2]
            for view, consistency in hypothesis.inlier_views.items()
        )
        if len(levels) == 1:
            return list(levels)
        first_level, *intermediate_levels, last_level = levels
        useful_levels = [
            level
            for level in intermediate_levels
            if self._config.min_level_gain * level.max_diameter_pixels < max_diameter_pixels
        ]
        return [first_level, *useful_levels, last_level]

    def _compute_information_weights(
        self, hypothesis: MultiViewHypothesis, edge_inlier_fractions: dict[int, float]
    ) -> dict[int, float]:
        """Down-weight views that fit poorly, which have more false edge matches. Errors on renders follow this."""
        weights = {}
        for view, consistency in hypothesis.inlier_views.items():
            edge_inlier_fraction = edge_inlier_fractions.get(view, DEFAULT_EDGE_INLIER_FRACTION)
            log_quality = 8 * (consistency.mask_iou - 0.8) + 4 * (edge_inlier_fraction - 0.5)
            if consistency.depth is not None:  # Depth, and not the network's mask, then selects the edges.
                log_quality = 0.0
            quality_weight = self._config.information_weight * math.exp(min(0.6, max(-2.5, log_quality)))
            weights[view] = hypothesis.view_weights[view] * quality_weight
        return weights


def measure_agreements(hypothesis: MultiViewHypothesis) -> dict[int, float]:
    """Return the photometric agreement by inlier view index, or nothing for an object without a color pattern."""
    if not hypothesis.object_model.has_color_pattern:
        return {}
    return {
        view: PatchCorrelation(
            hypothesis.object_model,
            consistency.prediction.pyramid,
            hypothesis.solution.get_camera_from_body(view),
            SCORING_DIAMETER_PIXELS,
            radius=0,
        ).agreement
        for view, consistency in hypothesis.inlier_views.items()
    }


class _ViewResiduals:
    """One view's residual blocks at one level: correspondences, the mask boundary and, once matched, image edges.

    For a result of the photometric search, matched patches replace the first two, since the network was uncertain.
    With depth, point-to-plane residuals replace the mask boundary, and the measured occluders hide image edges.
    """

    def __init__(
        self,
        hypothesis: MultiViewHypothesis,
        solution: PoseSolution,
        view: int,
        level: RefinementLevel,
        config: RefinementConfig,
    ) -> None:
        object_model = hypothesis.object_model
        consistency = hypothesis.inlier_views[view]
        prediction = consistency.prediction
        pose = solution.get_camera_from_body(view)
        center = solution.get_center_in_camera(view)
        self._add_size_bias: Callable[[PointToLineResiduals], PointToLineResiduals] = lambda block: block
        comparison = consistency.depth
        if comparison is not None:
            comparison = comparison.compare_pose(pose)
            prediction = comparison.mask_occluders()
            self._add_size_bias = lambda block: block.add_scale_bias(pose, solution.center, config.apparent_size_sigma)
        self._edge_matcher = ImageEdgeMatcher(prediction, center, solution.diameter, level.max_diameter_pixels)
        contour = object_model.renderer.render_contour(pose, self._edge_matcher.camera.fx, level.contour_stride)
        self._fixed_blocks: list[ResidualBlock]
        if comparison is not None:
            self._fixed_blocks = [consistency.residuals, comparison.make_residuals()]
        elif hypothesis.merit_margin is None:
            self._fixed_blocks = [consistency.residuals, compute_silhouette_residuals(prediction, contour, pose)]
        else:
            correlation = PatchCorrelation(object_model, prediction.pyramid, pose, level.max_diameter_pixels)
            self._fixed_blocks = [correlation.make_residuals()]
        # The network has learned the mesh's own silhouette, so the correction applies only to image edges.
        correction_field = object_model.correction_field
        self._contour = correction_field.correct_contour(contour, pose) if correction_field else contour
        self.blocks = self._fixed_blocks

    def match_image_edges(self, camera_from_body: Pose, search_radius: float) -> float:
        """Replace the edge block, and return the edge inlier fraction."""
        edge_block, inlier_fraction = self._edge_matcher.match_contour(self._contour, camera_from_body, search_radius)
        self.blocks = [*self._fixed_blocks, self._add_size_bias(edge_block)]
        return inlier_fraction


def compute_contour_residuals(
    object_model: ObjectModel, prediction: CorrespondencePrediction, camera_from_body: Pose, config: RefinementConfig
) -> ContourResiduals:
    """Measure the distances from the uncorrected silhouette contour to one image's edges.

    Args:
        object_model: The object.
        prediction: Gives the image and the visible mask.
        camera_from_body: A pose that several views have determined.
        config: The search uses the first radius of the second pass's finest level.

    Returns:
        The residuals of the matched silhouette points.
    """
    level = config.second_pass_levels[-1]
    center = transform_points(camera_from_body, object_model.center)
    edge_matcher = ImageEdgeMatcher(prediction, center, object_model.diameter, level.max_diameter_pixels)
    contour = object_model.renderer.render_contour(camera_from_body, edge_matcher.camera.fx)
    silhouette = contour.select_samples(contour.is_silhouette)
    edge_residuals, _ = edge_matcher.match_contour(silhouette, camera_from_body, level.search_radii[0])
    return ContourResiduals.from_edge_residuals(edge_residuals, camera_from_body)
