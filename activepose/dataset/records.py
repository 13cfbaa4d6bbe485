"""The columns of a shard, and conversion between their rows and Python objects."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from activepose.dataset.depth_sensor import SurfaceProperties
from activepose.geometry.cameras import Camera
from activepose.geometry.depth_images import DepthImage
from activepose.geometry.poses import Array, Pose
from activepose.rendering.visibility import VisibilityInfo
from activepose.scenes.fields import MAX_NAME_BYTES
from activepose.scenes.observed import Observed

JPEG_QUALITY = 90
_TIFF_DEFLATE_OPTIONS = (cv2.IMWRITE_TIFF_COMPRESSION, 8, cv2.IMWRITE_TIFF_PREDICTOR, 1)  # without a predictor

_NAME_DTYPE = f"S{MAX_NAME_BYTES}"
_POSE_DTYPE = np.dtype(("<f8", (4, 4)))
_BYTE_DTYPE = np.dtype(np.uint8)
COLUMN_DTYPES: dict[str, np.dtype] = {
    "colour": _BYTE_DTYPE,
    "mask": _BYTE_DTYPE,
    "depth": _BYTE_DTYPE,
    "observed": np.dtype(
        [
            ("transform", _NAME_DTYPE),
            ("camera", _NAME_DTYPE),
            ("size", "<i4", (2,)),
            ("K", "<f8", (3, 3)),
            ("world_from_camera", _POSE_DTYPE),
            ("mount_sigma", "<f8", (2,)),
            ("move_sigma", "<f8", (2,)),
        ]
    ),
    "observed_frames": np.dtype([("name", _NAME_DTYPE), ("world_from_frame", _POSE_DTYPE)]),
    "truth": np.dtype([("world_from_camera", _POSE_DTYPE)]),
    "truth_instances": np.dtype(
        [
            ("id", "<i4"),
            ("world_from_body", _POSE_DTYPE),
            ("reference_from_body", _POSE_DTYPE),
            ("planar", "<f8", (3,)),
            ("visible_pixels", "<i4"),
            ("whole_pixels", "<i4"),
            ("visible_box", "<i4", (4,)),
            ("whole_box", "<i4", (4,)),
            ("visible_fraction", "<f4"),
        ]
    ),
    "close_ups": np.dtype(
        [("instance", "<i4"), ("K", "<f8", (3, 3)), ("camera_from_body", _POSE_DTYPE), ("near", "<f8"), ("step", "<f8")]
    ),
    "close_up_colour": _BYTE_DTYPE,
    "close_up_mask": _BYTE_DTYPE,
    "close_up_depth": _BYTE_DTYPE,
    "origin": np.dtype([("scene_id", "<i8"), ("im_id", "<i8")]),
    "distortion": np.dtype("<f8"),
    "flange": np.dtype([("base_from_flange", _POSE_DTYPE)]),
    "normals": _BYTE_DTYPE,
    "keypoints": np.dtype([("instance", "u1"), ("position", "<f4", (2,)), ("visibility", "u1")]),
    "surfaces": np.dtype([("albedo", "<f4"), ("roughness", "<f4"), ("metalness", "<f4")]),
    "measured_depth": _BYTE_DTYPE,
    "depth_scale": np.dtype("<f8"),
}
# A shard omits any other column that has no rows.
REQUIRED_COLUMNS = ("colour", "mask", "depth", "observed", "observed_frames", "truth", "truth_instances")

type ImageRecord = dict[str, Array]  # one image's rows by column; an absent column has no rows


@dataclass(frozen=True, eq=False)
class GroundTruthInstance:
    """One part or fixture in one image.

    Attributes:
        id: The body's id.
        world_from_body: (4, 4) pose.
        reference_from_body: (4, 4) pose in the frame that the scene's `relative_to` names.
        planar: x, y (meters) and angle (radians) relative to the reference, or NaN if they do not apply.
        visibility: The visible and amodal pixel counts and boxes.
        keypoints: (k, 3) x and y in pixels and the `KeypointVisibility`, in the order of the part's `keypoints`.
    """

    id: int
    world_from_body: Pose
    reference_from_body: Pose
    planar: tuple[float, float, float]
    visibility: VisibilityInfo
    keypoints: Array = field(default_factory=lambda: np.empty((0, 3)))


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """The labels of one image.

    Attributes:
        world_from_camera: (4, 4) true camera pose.
        instances: Mask value k is `instances[k - 1]`, which is the same instance throughout a group.
    """

    world_from_camera: Pose
    instances: tuple[GroundTruthInstance, ...]


def encode_view(observed: Observed) -> ImageRecord:
    """Encode reported metadata as the `observed`, `observed_frames` and, if needed, `distortion` columns."""
    camera = observed.camera
    row = (
        observed.transform.encode(),
        observed.camera_name.encode(),
        (camera.width, camera.height),
        camera.K,
        observed.world_from_camera,
        observed.mount_sigma,
        observed.move_sigma,
    )
    frame_rows = [(name.encode(), pose) for name, pose in observed.world_from_frame.items()]
    record = _make_record(observed=[row], observed_frames=frame_rows)
    if camera.distortion:
        record |= _make_record(distortion=list(camera.distortion))
    return record


def decode_view(rows: Array, frame_rows: Array, distortion: Array) -> Observed:
    """Decode one image's rows in the `observed`, `observed_frames` and `distortion` columns."""
    transform, camera_name, size, K, world_from_camera, mount_sigma, move_sigma = rows[0].tolist()
    return Observed(
        transform=transform.decode(),
        camera_name=camera_name.decode(),
        camera=Camera.from_matrix(K, size[0], size[1], distortion),
        world_from_camera=world_from_camera,
        world_from_frame={name.decode(): pose for name, pose in frame_rows.tolist()},
        mount_sigma=tuple(mount_sigma.tolist()),
        move_sigma=tuple(move_sigma.tolist()),
    )


