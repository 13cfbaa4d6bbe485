"""One solve of the extrinsic errors and all instances, from the pose that each view measures for each instance."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from activepose.estimation.dense.body_measurements import BodyMeasurements, linearize_measurements
from activepose.estimation.dense.estimator_config import DenseEstimatorConfig
from activepose.estimation.dense.hypothesis import MultiViewHypothesis, evaluate_inlier_views
from activepose.geometry.poses import Array
from activepose.optimization.bundle_adjustment import Gaussian, InstancePosterior, InstanceSystem, adjust_bundle
from activepose.optimization.pose_solver import ExtrinsicPrior, PoseSolution
from activepose.optimization.variance_components import VarianceComponents

_COMPONENT_COUNT = 4  # See `ExtrinsicErrorModel.component_indices`.


def adjust_hypotheses(
    hypotheses: Sequence[MultiViewHypothesis],
    is_trusted: Sequence[bool],
    prior: ExtrinsicPrior,
    part_size_sigma: float,
    config: DenseEstimatorConfig,
) -> list[MultiViewHypothesis]:
    """Apply `adjust_solutions` to refined hypotheses, and evaluate their inlier views at the new poses."""
    bodies = [
        BodyMeasurements(
            solution=hypothesis.solution,
            symmetries=hypothesis.object_model.symmetries,
            by_view={view: hypothesis.solution.compute_view_measurement(view) for view in hypothesis.inlier_views},
            depth_views=hypothesis.depth_views,
        )
        for hypothesis in hypotheses
    ]
    solutions = adjust_solutions(bodies, is_trusted, prior, part_size_sigma, config)
    adjusted = []
    for hypothesis, solution in zip(hypotheses, solutions, strict=True):
        if solution.is_in_front_of_cameras(hypothesis.inlier_views):
            inlier_views = evaluate_inlier_views(hypothesis.object_model, solution, hypothesis.inlier_views)
            adjusted.append(replace(hypothesis, solution=solution, inlier_views=inlier_views, is_adjusted=True))
        else:
            adjusted.append(hypothesis)
    return adjusted


def adjust_solutions(
    bodies: Sequence[BodyMeasurements],
    is_trusted: Sequence[bool],
    prior: ExtrinsicPrior,
    part_size_sigma: float,
    config: DenseEstimatorConfig,
) -> list[PoseSolution]:
    """Solve for the extrinsic errors, each instance's pose and size, and the noise of the poses if it is not stated.

    Args:
        bodies: At least one instance, each with at least one measurement, all with the error model of `prior`.
        is_trusted: For each instance, whether it corrects the others.
        prior: The distribution of the extrinsic errors before any of these instances.
        part_size_sigma: The standard deviation of an instance's size relative to its mesh.
        config: The noise floor and the hyperprior.

    Returns:
        The new solution of each instance. Its `prior` is conditioned on all other trusted instances, so a later fit
        of that instance alone counts no measurement twice.
    """
    systems = [
        _build_system(body, is_body_trusted, part_size_sigma, config)
        for body, is_body_trusted in zip(bodies, is_trusted, strict=True)
    ]
    bundle_prior: Gaussian | VarianceComponents = Gaussian(prior.information, prior.information @ prior.mean)
    if prior.is_noise_estimated:
        bundle_prior = VarianceComponents(
            group_indices=prior.error_model.component_indices,
            median_sigmas=np.ones(_COMPONENT_COUNT),
            log_sigma_spread=config.adjustment.log_sigma_spread,
        )
    posteriors = adjust_bundle(systems, bundle_prior)
    return [_apply_posterior(body.solution, posterior) for body, posterior in zip(bodies, posteriors, strict=True)]


def _compute_pose_units(solution: PoseSolution) -> Array:
    """Return the (d,) prior standard deviation of each degree of freedom: one diameter or one radian."""
    return np.repeat((solution.diameter, 1.0), 3) @ solution.twist_basis


def _build_system(
    body: BodyMeasurements, is_trusted: bool, part_size_sigma: float, config: DenseEstimatorConfig
) -> InstanceSystem:
    """The local parameters are the degrees of freedom, and then the size."""
    solution = body.solution
    pose_basis = solution.twist_basis * _compute_pose_units(solution)
    residuals = []
    extrinsic_jacobians = []
    local_jacobians = []
    for row in linearize_measurements(body, solution, config.model_check):
        whitening = np.linalg.inv(np.linalg.cholesky(row.noise_covariance))
        size_jacobian = part_size_sigma * row.size_jacobian
        residuals.append(whitening @ (row.residual + row.extrinsic_jacobian @ solution.extrinsic_errors))
        extrinsic_jacobians.append(whitening @ row.extrinsic_jacobian)
        local_jacobians.append(whitening @ np.column_stack([row.pose_jacobian @ pose_basis, size_jacobian]))
    return InstanceSystem(
        residuals=np.array(residuals),
        extrinsic_jacobians=np.array(extrinsic_jacobians),
        local_jacobians=np.array(local_jacobians),
        is_trusted=is_trusted,
    )


def _apply_posterior(solution: PoseSolution, posterior: InstancePosterior) -> PoseSolution:
    """Marginalize the size, and convert the pose's parameters to meters and radians."""
    pose_units = _compute_pose_units(solution)
    joint = posterior.information
    information = joint[:-1, :-1] - np.outer(joint[-1, :-1], joint[-1, :-1]) / joint[-1, -1]
    units = np.concatenate([np.ones(len(posterior.extrinsic_errors)), pose_units])
    prior = posterior.extrinsic_prior
    return replace(
        solution,
        prior=replace(solution.prior, mean=prior.mean, information=prior.information),
        frame_from_body=solution.compute_displaced_pose(pose_units * posterior.local_parameters[:-1]),
        extrinsic_errors=posterior.extrinsic_errors,
        information=information / np.outer(units, units),
    )
