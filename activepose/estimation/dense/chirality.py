"""Detection of a part that is the mirror image of its mesh."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import cv2
import numpy as np

from activepose.estimation.dense.configs.model_check import ModelCheckConfig
from activepose.estimation.dense.contour_comparison import ContourPair, compute_z_score
from activepose.estimation.dense.contour_matching import ImageEdgeMatcher, compute_silhouette_residuals
from activepose.estimation.dense.contour_renderer import X_REFLECTION, Contour
from activepose.estimation.dense.correspondences import CenterDetection
from activepose.estimation.dense.hypothesis import MultiViewHypothesis
from activepose.estimation.dense.verdicts import has_visible_depth_difference
from activepose.estimation.dense.view_prediction import DenseViewPrediction
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.poses import Array, invert_pose
from activepose.optimization.pose_solver import PoseSolution

type Chirality = Literal["mesh", "mirror_image", "undecided"]

_MAX_VIEW_COUNT = 3
_MAX_EDGE_INLIER_FRACTION = 0.7  # The most that a correct pose reaches in a clear image.
_CHANCE_EDGE_INLIER_FRACTION = 0.25  # What a wrong shape reaches once it is fitted to the edges.
_MIN_OVERLAP = 0.65  # With less, the pose of the mesh is too poor a start for that of its mirror image.
_ALWAYS_TESTED_OVERLAP = 0.8
_EARLY_EXIT_Z_SCORE = -3.0  # Below this in the best view, the other views are not fitted.


class _EdgeFit(NamedTuple):
    solution: PoseSolution
    contours: dict[int, Contour]  # By view index.


class _MirrorComparison(NamedTuple):
    reflection: Array  # (4, 4) near-reflection from which the mirror image fits best.
    z_score: float  # Positive if the image edges favor the mirror image.


def is_recognized_in_flipped_images(
    hypothesis: MultiViewHypothesis, views: Sequence[DenseViewPrediction], config: ModelCheckConfig
) -> bool:
    """Test for a mirror image that differs much from the mesh. In a flipped image, it is what the networks know.

    Args:
        hypothesis: A refined hypothesis.
        views: The single-view results.
        config: The thresholds.

    Returns:
        Whether the flipped images score clearly higher than the images themselves.
    """
    object_model = hypothesis.object_model
    is_chiral = bool(object_model.select_reflections(hypothesis.solution.twist_basis))
    if not is_chiral or _compute_mean_inlier_fraction(hypothesis) > config.max_flip_test_inlier_fraction:
        return False
    if any(hypothesis.inlier_views[view].score > config.max_flip_test_depth_score for view in hypothesis.depth_views):
        return False
    score = 0.0
    flipped_score = 0.0
    view_indices = _select_best_views(hypothesis)
    for view_index in view_indices:
        consistency = hypothesis.inlier_views[view_index]
        flipped_view = _flip_view(views[view_index], object_model.name)
        center = hypothesis.solution.get_center_in_camera(view_index) * (-1, 1, 1)
        detection = CenterDetection(object_index=object_model.index, center=center)
        (prediction,) = flipped_view.predictor.predict_correspondences(flipped_view.pyramid, [detection])
        if flipped_score + prediction.confidence < score + consistency.network_score:  # The confidence bounds that.
            return False
        poses = views[view_index].get_pose_hypotheses(consistency.prediction, object_model)
        flipped_poses = flipped_view.get_pose_hypotheses(prediction, object_model)
        score += max([consistency.score, *(pose.consistency.score for pose in poses)])
        flipped_score += max((pose.consistency.score for pose in flipped_poses), default=0.0)
    return flipped_score > max(config.min_flipped_score_ratio * score, config.min_confident_score * len(view_indices))


def classify_chirality(hypothesis: MultiViewHypothesis, config: ModelCheckConfig) -> Chirality:
    """Test for a mirror image that resembles the mesh, by fitting it to the image edges from each near-reflection.

    Args:
        hypothesis: A refined hypothesis.
        config: The schedule of the fit, and the thresholds.

    Returns:
        "mirror_image" if the edges at which the two shapes differ favor it. "undecided" if they favor neither,
        although a view shows geometry that differs. Otherwise "mesh", which is the scene's assumption.
    """
    solution = hypothesis.solution
    # On a mirrored part, only the overlapping surface can match edges.
    min_overlap = max(_MIN_OVERLAP, _compute_mean_inlier_fraction(hypothesis) / _MAX_EDGE_INLIER_FRACTION)
    reflections = [
        reflection.transform
        for reflection in hypothesis.object_model.select_reflections(solution.twist_basis)
        if reflection.overlap > min(min_overlap, _ALWAYS_TESTED_OVERLAP)
    ]
    if not reflections:
        return "mesh"
    views = _select_best_views(hypothesis)
    comparison = _compare_edge_fits(hypothesis, reflections, views[:1], config)
    if len(views) > 1 and comparison.z_score > _EARLY_EXIT_Z_SCORE:
        comparison = _compare_edge_fits(hypothesis, reflections, views, config)
    if comparison.z_score > config.min_mirror_z_score:
        return "mirror_image"
    if comparison.z_score < config.max_mesh_z_score:
        return "mesh"
    # Tessellation and scan noise also make edges differ. They do not change the depth, so they do not count.
    mirror_poses = {view: solution.get_camera_from_body(view) @ comparison.reflection for view in views}
    is_different = has_visible_depth_difference(hypothesis, mirror_poses, config.min_mirror_depth_difference)
    return "undecided" if is_different else "mesh"


def _compare_edge_fits(
    hypothesis: MultiViewHypothesis, reflections: Sequence[Array], views: Sequence[int], config: ModelCheckConfig
) -> _MirrorComparison:
    solution = hypothesis.solution
    coarse_level, fine_level = config.mirror_levels
    *coarse_radii, coarse_test_radius = coarse_level.search_radii
    *fine_radii, fine_test_radius = fine_level.search_radii
    coarse_fitter = _EdgeFitter(hypothesis, views, coarse_level.max_diameter_pixels)
    coarse_fits = [
        coarse_fitter.fit_pose(replace(solution, frame_from_body=solution.frame_from_body @ reflection), coarse_radii)
        for reflection in reflections
    ]
    coarse_fractions = [coarse_fitter.compute_inlier_fraction(fit, coarse_test_radius) for fit in coarse_fits]
    best_index = int(np.argmax(coarse_fractions))
    fine_fitter = _EdgeFitter(hypothesis, views, fine_level.max_diameter_pixels)
    mirror_fit = fine_fitter.fit_pose(coarse_fits[best_index].solution, fine_radii)
    # The comparison is fair only if both shapes are at their best fit to the edges.
    mesh_fit = fine_fitter.fit_pose(solution, fine_radii if hypothesis.is_adjusted else ())
    z_score = compute_z_score(fine_fitter.pair_contours(mesh_fit, mirror_fit, fine_test_radius))
    if z_score > 0 and fine_fitter.compute_inlier_fraction(mirror_fit, fine_test_radius) < _CHANCE_EDGE_INLIER_FRACTION:
        z_score = 0.0  # A mirror image that fits no better than a wrong shape is no evidence.
    return _MirrorComparison(reflection=reflections[best_index], z_score=z_score)


def _select_best_views(hypothesis: MultiViewHypothesis) -> list[int]:
    return sorted(hypothesis.inlier_views, key=lambda view: -hypothesis.inlier_views[view].score)[:_MAX_VIEW_COUNT]


def _compute_mean_inlier_fraction(hypothesis: MultiViewHypothesis) -> float:
    return statistics.fmean(hypothesis.edge_inlier_fractions.values() or [0])


def _flip_view(view: DenseViewPrediction, object_name: str) -> DenseViewPrediction:
    """Return the view of the world's reflection along the x axis of the object's frame, which keeps its plane."""
    image, camera = view.pyramid.get_level(math.inf)
    depth_map = view.pyramid.depth_map
    depth = None if depth_map is None else cv2.flip(depth_map.depth, 1)
    pyramid = ImagePyramid(cv2.flip(image, 1), replace(camera, cx=camera.width - 1 - camera.cx), depth)
    world_from_frame = view.observed.get_world_pose(object_name)
    world_reflection = world_from_frame @ X_REFLECTION @ invert_pose(world_from_frame)
    observed = replace(
        view.observed, world_from_camera=world_reflection @ view.observed.world_from_camera @ X_REFLECTION
    )
    return replace(view, observed=observed, pyramid=pyramid, correspondence_predictions=[], deferred_detections=[])


class _EdgeFitter:
    """Fits the mesh or its mirror image to the masks and the image edges of some of a hypothesis's views."""

    def __init__(self, hypothesis: MultiViewHypothesis, views: Sequence[int], max_diameter_pixels: int) -> None:
        self._object_model = hypothesis.object_model
        self._view_weights = hypothesis.view_weights
        self._predictions = {view: hypothesis.inlier_views[view].prediction for view in views}
        solution = hypothesis.solution
        self._matchers = {
            view: ImageEdgeMatcher(
                prediction, solution.get_center_in_camera(view), solution.diameter, max_diameter_pixels
            )
            for view, prediction in self._predictions.items()
        }

    def fit_pose(self, solution: PoseSolution, search_radii: Sequence[float]) -> _EdgeFit:
        """Solve at each search radius, or with 0 for the masks. A step that ends behind a camera ends the fit."""
        object_model = self._object_model
        contours = {
            view: object_model.renderer.render_contour(solution.get_camera_from_body(view), matcher.camera.fx)
            for view, matcher in self._matchers.items()
        }
        for search_radius in search_radii:
            blocks = {}
            for view, matcher in self._matchers.items():
                pose = solution.get_camera_from_body(view)
                if search_radius:
                    blocks[view] = [matcher.match_contour(contours[view], pose, search_radius)[0]]
                else:
                    blocks[view] = [compute_silhouette_residuals(self._predictions[view], contours[view], pose)]
            next_solution = solution.solve_pose(blocks, max_iterations=2)
            if not next_solution.is_in_front_of_cameras(blocks):
                break
            solution = next_solution
        return _EdgeFit(solution=solution, contours=contours)

    def compute_inlier_fraction(self, fit: _EdgeFit, search_radius: float) -> float:
        """Return the fraction of the contour that is on image edges, averaged over the views."""
        return statistics.fmean(
            matcher.match_contour(fit.contours[view], fit.solution.get_camera_from_body(view), search_radius)[1]
            for view, matcher in self._matchers.items()
        )

    def pair_contours(self, reference: _EdgeFit, alternative: _EdgeFit, search_radius: float) -> list[ContourPair]:
        """Classify the contour points of both fits in each view."""
        pairs = []
        solution = reference.solution
        for view, matcher in self._matchers.items():
            reference_contour, alternative_contour = (
                matcher.classify_contour(fit.contours[view], fit.solution.get_camera_from_body(view), search_radius)
                for fit in (reference, alternative)
            )
            diameter_pixels = matcher.camera.fx * solution.diameter / solution.get_center_in_camera(view)[2]
            pair = ContourPair(
                reference=reference_contour,
                alternative=alternative_contour,
                sample_spacing=reference.contours[view].sample_spacing * diameter_pixels,
                weight=self._view_weights[view],
            )
            pairs.append(pair)
        return pairs
