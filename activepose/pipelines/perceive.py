"""The `perceive` pipeline: observe a cell until its objects meet the tolerances, and report each step."""

import json
import math
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from activepose import __version__
from activepose.arguments import validate_arguments
from activepose.capture.bin_picker import BinPicker, open_bin_picker
from activepose.capture.cameras import Device
from activepose.capture.cell import Cell, load_cell
from activepose.capture.operators import Operator
from activepose.capture.robots import Robot
from activepose.capture.simulation.hardware import SimulatedCell
from activepose.capture.viewing import open_platform
from activepose.errors import JobError, UserError
from activepose.estimation.model import Model
from activepose.io.atomic import create_directory_atomic
from activepose.planning.controller import Controller, Exchange
from activepose.planning.detectors import Detector
from activepose.planning.detectors.dense import DenseDetector
from activepose.planning.knowledge import Knowledge
from activepose.planning.navigation import Navigation
from activepose.planning.perception import DEFAULT_MAX_VIEWS, Perception
from activepose.planning.pick_report import render_pick_report
from activepose.planning.report import render_report
from activepose.planning.sift import SiftDetector
from activepose.planning.wishes import Find, Reply
from activepose.scenes.schema import TABLE
from activepose.scenes.storage import make_stored_scene

REPORT_FILENAME = "report.html"
RESULTS_FILENAME = "results.json"
LOG_FILENAME = "log.jsonl"
DEFAULT_TOLERANCE_MM = 5.0
DEFAULT_TOLERANCE_RAD = math.radians(3)


def create_detector(cell: Cell, model: Model | Path | str | None = None) -> Detector:
    """Create the detector for a cell.

    Args:
        cell: The cell.
        model: A dense model or its directory. None selects the stereo SIFT detector.

    Returns:
        A detector for the cell's parts.

    Raises:
        UserError: The model does not match the cell or is not dense, or SIFT is selected for an untextured part.
    """
    if model is None:
        return SiftDetector(cell.scene)
    if not isinstance(model, Model):
        model = Model(model)
    model.check_scene(make_stored_scene(cell.scene), cell.path)
    return DenseDetector(model, cell.scene)


@validate_arguments
def perceive(
    cell: Cell | Path | str,
    out: Path | str,
    *,
    model: Model | Path | str | None = None,
    tolerance_mm: float = DEFAULT_TOLERANCE_MM,
    tolerance_rad: float = DEFAULT_TOLERANCE_RAD,
    most_views: int = DEFAULT_MAX_VIEWS,
    explore: bool = True,
    seed: int = 0,
    yes: bool = False,
    robot: Robot | None = None,
    camera: Device | None = None,
    operator: Operator | None = None,
) -> dict[str, Any]:
    """Locate all objects in a cell with planned views, and write report.html, results.json and log.jsonl.

    With a `model` and a cell that has `cell.gripper`, the search instead ends as soon as there is a pick.

    Args:
        cell: A cell, its file, or the name of a built-in cell.
        out: The output directory, which must be new or empty.
        model: A dense model or its directory. None selects the stereo SIFT detector.
        tolerance_mm: The maximum semi-major axis of each position's 97% confidence ellipsoid.
        tolerance_rad: The same for each rotation.
        most_views: The maximum number of observations.
        explore: Whether to search for undiscovered objects as well as refine known ones.
        seed: The seed of the planner's samples, and of a simulated cell's scene.
        yes: Whether to move the robot without asking for confirmation.
        robot: A driver that replaces the cell's robot.
        camera: A driver that replaces the cell's camera.
        operator: The interface for confirmation prompts.

    Returns:
        The contents of results.json.

    Raises:
        UserError: An argument or the cell is invalid, or the operator did not confirm.
        JobError: The robot, the camera or the detector failed. The completed steps are written first.
    """
    _validate_arguments(tolerance_mm, tolerance_rad, most_views, seed)
    if not isinstance(cell, Cell):
        cell = load_cell(cell)
    if model is not None and cell.spec.gripper is not None:
        if (tolerance_mm, explore) != (DEFAULT_TOLERANCE_MM, True) or not math.isclose(
            tolerance_rad, DEFAULT_TOLERANCE_RAD
        ):
            raise UserError(
                f"{cell.path} has cell.gripper, so the search ends at a pick, and tolerance_mm, tolerance_rad and "
                "explore do not apply. Set cell.picking.tolerance instead.",
                parameters=["tolerance_mm", "tolerance_rad", "explore"],
            )
        picker_context = open_bin_picker(
            cell, model, most_views=most_views, yes=yes, robot=robot, camera=camera, operator=operator
        )
        return _perceive_picks(cell, out, picker_context, seed)
    request = Find(position=tolerance_mm / 1000, angle=tolerance_rad)
    job_error = None
    with create_directory_atomic(Path(out)) as output_directory:
        detector = create_detector(cell, model)
        with open_platform(
            cell, stereo=model is None, yes=yes, robot=robot, camera=camera, operator=operator
        ) as platform:
            if isinstance(platform.hardware.camera, SimulatedCell):
                platform.hardware.camera.arrange_scene(seed)
            knowledge = Knowledge(detector, seed, on_table=platform.holding_fixture is None)
            perception = Perception(knowledge, platform, max_views=most_views, explore=explore)
            controller = Controller(perception, Navigation(platform, knowledge.obstacles))
            try:
                reply = controller.run(request)
            except JobError as error:
                job_error = error
                try:
                    platform.stop_after_fault(error)
                except JobError as stop_error:  # Raised below, once the completed steps are written.
                    job_error = stop_error
                reply = Reply(status="failed", reason=str(job_error), objects=perception.get_objects(request))

        results = _describe_run(cell, reply, [step.viewpoint for step in perception.steps]) | {
            "tolerance": {"position": request.position, "angle": request.angle},
            "frame": platform.holding_fixture or TABLE,
            "base_from_frame": None if platform.holding_fixture else cell.base_from_table.tolist(),
            "objects": [estimate.model_dump() for estimate in reply.objects],
        }
        report = render_report(results, perception.steps, controller.log, cell.scene)
        _write_outputs(output_directory, results, controller.log, report)
    if job_error is not None:
        raise _make_fault_error(job_error, out)
    return results


