"""Samples of an object's visible surface from all directions, which the rotation search scores."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import igl
import numpy as np

from activepose.estimation.dense.config import ObjectConfig
from activepose.geometry.cameras import Camera
from activepose.geometry.mesh.triangle_mesh import Mesh
from activepose.geometry.poses import Array, Pose, look_at, make_pose

_DIRECTION_COUNT = 160
_IMAGE_SIDE = 24  # In pixels.
_CAMERA_DISTANCE = 8.0  # In diameters.
_POINT_COUNT = 32  # For each direction.


class ViewTemplates(NamedTuple):
    """k visible points from each of n view directions.

    Attributes:
        rotations: (n, 3, 3) rotations from the body frame to the camera frame.
        points: (n, k, 3) points in the body frame, in diameters from the center.
        fragment_indices: (n, k) surface fragment of each point.
    """

    rotations: Array
    points: Array
    fragment_indices: Array


def compute_view_templates(mesh: Mesh, config: ObjectConfig) -> ViewTemplates:
    """Cast rays at a mesh from the directions of a Fibonacci lattice.

    Args:
        mesh: The object's mesh.
        config: Its center, diameter and fragments.

    Returns:
        The templates of the directions from which any surface is visible.
    """
    rng = np.random.default_rng(0)
    vertices = np.ascontiguousarray(config.normalize_points(mesh.vertices), np.float64)
    faces = np.ascontiguousarray(mesh.faces, np.int64)
    tree = igl.AABB()
    tree.init(vertices, faces)
    center = np.array([0.0, 0.0, _CAMERA_DISTANCE])
    rays = Camera.from_crop_center(center, 1 / _IMAGE_SIDE, _IMAGE_SIDE).unproject_pixels().reshape(-1, 3)
    rotations = []
    points = []
    for index in range(_DIRECTION_COUNT):
        z = 1 - (2 * index + 1) / _DIRECTION_COUNT
        azimuth = index * math.pi * (3 - math.sqrt(5))
        radius = math.sqrt(1 - z * z)
        rotation = look_at((radius * math.cos(azimuth), radius * math.sin(azimuth), z), (0, 0, 0))[:3, :3].T
        origins = np.tile(-center @ rotation, (len(rays), 1))
        directions = rays @ rotation
        face_indices, depths, _ = map(np.asarray, tree.intersect_ray_first(vertices, faces, origins, directions))
        is_hit = face_indices >= 0
        if not is_hit.any():  # A sheet, seen edge-on.
            continue
        visible_points = origins[is_hit] + depths[is_hit, None] * directions[is_hit]
        positions = (np.arange(_POINT_COUNT) + rng.random()) * len(visible_points) / _POINT_COUNT
        rotations.append(rotation)
        points.append(visible_points[positions.astype(int)])
    all_points = np.reshape(points, (-1, _POINT_COUNT, 3))
    nearest_fragments = config.create_fragments().compute_training_targets(all_points.reshape(-1, 3))[0][:, 0]
    return ViewTemplates(
        rotations=np.reshape(rotations, (-1, 3, 3)),
        points=all_points.astype(np.float32),
        fragment_indices=nearest_fragments.reshape(-1, _POINT_COUNT).astype(np.int32),
    )


def iter_template_views(
    config: ObjectConfig, templates: ViewTemplates, view_count: int, side: int
) -> Iterator[tuple[Camera, Pose]]:
    """Yield a camera of `side` pixels and a `camera_from_body` for about `view_count` of the templates' directions."""
    center = np.array([0.0, 0.0, _CAMERA_DISTANCE * config.diameter])
    camera = Camera.from_crop_center(center, 1.1 * config.diameter / side, side)
    stride = max(1, len(templates.rotations) // view_count)
    for rotation in templates.rotations[stride // 2 :: stride]:
        yield camera, make_pose(rotation, center - rotation @ config.centre)
