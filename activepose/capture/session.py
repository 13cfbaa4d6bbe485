"""A capture session, which executes the transform set on a cell, one group at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from activepose.arguments import validate_arguments
from activepose.capture.arm import Arm, read_flange_pose
from activepose.capture.cameras import Device
from activepose.capture.cell import Cell, load_cell
from activepose.capture.hardware import Hardware, open_hardware
from activepose.capture.image_grabber import ImageGrabber
from activepose.capture.operators import GroundTruthPoses, Operator
from activepose.capture.part_localization import CapturedPose, locate_parts, plan_group_picks
from activepose.capture.plans import (
    CaptureStep,
    GripperStep,
    PlaceStep,
    PlanStep,
    collect_moves,
    describe_plan,
    describe_preconditions,
    plan_group,
)
from activepose.capture.recording import CapturedView, GroupEncoder
from activepose.capture.robots import Robot
from activepose.capture.workspace import MoveStep
from activepose.dataset.appending_writer import AppendingDatasetWriter, open_appending_writer
from activepose.errors import JobError, UserError
from activepose.estimation.model import Model
from activepose.geometry.poses import Pose, invert_pose, is_rigid
from activepose.picking.results import PickList
from activepose.scenes.storage import make_stored_scene


@dataclass(frozen=True, eq=False)
class CapturedGroup:
    """The result of `Session.capture`.

    Attributes:
        group_index: The group's index in the dataset.
        views: One view per transform.
        poses: The estimated poses, best first. Empty if the session has no model.
        picks: The ranked picks, if the session has a model and the cell file has `cell.gripper`.
    """

    group_index: int
    views: list[CapturedView]
    poses: list[CapturedPose]
    picks: PickList | None = None

    @property
    def best(self) -> CapturedPose | None:
        """The best accepted pose, if there is one."""
        return next((pose for pose in self.poses if pose.estimate.accepted), None)


class Session:
    """An open cell. Create one with `open_cell`.

    Attributes:
        cell: The cell.
        hardware: Its drivers. Moves that bypass the session are not checked.
        group_count: The number of complete groups, including those that the dataset had before.
    """

    def __init__(
        self,
        cell: Cell,
        hardware: Hardware,
        encoder: GroupEncoder,
        dataset_writer: AppendingDatasetWriter | None,
        model: Model | None,
        skip_confirmation: bool,
    ) -> None:
        self.cell = cell
        self.hardware = hardware
        self.group_count = dataset_writer.group_count if dataset_writer else 0
        self._encoder = encoder
        self._dataset_writer = dataset_writer
        self._model = model
        self._skip_confirmation = skip_confirmation
        self._arm = Arm(hardware.robot, cell)
        self._image_grabber = ImageGrabber(cell, hardware.camera)
        self._confirmed_descriptions: set[str] = set()
        self._has_faulted = False

    def confirm_plans(self, put_poses_per_group: Sequence[GroundTruthPoses] = ([],)) -> None:
        """Check, show and confirm the plans of several groups at once. `capture` does so for any unconfirmed plan.

        Args:
            put_poses_per_group: For each group, the parts that the gripper places. By default one group with none.

        Raises:
            UserError: If a plan is infeasible, or the operator declines. Nothing has moved.
        """
        plans = [plan_group(self.cell, put_poses) for put_poses in put_poses_per_group]
        self._confirm_new_plans(put_poses_per_group, plans)

    def capture(
        self, truth: GroundTruthPoses | None = None, *, put: bool = False, instruction: str | None = None
    ) -> CapturedGroup:
        """Capture one group, append it to the dataset, and estimate its poses.

        Args:
            truth: Part names with the ground truth poses of their grasp frames: in the base frame or, for a held part,
                in the flange frame.
            put: Whether the gripper moves each of those parts from its nest to that pose. The pose that is measured at
                release is then the ground truth.
            instruction: A task that the operator must complete first.

        Returns:
            The group's views and poses.

        Raises:
            UserError: If `truth` or the plan is invalid, or the operator declines.
            JobError: On a hardware fault. The arm is stopped, and the session cannot be used again.
        """
        if self._has_faulted:
            raise JobError("This session ended in a fault. Clear the cell, and open it again.")
        truth = truth or []
        parts = self.cell.scene.parts
        for name, pose in truth:
            if name not in parts or not is_rigid(pose):
                raise UserError(
                    f'truth for "{name}" must be a rigid pose of one of: {", ".join(parts)}.', parameters=["truth"]
                )
        put_poses = truth if put else []
        plan = plan_group(self.cell, put_poses)
        self._confirm_new_plans([put_poses], [plan])

        group_index = self.group_count
        self.hardware.operator.arrange(group_index, instruction)
        try:
            if moves := collect_moves([plan]):  # The arm may have been moved since the plan was confirmed.
                self._arm.check_moves(moves)
            views = self._execute_plan(plan, [] if put else truth or self.hardware.operator.known_poses())
        except BaseException as fault:
            self._has_faulted = True
            self._arm.stop_after_fault(fault)
            raise
        poses = [] if self._model is None else locate_parts(self.cell, self._model, views)
        picks = None
        if self._model is not None and self.cell.spec.gripper is not None:
            picks = plan_group_picks(self.cell, self._model, views, poses)
        return CapturedGroup(group_index=group_index, views=views, poses=poses, picks=picks)

    def _confirm_new_plans(
        self, put_poses_per_group: Sequence[GroundTruthPoses], plans: Sequence[Sequence[PlanStep]]
    ) -> None:
        cell = self.cell
        robot, camera, operator = self.hardware
        descriptions = dict.fromkeys("\n".join(describe_plan(cell, plan)) for plan in plans)
        if self._confirmed_descriptions.issuperset(descriptions):
            return

        cell.check_calibrated()
        if not robot.has_gripper and any(isinstance(step, GripperStep) for plan in plans for step in plan):
            raise cell.make_error(
                "cell.robot", "the plan needs a gripper. Set gripper_output, or implement grip in your class."
            )
        moves = collect_moves(plans)
        if moves:
            self._arm.check_moves(moves)
        if robot.driven:  # With a manual robot, a simulated camera would prompt the operator for the flange pose.
            self._image_grabber.check_frame(camera.capture_frame(None))

        operator.tell("\n".join(f"The plan for a group, in the base frame:\n{text}" for text in descriptions))
        preconditions = (line for poses in put_poses_per_group for line in describe_preconditions(cell, poses))
        for precondition in dict.fromkeys(preconditions):
            operator.tell(precondition)
        if moves:
            self._arm.take_control(operator, self._skip_confirmation)
            self._arm.check_moves(moves)  # Now with the controller's safety limits, and from where the arm stopped.
        self._confirmed_descriptions.update(descriptions)

    def _execute_plan(self, plan: Sequence[PlanStep], ground_truth: GroundTruthPoses) -> list[CapturedView]:
        cell = self.cell
        robot, _, operator = self.hardware
        views: list[CapturedView] = []
        fixture_poses: dict[str, Pose] = {}  # `table_from_body`, as measured at release.
        for step in plan:
            match step:
                case MoveStep():
                    self._arm.execute_move(step)
                case PlaceStep():
                    operator.place(step.body_name, step.table_from_frame, step.instruction)
                case GripperStep(released_body=str(name)):
                    base_from_grasp = read_flange_pose(robot) @ cell.flange_from_tool
                    robot.grip(False)
                    if name in cell.scene.parts:
                        ground_truth = [*ground_truth, (name, base_from_grasp)]
                    else:
                        table_from_grasp = invert_pose(cell.base_from_table) @ base_from_grasp
                        fixture_poses[name] = table_from_grasp @ invert_pose(cell.get_body_from_grasp(name))
                case GripperStep():
                    robot.grip(step.closed)
                case CaptureStep():
                    views.append(self._capture_view(step.transform_name, fixture_poses))
                    # The group is stored before the cleanup steps, so that a fault in them cannot lose it.
                    if len(views) == len(cell.scene.commanded_poses):
                        self._store_group(views, ground_truth)
        return views

    def _capture_view(self, transform_name: str, fixture_poses: dict[str, Pose]) -> CapturedView:
        robot = self.hardware.robot if self._arm.has_control else None
        frame, base_from_flange = self._image_grabber.grab_frame(robot, transform_name)
        observed = self.cell.build_observed(transform_name, base_from_flange, fixture_poses)
        return CapturedView(
            image=frame.rgb, observed=observed, base_from_flange=base_from_flange, depth_image=frame.depth
        )

    def _store_group(self, views: Sequence[CapturedView], ground_truth: GroundTruthPoses) -> None:
        if self._dataset_writer is not None:
            self._dataset_writer.append_groups(self._encoder.encode_group(views, ground_truth))
        self.group_count += 1


@validate_arguments
@contextmanager
def open_cell(
    cell: Cell | Path | str,
    out: Path | str | None = None,
    *,
    model: Model | Path | str | None = None,
    yes: bool = False,
    robot: Robot | None = None,
    camera: Device | None = None,
    operator: Operator | None = None,
) -> Iterator[Session]:
    """Open a cell's hardware for capturing, and close it on exit.

    Args:
        cell: The cell, or its file.
        out: A dataset directory to create or append to. Without one, nothing is stored.
        model: A model, or its directory, to estimate each group's poses. A `Model` instance is not closed.
        yes: Whether to move the arm without asking for confirmation.
        robot: Overrides `cell.robot`. It is not closed.
        camera: Overrides `cell.camera`. It is not closed.
        operator: Overrides the terminal operator.

    Yields:
        The session.

    Raises:
        UserError: If the cell is invalid, or does not match `model` or `out`.
    """
    cell = cell if isinstance(cell, Cell) else load_cell(cell)
    with ExitStack() as stack:
        if isinstance(model, Path | str):
            model = stack.enter_context(Model(Path(model)))
        if model is not None:
            model.check_scene(make_stored_scene(cell.scene), cell.path)
            _ = cell.spec.gripper and cell.pick_planner  # An error in a grasp frame must precede the first move.
        hardware = stack.enter_context(open_hardware(cell, robot, camera, operator))
        dataset_writer = None if out is None else stack.enter_context(open_appending_writer(Path(out), cell.scene))
        yield Session(
            cell=cell,
            hardware=hardware,
            encoder=stack.enter_context(GroupEncoder(cell)),
            dataset_writer=dataset_writer,
            model=model,
            skip_confirmation=yes,
        )
