"""What the depth search derives from an object's view templates and symmetries. Lengths are in diameters."""

import math

import cv2
import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from activepose.estimation.dense.config import ObjectConfig
from activepose.estimation.dense.contour_renderer import ContourRenderer
from activepose.estimation.dense.depth.appearance import compute_chromaticities, find_contour_pixels
from activepose.estimation.dense.depth.table_cache import load_depth_tables
from activepose.estimation.dense.view_templates import ViewTemplates, iter_template_views
from activepose.geometry.poses import Array, transform_points
from activepose.scenes.symmetry_specs import parse_symmetry_spec

_NEIGHBOR_COUNT = 3  # The number of view directions whose points score one pose.
_GENERIC_DIRECTION = np.array([0.36, 0.48, 0.8])  # It is on no likely axis of symmetry.
_CANONICAL_MARGIN = 0.04
_RESTART_ANGLES = np.radians([-135, -90, -45, -20, 20, 45, 90, 135, 180])  # About each principal axis.
_MAX_NEAR_SYMMETRY_COUNT = 12
_MAX_SYMMETRY_COUNT = 96
_COLOR_VIEW_COUNT = 20
_COLOR_RENDER_SIDE = 48  # In pixels.
_CONTOUR_POINT_COUNT = 64
_CONTOUR_RENDER_SIDE = 56
_DUPLICATE_TRACE = 1 + 2 * math.cos(math.radians(14))
_DUPLICATE_DISTANCE = 0.06


class SearchTemplates:
    """The tables of one object, for n view directions with k points each.

    A pose here is a (3, 4) float32 transform into the body frame, whose origin is the object's center.

    Args:
        config: The object's center, diameter and symmetries.
        templates: Its visible points.
        principal_axes: (3, 3) axes as rows.
        near_symmetries: (m, 4, 4) transforms in the body frame, in meters.
        renderer: A renderer that has its mesh.
        has_color_pattern: Whether to sample the mesh's colors.

    Attributes:
        directions: (n, 3) optical axes in the body frame.
        depths: (n, k) depth of each point behind the center.
        is_canonical: (n,) true for about one of each set of symmetry-equivalent directions.
        points: (n, 3, 3 k) points of each direction and of its nearest neighbors.
        fragment_indices: (n, 3 k) fragments of those points.
        chromaticities: (3, n, 3 k) results of `compute_chromaticities` for those points, or None without colors.
        contour_points: (n, 3, c) samples of each direction's silhouette and occluding contours.
        contour_normals: (n, 3, c) unit normals of those contours, perpendicular to the direction.
        contour_weights: (n,) contour length for each sample.
    """

    def __init__(
        self,
        config: ObjectConfig,
        templates: ViewTemplates,
        principal_axes: Array,
        near_symmetries: Array,
        renderer: ContourRenderer,
        has_color_pattern: bool,
    ) -> None:
        symmetries = parse_symmetry_spec(config.symmetries)
        self.directions = templates.rotations[:, 2].astype(np.float32)
        self.depths: Array = np.einsum("nki,ni->nk", templates.points, self.directions)
        heights = self.directions @ symmetries.sample_transforms(6)[:, :3, :3] @ _GENERIC_DIRECTION
        self.is_canonical: Array = heights[0] > heights.max(axis=0) - _CANONICAL_MARGIN
        neighbors = np.argsort(-self.directions @ self.directions.T, axis=1)[:, :_NEIGHBOR_COUNT]
        self.points = np.ascontiguousarray(templates.points[neighbors].reshape(len(neighbors), -1, 3).mT)
        self.fragment_indices = templates.fragment_indices[neighbors].reshape(len(neighbors), -1)
        self.chromaticities: Array | None = None
        if has_color_pattern:
            colors = load_depth_tables("template_colors", _sample_colors, config, templates, renderer)["colors"]
            self.chromaticities = compute_chromaticities(colors[:, neighbors].reshape(3, len(neighbors), -1))
        contours = load_depth_tables("template_contours", _sample_contours, config, templates, renderer)
        self.contour_points = contours["points"]
        self.contour_normals = contours["normals"]
        self.contour_weights = contours["weights"]
        self._symmetry_rotations = symmetries.sample_transforms(24)[:_MAX_SYMMETRY_COUNT, :3, :3].astype(np.float32)

        rotation_vectors = (_RESTART_ANGLES[:, None, None] * principal_axes).reshape(-1, 3)
        rotations = np.pad(Rotation.from_rotvec(rotation_vectors).as_matrix(), ((0, 0), (0, 0), (0, 1)))
        transforms = near_symmetries[:_MAX_NEAR_SYMMETRY_COUNT, :3].copy()
        transforms[..., 3] = config.normalize_points(transforms[..., :3] @ config.centre + transforms[..., 3])
        self._restart_transforms = np.concatenate([rotations, transforms], dtype=np.float32)

    def make_restart_poses(self, pose: Array) -> Array:
        """Return the (m, 3, 4) rotations of a `pose` about the principal axes, and its near-symmetries."""
        poses: Array = self._restart_transforms[..., :3] @ pose
        poses[..., 3] += self._restart_transforms[..., 3]
        return poses

    def select_distinct_poses(self, poses: Array, scores: Array, max_count: int) -> Array:
        """Return the indices of the best of (m, 3, 4) `poses` that no better one duplicates, modulo symmetry."""
        order = np.argsort(-scores)[: 3 * max_count + 8]
        rotations = poses[order, :, :3]
        centers = (poses[order, None, :, 3] @ rotations)[:, 0]
        equivalents = (self._symmetry_rotations[:, None] @ rotations).reshape(-1, len(order), 9)
        is_duplicate = (equivalents @ rotations.reshape(-1, 9).T).max(axis=0) > _DUPLICATE_TRACE
        is_duplicate &= np.square(centers[:, None] - centers).sum(axis=2) < _DUPLICATE_DISTANCE**2
        return np.asarray(order[~np.tril(is_duplicate, -1).any(axis=1)][:max_count])


