"""The images and camera poses that a platform captures at one viewpoint."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from activepose.geometry.cameras import Camera
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.poses import Array, Pose, invert_pose
from activepose.scenes.observed import Observed
from activepose.scenes.schema import CAMERA, Acceptance

_ZERO_SIGMA = (0.0, 0.0)


class Optics(NamedTuple):
    """The sensor parameters that all observations of a platform share.

    Attributes:
        camera: The first camera's intrinsics.
        baseline: The stereo baseline in meters, or 0 for single images.
        mount_sigma: Per-axis standard deviation of the hand-eye calibration, as (meters, radians).
        move_sigma: Per-axis standard deviation of one robot move, as (meters, radians).
    """

    camera: Camera
    baseline: float
    mount_sigma: tuple[float, float]
    move_sigma: tuple[float, float]

    @classmethod
    def from_view(cls, view: Observed, baseline: float) -> Optics:
        """Take the first camera's parameters. A cell's hand-eye calibration is never treated as exact.

        Args:
            view: A view of that camera. If it states no hand-eye uncertainty, `acceptance.hand_eye` applies.
            baseline: The stereo baseline in meters, or 0.
        """
        mount_sigma = view.mount_sigma
        if view.has_cell_poses and not any(mount_sigma):
            mount_sigma = (view.acceptance or Acceptance()).hand_eye.sigma
        return cls(camera=view.camera, baseline=baseline, mount_sigma=mount_sigma, move_sigma=view.move_sigma)


@dataclass(frozen=True, eq=False)
class Look:
    """An observation from one viewpoint: a single image or a stereo pair.

    Attributes:
        images: One or two (height, width, 3) uint8 RGB images.
        observed: Each image's camera and pose, in the world frame in which the objects are static.
        rigid: Whether a pair comes from a rigid stereo rig rather than from two poses of the arm.
        depth: The first image's (height, width) measured z in meters, with 0 for no measurement, or None.
    """

    images: tuple[Array, ...]
    observed: tuple[Observed, ...]
    rigid: bool = False
    depth: Array | None = None

    @property
    def depth_images(self) -> list[Array | None]:
        """The depth of each of `images`."""
        return [self.depth, *[None] * (len(self.images) - 1)]

    @property
    def world_from_camera(self) -> Pose:
        """The pose of the first camera."""
        return self.observed[0].world_from_camera

    @cached_property
    def optics(self) -> Optics:
        """The sensor parameters of this observation."""
        last_position = self.relative[-1].world_from_camera[:3, 3]
        return Optics.from_view(self.observed[0], baseline=float(np.linalg.norm(last_position)))

    @cached_property
    def photos(self) -> list[ImagePyramid]:
        """An image pyramid for each image."""
        return [ImagePyramid(image, view.camera) for image, view in zip(self.images, self.observed, strict=True)]

    @cached_property
    def relative(self) -> list[Observed]:
        """`observed` in the first camera's frame, with only the uncertainty between the images. Detectors use this."""
        relative_views = []
        for index, view in enumerate(self.observed):
            first_from_camera = invert_pose(self.world_from_camera) @ view.world_from_camera if index else np.eye(4)
            position_sigma, angle_sigma = np.hypot(view.move_sigma, self.observed[0].move_sigma).tolist()
            move_sigma = (position_sigma, angle_sigma) if index and not self.rigid else _ZERO_SIGMA
            relative_views.append(
                Observed(
                    transform=view.transform,
                    camera_name=CAMERA,
                    camera=view.camera,
                    world_from_camera=first_from_camera,
                    world_from_frame={},
                    mount_sigma=_ZERO_SIGMA,
                    move_sigma=move_sigma,
                    acceptance=view.acceptance,
                )
            )
        return relative_views
