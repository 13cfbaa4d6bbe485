"""The camera drivers with the real OpenCV and RealSense libraries, on a loopback stream and on a recording."""

import re
import socket
import threading
import time
from collections import deque
from contextlib import closing, suppress

import cv2
import numpy as np
import pytest

from activepose.capture.cell import load_cell
from activepose.capture.drivers import cameras
from activepose.capture.drivers.cameras import OpenCvCamera, RealSenseCamera
from activepose.capture.hardware import open_hardware
from activepose.capture.image_grabber import ImageGrabber
from activepose.capture.robots import Robot
from activepose.errors import JobError, UserError
from activepose.geometry.poses import make_pose
from activepose.scenes.fields import Intrinsics
from activepose.scenes.storage import make_stored_scene


class MjpegServer:
    """Streams noisy images whose red channel is `red_level`, with `delayed_frame_count` frames in transit."""

    def __init__(self, delayed_frame_count=1):
        self._frames = deque(maxlen=delayed_frame_count)
        self.red_level = 40
        self.is_updating = True
        self.is_sending = True
        self._server = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._server.getsockname()[1]}/stream.mjpg"
        threading.Thread(target=self._serve_stream, daemon=True).start()

    def _serve_stream(self):
        rng = np.random.default_rng(0)
        with self._server, self._server.accept()[0] as connection, suppress(OSError):
            connection.recv(4096)
            connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n")
            while self.is_sending:
                if self.is_updating:
                    bgr_image = rng.normal((20, 20, self.red_level), 4, (48, 64, 3)).astype(np.uint8)
                    self._frames.append(cv2.imencode(".jpg", bgr_image)[1].tobytes())
                jpeg = self._frames[0]
                time.sleep(0.02)
                header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                connection.sendall(header.encode() + jpeg + b"\r\n")


@pytest.fixture
def server():
    return MjpegServer()


