"""The belief about a whole scene, and its update from one observation.

Array shapes use v for views, m for modes and s for constellation samples.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from activepose.errors import JobError
from activepose.geometry.poses import Array, invert_pose, transform_points
from activepose.planning.belief import Hypothesis, InstanceBelief
from activepose.planning.belief.occupancy_grid import OccupancyGrid
from activepose.planning.belief.visibility import CameraViews, Constellations
from activepose.planning.belief_update import associate_detections, initialize_instance, update_detected, update_missed
from activepose.planning.detectors import Detection, Detector, Expectation
from activepose.planning.gaussians import compute_camera_jacobian, compute_confidence_radii
from activepose.planning.looks import Look, Optics
from activepose.planning.measurement_model import (
    MAX_FREE_SPACE_FRACTION,
    discount_correlated_detection,
    penalize_implausible_detection,
    transform_to_world,
)
from activepose.planning.stereo import FREE, OCCLUDED, DepthMap, build_measured_depth, compute_stereo_depth

MIN_REPORTED_EXISTENCE = 0.5
_MIN_RETAINED_EXISTENCE = 0.02
# The probabilities that unknown clutter occludes a point: without a depth, and where stereo finds no texture.
_UNMEASURED_OCCLUSION_PROBABILITY = 0.4
_TEXTURELESS_OCCLUSION_PROBABILITY = 0.3
# The detector's own performance model is approximate, so its probabilities are clamped.
_MIN_DETECTION_PROBABILITY = 0.05
_MAX_DETECTION_PROBABILITY = 0.9
_VIEW_CORRELATION_RADIANS = math.radians(6)  # Views within about this angle have correlated errors.
_REPEATED_VIEW_WEIGHT = 0.05
_PRIOR_HEIGHT_METERS = 0.2  # Of the volume above the table over which the pose prior is uniform.
_SO3_VOLUME = 8 * math.pi**2


class _ModePredictions(NamedTuple):
    """(m,) arrays that describe each mode in the current observation, assuming that the mode is true."""

    detection_probabilities: Array
    feature_counts: Array
    free_space_fractions: Array


class Knowledge:
    """The scene belief: object instances, and an occupancy grid for the rest of the table.

    Args:
        detector: The detector that processes each observation.
        seed: The seed for sampling constellations.
        on_table: Whether the parts rest on the table. If False, there is no grid and no exploration.
        occlusion: Whether to model occlusion.

    Attributes:
        instances: The beliefs about all instances, confirmed or not, by ascending id.
        occupancy_grid: The grid, or None unless `on_table`.
    """

    def __init__(self, detector: Detector, seed: int = 0, *, on_table: bool = True, occlusion: bool = True) -> None:
        self.detector = detector
        self.instances: list[InstanceBelief] = []
        self.occupancy_grid = OccupancyGrid(detector.scene, list(detector.kinds.values())) if on_table else None
        self.occlusion = occlusion
        self._rng = np.random.default_rng(seed)
        self._instance_ids = itertools.count(1)
        self._visited_positions = np.empty((0, 3))
        work_area = float(detector.scene.work_area_size.prod())
        self._uniform_pose_density = 1 / (work_area * _PRIOR_HEIGHT_METERS * _SO3_VOLUME)

    @property
    def confirmed_instances(self) -> list[InstanceBelief]:
        """The instances whose existence is at least `MIN_REPORTED_EXISTENCE`."""
        return [instance for instance in self.instances if instance.existence >= MIN_REPORTED_EXISTENCE]

    @property
    def expected_undiscovered_count(self) -> float:
        """The prior number of further objects, before any space is excluded."""
        counts = Counter(instance.best_mode.kind.name for instance in self.confirmed_instances)
        max_remaining = sum(max(0, max_count - counts[name]) for name, max_count in self.detector.most.items())
        return min(2 + counts.total(), max_remaining)

    def remove_instance(self, instance_id: int) -> None:
        """Delete an instance that the robot has removed from the scene."""
        self.instances = [instance for instance in self.instances if instance.instance_id != instance_id]

    def propagate_motion(self, motion_covariance: Array, world_from_camera: Array) -> None:
        """Add the platform's odometry error to every instance (Eidenberger et al., equation 13).

        Args:
            motion_covariance: (6, 6) covariance of the error, as a twist in the camera frame.
            world_from_camera: The camera pose after the motion.
        """

        def add_motion_noise(hypothesis: Hypothesis) -> Hypothesis:
            jacobian = compute_camera_jacobian(world_from_camera, hypothesis.gaussian.pose[:3, 3])
            gaussian = hypothesis.gaussian.add_covariance(jacobian @ motion_covariance @ jacobian.T)
            return hypothesis._replace(gaussian=gaussian)

        self.instances = [
            replace(instance, hypotheses=tuple(map(add_motion_noise, instance.hypotheses)))
            for instance in self.instances
        ]

    def integrate_observation(self, observation: Look) -> None:
        """Run the detector, and update the instances and the occupancy grid.

        Args:
            observation: A single image or a stereo pair. Measured depth takes precedence over stereo matching.

        Raises:
            JobError: The detector returned a pose or covariance that is not finite.
        """
        detections = self._detect_objects(observation)
        depth = build_measured_depth(observation, self.detector.scene)
        depth = depth or compute_stereo_depth(observation, self._compute_min_depth(observation))
        camera_views = CameraViews(observation.optics.camera, observation.world_from_camera[None])
        updated = self._update_instances(observation, detections, camera_views, depth)
        self.instances = _suppress_overlaps(
            [instance for instance in updated if instance.existence > _MIN_RETAINED_EXISTENCE]
        )
        if self.occupancy_grid is not None:
            self._update_grid(self.occupancy_grid, camera_views, depth)
        self._visited_positions = np.vstack([self._visited_positions, observation.world_from_camera[:3, 3]])

    def sample_constellations(self, instances: Sequence[InstanceBelief]) -> Constellations:
        """Sample constellations of `instances` with this belief's random generator."""
        return Constellations(instances, self._rng, self.occlusion)

    def predict_detections(
        self, constellations: Constellations, camera_views: CameraViews, visible_fractions: Array, optics: Optics
    ) -> Expectation:
        """Evaluate the detector's performance model for every view, mode and sample.

        Args:
            constellations: The sampled belief.
            camera_views: The viewpoints.
            visible_fractions: (v, m, s) visible fractions of the camera-facing surfaces.
            optics: The sensor parameters.

        Returns:
            (v, m, s) arrays.
        """
        fields = np.zeros((len(Expectation._fields), *visible_fractions.shape))
        for mode_index, (_, kind, gaussian) in enumerate(constellations.modes):
            camera_positions = transform_points(invert_pose(gaussian.pose), camera_views.camera_positions)
            expectation = self.detector.expect(kind, camera_positions, visible_fractions[:, mode_index].T, optics)
            fields[:, :, mode_index] = np.swapaxes(expectation, 1, 2)
        return Expectation._make(fields)

    def compute_view_weights(
        self, camera_positions: Array, points: Array, min_weight: float = _REPEATED_VIEW_WEIGHT
    ) -> Array:
        """Compute how independent new views are of the earlier ones.

        Args:
            camera_positions: (v, 3) new camera positions in the world frame.
            points: (n, 3) observed points in the world frame.
            min_weight: The weight of a view from the same direction as an earlier one.

        Returns:
            (v, n) weights from `min_weight` to 1.
        """
        new_directions = _normalize_vectors(camera_positions[None] - points[:, None])
        visited_directions = _normalize_vectors(self._visited_positions[None] - points[:, None])
        max_cosines = (new_directions @ visited_directions.mT).max(axis=2, initial=-1).T
        return 1 - (1 - min_weight) * np.exp(-2 * (1 - max_cosines) / _VIEW_CORRELATION_RADIANS**2)

    def obstacles(self) -> Array:
        """Return (n, 4) vertical cylinders (x, y, radius, top) that enclose everything that may be on the table."""
        cylinders = [] if self.occupancy_grid is None else list(self.occupancy_grid.get_obstacle_cylinders())
        for instance in self.instances:
            for _, kind, gaussian in instance.modes:
                x, y, z = gaussian.pose[:3, 3]
                radius = kind.radius + compute_confidence_radii(gaussian.covariance)[0]
                cylinders.append((x, y, radius, z + radius))
        return np.reshape(cylinders, (-1, 4))

    def _detect_objects(self, observation: Look) -> list[Detection]:
        """Return the validated detections in the world frame."""
        detections = []
        for detection in self.detector.detect(observation):
            for _, kind, gaussian in detection.hypotheses:
                if not (np.isfinite(gaussian.pose).all() and np.isfinite(gaussian.covariance).all()):
                    raise JobError(
                        f"{type(self.detector).__name__}.detect returned a pose or covariance for {kind.name} "
                        "that is not finite."
                    )
            detections.append(transform_to_world(detection, observation))
        return detections

    def _update_instances(
        self, observation: Look, detections: list[Detection], camera_views: CameraViews, depth: DepthMap | None
    ) -> list[InstanceBelief]:
        """Return the posteriors of the existing instances, followed by a new instance for each unmatched detection."""
        matches = associate_detections(self.instances, detections)
        # New instances are occluders too, so they take part in the visibility prediction.
        instances = list(self.instances)
        for detection_index, detection in enumerate(detections):
            if detection_index not in matches.values():
                matches[len(instances)] = detection_index
                instances.append(initialize_instance(next(self._instance_ids), detection))
        constellations = self.sample_constellations(instances)
        predictions = self._predict_modes(observation.optics, constellations, camera_views, depth)

        posteriors = []
        for index, instance in enumerate(instances):
            mode_indices = np.flatnonzero(constellations.instance_indices == index)
            hypothesis_modes = [instance.find_mode_index(hypothesis) for hypothesis in instance.hypotheses]
            probabilities = predictions.detection_probabilities[mode_indices[hypothesis_modes]]
            if index not in matches:
                posteriors.append(update_missed(instance, probabilities.tolist()))
                continue
            detection = penalize_implausible_detection(
                detections[matches[index]],
                expected_feature_count=predictions.feature_counts[mode_indices[0]],
                free_space_fraction=predictions.free_space_fractions[mode_indices[0]],
            )
            if index >= len(self.instances):
                posteriors.append(initialize_instance(instance.instance_id, detection))
                continue
            center = detection.hypotheses[0].gaussian.pose[None, :3, 3]
            view_weight = self.compute_view_weights(observation.world_from_camera[None, :3, 3], center).item()
            detection = discount_correlated_detection(detection, view_weight)
            probabilities = np.maximum(probabilities, _MIN_DETECTION_PROBABILITY)
            posteriors.append(update_detected(instance, probabilities.tolist(), detection, self._uniform_pose_density))
        return posteriors

    def _predict_modes(
        self, optics: Optics, constellations: Constellations, camera_views: CameraViews, depth: DepthMap | None
    ) -> _ModePredictions:
        visibility = constellations.compute_feature_visibility(camera_views)[0]
        unmeasured_fractions = np.full(len(constellations.modes), float(self.occlusion))
        free_space_fractions = np.zeros_like(unmeasured_fractions)
        if depth is not None and self.occlusion:
            states = _classify_features(constellations, depth)
            feature_weights = visibility / (visibility.sum(axis=(1, 2), keepdims=True) + 1e-9)
            unmeasured_fractions = (feature_weights * np.isnan(states)).sum(axis=(1, 2))
            free_space_fractions = (feature_weights * (states == FREE)).sum(axis=(1, 2))
            visibility = visibility * (states != OCCLUDED)
        expectation = self.predict_detections(constellations, camera_views, visibility.sum(axis=-1)[None], optics)
        probabilities = np.minimum(expectation.chance[0].mean(axis=1), _MAX_DETECTION_PROBABILITY)
        probabilities = probabilities * (1 - _UNMEASURED_OCCLUSION_PROBABILITY * unmeasured_fractions)
        # Free space where the object should be is evidence against it, even if the detector would have missed it.
        depth_probabilities = np.clip(2.5 * (free_space_fractions - MAX_FREE_SPACE_FRACTION), 0, 0.98)
        view_weights = self.compute_view_weights(camera_views.camera_positions, constellations.mean_poses[:, :3, 3])
        return _ModePredictions(
            detection_probabilities=np.maximum(probabilities, depth_probabilities) * view_weights[0],
            feature_counts=expectation.features[0].mean(axis=1) * (1 - unmeasured_fractions),
            free_space_fractions=free_space_fractions,
        )

    def _update_grid(self, grid: OccupancyGrid, camera_views: CameraViews, depth: DepthMap | None) -> None:
        positions = grid.candidate_positions
        visibility = self.sample_constellations(self.instances).compute_point_visibility(camera_views, positions)[0]
        states = np.full(len(positions), np.nan)
        if depth is not None:
            grid.integrate_depth(depth)
            states = depth.classify_points(positions, 0.6 * grid.max_object_radius)
        if self.occlusion:
            unknown_visibility = 1.0 if depth is None else 1 - _TEXTURELESS_OCCLUSION_PROBABILITY
            visibility = visibility * np.where(np.isnan(states), unknown_visibility, states != OCCLUDED)
        probabilities = grid.compute_detection_probabilities(visibility)
        if self.occlusion and depth is None:
            probabilities = probabilities * (1 - _UNMEASURED_OCCLUSION_PROBABILITY)
        view_weights = self.compute_view_weights(camera_views.camera_positions, positions, min_weight=0)
        grid.update_undetected(probabilities * view_weights[0])

    def _compute_min_depth(self, observation: Look) -> float:
        """Return a lower bound on the distance from the camera to any relevant surface, in meters."""
        table_diagonal = math.hypot(*self.detector.scene.spec.table.size)
        max_object_radius = max(kind.radius for kind in self.detector.kinds.values())
        scene_radius = max(table_diagonal / 3, max_object_radius)
        distance = float(np.linalg.norm(observation.world_from_camera[:3, 3]))
        return max(distance - 1.2 * scene_radius, 0.3 * distance, 2 * observation.optics.baseline)


