"""Export a dataset in the BOP format: millimeters, flat row-major matrices, and OpenCV's camera convention."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from activepose.arguments import validate_arguments
from activepose.dataset.bop.layout import (
    SCENE_CAMERA_FILENAME,
    SCENE_GT_FILENAME,
    SCENE_GT_INFO_FILENAME,
    STATIC_SCENE_KEY,
)
from activepose.dataset.bop.models import write_bop_models
from activepose.dataset.bop.results import MIN_TARGET_VISIBLE_FRACTION, TARGETS_FILENAME
from activepose.dataset.export.images import warn_if_downscaled, write_rgb_image
from activepose.dataset.export.json_array import open_json_array
from activepose.dataset.export.splits import ExportSplit
from activepose.dataset.manifest import Manifest
from activepose.dataset.reader import Dataset, Sample
from activepose.dataset.records import encode_png
from activepose.errors import UserError
from activepose.geometry.depth_images import undistort_depth
from activepose.geometry.poses import Array, Pose, invert_pose
from activepose.io.atomic import create_directory_atomic
from activepose.rendering.assets import prepare_assets
from activepose.rendering.labels import LabelPass
from activepose.rendering.stage import Stage
from activepose.rendering.visibility import EMPTY_BOX, PixelBox
from activepose.scenes.frames import Frame, Item

DEFAULT_DEPTH_SCALE_MM = 0.1  # per depth unit; an image with depths beyond 6.5 m uses a multiple of this
_MAX_DEPTH_VALUE = 65535
_RENDERED_TRAIN_DIRECTORY_NAME = "train_pbr"  # The split type for which bop_toolkit expects JPEG images.


@validate_arguments
def export_bop(
    data: Path,
    out: Path,
    *,
    split: ExportSplit | None = None,
    sensor_depth: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Export a dataset atomically, with its models, its targets file, and one BOP scene for each group.

    Only parts are exported as objects. Fixtures, such as the reference and the gripper, are only occluders.
    Object poses are the ground truth, and camera poses are the observed ones.

    Args:
        data: The dataset directory.
        out: A new or empty directory.
        split: By default a rendered dataset's own split, and `test` for real images. The directory of a rendered
            `train` split is `train_pbr`.
        sensor_depth: Whether to write `Sample.sensor_depth`, with its noise and holes, instead of the exact depth.
        progress: Receives the completed and the total image count after each group.

    Raises:
        UserError: If the dataset is incomplete or corrupt, `out` is not empty, or `sensor_depth` is set for a
            dataset without depth or without a depth sensor.
        JobError: If the disk is full.
    """
    dataset = Dataset(data)
    has_depth = dataset.manifest.recipe is not None and dataset.manifest.recipe.depth
    if sensor_depth and not (has_depth and dataset.manifest.scene.camera.depth_sensor is not None):
        raise UserError(
            f"sensor_depth needs a dataset that was generated with depth from a scene with camera.depth_sensor, and "
            f"{data} was not. Omit sensor_depth.",
            parameters=["sensor_depth"],
        )
    parts = dataset.manifest.scene.parts
    part_names = {spec.id: name for name, spec in parts.items()}
    with create_directory_atomic(out) as staging_directory:
        warn_if_downscaled(dataset)
        meshes = {name: dataset.meshes[name] for name in parts}
        models = [(spec, meshes[name]) for name, spec in parts.items()]
        write_bop_models(staging_directory / "models", models)
        write_bop_models(staging_directory / "models_eval", models, resample=True)
        _write_nominal_camera(staging_directory / "camera.json", dataset.manifest)
        split_directory = staging_directory / _get_split_directory_name(dataset.manifest, split)
        with (
            Stage(prepare_assets(meshes)) as stage,
            open_json_array(staging_directory / TARGETS_FILENAME) as append_target,
        ):
            label_pass = LabelPass(stage)
            for scene_id, group in enumerate(dataset.iter_groups()):
                _write_scene(split_directory / f"{scene_id:06d}", group, part_names, label_pass, sensor_depth)
                for target in _iter_targets(scene_id, group, part_names):
                    append_target(target)
                if progress is not None:
                    progress(int(dataset.group_starts[scene_id + 1]), len(dataset))


def _get_split_directory_name(manifest: Manifest, split: ExportSplit | None) -> str:
    if manifest.recipe is None:
        return split or "test"
    split = split or manifest.recipe.split
    return _RENDERED_TRAIN_DIRECTORY_NAME if split == "train" else split


def _iter_targets(scene_id: int, group: list[Sample], part_names: dict[int | None, str]) -> Iterator[dict[str, int]]:
    """Yield the entries of the targets file: the number of instances to find, for each image and object."""
    for image_id, sample in enumerate(group):
        instance_counts = Counter(
            instance.id
            for instance in (sample.truth.instances if sample.truth else ())
            if instance.id in part_names and instance.visibility.visible_fraction >= MIN_TARGET_VISIBLE_FRACTION
        )
        for object_id, instance_count in sorted(instance_counts.items()):
            yield {"scene_id": scene_id, "im_id": image_id, "obj_id": object_id, "inst_count": instance_count}


