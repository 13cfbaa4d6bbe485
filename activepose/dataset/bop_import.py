"""Import a BOP directory as a dataset. Images are stored losslessly."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from activepose.arguments import validate_arguments
from activepose.dataset.appending_writer import write_imported_dataset
from activepose.dataset.bop.layout import SCENE_GT_FILENAME, find_bop_root, find_models_directory
from activepose.dataset.bop.models import list_model_paths
from activepose.dataset.bop.reader import BopImage, BopLabel, iter_bop_groups
from activepose.dataset.real_images import encode_lossless_image
from activepose.dataset.records import (
    COLUMN_DTYPES,
    GroundTruth,
    GroundTruthInstance,
    ImageRecord,
    encode_ground_truth,
    encode_mask_and_depth,
    encode_measured_depth,
    encode_view,
)
from activepose.errors import UserError
from activepose.geometry.cameras import Camera
from activepose.geometry.depth_images import find_depth_error
from activepose.geometry.poses import Array, Pose, invert_pose, transform_points
from activepose.rendering.assets import prepare_label_assets
from activepose.rendering.labels import LabelPass
from activepose.rendering.stage import Stage
from activepose.scenes.frames import Frame, Item
from activepose.scenes.loading import resolve_scene
from activepose.scenes.scene import Scene
from activepose.scenes.schema import CAMERA, MAX_INSTANCES

# As a fraction of an object's distance from the camera. A camera pose that is off by 5 degrees stays below it.
_MAX_STATIC_DISPLACEMENT = 0.1


class _LabeledImage(NamedTuple):
    path: Path
    world_from_camera: Pose
    labels: list[BopLabel]


@validate_arguments
def import_bop(
    directory: Path | str,
    out: Path | str,
    views: int | None = None,
    *,
    sensor: str | None = None,
    no_depth: bool = False,
) -> int:
    """Convert a BOP directory to a dataset, atomically.

    Args:
        directory: A BOP root, split or scene.
        out: A new or empty directory.
        views: The group size. None means 4 for a scene in which the camera moves, as in `iter_bop_groups`.
        sensor: The suffix of one sensor's files, such as cam1, if `directory` has several.
        no_depth: Whether to leave the depth images unread.

    Returns:
        The number of images.

    Raises:
        UserError: If the BOP data is invalid or ambiguous, objects move within a group, or `out` is not empty.
        JobError: If the disk is full.
    """
    groups = list(iter_bop_groups(Path(directory), views, sensor=sensor))
    return import_bop_groups(Path(directory), groups, Path(out), no_depth=no_depth)


def import_bop_groups(
    directory: Path, groups: list[list[BopImage]], output_directory: Path, *, no_depth: bool = False
) -> int:
    """Write the given groups of a BOP directory as a dataset, atomically.

    Args:
        directory: The BOP root, split or scene that `groups` came from.
        groups: The images of each group.
        output_directory: A new or empty directory.
        no_depth: Whether to leave the depth images unread.

    Returns:
        The number of images.

    Raises:
        UserError: If `groups` is empty, the BOP data is invalid, or `output_directory` is not empty.
    """
    if not groups:
        raise UserError(f"{directory} has no images. Check the path.")
    models_directory = find_models_directory(find_bop_root(directory))
    scene = _make_scene(models_directory, groups[0][0].observed.camera)
    with Stage(prepare_label_assets({name: part.mesh for name, part in scene.parts.items()})) as stage:
        label_pass = LabelPass(stage)
        record_groups = (_encode_group(group, scene, label_pass, no_depth) for group in groups)
        return write_imported_dataset(output_directory, scene, record_groups)


def _make_scene(models_directory: Path, camera: Camera) -> Scene:
    """Make a scene that defines the parts and the intrinsics. Its placement fields are placeholders."""
    root = models_directory.parent
    mesh_paths = list_model_paths(models_directory)
    parts = {path.stem: {"mesh": str(path.relative_to(root)), "units": "mm", "rest": "upright"} for path in mesh_paths}
    document = {
        "camera": {"intrinsics": asdict(camera)},
        "parts": parts,
        "transform_sets": {"views": {"view_1": {CAMERA: {"to": {}}}}},
    }
    return resolve_scene(document, str(root), root)


def _encode_group(group: list[BopImage], scene: Scene, label_pass: LabelPass, no_depth: bool) -> list[ImageRecord]:
    records = []
    labeled_images = []
    for image in map(BopImage.copy_without_cache, group):
        labels = image.read_labels()
        records.append(_encode_record(image, labels, scene, label_pass, no_depth))
        if labels:
            labeled_images.append(_LabeledImage(image.path, image.observed.world_from_camera, labels))
    for image_a, image_b in itertools.pairwise(labeled_images):
        _check_objects_are_static(image_a, image_b)
    return records


def _check_objects_are_static(image_a: _LabeledImage, image_b: _LabeledImage) -> None:
    """Reject two views of a group if most labels of one are far from every label of that object in the other."""
    image_a, image_b = sorted((image_a, image_b), key=lambda image: len(image.labels))
    camera_a_from_camera_b = invert_pose(image_a.world_from_camera) @ image_b.world_from_camera
    ids_b = np.array([label.id for label in image_b.labels])
    positions_b = transform_points(
        camera_a_from_camera_b, np.array([label.camera_from_part[:3, 3] for label in image_b.labels])
    )
    has_moved = []
    for label in image_a.labels:
        if label.id in ids_b:
            position = label.camera_from_part[:3, 3]
            displacement = np.linalg.norm(positions_b[ids_b == label.id] - position, axis=1).min()
            has_moved.append(displacement > _MAX_STATIC_DISPLACEMENT * np.linalg.norm(position))
    if 2 * sum(has_moved) > len(has_moved):
        raise UserError(
            f"{image_a.path} and {image_b.path.name} are in one group, but their labels and camera poses put the "
            "objects at different positions. Set views to 1 if the objects move, or else correct the poses.",
            parameters=["views"],
        )


def _encode_record(
    image: BopImage, labels: list[BopLabel] | None, scene: Scene, label_pass: LabelPass, no_depth: bool
) -> ImageRecord:
    record: ImageRecord = {}
    mask = None
    if labels is not None:
        gt_indices = sorted(range(len(labels)), key=lambda index: labels[index].id)
        sorted_labels = [labels[index] for index in gt_indices]
        record |= encode_ground_truth(_make_ground_truth(image, sorted_labels, scene, label_pass))
        mask = _merge_masks(image.read_visible_mask(index) for index in gt_indices)
    record |= encode_lossless_image(image.colour, image.path)
    record |= encode_mask_and_depth(mask)
    if not no_depth and image.measured_depth is not None:
        part_meshes = [part.mesh for part in scene.parts.values()]
        if error := find_depth_error(image.measured_depth.meters, image.observed.camera, part_meshes):
            raise UserError(f"{image.path}: {error}.")
        record |= encode_measured_depth(image.measured_depth)
    record |= encode_view(image.observed)
    record["origin"] = np.array([image.origin], COLUMN_DTYPES["origin"])
    return record


def _merge_masks(binary_masks: Iterable[Array | None]) -> Array | None:
    """Combine binary masks into an instance mask with values from 1, or return None if any is missing."""
    instance_mask = None
    for value, binary_mask in enumerate(binary_masks, 1):
        if binary_mask is None:
            return None
        if instance_mask is None:
            instance_mask = np.zeros(binary_mask.shape, np.uint8)
        instance_mask[binary_mask > 0] = value
    return instance_mask


def _make_ground_truth(image: BopImage, labels: list[BopLabel], scene: Scene, label_pass: LabelPass) -> GroundTruth:
    """Count pixels on a render of the labeled parts. A label's own visible fraction takes precedence."""
    part_names = {part.id: name for name, part in scene.parts.items()}
    observed = image.observed
    gt_filename = image.scene.get_path(SCENE_GT_FILENAME).name
    if len(labels) > MAX_INSTANCES:
        raise UserError(f"{image.path}: {gt_filename} has {len(labels)} labels for it. Keep at most {MAX_INSTANCES}.")
    for label in labels:
        if label.id not in part_names:
            raise UserError(
                f"{image.path}: {gt_filename} labels object {label.id}. Add obj_{label.id:06d}.ply to the models."
            )
    items = tuple(
        Item(mesh=part_names[label.id], world_from_mesh=label.camera_from_part, instance=value)
        for value, label in enumerate(labels, 1)
    )
    frame = Frame(camera=observed.camera, world_from_camera=np.eye(4), items=items)
    instances = []
    for label, visibility in zip(labels, label_pass.labels(frame).coverage.values(), strict=True):
        if label.visible_fraction is not None:
            visible_pixels = math.ceil(label.visible_fraction * visibility.amodal_pixels)
            visibility = visibility._replace(visible_pixels=visible_pixels)
        instances.append(
            GroundTruthInstance(
                id=label.id,
                world_from_body=observed.world_from_camera @ label.camera_from_part,
                reference_from_body=label.camera_from_part,
                planar=(math.nan, math.nan, math.nan),
                visibility=visibility,
            )
        )
    return GroundTruth(world_from_camera=observed.world_from_camera, instances=tuple(instances))
