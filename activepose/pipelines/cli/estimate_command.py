"""The `estimate` command, for image files and for datasets."""

import atexit
import gc
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from activepose.errors import UserError
from activepose.pipelines.cli.data_commands import DepthScaleOption, JsonOption, NoDepthOption, SensorOption
from activepose.pipelines.cli.model_commands import DeviceOption
from activepose.pipelines.cli.robot_commands import NotationOption, UnitsOption

app = typer.Typer()


@app.command("estimate")
def run_estimate(
    model: Annotated[Path, Argument(description="A model directory.")],
    inputs: Annotated[
        list[Path],
        Argument(metavar="IMAGE...|DATA", description="Images of one static scene, a dataset, or a BOP directory."),
    ],
    camera: Annotated[
        Path | None,
        Option(metavar="FILE", description="The images' ROS, OpenCV, Kalibr, RealSense or BOP camera file."),
    ] = None,
    depth_paths: Annotated[
        list[Path] | None,
        Option("--depth", metavar="FILE", description="A registered depth image. Repeat it for each image."),
    ] = None,
    depth_scale: DepthScaleOption = None,
    poses_path: Annotated[
        Path | None, Option("--poses", metavar="FILE", description="A CSV file with the camera's pose for each image.")
    ] = None,
    hand_eye_path: Annotated[
        Path | None,
        Option(
            "--hand-eye", metavar="FILE", description="A hand-eye calibration. --poses then holds the flange's poses."
        ),
    ] = None,
    notation: NotationOption = None,
    units: UnitsOption = None,
    overlay_path: Annotated[
        Path | None,
        Option("--overlay", metavar="PATH", description="Draw the poses, to a PNG or JPEG file or into a directory."),
    ] = None,
    views: Annotated[
        int | None, Option(metavar="K", description="Fuse each group's first K images, or K of a BOP scene's.")
    ] = None,
    sensor: SensorOption = None,
    support_plane: Annotated[
        tuple[float, float, float, float] | None,
        Option(metavar="A B C D", description="The parts rest on the world frame's plane Ax + By + Cz = D, in m."),
    ] = None,
    results_path: Annotated[
        Path | None, Option("--bop-results", metavar="FILE", description="Also write BOP's results CSV.")
    ] = None,
    include_rejected: Annotated[
        bool, Option("--include-rejected", description="Write rejected poses to --bop-results too.")
    ] = False,
    no_depth: NoDepthOption = False,
    device: DeviceOption = "cpu",
    as_json: JsonOption = False,
) -> None:
    """Estimate the parts' poses in image files, or in each group of a dataset."""
    image_options = {
        "--camera": camera,
        "--depth": depth_paths or None,
        "--depth-scale": depth_scale,
        "--poses": poses_path,
        "--hand-eye": hand_eye_path,
        "--units": units,
    }
    dataset_options = {"--views": views, "--sensor": sensor, "--bop-results": results_path}
    _check_inputs(inputs, image_options, dataset_options)
    if include_rejected and results_path is None:
        raise UserError("--include-rejected applies to --bop-results. Give that too.")

    from activepose.estimation.model import Model
    from activepose.estimation.part_pose import get_pose_format
    from activepose.pipelines.estimate import check_bop_results_path, estimate_dataset, write_bop_results
    from activepose.pipelines.estimate_images import estimate_images
    from activepose.pipelines.estimate_output import format_group_table, format_instance_table
    from activepose.pipelines.overlay_files import OverlayWriter
    from activepose.pipelines.pose_results import serialize_results

    atexit.register(gc.freeze)  # Skips the garbage collection at exit, which takes 0.15 s.
    pose_format = None if notation is None else get_pose_format(notation)
    if results_path is not None:
        check_bop_results_path(results_path)
    with (
        Model(model, device=device) as loaded_model,
        OverlayWriter(overlay_path, loaded_model.scene, inputs) as overlay_writer,
    ):
        if camera is None:
            from activepose.pipelines.progress import open_progress_bar

            with open_progress_bar("groups") as progress:
                group_poses = estimate_dataset(
                    loaded_model,
                    inputs[0],
                    views,
                    sensor=sensor,
                    support_plane=support_plane,
                    no_depth=no_depth,
                    progress=progress,
                    on_group=overlay_writer.add_group,
                )
            if results_path is not None:
                write_bop_results(group_poses, results_path, include_rejected=include_rejected)
            document = serialize_results(loaded_model, group_poses)
            lines = format_group_table(group_poses, document["part"], document["relative_to"], pose_format)
        else:
            results = estimate_images(
                loaded_model,
                inputs,
                camera,
                depth_paths=[] if no_depth else depth_paths or [],
                depth_scale=None if no_depth else depth_scale,
                poses_path=poses_path,
                hand_eye_path=hand_eye_path,
                notation=pose_format.name if pose_format else None,
                units=units,
                support_plane=support_plane,
            )
            overlay_writer.add_group(results.group_pose, results.observations)
            document = results.to_json()
            lines = format_instance_table(results.group_pose, _describe_frame(poses_path, hand_eye_path), pose_format)

    if as_json:
        print(json.dumps(document))
        return
    print(*lines, *(f"Wrote {path}." for path in (results_path, overlay_path) if path is not None), sep="\n")


def _check_inputs(
    inputs: list[Path], image_options: Mapping[str, object], dataset_options: Mapping[str, object]
) -> None:
    """Check that the inputs are either one directory or files, and that each option that is set applies to them."""
    image_flags = [flag for flag, value in image_options.items() if value is not None]
    dataset_flags = [flag for flag, value in dataset_options.items() if value is not None]
    if missing_path := next((path for path in inputs if path.suffix and not path.exists()), None):
        raise UserError(f"{missing_path}: no such file or directory. Check the path.")
    directory = next((path for path in inputs if path.is_dir()), None)
    if directory is not None and len(inputs) > 1:
        raise UserError(f"{directory} is a directory. Give one dataset, or only image files.")
    if directory is not None and image_flags:
        raise UserError(
            f"{image_flags[0]} applies to image files, and {directory} is a directory. Omit it for a dataset, or name "
            "the image files."
        )
    if "--camera" in image_flags:
        if dataset_flags:
            raise UserError(f"{dataset_flags[0]} applies to a dataset, not to image files.")
    elif image_flags or len(inputs) > 1 or inputs[0].is_file():
        raise UserError(
            f"{inputs[0]} is not a dataset directory, and an image needs --camera FILE: a ROS, OpenCV, Kalibr, "
            "RealSense or BOP calibration file. `activepose calibrate intrinsics` writes one."
        )


def _describe_frame(poses_path: Path | None, hand_eye_path: Path | None) -> str:
    if poses_path is None:
        return "the camera frame (x right, y down, z forward)"
    return f"the frame of the {'camera' if hand_eye_path is None else 'flange'} poses in {poses_path}"
