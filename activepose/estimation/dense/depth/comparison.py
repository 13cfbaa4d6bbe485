"""Comparison of one pose with measured depth, pixel by pixel: agreement, free space, occlusion and residuals."""

from dataclasses import replace
from functools import cached_property

import cv2
import numpy as np

from activepose.estimation.dense.config import ObjectConfig
from activepose.estimation.dense.contour_renderer import ContourRenderer
from activepose.estimation.dense.correspondences import CorrespondencePrediction
from activepose.estimation.dense.depth.appearance import (
    ColorSupport,
    count_supported_edges,
    measure_color_support,
)
from activepose.estimation.dense.depth.masked_depth import compute_depth_tolerance
from activepose.geometry.cameras import Camera
from activepose.geometry.depth_map import compute_depth_normals, fill_holes, unproject_depth
from activepose.geometry.image_pyramid import resample_image
from activepose.geometry.poses import Array, Pose, transform_points
from activepose.optimization.residuals import PointToPlaneResiduals

_DIAMETER_PIXELS = 52
_SIDE = 64  # In pixels.
_MAX_SENSOR_BIAS = 0.012  # Of the depth. A common offset up to this is no disagreement.
_MAX_SLOPE_GAIN = 2.5  # On the tolerance along the ray, on a slanted surface.
_OUTLIER_TOLERANCES = 1.5  # A pixel that is farther off is occluded, or a free-space violation.
_EDGE_TOLERANCES = 2.0  # The second difference of the depth at a step or a crease.
_UNMATCHED_PIXEL_COUNT = 8  # Added to each denominator, so that a few pixels cannot give a high fraction.
_KERNEL_3X3 = np.ones((3, 3), np.uint8)
_SECOND_DIFFERENCE = np.array([[1, 0, -2, 0, 1]], np.float32)

_GATE_TOLERANCES = 3.0  # Of a pixel that gives a residual.
_MAX_ROW_COUNT = 500
_INDEPENDENT_COUNT = 600  # Independent measurements per squared diameter.
_SCALE_BIAS_SIGMA = 0.002  # Of the sensor's depth, as a fraction.
_REGISTRATION_BIAS_SIGMA = 0.001  # Of its registration to the color image, in radians.
_MASK_LOGIT = 4.0


