"""Camera drivers for OpenCV sources and Intel RealSense."""

import os
import sys
import threading
import time
from abc import abstractmethod
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from activepose.capture.cameras import CameraFrame, Device
from activepose.capture.drivers.depth_registration import register_depth
from activepose.capture.drivers.stream_latency import LatencyGuard
from activepose.errors import JobError, UserError
from activepose.geometry.cameras import Camera
from activepose.geometry.depth_images import DepthImage
from activepose.geometry.poses import Array, Pose, make_pose
from activepose.io.descriptors import STDERR_DESCRIPTOR, discard_output
from activepose.io.realsense_distortion import convert_realsense_distortion
from activepose.redaction import redact_credentials

# The longest wait for a changed frame. A compressed stream of a static scene can repeat for a second or two.
FRAME_TIMEOUT_SECONDS = 5.0
_WARM_UP_FRAME_COUNT = 20  # Lets auto-exposure converge.
# When an image is requested, the next frame may be in transit already, and the one after it partly exposed.
_FRESH_FRAME_OFFSET = 3
# The latency that is assumed for an OpenCV source until a longer one is observed.
DEVICE_LATENCY_SECONDS = 1.0
NETWORK_LATENCY_SECONDS = 3.0
VIDEO_SYSFS_DIRECTORY = Path("/sys/class/video4linux")
_FFMPEG_QUIET_LOG_LEVEL = "-8"  # AV_LOG_QUIET


class StreamingCamera(Device):
    """A free-running camera. A thread reads it continuously, because a driver's queue would hold stale frames.

    Args:
        name: The camera's name in error messages.
        latency_seconds: The worst delay between an exposure and its frame's arrival.
    """

    def __init__(self, name: str, latency_seconds: float) -> None:
        self._name = name
        self._latency_seconds = latency_seconds
        self._state_changed = threading.Condition()
        self._is_closing = False
        self._frame_count = 0
        self._latest_frame = CameraFrame(np.empty(0, np.uint8))
        self._error_message: str | None = None
        self._reader_thread = threading.Thread(target=self._read_frames, daemon=True)
        self._reader_thread.start()

    @abstractmethod
    def _read_frame(self) -> CameraFrame:
        """Block until the next frame, and return it. Raise RuntimeError if the stream has ended."""

    @abstractmethod
    def _release_device(self) -> None:
        """Release the device. Called on the reader thread."""

    def picture(self) -> Array:
        return self._wait_for_fresh_frame().rgb

    def _wait_for_fresh_frame(self) -> CameraFrame:
        time.sleep(self._latency_seconds)
        return self._wait_for_frames(_FRESH_FRAME_OFFSET)

    def _wait_for_frames(self, new_frame_count: int) -> CameraFrame:
        with self._state_changed:
            required_frame_count = max(self._frame_count + new_frame_count, _WARM_UP_FRAME_COUNT)
            while self._frame_count < required_frame_count:
                if self._error_message is not None or not self._state_changed.wait(FRAME_TIMEOUT_SECONDS):
                    cause = self._error_message or f"its image has not changed for {FRAME_TIMEOUT_SECONDS:g} s"
                    raise JobError(f"The camera {self._name} has frozen: {cause}. Check its cable and the lighting.")
            return self._latest_frame

    def close(self) -> None:
        self._is_closing = True
        self._reader_thread.join(FRAME_TIMEOUT_SECONDS)

    def _read_frames(self) -> None:
        try:
            while not self._is_closing:
                frame = self._read_frame()
                if np.array_equal(frame.rgb, self._latest_frame.rgb):
                    continue  # Sensor noise makes every live frame unique, so this one is a repeat.
                with self._state_changed:
                    self._frame_count += 1
                    self._latest_frame = frame
                    self._state_changed.notify_all()
        except (RuntimeError, cv2.error) as error:
            with self._state_changed:
                self._error_message = redact_credentials(str(error))
                self._state_changed.notify_all()
        finally:
            self._release_device()


