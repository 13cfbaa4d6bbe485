"""A loaded cell file: what the robot carries and moves, and how flange poses become an estimator's input."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from activepose.capture.calibration.hand_eye_files import read_hand_eye
from activepose.capture.notations import NOTATIONS, Notation
from activepose.errors import UserError
from activepose.geometry.cameras import Camera
from activepose.geometry.poses import Array, Pose, invert_pose
from activepose.scenes.cell_schema import CellSpec
from activepose.scenes.fields import Noise, PoseSpec
from activepose.scenes.loading import load_scene, resolve_path
from activepose.scenes.observed import Observed
from activepose.scenes.scene import Scene
from activepose.scenes.schema import CAMERA

if TYPE_CHECKING:
    from activepose.picking.planner import PickPlanner

TEACH_HINT = "Run `activepose teach`, or add it"
_DEFAULT_NOTATION_BY_ROBOT_KIND = {"ur": "ur", "manual": None}  # A manual robot can be of any make.


@dataclass(frozen=True, eq=False)
class Cell:
    """A scene file with a `cell` section.

    Fields are validated lazily: a property raises `UserError` if the file lacks a field that it needs, so each job
    requires only the fields that it uses.

    Attributes:
        path: The cell file.
        scene: The scene that the file describes.
    """

    path: Path
    scene: Scene

    @cached_property
    def spec(self) -> CellSpec:
        """The `cell` section, or its defaults."""
        return self.scene.spec.cell or CellSpec()

    def make_error(self, field: str, message: str) -> UserError:
        """Build an error that names the cell file and the dotted `field`."""
        return UserError(f"{self.path}: {field}: {message}")

    def require_field[Value](self, field: str, value: Value | None, hint: str = TEACH_HINT) -> Value:
        """Return the value of a mandatory field.

        Args:
            field: The dotted field name, for the error message.
            value: The field's value.
            hint: The remedy, without a final period.

        Raises:
            UserError: If `value` is None.
        """
        if value is None:
            raise self.make_error(field, f"missing. {hint}.")
        return value

    @property
    def mount(self) -> Literal["flange", "base"]:
        """The robot frame in which the camera is fixed: eye-in-hand or eye-to-hand."""
        return "flange" if self.scene.spec.camera.mount == "flange" else "base"

    @property
    def has_intrinsics(self) -> bool:
        """Whether the file sets intrinsics. A scene's default intrinsics describe no real camera."""
        return "intrinsics" in self.scene.spec.camera.model_fields_set

    @property
    def camera(self) -> Camera:
        """The calibrated camera model."""
        return self.require_field("camera.file", self.scene.camera if self.has_intrinsics else None)

    @property
    def notation(self) -> Notation:
        """The notation in which the operator reads and types poses."""
        robot = self.spec.robot
        name: str | None = "rotvec"
        if robot is not None:
            name = robot.notation or _DEFAULT_NOTATION_BY_ROBOT_KIND.get(robot.kind, "rotvec")
        hint = f"Choose from: {', '.join(NOTATIONS)}"
        name = self.require_field("cell.robot.notation", name, hint)
        if name not in NOTATIONS:
            raise self.make_error("cell.robot.notation", f'unknown notation "{name}". {hint}.')
        notation = NOTATIONS[name]
        return replace(notation, unit=notation.unit or (robot.units if robot else None))

    @property
    def pose_file_defaults(self) -> tuple[str | None, str | None]:
        """The notation and length unit of a pose file whose header does not specify them."""
        robot = self.spec.robot
        return (robot.notation, robot.units) if robot else (None, None)

    @cached_property
    def moved_names(self) -> list[str]:
        """The names of the bodies, and the camera, that at least one transform moves."""
        return list(dict.fromkeys(name for transform in self.scene.spec.transforms.values() for name in transform))

    @cached_property
    def carried_name(self) -> str | None:
        """The name of what is mounted on the flange: the camera, or the fixture that holds a part."""
        if self.mount == "base" and CAMERA in self.moved_names:
            raise self.make_error("camera.mount", "is fixed, but a transform moves the camera. Set it to flange.")
        holding_fixtures = [part.spec.grasp.fixture for part in self.scene.parts.values() if part.spec.grasp]
        names = [CAMERA] if self.mount == "flange" else []
        names += [name for name in holding_fixtures if name in self.moved_names]
        if len(names) > 1:
            raise self.make_error("transform_sets", f"one arm cannot carry both {' and '.join(names)}. Move only one.")
        return names[0] if names else None

    @cached_property
    def gripper_placed_fixtures(self) -> list[str]:
        """The fixtures that the gripper picks and places. The operator moves every other body."""
        names = [name for name in self.moved_names if name in self.scene.fixtures and name != self.carried_name]
        if self.spec.placing != "gripper":
            return []
        if names and self.carried_name not in (None, CAMERA):
            raise self.make_error("cell.placing", "the gripper is holding a part. Set it to operator.")
        return names

    @cached_property
    def base_from_table(self) -> Pose:
        """The table's pose. It defaults to the identity only if nothing is measured relative to the table."""
        scene = self.scene
        if (
            self.spec.table is None
            and self.hand_eye
            and scene.spec.relative_to == CAMERA
            and not scene.fixtures
            and self.moved_names in ([], [CAMERA])
        ):
            return np.eye(4)
        return self.require_field("cell.table", self.spec.table).to_matrix()

    @cached_property
    def hand_eye(self) -> tuple[Pose, Noise] | None:
        """`mount_from_camera` and its uncertainty, or None without a hand-eye calibration."""
        camera_spec = self.scene.spec.camera
        if self.spec.hand_eye_file is None:
            return (self.spec.hand_eye.to_matrix(), camera_spec.uncertainty) if self.spec.hand_eye else None
        calibration = read_hand_eye(resolve_path(self.spec.hand_eye_file, self.path.parent))
        if calibration.mount != self.mount:
            raise self.make_error(
                "cell.hand_eye_file",
                f"is for a camera on the {calibration.mount}, but camera.mount is {camera_spec.mount}. "
                f"Run `activepose calibrate hand-eye --mount {self.mount}`.",
            )
        return calibration.mount_from_camera, calibration.uncertainty

    @property
    def flange_from_tool(self) -> Pose:
        """The gripper's grasp center, which is independent of the teach pendant's tool offset."""
        hint = "Specify the gripper's grasp center in the flange frame, such as {position: [0, 0, 0.15]}"
        return self.require_field("cell.tool", self.spec.tool, hint).to_matrix()

    @property
    def flange_from_carried(self) -> Pose:
        """The pose of the camera or fixture that `carried_name` names."""
        if self.carried_name == CAMERA:
            return self.require_field("cell.hand_eye_file", self.hand_eye)[0]
        return self.flange_from_tool

    def is_held_by_gripper(self, part_name: str) -> bool:
        """Return whether the robot's gripper, as opposed to a stationary fixture or nothing, holds the part."""
        grasp = self.scene.parts[part_name].spec.grasp
        return grasp is not None and grasp.fixture == self.carried_name

    @property
    def unmeasured_fixtures(self) -> set[str]:
        """The fixtures that the operator places, whose poses are therefore only approximate."""
        return self.scene.fixtures.keys() - {self.carried_name, *self.gripper_placed_fixtures}

    def get_initial_frame_pose(self, part_name: str) -> Pose:
        """Return the part's `world_from_frame` before any transform: the table's, or its holding fixture's."""
        grasp = self.scene.parts[part_name].spec.grasp
        return self.scene.fixtures[grasp.fixture].spec.pose.to_matrix() if grasp else np.eye(4)

    def get_parent_from_frame(self, part_name: str) -> Pose:
        """Return the part's initial frame in its ground truth's parent frame: the flange if held, else the base."""
        if self.is_held_by_gripper(part_name):
            return self.flange_from_tool
        return self.base_from_table @ self.get_initial_frame_pose(part_name)

    def get_body_from_grasp(self, body_name: str) -> Pose:
        """Return the body's first grasp frame, which defaults to the body frame."""
        return self.spec.grasp_frames.get(body_name, (PoseSpec(),))[0].to_matrix()

    @cached_property
    def pick_planner(self) -> PickPlanner:
        """The planner for `cell.gripper` and `cell.grasp_frames`. Its picks are in the base frame."""
        from activepose.picking.planner import PickPlanner  # Most commands never need the estimation package.

        tool_from_camera = None
        if self.mount == "flange" and self.spec.tool and self.hand_eye:
            tool_from_camera = invert_pose(self.flange_from_tool) @ self.hand_eye[0]
        base_from_table = self.require_field("cell.table", self.spec.table).to_matrix()
        return PickPlanner(self.scene, base_from_table, self.path.parent, tool_from_camera)

    def check_grasp_frame(self, body_name: str) -> None:
        """Require an explicit grasp frame for a body that the gripper picks up.

        Raises:
            UserError: If the file defines none.
        """
        hint = f"Specify where the gripper grasps {body_name}"
        self.require_field(f"cell.grasp_frames.{body_name}", self.spec.grasp_frames.get(body_name), hint)

    @property
    def guarded_points(self) -> dict[str, Array]:
        """The points, besides the TCP, that must stay in the workspace: (3,) in the flange frame, by display name."""
        points = {"flange": np.zeros(3)} | {f"point {list(point)}": np.array(point) for point in self.spec.guarded}
        if self.mount == "flange":
            points["camera"] = self.flange_from_carried[:3, 3]
        if self.spec.tool:
            points["gripper"] = self.flange_from_tool[:3, 3]
        return points

    def check_calibrated(self) -> None:
        """Validate the fields that `build_observed` needs, so that an error precedes the first move.

        Raises:
            UserError: If one is missing.
        """
        _ = self.base_from_table, self.carried_name and self.flange_from_carried, self.hand_eye, self.camera

    def build_observed(
        self, transform_name: str, base_from_flange: Pose | None, measured_poses: dict[str, Pose]
    ) -> Observed:
        """Build the reported geometry of one view.

        Args:
            transform_name: The view's transform. An unknown name takes the first transform's commanded poses.
            base_from_flange: The measured flange pose. It may be None only if the arm carries nothing.
            measured_poses: `world_from_frame` of each fixture that the gripper placed. Any other body is at its
                commanded pose.

        Returns:
            The view, with the table frame as its world frame.
        """
        scene_spec = self.scene.spec
        world_from_base = invert_pose(self.base_from_table)
        first_poses = next(iter(self.scene.commanded_poses.values()))
        frame_poses = self.scene.commanded_poses.get(transform_name, first_poses) | measured_poses
        if self.carried_name is not None:
            assert base_from_flange is not None
            frame_poses[self.carried_name] = world_from_base @ base_from_flange @ self.flange_from_carried
        if self.mount == "base" and self.hand_eye:
            frame_poses[CAMERA] = world_from_base @ self.hand_eye[0]
        mount_uncertainty = self.hand_eye[1] if self.hand_eye else scene_spec.camera.uncertainty
        frame_poses = self.scene.attach_held_parts(frame_poses)
        world_from_camera = frame_poses.pop(CAMERA)
        return Observed(
            transform=transform_name,
            camera_name=scene_spec.camera.name,
            camera=self.camera,
            world_from_camera=world_from_camera,
            world_from_frame=frame_poses,
            mount_sigma=mount_uncertainty.sigma,
            move_sigma=scene_spec.move_noise.sigma,
            acceptance=scene_spec.acceptance if scene_spec.acceptance.model_fields_set else None,
        )


def load_cell(path: Path | str) -> Cell:
    """Load a cell file.

    Args:
        path: A scene file, or the name of a built-in scene.

    Raises:
        UserError: If the file is invalid.
    """
    return build_cell(Path(path), load_scene(path))


def build_cell(path: Path, scene: Scene) -> Cell:
    """Build a cell from the `scene` that was loaded from `path`.

    Raises:
        UserError: If a grasp frame names an unknown body.
    """
    cell = Cell(path=path, scene=scene)
    for body_name in cell.spec.grasp_frames:
        if body_name not in scene.bodies:
            raise cell.make_error(
                "cell.grasp_frames", f'unknown body "{body_name}". Choose from: {", ".join(scene.bodies)}.'
            )
    return cell
