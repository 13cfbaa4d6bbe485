"""The commands that set up and run a robot cell."""

import json
import sys
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from activepose.pipelines.cli.data_commands import DepthScaleOption, JsonOption, NoDepthOption, OutputOption
from activepose.pipelines.cli.model_commands import DeviceOption, open_optional_model, parse_millimeters, parse_radians

app = typer.Typer()

CellArgument = Annotated[str, Argument(metavar="CELL", description="A scene file with a cell section.")]
NotationOption = Annotated[
    str | None,
    Option(
        description="The pose notation: ur, franka, kuka, mitsubishi, doosan, fanuc, abb, rotvec, rpy, rpy-rad, "
        "quat-wxyz, quat-xyzw or matrix."
    ),
]
UnitsOption = Annotated[
    Literal["m", "mm"] | None, Option(description="The length unit of a pose file whose header has none.")
]
TruthOption = Annotated[
    Path | None, Option(metavar="FILE", description="A CSV file with the ground truth poses of the grasp frames.")
]
SetupStepChoice = StrEnum("SetupStepChoice", "calibration table viewpoints workspace")

REJECTED_EXIT_STATUS = 3  # A group has no accepted pose, or perception did not reach its tolerances.
_MAX_DEVICE_INDEX_DIGITS = 2  # A longer number is a serial number, and stays a string.


@app.command("teach")
def teach(
    cell: CellArgument,
    robot: Annotated[str | None, Option(metavar="KIND", description="ur, manual, simulated, or module:Class.")] = None,
    address: Annotated[str | None, Option(description="The UR controller's host name or IP address.")] = None,
    notation: NotationOption = None,
    camera: Annotated[
        str | None, Option(metavar="KIND", description="opencv, realsense, simulated, or module:Class.")
    ] = None,
    source: Annotated[str | None, Option(description="The camera's index, path, URL or serial number.")] = None,
    target: Annotated[str | None, Option(description="The calibration target, such as charuco:7x5:35mm.")] = None,
    only: Annotated[list[SetupStepChoice] | None, Option(description="Run only this step. May be repeated.")] = None,
) -> None:
    """Calibrate a cell and record its table, viewpoints and workspace, while you jog the arm."""
    from activepose.capture.teaching import SETUP_STEPS, teach

    is_device_index = source is not None and source.isdecimal() and len(source) <= _MAX_DEVICE_INDEX_DIGITS
    settings: dict[str, Any] = {
        "cell.robot.kind": robot,
        "cell.robot.address": address,
        "cell.robot.notation": notation,
        "cell.camera.kind": camera or ("simulated" if robot == "simulated" else None),
        "cell.camera.source": int(source) if source and is_device_index else source,
        "cell.target": target,
    }
    specified_settings = {field: value for field, value in settings.items() if value is not None}
    teach(cell, specified_settings, lessons=[step for step in SETUP_STEPS if not only or step in only])
    print(f"Taught {cell}.")


@app.command("add-grasps")
def add_grasps(cell: CellArgument) -> None:
    """Write grasp frames for the cell's gripper into the cell file, for each part that has none."""
    from activepose.pipelines.add_grasps import add_grasps

    for part_name, grasp_count in add_grasps(cell).items():
        print(f"Added {grasp_count} grasp frames for {part_name} to {cell}.")