class OpenCvCamera(StreamingCamera):
    """A `cv2.VideoCapture` source.

    Args:
        source: A device index, a device path or a stream URL.
        size: The (width, height) to request, or None for the device's default.
        latency_seconds: The worst delay of a frame. With None, a `LatencyGuard` selects each frame, since OpenCV
            reports no exposure time for most sources.

    Raises:
        UserError: If the source cannot be opened.
    """

    def __init__(self, source: int | str, size: tuple[int, int] | None, latency_seconds: float | None = None) -> None:
        self._source = source
        # A URL or a GStreamer pipeline may hold a password anywhere, so it is neither quoted nor logged.
        is_local = isinstance(source, int) or source.startswith("/dev/") or set(source).isdisjoint(":@=")
        name = str(source) if is_local else "at that address"
        if not is_local:
            os.environ["OPENCV_FFMPEG_LOGLEVEL"] = _FFMPEG_QUIET_LOG_LEVEL
            cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        with nullcontext() if is_local else discard_output(STDERR_DESCRIPTOR):
            self._capture = cv2.VideoCapture(source)
        if not self._capture.isOpened():
            raise UserError(
                f"cell.camera.source: OpenCV cannot open the camera {name}. "
                "Check that it exists and is not in use, and any user name and password."
            )
        if size:
            self._capture.set(cv2.CAP_PROP_FRAME_WIDTH, size[0])
            self._capture.set(cv2.CAP_PROP_FRAME_HEIGHT, size[1])
        self._capture.set(cv2.CAP_PROP_AUTOFOCUS, 0)  # Refocusing changes the focal length.
        self._latency_guard = None
        if latency_seconds is None:
            assumed_latency_seconds = DEVICE_LATENCY_SECONDS if is_local else NETWORK_LATENCY_SECONDS
            self._latency_guard = LatencyGuard(lambda: self._wait_for_frames(1).rgb, assumed_latency_seconds)
        super().__init__(name, latency_seconds or 0.0)

    def picture(self) -> Array:
        return self._latency_guard.read_current_frame(None) if self._latency_guard else super().picture()

    def capture_after_move(self, base_from_flange: Pose) -> Array:
        return self._latency_guard.read_current_frame(base_from_flange) if self._latency_guard else super().picture()

    def read_serial_number(self) -> str | None:
        """Return the USB serial number of a Video4Linux device, or None for any other source."""
        source = self._source
        try:
            node_name = f"video{source}" if isinstance(source, int) else Path(source).resolve(strict=True).name
            # `device` links to the USB interface, whose parent is the USB device.
            return (VIDEO_SYSFS_DIRECTORY / node_name / "device/../serial").read_text().strip() or None
        except OSError, ValueError:
            return None

    def _read_frame(self) -> CameraFrame:
        success, bgr_frame = self._capture.read()
        if not success:
            raise RuntimeError("it has stopped sending")
        return CameraFrame(cv2.cvtColor(bgr_frame, cv2.COLOR_BGR2RGB))

    def _release_device(self) -> None:
        self._capture.release()


