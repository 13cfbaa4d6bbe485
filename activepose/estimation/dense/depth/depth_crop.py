"""The measured depth around one predicted mask, prepared for ICP and for scoring many poses at once."""

import math

import cv2
import numpy as np

from activepose.estimation.dense.config import CORRESPONDENCE_STRIDE
from activepose.estimation.dense.correspondences import CorrespondencePrediction
from activepose.estimation.dense.depth.appearance import (
    CHANCE_EDGE_AGREEMENT,
    compute_chromaticities,
    correlate_chromaticities,
)
from activepose.estimation.dense.depth.batch_icp import PointCloud
from activepose.estimation.dense.depth.masked_depth import compute_depth_tolerance
from activepose.estimation.dense.depth.search_templates import SearchTemplates
from activepose.estimation.dense.rotation_search import RotationScores, compute_fragment_log_likelihoods
from activepose.geometry.depth_map import compute_depth_normals, fill_holes, unproject_depth
from activepose.geometry.edge_orientations import compute_orientation_field
from activepose.geometry.poses import Array, compute_view_alignment

_PADDING = 24  # Pixels around the network's crop.
_NORMAL_STEP = 3  # In pixels.
_MIN_RELATIVE_PROBABILITY = 0.3  # Of a pixel in the point cloud, relative to the mask's maximum.
_MIN_RAISED_FRACTION = 0.25  # A mask with fewer points above the support plane is of a thin part, and keeps them all.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_FREE_SPACE_KERNEL = np.ones((5, 5), np.uint8)

# These lengths are in diameters.
_MAX_DEPTH_OFFSET = 0.7  # Of a point from the center.
_ICP_ERROR = 0.02
_GRID_TOLERANCE = 0.1
_GRID_VIOLATION_DEPTH = 0.15

# Weights in the scores, relative to that of the depth agreement.
_GRID_VIOLATION_WEIGHT = 0.5
_GRID_NETWORK_WEIGHT = 0.25
_VIOLATION_WEIGHT = 1.5
_NETWORK_WEIGHT = 0.15
_COLOR_WEIGHT = 0.6
_EDGE_WEIGHT = 0.2  # For each diameter of contour on image edges.


