"""The first pass over a bag: each image's time, the calibrations and the transforms, without any pixels."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from activepose.capture.rosbag.camera_info import CameraInfo, build_camera
from activepose.capture.rosbag.reader import (
    NANOSECONDS_PER_SECOND,
    BagMessage,
    BagReader,
    get_stamp,
    normalize_frame,
)
from activepose.capture.rosbag.transforms import MessageTime, TransformTree
from activepose.errors import UserError
from activepose.geometry.cameras import Camera

_MAX_REORDERING_NANOSECONDS = NANOSECONDS_PER_SECOND  # A longer step backward is a reset of the clock.
_TF_MARGIN_NANOSECONDS = 5 * NANOSECONDS_PER_SECOND  # An image can be recorded long after its transforms.


class ImageEntry(NamedTuple):
    """One image message.

    Attributes:
        message_index: Its index in its topic.
        time: Its stamp and receive time.
    """

    message_index: int
    time: MessageTime


@dataclass(eq=False)
class ImageStream:
    """An image topic with its calibration. `index_bag` fills in the last four attributes.

    Attributes:
        topic: The image topic.
        frame: The optical frame.
        is_rectified: Whether the images are rectified.
        camera_info_topic: The calibration's topic, or None if `fixed_camera` replaces it.
        fixed_camera: The camera of every image, or None.
        entries: The images in the time range, sorted by stamp.
        unstamped_count: How many of them have a header stamp of 0.
        camera_infos: The calibration, and each later change of it.
        camera_info_stamps: The stamp of each of `camera_infos`.
    """

    topic: str
    frame: str
    is_rectified: bool
    camera_info_topic: str | None
    fixed_camera: Camera | None = None
    entries: list[ImageEntry] = field(default_factory=list)
    unstamped_count: int = 0
    camera_infos: list[CameraInfo] = field(default_factory=list)
    camera_info_stamps: list[int] = field(default_factory=list)

    def get_camera_info(self, stamp: int) -> CameraInfo | None:
        """Return the latest calibration at `stamp`, the first for an earlier image, or None for a fixed camera."""
        if not self.camera_infos:
            return None
        return self.camera_infos[max(0, bisect_right(self.camera_info_stamps, stamp) - 1)]

    def get_camera(self, stamp: int) -> Camera:
        """Return the camera of the image at `stamp`.

        Raises:
            UserError: As `build_camera` does.
        """
        if self.fixed_camera is not None:
            return self.fixed_camera
        return build_camera(self.get_camera_info(stamp), self.is_rectified)


def index_bag(
    reader: BagReader,
    streams: Sequence[ImageStream],
    tf_topics: Sequence[str],
    tree: TransformTree,
    start_seconds: float,
    end_seconds: float,
) -> None:
    """Read the bag once, and fill in `streams` and `tree`.

    Args:
        reader: The open bag.
        streams: The color stream, and the depth stream if there is one.
        tf_topics: The topics to add to `tree`.
        tree: An empty tree.
        start_seconds: Images that were received earlier, counted from the bag's start, are omitted.
        end_seconds: Images that were received later are omitted. It may be infinite.

    Raises:
        UserError: If the bag is corrupt, or a stream's clock is reset or its frame changes within the time range.
    """
    start_time = start_seconds * NANOSECONDS_PER_SECOND
    end_time = end_seconds * NANOSECONDS_PER_SECOND
    indexers = [_StreamIndexer(reader, stream) for stream in streams]
    camera_info_topics = [stream.camera_info_topic for stream in streams if stream.camera_info_topic]
    is_clock_current = True
    for bag_message in reader.iter_messages({*tf_topics, *camera_info_topics, *(stream.topic for stream in streams)}):
        elapsed_time = bag_message.receive_time - reader.start_time
        if bag_message.topic in tf_topics:
            is_static = bag_message.topic.endswith("/tf_static")
            is_near_range = start_time - _TF_MARGIN_NANOSECONDS <= elapsed_time <= end_time + _TF_MARGIN_NANOSECONDS
            if is_static or (is_near_range and is_clock_current):
                tree.add_message(bag_message.message, bag_message.receive_time, is_static)
        elif bag_message.topic == streams[0].topic and indexers[0].is_clock_reset(bag_message):
            # The transforms on the other side of a reset can have the same stamps as those in the time range.
            if streams[0].entries:
                is_clock_current = False
            else:
                tree.clear_dynamic_transforms()
        for indexer in indexers:
            if bag_message.topic == indexer.stream.topic:
                indexer.add_image(bag_message, is_in_range=start_time <= elapsed_time <= end_time)
            elif bag_message.topic == indexer.stream.camera_info_topic:
                indexer.add_camera_info(bag_message)
    for stream in streams:
        stream.entries.sort(key=lambda entry: entry.time.stamp)


class _StreamIndexer:
    def __init__(self, reader: BagReader, stream: ImageStream) -> None:
        self.stream = stream
        self._reader = reader
        self._message_count = 0
        self._previous_stamp = 0
        self._header_frame = ""

    def is_clock_reset(self, bag_message: BagMessage) -> bool:
        stamp = get_stamp(bag_message.message, bag_message.receive_time)
        return stamp < self._previous_stamp - _MAX_REORDERING_NANOSECONDS

    def add_image(self, bag_message: BagMessage, is_in_range: bool) -> None:
        stamp = get_stamp(bag_message.message, bag_message.receive_time)
        if is_in_range and self.stream.entries and self.is_clock_reset(bag_message):
            step_seconds = (self._previous_stamp - stamp) / NANOSECONDS_PER_SECOND
            raise self._make_error(bag_message, f"its stamps jump back by {step_seconds:.1f} s")
        self._message_count += 1
        self._previous_stamp = stamp
        if not is_in_range:
            return
        header = bag_message.message.header
        frame = normalize_frame(header.frame_id)
        if self.stream.entries and frame != self._header_frame:
            raise self._make_error(bag_message, f"its frame changes from {self._header_frame} to {frame}")
        self._header_frame = frame
        self.stream.unstamped_count += stamp != 0 and header.stamp.sec == header.stamp.nanosec == 0
        time = MessageTime(stamp=stamp, receive_time=bag_message.receive_time)
        self.stream.entries.append(ImageEntry(message_index=self._message_count - 1, time=time))

    def add_camera_info(self, bag_message: BagMessage) -> None:
        camera_info = CameraInfo.from_message(bag_message.message)
        if camera_info not in self.stream.camera_infos[-1:]:
            self.stream.camera_infos.append(camera_info)
            self.stream.camera_info_stamps.append(get_stamp(bag_message.message, bag_message.receive_time))

    def _make_error(self, bag_message: BagMessage, problem: str) -> UserError:
        seconds = (bag_message.receive_time - self._reader.start_time) / NANOSECONDS_PER_SECOND
        return UserError(
            f"{self._reader.path}: {self.stream.topic}: {problem}, {seconds:.3f} s into the bag. Set start or end to "
            "import the images on one side of that time.",
            parameters=["start", "end"],
        )
