"""Run a model on mismatched held-out renders, and compare each estimate with the true pose."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from activepose.estimation.dense.classification import apply_calibration
from activepose.estimation.dense.confidence import ConfidenceCalibration
from activepose.estimation.dense.confidence_fitting import CalibrationSample
from activepose.estimation.dense.configs.verdicts import VerdictConfig
from activepose.estimation.estimate import Estimate
from activepose.estimation.model import Model
from activepose.evaluation.metrics import PoseErrorMetrics
from activepose.evaluation.mismatched_renders import MismatchedView
from activepose.geometry.poses import Array, Pose, invert_pose, transform_points
from activepose.geometry.symmetry.pose_averaging import find_nearest_equivalent_pose
from activepose.scenes.frames import Item
from activepose.scenes.scene import Part
from activepose.scenes.schema import CAMERA, TABLE, Acceptance

_MAX_VIEW_COUNT = 4
_SURFACE_POINT_COUNT = 200
_MAX_SUPPORTED_ERROR = 0.15  # In diameters. It leaves a margin to a gross error for that of the position.
_MAX_EXPLAINED_SIGMAS = 4.0


class EstimateOutcome(NamedTuple):
    """An estimate, compared with the nearest true instance of its part.

    Attributes:
        estimate: The estimate.
        instance: That instance's value in the frames, or 0 if the part is absent.
        error: The mean distance of corresponding surface points (ADD), modulo symmetry, in diameters.
        position_error: The distance of the centers, in meters.
        is_supported: Whether the pose is correct, apart from a position error that its covariance allows.
        residual: (6,) true pose minus the estimate, in the coordinates of the covariance.
    """

    estimate: Estimate
    instance: int
    error: float
    position_error: float
    is_supported: bool
    residual: Array


class TrueInstance(NamedTuple):
    """An instance of a part, with its highest visible fraction in a trial's views."""

    part: str
    instance: int
    visible_fraction: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Trial:
    """One fusion of some of a group's views.

    Attributes:
        group_index: The group.
        view_count: The number of fused views.
        instances: The true instances.
        outcomes: One for each estimate, the best first.
        has_depth: Whether the views have depth.
    """

    group_index: int
    view_count: int
    instances: list[TrueInstance]
    outcomes: list[EstimateOutcome]
    has_depth: bool = False


