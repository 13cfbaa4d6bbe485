"""Held-out renders that differ from the meshes and the intrinsics as a real cell's images do."""

import math
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from activepose.dataset.depth_sensor import simulate_depth_sensor
from activepose.dataset.frame_labels import list_surface_properties
from activepose.dataset.records import decode_image, encode_jpeg
from activepose.estimation.observation import Observation
from activepose.generator.job import ShardRenderer
from activepose.generator.planning import make_generation_config, make_job
from activepose.geometry.cameras import Camera
from activepose.geometry.poses import Array, make_pose
from activepose.rendering.labels import Labels
from activepose.scenes.frames import Frame, Item
from activepose.scenes.scene import Scene
from activepose.scenes.sensor_schema import DepthSensorSpec

_SEED_OFFSET = 1_000_003  # Keeps these groups apart from the test datasets that users generate to evaluate a model.
# Standard deviations. Lengths in the image are in pixels, since they come from the sensor and its processing.
_PRINCIPAL_POINT_SIGMA = 0.5
_CONTOUR_BIAS_SIGMA = 0.4
_REGISTRATION_SIGMA = 0.7
_LOG_DEPTH_SCALE_SIGMA = 0.004
_LOG_EXPOSURE_SIGMA = 0.25
_LOG_WHITE_BALANCE_SIGMA = 0.05
_LOG_GAMMA_SIGMA = 0.15
_BLUR_SIGMA_RANGE = (0.3, 1.0)
_NOISE_SIGMA_RANGE = (0.5, 4.0)  # In gray levels.
_CONTOUR_WARP_SIGMA = 2.0  # The width of the band that a contour bias displaces.


class MismatchedView(NamedTuple):
    """One image of a group.

    Attributes:
        observation: What an estimator receives.
        frame: The true poses of the camera and the items. An item's pose places its mesh's center correctly.
        visible_fractions: The visible fraction of each labeled item, by instance value.
    """

    observation: Observation
    frame: Frame
    visible_fractions: dict[int, float]


class MismatchRenderer:
    """Renders groups of a scene's test split with errors in shape, intrinsics, contours and exposure. Close it.

    The errors of each body's size and of the focal length are those of the scene's `acceptance` section.

    Args:
        scene: The scene.
        seed: Seeds the groups and their errors.
        absence_probability: The probability that all instances of a part are left out of a group.

    Raises:
        UserError: A part cannot be placed or is never visible, or OpenGL cannot start.
    """

    def __init__(self, scene: Scene, seed: int, absence_probability: float) -> None:
        self._scene = scene
        self._absence_probability = absence_probability
        self._job = make_job(scene, make_generation_config(scene, "raster", seed=seed + _SEED_OFFSET, split="test"))
        self._renderer = ShardRenderer(self._job)

    def close(self) -> None:
        """Release the OpenGL context."""
        self._renderer.close()

    def render_group(self, group_index: int) -> list[MismatchedView]:
        """Render each view of a group. All share its errors. With a depth sensor, each even group has depth."""
        views = self._job.sampler.sample_group(group_index)
        rng = self._job.sampler.make_auxiliary_rng(group_index)
        acceptance = self._scene.spec.acceptance
        scales = {
            name: np.exp(rng.normal(0, acceptance.part_size) + _sample_shape_error(rng, acceptance.part_size))
            for name in self._scene.bodies
        }
        absent_names = [name for name in self._scene.parts if rng.random() < self._absence_probability]
        camera = _perturb_intrinsics(rng, views[0].frame.camera, acceptance.focal_length)
        contour_bias = rng.normal(0, _CONTOUR_BIAS_SIGMA)
        sensor = None if group_index % 2 else self._scene.spec.camera.depth_sensor
        mismatched_views = []
        for view in views:
            items = tuple(item for item in view.frame.items if not (item.instance and item.mesh in absent_names))
            scaled_items = tuple(self._scale_item(item, scales[item.mesh]) if item.instance else item for item in items)
            frame = replace(view.frame, camera=camera, items=scaled_items)
            labels = self._renderer.render_labels(frame, with_depth=sensor is not None)
            rgb = _degrade_image(rng, offset_contours(self._renderer.render_rgb(frame), labels.mask > 0, contour_bias))
            depth = None if sensor is None else _measure_depth(rng, frame, labels, rgb, sensor)
            mismatched_view = MismatchedView(
                observation=Observation(rgb=rgb, observed=view.observed, depth=depth),
                frame=replace(frame, items=items),
                visible_fractions={
                    item.instance: labels.coverage[item.instance].visible_fraction for item in items if item.instance
                },
            )
            mismatched_views.append(mismatched_view)
        return mismatched_views

    def _scale_item(self, item: Item, scale: Array) -> Item:
        """Scale an item about its mesh's center, by a (3,) factor."""
        center = self._scene.bodies[item.mesh].mesh.center
        x, y, z = scale.tolist()
        pose = item.world_from_mesh @ make_pose(translation=(1 - scale) * center)
        return replace(item, world_from_mesh=pose, scale=(x, y, z))


