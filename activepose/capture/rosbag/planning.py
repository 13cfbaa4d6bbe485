"""Decide, before any pixel is decoded, which images are imported, with which pose and which depth image."""

import logging
import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

from activepose.capture.rosbag.camera_poses import CameraLocator, is_within_scene_limit
from activepose.capture.rosbag.config import BagImportConfig
from activepose.capture.rosbag.reader import NANOSECONDS_PER_SECOND, BagReader, format_stamp, normalize_frame
from activepose.capture.rosbag.streams import ImageEntry, ImageStream, index_bag
from activepose.capture.rosbag.topics import ImageTopic, TopicSelector, split_words
from activepose.capture.rosbag.transforms import TransformTree
from activepose.errors import UserError
from activepose.geometry.poses import Pose, is_pose_close
from activepose.io.camera_files import read_camera
from activepose.scenes.fields import MAX_SCENE_LENGTH

_INTERVAL_TOLERANCE = 0.01  # A fraction of the interval, so that jitter does not drop an image that is nominally due.
_STATIC_CAMERA_TOLERANCE = (1e-6, 1e-6)  # meters and radians

logger = logging.getLogger(__name__)


class PlannedView(NamedTuple):
    """One image to import.

    Attributes:
        color_entry: The color image.
        world_from_camera: (4, 4) pose at its stamp, or None if the import has no camera poses.
        depth_entry: The depth image that is nearest in time, or None if none is near enough.
        color_from_depth: (4, 4) pose of the depth camera, if there is a depth image.
    """

    color_entry: ImageEntry
    world_from_camera: Pose | None
    depth_entry: ImageEntry | None = None
    color_from_depth: Pose | None = None


@dataclass(frozen=True, eq=False)
class ImportPlan:
    """What an import reads.

    Attributes:
        color_stream: The color images.
        depth_stream: The depth images, or None.
        world_frame: The frame of the camera poses, or None if there are none.
        views: The images to import, in order of stamp. There is at least one.
        unposed_count: The number of images that are skipped because tf has no pose at their stamps.
    """

    color_stream: ImageStream
    depth_stream: ImageStream | None
    world_frame: str | None
    views: list[PlannedView]
    unposed_count: int


def plan_import(reader: BagReader, config: BagImportConfig) -> ImportPlan:
    """Select the topics, index the bag, and select the images.

    Args:
        reader: The open bag.
        config: The settings.

    Returns:
        The plan.

    Raises:
        UserError: If a topic or frame is missing or ambiguous, or no image can be imported.
    """
    selector = TopicSelector(reader)
    color_topic = selector.select_color_topic(config.image_topic)
    color_stream = _make_color_stream(selector, color_topic, config)
    depth_stream = _make_depth_stream(selector, color_topic, color_stream, config)
    tree = TransformTree(config.max_tf_gap)
    streams = [color_stream] if depth_stream is None else [color_stream, depth_stream]
    end_seconds = math.inf if config.end is None else config.end
    index_bag(reader, streams, selector.select_tf_topics(color_topic), tree, config.start, end_seconds)
    if not color_stream.entries:
        raise UserError(
            f"{reader.path}: {color_stream.topic} has no image from start={config.start:g} to end={end_seconds:g} s, "
            "counted from the start of the bag.",
            parameters=["start", "end"],
        )
    for stream in streams:
        if stream.unstamped_count:
            logger.warning(
                "%s: %d images have a header stamp of 0, so their receive time is used. It lags behind the exposure.",
                stream.topic,
                stream.unstamped_count,
            )

    locator = CameraLocator(tree, selector.camera_infos.values(), color_stream)
    entries = _subsample_entries(color_stream.entries, config.interval)
    world_frame, poses = _locate_entries(locator, color_stream, entries, config)
    views = [
        PlannedView(color_entry=entry, world_from_camera=pose)
        for entry, pose in zip(entries, poses, strict=True)
        if world_frame is None or pose is not None
    ]
    if depth_stream is not None:
        views = _attach_depth(views, locator, depth_stream, config.max_depth_offset)
    return ImportPlan(
        color_stream=color_stream,
        depth_stream=depth_stream,
        world_frame=world_frame,
        views=views,
        unposed_count=len(entries) - len(views),
    )


def _make_color_stream(selector: TopicSelector, topic: ImageTopic, config: BagImportConfig) -> ImageStream:
    camera_info_topic = None
    frame = topic.frame
    if config.camera is None:
        camera_info_topic = selector.select_camera_info_topic(config.camera_info_topic, topic, "camera_info_topic")
        frame = frame or selector.camera_infos[camera_info_topic].frame
    elif topic.is_rectified and config.rectified is None:
        raise UserError(
            f"camera describes raw images, and the name of {topic.name} says that its images are rectified. If the "
            "file does describe these images, set rectified to false.",
            parameters=["camera", "rectified"],
        )
    return ImageStream(
        topic=topic.name,
        frame=normalize_frame(config.camera_frame or frame),
        is_rectified=topic.is_rectified if config.rectified is None else config.rectified,
        camera_info_topic=camera_info_topic,
        fixed_camera=None if config.camera is None else read_camera(config.camera),
    )


