"""Time `import-bag` on MCAP bags that repeat the frames of a BOP directory, with depth and 100 Hz of tf."""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from activepose.dataset.bop.reader import BopImage, iter_bop_groups

TYPESTORE = get_typestore(Stores.ROS2_JAZZY)
TF_PERIOD_NANOSECONDS = 10**7
TF_MESSAGES_PER_IMAGE = 3
JOINT_COUNT = 6
DISTINCT_FRAME_COUNT = 4


def make_message(type_name: str, *values: object) -> object:
    return TYPESTORE.types[type_name.replace("/", "/msg/")](*values)


def make_header(stamp: int, frame: str) -> object:
    return make_message("std_msgs/Header", make_message("builtin_interfaces/Time", *divmod(stamp, 10**9)), frame)


def make_tf_message(stamp: int) -> object:
    translation = make_message("geometry_msgs/Vector3", 0.1 * np.sin(stamp / 1e9), 0.0, 0.1)
    rotation = make_message("geometry_msgs/Quaternion", 0.0, 0.0, 0.0, 1.0)
    transform = make_message("geometry_msgs/Transform", translation, rotation)
    frames = [*(f"link_{index}" for index in range(JOINT_COUNT)), "optical"]
    transforms = [
        make_message("geometry_msgs/TransformStamped", make_header(stamp, parent), child, transform)
        for parent, child in itertools.pairwise(frames)
    ]
    return make_message("tf2_msgs/TFMessage", transforms)


def make_camera_messages(stamp: int, image: BopImage, is_compressed: bool) -> dict[str, object]:
    header = make_header(stamp, "optical")
    camera = image.observed.camera
    size = (camera.height, camera.width)
    matrices = (np.zeros(5), camera.K.ravel(), np.eye(3).ravel(), (camera.K @ np.eye(3, 4)).ravel())
    roi = make_message("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
    depth = np.rint(1000 * image.sensor_depth).astype("<u2").view(np.uint8).ravel()
    if is_compressed:
        jpeg = cv2.imencode(".jpg", image.colour[..., ::-1])[1].ravel()
        color = make_message("sensor_msgs/CompressedImage", header, "jpeg", jpeg)
    else:
        color = make_message("sensor_msgs/Image", header, *size, "rgb8", 0, 3 * camera.width, image.colour.ravel())
    return {
        "/camera/image_raw": color,
        "/camera/camera_info": make_message("sensor_msgs/CameraInfo", header, *size, "plumb_bob", *matrices, 0, 0, roi),
        "/camera/depth/image_raw": make_message(
            "sensor_msgs/Image", header, *size, "16UC1", 0, 2 * camera.width, depth
        ),
    }


def write_bag(path: Path, images: list[BopImage], image_count: int, is_compressed: bool) -> None:
    connections = {}
    with Writer(path, version=9, storage_plugin=StoragePlugin.MCAP) as writer:
        for index in range(image_count * TF_MESSAGES_PER_IMAGE):
            stamp = 10**18 + index * TF_PERIOD_NANOSECONDS
            messages = {"/tf": make_tf_message(stamp)}
            if index % TF_MESSAGES_PER_IMAGE == 0:
                image = images[index // TF_MESSAGES_PER_IMAGE % len(images)]
                messages |= make_camera_messages(stamp + TF_PERIOD_NANOSECONDS // 2, image, is_compressed)
            for topic, message in messages.items():
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=TYPESTORE)
                writer.write(connections[topic], stamp, TYPESTORE.serialize_cdr(message, message.__msgtype__))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bop", type=Path, help="a BOP directory with depth")
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 130, 390], help="images in each bag")
    arguments = parser.parse_args()
    images = [group[0] for group in itertools.islice(iter_bop_groups(arguments.bop, 1), DISTINCT_FRAME_COUNT)]
    print("color  images  wall s  CPU s  peak MB")
    for is_compressed, image_count in itertools.product((True, False), arguments.counts):
        with tempfile.TemporaryDirectory() as directory:
            write_bag(Path(directory, "bag"), images, image_count, is_compressed)
            command = [sys.executable, "-m", "activepose", "import-bag", f"{directory}/bag", "-o", f"{directory}/data"]
            start_time = time.perf_counter()
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            wall_seconds = time.perf_counter() - start_time
        if status:
            sys.exit(f"import-bag failed with wait status {status}")
        print(
            f"{'JPEG' if is_compressed else 'rgb8':5}  {image_count:6}  {wall_seconds:6.1f}  "
            f"{usage.ru_utime + usage.ru_stime:5.1f}  {usage.ru_maxrss / 1024:7.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
