"""Selection of a bag's color, depth, calibration and tf topics, by the conventions of `image_pipeline`."""

import re
from dataclasses import dataclass

from activepose.capture.rosbag.camera_info import CameraInfo
from activepose.capture.rosbag.depth_decoding import DEPTH_SCALAR_TYPES
from activepose.capture.rosbag.image_decoding import get_encoding, is_compressed
from activepose.capture.rosbag.reader import BagReader, Message, normalize_frame, normalize_topic
from activepose.errors import UserError

_IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_CAMERA_INFO_TYPES = ("sensor_msgs/msg/CameraInfo",)
_TF_TYPES = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")
_TRANSPORT_SUFFIX_PATTERN = re.compile(r"/(compressed|compressedDepth)$")
_RECTIFIED_WORDS = {"rect", "rectified", "undistorted"}


@dataclass(frozen=True)
class ImageTopic:
    """An image topic, as its first message describes it.

    Attributes:
        name: The topic.
        frame: The header's frame, which may be empty.
        is_color: Whether it is a candidate for the color images.
        is_depth: Whether its encoding can hold depth.
        description: The message count, encoding and frame, for listings.
    """

    name: str
    frame: str
    is_color: bool
    is_depth: bool
    description: str

    @property
    def is_rectified(self) -> bool:
        """Whether the name says so. RealSense's `image_rect_raw` is rectified."""
        return not _RECTIFIED_WORDS.isdisjoint(split_words(self.name))


def split_words(name: str) -> set[str]:
    """Return the lower-case words of a topic or frame name."""
    return set(re.findall(r"[a-z0-9]+", name.lower()))


