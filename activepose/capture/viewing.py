"""A cell as a `Platform` for active perception: candidate viewpoints, collision checks and image acquisition."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from activepose.capture.arm import Arm, read_flange_pose
from activepose.capture.cameras import CameraFrame, Device
from activepose.capture.cell import Cell
from activepose.capture.hardware import Hardware, open_hardware, open_second_camera
from activepose.capture.image_grabber import ImageGrabber
from activepose.capture.operators import Operator
from activepose.capture.robots import Robot
from activepose.capture.workspace import MoveStep
from activepose.errors import UserError
from activepose.geometry.poses import Array, Pose, invert_pose, transform_points
from activepose.planning.belief.occupancy_grid import OccupancyGrid
from activepose.planning.kinds import Kind
from activepose.planning.looks import Look, Optics
from activepose.planning.platforms import Platform, raise_viewpoint
from activepose.scenes.cell_schema import StereoSpec
from activepose.scenes.observed import Observed
from activepose.scenes.schema import CAMERA, TABLE

_RAISED_MARGIN_METERS = 0.01  # For the arc of a guarded point between two viewpoints.


class CellPlatform(Platform):
    """A cell's arm and cameras. Create one with `open_platform`.

    The world frame is the one in which the parts are stationary: the table's, or the gripper's for a held part.

    Attributes:
        cell: The cell.
        hardware: Its drivers.
        holding_fixture: The name of the gripper fixture if the arm holds the part, else None.
    """

    def __init__(self, cell: Cell, hardware: Hardware, stereo: StereoSpec | None, second_camera: Device | None) -> None:
        self.cell = cell
        self.hardware = hardware
        self.holding_fixture = None if cell.carried_name == CAMERA else cell.carried_name
        self._spec = cell.spec.perception
        self._arm = Arm(hardware.robot, cell)
        self._stereo = stereo
        self._second_intrinsics = stereo.intrinsics.to_camera() if stereo and stereo.intrinsics else cell.camera
        self._first_grabber = ImageGrabber(cell, hardware.camera)
        self._second_grabber = ImageGrabber(cell, second_camera, self._second_intrinsics) if second_camera else None
        if stereo and not second_camera and cell.carried_name != CAMERA:
            raise cell.make_error(
                "cell.perception.stereo.camera", "missing, and the first camera is fixed. Specify a second camera."
            )

        # By viewpoint: the move to it and, for stereo with one camera, the move to the second image's pose.
        self._moves = self._plan_viewpoint_moves()
        observed_views = {
            name: self._build_observed(name, moves[0].base_from_flange if moves else None)
            for name, moves in self._moves.items()
        }
        self.viewpoints = {name: observed.world_from_camera for name, observed in observed_views.items()}
        first_view = next(iter(observed_views.values()))
        baseline = math.hypot(*stereo.pose.position) if stereo else 0.0
        self.optics = Optics.from_view(first_view, baseline)
        self.drift = self._spec.drift
        self.at = None
        self._static_obstacles = self._compute_static_obstacles()
        self._base_from_flange: Pose | None = None  # Unknown for a manual robot until its first move.

    def confirm_viewpoints(self, skip_confirmation: bool) -> None:
        """Show the viewpoints, ask for confirmation unless it is skipped, and take control of the robot.

        Raises:
            UserError: If the operator declines, a camera image has the wrong size, or the arm can reach no viewpoint
                from its current pose.
        """
        cell = self.cell
        robot, _, operator = self.hardware
        if cell.carried_name is None:
            self.at = next(iter(self.viewpoints))
            return
        if robot.driven:  # Detects a misconfigured camera before the robot's program is stopped.
            for grabber in filter(None, (self._first_grabber, self._second_grabber)):
                grabber.grab_frame(None, "the camera check")
            self._check_start_pose()
        lines = [
            f"  {cell.notation.text(move.base_from_flange)}  ({move.name})"
            for moves in self._moves.values()
            for move in moves
        ]
        operator.tell("\n".join(["The flange may go from any of these poses to any other, in the base frame:", *lines]))
        self._arm.take_control(operator, skip_confirmation)
        if robot.driven:
            self._check_start_pose()  # Taking control stops a program that may have moved the arm.

    def stop_after_fault(self, fault: BaseException) -> None:
        """Stop the arm, as `Arm.stop_after_fault` does."""
        self._arm.stop_after_fault(fault)

    def where(self) -> Pose:
        if self._base_from_flange is None:
            return next(iter(self.viewpoints.values()))
        return self._build_observed("", self._base_from_flange).world_from_camera

    def reachable(self, obstacles: Array) -> list[str]:
        return self._filter_reachable(list(self.viewpoints), obstacles)

    def is_reachable(self, viewpoint: str, obstacles: Array) -> bool:
        return viewpoint in self.viewpoints and bool(self._filter_reachable([viewpoint], obstacles))

    def go(self, viewpoint: str) -> None:
        if len(self._moves[viewpoint]) > 1:  # The move to the second image's pose must be feasible too.
            self._arm.check_moves(self._moves[viewpoint])
        for move in self._moves[viewpoint][:1]:
            self._execute_move(move)
        self.at = viewpoint

    def look(self) -> Look:
        assert self.at is not None, "look() requires a preceding go()"
        viewpoint = self.at
        first_frame, first_observed = self._capture_view(viewpoint)
        views = [(first_frame, first_observed)]
        if self._second_grabber and self._stereo:
            robot = self.hardware.robot if self._arm.has_control and self.hardware.robot.driven else None
            second_frame, _ = self._second_grabber.grab_frame(robot, viewpoint)
            second_observed = dataclasses.replace(
                first_observed,
                camera=self._second_intrinsics,
                world_from_camera=first_observed.world_from_camera @ self._stereo.pose.to_matrix(),
            )
            views.append((second_frame, second_observed))
        for move in self._moves[viewpoint][1:]:
            self._execute_move(move)
            views.append(self._capture_view(viewpoint))
        return Look(
            images=tuple(frame.rgb for frame, _ in views),
            observed=tuple(observed for _, observed in views),
            rigid=bool(self._second_grabber),
            depth=None if first_frame.depth is None else first_frame.depth.meters,
        )

    def read_start_pose(self) -> None:
        """Measure the flange pose again, since the arm may have been moved without this platform.

        Raises:
            UserError: If the arm can reach no viewpoint from its current pose.
        """
        if self.cell.carried_name is None:
            return
        self.at = None
        self._base_from_flange = None
        if self.hardware.robot.driven:
            self._check_start_pose()

    def _filter_reachable(self, viewpoints: list[str], obstacles: Array) -> list[str]:
        if self.cell.carried_name is None:
            return viewpoints
        cylinders = self._static_obstacles
        if self.holding_fixture is None:
            cylinders = np.vstack([cylinders, obstacles])
        flange_from_tool = self.hardware.robot.tool_offset()
        table_from_base = invert_pose(self.cell.base_from_table)
        kinematics = self._arm.read_kinematics()
        names = []
        is_any_path_blocked = False
        guarded_points = np.array(list(self.cell.guarded_points.values()))
        for name in viewpoints:
            moves = self._moves[name]
            # Testing the end of the path first is much cheaper than interpolating it.
            end_points = transform_points(table_from_base @ moves[0].base_from_flange, guarded_points)
            if _has_collision(end_points, cylinders, self._clearance):
                is_any_path_blocked = True
                continue
            with suppress(UserError):
                base_points = self._arm.workspace.check_route(moves, flange_from_tool, self._base_from_flange)
                table_points = transform_points(table_from_base, base_points)
                if _has_collision(table_points, cylinders, self._clearance):
                    is_any_path_blocked = True
                elif not self._can_wind_up_wrist(moves[0]):
                    self._arm.check_joint_paths(moves, flange_from_tool, kinematics)
                    names.append(name)
        if is_any_path_blocked and not names and self.at is None:
            self.hardware.operator.tell(
                f"Obstacles may reach {cylinders[:, 3].max():.3g} m above the table, and the guarded points need a "
                f"clearance of {self._clearance:.3g} m. Start the arm above that and add a viewpoint there, or lower "
                "clutter.size if the real clutter is smaller."
            )
        return names

    def _check_start_pose(self) -> None:
        """Read the flange pose, and require a feasible path from it to at least one viewpoint."""
        self._base_from_flange = read_flange_pose(self.hardware.robot)
        self._arm.check_moves([MoveStep(name="to the current pose", base_from_flange=self._base_from_flange)])
        errors = []
        for moves in self._moves.values():
            try:
                self._arm.check_moves(moves)
            except UserError as error:
                errors.append(error)
            else:
                return
        raise UserError(f"No viewpoint can be reached from the arm's current pose. {errors[0]}")

    def _execute_move(self, move: MoveStep) -> None:
        self.at = None
        self._arm.execute_move(move)
        self._base_from_flange = move.base_from_flange

    def _capture_view(self, viewpoint: str) -> tuple[CameraFrame, Observed]:
        robot = self.hardware.robot if self._arm.has_control else None
        frame, base_from_flange = self._first_grabber.grab_frame(robot, viewpoint)
        return frame, self._build_observed(viewpoint, base_from_flange)

    def _build_observed(self, viewpoint: str, base_from_flange: Pose | None) -> Observed:
        observed = self.cell.build_observed(viewpoint, base_from_flange, {})
        table_from_world = observed.get_world_pose(self.holding_fixture or TABLE)
        world_from_camera = invert_pose(table_from_world) @ observed.world_from_camera
        # A view with no frames has no cell poses, so no consumer would apply the default hand-eye uncertainty.
        default_sigma = self.cell.scene.spec.acceptance.hand_eye.sigma
        mount_sigma = observed.mount_sigma if any(observed.mount_sigma) else default_sigma
        return dataclasses.replace(
            observed, world_from_camera=world_from_camera, world_from_frame={}, mount_sigma=mount_sigma
        )

    def _plan_viewpoint_moves(self) -> dict[str, list[MoveStep]]:
        """Return the moves of each candidate viewpoint that is inside the workspace."""
        cell = self.cell
        if cell.carried_name is None:
            return {next(iter(cell.scene.commanded_poses)): []}
        carried_from_flange = invert_pose(cell.flange_from_carried)
        moves_by_viewpoint = {}
        first_error = None
        candidate_poses = dict(self._generate_candidate_poses(cell.carried_name))
        if cell.carried_name == CAMERA and cell.scene.spec.physics is not None:
            candidate_poses |= self._raise_blocked_poses(candidate_poses)
        for viewpoint, table_from_carried in candidate_poses.items():
            poses = {viewpoint: table_from_carried}
            if self._stereo and not self._second_grabber:
                poses[f"beside {viewpoint}"] = table_from_carried @ self._stereo.pose.to_matrix()
            moves = [
                MoveStep(name=name, base_from_flange=cell.base_from_table @ pose @ carried_from_flange)
                for name, pose in poses.items()
            ]
            try:
                self._arm.workspace.check_route(moves, np.eye(4))
            except UserError as error:
                first_error = first_error or error
            else:
                moves_by_viewpoint[viewpoint] = moves
        if not moves_by_viewpoint:
            raise UserError(f"No viewpoint is in the workspace. {first_error}")
        return moves_by_viewpoint

    def _generate_candidate_poses(self, carried_name: str) -> Iterator[tuple[str, Pose]]:
        """Yield named values of `table_from_carried`: each transform's pose, or samples of its `anywhere`."""
        scene = self.cell.scene
        rng = np.random.default_rng(0)
        for name, commanded_poses in scene.commanded_poses.items():
            if carried_name in commanded_poses:
                yield name, commanded_poses[carried_name]
            elif distribution := scene.spec.transforms[name][CAMERA].anywhere:
                for index in range(self._spec.draws):
                    yield f"{name} {index + 1}", distribution.sample_pose(self.cell.camera, rng)

    def _raise_blocked_poses(self, camera_poses: dict[str, Pose]) -> dict[str, Pose]:
        """Return a higher counterpart of each viewpoint that a pile could reach, since none is safe to start from.

        A pose that the cell file states gets one only if no viewpoint is high enough.
        """
        cell = self.cell
        scene = cell.scene
        grid = OccupancyGrid(scene, [Kind(part) for part in scene.parts.values()])
        min_height = grid.get_obstacle_cylinders()[:, 3].max() + self._clearance
        flange_points = np.array([*cell.guarded_points.values(), self.hardware.robot.tool_offset()[:3, 3]])
        points = transform_points(invert_pose(cell.flange_from_carried), flange_points)
        if self._stereo and not self._second_grabber:
            points = np.vstack([points, transform_points(self._stereo.pose.to_matrix(), points)])
        blocked_poses = {
            name: pose for name, pose in camera_poses.items() if transform_points(pose, points)[:, 2].min() < min_height
        }
        return {
            f"above {name}": raise_viewpoint(pose, points, min_height + _RAISED_MARGIN_METERS)
            for name, pose in blocked_poses.items()
            if name not in scene.commanded_poses or len(blocked_poses) == len(camera_poses)
        }

    def _compute_static_obstacles(self) -> Array:
        """Return (n, 4) vertical cylinders (x, y, radius, height) in the table frame, around fixtures and container."""
        scene = self.cell.scene
        cylinders = []
        for name, fixture in scene.fixtures.items():
            if name == self.holding_fixture:
                continue
            for poses in scene.commanded_poses.values():
                x, y, _ = transform_points(poses[name], fixture.mesh.center)
                height = transform_points(poses[name], fixture.hull_vertices)[:, 2].max()
                cylinders.append((x, y, fixture.mesh.radius, height))
        if scene.container is not None:
            bounds = scene.container.mesh.bounds
            x, y, _ = scene.container.mesh.center
            cylinders.append((x, y, math.dist(bounds[0, :2], bounds[1, :2]) / 2, bounds[1, 2]))
        if self.holding_fixture:
            # The table is never observed in this case, so the arm must stay above any loose part anywhere on it.
            diameters = [
                2 * part.mesh.radius for name, part in scene.parts.items() if not self.cell.is_held_by_gripper(name)
            ]
            cylinders.append(
                (0.0, 0.0, math.hypot(*scene.spec.table.size) / 2, max([scene.max_pile_height, *diameters]))
            )
        return np.unique(np.reshape(cylinders, (-1, 4)), axis=0)

    @property
    def _clearance(self) -> float:
        """The minimum distance from obstacles, in meters, which is at least the extent of a held part."""
        held_part_extents = [
            part.mesh.radius + part.spec.grasp.slide
            for part in self.cell.scene.parts.values()
            if part.spec.grasp and self.holding_fixture
        ]
        return max([self._spec.clearance, *held_part_extents])

    def _can_wind_up_wrist(self, move: MoveStep) -> bool:
        """Return whether the move crosses 180 degrees of yaw from the first viewpoint, allowing unbounded winding."""
        if self._spec.turns_freely or self._base_from_flange is None:
            return False
        home_orientation = next(iter(self._moves.values()))[0].base_from_flange[:3, :3]
        table_normal = self.cell.base_from_table[:3, 2]
        orientations = np.array([self._base_from_flange[:3, :3], move.base_from_flange[:3, :3]])
        quaternions = Rotation.from_matrix(orientations @ home_orientation.T).as_quat(canonical=True)
        # The twist angles of a swing-twist decomposition about the table normal.
        start_yaw, end_yaw = 2 * np.arctan2(quaternions[:, :3] @ table_normal, quaternions[:, 3])
        return bool(abs(end_yaw - start_yaw) > math.pi)


