"""A writer of small bags, in each storage format."""

from functools import cache
from itertools import count

import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

EPOCH_SECONDS = 1_700_000_000


@cache
def load_typestore(is_ros1):
    typestore = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_JAZZY)
    if is_ros1:
        typestore.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))
    return typestore


def to_nanoseconds(seconds):
    return EPOCH_SECONDS * 10**9 + round(seconds * 1e9)


class BagBuilder:
    """Collects messages. Times are seconds from `EPOCH_SECONDS`, and `delay` separates receive time from stamp."""

    WIDTH = 64
    HEIGHT = 48
    K = np.array([[60.0, 0, 31], [0, 62, 24], [0, 0, 1]])

    def __init__(self, path, storage):
        self._path = path.with_suffix(".bag") if storage == "ros1" else path
        self._storage = storage
        self._is_ros1 = storage == "ros1"
        self._typestore = load_typestore(self._is_ros1)
        self._messages = []

    def add_image(
        self, seconds, pixels=None, encoding="rgb8", *, topic="/cam/image_raw", frame="optical", delay=0.0, **fields
    ):
        pixels = np.zeros((self.HEIGHT, self.WIDTH, 3), np.uint8) if pixels is None else pixels
        data = np.frombuffer(pixels.tobytes(), np.uint8)
        defaults = {
            "height": len(pixels),
            "width": pixels.shape[1],
            "is_bigendian": 0,
            "step": len(data) // len(pixels),
        }
        header = self._make_header(seconds, frame)
        message = self._make("sensor_msgs/Image", header=header, encoding=encoding, data=data, **defaults | fields)
        self._messages.append((to_nanoseconds((seconds or 0) + delay), topic, message))

    def add_compressed_image(self, seconds, data, format_name, *, topic="/cam/image_raw/compressed", frame="optical"):
        header = self._make_header(seconds, frame)
        data = np.frombuffer(data, np.uint8)
        message = self._make("sensor_msgs/CompressedImage", header=header, format=format_name, data=data)
        self._messages.append((to_nanoseconds(seconds), topic, message))

    def add_camera_info(self, seconds=0, *, topic="/cam/camera_info", frame="optical", roi=(0, 0, 0, 0), **fields):
        K = fields.pop("K", self.K)
        matrices = {"D": np.zeros(5), "K": K, "R": np.eye(3), "P": np.column_stack([K, np.zeros(3)])}
        for name, default in matrices.items():
            fields[name if self._is_ros1 else name.lower()] = np.array(fields.pop(name, default), float).ravel()
        defaults = {
            "width": self.WIDTH,
            "height": self.HEIGHT,
            "distortion_model": "plumb_bob",
            "binning_x": 0,
            "binning_y": 0,
        }
        roi_fields = dict(zip(("x_offset", "y_offset", "width", "height"), roi, strict=True))
        message = self._make(
            "sensor_msgs/CameraInfo",
            header=self._make_header(seconds, frame),
            roi=self._make("sensor_msgs/RegionOfInterest", do_rectify=False, **roi_fields),
            **defaults | fields,
        )
        self._messages.append((to_nanoseconds(seconds), topic, message))

    def add_transform(self, seconds, parent, child, parent_from_child, *, topic="/tf", delay=0.0, quaternion_sign=1):
        quaternion = quaternion_sign * Rotation.from_matrix(parent_from_child[:3, :3]).as_quat()
        transform = self._make(
            "geometry_msgs/Transform",
            translation=self._make("geometry_msgs/Vector3", *parent_from_child[:3, 3]),
            rotation=self._make("geometry_msgs/Quaternion", *quaternion),
        )
        stamped = self._make("geometry_msgs/TransformStamped", self._make_header(seconds, parent), child, transform)
        self._messages.append((to_nanoseconds(seconds + delay), topic, self._make("tf2_msgs/TFMessage", [stamped])))

    def write_bag(self):
        if self._is_ros1:
            writer = rosbag1.Writer(self._path)
        else:
            writer = rosbag2.Writer(self._path, version=9, storage_plugin=rosbag2.StoragePlugin[self._storage.upper()])
        serialize = self._typestore.serialize_ros1 if self._is_ros1 else self._typestore.serialize_cdr
        connections = {}
        with writer:
            for receive_time, topic, message in sorted(self._messages, key=lambda entry: entry[0]):
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=self._typestore)
                writer.write(connections[topic], receive_time, serialize(message, message.__msgtype__))
        return self._path

    def _make(self, type_name, *values, **fields):
        return self._typestore.types[type_name.replace("/", "/msg/")](*values, **fields)

    def _make_header(self, seconds, frame):
        stamp = self._make("builtin_interfaces/Time", *divmod(0 if seconds is None else to_nanoseconds(seconds), 10**9))
        return self._make("std_msgs/Header", stamp=stamp, frame_id=frame, **({"seq": 0} if self._is_ros1 else {}))


@pytest.fixture
def create_bag(tmp_path):
    """Return a function that takes "ros1", "sqlite3" or "mcap", and returns an empty `BagBuilder`."""
    indices = count()
    return lambda storage="mcap": BagBuilder(tmp_path / f"bag_{next(indices)}", storage)


@pytest.fixture
def bag(create_bag):
    return create_bag()


@pytest.fixture
def import_dataset(tmp_path):
    """Return a function that imports a bag's path with the keywords of `import_bag`, and opens the dataset."""
    from activepose.capture.rosbag.importing import import_bag
    from activepose.dataset.reader import Dataset

    indices = count()

    def import_and_open(path, **options):
        output_directory = tmp_path / f"data_{next(indices)}"
        import_bag(path, output_directory, **options)
        return Dataset(output_directory)

    return import_and_open
