"""Object crops (the `close_ups` columns): small renders of one body each, at the camera pose of their image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from activepose.dataset.records import COLUMN_DTYPES, ImageRecord, decode_image, encode_jpeg, encode_png
from activepose.geometry.cameras import Camera
from activepose.geometry.poses import Array, Pose, invert_pose, transform_points

MIN_VISIBLE_FRACTION = 0.15  # A less visible body contributes only noise to training.
CROP_SIZE = 112  # pixels; a multiple of the JPEG block size, so that stacked crops share no block
CROP_OBJECT_DIAMETER = 80  # pixels across the body's bounding sphere
_DEPTH_STEP_COUNT = 254  # Values 1 to 255 encode depth, and 0 is the background.


@dataclass(frozen=True, eq=False)
class ObjectCrop:
    """A square image centered on one body.

    Attributes:
        camera: The crop's intrinsics.
        colour: (size, size, 3) uint8 RGB image.
        instance: The value in the image's mask, or 0 for a negative sample.
        camera_from_body: (4, 4) pose.
        mask: (size, size) bool visible mask.
        depth: (size, size) float32 amodal z of the instance in meters, or 0 outside it.
    """

    camera: Camera
    colour: Array
    instance: int
    camera_from_body: Pose
    mask: Array
    depth: Array

    @cached_property
    def coordinates(self) -> Array:
        """(size, size, 3) float32 amodal object coordinates in the body frame, or 0 outside the body."""
        camera_points = self.camera.unproject_pixels() * self.depth[..., None]
        body_points = transform_points(invert_pose(self.camera_from_body), camera_points)
        return (body_points * (self.depth > 0)[..., None]).astype(np.float32)


def encode_crops(crops: Sequence[ObjectCrop]) -> ImageRecord:
    """Encode an image's crops, stacked vertically into one RGB image, one mask and one depth image.

    Depth is quantized to 8 bits, which displaces a point only along its pixel's ray.

    Args:
        crops: Crops of equal size.

    Returns:
        The four `close_up` columns, or none if `crops` is empty.
    """
    if not crops:
        return {}
    rows = []
    quantized_depths = []
    for crop in crops:
        amodal_mask = crop.depth > 0
        near, far, _, _ = cv2.minMaxLoc(crop.depth, amodal_mask.view(np.uint8))  # Both are 0 for an empty mask.
        step = max(far - near, 1e-6) / _DEPTH_STEP_COUNT
        rows.append((crop.instance, crop.camera.K, crop.camera_from_body, near, step))
        quantized_depths.append((amodal_mask * np.rint(1 + (crop.depth - near) / step)).astype(np.uint8))
    return {
        "close_ups": np.array(rows, COLUMN_DTYPES["close_ups"]),
        "close_up_colour": encode_jpeg(np.vstack([crop.colour for crop in crops])),
        "close_up_mask": encode_png(np.vstack([crop.mask for crop in crops]).view(np.uint8)),
        "close_up_depth": encode_png(np.vstack(quantized_depths), cv2.IMWRITE_PNG_FILTER_SUB),
    }


def decode_crops(rows: Array, rgb_data: Array, mask_data: Array, depth_data: Array) -> list[ObjectCrop]:
    """Decode an image's crops.

    Args:
        rows: The image's rows in `close_ups`.
        rgb_data: Its bytes in `close_up_colour`.
        mask_data: Its bytes in `close_up_mask`.
        depth_data: Its bytes in `close_up_depth`.

    Returns:
        One crop for each row.
    """
    if not len(rows):
        return []
    rgb_images = np.vsplit(decode_image(rgb_data, as_rgb=True), len(rows))
    masks = np.vsplit(decode_image(mask_data), len(rows))
    quantized_depths = np.vsplit(decode_image(depth_data), len(rows))
    crops = []
    for row, rgb, mask, quantized_depth in zip(rows.tolist(), rgb_images, masks, quantized_depths, strict=True):
        instance, K, camera_from_body, near, step = row
        depth_table = near + np.arange(-1, 255, dtype=np.float32) * step
        depth_table[0] = 0
        crops.append(
            ObjectCrop(
                camera=Camera.from_matrix(K, *quantized_depth.shape),
                colour=rgb,
                instance=instance,
                camera_from_body=camera_from_body,
                mask=mask > 0,
                depth=cv2.LUT(quantized_depth, depth_table),
            )
        )
    return crops
