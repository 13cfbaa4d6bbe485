from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

from activepose.optimization.bundle_adjustment import Gaussian, InstanceSystem, adjust_bundle
from activepose.optimization.variance_components import VarianceComponents

ERROR_COUNT = 12
LOCAL_COUNT = 4
MEASUREMENT_COUNT = 5
STANDARD_PRIOR = Gaussian(np.eye(ERROR_COUNT), np.zeros(ERROR_COUNT))


def sample_systems(rng, errors, instance_count, noise_sigma=1.0):
    systems = []
    for _ in range(instance_count):
        extrinsic_jacobians = rng.normal(size=(MEASUREMENT_COUNT, 6, len(errors)))
        local_jacobians = rng.normal(size=(MEASUREMENT_COUNT, 6, LOCAL_COUNT))
        residuals = extrinsic_jacobians @ errors + local_jacobians @ rng.normal(size=LOCAL_COUNT)
        residuals += rng.normal(0, noise_sigma, residuals.shape)
        systems.append(InstanceSystem(residuals, extrinsic_jacobians, local_jacobians))
    return systems


@pytest.mark.parametrize("seed", range(5))
def test_schur_complement_equals_the_dense_solve(seed):
    rng = np.random.default_rng(seed)
    systems = sample_systems(rng, rng.normal(size=ERROR_COUNT), instance_count=4)
    prior = Gaussian(np.diag(rng.uniform(0.5, 2, ERROR_COUNT)), rng.normal(size=ERROR_COUNT))
    posteriors = adjust_bundle(systems, prior)

    weights = np.concatenate([np.repeat(posterior.weights, 6) for posterior in posteriors])
    extrinsic_jacobian = np.vstack([system.extrinsic_jacobians.reshape(-1, ERROR_COUNT) for system in systems])
    local_jacobian = block_diag(*(system.local_jacobians.reshape(-1, LOCAL_COUNT) for system in systems))
    jacobian = np.hstack([extrinsic_jacobian, local_jacobian])
    residuals = np.concatenate([system.residuals.ravel() for system in systems])
    covariance = np.linalg.inv(jacobian.T * weights @ jacobian + block_diag(prior.information, np.eye(4 * LOCAL_COUNT)))
    mean = covariance @ (jacobian.T * weights @ residuals + np.pad(prior.information_vector, (0, 4 * LOCAL_COUNT)))
    for index, posterior in enumerate(posteriors):
        columns = np.r_[:ERROR_COUNT, ERROR_COUNT + LOCAL_COUNT * index + np.arange(LOCAL_COUNT)]
        assert np.r_[posterior.extrinsic_errors, posterior.local_parameters] == pytest.approx(mean[columns])
        assert np.linalg.inv(posterior.information) == pytest.approx(covariance[np.ix_(columns, columns)])


def test_prior_of_an_instance_excludes_its_own_measurements():
    rng = np.random.default_rng(0)
    first, second = sample_systems(rng, rng.normal(size=ERROR_COUNT), instance_count=2, noise_sigma=0.1)
    (alone,) = adjust_bundle([second], STANDARD_PRIOR)
    assert alone.extrinsic_prior.information == pytest.approx(STANDARD_PRIOR.information)
    assert adjust_bundle([first, second], STANDARD_PRIOR)[0].extrinsic_prior.mean == pytest.approx(
        alone.extrinsic_errors
    )


def test_untrusted_instance_does_not_affect_the_others():
    rng = np.random.default_rng(0)
    trusted, other = sample_systems(rng, rng.normal(size=ERROR_COUNT), instance_count=2)
    untrusted = replace(other, residuals=other.residuals + 50, is_trusted=False)
    (expected,) = adjust_bundle([trusted], STANDARD_PRIOR)
    posterior, untrusted_posterior = adjust_bundle([trusted, untrusted], STANDARD_PRIOR)
    assert posterior.extrinsic_errors == pytest.approx(expected.extrinsic_errors)
    assert untrusted_posterior.extrinsic_prior.mean == pytest.approx(expected.extrinsic_errors)


@pytest.mark.parametrize("seed", range(5))
def test_outlier_measurement_is_down_weighted(seed):
    rng = np.random.default_rng(seed)
    errors = rng.normal(size=ERROR_COUNT)
    systems = sample_systems(rng, errors, instance_count=4)
    systems[0].residuals[2] += 100
    posterior = adjust_bundle(systems, STANDARD_PRIOR)[0]
    assert posterior.weights[2] < 0.001
    assert posterior.extrinsic_errors == pytest.approx(errors, abs=0.4)


@pytest.mark.parametrize("sigmas", [(0.3, 8.0), (10.0, 1.0)])
def test_noise_of_each_group_is_recovered(sigmas):
    rng = np.random.default_rng(0)
    group_indices = np.repeat((0, 1), 30)
    expected_sigmas = np.array(sigmas)[group_indices]
    systems = sample_systems(rng, rng.normal(0, expected_sigmas), instance_count=8)
    untrusted = [replace(system, is_trusted=False) for system in systems]
    components = VarianceComponents(group_indices=group_indices, median_sigmas=np.ones(2), log_sigma_spread=1.2)
    assert adjust_bundle(systems, components)[0].extrinsic_sigmas == pytest.approx(expected_sigmas, rel=0.35)
    assert adjust_bundle(untrusted, components)[0].extrinsic_sigmas == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_estimated_sigma_maximizes_the_posterior_density(seed):
    rng = np.random.default_rng(seed)
    jacobian = rng.normal(size=(10, 6))
    residuals = jacobian @ rng.normal(0, 5, 6) + rng.normal(size=10)
    log_sigmas = np.linspace(-1, 3, 201)
    log_densities = [
        multivariate_normal.logpdf(residuals, cov=np.eye(10) + np.exp(2 * log_sigma) * jacobian @ jacobian.T)
        - log_sigma**2 / 2
        for log_sigma in log_sigmas
    ]
    components = VarianceComponents(group_indices=np.zeros(6, int), median_sigmas=np.ones(1), log_sigma_spread=1.0)
    sigmas = components.estimate_sigmas(jacobian.T @ jacobian, jacobian.T @ residuals)
    assert np.log(sigmas) == pytest.approx(log_sigmas[np.argmax(log_densities)], abs=0.02)
