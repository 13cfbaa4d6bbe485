"""The RealSense driver's depth, on recordings of a librealsense software device."""

import time
from contextlib import closing

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from activepose.capture.drivers import cameras
from activepose.capture.drivers.cameras import RealSenseCamera
from activepose.errors import JobError

rs = pytest.importorskip("pyrealsense2", exc_type=ImportError)

DEPTH_UNITS = 0.0001
COLOR_SIZE = (128, 96)
COLOR_FOCAL_LENGTH = 120
COLOR_DISTORTION = [-0.1, 0.05, 0, 0, 0]
DEPTH_SIZE = (112, 64)
DEPTH_FOCAL_LENGTH = 56
ROTATION = Rotation.from_rotvec((0.02, -0.01, 0.005)).as_matrix()  # From the depth frame to the color frame.
TRANSLATION = np.array((0.03, 0.001, -0.005))
PLANE = np.array((0.3, -0.2, 2.0))  # Its points p in the color frame satisfy PLANE @ p = 1.


def compute_rays(size, focal_length, distortion):
    K = np.array([[focal_length, 0, size[0] / 2], [0, focal_length, size[1] / 2], [0, 0, 1]])
    pixels = np.indices(size, float).T
    rays = cv2.undistortPoints(pixels.reshape(-1, 1, 2), K, np.array(distortion, float)).reshape(pixels.shape)
    return np.dstack([rays, np.ones(rays.shape[:2])])


def add_stream(sensor, stream_type, pixel_format, bytes_per_pixel, size, focal_length, distortion):
    intrinsics = rs.intrinsics()
    intrinsics.width, intrinsics.height = size
    intrinsics.fx = intrinsics.fy = focal_length
    intrinsics.ppx, intrinsics.ppy = np.divide(size, 2)
    intrinsics.model = rs.distortion.brown_conrady
    intrinsics.coeffs = distortion
    stream = rs.video_stream()
    stream.type = stream_type
    stream.fmt = pixel_format
    stream.width, stream.height = size
    stream.fps = 30
    stream.bpp = stream.uid = bytes_per_pixel
    stream.intrinsics = intrinsics
    return sensor.add_video_stream(stream)


def send_frame(sensor, profile, pixels, frame_number):
    frame = rs.software_video_frame()
    frame.pixels = pixels
    frame.bpp = pixels.strides[1]
    frame.stride = pixels.strides[0]
    frame.timestamp = 33.0 * frame_number
    frame.frame_number = frame_number
    frame.depth_units = DEPTH_UNITS
    frame.profile = profile.as_video_stream_profile()
    sensor.on_video_frame(frame)


def write_recording(path, depth_frame_count=30):
    """Record 30 color frames, and the depth of `PLANE` with the first `depth_frame_count` of them."""
    device = rs.software_device()
    color_sensor = device.add_sensor("RGB Camera")
    depth_sensor = device.add_sensor("Stereo Module")
    depth_sensor.add_read_only_option(rs.option.depth_units, DEPTH_UNITS)
    color = add_stream(
        color_sensor, rs.stream.color, rs.format.rgb8, 3, COLOR_SIZE, COLOR_FOCAL_LENGTH, COLOR_DISTORTION
    )
    depth = add_stream(depth_sensor, rs.stream.depth, rs.format.z16, 2, DEPTH_SIZE, DEPTH_FOCAL_LENGTH, [0] * 5)
    extrinsics = rs.extrinsics()
    extrinsics.rotation = ROTATION.ravel(order="F").tolist()
    extrinsics.translation = TRANSLATION.tolist()
    depth.register_extrinsics_to(color, extrinsics)
    assert rs.rs2_transform_point_to_point(extrinsics, [0, 0, 1]) == pytest.approx(ROTATION[:, 2] + TRANSLATION)
    z = (1 - PLANE @ TRANSLATION) / (compute_rays(DEPTH_SIZE, DEPTH_FOCAL_LENGTH, [0] * 5) @ ROTATION.T @ PLANE)

    recorder = rs.recorder(str(path), device)
    for sensor, profile in ((color_sensor, color), (depth_sensor, depth)):
        sensor.open(profile)
        sensor.start(rs.frame_queue(50))
    for frame_number in range(1, 31):
        send_frame(color_sensor, color, np.full((*COLOR_SIZE[::-1], 3), frame_number, np.uint8), frame_number)
        if frame_number <= depth_frame_count:
            send_frame(depth_sensor, depth, np.rint(z / DEPTH_UNITS).astype(np.uint16, order="C"), frame_number)
        time.sleep(0.02)
    for sensor in (color_sensor, depth_sensor):
        sensor.stop()
        sensor.close()
    del recorder  # Finalizes the file.
    return str(path)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return write_recording(tmp_path_factory.mktemp("realsense") / "rgbd.db3")


def test_depth_is_z_in_the_color_frame_at_each_distorted_pixel(recording):
    with closing(RealSenseCamera(recording, COLOR_SIZE)) as device:
        depth = device.capture_frame().depth.meters

    errors = depth - 1 / (compute_rays(COLOR_SIZE, COLOR_FOCAL_LENGTH, COLOR_DISTORTION) @ PLANE)
    assert (depth > 0).mean() > 0.999
    assert abs(errors[depth > 0].mean()) < 0.0003
    assert np.abs(errors[depth > 0]).max() < 0.003  # The plane changes by about this much across a depth pixel.


def test_depth_stream_can_be_disabled(recording):
    with closing(RealSenseCamera(recording, COLOR_SIZE, depth=False)) as device:
        assert device.capture_frame().depth is None


def test_stalled_depth_is_not_paired_with_new_color_images(tmp_path, monkeypatch):
    monkeypatch.setattr(cameras, "FRAME_TIMEOUT_SECONDS", 2.0)
    path = write_recording(tmp_path / "stalled.db3", depth_frame_count=1)
    with closing(RealSenseCamera(path, COLOR_SIZE)) as device, pytest.raises(JobError, match="frozen"):
        device.capture_frame()