class DepthComparison:
    """The object rendered alone at one pose, against the measured depth. Images are in `camera`.

    Args:
        prediction: Gives the depth map, which it must have, and the visible mask.
        camera_from_body: The pose.
        config: The object's center and diameter.
        renderer: A renderer that has its mesh.
        has_color_pattern: Whether to render the colors too, for `color_support`.

    Attributes:
        camera: A square crop around the object.
        rendered_depth: The object's z in meters, with 0 on the background.
        measured_depth: The measured z in meters, with 0 for no measurement.
        is_inlier: Whether the measurement is on the object's surface.
        is_occluded: Whether it is in front of that surface.
        is_violated: Whether it is behind that surface, so that the object would fill space that is seen to be empty.
        inlier_fraction: The share of the object's measured pixels that agree, each weighted by how well.
        occluded_fraction: The share that are occluded.
        violation_fraction: The share that are violated.
    """

    def __init__(
        self,
        prediction: CorrespondencePrediction,
        camera_from_body: Pose,
        config: ObjectConfig,
        renderer: ContourRenderer,
        has_color_pattern: bool = False,
    ) -> None:
        depth_map = prediction.pyramid.depth_map
        assert depth_map is not None
        self._prediction = prediction
        self._camera_from_body = camera_from_body
        self._config = config
        self._renderer = renderer
        center = transform_points(camera_from_body, np.array(config.centre))
        center[2] = max(center[2], config.diameter / 2)
        self._pixel_size = config.diameter / _DIAMETER_PIXELS
        self._tolerance = compute_depth_tolerance(depth_map, center[2], config.diameter)
        self.camera = Camera.from_crop_center(center, self._pixel_size, _SIDE)
        self._appearance = renderer.render_appearance(self.camera, camera_from_body) if has_color_pattern else None
        points = self._appearance.points if self._appearance else renderer.render_points(self.camera, camera_from_body)
        self.rendered_depth = rendered = np.ascontiguousarray(points[..., 3])
        self.measured_depth = measured = depth_map.resample_depth(self.camera)
        is_compared = (rendered > 0) & (measured > 0)

        slopes = cv2.morphologyEx(rendered, cv2.MORPH_GRADIENT, _KERNEL_3X3) / (2.4 * self._pixel_size)
        tolerances = self._tolerance * np.minimum(np.sqrt(1 + slopes * slopes), _MAX_SLOPE_GAIN)
        differences = measured - rendered
        bias = _estimate_bias(differences[is_compared], _MAX_SENSOR_BIAS * float(center[2]), self._tolerance)
        self._errors = errors = np.where(is_compared, (differences - bias) / tolerances, np.float32(np.inf))
        self.is_inlier = np.abs(errors) < 1
        self.is_occluded = errors < -_OUTLIER_TOLERANCES
        # Edges are uncertain by about a pixel, so a violation needs free space in the entire neighborhood.
        nearest = cv2.erode(np.where(measured > 0, measured, np.float32(np.inf)), _KERNEL_3X3)
        self.is_violated = is_compared & (nearest - rendered - bias > self._tolerance)

        count = int(np.count_nonzero(is_compared)) + _UNMATCHED_PIXEL_COUNT
        self.inlier_fraction = float(np.maximum(1 - np.square(errors / _OUTLIER_TOLERANCES), 0).sum()) / count
        self.occluded_fraction = int(np.count_nonzero(self.is_occluded)) / count
        self.violation_fraction = int(np.count_nonzero(self.is_violated)) / count

    @cached_property
    def explained_fraction(self) -> float:
        """The share of the measured pixels in the predicted visible mask that are inliers."""
        weights = self._visible_probabilities
        return float(weights[self.is_inlier].sum() / (weights[self.measured_depth > 0].sum() + _UNMATCHED_PIXEL_COUNT))

    @cached_property
    def boundary_fraction(self) -> float:
        """The share of the inlier region's boundary that is at a step or a crease of the measured depth.

        It is low for a pose that is embedded in a larger surface, such as the table.
        """
        filled = fill_holes(self.measured_depth)
        curvatures = np.maximum(
            *(np.abs(cv2.filter2D(filled, -1, kernel)) for kernel in (_SECOND_DIFFERENCE, _SECOND_DIFFERENCE.T))
        )
        strengths = np.minimum(cv2.dilate(curvatures, _KERNEL_3X3) / (_EDGE_TOLERANCES * self._tolerance), 1)
        is_outside = ~self.is_inlier & (self.measured_depth > 0)
        is_outside_region = cv2.morphologyEx(is_outside.view(np.uint8), cv2.MORPH_OPEN, _KERNEL_3X3)
        is_boundary = self.is_inlier & cv2.dilate(is_outside_region, _KERNEL_3X3).view(bool)
        prior = _UNMATCHED_PIXEL_COUNT
        return float((np.square(strengths[is_boundary]).sum() + prior / 2) / (np.count_nonzero(is_boundary) + prior))

    @cached_property
    def supported_edge_count(self) -> float:
        """The result of `count_supported_edges`."""
        return count_supported_edges(self._image, self.rendered_depth / np.float32(self._pixel_size), self.is_occluded)

    @cached_property
    def color_support(self) -> ColorSupport | None:
        """The agreement of the visible colors with the color image, or None for an object without a color pattern."""
        if self._appearance is None:
            return None
        return measure_color_support(self._image, self._appearance.colors, self.is_occluded)

    def compare_pose(self, camera_from_body: Pose) -> DepthComparison:
        """Return the comparison of another pose, without colors. A pose within a quarter pixel gives this one."""
        difference = camera_from_body - self._camera_from_body
        shift = np.linalg.norm(transform_points(difference, np.array(self._config.centre)))
        if shift + np.linalg.norm(difference[:3, :3]) * self._config.diameter / 3 < self._pixel_size / 4:
            return self
        return DepthComparison(self._prediction, camera_from_body, self._config, self._renderer)

    def make_residuals(self) -> PointToPlaneResiduals:
        """Associate each measurement near the surface with the tangent plane that is rendered in its pixel."""
        rows, columns = np.nonzero(np.abs(self._errors) < _GATE_TOLERANCES)
        stride = len(rows) // _MAX_ROW_COUNT + 1
        rows = rows[::stride]
        columns = columns[::stride]
        normals, is_reliable = compute_depth_normals(self.rendered_depth, self.camera, rows, columns, 1)
        points = unproject_depth(self.measured_depth, self.camera, rows, columns)
        surface_points = unproject_depth(self.rendered_depth, self.camera, rows, columns)
        scaled_normals = normals * (2 / self._tolerance)
        offsets = np.einsum("in,in->n", scaled_normals, self._camera_from_body[:3, 3:] - surface_points)
        scale_biases = _SCALE_BIAS_SIGMA * np.einsum("in,in->n", scaled_normals, points)
        # Tukey's weight removes occluders entirely. They are all on one side, so Cauchy's loss alone would be biased.
        weights = is_reliable * np.square(1 - np.square(self._errors[rows, columns] / _GATE_TOLERANCES))
        return PointToPlaneResiduals(
            points=points,
            planes=np.vstack([self._camera_from_body[:3, :3].T @ scaled_normals, offsets]),
            weights=weights * (stride * _INDEPENDENT_COUNT / _DIAMETER_PIXELS**2),
            biases=np.vstack([scale_biases, _REGISTRATION_BIAS_SIGMA * points[2] * scaled_normals[:2]]),
        )

    def mask_occluders(self) -> CorrespondencePrediction:
        """Return the prediction with a visible mask from depth: the object's silhouette, without occluded pixels."""
        prediction = self._prediction
        # A margin of two pixels has the logit 0: the contour stays visible there, and no color is sampled from it.
        is_object = (self.rendered_depth > 0) & ~self.is_occluded
        is_hidden = cv2.dilate(self.is_occluded.view(np.uint8), _KERNEL_3X3).view(bool) & ~self.is_inlier
        is_margin = cv2.dilate(is_object.view(np.uint8), _KERNEL_3X3, iterations=2).view(bool) & ~is_hidden
        logits = (_MASK_LOGIT * (is_object.astype(np.float32) + is_margin - 1)).astype(np.float32)
        return replace(prediction, camera=self.camera, mask_logits=np.array([logits, logits]))

    @cached_property
    def _image(self) -> Array:
        return self._prediction.pyramid.warp_to_camera(self.camera)

    @cached_property
    def _visible_probabilities(self) -> Array:
        prediction = self._prediction
        logits = resample_image(prediction.mask_logits[0], prediction.camera, self.camera, cv2.INTER_NEAREST, -9)
        return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))


def _estimate_bias(differences: Array, max_bias: float, tolerance: float) -> float:
    """Return the median of the (n,) `differences` that a sensor bias of at most `max_bias` could explain."""
    candidates = np.sort(differences[np.abs(differences) < max_bias + tolerance])
    return min(max_bias, max(-max_bias, float(candidates[len(candidates) // 2]))) if len(candidates) else 0.0