def _sample_contours(config: ObjectConfig, templates: ViewTemplates, renderer: ContourRenderer) -> dict[str, Array]:
    """Return the float32 `contour_points`, `contour_normals` and `contour_weights` of `SearchTemplates`."""
    view_count = len(templates.rotations)
    points, normals = np.zeros((2, view_count, 3, _CONTOUR_POINT_COUNT), np.float32)
    weights = np.zeros(view_count, np.float32)
    for index, (camera, pose) in enumerate(iter_template_views(config, templates, view_count, _CONTOUR_RENDER_SIDE)):
        rendered = renderer.render_points(camera, pose)
        pixel_size = float(transform_points(pose, np.array(config.centre))[2] / camera.fx)
        is_step, step_orientations = find_contour_pixels(rendered[..., 3] / pixel_size)
        if sample_count := len(step_orientations):
            selected = np.arange(_CONTOUR_POINT_COUNT) * sample_count // _CONTOUR_POINT_COUNT
            angles = np.arctan2(*step_orientations[selected].T[::-1]) / 2
            points[index] = config.normalize_points(rendered[is_step][selected, :3]).T
            normals[index] = pose[:2, :3].T @ [np.cos(angles), np.sin(angles)]
            weights[index] = pixel_size / config.diameter * sample_count / _CONTOUR_POINT_COUNT
    return {"points": points, "normals": normals, "weights": weights}


def _sample_colors(config: ObjectConfig, templates: ViewTemplates, renderer: ContourRenderer) -> dict[str, Array]:
    """Return the (3, n, k) float32 colors of the template points, each averaged over its neighborhood."""
    points = []
    colors = []
    for camera, pose in iter_template_views(config, templates, _COLOR_VIEW_COUNT, _COLOR_RENDER_SIDE):
        appearance = renderer.render_appearance(camera, pose)
        is_object = appearance.points[..., 3] > 0
        sums = cv2.blur(appearance.colors, (3, 3))[is_object]
        points.append(config.normalize_points(appearance.points[is_object][:, :3]))
        colors.append(sums[:, :3] / sums[:, 3:])
    _, nearest = KDTree(np.concatenate(points)).query(templates.points)
    return {"colors": np.concatenate(colors).T[:, nearest]}
