"""`import-bag`: conversion of a bag's images, depth and camera poses to a dataset."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from activepose.arguments import validate_arguments
from activepose.capture.rosbag.config import BagImportConfig
from activepose.capture.rosbag.encoding import ViewEncoder
from activepose.capture.rosbag.planning import ImportPlan, plan_import
from activepose.capture.rosbag.reader import BagReader, Message
from activepose.dataset.appending_writer import write_imported_dataset
from activepose.dataset.manifest import PartlessSceneFile
from activepose.dataset.records import ImageRecord
from activepose.geometry.cameras import Camera
from activepose.scenes.loading import build_scene
from activepose.scenes.scene import Scene
from activepose.scenes.schema import CAMERA

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BagImportResult:
    """The outcome of `import_bag`.

    Attributes:
        image_count: The number of images in the dataset.
        depth_count: How many of them have depth.
        skipped_count: The number of selected images that had no camera pose or could not be decoded.
        image_topic: The color topic.
        is_rectified: Whether its images were read as rectified.
        depth_topic: The depth topic, or None.
        world_frame: The tf frame of the camera poses, or None if each camera pose is the identity.
    """

    image_count: int
    depth_count: int
    skipped_count: int
    image_topic: str
    is_rectified: bool
    depth_topic: str | None
    world_frame: str | None


@validate_arguments
def import_bag(
    bag: Path | str,
    out: Path | str,
    *,
    image_topic: str | None = None,
    camera_info_topic: str | None = None,
    camera: Path | str | None = None,
    rectified: bool | None = None,
    encoding: str | None = None,
    depth_topic: str | None = None,
    depth_info_topic: str | None = None,
    depth_frame: str | None = None,
    depth_scale: float | None = None,
    max_depth_offset: float = 0.02,
    no_depth: bool = False,
    world_frame: str | None = None,
    camera_frame: str | None = None,
    max_tf_gap: float | None = None,
    no_tf: bool = False,
    start: float = 0.0,
    end: float | None = None,
    interval: float = 0.0,
    views: int = 1,
    progress: Callable[[int, int], None] = lambda completed, total: None,
) -> BagImportResult:
    """Convert one camera's images in a ROS bag to a dataset, atomically.

    Args:
        bag: A .bag, .db3 or .mcap file, or the directory of a ROS 2 bag.
        out: A new or empty directory.
        image_topic: The color topic, if there are several.
        camera_info_topic: Its `CameraInfo` topic. The default is the one in its namespace, or with its frame.
        camera: A calibration file of the raw images, instead of a `CameraInfo` topic.
        rectified: Whether the color images are rectified. By default the topic's name decides.
        encoding: Replaces the color messages' encoding, such as bgr8 for 8UC3.
        depth_topic: The depth topic, if there are several.
        depth_info_topic: Its `CameraInfo` topic, with the same default as `camera_info_topic`.
        depth_frame: The depth camera's optical frame. The default is that of the depth headers.
        depth_scale: Meters per unit of depth. By default integers are millimeters, and floats are meters.
        max_depth_offset: The maximum seconds between the stamps of a color image and its depth image.
        no_depth: Whether to ignore depth.
        world_frame: The tf frame of the camera poses. The default is the root of the camera's tree.
        camera_frame: The color camera's optical frame. The default is that of the image headers.
        max_tf_gap: The maximum seconds between two transforms that are interpolated. The default is three times a
            transform's median interval, but from 0.2 to 1.
        no_tf: Whether to import the images without camera poses.
        start: The seconds from the bag's start before which images are omitted.
        end: The seconds from the bag's start after which images are omitted.
        interval: The minimum seconds between imported images.
        views: The number of consecutive imported images in a group. The parts must be static within a group.
        progress: Called with the completed and the total image count.

    Returns:
        The image counts, and the topics and the frame that were selected.

    Raises:
        UserError: If an argument or the bag is invalid, a topic is ambiguous, or `out` is not empty.
        JobError: If the disk is full.
    """
    config = BagImportConfig(
        image_topic=image_topic,
        camera_info_topic=camera_info_topic,
        camera=None if camera is None else Path(camera),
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
    )
    with BagReader(Path(bag)) as reader, ExitStack() as stack:
        plan = plan_import(reader, config)
        encoder = ViewEncoder(reader.path, plan, config)
        scene = _make_scene(encoder.get_camera(plan.color_stream, plan.views[0].color_entry), str(bag))
        color_indices = [view.color_entry.message_index for view in plan.views]
        color_messages = reader.iter_messages_at(plan.color_stream.topic, color_indices)
        depth_messages: Iterator[Message] = iter(())
        if plan.depth_stream is not None:
            # With a second reader, neither topic is buffered while the other one lags behind it in the file.
            depth_indices = [view.depth_entry.message_index for view in plan.views if view.depth_entry]
            depth_reader = stack.enter_context(BagReader(reader.path))
            depth_messages = depth_reader.iter_messages_at(plan.depth_stream.topic, depth_indices)
        records = _report_progress(encoder.iter_records(color_messages, depth_messages), len(plan.views), progress)
        write_imported_dataset(Path(out), scene, map(list, itertools.batched(records, views, strict=False)))
    _log_omissions(plan, encoder)
    return BagImportResult(
        image_count=encoder.image_count,
        depth_count=encoder.depth_count,
        skipped_count=plan.unposed_count + len(encoder.color_errors),
        image_topic=plan.color_stream.topic,
        is_rectified=plan.color_stream.is_rectified,
        depth_topic=None if plan.depth_stream is None else plan.depth_stream.topic,
        world_frame=plan.world_frame,
    )


def _make_scene(camera: Camera, source: str) -> Scene:
    """Make a scene that defines only the nominal intrinsics. Each image stores its own."""
    # A scene file cannot describe an ROI that excludes the principal point.
    is_centered = 0 <= camera.cx < camera.width - 1 and 0 <= camera.cy < camera.height - 1
    document = {
        "camera": {"intrinsics": asdict(camera)} if is_centered else {},
        "transform_sets": {"views": {"view_1": {CAMERA: {"to": {}}}}},
    }
    return build_scene(PartlessSceneFile.model_validate(document), {}, source)


def _report_progress(
    records: Iterator[ImageRecord | None], total_count: int, progress: Callable[[int, int], None]
) -> Iterator[ImageRecord]:
    progress(0, total_count)
    for completed_count, record in enumerate(records, 1):
        progress(completed_count, total_count)
        if record is not None:
            yield record


def _log_omissions(plan: ImportPlan, encoder: ViewEncoder) -> None:
    if plan.unposed_count:
        logger.warning(
            "Skipped %d images whose stamps are outside the range of tf, or in a gap of it.", plan.unposed_count
        )
    for errors in (encoder.color_errors, encoder.depth_errors):
        if errors:
            logger.warning("Skipped %d images that cannot be decoded. The first is %s.", len(errors), errors[0])
