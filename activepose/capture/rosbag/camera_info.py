"""The camera that a `sensor_msgs/CameraInfo` defines for raw or rectified images, with REP 104's ROI and binning."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from activepose.capture.rosbag.reader import Message, normalize_frame
from activepose.errors import UserError
from activepose.geometry.cameras import Camera, check_camera
from activepose.geometry.poses import Array, Pose, compute_nearest_rotation, is_rigid, make_pose
from activepose.io.camera_distortion import DISTORTION_MODELS


@dataclass(frozen=True)
class CameraInfo:
    """The fields of a `CameraInfo` message without its stamp. Matrices are in row-major order.

    Attributes:
        frame: The header's frame.
        size: The width and height at which the camera was calibrated.
        distortion_model: Its name, such as plumb_bob.
        D: The distortion coefficients of the raw image.
        K: The 3x3 intrinsic matrix of the raw image.
        R: The 3x3 rotation from the raw camera to the rectified one.
        P: The 3x4 projection matrix of the rectified image.
        binning: The factors along x and y, at least 1.
        roi: The left, top, width and height of the captured window, in unbinned pixels.
    """

    frame: str
    size: tuple[int, int]
    distortion_model: str
    D: tuple[float, ...]
    K: tuple[float, ...]
    R: tuple[float, ...]
    P: tuple[float, ...]
    binning: tuple[int, int]
    roi: tuple[int, int, int, int]

    @classmethod
    def from_message(cls, message: Message) -> CameraInfo:
        """Copy a message's fields. ROS 2 spells the matrices in lower case."""
        D, K, R, P = (tuple(getattr(message, name).tolist()) for name in ("DKRP" if hasattr(message, "K") else "dkrp"))
        roi = message.roi
        return cls(
            frame=normalize_frame(message.header.frame_id),
            size=(message.width, message.height),
            distortion_model=message.distortion_model,
            D=D,
            K=K,
            R=R,
            P=P,
            binning=(message.binning_x or 1, message.binning_y or 1),
            roi=(roi.x_offset, roi.y_offset, roi.width or message.width, roi.height or message.height),
        )

    @property
    def rectified_from_raw(self) -> Pose:
        """(4, 4) pose from `R`, which a monocular camera's driver may leave at zero."""
        rotation = np.reshape(self.R, (3, 3))
        return make_pose(compute_nearest_rotation(rotation)) if is_rigid(make_pose(rotation)) else np.eye(4)

    @property
    def stereo_offset(self) -> Array:
        """(3,) position in meters of a stereo pair's second camera in the first one's frame, or zeros."""
        fx, _, _, tx, _, fy, _, ty, *_ = self.P
        return np.array([-tx / fx, -ty / fy, 0.0]) if fx and fy else np.zeros(3)


@lru_cache(maxsize=16)
def build_camera(camera_info: CameraInfo, is_rectified: bool) -> Camera:
    """Build the camera of the published images.

    Args:
        camera_info: The calibration.
        is_rectified: Whether to use `P` without distortion, instead of `K` and `D`.

    Returns:
        The camera, cropped to the ROI and then binned.

    Raises:
        UserError: If the calibration is absent, invalid or unsupported. The message is a clause without its topic.
    """
    matrix_name = "P" if is_rectified else "K"
    matrix = np.reshape(camera_info.P, (3, 4))[:, :3] if is_rectified else np.reshape(camera_info.K, (3, 3))
    if matrix[0, 0] == 0:
        raise UserError(f"{matrix_name} is zero, so the camera is not calibrated")
    if not np.allclose([matrix[0, 1], matrix[1, 0], *matrix[2, :2]], 0, atol=1e-6):
        raise UserError(f"{matrix_name} has skew or is transposed: {matrix.tolist()}")
    distortion = () if is_rectified else _get_distortion(camera_info)
    sensor_camera = Camera.from_matrix(matrix, *camera_info.size, distortion)
    try:
        check_camera(sensor_camera)
    except ValueError as error:
        raise UserError(str(error)) from None
    left, top, roi_width, roi_height = camera_info.roi
    binning_x, binning_y = camera_info.binning
    width = roi_width // binning_x
    height = roi_height // binning_y
    if not (width and height):
        raise UserError(f"the binning {binning_x}x{binning_y} exceeds the ROI of {roi_width}x{roi_height}")
    camera = sensor_camera.crop_to(left, top, width * binning_x, height * binning_y)
    return camera if camera.size == (width, height) else camera.resize_to(width, height)


def _get_distortion(camera_info: CameraInfo) -> tuple[float, ...]:
    model = camera_info.distortion_model.strip().lower().replace(" ", "_")
    coefficients = camera_info.D if any(camera_info.D) else ()
    # Without a model name, four coefficients may be those of a fisheye lens.
    if model not in DISTORTION_MODELS and (model or len(coefficients) == 4):
        raise UserError(
            f'the distortion model "{camera_info.distortion_model}" is not plumb_bob or rational_polynomial, so only '
            "rectified images of this camera can be imported"
        )
    return coefficients
