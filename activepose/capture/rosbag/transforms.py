"""A bag's tf tree, with lookups at a given time."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from activepose.capture.rosbag.reader import NANOSECONDS_PER_SECOND, Message, get_stamp, normalize_frame
from activepose.geometry.poses import Array, Pose, invert_pose, make_pose

# By default, a gap is interpolated up to this many of a transform's median intervals, within the bounds in seconds.
_MAX_GAP_INTERVALS = 3
_MAX_GAP_BOUNDS_SECONDS = (0.2, 1.0)
_STAMP_TOLERANCE_NANOSECONDS = 1000  # A stamp that has passed through a float64 is rounded by up to 0.12 us.
_QUATERNION_NORM_TOLERANCE = 0.01

type _TransformValues = tuple[float, ...]  # x, y, z in meters, then the quaternion's x, y, z, w


class MessageTime(NamedTuple):
    """The two times of a message, in nanoseconds.

    Attributes:
        stamp: Its header stamp, at which dynamic transforms are interpolated.
        receive_time: When it was recorded, which selects among the values of a republished static transform.
    """

    stamp: int
    receive_time: int


class _StaticTransform:
    """The distinct values of one frame's pose on /tf_static. The first also applies before it was received."""

    def __init__(self) -> None:
        self._receive_times: list[int] = []
        self._samples: list[tuple[str, _TransformValues]] = []

    def add_sample(self, receive_time: int, parent: str, values: _TransformValues) -> None:
        if (parent, values) not in self._samples[-1:]:
            self._receive_times.append(receive_time)
            self._samples.append((parent, values))

    def get_sample(self, receive_time: int) -> tuple[str, Pose | None]:
        parent, values = self._samples[max(0, bisect_right(self._receive_times, receive_time) - 1)]
        return parent, _convert_to_pose(np.array(values))


class _DynamicTransform:
    """One frame's poses on /tf, in compact arrays. Add every sample before the first interpolation."""

    def __init__(self) -> None:
        self._parents: dict[str, int] = {}
        self._parent_indices = array("i")
        self._stamps = array("q")
        self._values = array("d")

    def add_sample(self, stamp: int, parent: str, values: _TransformValues) -> None:
        self._parent_indices.append(self._parents.setdefault(parent, len(self._parents)))
        self._stamps.append(stamp)
        self._values.extend(values)

    def interpolate_sample(self, stamp: int, max_gap_seconds: float | None) -> tuple[str, Pose | None]:
        """Return the parent frame, and the pose in it or None if no pair of samples closely brackets `stamp`."""
        stamps, parent_indices, values = self._sorted_samples
        index = max(0, int(np.searchsorted(stamps, stamp + _STAMP_TOLERANCE_NANOSECONDS, side="right")) - 1)
        parent = list(self._parents)[parent_indices[index]]
        if abs(stamp - stamps[index]) <= _STAMP_TOLERANCE_NANOSECONDS:
            return parent, _convert_to_pose(values[index])
        if not stamps[0] < stamp < stamps[-1] or parent_indices[index] != parent_indices[index + 1]:
            return parent, None
        gap = stamps[index + 1] - stamps[index]
        max_gap = NANOSECONDS_PER_SECOND * (max_gap_seconds or self._default_max_gap_seconds)
        if gap > max_gap + _STAMP_TOLERANCE_NANOSECONDS and not self._is_constant:
            return parent, None
        return parent, _interpolate_poses(values[index], values[index + 1], (stamp - stamps[index]) / gap)

    @cached_property
    def _sorted_samples(self) -> tuple[Array, Array, Array]:
        """The stamps, parent indices and (n, 7) values. As in tf2, a repeated stamp keeps its first sample."""
        stamps, indices = np.unique(self._stamps, return_index=True)
        return stamps, np.asarray(self._parent_indices)[indices], np.asarray(self._values).reshape(-1, 7)[indices]

    @cached_property
    def _default_max_gap_seconds(self) -> float:
        median_interval = np.median(np.diff(self._sorted_samples[0])) / NANOSECONDS_PER_SECOND
        return float(np.clip(_MAX_GAP_INTERVALS * median_interval, *_MAX_GAP_BOUNDS_SECONDS))

    @cached_property
    def _is_constant(self) -> bool:
        """Whether all samples are equal. tf1 republishes static transforms on /tf, at any rate."""
        values = self._sorted_samples[2]
        return bool((values == values[0]).all())


