"""Comparison of a correspondence prediction with a pose: soft data association, and scores of the fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.ndimage import distance_transform_edt

from activepose.estimation.dense.config import CORRESPONDENCE_STRIDE, ObjectConfig
from activepose.estimation.dense.contour_renderer import ContourRenderer
from activepose.estimation.dense.correspondences import CorrespondencePrediction
from activepose.estimation.dense.depth.comparison import DepthComparison
from activepose.estimation.dense.depth.features import compute_depth_features, compute_ranking_logit
from activepose.estimation.dense.depth.masked_depth import has_usable_depth
from activepose.estimation.dense.fragments import SurfaceFragments
from activepose.geometry.cameras import compute_grid_centers
from activepose.geometry.poses import Array, Pose, transform_points
from activepose.optimization.residuals import PointToLineResiduals, ResidualBlock

# Standard deviations, in diameters, of the distance between a candidate point and the rendered point of its cell.
_ASSOCIATION_SIGMA = 0.25  # For selecting the correspondences to fit.
_MATCH_SIGMA = 0.09  # For scoring the pose.
_OUTLIER_LIKELIHOOD = 0.02  # Of a cell whose candidates are all wrong.
_CORRELATED_CELL_COUNT = 8  # Neighboring cells that count as one independent measurement.
_MASK_IOU_LOGIT_WEIGHT = 8
_LOGIT_PER_SCORE_SCALE = 6  # With depth, the score is 0.12 at minus this logit, and 0.88 at this logit.
# Standard deviations of the errors that all cells of a crop share.
_TRANSLATION_BIAS_SIGMA = 0.005  # In diameters.
_SCALE_BIAS_SIGMA = 0.015
_UNOBSERVABLE_DIRECTION_WEIGHT = 0.05


@dataclass(frozen=True, eq=False)
class ViewConsistency:
    """How well one pose explains one correspondence prediction.

    Attributes:
        prediction: The prediction.
        make_residuals: Computes `residuals`. Many poses are only scored, and never need them.
        match_probability: The mean, over visible cells, of the probability mass near the rendered point.
        match_log_likelihood: The mean, over visible cells, of the log likelihood ratio against an outlier.
        mask_iou: The intersection over union of the predicted amodal mask and the rendered mask.
        depth: The comparison with the measured depth, or None if the predicted mask has no usable depth.
    """

    prediction: CorrespondencePrediction
    make_residuals: Callable[[], PointToLineResiduals]
    match_probability: float
    match_log_likelihood: float
    mask_iou: float
    depth: DepthComparison | None = None

    @cached_property
    def residuals(self) -> PointToLineResiduals:
        """The prediction's correspondences, associated at this pose."""
        return self.make_residuals()

    @cached_property
    def residual_blocks(self) -> list[ResidualBlock]:
        """The correspondences and any depth, associated at this pose."""
        return [self.residuals] if self.depth is None else [self.residuals, self.depth.make_residuals()]

    @cached_property
    def depth_features(self) -> dict[str, float]:
        """The result of `compute_depth_features`. It is empty without depth."""
        if self.depth is None:
            return {}
        presence_probability = self.prediction.presence_probability
        return compute_depth_features(self.depth, self.match_probability, presence_probability)

    @cached_property
    def logit(self) -> float:
        """For comparing two poses. The errors of the cells are correlated, so their mean counts once."""
        if self.depth is not None:
            return compute_ranking_logit(self.depth_features)
        return self.match_log_likelihood + _MASK_IOU_LOGIT_WEIGHT * (self.mask_iou - 0.5)

    @property
    def score(self) -> float:
        """The consistency score, from 0 to 1. With depth it is a sigmoid of `logit`."""
        return self.network_score if self.depth is None else 0.5 + 0.5 * math.tanh(self.logit / _LOGIT_PER_SCORE_SCALE)

    @property
    def network_score(self) -> float:
        """The consistency with the prediction alone, from 0 to 1."""
        return self.match_probability * self.mask_iou * self.prediction.presence_probability**0.25


