"""Access to the messages of a ROS 1 bag, or of a ROS 2 bag in SQLite or MCAP."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Connection, MessageDefinition, MessageDefinitionFormat
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from activepose.errors import UserError

NANOSECONDS_PER_SECOND = 10**9
_ROS1_SUFFIXES = (".bag", ".active")
_ROS2_SUFFIXES = (".db3", ".mcap")
_METADATA_FILENAME = "metadata.yaml"

type Message = Any  # `rosbags` generates each message class from its definition.


class BagMessage(NamedTuple):
    """A deserialized message.

    Attributes:
        topic: The topic, with one leading slash.
        receive_time: When the recorder received the message, in nanoseconds.
        message: The message's fields.
    """

    topic: str
    receive_time: int
    message: Message


def normalize_topic(topic: str) -> str:
    """Return `topic` with one leading slash and no trailing one. ROS 1 bags store names as they were typed."""
    return "/" + topic.strip("/")


def normalize_frame(frame_id: str) -> str:
    """Return `frame_id` without the leading slash of tf1, which tf2 ignores."""
    return frame_id.strip().lstrip("/")


def get_stamp(message: Message, receive_time: int) -> int:
    """Return the header stamp of `message` in nanoseconds, or `receive_time` if the publisher left it at 0.

    A simulation's clock starts at 0, so the stamp is kept if `receive_time` is within a second of it.
    """
    stamp = message.header.stamp.sec * NANOSECONDS_PER_SECOND + message.header.stamp.nanosec
    return receive_time if stamp == 0 and receive_time > NANOSECONDS_PER_SECOND else stamp


def format_stamp(stamp: int) -> str:
    """Format nanoseconds as seconds with nine decimals."""
    seconds, nanoseconds = divmod(stamp, NANOSECONDS_PER_SECOND)
    return f"{seconds}.{nanoseconds:09d}"


class _UriSafePath(Path):
    """`rosbags` formats a path into an SQLite URI without escaping it, which fails if it has "#", "?" or "%"."""

    def __format__(self, format_spec: str) -> str:
        return quote(bytes(self))


class BagReader(ExitStack):
    """An open bag. Use it as a context manager, and iterate over one sequence of messages at a time.

    Args:
        path: A .bag, .db3 or .mcap file, or a ROS 2 bag's directory or metadata.yaml.

    Attributes:
        path: The bag's file or directory.
        start_time: The earliest receive time, in nanoseconds.
        message_types: By topic, such as "sensor_msgs/msg/Image". Topics with no messages are omitted.
        message_counts: By topic.

    Raises:
        UserError: If `path` is not a bag, or is truncated or corrupt.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path.parent if path.name == _METADATA_FILENAME else path
        _check_bag_path(self.path)
        self._is_ros1 = self.path.is_file() and self.path.suffix.lower() in _ROS1_SUFFIXES
        with self._report_read_errors():
            self._reader = rosbag1.Reader(self.path) if self._is_ros1 else rosbag2.Reader(_UriSafePath(self.path))
            self._reader.open()
        self.callback(self._reader.close)
        self.start_time = self._reader.start_time
        self._connections = [connection for connection in self._reader.connections if connection.msgcount]
        self.message_types: dict[str, str] = {}
        self.message_counts: Counter[str] = Counter()
        for connection in self._connections:
            self.message_types[normalize_topic(connection.topic)] = connection.msgtype
            self.message_counts[normalize_topic(connection.topic)] += connection.msgcount

    def list_topics(self, message_types: Collection[str]) -> list[str]:
        """Return the sorted topics that have one of `message_types`."""
        return sorted(topic for topic, message_type in self.message_types.items() if message_type in message_types)

    def iter_messages(self, topics: Collection[str]) -> Iterator[BagMessage]:
        """Yield the messages of `topics` in order of receive time.

        Raises:
            UserError: If the bag is corrupt.
        """
        connections = [connection for connection in self._connections if normalize_topic(connection.topic) in topics]
        if not connections:  # To `rosbags`, an empty list means every connection.
            return
        with self._report_read_errors():
            for connection, receive_time, data in self._reader.messages(connections):
                message = self._deserialize_message(connection, data)
                yield BagMessage(topic=normalize_topic(connection.topic), receive_time=receive_time, message=message)

    def read_first_message(self, topic: str) -> Message:
        """Read the earliest message of `topic`.

        Raises:
            UserError: If the bag is corrupt.
        """
        return next(self.iter_messages_at(topic, [0]))

    def iter_messages_at(self, topic: str, indices: Sequence[int]) -> Iterator[Message]:
        """Yield selected messages in one pass. A message is buffered only while a later entry of `indices` needs it.

        Args:
            topic: The topic.
            indices: Indices into the topic's messages, in nearly increasing order. They may repeat.

        Raises:
            UserError: If the bag is corrupt.
        """
        remaining_counts = Counter(indices)
        buffered_messages: dict[int, Message] = {}
        indexed_messages = enumerate(self.iter_messages([topic]))
        for index in indices:
            while index not in buffered_messages:
                next_index, bag_message = next(indexed_messages, (-1, None))
                if bag_message is None:
                    raise UserError(f"{self.path}: message {index} of {topic} is missing. {self._repair_hint}")
                if remaining_counts[next_index]:
                    buffered_messages[next_index] = bag_message.message
            remaining_counts[index] -= 1
            yield buffered_messages[index] if remaining_counts[index] else buffered_messages.pop(index)

    def _deserialize_message(self, connection: Connection, data: bytes) -> Message:
        typestore = _build_typestore(connection.msgtype, connection.msgdef)
        deserialize = typestore.deserialize_ros1 if self._is_ros1 else typestore.deserialize_cdr
        return deserialize(data, connection.msgtype)

    @property
    def _repair_hint(self) -> str:
        tools = "`rosbag reindex`" if self._is_ros1 else "`mcap recover` or SQLite's `.recover`, and `ros2 bag reindex`"
        return f"If the recording was interrupted, repair a copy with {tools}."

    @contextmanager
    def _report_read_errors(self) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            raise
        except Exception as error:  # Corrupt data raises the exceptions of several parsers and decompressors.
            cause = str(error).rstrip(".") or type(error).__name__
            raise UserError(f"{self.path} is truncated, corrupt or not a bag: {cause}. {self._repair_hint}") from None


