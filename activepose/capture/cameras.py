"""The interface of a camera driver."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from activepose.geometry.cameras import Camera
from activepose.geometry.depth_images import DepthImage
from activepose.geometry.poses import Array, Pose


@dataclass(frozen=True, eq=False)
class CameraFrame:
    """The images of one exposure.

    Attributes:
        rgb: (height, width, 3) uint8 RGB image.
        depth: The depth, registered to `rgb`, or None.
    """

    rgb: Array
    depth: DepthImage | None = None


class Device(ABC):
    """A color or RGB-D camera. Every method raises `JobError` on a hardware fault."""

    @abstractmethod
    def picture(self) -> Array:
        """Capture an image whose exposure starts after this call.

        Returns:
            (height, width, 3) uint8 RGB.
        """

    def capture_after_move(self, base_from_flange: Pose) -> Array:
        """Like `picture`, after the arm, which moves the camera or something in its view, has stopped at this pose.

        A driver that cannot tell when a frame was exposed can require that a new pose gives a new image.
        """
        return self.picture()

    def capture_frame(self, base_from_flange: Pose | None = None) -> CameraFrame:
        """Capture color and depth in one exposure that starts after this call. An RGB-D driver overrides it.

        Args:
            base_from_flange: As for `capture_after_move`, or None if the view does not depend on the arm.

        Returns:
            The frame. By default it has only the color image.
        """
        return CameraFrame(self.picture() if base_from_flange is None else self.capture_after_move(base_from_flange))

    def read_serial_number(self) -> str | None:
        """Return the serial number, or None if the device reports none."""
        return None

    def intrinsics(self) -> Camera | None:
        """Return the factory intrinsics, or None if the device reports none."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release the device."""