class RealSenseCamera(StreamingCamera):
    """The color stream of a RealSense, with its depth stream if it has one.

    Args:
        source: A serial number, the path of a recording, or None for the first connected camera.
        size: The (width, height) to request; by default 640x480.
        latency_seconds: An additional wait for each image. The pipeline itself queues only one frame.
        depth: Whether to start the depth stream.

    Raises:
        UserError: If pyrealsense2 cannot be imported, or no device provides the stream.
    """

    def __init__(
        self,
        source: int | str | None,
        size: tuple[int, int] | None,
        latency_seconds: float | None = None,
        *,
        depth: bool = True,
    ) -> None:
        try:
            import pyrealsense2 as rs
        except ImportError as error:
            raise UserError(
                f"A RealSense needs pyrealsense2 and libusb ({error}). "
                f"Run: {sys.executable} -m pip install 'activepose[robot]' && sudo apt-get install libusb-1.0-0"
            ) from None
        width, height = size or (640, 480)
        try:
            config = rs.config()
            self._pipeline = rs.pipeline()
            if source is not None and str(source).isalnum():
                config.enable_device(str(source))
            elif source is not None:
                config.enable_device_from_file(str(source))
            config.enable_stream(rs.stream.color, width, height, rs.format.rgb8, 0)  # 0 accepts any frame rate.
            if depth:
                config.enable_stream(rs.stream.depth, 0, 0, rs.format.z16, 0)
                if not config.can_resolve(self._pipeline):
                    config.disable_stream(rs.stream.depth)
                    depth = False
            pipeline_profile = self._pipeline.start(config)
            color_profile = pipeline_profile.get_stream(rs.stream.color)
            self._color_camera = _read_realsense_intrinsics(color_profile)
            self._depth_camera = None
            if depth:
                depth_profile = pipeline_profile.get_stream(rs.stream.depth)
                self._depth_camera = _read_realsense_intrinsics(depth_profile)
                extrinsics = depth_profile.get_extrinsics_to(color_profile)
                rotation = np.reshape(extrinsics.rotation, (3, 3), order="F")
                self._color_from_depth = make_pose(rotation, extrinsics.translation)
        except RuntimeError as error:
            cause = redact_credentials(str(error))
            raise UserError(
                f"cell.camera: no RealSense provides that stream: {cause}. Check source and size."
            ) from None
        device = pipeline_profile.get_device()
        serial_key = rs.camera_info.serial_number
        self._serial_number: str | None = device.get_info(serial_key) if device.supports(serial_key) else None
        self._depth_frame_number = None
        super().__init__("RealSense", latency_seconds or 0.0)

    def read_serial_number(self) -> str | None:
        return self._serial_number

    def intrinsics(self) -> Camera | None:
        """Return the factory intrinsics, or None if OpenCV's model cannot represent their distortion."""
        return self._color_camera

    def capture_frame(self, base_from_flange: Pose | None = None) -> CameraFrame:
        """Return one frameset, with its depth registered by the factory calibration."""
        frame = self._wait_for_fresh_frame()
        if frame.depth is None or self._depth_camera is None or self._color_camera is None:
            return CameraFrame(frame.rgb)
        # `rs.align` is not used: it leaves z in the depth camera's frame, and dilates the foreground.
        depth = register_depth(frame.depth.meters, self._depth_camera, self._color_camera, self._color_from_depth)
        return CameraFrame(frame.rgb, DepthImage(depth))

    def _read_frame(self) -> CameraFrame:
        """Return the next frameset, with its depth not yet registered."""
        frames = self._pipeline.wait_for_frames(int(1000 * FRAME_TIMEOUT_SECONDS))
        rgb = np.array(frames.get_color_frame().get_data())
        if self._depth_camera is None:
            return CameraFrame(rgb)
        depth_frame = frames.get_depth_frame()
        if depth_frame.frame_number == self._depth_frame_number:
            return self._latest_frame  # The pipeline fills a frameset with a stalled stream's last frame.
        self._depth_frame_number = depth_frame.frame_number
        return CameraFrame(rgb, DepthImage(np.array(depth_frame.get_data()), depth_frame.get_units()))

    def _release_device(self) -> None:
        self._pipeline.stop()


def _read_realsense_intrinsics(stream_profile: Any) -> Camera | None:
    """Return a stream's factory intrinsics, or None if OpenCV's model cannot represent their distortion."""
    intrinsics = stream_profile.as_video_stream_profile().get_intrinsics()
    camera = Camera(
        width=intrinsics.width,
        height=intrinsics.height,
        fx=intrinsics.fx,
        fy=intrinsics.fy,
        cx=intrinsics.ppx,
        cy=intrinsics.ppy,
        distortion=tuple(intrinsics.coeffs),
    )
    try:
        return convert_realsense_distortion(camera, intrinsics.model.name)
    except ValueError:
        return None