@app.command("capture")
def capture(
    cell: CellArgument,
    out: OutputOption,
    groups: Annotated[
        int | None,
        Option("-n", "--groups", description="Capture until the dataset has this many groups. By default, add one."),
    ] = None,
    model: Annotated[Path | None, Option(description="Print each group's poses, in the robot's base frame.")] = None,
    device: DeviceOption = "cpu",
    truth: TruthOption = None,
    put: Annotated[bool, Option("--put", description="Have the gripper put the part at each pose of --truth.")] = False,
    notation: NotationOption = None,
    units: UnitsOption = None,
    yes: Annotated[
        bool, Option("--yes", description="Move without asking first, and do not wait between groups.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Run the transform set on a cell. Exits with 3 if a model finds no pose, or no pick, in some group."""
    from activepose.pipelines.capture import capture, open_pose_printer

    with open_pose_printer(as_json, notation) as print_group, open_optional_model(model, device) as loaded_model:
        result = capture(
            cell,
            out,
            groups,
            model=loaded_model,
            truth=truth,
            put=put,
            notation=notation,
            units=units,
            yes=yes,
            on_group=print_group,
        )
    typer.echo(f"{out} holds {result.total_group_count:,} groups; {result.new_group_count:,} are new.", err=True)
    if result.rejected_group_count:
        raise typer.Exit(REJECTED_EXIT_STATUS)


@app.command("perceive")
def perceive(
    cell: Annotated[str, Argument(metavar="CELL", description="A scene file with a cell section, or kitchen.")],
    out: OutputOption,
    model: Annotated[
        Path | None, Option(description="A dense model. With none, stereo SIFT finds printed parts.")
    ] = None,
    device: DeviceOption = "cpu",
    tolerance: Annotated[
        str, Option(metavar="MM", description="The largest semi-axis of each 97% position ellipsoid.")
    ] = "5mm",
    angle_tolerance: Annotated[
        str, Option(metavar="RAD", description="The same for rotation, such as 0.05 or 3deg.")
    ] = "3deg",
    most_views: Annotated[int, Option(description="The maximum number of views.")] = 12,
    explore: Annotated[bool, Option(description="Also observe space that could contain a hidden object.")] = True,
    seed: Annotated[int, Option(description="The random seed of the planner and of a simulated cell's scene.")] = 0,
    yes: Annotated[bool, Option("--yes", description="Move without asking first.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Observe from planned viewpoints until every object is localized, or a pick is found. Exits with 3 on failure."""
    from activepose.capture.cell import load_cell
    from activepose.pipelines.perceive import REPORT_FILENAME, perceive
    from activepose.pipelines.pick_output import format_picks

    # A user's driver may print.
    with redirect_stdout(sys.stderr), open_optional_model(model, device) as loaded_model:
        loaded_cell = load_cell(cell)
        results = perceive(
            loaded_cell,
            out,
            model=loaded_model,
            tolerance_mm=parse_millimeters(tolerance),
            tolerance_rad=parse_radians(angle_tolerance),
            most_views=most_views,
            explore=explore,
            seed=seed,
            yes=yes,
        )
    if as_json:
        print(json.dumps(results))
    else:
        if "picks" in results:
            viewpoints = f"Viewpoints: {', '.join(results['views']) or 'none'}."
            print(viewpoints, *format_picks(results, loaded_cell.notation), sep="\n")
        else:
            _print_objects(results)
        print(f"{results['reason']} Wrote {out / REPORT_FILENAME}.".lstrip())
    if results["status"] != "done":
        raise typer.Exit(REJECTED_EXIT_STATUS)


@app.command("import-photos")
def import_photos(
    poses: Annotated[Path, Argument(metavar="POSES.csv", description="Each image's path and flange pose.")],
    cell: Annotated[str, Option(description="A scene file with a cell section.")],
    out: OutputOption,
    notation: NotationOption = None,
    units: UnitsOption = None,
    views: Annotated[
        int | None, Option(metavar="K", description="Rows in a group, if there is no group column.")
    ] = None,
    truth: TruthOption = None,
    depth_scale: DepthScaleOption = None,
    no_depth: NoDepthOption = False,
) -> None:
    """Create a dataset from the images and flange poses that a robot has saved."""
    from activepose.capture.importing import import_photos

    image_count = import_photos(
        poses,
        cell,
        out,
        notation=notation,
        units=units,
        views=views,
        truth=truth,
        depth_scale=depth_scale,
        no_depth=no_depth,
    )
    print(f"{out} holds {image_count:,} images.")


def _print_objects(results: dict[str, Any]) -> None:
    print(f"Viewpoints: {', '.join(results['views']) or 'none'}. Centers in the {results['frame']}'s frame, mm:")
    for detected_object in results["objects"]:
        center = "".join(f"{1000 * value:z9.1f}" for value in detected_object["centre"])
        remark = "" if detected_object["accurate"] else "  (uncertainty exceeds the tolerance)"
        print(f"{center}  {detected_object['class']}{remark}")