class TransformTree:
    """The transforms of a bag. It never extrapolates. Add every message before the first lookup.

    Args:
        max_gap_seconds: The longest interval between two samples that is interpolated. With None, it depends on
            each transform's rate.

    Attributes:
        frames: Every frame name.
    """

    def __init__(self, max_gap_seconds: float | None = None) -> None:
        self.frames: set[str] = set()
        self._max_gap_seconds = max_gap_seconds
        self._static_transforms: defaultdict[str, _StaticTransform] = defaultdict(_StaticTransform)
        self._dynamic_transforms: defaultdict[str, _DynamicTransform] = defaultdict(_DynamicTransform)

    def add_message(self, message: Message, receive_time: int, is_static: bool) -> None:
        """Add the transforms of a `TFMessage` from /tf_static if `is_static`, or else from /tf."""
        for transform in message.transforms:
            parent = normalize_frame(transform.header.frame_id)
            child = normalize_frame(transform.child_frame_id)
            if not parent or not child or parent == child:  # tf2 discards these too.
                continue
            position = transform.transform.translation
            rotation = transform.transform.rotation
            values = (position.x, position.y, position.z, rotation.x, rotation.y, rotation.z, rotation.w)
            self.frames.update((parent, child))
            if is_static:
                self._static_transforms[child].add_sample(receive_time, parent, values)
            else:
                self._dynamic_transforms[child].add_sample(get_stamp(transform, receive_time), parent, values)

    def clear_dynamic_transforms(self) -> None:
        """Discard everything that has been added from /tf."""
        self._dynamic_transforms.clear()

    def list_ancestors(self, frame: str, time: MessageTime) -> list[str]:
        """Return `frame` and its ancestors at `time`, ending with the root."""
        return list(self._compute_ancestor_poses(frame, time))

    def lookup_pose(self, target: str, source: str, time: MessageTime) -> Pose | None:
        """Look up a relative pose, through the nearest common ancestor of two frames.

        Args:
            target: The frame in which the pose is expressed.
            source: The frame whose pose is returned.
            time: The time of the lookup.

        Returns:
            (4, 4) `target_from_source`, or None if the frames are not connected or a transform between them has no
            valid value at `time`.
        """
        target_poses = self._compute_ancestor_poses(target, time)
        for ancestor, ancestor_from_source in self._compute_ancestor_poses(source, time).items():
            if ancestor in target_poses:
                ancestor_from_target = target_poses[ancestor]
                if ancestor_from_source is None or ancestor_from_target is None:
                    return None
                return invert_pose(ancestor_from_target) @ ancestor_from_source
        return None

    def _compute_ancestor_poses(self, frame: str, time: MessageTime) -> dict[str, Pose | None]:
        """Return the pose of `frame` in itself and in each ancestor, or None beyond a transform with no value."""
        pose: Pose | None = np.eye(4)
        poses: dict[str, Pose | None] = {frame: pose}
        while frame in self._dynamic_transforms or frame in self._static_transforms:
            if frame in self._dynamic_transforms:
                frame, step = self._dynamic_transforms[frame].interpolate_sample(time.stamp, self._max_gap_seconds)
            else:
                frame, step = self._static_transforms[frame].get_sample(time.receive_time)
            if frame in poses:  # A cycle.
                break
            pose = None if pose is None or step is None else step @ pose
            poses[frame] = pose
        return poses


def _convert_to_pose(values: Array) -> Pose | None:
    """Convert (7,) values, or return None if they are not finite or the quaternion is not normalized."""
    if not (np.isfinite(values).all() and abs(np.linalg.norm(values[3:]) - 1) < _QUATERNION_NORM_TOLERANCE):
        return None
    return make_pose(Rotation.from_quat(values[3:]).as_matrix(), values[:3])


def _interpolate_poses(start_values: Array, end_values: Array, fraction: float) -> Pose | None:
    """Interpolate the position linearly and the rotation along the shortest arc, as tf2 does."""
    start_pose = _convert_to_pose(start_values)
    end_pose = _convert_to_pose(end_values)
    if start_pose is None or end_pose is None:
        return None
    rotation_vector = Rotation.from_matrix(start_pose[:3, :3].T @ end_pose[:3, :3]).as_rotvec()
    rotation = start_pose[:3, :3] @ Rotation.from_rotvec(fraction * rotation_vector).as_matrix()
    return make_pose(rotation, start_values[:3] + fraction * (end_values[:3] - start_values[:3]))
