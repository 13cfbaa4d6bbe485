"""Validation of a view that is independent of the method."""

import numpy as np

from activepose.arguments import validate_arguments
from activepose.errors import UserError
from activepose.geometry.cameras import Camera, is_valid_camera_image
from activepose.geometry.depth_images import DepthImage, find_depth_error
from activepose.geometry.poses import Array, is_rigid
from activepose.scenes.fields import MAX_SCENE_LENGTH
from activepose.scenes.observed import Observed
from activepose.scenes.scene import Scene
from activepose.scenes.schema import CAMERA


@validate_arguments
def convert_gray_to_rgb(image: Array) -> Array:
    """Repeat the channel of a (height, width) or (height, width, 1) image. Any other array is returned unchanged."""
    if image.ndim >= 2 and image.shape[2:] in ((), (1,)):
        return np.repeat(np.atleast_3d(image), 3, axis=2)
    return image


def normalize_depth(depth: Array, camera: Camera, scene: Scene) -> Array | None:
    """Validate a view's depth, and convert it to the form that estimators receive.

    Args:
        depth: Expected to be (height, width) floating-point z in meters.
        camera: The color camera.
        scene: Its parts bound the plausible depths.

    Returns:
        (height, width) float32 z in meters with 0 for no measurement, or None if no pixel has a measurement.

    Raises:
        UserError: If the shape, the dtype or the unit is wrong.
    """
    meters = DepthImage(depth).meters
    if error := find_depth_error(meters, camera, [part.mesh for part in scene.parts.values()]):
        raise UserError(f"{error}.")
    return meters if meters.any() else None


@validate_arguments
def find_image_error(image: Array, observed: Observed) -> str | None:
    """Check an image's shape and type, its intrinsics and its reported poses.

    Args:
        image: Expected to be (height, width, 3) uint8.
        observed: The image's camera and reported poses.

    Returns:
        A description of the first error, or None.
    """
    camera = observed.camera
    if not isinstance(camera, Camera):
        return f"its camera must be a Camera, got {type(camera).__name__}"
    if not is_valid_camera_image(image, camera):
        return f"it is {image.dtype} {image.shape}, but its camera gives uint8 {(camera.height, camera.width, 3)}"
    if not (camera.fx > 0 and camera.fy > 0 and np.isfinite(camera.K).all()):
        return "its K is singular"
    for frame_name in (CAMERA, *observed.world_from_frame):
        pose = observed.get_world_pose(frame_name)
        if not isinstance(pose, np.ndarray) or pose.shape != (4, 4) or pose.dtype.kind not in "fiu":
            return f"the reported pose of {frame_name} is not a (4, 4) NumPy array of numbers"
        if not is_rigid(pose):
            return f"the reported pose of {frame_name} is not rigid"
        if (coordinate := np.abs(pose[:3, 3]).max()) > MAX_SCENE_LENGTH:
            return (
                f"the reported pose of {frame_name} has a coordinate of {coordinate:g} m, above the limit of "
                f"{MAX_SCENE_LENGTH:g} m. Poses are in meters: {coordinate:g} mm is {coordinate / 1e3:g}"
            )
    return None