def _make_depth_stream(
    selector: TopicSelector, color_topic: ImageTopic, color_stream: ImageStream, config: BagImportConfig
) -> ImageStream | None:
    topic = None if config.no_depth else selector.select_depth_topic(config.depth_topic, color_topic)
    if topic is None:
        return None
    words = split_words(topic.name)
    frame = normalize_frame(config.depth_frame or topic.frame)
    has_same_frame = frame in (color_topic.frame, color_stream.frame)
    own_info_topic = config.depth_info_topic or selector.find_camera_info_topic(topic)
    if has_same_frame and own_info_topic is None:
        camera_info_topic = color_stream.camera_info_topic
    else:
        camera_info_topic = selector.select_camera_info_topic(config.depth_info_topic, topic, "depth_info_topic")
        # Two cameras whose image headers name no frame must not pass for one.
        frame = frame or selector.camera_infos[camera_info_topic].frame
        has_same_frame = frame in (color_topic.frame, color_stream.frame)
    # Registered depth has the geometry of the color images, unless both names state theirs.
    is_stated = topic.is_rectified or "raw" in words
    is_overridden = color_stream.is_rectified != color_topic.is_rectified
    follows_color = has_same_frame and (is_overridden or not is_stated)
    is_rectified = color_stream.is_rectified if follows_color else topic.is_rectified
    # A calibration file also describes the depth that is registered to its camera's raw images.
    file_camera = color_stream.fixed_camera if has_same_frame and not is_rectified else None
    if (
        file_camera
        and camera_info_topic
        and selector.camera_infos[camera_info_topic].size in (file_camera.size, (0, 0))
    ):
        camera_info_topic = None
    if camera_info_topic is None and file_camera is None:
        raise UserError(
            f"{topic.name} is rectified and has no CameraInfo topic. Set depth_info_topic or no_depth.",
            parameters=["depth_info_topic", "no_depth"],
        )
    return ImageStream(
        topic=topic.name,
        frame=color_stream.frame if has_same_frame else frame,
        is_rectified=is_rectified,
        camera_info_topic=camera_info_topic,
        fixed_camera=None if camera_info_topic else file_camera,
    )


def _subsample_entries(entries: list[ImageEntry], interval_seconds: float) -> list[ImageEntry]:
    min_interval = (1 - _INTERVAL_TOLERANCE) * interval_seconds * NANOSECONDS_PER_SECOND
    selected_entries = entries[:1]
    for entry in entries[1:]:
        if entry.time.stamp - selected_entries[-1].time.stamp >= min_interval:
            selected_entries.append(entry)
    return selected_entries


def _locate_entries(
    locator: CameraLocator, stream: ImageStream, entries: list[ImageEntry], config: BagImportConfig
) -> tuple[str | None, list[Pose | None]]:
    """Return the world frame, or None if there are no camera poses, and each entry's pose in it."""
    requested_frame = normalize_frame(config.world_frame) if config.world_frame else None
    world_frames = [] if config.no_tf else locator.list_world_frames(requested_frame)
    if not world_frames:
        if config.views > 1 or (config.camera_frame and not config.no_tf):
            raise UserError(
                f'views above 1 and camera_frame need camera poses, and tf gives none for the frame "{stream.frame}".',
                parameters=["views", "camera_frame"],
            )
        return None, [None] * len(entries)
    if config.camera_frame is None:
        locator.check_optical_frame()
    # A map's origin can be far away. A frame below it may move, which matters only if views are fused.
    for world_frame in world_frames if config.views == 1 else world_frames[:1]:
        poses = locator.locate_images(world_frame, entries)
        if is_within_scene_limit(poses):
            _check_poses(poses, world_frame, stream, config.views)
            return world_frame, poses
    raise UserError(
        f"the camera is over {MAX_SCENE_LENGTH:g} m from the origin of {world_frames[0]}. Set world_frame to a nearer "
        "frame in which the parts are static, or set no_tf.",
        parameters=["world_frame", "no_tf"],
    )


def _check_poses(poses: list[Pose | None], world_frame: str, stream: ImageStream, view_count: int) -> None:
    valid_poses = [pose for pose in poses if pose is not None]
    if not valid_poses:
        raise UserError(
            f"tf has no pose of {stream.frame} in {world_frame} at any stamp of {stream.topic}, the first of which is "
            f"{format_stamp(stream.entries[0].time.stamp)}. Their clocks may differ. If tf is only sparse, raise "
            "max_tf_gap. Otherwise set another world_frame, or no_tf.",
            parameters=["max_tf_gap", "world_frame", "no_tf"],
        )
    if view_count > 1 and all(is_pose_close(pose, valid_poses[0], *_STATIC_CAMERA_TOLERANCE) for pose in valid_poses):
        raise UserError(
            f"views is {view_count}, but according to tf, {stream.frame} does not move in {world_frame}. Set views to "
            "1, or set world_frame to a frame in which the parts are static and the camera moves.",
            parameters=["views", "world_frame"],
        )


def _attach_depth(
    views: list[PlannedView], locator: CameraLocator, stream: ImageStream, max_offset_seconds: float
) -> list[PlannedView]:
    locator.check_depth_frame(stream)
    stamps = [entry.time.stamp for entry in stream.entries]
    paired_views = []
    for view in views:
        time = view.color_entry.time
        index = bisect_left(stamps, time.stamp)
        offsets = {entry: abs(entry.time.stamp - time.stamp) for entry in stream.entries[max(0, index - 1) : index + 1]}
        entry = min(offsets, key=offsets.__getitem__, default=None)
        is_near = entry is not None and offsets[entry] <= max_offset_seconds * NANOSECONDS_PER_SECOND
        pose = locator.locate_depth_camera(stream, time) if is_near else None
        paired_views.append(view if pose is None else view._replace(depth_entry=entry, color_from_depth=pose))
    if all(view.depth_entry is None for view in paired_views):
        raise UserError(
            f"no image of {stream.topic} has a stamp within {max_offset_seconds:g} s of a color image, and a transform "
            "to it. Raise max_depth_offset if the scene is static, or set no_depth.",
            parameters=["max_depth_offset", "no_depth"],
        )
    return paired_views
