"""`estimate` on image files, which form one group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from activepose.arguments import validate_arguments
from activepose.dataset.bop.reader import CAMERA_POSE_NOISE
from activepose.errors import UserError
from activepose.estimation.group_inputs import build_observations
from activepose.estimation.model import Model
from activepose.estimation.observation import Observation
from activepose.evaluation.model_opening import open_model
from activepose.geometry.poses import Array
from activepose.pipelines.camera_pose_files import read_camera_poses
from activepose.pipelines.estimate import add_support_plane, estimate_group, parse_support_plane
from activepose.pipelines.overlay import OverlayRenderer
from activepose.pipelines.pose_results import GroupPose, serialize_results
from activepose.scenes.schema import CAMERA


@dataclass(frozen=True, eq=False)
class ImageResults:
    """The estimates for a group of image files.

    Attributes:
        model: The model that gave them. It may be closed.
        group_pose: The estimates.
        observations: The decoded images with their cameras.
    """

    model: Model
    group_pose: GroupPose
    observations: list[Observation]

    def to_json(self) -> dict[str, Any]:
        """Return the output of `estimate --json`."""
        return serialize_results(self.model, [self.group_pose]) | {"relative_to": CAMERA}

    def draw_overlay(self, renderer: OverlayRenderer, view_index: int = 0) -> Array:
        """Return image `view_index` as (height, width, 3) uint8 RGB with the estimates drawn on it."""
        observation = self.observations[view_index]
        estimates = [instance.estimate for instance in self.group_pose.instances]
        return renderer.draw_estimates(observation.rgb, observation.observed, estimates)


@validate_arguments
def estimate_images(
    model: Model | Path | str,
    image_paths: Sequence[Path],
    camera_path: Path,
    *,
    depth_paths: Sequence[Path] = (),
    depth_scale: float | None = None,
    poses_path: Path | None = None,
    hand_eye_path: Path | None = None,
    notation: str | None = None,
    units: str | None = None,
    support_plane: tuple[float, float, float, float] | None = None,
) -> ImageResults:
    """Estimate the poses of the parts in image files of one static scene. No file but those given is read.

    Args:
        model: An open model, which stays open, or a model directory.
        image_paths: The color images.
        camera_path: The camera file of all images.
        depth_paths: No depth file, or one for each image.
        depth_scale: Meters per unit of the depth files. Integers require it.
        poses_path: A pose file with each image's `world_from_camera`. Several images require it.
        hand_eye_path: The calibration of a camera on the flange. The pose file then holds `base_from_flange`.
            The verdicts and covariances include the calibration's uncertainty.
        notation: The pose file's notation, if the file does not specify it.
        units: Its length unit, "m" or "mm", if its header does not specify it.
        support_plane: As for `estimate_dataset`. Without `poses_path`, it is in the camera frame.

    Returns:
        The estimates, with the decoded images.

    Raises:
        UserError: If the model or a file is invalid, or the files do not match.
    """
    if depth_paths and len(depth_paths) != len(image_paths):
        raise UserError(
            f"Give one depth file for each image, in the same order: got {len(depth_paths)} for {len(image_paths)}.",
            parameters=["depth_paths"],
        )
    if poses_path is None and len(image_paths) > 1:
        raise UserError(
            f"The {len(image_paths)} images form one group of views, which needs a pose file with the camera's pose "
            "in each. Estimate unrelated images one at a time.",
            parameters=["poses_path"],
        )
    if poses_path is None and hand_eye_path is not None:
        raise UserError("A hand-eye calibration needs a pose file with the flange's poses.", parameters=["poses_path"])
    camera_poses = None
    mount_sigma = (0.0, 0.0)
    if poses_path is not None:
        camera_poses, mount_sigma = read_camera_poses(poses_path, image_paths, notation, units, hand_eye_path)
    observations = build_observations(
        image_paths, camera_path, depth=depth_paths or None, depth_scale=depth_scale, camera_pose=camera_poses
    )
    observations = [replace(view, observed=replace(view.observed, mount_sigma=mount_sigma)) for view in observations]
    if support_plane is not None:
        plane = parse_support_plane(support_plane)
        observations = [
            replace(view, observed=add_support_plane(replace(view.observed, move_sigma=CAMERA_POSE_NOISE.sigma), plane))
            for view in observations
        ]
    observed_views = tuple(observation.observed for observation in observations)
    with open_model(model) as loaded_model:
        loaded_model.check_camera_only_input(str(image_paths[0]))
        image_ids = [(0, index) for index in range(len(observations))]
        group_pose = estimate_group(loaded_model, observations, observed_views, image_ids)
    return ImageResults(model=loaded_model, group_pose=group_pose, observations=observations)
