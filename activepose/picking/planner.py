"""Rank the grasps of every estimated instance, and give a reason for each instance that has none."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from activepose.arguments import validate_arguments
from activepose.errors import UserError
from activepose.estimation.estimate import Estimate
from activepose.estimation.observation import Observation
from activepose.estimation.view_validation import normalize_depth
from activepose.geometry.poses import Array, Pose, make_pose, transform_points
from activepose.picking.approach import Target
from activepose.picking.emptiness import assess_floor
from activepose.picking.grasps import GraspSet, expand_grasps
from activepose.picking.gripper import Gripper, load_gripper_body
from activepose.picking.layout import MAX_OBSTACLE_SPACING_CLEARANCES, build_layout, sample_static_obstacles
from activepose.picking.part_shapes import PartShape
from activepose.picking.point_clouds import PointCloud, sample_mesh_evenly
from activepose.picking.results import ObstacleKind, Pick, PickList, PickStatus, Reason, UnpickablePart
from activepose.picking.snapshot import MIN_SUPPORT, Snapshot, build_snapshot
from activepose.picking.uncertainty import compute_grasp_covariance, compute_tolerance_fraction
from activepose.scenes.mesh_loading import prefix_errors
from activepose.scenes.observed import Observed
from activepose.scenes.scene import Scene

_MAX_PICKS_PER_INSTANCE = 3
_MAX_CANDIDATE_COUNT = 64  # For each instance. More are subsampled evenly over the tilt.
_MAX_OBSTRUCTED_TRIALS = 3  # Grasps that fail the coarse test, but are measured to find the reason.
_COARSE_SAMPLE_COUNT = 200  # Of the swept gripper, in the test of all candidates.
_MAX_CLEARANCE_RATIO = 5.0  # More clearance than this multiple of the required one does not improve the rank.


class _Candidate(NamedTuple):
    """A grasp within the tilt limit. `unobserved_count` is the result of the coarse test."""

    unobserved_count: int
    negative_cosine: float
    grasp_index: int


class PickPlanner:
    """Plans picks for one cell. `Cell.pick_planner` is the planner of a cell file.

    Args:
        scene: A scene whose `cell` section has a `gripper`.
        base_from_table: (4, 4) pose of the table in the frame of the results.
        base_directory: The directory that the relative path of a gripper mesh starts from.
        tool_from_camera: (4, 4) pose of a camera that moves with the gripper. Depth on the gripper is then no obstacle.

    Attributes:
        layout: The region that parts occupy.
        shapes: The parts that are not held, by name.
        static_obstacles: Samples of the container and of the background.

    Raises:
        UserError: If the gripper, a grasp frame or `picking.pile_height` is invalid, or no part has a grasp frame.
    """

    def __init__(
        self, scene: Scene, base_from_table: Pose, base_directory: Path, tool_from_camera: Pose | None = None
    ) -> None:
        cell_spec = scene.spec.cell
        if cell_spec is None or cell_spec.gripper is None:
            raise UserError(f"{scene.source}: cell.gripper: missing. Specify the gripper's collision model.")
        self._scene = scene
        self._spec = cell_spec.picking
        self._base_from_table = base_from_table
        max_spacing = MAX_OBSTACLE_SPACING_CLEARANCES * self._spec.clearance
        self.shapes = {
            name: PartShape(part, max_spacing) for name, part in scene.parts.items() if part.spec.grasp is None
        }
        with prefix_errors(scene.source, "cell.gripper.meshes"):
            gripper_body = load_gripper_body(cell_spec.gripper, base_directory)
        self._grasp_sets: dict[str, GraspSet] = {}
        for name in filter(cell_spec.grasp_frames.__contains__, self.shapes):
            with prefix_errors(scene.source, f"cell.grasp_frames.{name}"):
                grasps = cell_spec.grasp_frames[name]
                self._grasp_sets[name] = expand_grasps(self.shapes[name], grasps, cell_spec.gripper, gripper_body)
        if not self._grasp_sets:
            raise UserError(
                f"{scene.source}: cell.grasp_frames: missing for every part that is not held. "
                "Specify where the gripper grasps one, or remove cell.gripper."
            )
        self.layout = build_layout(scene, self._spec, list(self.shapes.values()))
        min_pile_height = self.layout.floor_height + min(shape.min_height for shape in self.shapes.values())
        if self.layout.pile_height < 0.99 * min_pile_height:
            raise UserError(
                f"{scene.source}: cell.picking.pile_height: {self.layout.pile_height:g} is below the top of a part "
                f"on the floor, {min_pile_height:.3g}. It is measured from the table."
            )

        grippers = {gripper for grasp_set in self._grasp_sets.values() for gripper in grasp_set.grippers}
        gripper_length = max(-prism.z_range[0] for gripper in grippers for prism in gripper.prisms)
        reach = gripper_length + max(gripper.radius for gripper in grippers)
        reach += self.layout.pile_height / math.cos(math.radians(self._spec.max_tilt_deg))
        self.static_obstacles = sample_static_obstacles(scene, self.layout, reach)
        self._own_gripper = None
        if tool_from_camera is not None:
            fingers = cell_spec.gripper.fingers
            open_gripper = gripper_body if fingers is None else gripper_body.add_fingers(fingers, fingers.opening)
            self._own_gripper = (open_gripper, tool_from_camera)
        self._fixture_points = {
            name: sample_mesh_evenly(fixture.mesh, self.layout.obstacle_spacing)
            for name, fixture in scene.fixtures.items()
        }
        self._fixture_poses = list(scene.commanded_poses.values())[-1]  # For a view that reports none.
        self._swept_samples: dict[tuple[Gripper, int], Array] = {}

    @validate_arguments
    def plan_picks(self, estimates: Sequence[Estimate], observations: Sequence[Observation]) -> PickList:
        """Rank the picks of one static scene.

        Args:
            estimates: Every result of a model for `observations`, accepted or not.
            observations: The views, with the table as their world frame. Only their depth and poses are read.

        Returns:
            The picks, and a reason for each other instance. Held parts are omitted.

        Raises:
            UserError: If there is no observation, or a depth image is invalid.
        """
        observations = self._normalize_observations(observations)
        snapshot = build_snapshot(
            self.layout, self.shapes, estimates, observations, self._spec.free_space == "detected", self._own_gripper
        )
        observed = observations[-1].observed
        obstacles = self._collect_static_obstacles(observed)
        picks = []
        unpickable = []
        for instance in snapshot.part_poses:
            estimate = estimates[instance]
            target = Target(snapshot, instance, self.shapes[estimate.part], obstacles)
            result = self._plan_instance(snapshot, target, instance, estimate, observed)
            if isinstance(result, UnpickablePart):
                unpickable.append(result)
            else:
                picks += result

        floor = assess_floor(self.layout, list(self.shapes.values()), snapshot)
        detected_parts = [part for part in unpickable if part.reason != "contradicted"]
        status: PickStatus = "unknown"
        if picks:
            status = "pickable"
        elif floor.state == "empty" and not any(part.estimate.accepted for part in detected_parts):
            status = "empty"
        elif floor.state == "occupied" or any(part.estimate.support > MIN_SUPPORT for part in detected_parts):
            status = "unpickable"
        return PickList(
            status=status,
            picks=sorted(picks, key=lambda pick: -pick.quality),
            unpickable=unpickable,
            surface_points=np.vstack([snapshot.depth_cloud.points, snapshot.part_cloud.points]),
            unobserved_floor_points=floor.unobserved_points,
        )

    def find_depth_fault(self, observations: Sequence[Observation]) -> str | None:
        """Return a remedy if `observations` lack the depth without which no approach is known to be free."""
        if self._spec.free_space == "detected" or any(observation.depth is not None for observation in observations):
            return None
        return "No view has depth. Use a depth camera, or set cell.picking.free_space to detected."

    def _normalize_observations(self, observations: Sequence[Observation]) -> list[Observation]:
        if not observations:
            raise UserError("observations must have at least one view.", parameters=["observations"])
        return [
            view
            if view.depth is None
            else replace(view, depth=normalize_depth(view.depth, view.observed.camera, self._scene))
            for view in observations
        ]

    def _collect_static_obstacles(self, observed: Observed) -> list[tuple[ObstacleKind, PointCloud]]:
        obstacles = list(self.static_obstacles.items())
        for name, points in self._fixture_points.items():
            table_from_fixture = observed.world_from_frame.get(name, self._fixture_poses[name])
            obstacles.append(
                ("scenery", PointCloud(transform_points(table_from_fixture, points), self.layout.block_size))
            )
        return obstacles

    def _plan_instance(
        self, snapshot: Snapshot, target: Target, instance: int, estimate: Estimate, observed: Observed
    ) -> list[Pick] | UnpickablePart:
        spec = self._spec
        table_from_part = snapshot.part_poses[instance]
        make_failure = partial(UnpickablePart, estimate=estimate, instance=instance, table_from_part=table_from_part)
        if reason := self._find_estimate_fault(target, estimate):
            return make_failure(reason=reason)
        covered_fraction = target.compute_covered_fraction()
        if covered_fraction > spec.max_covered_fraction:
            return make_failure(reason="covered")

        grasp_set = self._grasp_sets[estimate.part]
        table_from_grasps = table_from_part @ grasp_set.part_from_grasps
        base_from_part = self._base_from_table @ table_from_part
        shape = self.shapes[estimate.part]
        symmetry_axes = [axis for axis, _ in shape.part.symmetries.continuous]
        max_clearance = _MAX_CLEARANCE_RATIO * spec.clearance
        picks: list[Pick] = []
        failures: list[UnpickablePart] = []
        for trial, candidate in enumerate(self._sort_candidates(snapshot, target, grasp_set, table_from_grasps)):
            is_hopeless = candidate.unobserved_count and (picks or trial >= _MAX_OBSTRUCTED_TRIALS)
            if is_hopeless or len(picks) == _MAX_PICKS_PER_INSTANCE:
                break
            gripper = grasp_set.grippers[candidate.grasp_index]
            part_from_grasp = grasp_set.part_from_grasps[candidate.grasp_index]
            table_from_grasp = table_from_grasps[candidate.grasp_index]
            cosine = -candidate.negative_cosine
            lowest_height = table_from_grasp[2, 3] + gripper.compute_lowest_offsets(table_from_grasp[None, 2, :3])[0]
            approach_distance = float(snapshot.pile_height + spec.clearance - lowest_height) / cosine
            clearance = target.measure_clearance(
                gripper, table_from_grasp, approach_distance, (spec.clearance, max_clearance)
            )
            if clearance.obstacle_kind is not None:
                failures.append(make_failure(reason=clearance.obstacle_kind))
                continue
            points = _transform_samples(table_from_grasp[None], self._get_swept_samples(snapshot, gripper))
            unobserved_indices = target.find_unobserved_points(points, self.layout.spacing)
            if len(unobserved_indices):
                failures.append(make_failure(reason="unobserved", unobserved_points=points[unobserved_indices]))
                continue
            covariance = compute_grasp_covariance(
                estimate, observed, shape.center, base_from_part, part_from_grasp, symmetry_axes
            )
            base_from_grasp = base_from_part @ part_from_grasp
            tolerances = (spec.tolerance, spec.tolerance, spec.approach_tolerance)
            tolerance_fraction = compute_tolerance_fraction(covariance, base_from_grasp, tolerances)
            if tolerance_fraction > 1:
                failures.append(make_failure(reason="imprecise"))
                continue
            confidence = estimate.score * (1 - tolerance_fraction / 2)
            pick = Pick(
                estimate=estimate,
                instance=instance,
                table_from_part=table_from_part,
                grasp=grasp_set.names[candidate.grasp_index],
                base_from_grasp=base_from_grasp,
                base_from_approach=base_from_grasp @ make_pose(translation=(0, 0, -approach_distance)),
                part_from_grasp=part_from_grasp.copy(),
                covariance=covariance,
                opening=gripper.opening,
                clearance=clearance.distance,
                covered_fraction=covered_fraction,
                quality=confidence
                * (1 - covered_fraction) ** 2
                * (1 + clearance.distance / max_clearance)
                / 2
                * cosine,
            )
            picks.append(pick)
        if picks:
            return picks
        failures.append(make_failure(reason="tilted"))  # The reason only if no candidate was tested.
        # A failure that another view can remedy takes precedence.
        return min(failures, key=lambda failure: (failure.reason != "imprecise", failure.reason != "unobserved"))

    def _find_estimate_fault(self, target: Target, estimate: Estimate) -> Reason | None:
        if not estimate.accepted:
            return "rejected"
        if target.is_contradicted():
            return "contradicted"
        if estimate.part not in self._grasp_sets:
            return "no_grasp"
        return "low_score" if estimate.score < self._spec.min_score else None

    def _sort_candidates(
        self, snapshot: Snapshot, target: Target, grasp_set: GraspSet, table_from_grasps: Array
    ) -> list[_Candidate]:
        """Return the grasps within the tilt limit: first by a coarse free-space test, and then by tilt."""
        negative_cosines = table_from_grasps[:, 2, 2]
        indices_by_gripper: dict[Gripper, list[int]] = {}
        steep_count = np.count_nonzero(-negative_cosines >= math.cos(math.radians(self._spec.max_tilt_deg)))
        stride = max(1, math.ceil(steep_count / _MAX_CANDIDATE_COUNT))
        for index in np.argsort(negative_cosines, kind="stable")[:steep_count:stride].tolist():
            indices_by_gripper.setdefault(grasp_set.grippers[index], []).append(index)
        candidates: list[_Candidate] = []
        for gripper, indices in indices_by_gripper.items():
            samples = self._get_swept_samples(snapshot, gripper)
            # Obstacles are likeliest near the tip, where the samples start.
            samples = samples[(np.linspace(0, 1, _COARSE_SAMPLE_COUNT) ** 2 * (len(samples) - 1)).astype(int)]
            points = _transform_samples(table_from_grasps[indices], samples)
            unobserved_indices = target.find_unobserved_points(points, self.layout.spacing)
            counts = np.bincount(unobserved_indices // len(samples), minlength=len(indices))
            candidates += map(_Candidate, counts.tolist(), negative_cosines[indices].tolist(), indices, strict=True)
        return sorted(candidates)

    def _get_swept_samples(self, snapshot: Snapshot, gripper: Gripper) -> Array:
        """Return cached samples that reach the snapshot's pile height, rounded up to a multiple of the expected one."""
        multiple = math.ceil(snapshot.pile_height / self.layout.pile_height)
        if (gripper, multiple) not in self._swept_samples:
            self._swept_samples[gripper, multiple] = gripper.sample_swept_surface(
                multiple * self.layout.pile_height, math.radians(self._spec.max_tilt_deg), self.layout.spacing
            )
        return self._swept_samples[gripper, multiple]


def _transform_samples(poses: Array, samples: Array) -> Array:
    """Apply each of (k, 4, 4) `poses` to (n, 3) `samples`, giving (k * n, 3) float32 points."""
    poses = poses.astype(np.float32)
    return (samples @ poses[:, :3, :3].mT + poses[:, None, :3, 3]).reshape(-1, 3)