@pytest.fixture
def stream_camera(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with closing(OpenCvCamera(server.url, None, latency_seconds=0)) as camera:
        yield camera


def test_image_is_never_a_stale_frame(server, stream_camera):
    for red_level in (80, 200, 120):
        time.sleep(0.3)  # Frames queue up, as they do while the arm moves.
        server.red_level = red_level
        mean_color = stream_camera.picture().mean(axis=(0, 1))
        assert np.abs(mean_color - (red_level, 20, 20)).max() < 5


@pytest.mark.parametrize(("flag", "message"), [("is_updating", "has not changed"), ("is_sending", "stopped sending")])
def test_frozen_or_disconnected_camera_raises_job_error(server, stream_camera, monkeypatch, flag, message):
    stream_camera.picture()
    monkeypatch.setattr(cameras, "FRAME_TIMEOUT_SECONDS", 1.0)
    setattr(server, flag, False)
    time.sleep(0.2)
    with pytest.raises(JobError, match=message):
        stream_camera.picture()


def test_error_names_source_that_cannot_be_opened(tmp_path):
    with pytest.raises(UserError, match="video9"):
        OpenCvCamera(str(tmp_path / "video9"), None)


class SlidingRobot(Robot):
    """An arm whose x position, in millimeters, is the stream's red level."""

    def __init__(self, server):
        self._server = server

    def pose(self):
        return make_pose(translation=(self._server.red_level / 1000, 0, 0))

    def move_to(self, base_from_tool):
        self._server.red_level = round(1000 * base_from_tool[0, 3])

    def stop(self):
        pass


@pytest.mark.slow
def test_stream_that_lags_beyond_assumed_latency_gives_image_of_settled_pose(write_cell_file, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(cameras, "NETWORK_LATENCY_SECONDS", 0.0)
    server = MjpegServer(delayed_frame_count=30)  # 0.6 s
    changes = {
        "cell.camera": {"kind": "opencv", "source": server.url},
        "camera.intrinsics": Intrinsics(width=64, height=48, fx=60, fy=60, cx=32, cy=24),
    }
    cell = load_cell(write_cell_file(**changes))
    with open_hardware(cell, SlidingRobot(server)) as (robot, camera, _):
        grabber = ImageGrabber(cell, camera)
        camera.picture()
        for red_level in (200, 100):
            robot.move_to(make_pose(translation=(red_level / 1000, 0, 0)))
            frame, base_from_flange = grabber.grab_frame(robot, "view")
            image = frame.rgb
            assert image[..., 0].mean() == pytest.approx(1000 * base_from_flange[0, 3], abs=5)


def test_usb_serial_number_is_read_from_sysfs(stream_camera, tmp_path, monkeypatch):
    assert stream_camera.read_serial_number() is None
    (tmp_path / "usb/interface").mkdir(parents=True)
    (tmp_path / "usb/serial").write_text("00AB12\n")
    (tmp_path / "video2").mkdir()
    (tmp_path / "video2/device").symlink_to(tmp_path / "usb/interface")
    monkeypatch.setattr(cameras, "VIDEO_SYSFS_DIRECTORY", tmp_path)
    monkeypatch.setattr(stream_camera, "_source", 2)
    assert stream_camera.read_serial_number() == "00AB12"


@pytest.mark.slow
@pytest.mark.parametrize(
    "url", ["rtsp://admin:hunter2@{}/live", "http://{}/video?user=admin&pwd=hunter2@hunter2", "http://{}/%d/hunter2"]
)
def test_password_is_not_printed_when_stream_cannot_be_opened(cli, write_cell_file, tmp_path, monkeypatch, url):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENCV_LOG_LEVEL", "DEBUG")
    monkeypatch.setenv("OPENCV_VIDEOIO_DEBUG", "1")
    with socket.socket() as unused_socket:  # Bound but not listening, so a connection is refused.
        unused_socket.bind(("127.0.0.1", 0))
        source = url.format(f"127.0.0.1:{unused_socket.getsockname()[1]}")
        path = write_cell_file(**{"cell.camera": {"kind": "opencv", "source": source}})
        result = cli("capture", path, "-o", tmp_path / "data")
    assert result.returncode == 2
    assert "cell.camera.source: OpenCV cannot open" in result.stderr
    assert "hunter2" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    "section",
    [
        "rtsp://admin:hunter2@127.0.0.1/live",
        "{kind: opencv, source: ['rtsp://admin:hunter2@127.0.0.1/live']}",
        "{kind: opencv, source: rtsp://admin:a,hunter2@127.0.0.1/live}",
        "{kind: opencv, rtsp://admin:hunter2@127.0.0.1/live}",
        "{kind: 'rtsp://admin:hunter2@127.0.0.1/live'}",
    ],
)
def test_password_is_not_printed_for_invalid_camera_section(write_cell_file, section):
    path = write_cell_file(**{"cell.camera": {"kind": "PLACEHOLDER"}})
    path.write_text(re.sub(r"\s+kind: PLACEHOLDER", f" {section}", path.read_text()))
    with pytest.raises(UserError, match=r"cell\.camera") as error, open_hardware(load_cell(path)):
        pass
    assert "hunter2" not in str(error.value)


def test_password_is_not_stored(write_cell_file):
    cell = load_cell(write_cell_file(**{"cell.camera": {"kind": "opencv", "source": "rtsp://a:hunter2@127.0.0.1"}}))
    assert "hunter2" not in make_stored_scene(cell.scene).model_dump_json() + repr(cell.spec)


def write_realsense_recording(rs, path, intrinsics):
    """Record 30 frames of 64x48 pixels, with a red channel of 200 and a blue channel of 0."""
    stream = rs.video_stream()
    stream.type = rs.stream.color
    stream.fmt = rs.format.rgb8
    stream.width = 64
    stream.height = 48
    stream.fps = 30
    stream.bpp = 3
    stream.uid = 1
    stream.intrinsics = intrinsics
    device = rs.software_device()
    sensor = device.add_sensor("RGB Camera")
    profile = sensor.add_video_stream(stream)
    recorder = rs.recorder(str(path), device)
    sensor.open(profile)
    sensor.start(rs.frame_queue(50))
    for frame_number in range(1, 31):
        frame = rs.software_video_frame()
        frame.pixels = np.full((48, 64, 3), (200, frame_number, 0), np.uint8)
        frame.bpp = 3
        frame.stride = 192
        frame.timestamp = 33.0 * frame_number
        frame.frame_number = frame_number
        frame.profile = profile.as_video_stream_profile()
        sensor.on_video_frame(frame)
        time.sleep(0.02)
    sensor.stop()
    sensor.close()
    del recorder  # Finalizes the file.


def test_realsense_recording_provides_intrinsics_and_rgb(tmp_path):
    rs = pytest.importorskip("pyrealsense2", exc_type=ImportError)
    recorded_intrinsics = rs.intrinsics()
    for name, value in {"width": 64, "height": 48, "fx": 61, "fy": 60, "ppx": 32.5, "ppy": 23.25}.items():
        setattr(recorded_intrinsics, name, value)
    recorded_intrinsics.model = rs.distortion.inverse_brown_conrady
    recorded_intrinsics.coeffs = [0.125, -0.0625, 0.002, -0.001, 0.01]
    path = tmp_path / "color.db3"
    write_realsense_recording(rs, path, recorded_intrinsics)

    with closing(RealSenseCamera(str(path), (64, 48))) as device:
        camera = device.intrinsics()
        image = device.picture()
        depth = device.capture_frame().depth

    assert image.shape == (48, 64, 3)
    assert depth is None
    assert image[0, 0, ::2].tolist() == [200, 0]
    for pixel in ((3, 4), (60, 40), (30, 2)):
        point = np.array([rs.rs2_deproject_pixel_to_point(recorded_intrinsics, pixel, 1.0)])
        projected_pixel, _ = cv2.projectPoints(point, np.zeros(3), np.zeros(3), camera.K, np.array(camera.distortion))
        assert np.allclose(projected_pixel, pixel, atol=0.05)