def _has_collision(points: Array, cylinders: Array, clearance: float) -> bool:
    """Return whether any of the (n, 3) points is within `clearance` of the (m, 4) cylinders (x, y, radius, height)."""
    low_points = points[points[:, 2] < cylinders[:, 3].max(initial=0) + clearance]
    if not len(low_points):
        return False
    offsets = cylinders[:, :2] - cylinders[:, :2].clip(low_points[:, :2].min(axis=0), low_points[:, :2].max(axis=0))
    cylinders = cylinders[np.abs(offsets).max(axis=1) < cylinders[:, 2] + clearance]
    radii = cylinders[:, 2]
    heights = cylinders[:, 3]
    is_within_radius = cdist(low_points[:, :2], cylinders[:, :2]) < radii + clearance
    is_below_top = low_points[:, 2:] < heights + clearance
    return bool((is_within_radius & is_below_top).any())


@contextmanager
def open_platform(
    cell: Cell,
    *,
    stereo: bool = False,
    yes: bool = False,
    robot: Robot | None = None,
    camera: Device | None = None,
    operator: Operator | None = None,
) -> Iterator[CellPlatform]:
    """Open a cell for active perception. An exception inside the context stops the arm.

    Args:
        cell: The cell.
        stereo: Whether to capture stereo pairs even if the cell file configures none.
        yes: Whether to move the arm without asking for confirmation.
        robot: Overrides `cell.robot`. It is not closed.
        camera: Overrides `cell.camera`. It is not closed.
        operator: Overrides the terminal operator.

    Yields:
        The platform, with its viewpoints confirmed.

    Raises:
        UserError: If the cell is invalid, no viewpoint is in the workspace, or the operator declines.
    """
    cell.require_field("cell.table", cell.spec.table)
    with ExitStack() as stack:
        hardware = stack.enter_context(open_hardware(cell, robot, camera, operator))
        second_camera = open_second_camera(cell, hardware.camera)
        if second_camera:
            stack.enter_context(closing(second_camera))
        stereo_spec = cell.spec.perception.stereo or (StereoSpec() if stereo else None)
        platform = CellPlatform(cell, hardware, stereo_spec, second_camera)
        platform.confirm_viewpoints(yes)
        try:
            yield platform
        except BaseException as fault:
            platform.stop_after_fault(fault)
            raise
