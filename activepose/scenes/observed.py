"""The image metadata that estimators and planners may use. It contains no ground truth."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from activepose.geometry.cameras import Camera
from activepose.geometry.poses import Array, Pose
from activepose.scenes.schema import CAMERA, TABLE, Acceptance


@dataclass(frozen=True, eq=False)
class Observed:
    """What a real cell reports about an image.

    Attributes:
        transform: The name of the transform under which the image was captured.
        camera_name: The camera's name.
        camera: The camera's intrinsics.
        world_from_camera: (4, 4) reported camera pose.
        world_from_frame: By body name, the (4, 4) pose of the frame in which the body is static throughout a group.
        mount_sigma: Per-axis standard deviations (meters, radians) of the calibration error, shared by a group.
        move_sigma: Per-axis standard deviations (meters, radians) of each move's independent error.
        has_cell_poses: False if only the camera pose is known, as for a BOP image. Every body is then static in the
            world frame.
        acceptance: The `acceptance` section of the cell's scene. With None, an estimator uses that of its model.
        support_plane: (4,) plane in the world frame on which the parts rest, if stated. Its dot product with a
            homogeneous point is the point's height in meters. Datasets do not store it.
    """

    transform: str
    camera_name: str
    camera: Camera
    world_from_camera: Pose
    world_from_frame: dict[str, Pose]
    mount_sigma: tuple[float, float]
    move_sigma: tuple[float, float]
    has_cell_poses: bool = field(default=True, kw_only=True)
    acceptance: Acceptance | None = field(default=None, kw_only=True)
    support_plane: Array | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not self.world_from_frame:  # The dataset format encodes the field as a view with no frames.
            object.__setattr__(self, "has_cell_poses", False)

    def get_world_pose(self, name: str) -> Pose:
        """Look up a reported pose.

        Args:
            name: "camera", "table" (the world frame) or a body's name.

        Returns:
            (4, 4) pose of that frame in the world frame.
        """
        if name == CAMERA:
            return self.world_from_camera
        return self.world_from_frame[name] if self.has_cell_poses and name != TABLE else np.eye(4)

    @property
    def camera_sigma(self) -> Array:
        """(2,) per-axis standard deviations of the camera pose in this image, in meters and radians."""
        return np.hypot(self.mount_sigma, self.move_sigma)

    @cached_property
    def cache_key(self) -> bytes:
        """A key that is equal for equal transform names, camera names and poses."""
        poses = np.array([self.world_from_camera, *self.world_from_frame.values()], float)
        return f"{self.transform}\t{self.camera_name}".encode() + poses.tobytes()