def _classify_features(constellations: Constellations, depth: DepthMap) -> Array:
    """Return the (m, s, features) result of `DepthMap.classify_points`, with margins for each mode's uncertainty."""
    margins = np.array(
        [
            0.25 * mode.kind.radius + compute_confidence_radii(mode.gaussian.covariance)[0]
            for mode in constellations.modes
        ]
    )[:, None, None]
    states = depth.classify_points(constellations.feature_points, margins)
    # A textureless occluder has a measured depth only at its edges.
    filled_states = depth.fill_holes().classify_points(constellations.feature_points, margins)
    states[filled_states == OCCLUDED] = OCCLUDED
    return states


def _suppress_overlaps(instances: list[InstanceBelief]) -> list[InstanceBelief]:
    """Apply non-maximum suppression, preferring the higher existence and then the lower pose entropy."""
    ranked = sorted(
        instances, key=lambda instance: (-round(instance.existence, 1), instance.best_mode.gaussian.entropy)
    )
    retained: list[InstanceBelief] = []
    for candidate in ranked:
        if not any(instance.best_mode.has_overlap(candidate.best_mode) for instance in retained):
            retained.append(candidate)
    return sorted(retained, key=lambda instance: instance.instance_id)


def _normalize_vectors(vectors: Array) -> Array:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)