def offset_contours(rgb: Array, mask: Array, offset: float) -> Array:
    """Move the image's content near the boundary of a mask along the boundary's normal.

    Args:
        rgb: (h, w, 3) uint8 image.
        mask: (h, w) bool mask.
        offset: The outward displacement of the boundary, in pixels.

    Returns:
        The warped image.
    """
    smooth_mask = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), _CONTOUR_WARP_SIGMA)
    gradient_y, gradient_x = np.gradient(smooth_mask)
    gain = float(offset * _CONTOUR_WARP_SIGMA * np.sqrt(2 * np.pi))  # The inverse of the gradient at a straight edge.
    rows, columns = np.indices(mask.shape, np.float32)
    source_x = columns + gain * gradient_x
    source_y = rows + gain * gradient_y
    return cv2.remap(rgb, source_x, source_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _measure_depth(
    rng: np.random.Generator, frame: Frame, labels: Labels, rgb: Array, sensor: DepthSensorSpec
) -> Array:
    """Simulate the depth sensor, with an error in its scale and in its registration to the color image."""
    assert labels.depth is not None
    surfaces = list_surface_properties(frame)
    depth = simulate_depth_sensor(labels.depth, frame.camera, sensor, rng, rgb=rgb, mask=labels.mask, surfaces=surfaces)
    shift = np.column_stack([np.eye(2), rng.normal(0, _REGISTRATION_SIGMA, 2)])
    depth *= math.exp(rng.normal(0, _LOG_DEPTH_SCALE_SIGMA))
    return cv2.warpAffine(depth, shift, frame.camera.size, flags=cv2.INTER_NEAREST)


def _sample_shape_error(rng: np.random.Generator, sigma: float) -> Array:
    """Sample the (3,) logarithms of a stretch that preserves the volume."""
    log_scales = rng.normal(0, sigma, 3)
    return log_scales - log_scales.mean()


def _perturb_intrinsics(rng: np.random.Generator, camera: Camera, focal_sigma: float) -> Camera:
    zoom = float(np.exp(rng.normal(0, focal_sigma)))
    offset_x, offset_y = rng.normal(0, _PRINCIPAL_POINT_SIGMA, 2).tolist()
    return replace(camera, fx=zoom * camera.fx, fy=zoom * camera.fy, cx=camera.cx + offset_x, cy=camera.cy + offset_y)


def _degrade_image(rng: np.random.Generator, rgb: Array) -> Array:
    """Apply an exposure, a white balance and a gamma, then blur, noise and JPEG compression."""
    gains = np.exp(rng.normal(0, _LOG_EXPOSURE_SIGMA) + rng.normal(0, _LOG_WHITE_BALANCE_SIGMA, 3))
    curves = 255 * gains * np.linspace(0, 1, 256)[:, None, None] ** np.exp(rng.normal(0, _LOG_GAMMA_SIGMA))
    image = cv2.GaussianBlur(cv2.LUT(rgb, curves.astype(np.float32)), (0, 0), rng.uniform(*_BLUR_SIGMA_RANGE))
    image = image + rng.uniform(*_NOISE_SIGMA_RANGE) * rng.standard_normal(image.shape, np.float32)
    return decode_image(encode_jpeg(np.rint(image).clip(0, 255).astype(np.uint8)), as_rgb=True)