def _write_nominal_camera(path: Path, manifest: Manifest) -> None:
    camera = manifest.scene.camera.intrinsics.to_camera()
    if manifest.recipe is not None:
        camera = camera.resize_to(*manifest.recipe.size)
    document = {
        "cx": camera.cx,
        "cy": camera.cy,
        "fx": camera.fx,
        "fy": camera.fy,
        "width": camera.width,
        "height": camera.height,
        "depth_scale": DEFAULT_DEPTH_SCALE_MM,
    }
    path.write_text(json.dumps(document, indent=1))


def _write_scene(
    scene_directory: Path,
    group: list[Sample],
    part_names: dict[int | None, str],
    label_pass: LabelPass,
    sensor_depth: bool,
) -> None:
    for subdirectory in ("rgb", "mask", "mask_visib"):
        (scene_directory / subdirectory).mkdir(parents=True)
    tables: dict[str, dict[int, Any]] = defaultdict(dict)  # by filename, then by image id
    for image_id, sample in enumerate(group):
        depth = sample.sensor_depth if sensor_depth else sample.depth
        depth = None if depth is None else undistort_depth(depth, sample.observed.camera)
        tables[SCENE_CAMERA_FILENAME][image_id] = _write_images(scene_directory, image_id, sample, depth)
        if scene_directory.parent.name == _RENDERED_TRAIN_DIRECTORY_NAME:
            tables[SCENE_CAMERA_FILENAME][image_id][STATIC_SCENE_KEY] = True
        if sample.truth is not None:
            gt_entries, info_entries = _write_masks(scene_directory, image_id, sample, depth, part_names, label_pass)
            tables[SCENE_GT_FILENAME][image_id] = gt_entries
            tables[SCENE_GT_INFO_FILENAME][image_id] = info_entries
    for filename, table in tables.items():
        (scene_directory / filename).write_text(json.dumps(table))


def _write_images(scene_directory: Path, image_id: int, sample: Sample, depth: Array | None) -> dict[str, Any]:
    """Write the RGB and depth images, and return the entry for scene_camera.json."""
    observed = sample.observed
    write_rgb_image(sample, scene_directory / "rgb", f"{image_id:06d}")

    depth_scale = DEFAULT_DEPTH_SCALE_MM
    if depth is not None:
        depth_mm = depth.astype(float) * 1000
        multiple = max(1, math.ceil(depth_mm.max() / DEFAULT_DEPTH_SCALE_MM / _MAX_DEPTH_VALUE))
        depth_scale = round(DEFAULT_DEPTH_SCALE_MM * multiple, 6)
        (scene_directory / "depth").mkdir(exist_ok=True)
        depth_png = encode_png(np.rint(depth_mm / depth_scale).astype(np.uint16), cv2.IMWRITE_PNG_FILTER_SUB)
        (scene_directory / "depth" / f"{image_id:06d}.png").write_bytes(depth_png.data)
    pose_fields = _serialize_pose(invert_pose(observed.world_from_camera), "w2c")
    return {"cam_K": observed.camera.K.ravel().tolist(), "depth_scale": depth_scale, **pose_fields}


def _write_masks(
    scene_directory: Path,
    image_id: int,
    sample: Sample,
    depth: Array | None,
    part_names: dict[int | None, str],
    label_pass: LabelPass,
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Write the amodal and visible masks, and return the entries for scene_gt.json and scene_gt_info.json."""
    truth = sample.truth
    assert truth is not None
    gt_entries = []
    info_entries = []
    parts = [(value, instance) for value, instance in enumerate(truth.instances, 1) if instance.id in part_names]
    for gt_index, (mask_value, instance) in enumerate(parts):
        item = Item(mesh=part_names[instance.id], world_from_mesh=instance.world_from_body, instance=1)
        frame = Frame(camera=sample.observed.camera, world_from_camera=truth.world_from_camera, items=(item,))
        amodal_mask = label_pass.render_mask(frame) > 0
        masks = {"mask": amodal_mask}
        if sample.mask is not None:
            masks["mask_visib"] = sample.mask == mask_value
            amodal_mask |= masks["mask_visib"]  # Another graphics driver may have rasterized an edge differently.
        for subdirectory, mask in masks.items():
            path = scene_directory / subdirectory / f"{image_id:06d}_{gt_index:06d}.png"
            path.write_bytes(encode_png(mask.view(np.uint8) * np.uint8(255)).data)

        camera_from_part = invert_pose(truth.world_from_camera) @ instance.world_from_body
        gt_entries.append({**_serialize_pose(camera_from_part, "m2c"), "obj_id": instance.id})
        visibility = instance.visibility
        valid_pixel_count = np.count_nonzero(amodal_mask if depth is None else depth[amodal_mask])
        info_entries.append(
            {
                "bbox_obj": _convert_box_to_xywh(visibility.amodal_box),
                "bbox_visib": _convert_box_to_xywh(visibility.visible_box),
                "px_count_all": visibility.amodal_pixels,
                "px_count_valid": int(valid_pixel_count),
                "px_count_visib": visibility.visible_pixels,
                "visib_fract": visibility.visible_fraction,
            }
        )
    return gt_entries, info_entries


def _serialize_pose(pose: Pose, key_suffix: str) -> dict[str, list[float]]:
    return {
        f"cam_R_{key_suffix}": pose[:3, :3].ravel().tolist(),
        f"cam_t_{key_suffix}": (1000 * pose[:3, 3]).tolist(),
    }


def _convert_box_to_xywh(box: PixelBox) -> PixelBox:
    left, top, right, bottom = box
    return EMPTY_BOX if box == EMPTY_BOX else (left, top, right - left, bottom - top)
