"""Read a directory in the layout of the BOP benchmark. Only `BopImage.read_labels` opens the ground truth."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from activepose.dataset.bop.layout import (
    SCENE_CAMERA_FILENAME,
    SCENE_GT_FILENAME,
    SCENE_GT_INFO_FILENAME,
    STATIC_SCENE_KEY,
    BopScene,
    find_bop_root,
    find_models_directory,
    list_bop_scenes,
)
from activepose.dataset.real_images import read_camera_image
from activepose.errors import UserError
from activepose.geometry.cameras import Camera, check_camera
from activepose.geometry.depth_images import DepthImage
from activepose.geometry.poses import Array, Pose, compute_nearest_rotation, invert_pose, is_rigid, make_pose
from activepose.io.bop_metadata import read_bop_table, read_models_info
from activepose.io.camera_distortion import check_no_unread_distortion
from activepose.io.camera_documents import iter_fields
from activepose.io.camera_files import read_camera
from activepose.io.depth_files import read_depth_file
from activepose.io.images import open_image
from activepose.scenes.fields import Noise
from activepose.scenes.observed import Observed
from activepose.scenes.schema import CAMERA

CAMERA_POSE_NOISE = Noise(position=0.001, angle_deg=0.2)  # assumed for each camera pose, since BOP specifies none
DEFAULT_VIEW_COUNT = 4
PBR_ARRANGEMENT_IMAGE_COUNT = 25  # A PBR split rearranges its objects after this many image ids.
# Translations that are all shorter than this, in millimeters, were written in meters.
_MIN_TRANSLATION_MM = 10.0
_ZERO_TRANSLATION_MM = 1e-3
_STATIC_CAMERA_TOLERANCE = 0.002  # In radians, and as a fraction of the translation's length.
_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp"}
_AUXILIARY_SUFFIXES = (".png", ".tif", ".tiff")  # of depth images and masks, in any case
_UNDISTORTION_HINT = "BOP has no distortion model: undistort the images, and remove the coefficients."
_RIGIDITY_TOLERANCE = 0.02  # Published labels are rounded, and some are slightly sheared.


@dataclass(frozen=True)
class BopLabel:
    """The ground truth of one instance.

    Attributes:
        id: The object id.
        camera_from_part: (4, 4) pose in meters.
        visible_fraction: From scene_gt_info.json, if present.
    """

    id: int
    camera_from_part: Pose
    visible_fraction: float | None


@dataclass(frozen=True, eq=False)
class BopImage:
    """One image of a BOP scene. Its attributes are read on first use, and raise `UserError` if invalid.

    Attributes:
        scene: The scene and the sensor.
        path: The image file.
        origin: The scene id and the image id.
        camera_entry: The image's entry in scene_camera.json.
        declared_size: The width and height in camera.json, if that exists.
        view_index: The index in its group.
        is_single_view: If True, no camera pose is read, and the world frame is the camera frame.
    """

    scene: BopScene
    path: Path
    origin: tuple[int, int]
    camera_entry: dict[str, Any]
    declared_size: tuple[int, int] | None
    view_index: int
    is_single_view: bool

    @cached_property
    def colour(self) -> Array:
        """(h, w, 3) uint8 RGB image."""
        rgb = read_camera_image(self.path, self.declared_size)
        height, width = rgb.shape[:2]
        if self.declared_size is not None and self.declared_size != (width, height):
            declared_width, declared_height = self.declared_size
            raise UserError(
                f"{self.path} is {width}x{height}, but camera.json says {declared_width}x{declared_height}. "
                "Provide the image at its original size, or correct camera.json and cam_K."
            )
        return rgb

    @cached_property
    def observed(self) -> Observed:
        """The intrinsics and the camera pose."""
        observed = Observed(
            transform=f"view_{self.view_index + 1}",
            camera_name=CAMERA,
            camera=self._parse_camera(),
            world_from_camera=np.eye(4),
            world_from_frame={},
            mount_sigma=(0.0, 0.0),
            move_sigma=(0.0, 0.0),
            has_cell_poses=False,
        )
        if self.is_single_view:
            return observed
        return self._add_camera_pose(observed, "Correct it, or set views to 1, which needs no camera pose", "views")

    def read_posed_view(self) -> Observed:
        """Return `observed` with the camera pose even for a single view, as a support plane needs."""
        hint = "Correct it, or omit support_plane, which is in the world frame"
        return self._add_camera_pose(self.observed, hint, "support_plane")

    def read_labels(self) -> list[BopLabel] | None:
        """Read the ground truth.

        Returns:
            The labels in file order, or None if scene_gt.json has no entry for this image.

        Raises:
            UserError: If a label is invalid, or the labels are in meters.
        """
        gt_entries = self._read_table_entry(SCENE_GT_FILENAME)
        info_entries = self._read_table_entry(SCENE_GT_INFO_FILENAME)
        if gt_entries is None:
            return None
        with self._report_errors(SCENE_GT_FILENAME, "a label"):
            labels = [
                BopLabel(
                    id=int(gt_entry["obj_id"]),
                    camera_from_part=_parse_pose(gt_entry, "m2c"),
                    visible_fraction=_parse_visible_fraction(info_entry),
                )
                for gt_entry, info_entry in zip(gt_entries, info_entries or [{}] * len(gt_entries), strict=True)
            ]
        if labels:
            with self._report_errors(SCENE_GT_FILENAME, "cam_t_m2c", "Multiply them by 1000"):
                _check_millimeters(np.array([1000 * label.camera_from_part[:3, 3] for label in labels]))
        return labels

    @property
    def depth_scale(self) -> float:
        """Millimeters per unit of the depth image."""
        with self._report_errors(SCENE_CAMERA_FILENAME, "depth_scale"):
            depth_scale = float(self.camera_entry["depth_scale"])
            if not 0 < depth_scale < np.inf:
                raise ValueError(f"it must be a positive number, got {depth_scale:g}")
        return depth_scale

    @cached_property
    def measured_depth(self) -> DepthImage | None:
        """The depth file's values with their scale, or None if there is no file."""
        path = self._find_auxiliary_image("depth")
        if path is None:
            return None
        depth = read_depth_file(path, self.depth_scale / 1000)
        self._check_auxiliary_size(path, depth.values.shape[::-1])
        return depth

    @property
    def sensor_depth(self) -> Array | None:
        """(h, w) float32 z in meters, with 0 where nothing was measured. None if there is no file."""
        return None if self.measured_depth is None else self.measured_depth.meters

    def read_visible_mask(self, label_index: int) -> Array | None:
        """Read the (h, w) mask of one label, which is nonzero where it is visible. None if there is no file."""
        path = self._find_auxiliary_image("mask_visib", f"_{label_index:06d}")
        if path is None:
            return None
        with open_image(path) as header:
            self._check_auxiliary_size(path, header.size)
            mask = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION)
            if mask is None:
                raise ValueError("its pixel data is truncated or corrupt")
        return mask

    def copy_without_cache(self) -> BopImage:
        """Return a copy with an empty cache, so that a list of images does not retain all their pixels."""
        return replace(self)

    def _find_auxiliary_image(self, subdirectory: str, stem_suffix: str = "") -> Path | None:
        stem = self.scene.get_path(subdirectory) / f"{self.path.stem}{stem_suffix}"
        suffixes = (*_AUXILIARY_SUFFIXES, *map(str.upper, _AUXILIARY_SUFFIXES))
        return next(filter(Path.exists, map(stem.with_suffix, suffixes)), None)

    def _check_auxiliary_size(self, path: Path, size: tuple[int, ...]) -> None:
        height, width = self.colour.shape[:2]
        if size != (width, height):
            raise UserError(
                f"{path} is not a {width}x{height} image like {self.path.name}, so they are not aligned. "
                "Replace it or remove it."
            )

    def _add_camera_pose(self, observed: Observed, hint: str, parameter: str) -> Observed:
        with self._report_errors(SCENE_CAMERA_FILENAME, "cam_R_w2c and cam_t_w2c", hint, parameters=[parameter]):
            world_from_camera = invert_pose(_parse_pose(self.camera_entry, "w2c"))
        return replace(observed, world_from_camera=world_from_camera, move_sigma=CAMERA_POSE_NOISE.sigma)

    def _parse_camera(self) -> Camera:
        with self._report_errors(SCENE_CAMERA_FILENAME, "cam_K"):
            K = np.array(self.camera_entry["cam_K"], float).reshape(3, 3)
            height, width = self.colour.shape[:2]
            camera = Camera.from_matrix(K, width, height)
            if not np.isfinite(K).all():
                raise ValueError("one of its values is not a finite number")
            if np.linalg.matrix_rank(K) < 3:
                raise ValueError("it is singular")
            if not np.allclose(K, camera.K, atol=0.01):
                raise ValueError("it is not of the form fx, 0, cx, 0, fy, cy, 0, 0, 1")
            check_camera(camera)
        return camera

    def _read_table_entry(self, filename: str) -> Any:
        _, image_id = self.origin
        table_path = self.scene.get_path(filename)
        return read_bop_table(table_path).get(image_id) if table_path.exists() else None

    @contextmanager
    def _report_errors(
        self, filename: str, field: str, hint: str = "Correct it", parameters: Sequence[str] = ()
    ) -> Iterator[None]:
        """Convert a parsing error to a `UserError` that names the image, the file and the field."""
        try:
            yield
        except (KeyError, ValueError, TypeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            table_name = self.scene.get_path(filename).name
            raise UserError(f"{self.path}: {field} in {table_name}: {cause}. {hint}.", parameters=parameters) from None


def read_bop_bounds(directory: Path) -> dict[int, Array]:
    """Read the objects' bounding boxes from models_info.json.

    Args:
        directory: A BOP root, split or scene.

    Returns:
        By object id, the (2, 3) minimum and maximum corners in meters. Objects without a valid box are omitted.
    """
    bounds = {}
    for object_id, entry in read_models_info(find_models_directory(find_bop_root(directory))).items():
        with suppress(KeyError, TypeError, ValueError):
            min_corner, size = np.array([[entry[f"{key}_{axis}"] for axis in "xyz"] for key in ("min", "size")], float)
            bounds[object_id] = np.array([min_corner, min_corner + size]) / 1000
    return bounds


def iter_bop_groups(directory: Path, view_count: int | None, *, sensor: str | None = None) -> Iterator[list[BopImage]]:
    """Partition the images of each arrangement of objects into groups.

    An arrangement is a scene, or `PBR_ARRANGEMENT_IMAGE_COUNT` consecutive image ids of a PBR split. One of n images
    gives g = max(1, n // view_count) groups, and its j-th image goes to group j mod g. No label is read. A scene
    that `export_bop` has marked as static is treated as in any other split.

    Args:
        directory: A BOP root, split or scene, as for `list_bop_scenes`.
        view_count: The group size. None means 4 for a scene with camera poses in which the camera moves. It means 1
            for any other scene, and in a PBR split, since the objects may move there.
        sensor: The sensor, as for `list_bop_scenes`.

    Yields:
        The images of each group, with no pixels read.

    Raises:
        UserError: If `view_count` is below 1, `directory` has no scenes or is ambiguous, images and camera entries do
            not match, the camera has distortion, or camera poses are in meters and `view_count` is not 1.
    """
    if view_count is not None and view_count < 1:
        raise UserError(f"views must be at least 1, got {view_count}.", parameters=["views"])
    scenes = list_bop_scenes(directory, sensor)
    declared_size = _read_declared_size(find_bop_root(directory)) if scenes[0].sensor is None else None
    for scene in scenes:
        yield from _iter_scene_groups(scene, view_count, declared_size)


def _read_declared_size(root: Path) -> tuple[int, int] | None:
    path = root / "camera.json"
    if not path.exists():
        return None
    camera = read_camera(path)
    if camera.distortion:
        raise UserError(f"{path} has distortion coefficients. {_UNDISTORTION_HINT}")
    return camera.size


def _iter_scene_groups(
    scene: BopScene, view_count: int | None, declared_size: tuple[int, int] | None
) -> Iterator[list[BopImage]]:
    camera_path = scene.get_path(SCENE_CAMERA_FILENAME)
    camera_entries = read_bop_table(camera_path)
    check_no_unread_distortion(list(iter_fields(camera_path, camera_entries)), [], _UNDISTORTION_HINT)
    image_paths = _find_image_paths(scene)
    if unmatched_ids := camera_entries.keys() ^ image_paths.keys():
        unmatched_id = min(unmatched_ids)
        image_directories = f"{scene.get_path('rgb').name} or {scene.get_path('gray').name}"
        missing = f"entry in {camera_path.name}" if unmatched_id in image_paths else f"file in {image_directories}"
        raise UserError(f"{scene.directory}: image {unmatched_id} has no {missing}. Add it, or remove the image.")
    is_static = all(isinstance(entry, dict) and entry.get(STATIC_SCENE_KEY) for entry in camera_entries.values())
    is_pbr = scene.is_pbr and not is_static
    has_moving_camera = view_count != 1 and _check_camera_motion(camera_path, list(camera_entries.values()))
    group_size = view_count or (DEFAULT_VIEW_COUNT if has_moving_camera and not is_pbr else 1)
    arrangements: dict[int, list[int]] = {}
    for image_id in sorted(camera_entries):
        arrangements.setdefault(image_id // PBR_ARRANGEMENT_IMAGE_COUNT if is_pbr else 0, []).append(image_id)
    for image_ids in arrangements.values():
        group_count = max(1, len(image_ids) // group_size)
        for group_index in range(group_count):
            group_image_ids = image_ids[group_index::group_count]
            yield [
                BopImage(
                    scene=scene,
                    path=image_paths[image_id],
                    origin=(int(scene.directory.name), image_id),
                    camera_entry=camera_entries[image_id],
                    declared_size=declared_size,
                    view_index=view_index,
                    is_single_view=len(group_image_ids) == 1,
                )
                for view_index, image_id in enumerate(group_image_ids)
            ]


def _check_camera_motion(camera_path: Path, camera_entries: list[Any]) -> bool:
    """Return whether every image has a camera pose and they differ. Raise `UserError` if they are in meters."""
    if len(camera_entries) < 2 or not all(isinstance(entry, dict) and "cam_R_w2c" in entry for entry in camera_entries):
        return False
    try:
        rotations = np.array([np.reshape(entry["cam_R_w2c"], 9) for entry in camera_entries], float)
        translations_mm = np.array([np.reshape(entry["cam_t_w2c"], 3) for entry in camera_entries], float)
    except KeyError, ValueError, TypeError:
        return True  # `BopImage.observed` reports the malformed entry with its image.
    max_length_mm = np.linalg.norm(translations_mm, axis=1).max()
    if max_length_mm > _ZERO_TRANSLATION_MM:  # Otherwise the camera is the world's origin, in any unit.
        try:
            _check_millimeters(translations_mm)
        except ValueError as error:
            raise UserError(
                f"{camera_path}: cam_t_w2c: {error}. Multiply them by 1000, or set views to 1, which needs no camera "
                "pose.",
                parameters=["views"],
            ) from None
    translation_tolerance_mm = max(_STATIC_CAMERA_TOLERANCE * max_length_mm, _ZERO_TRANSLATION_MM)
    return not (
        np.ptp(rotations, axis=0).max() <= _STATIC_CAMERA_TOLERANCE
        and np.ptp(translations_mm, axis=0).max() <= translation_tolerance_mm
    )


def _check_millimeters(translations: Array) -> None:
    """Raise ValueError if the (n, 3) `translations` are too short to be in millimeters."""
    max_length = np.linalg.norm(translations, axis=1).max()
    if max_length < _MIN_TRANSLATION_MM:
        raise ValueError(f"the translations are at most {max_length:.3g} long, as in meters, but BOP uses millimeters")


def _find_image_paths(scene: BopScene) -> dict[int, Path]:
    image_paths: dict[int, Path] = {}
    for path in sorted(scene.get_path("rgb").glob("*")) or sorted(scene.get_path("gray").glob("*")):
        if re.fullmatch(r"[0-9]+", path.stem) and path.suffix.lower() in _IMAGE_SUFFIXES:
            image_id = int(path.stem)
            if image_id in image_paths:
                raise UserError(f"{path} and {image_paths[image_id].name} are both image {image_id}. Remove one.")
            image_paths[image_id] = path
    return image_paths


def _parse_visible_fraction(info_entry: dict[str, Any]) -> float | None:
    if "visib_fract" not in info_entry:
        return None
    visible_fraction = float(info_entry["visib_fract"])
    if not 0 <= visible_fraction <= 1:
        raise ValueError(f"visib_fract in {SCENE_GT_INFO_FILENAME} must be between 0 and 1, got {visible_fraction:g}")
    return visible_fraction


def _parse_pose(entry: dict[str, Any], key_suffix: str) -> Pose:
    rotation = np.array(entry[f"cam_R_{key_suffix}"], float)
    translation_mm = np.array(entry[f"cam_t_{key_suffix}"], float)
    pose = make_pose(rotation.reshape(3, 3), translation_mm.reshape(3) / 1000)
    if not is_rigid(pose, tolerance=_RIGIDITY_TOLERANCE):
        raise ValueError("the pose is not rigid")
    return make_pose(compute_nearest_rotation(pose[:3, :3]), pose[:3, 3])