class TrialRunner:
    """Runs the trials of each group: up to four views together, two of them, and each alone.

    Args:
        model: An open model.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._comparers = {name: PoseComparer(part) for name, part in model.scene.parts.items()}

    def run_trials(self, group_index: int, views: Sequence[MismatchedView]) -> Iterator[Trial]:
        """Yield the trials of one group, starting with the most views."""
        view_indices = np.sort(np.random.default_rng(group_index).permutation(len(views))[:_MAX_VIEW_COUNT]).tolist()
        predictions = {index: self._model.predict_view(views[index].observation) for index in view_indices}
        subsets = [view_indices, *([index] for index in view_indices), view_indices[:2]]
        for subset in dict.fromkeys(map(tuple, subsets)):
            estimates = self._model.fuse_views([predictions[index] for index in subset])
            last_view = views[subset[-1]]
            items = [item for item in last_view.frame.items if item.instance and item.mesh in self._comparers]
            instances = [
                TrueInstance(
                    part=item.mesh,
                    instance=item.instance,
                    visible_fraction=max(views[index].visible_fractions[item.instance] for index in subset),
                )
                for item in items
            ]
            outcomes = [self._compare_with_nearest(estimate, last_view, items) for estimate in estimates]
            yield Trial(
                group_index=group_index,
                view_count=len(subset),
                instances=instances,
                outcomes=outcomes,
                has_depth=last_view.observation.depth is not None,
            )

    def _compare_with_nearest(self, estimate: Estimate, view: MismatchedView, items: Sequence[Item]) -> EstimateOutcome:
        comparer = self._comparers[estimate.part]
        candidates = [item for item in items if item.mesh == estimate.part]
        if not candidates:
            return EstimateOutcome(
                estimate=estimate,
                instance=0,
                error=math.inf,
                position_error=math.inf,
                is_supported=False,
                residual=np.zeros(6),
            )
        observed = view.observation.observed
        world_poses = {item.mesh: item.world_from_mesh for item in view.frame.items if item.instance}
        world_poses |= {CAMERA: view.frame.world_from_camera, TABLE: np.eye(4)}
        # Errors are relative to the true reference frame, as in `evaluate`, and expressed in the part's static frame.
        frame_from_reference = estimate.frame_from_part @ invert_pose(estimate.reference_from_part(observed))
        frame_from_world = frame_from_reference @ invert_pose(world_poses[estimate.reference])
        item = min(
            candidates,
            key=lambda item: comparer.compute_center_distance(
                estimate.frame_from_part, frame_from_world @ item.world_from_mesh
            ),
        )
        true_pose = frame_from_world @ item.world_from_mesh
        # The covariance describes the pose in the static frame itself.
        grasp = self._model.scene.parts[estimate.part].spec.grasp
        world_from_frame = world_poses[grasp.fixture] if grasp else observed.get_world_pose(estimate.part)
        residual = comparer.compute_residual(
            estimate.frame_from_part, invert_pose(world_from_frame) @ item.world_from_mesh
        )
        return EstimateOutcome(
            estimate=estimate,
            instance=item.instance,
            error=comparer.compute_error(estimate.frame_from_part, true_pose),
            position_error=comparer.compute_center_distance(estimate.frame_from_part, true_pose),
            is_supported=comparer.is_supported(estimate.frame_from_part, true_pose, estimate.covariance),
            residual=residual,
        )


class PoseComparer:
    """Compares (4, 4) poses of one part, modulo its symmetries.

    Args:
        part: The part.
    """

    def __init__(self, part: Part) -> None:
        metrics = PoseErrorMetrics(part)
        self._center = metrics.center
        self._diameter = metrics.diameter
        self._symmetries = part.symmetries
        _, self._points = part.mesh.sample_surface(_SURFACE_POINT_COUNT, np.random.default_rng(0))

    def compute_center_distance(self, pose: Pose, true_pose: Pose) -> float:
        """Return the distance between the centers, in meters."""
        return math.dist(transform_points(pose, self._center), transform_points(true_pose, self._center))

    def compute_residual(self, pose: Pose, true_pose: Pose) -> Array:
        """Return the (6,) translation of the center and the rotation vector that take `pose` to `true_pose`."""
        nearest_pose = find_nearest_equivalent_pose(true_pose, pose, self._symmetries)
        translation = transform_points(nearest_pose, self._center) - transform_points(pose, self._center)
        return np.append(translation, Rotation.from_matrix(nearest_pose[:3, :3] @ pose[:3, :3].T).as_rotvec())

    def compute_error(self, pose: Pose, true_pose: Pose) -> float:
        """Return the mean distance of corresponding surface points, in diameters."""
        nearest_pose = find_nearest_equivalent_pose(true_pose, pose, self._symmetries)
        offsets = transform_points(nearest_pose, self._points) - transform_points(pose, self._points)
        return float(np.linalg.norm(offsets, axis=1).mean() / self._diameter)

    def is_supported(self, pose: Pose, true_pose: Pose, covariance: Array | None) -> bool:
        """Return whether a plausible translation along the worst axis of (6, 6) `covariance` makes `pose` correct."""
        shifted_pose = pose.copy()
        if covariance is not None:
            variances, axes = np.linalg.eigh(covariance[:3, :3])
            max_shift = _MAX_EXPLAINED_SIGMAS * math.sqrt(max(0.0, variances[-1]))
            shift = np.clip(self.compute_residual(pose, true_pose)[:3] @ axes[:, -1], -max_shift, max_shift)
            shifted_pose[:3, 3] += shift * axes[:, -1]
        return self.compute_error(shifted_pose, true_pose) < _MAX_SUPPORTED_ERROR


def collect_calibration_samples(trials: Sequence[Trial]) -> list[CalibrationSample]:
    """Return a sample for each estimate that has evidence. An ambiguous one is rejected whatever its score is."""
    return [
        CalibrationSample(
            evidence=outcome.estimate.evidence, is_supported=outcome.is_supported, residual=outcome.residual
        )
        for trial in trials
        for outcome in trial.outcomes
        if outcome.estimate.evidence is not None and outcome.estimate.verdict != "ambiguous"
    ]


def apply_calibration_to_trials(
    trials: Sequence[Trial], calibration: ConfidenceCalibration, acceptance: Acceptance
) -> list[Trial]:
    """Return the trials of a dense model after `apply_calibration` of each estimate."""
    config = VerdictConfig(calibration=calibration)

    def update_outcome(outcome: EstimateOutcome) -> EstimateOutcome:
        return outcome._replace(estimate=apply_calibration(outcome.estimate, acceptance, config))

    return [replace(trial, outcomes=list(map(update_outcome, trial.outcomes))) for trial in trials]