class DepthCrop:
    """One crop's depth. Points are in the camera's axes, in diameters from `prediction.center`.

    Args:
        prediction: A prediction whose image has depth, and whose center is at the measured distance.
        diameter: The object's diameter in meters.
        templates: The object's tables.

    Attributes:
        tolerance: How far from the surface a measurement may be after ICP, in diameters.
        point_count: The number of usable pixels in the mask.
    """

    def __init__(self, prediction: CorrespondencePrediction, diameter: float, templates: SearchTemplates) -> None:
        depth_map = prediction.pyramid.depth_map
        assert depth_map is not None
        self._center = center = prediction.center
        self._diameter = diameter
        self._templates = templates
        self.tolerance = math.hypot(compute_depth_tolerance(depth_map, center[2], diameter) / diameter, _ICP_ERROR)
        side = prediction.camera.width + 2 * _PADDING
        self._camera = camera = prediction.camera.crop_to(-_PADDING, -_PADDING, side, side)
        measured_depth = depth_map.resample_depth(camera)
        filled_depth = fill_holes(measured_depth)
        self._depth = depth = filled_depth * (measured_depth > 0)

        self._probabilities = probabilities = np.pad(0.5 + 0.5 * np.tanh(prediction.mask_logits[0] / 2), _PADDING)
        probabilities *= (np.abs(depth - center[2]) < _MAX_DEPTH_OFFSET * diameter) & (depth > 0)
        rows, columns = np.nonzero(probabilities > _MIN_RELATIVE_PROBABILITY * probabilities.max())
        points = unproject_depth(depth, camera, rows, columns)
        self._normals, is_reliable = compute_depth_normals(filled_depth, camera, rows, columns, _NORMAL_STEP)
        weights = np.square(probabilities[rows, columns], dtype=float) * is_reliable
        if (plane := depth_map.support_plane) is not None:
            is_raised = np.abs(plane[:3] @ points + plane[3]) > 0.7 * self.tolerance * diameter
            if weights @ is_raised > _MIN_RAISED_FRACTION * weights.sum():
                weights *= is_raised
        self.point_count = int(np.count_nonzero(weights))
        self._points = np.vstack([(points - center[:, None]) / diameter, np.ones(len(rows))], dtype=np.float32)
        self._cumulative_weights = weights.cumsum()

        # In diameters. Points outside the crop are clipped to its border, where they neither agree nor violate.
        self._scaled_depth = np.where(depth > 0, depth / np.float32(diameter), np.float32(np.inf))
        self._free_depth = np.where(depth > 0, cv2.erode(self._scaled_depth, _FREE_SPACE_KERNEL), 0)
        for image in (self._scaled_depth, self._free_depth):
            image[[0, -1]] = 0
            image[:, [0, -1]] = 0
        self._log_likelihoods = compute_fragment_log_likelihoods(prediction)
        grid_side, _, fragment_count = self._log_likelihoods.shape
        cells = ((np.arange(side) - _PADDING) // CORRESPONDENCE_STRIDE + 1).clip(0, grid_side - 1)
        self._cell_offsets = (cells[:, None] * grid_side + cells) * fragment_count
        image = prediction.pyramid.warp_to_camera(camera)
        self._orientation_field = compute_orientation_field(image).view(np.complex64)
        self._chromaticities = np.empty((3, 0))
        if templates.chromaticities is not None:
            image = cv2.blur(image, (5, 5))
            self._chromaticities = compute_chromaticities(np.array(cv2.split(image), np.float32).reshape(3, -1) / 255)

    def sample_cloud(self, point_count: int) -> PointCloud:
        """Draw a stratified sample of the mask's points, with the squared mask probability as their density."""
        ranks = np.arange(point_count)
        quantiles = (ranks + ranks * _GOLDEN_RATIO % 1) / point_count
        indices = self._cumulative_weights.searchsorted(quantiles * self._cumulative_weights[-1], side="right")
        return PointCloud(
            points=self._points.take(indices, axis=1), normals=self._normals.take(indices, axis=1).astype(np.float32)
        )

    def score_grid(self, grid: RotationScores) -> tuple[Array, Array]:
        """Slide each of m grid rotations along the center's ray to the measured surface, and score it there.

        Returns:
            The (m, 3, 4) poses, as in `SearchTemplates`, and their (m,) scores.
        """
        alignment = compute_view_alignment(self._center)
        start = _PADDING - CORRESPONDENCE_STRIDE // 2
        cells = slice(start, self._camera.width - start + 1, CORRESPONDENCE_STRIDE)
        rows, columns = np.mgrid[cells, cells].reshape(2, -1)
        points = unproject_depth(self._depth, self._camera, rows, columns)
        depths = (alignment[:, 2] @ (points - self._center[:, None]) / self._diameter).astype(np.float32)
        cell_indices = grid.cell_indices.astype(np.intp)
        differences = depths.take(cell_indices) - self._templates.depths[grid.template_indices]
        weights = self._probabilities[rows, columns].take(cell_indices)
        offsets = np.vecdot(weights, differences) / (weights.sum(axis=1) + 1e-3)
        differences -= offsets[:, None]
        agreements = np.maximum(1 - np.abs(differences) / _GRID_TOLERANCE, 0) * (0.5 + 0.5 * weights)
        agreements -= np.float32(_GRID_VIOLATION_WEIGHT) * (differences > _GRID_VIOLATION_DEPTH)
        translations = -grid.rotations[:, 2] * offsets[:, None]
        poses = np.concatenate([grid.rotations.mT @ alignment.T, translations[..., None]], axis=2, dtype=np.float32)
        return poses, agreements.mean(axis=1) + _GRID_NETWORK_WEIGHT * grid.scores

    def score_poses(self, poses: Array, tolerance: float) -> Array:
        """Score the template points of (m, 3, 4) `poses` by depth, free space, fragments, colors and edges."""
        templates = self._templates
        rotations = poses[..., :3]
        camera_positions = poses[..., 3] - rotations @ (self._center / self._diameter).astype(np.float32)
        template_indices = (camera_positions @ templates.directions.T).argmin(axis=1)
        projections = self._camera.K.astype(np.float32) @ rotations.mT
        pixels, depths = self._project_points(projections, templates.points[template_indices], camera_positions)
        measured_depths = self._scaled_depth.take(pixels)
        agreements = np.maximum(1 - np.square((measured_depths - depths) / (1.3 * tolerance)), 0)
        violation_counts = np.count_nonzero(self._free_depth.take(pixels) > depths + tolerance, axis=1)
        measured_counts = np.count_nonzero(np.isfinite(measured_depths), axis=1)
        likelihood_indices = self._cell_offsets.take(pixels) + templates.fragment_indices[template_indices]
        network_scores = self._log_likelihoods.take(likelihood_indices).mean(axis=1)
        scores: Array = (agreements.sum(axis=1) - _VIOLATION_WEIGHT * violation_counts) / (measured_counts + 4)
        scores += _NETWORK_WEIGHT * network_scores
        if templates.chromaticities is not None:
            observed = self._chromaticities.take(pixels, axis=1)
            rendered = templates.chromaticities.take(template_indices, axis=1)
            scores += _COLOR_WEIGHT * correlate_chromaticities(observed, rendered, agreements)

        pixels, depths = self._project_points(projections, templates.contour_points[template_indices], camera_positions)
        x, y = (rotations.mT[:, :2] @ templates.contour_normals[template_indices]).transpose(1, 0, 2)
        field = self._orientation_field.take(pixels)
        edge_agreements = (x * x - y * y) * field.real + 2 * x * y * field.imag - CHANCE_EDGE_AGREEMENT
        is_visible = self._scaled_depth.take(pixels) > depths - 2 * tolerance
        edge_lengths = (edge_agreements * is_visible).sum(axis=1) * templates.contour_weights[template_indices]
        return np.asarray(scores + _EDGE_WEIGHT * edge_lengths)

    def _project_points(self, projections: Array, points: Array, camera_positions: Array) -> tuple[Array, Array]:
        """Return the (m, k) flat pixel indices and depths of (m, 3, k) body `points`."""
        homogeneous_pixels = projections @ (points - camera_positions[..., None])
        depths = np.maximum(homogeneous_pixels[:, 2], 1e-3)
        side = self._camera.width
        coordinates = (homogeneous_pixels[:, :2] / depths[:, None] + 0.5).clip(0, side - 1).astype(np.intp)
        return coordinates[:, 1] * side + coordinates[:, 0], depths