def encode_ground_truth(ground_truth: GroundTruth) -> ImageRecord:
    """Encode labels as the `truth`, `truth_instances` and, if needed, `keypoints` columns."""
    instance_rows = [
        (
            instance.id,
            instance.world_from_body,
            instance.reference_from_body,
            instance.planar,
            instance.visibility.visible_pixels,
            instance.visibility.amodal_pixels,
            instance.visibility.visible_box,
            instance.visibility.amodal_box,
            instance.visibility.visible_fraction,
        )
        for instance in ground_truth.instances
    ]
    record = _make_record(truth=[(ground_truth.world_from_camera,)], truth_instances=instance_rows)
    keypoint_rows = [
        (mask_value, (x, y), visibility)
        for mask_value, instance in enumerate(ground_truth.instances, 1)
        for x, y, visibility in instance.keypoints.tolist()
    ]
    if keypoint_rows:
        record |= _make_record(keypoints=keypoint_rows)
    return record


def decode_ground_truth(rows: Array, instance_rows: Array, keypoint_rows: Array) -> GroundTruth:
    """Decode one labeled image's rows in the `truth`, `truth_instances` and `keypoints` columns."""
    keypoints = np.column_stack([keypoint_rows["position"], keypoint_rows["visibility"]]).astype(float)
    starts = np.searchsorted(keypoint_rows["instance"], np.arange(len(instance_rows) + 1), side="right").tolist()
    instances = tuple(
        _decode_instance(row, keypoints[starts[index] : starts[index + 1]])
        for index, row in enumerate(instance_rows.tolist())
    )
    return GroundTruth(world_from_camera=rows["world_from_camera"][0], instances=instances)


def _decode_instance(row: tuple, keypoints: Array) -> GroundTruthInstance:
    body_id, world_from_body, reference_from_body, planar = row[:4]
    visible_pixels, amodal_pixels, visible_box, amodal_box = row[4:8]
    return GroundTruthInstance(
        id=body_id,
        world_from_body=world_from_body,
        reference_from_body=reference_from_body,
        planar=tuple(planar.tolist()),
        visibility=VisibilityInfo(
            visible_pixels=visible_pixels,
            amodal_pixels=amodal_pixels,
            visible_box=tuple(visible_box.tolist()),
            amodal_box=tuple(amodal_box.tolist()),
        ),
        keypoints=keypoints,
    )