def _check_bag_path(path: Path) -> None:
    if not path.exists():
        raise UserError(f"{path}: no such bag. Check the path.")
    if path.is_dir():
        if not (path / _METADATA_FILENAME).exists():
            suffixes = (*_ROS1_SUFFIXES, *_ROS2_SUFFIXES)
            filenames = sorted(child.name for child in path.iterdir() if child.suffix in suffixes)
            hint = f"Give one of its files: {', '.join(filenames)}" if filenames else "Check the path"
            raise UserError(f"{path} has no {_METADATA_FILENAME}, so it is not a complete ROS 2 bag. {hint}.")
    elif path.suffix.lower() not in _ROS1_SUFFIXES and path.suffix not in _ROS2_SUFFIXES:
        raise UserError(f"{path} is not a bag. Give a .bag, .db3 or .mcap file, or the directory of a ROS 2 bag.")


@cache
def _build_typestore(message_type: str, definition: MessageDefinition) -> Typestore:
    """Parse one embedded definition, so that those of unrelated topics cannot fail the import.

    Older ROS 2 bags embed none. The standard definitions of images, calibrations and transforms apply to them.
    """
    if definition.format != MessageDefinitionFormat.MSG or not definition.data:
        return get_typestore(Stores.ROS2_HUMBLE)
    typestore = get_typestore(Stores.EMPTY)
    typestore.register(get_types_from_msg(definition.data, message_type))
    return typestore
