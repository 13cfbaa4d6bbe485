"""The command that imports a ROS bag."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from activepose.pipelines.cli.data_commands import DepthScaleOption, NoDepthOption, OutputOption

app = typer.Typer()


@app.command("import-bag")
def run_import_bag(
    bag: Annotated[Path, Argument(description="A .bag, .db3 or .mcap file, or a ROS 2 bag's directory.")],
    out: OutputOption,
    image_topic: Annotated[str | None, Option(metavar="TOPIC", description="The color images.")] = None,
    camera_info_topic: Annotated[str | None, Option(metavar="TOPIC", description="Their CameraInfo.")] = None,
    camera: Annotated[
        Path | None, Option(metavar="FILE", description="A calibration file, instead of CameraInfo.")
    ] = None,
    rectified: Annotated[
        bool | None, Option("--rectified/--raw", description="By default the topic's name decides.")
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", description="The color images' actual encoding, such as bgr8.")
    ] = None,
    depth_topic: Annotated[str | None, Option(metavar="TOPIC", description="The depth images.")] = None,
    depth_info_topic: Annotated[str | None, Option(metavar="TOPIC", description="Their CameraInfo.")] = None,
    depth_frame: Annotated[str | None, Option(metavar="FRAME", description="Their optical frame.")] = None,
    depth_scale: DepthScaleOption = None,
    max_depth_offset: Annotated[
        float, Option(metavar="SECONDS", description="The limit between the stamps of color and depth.")
    ] = 0.02,
    no_depth: NoDepthOption = False,
    world_frame: Annotated[
        str | None, Option(metavar="FRAME", description="The frame of the camera poses; by default tf's root.")
    ] = None,
    camera_frame: Annotated[
        str | None, Option(metavar="FRAME", description="The optical frame; by default that of the images.")
    ] = None,
    max_tf_gap: Annotated[
        float | None, Option(metavar="SECONDS", description="The longest gap in tf that is interpolated.")
    ] = None,
    no_tf: Annotated[bool, Option("--no-tf", description="Import no camera poses.")] = False,
    start: Annotated[float, Option(metavar="SECONDS", description="Begin this long after the bag's start.")] = 0.0,
    end: Annotated[float | None, Option(metavar="SECONDS", description="Stop this long after the bag's start.")] = None,
    interval: Annotated[float, Option(metavar="SECONDS", description="The minimum time between images.")] = 0.0,
    views: Annotated[int, Option(metavar="K", description="Consecutive images per group.")] = 1,
) -> None:
    """Create a dataset from the images, depth and tf of a ROS bag."""
    from activepose.capture.rosbag.importing import import_bag
    from activepose.pipelines.progress import open_progress_bar

    with open_progress_bar("images") as progress:
        result = import_bag(
            bag,
            out,
            image_topic=image_topic,
            camera_info_topic=camera_info_topic,
            camera=camera,
            rectified=rectified,
            encoding=encoding,
            depth_topic=depth_topic,
            depth_info_topic=depth_info_topic,
            depth_frame=depth_frame,
            depth_scale=depth_scale,
            max_depth_offset=max_depth_offset,
            no_depth=no_depth,
            world_frame=world_frame,
            camera_frame=camera_frame,
            max_tf_gap=max_tf_gap,
            no_tf=no_tf,
            start=start,
            end=end,
            interval=interval,
            views=views,
            progress=progress,
        )
    print(f"color: {result.image_topic}, {'rectified' if result.is_rectified else 'raw'}")
    print(f"depth: {result.depth_topic}, in {result.depth_count:,} images" if result.depth_topic else "depth: none")
    print(f"camera poses: in the frame {result.world_frame}" if result.world_frame else "camera poses: none")
    print(f"{out} holds {result.image_count:,} {'image' if result.image_count == 1 else 'images'}.")