class TopicSelector:
    """Selects topics where there is one candidate, and otherwise lists the candidates in a `UserError`.

    Args:
        reader: The open bag.

    Attributes:
        camera_infos: The first message of each `CameraInfo` topic.
    """

    def __init__(self, reader: BagReader) -> None:
        self._reader = reader
        self._image_topics = {
            name: _describe_image_topic(name, reader.read_first_message(name), reader.message_counts[name])
            for name in reader.list_topics(_IMAGE_TYPES)
        }
        self.camera_infos = {
            name: CameraInfo.from_message(reader.read_first_message(name))
            for name in reader.list_topics(_CAMERA_INFO_TYPES)
        }

    def select_color_topic(self, requested_name: str | None) -> ImageTopic:
        """Return the topic `requested_name`, or with None the only color topic."""
        if requested_name is not None:
            return self._get_image_topic(requested_name, "image_topic")
        candidates = [topic for topic in self._image_topics.values() if topic.is_color]
        if not candidates:
            listing = "".join(f"\n  {name}: {type_name}" for name, type_name in self._reader.message_types.items())
            raise UserError(f"{self._reader.path} has no color image topic. Its topics:{listing or ' none.'}")
        if len(candidates) > 1:
            raise self._make_error("has several image topics. Set image_topic to one of", candidates, "image_topic")
        return candidates[0]

    def select_depth_topic(self, requested_name: str | None, color_topic: ImageTopic) -> ImageTopic | None:
        """Return the topic `requested_name`, or with None the only depth topic, if there is one."""
        if requested_name is not None:
            return self._get_image_topic(requested_name, "depth_topic")
        candidates = [topic for topic in self._image_topics.values() if topic.is_depth and topic != color_topic]
        # Infrared, disparity and confidence images have the same encodings, so the name must confirm it.
        named_candidates = [topic for topic in candidates if _has_depth_name(topic.name)]
        if len(named_candidates) == 1:
            return named_candidates[0]
        if candidates:
            problem = "has no single depth topic. Set no_depth, or set depth_topic to one of"
            raise self._make_error(problem, candidates, "depth_topic", "no_depth")
        return None

    def find_camera_info_topic(self, image_topic: ImageTopic) -> str | None:
        """Return the `camera_info` topic in the namespace of `image_topic`, if there is one."""
        base_name = _TRANSPORT_SUFFIX_PATTERN.sub("", image_topic.name)
        names = (f"{base_name}/camera_info", f"{base_name.rpartition('/')[0]}/camera_info")
        return next((name for name in names if name in self.camera_infos), None)

    def select_camera_info_topic(self, requested_name: str | None, image_topic: ImageTopic, parameter: str) -> str:
        """Select the calibration of `image_topic`: the requested one, its sibling, or the only one with its frame.

        Args:
            requested_name: The topic that the caller named, or None.
            image_topic: The images.
            parameter: The name of the caller's parameter, for error messages.
        """
        name = normalize_topic(requested_name) if requested_name else self.find_camera_info_topic(image_topic)
        candidates = [
            topic for topic, camera_info in self.camera_infos.items() if camera_info.frame == image_topic.frame
        ]
        if name is None and len(candidates) == 1:
            return candidates[0]
        if name in self.camera_infos:
            return name
        problem = f"no CameraInfo topic {name}" if name else f"no CameraInfo topic that belongs to {image_topic.name}"
        alternative = "set no_depth" if image_topic.is_depth else "give a calibration file as camera"
        listing = "".join(
            f"\n  {topic}: {camera_info.size[0]}x{camera_info.size[1]}, frame {camera_info.frame}"
            for topic, camera_info in self.camera_infos.items()
        )
        hint = (
            f"Either {alternative}, or set {parameter} to one of:{listing}"
            if listing
            else f"To continue, {alternative}."
        )
        raise UserError(
            f"{self._reader.path} has {problem}. {hint}",
            parameters=["no_depth" if image_topic.is_depth else "camera", *([parameter] if listing else [])],
        )

    def select_tf_topics(self, image_topic: ImageTopic) -> list[str]:
        """Return the dynamic and static tf topics. Robots in different namespaces may use the same frame names."""
        topics = self._reader.list_topics(_TF_TYPES)
        standard_topics = [topic for topic in topics if topic.rpartition("/")[2] in ("tf", "tf_static")]
        namespaces = {topic: topic.rpartition("/")[0] + "/" for topic in standard_topics}
        if len(set(namespaces.values()) - {"/"}) <= 1:
            return standard_topics
        return [topic for topic, namespace in namespaces.items() if image_topic.name.startswith(namespace)]

    def _get_image_topic(self, name: str, parameter: str) -> ImageTopic:
        topic = self._image_topics.get(normalize_topic(name))
        if topic is None:
            problem = f"has no image topic {name}. Set {parameter} to one of"
            raise self._make_error(problem, list(self._image_topics.values()), parameter)
        return topic

    def _make_error(self, problem: str, candidates: list[ImageTopic], *parameters: str) -> UserError:
        listing = "".join(f"\n  {topic.name}: {topic.description}" for topic in candidates)
        return UserError(f"{self._reader.path} {problem}:{listing or ' none.'}", parameters=parameters)


def _has_depth_name(name: str) -> bool:
    return "depth" in name.lower() and split_words(name).isdisjoint({"confidence", "disparity", "ir"})


def _describe_image_topic(name: str, message: Message, message_count: int) -> ImageTopic:
    encoding = get_encoding(message)
    pixel_format = message.format if is_compressed(message) else f"{message.width}x{message.height} {message.encoding}"
    if encoding == "mono16":
        is_depth = _has_depth_name(name)
    elif encoding in ("png", ""):  # A bare codec name does not state the encoding.
        is_depth = "depth" in split_words(name) and split_words(name).isdisjoint({"color", "rgb"})
    else:
        is_depth = encoding in DEPTH_SCALAR_TYPES
    is_depth = is_depth or "compressedDepth" in pixel_format
    frame = normalize_frame(message.header.frame_id)
    return ImageTopic(
        name=name,
        frame=frame,
        is_color=not is_depth,
        is_depth=is_depth,
        description=f"{message_count:,} messages, {pixel_format}, frame {frame or 'unset'}",
    )
