"""The second pass over a bag: decode the planned images, and encode them as dataset records."""

from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

import numpy as np

from activepose.capture.drivers.depth_registration import register_depth
from activepose.capture.rosbag.config import BagImportConfig
from activepose.capture.rosbag.depth_decoding import decode_depth_image
from activepose.capture.rosbag.image_decoding import ImageDecodingError, decode_color_image, is_compressed
from activepose.capture.rosbag.planning import ImportPlan, PlannedView
from activepose.capture.rosbag.reader import NANOSECONDS_PER_SECOND, Message, format_stamp
from activepose.capture.rosbag.streams import ImageEntry, ImageStream
from activepose.dataset.bop.reader import CAMERA_POSE_NOISE
from activepose.dataset.real_images import encode_lossless_image
from activepose.dataset.records import COLUMN_DTYPES, ImageRecord, encode_measured_depth, encode_view
from activepose.errors import UserError
from activepose.geometry.cameras import Camera
from activepose.geometry.depth_images import DepthImage
from activepose.geometry.poses import Array, is_pose_close
from activepose.scenes.observed import Observed
from activepose.scenes.schema import CAMERA

# Depth is already registered if its camera is this near to the color camera, in meters and radians.
_REGISTERED_POSE_TOLERANCE = (1e-6, 1e-6)


class ViewEncoder:
    """Encodes the views of a plan. An image whose data is invalid is skipped, as cameras do publish such frames.

    Args:
        bag_path: The bag, for error messages.
        plan: What to import.
        config: The settings.

    Attributes:
        image_count: The number of images that have been encoded.
        depth_count: How many of them have depth.
        color_errors: A description of each color image that was skipped.
        depth_errors: A description of each depth image that was skipped.
    """

    def __init__(self, bag_path: Path, plan: ImportPlan, config: BagImportConfig) -> None:
        self._bag_path = bag_path
        self._plan = plan
        self._config = config
        self.image_count = 0
        self.depth_count = 0
        self.color_errors: list[str] = []
        self.depth_errors: list[str] = []

    def get_camera(self, stream: ImageStream, entry: ImageEntry) -> Camera:
        """Return the camera of one image.

        Raises:
            UserError: If its calibration is absent, invalid or unsupported.
        """
        try:
            return stream.get_camera(entry.time.stamp)
        except UserError as error:
            raise self._make_calibration_error(stream, f"{stream.camera_info_topic}: {error}") from None

    def iter_records(
        self, color_messages: Iterator[Message], depth_messages: Iterator[Message]
    ) -> Iterator[ImageRecord | None]:
        """Yield the record of each planned view, or None if it is skipped.

        Args:
            color_messages: One for each planned view.
            depth_messages: One for each planned view that has a depth entry.

        Raises:
            UserError: If an image contradicts its calibration, or no image of a topic can be decoded.
        """
        for view, color_message in zip(self._plan.views, color_messages, strict=True):
            yield self._encode_view(view, color_message, None if view.depth_entry is None else next(depth_messages))
        if not self.image_count:
            raise UserError(f"{self._bag_path}: no image can be decoded. {self.color_errors[0]}.")
        if self.depth_errors and not self.depth_count:
            raise UserError(
                f"{self._bag_path}: no depth image can be decoded. {self.depth_errors[0]}. Set another depth_topic, "
                "or no_depth.",
                parameters=["depth_topic", "no_depth"],
            )

    def _encode_view(self, view: PlannedView, color_message: Message, depth_message: Message) -> ImageRecord | None:
        stream = self._plan.color_stream
        stamp = view.color_entry.time.stamp
        try:
            rgb = decode_color_image(color_message, self._config.encoding)
        except ImageDecodingError as error:
            self.color_errors.append(f"{stream.topic} at {format_stamp(stamp)}: {error}")
            return None
        camera = self._get_matching_camera(stream, view.color_entry, rgb)
        observed = Observed(
            transform=f"view_{self.image_count % self._config.views + 1}",
            camera_name=CAMERA,
            camera=camera,
            world_from_camera=np.eye(4) if view.world_from_camera is None else view.world_from_camera,
            world_from_frame={},
            mount_sigma=(0.0, 0.0),
            move_sigma=CAMERA_POSE_NOISE.sigma if self._config.views > 1 else (0.0, 0.0),
        )
        record = encode_lossless_image(rgb, color_message.data if is_compressed(color_message) else None)
        record |= encode_view(observed)
        record["origin"] = np.array([divmod(stamp, NANOSECONDS_PER_SECOND)], COLUMN_DTYPES["origin"])
        self.image_count += 1
        if depth_message is not None:
            record |= self._encode_depth(view, depth_message, camera)
        return record

    def _encode_depth(self, view: PlannedView, message: Message, color_camera: Camera) -> ImageRecord:
        stream = self._plan.depth_stream
        assert stream is not None and view.depth_entry is not None and view.color_from_depth is not None
        try:
            depth = decode_depth_image(message, self._config.depth_scale)
        except ImageDecodingError as error:
            self.depth_errors.append(f"{stream.topic} at {format_stamp(view.depth_entry.time.stamp)}: {error}")
            return {}
        camera = self._get_matching_camera(stream, view.depth_entry, depth.values)
        is_colocated = is_pose_close(view.color_from_depth, np.eye(4), *_REGISTERED_POSE_TOLERANCE)
        if not (is_colocated and _are_cameras_equal(camera, color_camera)):
            depth = DepthImage(register_depth(depth.meters, camera, color_camera, view.color_from_depth))
        self.depth_count += 1
        return encode_measured_depth(depth)

    def _get_matching_camera(self, stream: ImageStream, entry: ImageEntry, pixels: Array) -> Camera:
        camera = self.get_camera(stream, entry)
        height, width = pixels.shape[:2]
        if (width, height) != camera.size:
            raise self._make_calibration_error(
                stream,
                f"{stream.topic} is {width}x{height} at {format_stamp(entry.time.stamp)}, but "
                f"{stream.camera_info_topic or self._config.camera} describes {camera.width}x{camera.height} images",
            )
        return camera

    def _make_calibration_error(self, stream: ImageStream, problem: str) -> UserError:
        if stream is self._plan.color_stream:
            hint = "Give the calibration of these images as camera or camera_info_topic"
            parameters = ["camera", "camera_info_topic"]
        else:
            hint = "Set depth_info_topic to the calibration of the depth images, or set no_depth"
            parameters = ["depth_info_topic", "no_depth"]
        return UserError(f"{self._bag_path}: {problem}. {hint}.", parameters=parameters)


def _are_cameras_equal(camera_a: Camera, camera_b: Camera) -> bool:
    """Compare to single precision, through which some drivers copy a calibration."""
    values_a, values_b = (np.hstack(astuple(camera)) for camera in (camera_a, camera_b))
    return values_a.shape == values_b.shape and np.allclose(values_a, values_b, rtol=1e-6)
