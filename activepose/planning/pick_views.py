"""The value of another view when no pick is sure enough.

Array shapes use v for views.
"""

import math

import numpy as np

from activepose.geometry.cameras import Camera
from activepose.geometry.poses import Array, transform_points
from activepose.picking.planner import PickPlanner
from activepose.picking.point_clouds import thin_points
from activepose.picking.results import PickList
from activepose.planning.belief.visibility import CameraViews

_VOXEL_SPACINGS = 2
_MAX_POINT_COUNT = 300  # Of each set of points whose visibility is predicted.
_FOOTPRINT_SAMPLES_PER_SIDE = 12
_VIEW_CORRELATION_RADIANS = math.radians(15)  # A view within about this angle of an earlier one adds little.
_REESTIMATION_BENEFIT = 0.3  # The probability that seeing a doubtful instance again makes it pickable.
_APPROACH_EXPONENT = 4  # An approach needs all of its unobserved points, and the occlusion model is coarse.
_DOUBTFUL_REASONS = ("rejected", "low_score", "imprecise")


def compute_pick_benefits(
    planner: PickPlanner, pick_list: PickList | None, camera: Camera, candidate_poses: Array, visited_poses: Array
) -> Array:
    """Predict roughly how many picks each view would add.

    A view is worth more if it shows an approach that is only unobserved, an instance whose pose is doubtful, or floor
    that has been hidden so far. It is worth less if it is far away, or near an earlier view.

    Args:
        planner: The cell's planner.
        pick_list: The result for the views so far, or None before the first.
        camera: The intrinsics.
        candidate_poses: (v, 4, 4) `table_from_camera` of the candidates.
        visited_poses: (k, 4, 4) the same of the views so far.

    Returns:
        (v,) non-negative benefits.
    """
    layout = planner.layout
    voxel_size = _VOXEL_SPACINGS * layout.spacing
    occluders = [np.empty((0, 3)), *(cloud.points for cloud in planner.static_obstacles.values())]
    if pick_list is not None:
        surface_points = pick_list.surface_points
        occluders.append(surface_points[layout.is_over_footprint(surface_points, layout.block_size)])
    views = CameraViews(camera, candidate_poses, thin_points(np.vstack(occluders), voxel_size), voxel_size)

    def compute_visible_fractions(points: Array) -> Array:
        stride = math.ceil(len(points) / _MAX_POINT_COUNT)
        return (
            views.compute_visibility_mask(points[::stride]).mean(axis=1) if stride else np.zeros(len(candidate_poses))
        )

    lower, upper = layout.footprint
    x, y = np.meshgrid(*np.linspace(lower, upper, _FOOTPRINT_SAMPLES_PER_SIDE).T)
    floor_points, top_points = (
        np.column_stack([x.ravel(), y.ravel(), np.full(x.size, z)]) for z in (layout.floor_height, layout.pile_height)
    )
    coverage = compute_visible_fractions(top_points)  # An approach must be in view up to this height.
    offsets = candidate_poses[:, :3, 3] - layout.center
    distances = np.linalg.norm(offsets, axis=1)
    if pick_list is None:
        # Approaches are roughly vertical, so the pile, which is not known yet, hides fewest of them from above.
        steepness = np.maximum(offsets[:, 2] / distances, 0) ** _APPROACH_EXPONENT
        benefits = coverage * compute_visible_fractions(floor_points) * steepness
    else:
        benefits = coverage * compute_visible_fractions(pick_list.unobserved_floor_points)
        for part in pick_list.unpickable:
            benefits += compute_visible_fractions(part.unobserved_points) ** _APPROACH_EXPONENT
            if part.reason in _DOUBTFUL_REASONS:
                shape = planner.shapes[part.part]
                top = transform_points(part.table_from_part, shape.center)
                top[2] += shape.diameter / 4
                benefits += (
                    _REESTIMATION_BENEFIT * part.estimate.support * coverage * compute_visible_fractions(top[None])
                )
        if pick_list.status == "unpickable":  # Another direction may reveal a part that was not detected.
            benefits += _REESTIMATION_BENEFIT * coverage

    visited_offsets = visited_poses[:, :3, 3] - layout.center
    cosines = offsets @ visited_offsets.T / np.outer(distances, np.linalg.norm(visited_offsets, axis=1))
    angles = np.arccos(cosines.max(axis=1, initial=-1).clip(-1, 1))
    novelty = 1 - np.exp(-((angles / _VIEW_CORRELATION_RADIANS) ** 2))
    return benefits * novelty * np.sqrt(distances.min() / distances)
