"""The contact of a part with a stated support plane, which supplies the distance that one view lacks."""

import math
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from activepose.estimation.dense.configs.adjustment import AdjustmentConfig
from activepose.estimation.dense.hypothesis import MultiViewHypothesis, evaluate_inlier_views
from activepose.geometry.poses import Array, transform_points
from activepose.optimization.pose_solver import PoseSolution


def apply_support_plane(
    hypothesis: MultiViewHypothesis, seating_sigma: float, config: AdjustmentConfig
) -> MultiViewHypothesis:
    """Condition a pose on contact with the views' `Observed.support_plane`, unless the part is likelier off it.

    Args:
        hypothesis: A result of the joint solve.
        seating_sigma: The standard deviation of the height of a resting part's lowest point, in diameters.
        config: The prior on contact.

    Returns:
        The new hypothesis. It is `hypothesis` with no plane, for a part that the scene constrains or holds, and for
        one that lies on something else.
    """
    solution = hypothesis.solution
    part = hypothesis.object_model.part
    observed = solution.prior.error_model.views[0]
    if observed.support_plane is None or part is None or part.spec.grasp or solution.twist_basis.shape[1] < 6:
        return hypothesis
    plane = observed.support_plane @ observed.get_world_pose(part.name)
    height = float(transform_points(solution.frame_from_body, part.mesh.vertices).dot(plane[:3]).min() + plane[3])
    conditioned = condition_on_contact(solution, height, plane[:3], seating_sigma * solution.diameter, config)
    if conditioned is None or not conditioned.is_in_front_of_cameras(hypothesis.inlier_views):
        return hypothesis
    inlier_views = evaluate_inlier_views(hypothesis.object_model, conditioned, hypothesis.inlier_views)
    return replace(hypothesis, solution=conditioned, inlier_views=inlier_views)


def condition_on_contact(
    solution: PoseSolution, height: float, normal: Array, height_sigma: float, config: AdjustmentConfig
) -> PoseSolution | None:
    """Apply the Kalman update for the measurement that a body's lowest point is on a plane.

    Args:
        solution: A solved pose with six degrees of freedom.
        height: The height of the lowest point above the plane at that pose, in meters.
        normal: (3,) upward unit normal of the plane, in the body's frame of rest.
        height_sigma: The standard deviation of the measurement, in meters.
        config: The prior on contact.

    Returns:
        The new solution, or None if the posterior odds of contact are below 1.
    """
    assert solution.information is not None
    error_count = len(solution.extrinsic_errors)
    jacobian = np.pad(normal, (error_count, 3))
    cross_covariance = np.linalg.solve(solution.information, jacobian)
    variance = float(jacobian @ cross_covariance) + height_sigma**2
    contact_density = config.contact_odds * NormalDist(sigma=math.sqrt(variance)).pdf(height)
    if contact_density < 1 / (config.stack_height * solution.diameter):
        return None
    step = -height / variance * cross_covariance
    return replace(
        solution,
        frame_from_body=solution.compute_displaced_pose(step[error_count:]),
        extrinsic_errors=solution.extrinsic_errors + step[:error_count],
        information=solution.information + np.outer(jacobian, jacobian) / height_sigma**2,
        contact_normal=normal,
    )
