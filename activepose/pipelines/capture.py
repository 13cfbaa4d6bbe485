"""The `capture` command: captures a number of groups, and prints each group's poses as soon as it is complete."""

import json
import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from activepose.arguments import validate_arguments
from activepose.capture.cell import Cell, load_cell
from activepose.capture.importing import read_ground_truth
from activepose.capture.notations import NOTATIONS, Notation
from activepose.capture.operators import GroundTruthPoses
from activepose.capture.part_localization import CapturedPose
from activepose.capture.session import CapturedGroup, open_cell
from activepose.errors import JobError, UserError
from activepose.estimation.model import Model
from activepose.picking.results import STATUS_DESCRIPTIONS
from activepose.pipelines.pick_output import format_picks
from activepose.pipelines.pose_results import format_rejection, serialize_array, serialize_estimate

logger = logging.getLogger(__name__)

type GroupCallback = Callable[[Cell, CapturedGroup], None]


class CaptureResult(NamedTuple):
    """The result of `capture`.

    Attributes:
        total_group_count: The groups in the dataset.
        new_group_count: The groups that this call captured.
        rejected_group_count: The new groups in which the model accepted no pose. With `cell.gripper`, those that have
            neither a pick nor evidence that no part remains.
    """

    total_group_count: int
    new_group_count: int
    rejected_group_count: int


@validate_arguments
def capture(
    cell: Cell | Path | str,
    out: Path | str,
    groups: int | None = None,
    *,
    model: Model | Path | str | None = None,
    truth: Path | None = None,
    put: bool = False,
    notation: str | None = None,
    units: str | None = None,
    yes: bool = False,
    on_group: GroupCallback = lambda cell, group: None,
) -> CaptureResult:
    """Capture groups until a dataset has the requested number.

    Args:
        cell: The cell, or its file.
        out: The dataset directory to create or append to.
        groups: The final number of groups. By default as many as `truth` lists, or else one more than `out` has.
        model: A model, or its directory, to estimate each group's poses.
        truth: A pose file with the ground truth poses of the parts' grasp frames.
        put: Whether the gripper moves the parts from their nests to the poses in `truth`.
        notation: The notation of `truth`, if its header does not specify it.
        units: Its length unit, "m" or "mm", if its header does not specify it.
        yes: Whether to skip the confirmation, and the wait between groups.
        on_group: Called with each new group, only if there is a `model`.

    Returns:
        The group counts.

    Raises:
        UserError: If an argument or file is invalid, or the operator declines the plan.
        JobError: On a hardware fault. Complete groups are kept, and the same call resumes.
    """
    cell = cell if isinstance(cell, Cell) else load_cell(cell)
    if groups is not None and groups < 1:
        raise UserError(f"groups must be at least 1, got {groups}.", parameters=["groups"])
    if put and truth is None:
        raise UserError("put needs truth, the poses at which to place the parts.", parameters=["put", "truth"])
    ground_truth = read_ground_truth(truth, cell, notation, units) if truth else {None: []}
    poses_per_group = list(ground_truth.values())
    varies_by_group = None not in ground_truth
    if varies_by_group:
        groups = groups or len(ground_truth)
        if groups > len(ground_truth):
            raise UserError(
                f"{truth} has poses for {len(ground_truth)} groups, not {groups}. Add more, or reduce groups.",
                parameters=["groups"],
            )

    with open_cell(cell, out, model=model, yes=yes) as session:
        group_indices = range(session.group_count, groups or session.group_count + 1)
        if yes and not put and varies_by_group and len(group_indices) > 1:
            raise UserError(
                f"yes leaves no time to move the part to each pose in {truth}. Omit yes, or set put.",
                parameters=["yes"],
            )
        rejected_group_count = 0
        try:
            if group_indices:
                pending_poses = poses_per_group[group_indices.start : groups] if varies_by_group else poses_per_group
                session.confirm_plans(pending_poses if put else [[]])
            for group_index in group_indices:
                poses = poses_per_group[group_index if varies_by_group else 0]
                needs_operator = not yes and not put and (group_index > group_indices.start or bool(poses))
                instruction = _format_instruction(cell, poses) if needs_operator else None
                group = session.capture(poses, put=put, instruction=instruction)
                if model is not None:
                    rejected_group_count += group.best is None if group.picks is None else not group.picks.is_conclusive
                    on_group(cell, group)
        except JobError as error:
            raise JobError(f"{error}\n{_format_resume_hint(cell, out, session.group_count, put)}") from None
        except KeyboardInterrupt:
            resume_hint = _format_resume_hint(cell, out, session.group_count, put)
            logger.warning("Interrupted. The arm has been told to stop.\n%s", resume_hint)
            raise
        return CaptureResult(
            total_group_count=session.group_count,
            new_group_count=len(group_indices),
            rejected_group_count=rejected_group_count,
        )


