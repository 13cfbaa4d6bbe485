"""Conversion of a model's estimates to grasp poses in the robot's base frame."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from activepose.capture.cell import Cell
from activepose.capture.recording import CapturedView
from activepose.estimation.estimate import Estimate, EstimateResult
from activepose.estimation.model import Model
from activepose.estimation.observation import Observation
from activepose.geometry.poses import Array, Pose
from activepose.geometry.symmetry.pose_averaging import compute_invariant_center
from activepose.picking.results import PickList
from activepose.picking.uncertainty import compute_grasp_covariance
from activepose.scenes.observed import Observed
from activepose.scenes.schema import TABLE

logger = logging.getLogger(__name__)

_SYMMETRY_SAMPLE_COUNT = 360  # Per revolution of a continuous symmetry.
_APPROACH_TIE_TOLERANCE = 1e-4  # Of the cosine between the approach direction and the table normal.


@dataclass(frozen=True, eq=False)
class CapturedPose(EstimateResult):
    """A part's grasp pose at the time of a group's last image.

    The grasp pose and covariance of a rejected estimate are None, so that no program can act on them by mistake.

    Attributes:
        estimate: The model's estimate, relative to the table.
        base_from_grasp: (4, 4) pose of the grasp frame, in meters.
        covariance: (6, 6), in the base frame's axes: the grasp frame's position, then a rotation vector. None if the
            model estimates no covariance.
        flange_from_grasp: (4, 4), only for a part that the gripper holds.
    """

    base_from_grasp: Pose | None = None
    covariance: Array | None = None
    flange_from_grasp: Pose | None = None


def locate_parts(cell: Cell, model: Model, views: Sequence[CapturedView]) -> list[CapturedPose]:
    """Estimate the grasp pose of every part instance in a group of views.

    Returns:
        The poses, best first.
    """
    observed_views = [prepare_view(cell, model, view.observed) for view in views]
    estimates = model.estimate_all(
        [view.image for view in views], observed_views, relative_to=TABLE, depths=[view.depth for view in views]
    )
    return [_compute_part_pose(cell, estimate, observed_views[-1]) for estimate in estimates]


def plan_group_picks(
    cell: Cell, model: Model, views: Sequence[CapturedView], poses: Sequence[CapturedPose]
) -> PickList:
    """Rank the picks of a group. A pick's `instance` is an index into `poses`, the result of `locate_parts`."""
    observations = [
        Observation(rgb=view.image, observed=prepare_view(cell, model, view.observed), depth=view.depth)
        for view in views
    ]
    if fault := cell.pick_planner.find_depth_fault(observations):
        logger.warning(fault)
    return cell.pick_planner.plan_picks([pose.estimate for pose in poses], observations)


def prepare_view(cell: Cell, model: Model, observed: Observed) -> Observed:
    """Return a view's reported poses as `model` should receive them, with the cell file's acceptance limits."""
    # Only the fields that the cell file sets override the model's, so that a strict tolerance is never lost.
    cell_acceptance = cell.scene.spec.acceptance
    overrides = {name: getattr(cell_acceptance, name) for name in cell_acceptance.model_fields_set}
    observed = dataclasses.replace(observed, acceptance=model.scene.spec.acceptance.model_copy(update=overrides))
    return observed if model.capabilities.requires_cell_poses else _drop_unmeasured_fixtures(cell, observed)


def _drop_unmeasured_fixtures(cell: Cell, observed: Observed) -> Observed:
    """Remove manually placed fixtures, whose approximate poses would only bias a calibrated camera's pose."""
    dropped_names = cell.unmeasured_fixtures if cell.hand_eye else set()
    frame_poses = {name: pose for name, pose in observed.world_from_frame.items() if name not in dropped_names}
    return dataclasses.replace(observed, world_from_frame=frame_poses)


def _compute_part_pose(cell: Cell, estimate: Estimate, observed: Observed) -> CapturedPose:
    if not estimate.accepted:
        return CapturedPose(estimate=estimate)
    base_from_part = cell.base_from_table @ estimate.world_from_part(observed)
    part_from_grasp = _select_grasp(cell, estimate.part, base_from_part)
    base_from_grasp = base_from_part @ part_from_grasp
    part = cell.scene.parts[estimate.part]
    center = compute_invariant_center(part.mesh, part.symmetries)
    flange_from_grasp = None
    if cell.is_held_by_gripper(estimate.part):
        flange_from_grasp = cell.flange_from_tool @ estimate.frame_from_part @ part_from_grasp
    return CapturedPose(
        estimate=estimate,
        base_from_grasp=base_from_grasp,
        covariance=compute_grasp_covariance(estimate, observed, center, base_from_part, part_from_grasp),
        flange_from_grasp=flange_from_grasp,
    )


def _select_grasp(cell: Cell, part_name: str, base_from_part: Pose) -> Pose:
    """Return `part_from_grasp`: of a loose part's symmetry-equivalent grasps, the first that approaches from above."""
    part = cell.scene.parts[part_name]
    part_from_grasp = cell.get_body_from_grasp(part_name)
    if part_name not in cell.spec.grasp_frames or part.spec.grasp is not None:
        return part_from_grasp
    symmetries = np.concatenate([np.eye(4)[None], part.symmetries.sample_transforms(_SYMMETRY_SAMPLE_COUNT)])
    candidates = symmetries @ part_from_grasp
    approach_directions = (base_from_part @ candidates)[:, :3, 2]
    upward_components = approach_directions @ cell.base_from_table[:3, 2]
    return candidates[np.argmax(upward_components < upward_components.min() + _APPROACH_TIE_TOLERANCE)]
