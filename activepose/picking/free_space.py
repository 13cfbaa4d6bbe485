"""Space that depth images show to be free. A hole, a shadow and the outside of an image show nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from activepose.geometry.cameras import Camera
from activepose.geometry.poses import Array, Pose, invert_pose, transform_points

_FAR_METERS = np.float32(1e6)
_MIN_DEPTH_METERS = 1e-3
_MEDIAN_WINDOW_PX = 3


@dataclass(frozen=True, eq=False)
class DepthView:
    """An undistorted depth image.

    Attributes:
        camera: Its pinhole camera.
        table_from_camera: Its (4, 4) pose.
        depth: (height, width) float32 z in meters, or 0 where there is no measurement.
    """

    camera: Camera
    table_from_camera: Pose
    depth: Array

    def compute_pixel_size(self, region_center: Array) -> float:
        """Return the length in meters that a pixel spans at the distance of the (3,) `region_center`."""
        return max(math.dist(region_center, self.table_from_camera[:3, 3]), _MIN_DEPTH_METERS) / self.camera.fx

    def sample_points(self, stride: int) -> Array:
        """Return the (n, 3) table-frame points of every `stride`-th pixel, after a median filter against outliers."""
        depth = cv2.medianBlur(self.depth, _MEDIAN_WINDOW_PX)[::stride, ::stride]
        rows, columns = np.nonzero(depth)
        rays = self.camera.unproject_pixels(stride * np.column_stack([columns, rows]))
        return transform_points(self.table_from_camera, rays * depth[rows, columns, None])

    def compute_free_depth(self, hole_width_px: float, radius_px: float) -> DepthView:
        """Return the depth up to which space is free for a sphere, and not only for a point.

        Args:
            hole_width_px: A narrower hole takes the least depth around it. Any other hole remains.
            radius_px: Each pixel then takes the least depth within this radius, so the remaining holes grow.
        """
        depth = self.depth
        window = np.ones((2 * int(hole_width_px / 2) + 1,) * 2, np.uint8)
        is_measured = depth > 0
        is_narrow_hole = cv2.morphologyEx(is_measured.view(np.uint8), cv2.MORPH_CLOSE, window) > is_measured
        border_depth = cv2.erode(np.where(is_measured, depth, _FAR_METERS), window)
        filled = np.where(is_narrow_hole, border_depth, depth)
        eroded = cv2.erode(filled, np.ones((2 * round(radius_px) + 1,) * 2, np.uint8))
        return DepthView(camera=self.camera, table_from_camera=self.table_from_camera, depth=eroded)

    def compute_margins(self, points: Array) -> Array:
        """Return how far the surface is behind each of (n, 3) table-frame `points`: negative if it is unknown."""
        camera = self.camera
        projection = (camera.K @ invert_pose(self.table_from_camera)[:3]).astype(np.float32)
        u, v, z = projection[:, :3] @ points.T + projection[:, 3:]
        inverse_z = 1 / np.maximum(z, _MIN_DEPTH_METERS)
        columns = u * inverse_z + 0.5
        rows = v * inverse_z + 0.5
        in_image = (z > _MIN_DEPTH_METERS) & (columns >= 0) & (columns < camera.width)
        in_image &= (rows >= 0) & (rows < camera.height)
        indices = (rows * in_image).astype(np.int32) * camera.width + (columns * in_image).astype(np.int32)
        return np.where(in_image, self.depth.ravel()[indices] - z, -_FAR_METERS)


def find_free_points(views: Sequence[DepthView], points: Array, min_margin: float = 0.0) -> Array:
    """Return an (n,) mask of the (n, 3) `points` that some view has its surface `min_margin` meters or more behind."""
    is_free = np.zeros(len(points), bool)
    for view in views:
        pending = np.flatnonzero(~is_free)
        is_free[pending] = view.compute_margins(points[pending]) > min_margin
    return is_free


def fill_from_surfaces(view: DepthView, trusted_points: Array, occluder_points: Array, spacing_px: float) -> DepthView:
    """Fill a view's holes with the predicted depth of detected parts.

    Args:
        view: The measured depth, which may be all holes.
        trusted_points: (n, 3) table-frame surface samples of the parts that this view is known to show.
        occluder_points: (m, 3) samples of other objects. They limit the depth, but fill no hole.
        spacing_px: The distance between neighboring samples in the image.

    Returns:
        The view with the filled depth.
    """
    window = np.ones((2 * math.ceil(spacing_px) + 1,) * 2, np.uint8)
    trusted_depth, occluder_depth = (_splat_points(view, points) for points in (trusted_points, occluder_points))
    is_covered = cv2.morphologyEx((trusted_depth < _FAR_METERS).view(np.uint8), cv2.MORPH_CLOSE, window) > 0
    predicted_depth = cv2.erode(np.minimum(trusted_depth, occluder_depth), window)
    depth = np.where(is_covered & (view.depth == 0), predicted_depth, view.depth)
    return DepthView(camera=view.camera, table_from_camera=view.table_from_camera, depth=depth)


def _splat_points(view: DepthView, points: Array) -> Array:
    """Return the (height, width) least depth of the `points` that project to each pixel."""
    camera_points = transform_points(invert_pose(view.table_from_camera), points)
    camera_points = camera_points[camera_points[:, 2] > _MIN_DEPTH_METERS]
    pixels = np.rint(view.camera.project(camera_points)).astype(int)
    in_image = ((pixels >= 0) & (pixels < view.camera.size)).all(axis=1)
    depth = np.full(view.depth.size, _FAR_METERS)
    np.minimum.at(depth, pixels[in_image] @ (1, view.camera.width), camera_points[in_image, 2].astype(np.float32))
    return depth.reshape(view.depth.shape)