@contextmanager
def open_pose_printer(as_json: bool, notation: str | None) -> Iterator[GroupCallback]:
    """Reserve standard output for poses. Anything else, such as a user driver's output, goes to standard error.

    Args:
        as_json: Whether to print one JSON object, with one line per group. It is closed even after an exception.
        notation: The notation of text output; by default the cell's.

    Yields:
        The `on_group` callback for `capture`.

    Raises:
        UserError: If `notation` is unknown.
    """
    if notation is not None and notation not in NOTATIONS:
        raise UserError(f'notation must be one of {", ".join(NOTATIONS)}, got "{notation}".', parameters=["notation"])
    output = sys.stdout
    json_separator = ""

    def print_group(cell: Cell, group: CapturedGroup) -> None:
        nonlocal json_separator
        if as_json:
            text = json_separator + json.dumps(_serialize_group(group))
            json_separator = ","
        else:
            lines = _format_group(group, NOTATIONS[notation] if notation else cell.notation)
            text = "\n".join(f"group {group.group_index}: {line}" for line in lines)
        print(text, file=output, flush=True)

    with redirect_stdout(sys.stderr):
        if as_json:
            print('{"groups": [', file=output, flush=True)
        try:
            yield print_group
        finally:
            if as_json:
                print("]}", file=output, flush=True)


def _serialize_group(group: CapturedGroup) -> dict[str, Any]:
    """Return a group's entry in the JSON output, whose keys are a documented format."""
    poses = [
        {
            **serialize_estimate(pose.estimate),
            "base_from_grasp": serialize_array(pose.base_from_grasp),
            "covariance": serialize_array(pose.covariance),
            "flange_from_grasp": serialize_array(pose.flange_from_grasp),
        }
        for pose in group.poses
    ]
    entry = {"group": group.group_index, "accepted": group.best is not None, "poses": poses}
    return entry if group.picks is None else entry | group.picks.to_json()


def _format_group(group: CapturedGroup, notation: Notation) -> list[str]:
    if group.picks is not None:
        return [STATUS_DESCRIPTIONS[group.picks.status], *format_picks(group.picks.to_json(), notation)]
    return [_format_pose(pose, notation) for pose in group.poses] or ["rejected: no part was found"]


def _format_pose(pose: CapturedPose, notation: Notation) -> str:
    if pose.base_from_grasp is None:
        return format_rejection(pose.estimate)
    text = f"{pose.part} {notation.text(pose.base_from_grasp)}"
    if pose.covariance is not None:
        variances = np.diag(pose.covariance).reshape(2, 3)
        position_rms, angle_rms = np.sqrt(variances.sum(axis=1))
        text += f"  +/- {1000 * position_rms:.2f} mm, {math.degrees(angle_rms):.2f} deg"
    return text


def _format_instruction(cell: Cell, poses: GroundTruthPoses) -> str:
    return " ".join(f"Put {name} at {cell.notation.text(pose)}." for name, pose in poses) or "Set out the next parts."


def _format_resume_hint(cell: Cell, out: Path | str, group_count: int, put: bool) -> str:
    hint = f"{out} keeps its {group_count:,} finished groups. Run the same command again to resume."
    if put or cell.gripper_placed_fixtures:
        hint += " First empty the gripper, and return what it was moving to its first pick-up pose."
    return hint
