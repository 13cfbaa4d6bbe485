"""The poses of a bag's cameras: in the world frame, and of the depth camera in the color camera's frame."""

import logging
import math
from collections.abc import Collection

import numpy as np

from activepose.capture.rosbag.camera_info import CameraInfo
from activepose.capture.rosbag.streams import ImageEntry, ImageStream
from activepose.capture.rosbag.topics import split_words
from activepose.capture.rosbag.transforms import MessageTime, TransformTree
from activepose.errors import UserError
from activepose.geometry.poses import Pose, compute_pose_difference, invert_pose, is_pose_close, make_pose
from activepose.scenes.fields import MAX_SCENE_LENGTH

# REP 103: a body frame has x forward, y left and z up. Its optical frame has z forward, x right and y down.
_BODY_FROM_OPTICAL = make_pose([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])
_OPTICAL_FRAME_TOLERANCE = (0.1, 0.1)  # meters and radians
_MAX_RECTIFICATION_ANGLE = math.radians(0.2)  # The uncertainty that is assumed for every camera pose.
_FIRST_CAMERA_WORDS = {"left", "infra1"}
_SECOND_CAMERA_WORDS = {"right", "infra2"}

logger = logging.getLogger(__name__)


class CameraLocator:
    """Looks up camera poses.

    Args:
        tree: The bag's transforms.
        camera_infos: The calibration of every camera in the bag.
        color_stream: The indexed color images, of which there is at least one.
    """

    def __init__(self, tree: TransformTree, camera_infos: Collection[CameraInfo], color_stream: ImageStream) -> None:
        self._tree = tree
        self._color_stream = color_stream
        self._first_time = color_stream.entries[0].time
        self._first_camera_frames = {info.frame for info in camera_infos if not info.stereo_offset.any()}

    def list_world_frames(self, requested_frame: str | None) -> list[str]:
        """List the candidates for the world frame.

        Args:
            requested_frame: The frame that the caller named, or None.

        Returns:
            `requested_frame`, or else the ancestors of the camera's frame from the root down. The list is empty if
            that frame has no parent.

        Raises:
            UserError: If `requested_frame` is not connected to the camera's frame, or that is not an optical frame.
        """
        camera_frame = self._color_stream.frame
        ancestors = self._tree.list_ancestors(camera_frame, self._first_time)
        if requested_frame is not None and not self._are_frames_connected(requested_frame, camera_frame):
            raise UserError(
                f'tf does not connect world_frame "{requested_frame}" to the camera\'s frame "{camera_frame}". '
                f"Its frames are: {', '.join(sorted(self._tree.frames)) or 'none'}.",
                parameters=["world_frame", "camera_frame"],
            )
        return [requested_frame] if requested_frame else ancestors[:0:-1]

    def check_optical_frame(self) -> None:
        """Reject a body frame in the image headers, which simulators often publish, if tf has its optical frame.

        Raises:
            UserError: If the color stream's frame is such a frame.
        """
        frame = self._color_stream.frame
        if "optical" in frame.lower():
            return
        for candidate in sorted(name for name in self._tree.frames if "optical" in name.lower()):
            pose = self._tree.lookup_pose(frame, candidate, self._first_time)
            if pose is not None and is_pose_close(pose, _BODY_FROM_OPTICAL, *_OPTICAL_FRAME_TOLERANCE):
                raise UserError(
                    f"{self._color_stream.topic} has the frame {frame}, whose x axis points forward according to tf. "
                    f"Set camera_frame to the optical frame, such as {candidate}.",
                    parameters=["camera_frame"],
                )
        if frame.endswith("_link"):
            logger.warning("%s is read as an optical frame, with z forward, x right and y down.", frame)

    def locate_images(self, world_frame: str, entries: list[ImageEntry]) -> list[Pose | None]:
        """Return the (4, 4) `world_from_camera` of each color image, or None where tf has no value at its stamp."""
        camera_info = self._color_stream.get_camera_info(self._first_time.stamp)
        angle = 0.0 if camera_info is None else compute_pose_difference(camera_info.rectified_from_raw, np.eye(4))[1]
        if angle > _MAX_RECTIFICATION_ANGLE:
            logger.warning(
                "The raw and rectified cameras differ by %.1f degrees. %s is read as the frame of the imported images.",
                math.degrees(angle),
                self._color_stream.frame,
            )
        poses = []
        for entry in entries:
            pose = self._tree.lookup_pose(world_frame, self._color_stream.frame, entry.time)
            poses.append(None if pose is None else pose @ self._get_stereo_pose(self._color_stream, entry.time))
        return poses

    def check_depth_frame(self, depth_stream: ImageStream) -> None:
        """Raise `UserError` unless the depth camera's frame is the color camera's, or tf connects them."""
        if not self._are_frames_connected(self._color_stream.frame, depth_stream.frame):
            raise UserError(
                f"{depth_stream.topic} is in the frame {depth_stream.frame}, which tf does not connect to "
                f"{self._color_stream.frame}, so it cannot be registered to the color images. If it is already "
                "registered, set depth_frame to the latter. Otherwise record /tf_static, or set no_depth.",
                parameters=["depth_frame", "no_depth"],
            )

    def locate_depth_camera(self, depth_stream: ImageStream, time: MessageTime) -> Pose | None:
        """Return the (4, 4) `color_from_depth` at `time`, or None if tf has no value then."""
        between_frames = self._tree.lookup_pose(self._color_stream.frame, depth_stream.frame, time)
        if between_frames is None:
            return None
        frame_poses = []
        for stream in (self._color_stream, depth_stream):
            pose = self._get_stereo_pose(stream, time)
            camera_info = stream.get_camera_info(time.stamp)
            if camera_info and not stream.is_rectified and depth_stream.frame == self._color_stream.frame:
                pose = pose @ camera_info.rectified_from_raw  # The raw and the rectified camera share one frame name.
            frame_poses.append(pose)
        return invert_pose(frame_poses[0]) @ between_frames @ frame_poses[1]

    def _are_frames_connected(self, frame_a: str, frame_b: str) -> bool:
        root_a, root_b = (self._tree.list_ancestors(frame, self._first_time)[-1] for frame in (frame_a, frame_b))
        return root_a == root_b

    def _get_stereo_pose(self, stream: ImageStream, time: MessageTime) -> Pose:
        """Return the camera's pose in its stream's frame.

        By the message definition, the second camera of a stereo pair has the first one's frame, and its offset is in
        `P`. Many drivers give it its own frame and still fill in that offset.
        """
        camera_info = stream.get_camera_info(time.stamp)
        if camera_info is None:
            return np.eye(4)
        words = split_words(stream.frame)
        is_first_frame = stream.frame in self._first_camera_frames or bool(words & _FIRST_CAMERA_WORDS)
        is_second_frame = bool(self._first_camera_frames or words & _SECOND_CAMERA_WORDS)
        return np.eye(4) if is_second_frame and not is_first_frame else make_pose(translation=camera_info.stereo_offset)


def is_within_scene_limit(poses: list[Pose | None]) -> bool:
    """Return whether every (4, 4) pose is near enough to the origin for a model to accept it."""
    return all(pose is None or np.abs(pose[:3, 3]).max() <= MAX_SCENE_LENGTH for pose in poses)
