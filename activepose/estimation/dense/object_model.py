"""An object that the dense method estimates: its geometry, and the poses that the scene allows it."""

import math
from bisect import bisect_right
from functools import cached_property

import numpy as np

from activepose.estimation.dense.config import MIN_CROWDED_COUNT, ObjectConfig
from activepose.estimation.dense.consistency import ViewConsistency, compute_view_consistency
from activepose.estimation.dense.contour_correction import ContourCorrection, ContourCorrectionField
from activepose.estimation.dense.contour_renderer import ContourRenderer
from activepose.estimation.dense.correspondences import CorrespondencePrediction
from activepose.estimation.dense.depth.distance_field import DistanceField
from activepose.estimation.dense.depth.search_templates import SearchTemplates
from activepose.estimation.dense.object_geometry import ObjectGeometry
from activepose.estimation.dense.pose_constraints import UNCONSTRAINED_POSE, PoseConstraint, create_pose_constraint
from activepose.estimation.dense.reflections import Reflection
from activepose.estimation.dense.rotation_search import RotationScores, RotationSearch
from activepose.geometry.mesh.solid_query import SolidQuery
from activepose.geometry.mesh.triangle_mesh import Mesh
from activepose.geometry.poses import Array, Pose, invert_pose, make_pose, transform_points
from activepose.geometry.symmetry.pose_averaging import find_nearest_equivalent_pose, find_nearest_rotation_about_axis
from activepose.optimization.pose_solver import ExtrinsicPrior, PoseSolution
from activepose.rendering.surface_renderer import SurfaceRenderer
from activepose.scenes.observed import Observed
from activepose.scenes.scene import Scene
from activepose.scenes.symmetry_specs import parse_symmetry_spec

_MIN_CAMERA_HEIGHT_SIGMAS = 8  # Nearer to the support plane than this, a ray's intersection with it is unreliable.
_MAX_SOLID_ERROR = 0.003  # In diameters.
_RAY_DIRECTION_DISCOUNT = 0.95  # One view determines the center's ray far better than its depth.