def encode_rendered_images(rgb: Array, mask: Array | None = None, depth: Array | None = None) -> ImageRecord:
    """Encode an (h, w, 3) uint8 RGB render as JPEG, with its mask and depth as in `encode_mask_and_depth`."""
    return {"colour": encode_jpeg(rgb)} | encode_mask_and_depth(mask, depth)


def encode_mask_and_depth(mask: Array | None, depth: Array | None = None) -> ImageRecord:
    """Encode the `mask` and `depth` columns losslessly.

    Args:
        mask: (h, w) uint8 instance mask, stored as PNG.
        depth: (h, w) float32 z in meters, stored as 32-bit TIFF.

    Returns:
        A column for each argument that is not None.
    """
    record = {}
    if mask is not None:
        record["mask"] = encode_png(mask)
    if depth is not None:
        record["depth"] = _encode_image(".tiff", depth, *_TIFF_DEFLATE_OPTIONS)
    return record


def encode_measured_depth(depth: DepthImage) -> ImageRecord:
    """Encode a real sensor's depth losslessly as the `measured_depth` and `depth_scale` columns.

    uint16 values are stored as PNG, and any others as 32-bit floating-point TIFF, with 0 for a masked value.
    """
    values = np.ma.filled(depth.values, 0)
    if values.dtype.name == "uint16":
        data = encode_png(np.ascontiguousarray(values, np.uint16), cv2.IMWRITE_PNG_FILTER_SUB)
    else:
        with np.errstate(over="ignore"):  # An overflow gives infinity, which also means no measurement.
            data = _encode_image(".tiff", np.ascontiguousarray(values, np.float32), *_TIFF_DEFLATE_OPTIONS)
    return {"measured_depth": data} | _make_record(depth_scale=[depth.scale or 1.0])


def encode_normals(normals: Array) -> ImageRecord:
    """Encode (h, w, 3) unit or zero vectors as the `normals` column: an 8-bit RGB PNG of 128 + 127 * (x, y, z)."""
    levels = np.rint(128 + 127 * normals[..., ::-1]).astype(np.uint8)
    return {"normals": encode_png(levels, cv2.IMWRITE_PNG_FILTER_SUB)}


def decode_normals(data: Array) -> Array:
    """Decode one image's bytes in the `normals` column to (h, w, 3) float32 unit or zero vectors."""
    vectors = decode_image(data, as_rgb=True).astype(np.float32) - 128
    return vectors / np.linalg.norm(vectors, axis=2, keepdims=True).clip(min=1)


def encode_surfaces(surfaces: list[SurfaceProperties]) -> ImageRecord:
    """Encode the properties of each labeled instance as the `surfaces` column."""
    return _make_record(surfaces=surfaces)


def encode_jpeg(rgb: Array) -> Array:
    """Encode an (h, w, 3) uint8 RGB image as JPEG bytes."""
    return _encode_image(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY)


def encode_png(image: Array, png_filter: int = cv2.IMWRITE_PNG_FILTER_NONE) -> Array:
    """Encode a gray or BGR image as PNG bytes, with one of OpenCV's PNG row filters."""
    return _encode_image(".png", image, cv2.IMWRITE_PNG_FILTER, png_filter)


def decode_image(data: Array, as_rgb: bool = False) -> Array:
    """Decode valid image bytes to (h, w, 3) uint8 RGB if `as_rgb`, or else to the stored channels and dtype."""
    image = cv2.imdecode(data, cv2.IMREAD_COLOR_RGB if as_rgb else cv2.IMREAD_UNCHANGED)
    assert image is not None, "data that passed its checksum must decode"
    return image


def _encode_image(suffix: str, image: Array, *options: int) -> Array:
    return cv2.imencode(suffix, image, options)[1].ravel()


def _make_record(**columns: list) -> ImageRecord:
    return {name: np.array(rows, COLUMN_DTYPES[name]) for name, rows in columns.items()}
