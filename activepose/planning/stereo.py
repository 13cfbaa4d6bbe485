"""Depth from a sensor, or from a stereo pair by semi-global matching. It reveals free space and unknown clutter."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from activepose.geometry.cameras import Camera
from activepose.geometry.depth_images import undistort_depth
from activepose.geometry.poses import Array, Pose, invert_pose, make_pose, transform_points
from activepose.planning.looks import Look
from activepose.scenes.scene import Scene
from activepose.scenes.sensor_schema import DepthSensorSpec

# The results of `DepthMap.classify_points`: the sign of the measured depth minus the point's depth.
FREE = 1
SURFACE = 0
OCCLUDED = -1

_MAX_WIDTH_PX = 400
_BLOCK_SIZE_PX = 5
_MAX_DISPARITY_COUNT = 256
_MIN_TEXTURE_GRADIENT = 6.0  # Mean absolute Sobel response, below which image noise can cause a match.
_MIN_DEPTH_METERS = 1e-6
_SENSOR_ERROR_SIGMAS = 3.0
_OUT_OF_VIEW_POINT = (-9.0, 0.0, _MIN_DEPTH_METERS)  # Replaces points behind the camera before projection.


@dataclass(frozen=True, eq=False)
class DepthMap:
    """A depth image from a depth sensor, or from the first camera of a rectified pair.

    Attributes:
        camera: The rectified intrinsics.
        world_from_camera: The rectified camera's pose.
        z: (height, width) float32 depths in meters, NaN where unknown.
        baseline: The stereo baseline in meters, at which one pixel of disparity is the depth error.
    """

    camera: Camera
    world_from_camera: Pose
    z: Array
    baseline: float

    def fill_holes(self) -> DepthMap:
        """Return a copy in which each run of unknown depths in a row has the larger of its two adjacent depths."""
        columns = np.arange(self.camera.width)
        is_unknown = np.isnan(self.z)
        left_columns = np.maximum.accumulate(np.where(is_unknown, 0, columns), axis=1)
        reversed_columns = np.where(is_unknown, self.camera.width - 1, columns)[:, ::-1]
        right_columns = np.minimum.accumulate(reversed_columns, axis=1)[:, ::-1]
        left_depths = np.take_along_axis(self.z, left_columns, axis=1)
        right_depths = np.take_along_axis(self.z, right_columns, axis=1)
        return replace(self, z=np.maximum(left_depths, right_depths))

    def classify_points(self, points: Array, margin: float | Array) -> Array:
        """Compare points with the measured surface.

        Args:
            points: (..., 3) positions in the world frame.
            margin: The surface tolerance in meters. The depth error of one pixel of disparity is added to it.

        Returns:
            (...) values `FREE`, `SURFACE` or `OCCLUDED`, or NaN where the depth is unknown.
        """
        camera_points = transform_points(invert_pose(self.world_from_camera), points)
        depths = np.maximum(camera_points[..., 2], _MIN_DEPTH_METERS)
        projectable_points = np.where(camera_points[..., 2:] > _MIN_DEPTH_METERS, camera_points, _OUT_OF_VIEW_POINT)
        x, y = np.moveaxis(np.rint(self.camera.project(projectable_points)), -1, 0)
        width, height = self.camera.size
        in_image = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        measured_depths = self.z[y.clip(0, height - 1).astype(int), x.clip(0, width - 1).astype(int)]
        differences = measured_depths - depths
        tolerances = margin + depths * depths / self.camera.fx / self.baseline
        states = np.sign(differences) * (np.abs(differences) > tolerances)
        return np.where(in_image, states, np.nan)


def build_measured_depth(observation: Look, scene: Scene) -> DepthMap | None:
    """Undistort the depth that a sensor measured.

    Args:
        observation: The images and their poses.
        scene: Its `camera.depth_sensor`, or the default one, gives the noise.

    Returns:
        The depth map, or None if `observation` has no measured depth.
    """
    if observation.depth is None:
        return None
    camera = observation.observed[0].camera
    depths = undistort_depth(observation.depth, camera)
    noise = max((scene.spec.camera.depth_sensor or DepthSensorSpec()).noise, _MIN_DEPTH_METERS)
    return DepthMap(
        camera=camera.to_pinhole(),
        world_from_camera=observation.world_from_camera,
        z=np.where(depths > 0, depths, np.nan).astype(np.float32),
        baseline=1 / (camera.fx * _SENSOR_ERROR_SIGMAS * noise),
    )


def compute_stereo_depth(observation: Look, min_depth: float) -> DepthMap | None:
    """Rectify a stereo pair and compute its depth map.

    Args:
        observation: The images and their poses.
        min_depth: The smallest depth to search for, in meters.

    Returns:
        The depth map, or None if `observation` has a single image.
    """
    if len(observation.images) < 2:
        return None
    baseline = observation.optics.baseline
    camera, first_from_rectified = _compute_rectification(observation)
    disparity_count = min(_MAX_DISPARITY_COUNT, 16 * int(camera.fx * baseline / min_depth / 16 + 1))
    # The matcher gives no result for the first `disparity_count` columns.
    padded_camera = camera.crop_to(-disparity_count, 0, camera.width + disparity_count, camera.height)
    left_image, right_image = _rectify_images(observation, padded_camera, first_from_rectified)

    matcher = cv2.StereoSGBM.create(
        minDisparity=0,
        numDisparities=disparity_count,
        blockSize=_BLOCK_SIZE_PX,
        P1=8 * _BLOCK_SIZE_PX**2,
        P2=32 * _BLOCK_SIZE_PX**2,
        disp12MaxDiff=1,
        preFilterCap=31,
        uniquenessRatio=15,
        speckleWindowSize=60,
        speckleRange=1,
        mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
    )
    disparities = matcher.compute(left_image, right_image)[:, disparity_count:] / np.float32(16)
    gradients = np.abs(cv2.Sobel(left_image, cv2.CV_32F, 1, 0))
    mean_gradients = cv2.blur(gradients, (7, 7))[:, disparity_count:]
    is_valid = (disparities >= 0) & (mean_gradients > _MIN_TEXTURE_GRADIENT) & (disparities < np.arange(camera.width))
    depths = camera.fx * baseline / np.maximum(disparities, 0.1)
    return DepthMap(
        camera=camera,
        world_from_camera=observation.world_from_camera @ make_pose(first_from_rectified),
        z=np.where(is_valid, depths, np.nan).astype(np.float32),
        baseline=baseline,
    )


def _compute_rectification(observation: Look) -> tuple[Camera, Array]:
    """Return a camera that covers the first image with its x axis along the baseline, and its (3, 3) rotation."""
    first = observation.photos[0].camera
    x_axis = observation.relative[1].world_from_camera[:3, 3] / observation.optics.baseline
    y_axis = np.cross((0, 0, 1), x_axis)
    y_axis /= np.linalg.norm(y_axis)
    first_from_rectified = np.column_stack([x_axis, y_axis, np.cross(x_axis, y_axis)])

    focal_length = first.fx * min(1.0, _MAX_WIDTH_PX / first.width)
    image_corners = [(0, 0), (0, first.height), (first.width, 0), first.size]
    corner_rays = first.unproject_pixels(image_corners) @ first_from_rectified
    corners = focal_length * corner_rays[:, :2] / corner_rays[:, 2:]
    width, height = np.ptp(corners, axis=0).astype(int).tolist()
    cx, cy = (-corners.min(axis=0)).tolist()
    return Camera(width=width, height=height, fx=focal_length, fy=focal_length, cx=cx, cy=cy), first_from_rectified


def _rectify_images(observation: Look, camera: Camera, first_from_rectified: Array) -> list[Array]:
    images = []
    for pyramid, view in zip(observation.photos, observation.relative, strict=True):
        rgb, source_camera = pyramid.resize_image(min(1.0, camera.fx / pyramid.camera.fx))
        source_from_first = view.world_from_camera[:3, :3].T
        homography = source_camera.K @ source_from_first @ first_from_rectified @ np.linalg.inv(camera.K)
        gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        images.append(cv2.warpPerspective(gray, homography, camera.size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP))
    return images