class ObjectModel:
    """One part or fixture.

    Args:
        index: Its index in `DenseConfig.bodies`.
        config: Its entry there.
        scene: The scene that contains it.
        geometry: What was derived from its mesh.
        surface_renderer: The renderer that all objects share.
        contour_correction: The correction that `adapt` fitted, if any.

    Attributes:
        center: (3,) center in the body frame, in meters.
        diameter: In meters.
        part: The scene's part, or None for a fixture.
        has_color_pattern: Whether it is rendered with a texture or with vertex colors that are not uniform.
        min_instance_count: The fewest instances that the scene has. It is 0 for a fixture.
        max_instance_count: The most instances that the scene has.
        is_crowded: Whether that is enough for a pile, in which the instances are adjacent in an image.
        min_visible_count: The fewest instances that the images should show. A pile hides most of its own.
    """

    def __init__(
        self,
        index: int,
        config: ObjectConfig,
        scene: Scene,
        geometry: ObjectGeometry,
        surface_renderer: SurfaceRenderer,
        contour_correction: ContourCorrection | None,
    ) -> None:
        self.index = index
        self.config = config
        self.name = config.name
        self.center = np.array(config.centre)
        self.diameter = config.diameter
        self.symmetries = parse_symmetry_spec(config.symmetries)
        self.renderer = ContourRenderer(scene.bodies[self.name].mesh, geometry, surface_renderer)
        self.part = scene.parts.get(self.name)
        self.uses_mesh_colors = scene.bodies[self.name].uses_mesh_colors
        self.has_color_pattern = self.uses_mesh_colors and not scene.bodies[self.name].mesh.has_uniform_color
        self.correction_field = ContourCorrectionField(contour_correction) if contour_correction else None
        self.min_instance_count = self.part.spec.count[0] if self.part else 0
        self.max_instance_count = self.part.spec.count[1] if self.part else 1
        self.is_crowded = self.max_instance_count >= MIN_CROWDED_COUNT
        self.min_visible_count = min(self.min_instance_count, 1) if self.is_crowded else self.min_instance_count
        self._fragments = config.create_fragments()
        self._geometry = geometry
        self._rotation_search = RotationSearch(config, geometry.templates)
        self._constraint = create_pose_constraint(config, scene)

    @cached_property
    def principal_axes(self) -> Array:
        """The (3, 3) principal axes of the visible surface in the body frame, as rows."""
        return np.linalg.eigh(np.cov(self._geometry.templates.points.reshape(-1, 3).T)).eigenvectors.T

    @cached_property
    def distance_field(self) -> DistanceField:
        """The surface for ICP. It is computed for the first view that has depth."""
        return DistanceField(self.config, self.renderer, self._geometry.templates)

    @cached_property
    def search_templates(self) -> SearchTemplates:
        """The tables of the depth search."""
        geometry = self._geometry
        return SearchTemplates(
            self.config,
            geometry.templates,
            self.principal_axes,
            geometry.near_symmetries,
            self.renderer,
            self.has_color_pattern,
        )

    @cached_property
    def solid(self) -> SolidQuery:
        """The solid of the coarsest level of detail that is accurate enough to test for interpenetration."""
        surface = self._geometry.levels[bisect_right(self._geometry.level_errors, _MAX_SOLID_ERROR * self.diameter) - 1]
        return SolidQuery(Mesh(surface.vertices + surface.origin, surface.faces))

    def get_pose_constraint(self, observed: Observed) -> PoseConstraint:
        """Return the scene's constraint if `observed` reports the object's frame, and else no constraint."""
        return self._constraint if self.name in observed.world_from_frame else UNCONSTRAINED_POSE

    def select_near_symmetries(self, twist_basis: Array) -> Array:
        """Return the (k, 4, 4) near-symmetries, in the body frame, that respect the constraint with `twist_basis`."""
        near_symmetries = self._geometry.near_symmetries
        plane_normal = self._constraint.plane_normal
        if twist_basis.shape[1] == 6 or plane_normal is None or not len(near_symmetries):
            return near_symmetries
        rotations = (near_symmetries[:, None] @ self.symmetries.sample_transforms(36))[..., :3, :3]
        return near_symmetries[(rotations @ plane_normal @ plane_normal).max(axis=1) > 0.99]

    def select_reflections(self, twist_basis: Array) -> list[Reflection]:
        """Return the near-reflections that respect the constraint with `twist_basis`."""
        return self._geometry.free_reflections if twist_basis.shape[1] == 6 else self._geometry.planar_reflections

    def project_to_support_plane(self, center: Array, observed: Observed) -> Array | None:
        """Move a detected center along its ray to the height of a part that rests on the table.

        Args:
            center: (3,) position in the camera frame, in meters.
            observed: The view's reported poses.

        Returns:
            The moved center, or `center` if no plane applies, or None if its depth is wrong by a factor of 2 or more.
        """
        constraint = self.get_pose_constraint(observed)
        if constraint is UNCONSTRAINED_POSE or self.part is None or self.part.spec.grasp:
            return center
        frame_from_camera = invert_pose(observed.get_world_pose(self.name)) @ observed.world_from_camera
        camera_height = frame_from_camera[2, 3] - transform_points(constraint.rest_pose, self.center)[2]
        position_sigma, angle_sigma = observed.camera_sigma
        height_sigma = math.hypot(position_sigma, angle_sigma * np.linalg.norm(center))
        if camera_height < _MIN_CAMERA_HEIGHT_SIGMAS * height_sigma:
            return center
        detected_height = -(frame_from_camera[:3, :3] @ center)[2]
        if 0.5 * camera_height < detected_height < 2 * camera_height:
            return center * (camera_height / detected_height)
        return None

    def find_coarse_poses(
        self, prediction: CorrespondencePrediction, observed: Observed, max_count: int = 3
    ) -> list[Pose]:
        """Return coarse `camera_from_body` that fit `prediction` and the constraint in that view, the best first."""
        return self._rotation_search.find_coarse_poses(
            prediction, self._compute_direction_pairs(observed), 3 * observed.camera_sigma[1], max_count
        )

    def score_rotations(self, prediction: CorrespondencePrediction, observed: Observed) -> RotationScores:
        """Score each grid rotation that the constraint admits in the view of `prediction`."""
        direction_pairs = self._compute_direction_pairs(observed)
        return self._rotation_search.score_rotations(prediction, direction_pairs, 3 * observed.camera_sigma[1])

    def compute_consistency(self, prediction: CorrespondencePrediction, camera_from_body: Pose) -> ViewConsistency:
        """Call `compute_view_consistency` for this object."""
        return compute_view_consistency(
            prediction, camera_from_body, self.config, self._fragments, self.renderer, self.has_color_pattern
        )

    def initialize_solution(
        self, prior: ExtrinsicPrior, view_index: int, camera_from_body: Pose, constraint: PoseConstraint
    ) -> PoseSolution:
        """Create the solver's initial state from a pose in one view.

        Args:
            prior: The distribution of the extrinsic errors.
            view_index: The view of `camera_from_body`.
            camera_from_body: An unconstrained pose.
            constraint: The admissible poses.

        Returns:
            An unsolved solution, at the admissible pose that looks most similar in that view.
        """
        camera_from_frame, _ = prior.error_model.linearize_camera_from_frame(view_index, self.name, prior.mean)
        frame_from_camera = invert_pose(camera_from_frame)
        frame_from_body = frame_from_camera @ camera_from_body
        if constraint is not UNCONSTRAINED_POSE:
            frame_from_body = self._project_to_constraint(frame_from_body, frame_from_camera[:3, 3], constraint)
        return PoseSolution(
            prior=prior,
            object_name=self.name,
            center=self.center,
            diameter=self.diameter,
            twist_basis=constraint.twist_basis,
            frame_from_body=frame_from_body,
            extrinsic_errors=prior.mean,
        )

    def add_symmetry_variance(self, covariance: Array, frame_from_body: Pose) -> Array:
        """Return the (6, 6) `covariance` of a pose, plus 1 rad^2 about each axis of continuous symmetry."""
        covariance = covariance.copy()
        for axis, _ in self.symmetries.continuous:
            axis_in_frame = frame_from_body[:3, :3] @ axis
            covariance[3:, 3:] += np.outer(axis_in_frame, axis_in_frame)
        return covariance

    def translate_to_center(self, camera_from_body: Pose, center: Array) -> Pose:
        """Return the pose with the rotation of `camera_from_body` that puts the object's center at (3,) `center`."""
        return make_pose(camera_from_body[:3, :3], center - camera_from_body[:3, :3] @ self.center)

    def compute_pose_distance(self, pose_a: Pose, pose_b: Pose) -> float:
        """Return the approximate displacement of a surface point between two poses, modulo symmetry, in diameters."""
        difference = find_nearest_equivalent_pose(pose_a, pose_b, self.symmetries) - pose_b
        center_offset = difference[:3, :3] @ self.center + difference[:3, 3]
        return math.hypot(np.linalg.norm(center_offset) / self.diameter, np.linalg.norm(difference[:3, :3]) / 4)

    def compute_rotation_distance(self, pose_a: Pose, pose_b: Pose) -> float:
        """Return `compute_pose_distance` with the two centers aligned."""
        aligned_pose_a = self.translate_to_center(pose_a, transform_points(pose_b, self.center))
        return self.compute_pose_distance(aligned_pose_a, pose_b)

    def _compute_direction_pairs(self, observed: Observed) -> Array:
        """Return the (k, 2, 3) directions that the constraint fixes, in the body frame and in the camera frame."""
        constraint = self.get_pose_constraint(observed)
        directions = constraint.invariant_directions
        camera_from_frame = invert_pose(observed.world_from_camera) @ observed.get_world_pose(self.name)
        directions_in_body = directions @ constraint.rest_pose[:3, :3]
        directions_in_camera = directions @ camera_from_frame[:3, :3].T
        return np.stack([directions_in_body, directions_in_camera], axis=1)

    def _project_to_constraint(self, frame_from_body: Pose, camera_position: Array, constraint: PoseConstraint) -> Pose:
        rotation = constraint.rest_pose[:3, :3]
        center = transform_points(constraint.rest_pose, self.center)
        if constraint.twist_basis.size:
            rotation_axis = constraint.twist_basis[3:, -1]
            rotation = find_nearest_rotation_about_axis(rotation_axis, frame_from_body[:3, :3] @ rotation.T) @ rotation
            measured_center = transform_points(frame_from_body, self.center)
            ray = measured_center - camera_position
            ray_direction = ray / np.linalg.norm(ray)
            metric = np.eye(3) - _RAY_DIRECTION_DISCOUNT * np.outer(ray_direction, ray_direction)
            translation_basis = constraint.twist_basis[:3, :-1]
            coefficients = np.linalg.lstsq(metric @ translation_basis, metric @ (measured_center - center))[0]
            center = center + translation_basis @ coefficients
        return self.translate_to_center(make_pose(rotation), center)