def compute_view_consistency(
    prediction: CorrespondencePrediction,
    camera_from_body: Pose,
    object_config: ObjectConfig,
    fragments: SurfaceFragments,
    renderer: ContourRenderer,
    has_color_pattern: bool,
) -> ViewConsistency:
    """Render the object at a pose, and compare each cell's candidate points with the rendered point.

    Args:
        prediction: The correspondences of one crop.
        camera_from_body: The pose to test.
        object_config: The object's geometry.
        fragments: Its surface fragments.
        renderer: A renderer that has its mesh.
        has_color_pattern: Whether a comparison with depth includes the mesh's colors.

    Returns:
        The scores, and the residuals for the next solve.
    """
    camera = prediction.camera
    grid_side = camera.width // CORRESPONDENCE_STRIDE
    rendered = renderer.render_points(camera.resize_to(grid_side, grid_side), camera_from_body)
    is_background = rendered[..., 3] == 0
    rendered_mask = ~is_background.ravel()
    rendered_count = np.count_nonzero(rendered_mask)
    cells = np.flatnonzero(prediction.amodal_probabilities > 0.5) if rendered_count else np.empty(0, int)
    # A cell outside the rendered mask is compared with the nearest cell inside it.
    rows, columns = distance_transform_edt(is_background, return_distances=False, return_indices=True)
    nearest_cells = (rows * grid_side + columns).take(cells)
    expected_points = object_config.normalize_points(rendered.reshape(-1, 4).take(nearest_cells, axis=0)[:, :3])
    candidates = fragments.find_nearest_equivalent_points(
        prediction.candidate_points.take(cells, axis=0), expected_points
    )
    # From here on the cells are the last axis, so that NumPy's inner loops are long.
    candidates = np.ascontiguousarray(candidates.T, float)
    differences = candidates - expected_points.T[:, None]
    squared_distances = np.einsum("ikn,ikn->kn", differences, differences)
    candidate_probabilities = prediction.candidate_probabilities.T.take(cells, axis=1)

    match_probabilities = (candidate_probabilities * np.exp(squared_distances / (-2 * _MATCH_SIGMA**2))).sum(axis=0)
    visible = prediction.visible_probabilities[cells]
    cell_weights = visible / max(float(visible.sum()), 1e-6)
    intersection = float(prediction.amodal_probabilities @ rendered_mask)
    union = float(prediction.amodal_probabilities.sum() + rendered_count) - intersection
    depth = None
    if has_usable_depth(prediction, object_config.diameter):
        depth = DepthComparison(prediction, camera_from_body, object_config, renderer, has_color_pattern)
    return ViewConsistency(
        prediction=prediction,
        make_residuals=partial(
            _make_residuals,
            prediction=prediction,
            camera_from_body=camera_from_body,
            object_config=object_config,
            fragments=fragments,
            cells=cells,
            candidates=candidates,
            candidate_probabilities=candidate_probabilities,
            squared_distances=squared_distances,
        ),
        match_probability=float(cell_weights @ match_probabilities),
        match_log_likelihood=float(cell_weights @ np.log1p(match_probabilities / _OUTLIER_LIKELIHOOD)),
        mask_iou=intersection / max(union, 1e-6),
        depth=depth,
    )


def _make_residuals(
    *,
    prediction: CorrespondencePrediction,
    camera_from_body: Pose,
    object_config: ObjectConfig,
    fragments: SurfaceFragments,
    cells: Array,
    candidates: Array,
    candidate_probabilities: Array,
    squared_distances: Array,
) -> PointToLineResiduals:
    """Average the (3, k, n) candidates of n cells, and make two orthogonal rows for each cell.

    With a continuous symmetry, the row along its tangent has little weight.
    """
    association_weights = candidate_probabilities * (np.exp(squared_distances / (-2 * _ASSOCIATION_SIGMA**2)) + 1e-6)
    total_weights = association_weights.sum(axis=0)
    association_weights /= total_weights
    points = np.einsum("kn,ikn->in", association_weights, candidates)
    deviations = candidates - points[:, None]
    mixture_variances = np.einsum("kn,ikn->n", association_weights, deviations * deviations) / 3
    sigmas = np.sqrt(prediction.point_sigmas[cells] ** 2 + mixture_variances)
    mask_probabilities = 0.3 * prediction.amodal_probabilities[cells] + 0.7 * prediction.visible_probabilities[cells]
    weights = total_weights * mask_probabilities / _CORRELATED_CELL_COUNT

    camera = prediction.camera
    center_in_body = np.array(object_config.centre)
    center = transform_points(camera_from_body, center_in_body)
    depth = max(center[2], 1e-6)
    diameter_pixels = camera.fx * object_config.diameter / depth
    cell_count = len(cells)
    directions = np.zeros((2, 2 * cell_count))
    second_weights = weights
    if (tangents := fragments.compute_unobservable_directions(points.T)) is None:
        directions[0, :cell_count] = 1
        directions[1, cell_count:] = -1
    else:
        tangents = camera_from_body[:3, :3] @ tangents.T
        x, y = tangents[:2] - tangents[2] * center[:2, None] / depth + 1e-9
        directions[:] = np.concatenate([y, -x, -x, -y]).reshape(2, -1) / np.tile(np.hypot(x, y), 2)
        second_weights = _UNOBSERVABLE_DIRECTION_WEIGHT * weights
    grid_centers = compute_grid_centers(camera.width, camera.height, CORRESPONDENCE_STRIDE)
    pixels = grid_centers.T.take(np.concatenate([cells, cells]), axis=1)
    biases = np.empty((3, 2 * cell_count))
    biases[:2] = _TRANSLATION_BIAS_SIGMA * diameter_pixels * directions
    biases[2] = _SCALE_BIAS_SIGMA * np.einsum("in,in->n", pixels - (camera.width - 1) / 2, directions)
    points = points * object_config.diameter + center_in_body[:, None]
    return PointToLineResiduals.from_pixels(
        camera=camera,
        points=np.concatenate([points, points], axis=1).T,
        pixels=pixels.T,
        directions=directions.T,
        sigmas=diameter_pixels * np.concatenate([sigmas, sigmas]),
        weights=np.concatenate([weights, second_weights]),
        biases=biases.T,
    )
