"""A log-odds occupancy grid of the space above the table, and the distribution of undiscovered objects in it."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.ndimage import uniform_filter

from activepose.geometry.poses import Array, invert_pose, transform_points
from activepose.planning.belief import Hypothesis
from activepose.planning.kinds import Kind
from activepose.planning.stereo import FREE, SURFACE, DepthMap
from activepose.scenes.scene import Scene

_WORK_AREA_VOXELS = 48  # Along its longer side.
_MAX_VOXELS_PER_AXIS = 128  # The grid spans the whole table, since the arm avoids whatever was not observed to be free.
_FREE_LOG_ODDS = -2.0  # Per observation.
_OCCUPIED_LOG_ODDS = 1.5
_MAX_LOG_ODDS = 6.0
_UNOCCLUDED_DETECTION_PROBABILITY = 0.97
# One observation excludes a position if a quarter of an object there would be in free space.
_SPACE_CARVING_WEIGHT = 4.0
_MAX_LAYER_COUNT = 4
_LAYER_PROBABILITY_RATIO = 0.5  # Of a layer of candidate positions to the one below.
_CLUTTER_MARGIN_VOXELS = 1.5  # From the table and from known objects.


class OccupancyGrid:
    """Tracks free space, clutter of unknown class, and where an undiscovered object can still be.

    Attributes:
        height: The height of the grid above the table, in meters.
        voxel_size: The edge length of a voxel, in meters.
        max_object_radius: The largest bounding radius of the object classes, in meters.
        candidate_positions: (n, 3) possible object centers, in voxel layers. The first is near the top of the lowest
            object on the floor. A scene with physics has up to three more, for objects that lie on others.
    """

    def __init__(self, scene: Scene, object_classes: Sequence[Kind]) -> None:
        table_size = np.array(scene.spec.table.size)
        self.max_object_radius = max(kind.radius for kind in object_classes)
        self.height = max(scene.spec.clutter.size[1], 2 * self.max_object_radius, scene.max_pile_height)
        grid_size = np.append(table_size, self.height)
        work_area_side = max(scene.work_area_size.max(), self.height)
        self.voxel_size = float(max(work_area_side / _WORK_AREA_VOXELS, grid_size.max() / _MAX_VOXELS_PER_AXIS))
        shape = np.ceil(grid_size / self.voxel_size).astype(int).tolist()
        voxel_coordinates = np.moveaxis(np.indices(shape), 0, -1) + 0.5
        origin = np.array([shape[0] / 2, shape[1] / 2, 0])
        self._voxel_centers = (voxel_coordinates - origin) * self.voxel_size
        self._log_odds = np.zeros(shape)

        self._min_half_extent = min(kind.occluder_half_extents.min() for kind in object_classes)
        layer_heights = _compute_layer_heights(scene, object_classes)
        self._candidate_layers = np.unique(np.minimum((layer_heights / self.voxel_size).astype(int), shape[2] - 1))
        self._kernel_size = 2 * int(self._min_half_extent / self.voxel_size) + 1  # Spans the narrowest object.
        axis_distances = np.abs(self._voxel_centers[:, :, 0, :2])
        self._candidate_mask = (axis_distances < (scene.placement_size + self.voxel_size) / 2).all(axis=2)
        layer_shape = (self._candidate_mask.any(axis=1).sum(), self._candidate_mask.any(axis=0).sum())
        self._candidate_shape = (len(self._candidate_layers), *layer_shape)
        self.candidate_positions = self._select_candidates(self._voxel_centers[:, :, self._candidate_layers])
        layer_weights = _LAYER_PROBABILITY_RATIO ** np.arange(len(self._candidate_layers))
        self._prior_probabilities = np.repeat(layer_weights / layer_weights.sum(), math.prod(layer_shape))
        self._prior_probabilities /= math.prod(layer_shape)
        self._miss_probabilities = np.ones(len(self.candidate_positions))

    def integrate_depth(self, depth: DepthMap) -> None:
        """Update the occupancy of every voxel that `depth` observes."""
        states = depth.classify_points(self._voxel_centers, self.voxel_size / 2)
        log_odds = self._log_odds + _FREE_LOG_ODDS * (states == FREE) + _OCCUPIED_LOG_ODDS * (states == SURFACE)
        self._log_odds = log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)

    def compute_detection_probabilities(self, visibility: Array) -> Array:
        """Compute the probability of detecting an object at each candidate position.

        Args:
            visibility: (..., n) probabilities that the candidate positions are visible.

        Returns:
            (..., n) detection probabilities.
        """
        visibility_grid = visibility.reshape(*visibility.shape[:-1], *self._candidate_shape)
        visible_fractions = uniform_filter(visibility_grid, self._kernel_size, mode="nearest", axes=(-2, -1))
        visible_fractions = visible_fractions.reshape(visibility.shape)
        return _UNOCCLUDED_DETECTION_PROBABILITY * np.clip(1.7 * visible_fractions - 0.1, 0, 1)

    def update_undetected(self, detection_probabilities: Array) -> None:
        """Record an observation that had these (n,) detection probabilities at the candidate positions."""
        self._miss_probabilities *= 1 - detection_probabilities

    def compute_undiscovered_probabilities(self, known_objects: Sequence[Hypothesis]) -> Array:
        """Compute where one object can have remained undiscovered. Its prior is uniform within each layer.

        Args:
            known_objects: Objects whose space is excluded.

        Returns:
            (n,) probabilities that the object is at each candidate position and has not been detected.
        """
        free_log_odds = np.minimum(self._log_odds[:, :, self._candidate_layers], 0)
        mean_log_odds = uniform_filter(free_log_odds, self._kernel_size, mode="nearest", axes=(0, 1))
        likelihoods = np.exp(_SPACE_CARVING_WEIGHT * self._select_candidates(mean_log_odds))
        is_vacant = ~_is_near_objects(self.candidate_positions, known_objects, self._min_half_extent)
        return likelihoods * self._miss_probabilities * is_vacant * self._prior_probabilities

    def get_clutter_points(self, known_objects: Sequence[Hypothesis]) -> Array:
        """Return the (n, 3) centers of occupied voxels that belong to neither the table nor `known_objects`."""
        margin = _CLUTTER_MARGIN_VOXELS * self.voxel_size
        points = self._voxel_centers[(self._log_odds > 0) & (self._voxel_centers[..., 2] > margin)]
        return points[~_is_near_objects(points, known_objects, margin)]

    def get_obstacle_cylinders(self) -> Array:
        """Return (n, 4) vertical cylinders (x, y, radius, top) that enclose all voxels not observed to be free."""
        voxel_tops = self._voxel_centers[..., 2] + self.voxel_size / 2
        tops = np.where(self._log_odds > _FREE_LOG_ODDS, voxel_tops, 0).max(axis=2).ravel()
        centers = self._voxel_centers[:, :, 0, :2].reshape(-1, 2)
        radii = np.full(len(tops), self.voxel_size / math.sqrt(2))
        return np.column_stack([centers, radii, tops])

    def _select_candidates(self, layers: Array) -> Array:
        """Convert (x, y, layer, ...) voxel values to (n, ...) values at `candidate_positions`."""
        return np.concatenate(np.moveaxis(layers[self._candidate_mask], 1, 0))


def _compute_layer_heights(scene: Scene, object_classes: Sequence[Kind]) -> Array:
    """Return the z of each layer of candidate positions, from the floor up to the top of a pile."""
    interior = None if scene.container is None else scene.container.interior
    floor_height = 0.0 if interior is None else interior.floor_height
    min_object_height = min(kind.min_resting_height for kind in object_classes) - floor_height
    lowest = floor_height + 0.75 * min_object_height
    highest = (
        interior.rim_height if interior is not None and interior.is_enclosed else (lowest + scene.max_pile_height) / 2
    )
    if highest <= lowest or not any(scene.is_piled(kind.part) for kind in object_classes):
        return np.array([lowest])
    return np.linspace(
        lowest, highest, min(_MAX_LAYER_COUNT, 1 + int((highest - lowest) / max(min_object_height, 1e-6)))
    )


def _is_near_objects(points: Array, objects: Sequence[Hypothesis], margin: float) -> Array:
    """Return an (n,) mask of the (n, 3) `points` that are within `margin` of an object's occluder box."""
    is_near = np.zeros(len(points), bool)
    for _, kind, gaussian in objects:
        local_points = transform_points(invert_pose(gaussian.pose), points)
        box_offsets = np.maximum(np.abs(local_points) - kind.occluder_half_extents, 0)
        is_near |= np.linalg.norm(box_offsets, axis=1) < margin
    return is_near
