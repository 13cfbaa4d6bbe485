"""Acquisition of a frame together with the flange pose at its exposure."""

import math
import time

import numpy as np

from activepose.capture.arm import read_flange_pose
from activepose.capture.cameras import CameraFrame, Device
from activepose.capture.cell import Cell
from activepose.capture.robots import Robot
from activepose.errors import JobError, UserError
from activepose.geometry.cameras import Camera, is_valid_camera_image
from activepose.geometry.depth_images import DepthImage, find_depth_error
from activepose.geometry.poses import Array, Pose, is_pose_close

_STANDSTILL_TOLERANCE = (0.0005, math.radians(0.05))  # Meters and radians of flange motion during an exposure.


class ArmMovedError(JobError):
    """The arm moved during an exposure, so the image has no single flange pose."""


class ImageGrabber:
    """Acquires images from a calibrated camera, and rejects stale or wrongly sized ones.

    Args:
        cell: The cell.
        device: The camera driver.
        camera: The device's intrinsics; by default `cell.camera`.
    """

    def __init__(self, cell: Cell, device: Device, camera: Camera | None = None) -> None:
        self._cell = cell
        self._device = device
        self._camera = camera
        self._previous_image = np.empty(0, np.uint8)

    def grab_frame(self, robot: Robot | None, view_name: str) -> tuple[CameraFrame, Pose | None]:
        """Call `grab_settled_frame` and validate its frame.

        Args:
            robot: The robot to read, or None if the view does not depend on it.
            view_name: The view's name, for error messages.

        Returns:
            The frame, which shares no memory with the driver, and `base_from_flange` if there is a `robot`.

        Raises:
            UserError: If the frame fails `check_frame`.
            JobError: If the arm moved, or the image is identical to the previous one.
        """
        frame, base_from_flange = grab_settled_frame(self._cell, robot, self._device)
        frame = self.check_frame(frame)
        if np.array_equal(frame.rgb, self._previous_image):
            raise JobError(f'The camera has frozen: its image for "{view_name}" is identical to the previous one.')
        self._previous_image = frame.rgb
        return frame, base_from_flange

    def check_frame(self, frame: CameraFrame) -> CameraFrame:
        """Validate a driver's frame, and copy it, since a driver may reuse its buffers.

        Returns:
            The copy. It has no depth if `cell.camera.depth` is false.

        Raises:
            UserError: If the color image does not match the intrinsics, or the depth has a wrong type, size or unit.
        """
        cell = self._cell
        camera = self._camera or cell.camera
        check_image_size(frame.rgb, camera, "The camera image", cell)
        if frame.depth is None or (cell.spec.camera is not None and not cell.spec.camera.depth):
            return CameraFrame(frame.rgb.copy())
        if not isinstance(frame.depth, DepthImage):
            raise UserError(f"CameraFrame.depth must be a DepthImage or None, got {type(frame.depth).__name__}.")
        depth = DepthImage(frame.depth.values.copy(), frame.depth.scale)
        check_depth_image(depth, camera, "The camera's depth image", cell)
        return CameraFrame(frame.rgb.copy(), depth)


def grab_settled_frame(cell: Cell, robot: Robot | None, device: Device) -> tuple[CameraFrame, Pose | None]:
    """Wait for the arm's settling time, then capture a frame.

    Returns:
        The frame, and the measured `base_from_flange`, which is None if `robot` is.

    Raises:
        ArmMovedError: If the flange poses before and after the exposure differ.
    """
    if robot is None:
        return device.capture_frame(None), None
    if cell.spec.robot and robot.sways:
        time.sleep(cell.spec.robot.settle_seconds)
    base_from_flange = read_flange_pose(robot)
    frame = device.capture_frame(base_from_flange)
    if robot.driven and not is_pose_close(base_from_flange, read_flange_pose(robot), *_STANDSTILL_TOLERANCE):
        raise ArmMovedError("The arm moved during an exposure. Let it settle, or increase cell.robot.settle_seconds.")
    return frame, base_from_flange


def check_depth_image(depth: DepthImage, camera: Camera, image_name: object, cell: Cell) -> None:
    """Check `depth`, which the message calls `image_name`, against the color camera and the cell's parts.

    Raises:
        UserError: If its size or unit is wrong.
    """
    if error := find_depth_error(depth.meters, camera, [part.mesh for part in cell.scene.parts.values()]):
        raise UserError(f"{image_name}: {error}.")


def check_image_size(image: Array, camera: Camera, image_name: object, cell: Cell) -> None:
    """Check that `image`, which the message calls `image_name`, is 8-bit RGB at the resolution of `camera`.

    Raises:
        UserError: If it is not.
    """
    if not is_valid_camera_image(image, camera):
        raise UserError(
            f"{image_name} is {image.shape[1]}x{image.shape[0]} of {image.dtype}, but the intrinsics in {cell.path} "
            f"are for {camera.width}x{camera.height} in 8-bit color. "
            "Use that resolution, or calibrate the camera at this one."
        )