def _perceive_picks(
    cell: Cell, out: Path | str, picker_context: AbstractContextManager[BinPicker], seed: int
) -> dict[str, Any]:
    job_error = None
    with create_directory_atomic(Path(out)) as output_directory:
        with picker_context as picker:
            if isinstance(picker.hardware.camera, SimulatedCell):
                picker.hardware.camera.arrange_scene(seed)
            try:
                picker.find_picks()
            except JobError as error:  # The picker has stopped the arm.
                job_error = error
        pick_list = picker.pick_list
        is_done = job_error is None and pick_list.is_conclusive
        reply = Reply(status="done" if is_done else "failed", reason=str(job_error or picker.reason))
        results = _describe_run(cell, reply, [step.viewpoint for step in picker.steps]) | pick_list.to_json()
        _write_outputs(output_directory, results, picker.log, render_pick_report(results, picker.steps, cell.scene))
    if job_error is not None:
        raise _make_fault_error(job_error, out)
    return results


def _describe_run(cell: Cell, reply: Reply, viewpoints: list[str]) -> dict[str, Any]:
    return {
        "generator": f"activepose {__version__}",
        "cell": cell.path.name,
        "status": reply.status,
        "reason": reply.reason,
        "views": viewpoints,
    }


def _write_outputs(output_directory: Path, results: dict[str, Any], log: list[Exchange], report: bytes) -> None:
    (output_directory / RESULTS_FILENAME).write_text(json.dumps(results, indent=1))
    log_text = "".join(exchange.model_dump_json() + "\n" for exchange in log)
    (output_directory / LOG_FILENAME).write_text(log_text, "utf-8")
    (output_directory / REPORT_FILENAME).write_bytes(report)


def _make_fault_error(error: JobError, out: Path | str) -> JobError:
    return JobError(f"{error}\nThe robot was sent a stop command. {out} contains the completed steps.")


def _validate_arguments(tolerance_mm: float, tolerance_rad: float, most_views: int, seed: int) -> None:
    for name, tolerance in {"tolerance_mm": tolerance_mm, "tolerance_rad": tolerance_rad}.items():
        if not 0 < tolerance < math.inf:
            raise UserError(f"{name} must be positive and finite, got {tolerance}.", parameters=[name])
    if most_views < 1:
        raise UserError(f"most_views must be at least 1, got {most_views}.", parameters=["most_views"])
    if seed < 0:
        raise UserError(f"seed must not be negative, got {seed}.", parameters=["seed"])
