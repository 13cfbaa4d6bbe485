"""Linear, robust adjustment of many instances and of the extrinsic errors that they share, by Schur complements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from activepose.geometry.poses import Array
from activepose.optimization.variance_components import VarianceComponents

_STUDENT_DEGREES_OF_FREEDOM = 4.0
_REWEIGHTING_COUNT = 6


class Gaussian(NamedTuple):
    """A distribution in information form, or an unnormalized factor of one.

    Attributes:
        information: (m, m) inverse covariance.
        information_vector: (m,) product of `information` and the mean.
    """

    information: Array
    information_vector: Array

    @property
    def mean(self) -> Array:
        """(m,) mean."""
        return np.linalg.solve(self.information, self.information_vector)


@dataclass(frozen=True, eq=False)
class InstanceSystem:
    """One instance's n measurements of r rows each, whitened so that their noise has unit covariance.

    Attributes:
        residuals: (n, r) measurements minus their predictions at zero parameters.
        extrinsic_jacobians: (n, r, m) derivatives of the predictions with respect to the extrinsic errors.
        local_jacobians: (n, r, k) those with respect to the instance's own standard normal parameters.
        is_trusted: Whether its measurements affect the other instances.
    """

    residuals: Array
    extrinsic_jacobians: Array
    local_jacobians: Array
    is_trusted: bool = True


@dataclass(frozen=True, eq=False)
class InstancePosterior:
    """The result for one instance.

    Attributes:
        extrinsic_prior: The distribution of the m extrinsic errors given all other trusted instances.
        extrinsic_sigmas: (m,) standard deviations of those errors before any instance, as given or as estimated.
        extrinsic_errors: (m,) posterior mean. It is the same for all trusted instances.
        local_parameters: (k,) posterior mean.
        information: (m + k, m + k) posterior information over both.
        weights: (n,) robust weight of each measurement, at most 1.
    """

    extrinsic_prior: Gaussian
    extrinsic_sigmas: Array
    extrinsic_errors: Array
    local_parameters: Array
    information: Array
    weights: Array


def adjust_bundle(systems: Sequence[InstanceSystem], prior: Gaussian | VarianceComponents) -> list[InstancePosterior]:
    """Solve for the extrinsic errors and all instances, with Student's t noise, in time linear in the instance count.

    Args:
        systems: At least one instance.
        prior: The distribution of the extrinsic errors, or a family from which the trusted instances select it.

    Returns:
        One posterior for each system.
    """
    weights = [np.ones(len(system.residuals)) for system in systems]
    error_count = systems[0].extrinsic_jacobians.shape[2]
    for _ in range(_REWEIGHTING_COUNT):
        reduced_systems = [_ReducedSystem(*arguments) for arguments in zip(systems, weights, strict=True)]
        likelihood = Gaussian(np.zeros((error_count, error_count)), np.zeros(error_count))
        for reduced in reduced_systems:
            if reduced.system.is_trusted:
                likelihood = _multiply_gaussians(likelihood, reduced.likelihood)
        if isinstance(prior, VarianceComponents):
            sigmas = prior.estimate_sigmas(*likelihood)
            extrinsic_prior = Gaussian(np.diag(sigmas**-2), np.zeros(error_count))
        else:
            extrinsic_prior = prior
        posterior = _multiply_gaussians(extrinsic_prior, likelihood)
        shared_errors = posterior.mean
        errors = [
            shared_errors if reduced.system.is_trusted else _multiply_gaussians(posterior, reduced.likelihood).mean
            for reduced in reduced_systems
        ]
        weights = [reduced.compute_weights(own) for reduced, own in zip(reduced_systems, errors, strict=True)]
    return [
        reduced.compute_posterior(extrinsic_prior, posterior, own)
        for reduced, own in zip(reduced_systems, errors, strict=True)
    ]


def _multiply_gaussians(first: Gaussian, second: Gaussian, exponent: float = 1.0) -> Gaussian:
    """Return `first * second ** exponent`."""
    return Gaussian(
        information=first.information + exponent * second.information,
        information_vector=first.information_vector + exponent * second.information_vector,
    )


class _ReducedSystem:
    """One instance's weighted normal equations, with its own parameters eliminated."""

    def __init__(self, system: InstanceSystem, weights: Array) -> None:
        self.system = system
        self._weights = weights
        error_count = system.extrinsic_jacobians.shape[2]
        rows = np.concatenate([system.extrinsic_jacobians, system.residuals[..., None], system.local_jacobians], axis=2)
        rows = (rows * np.sqrt(weights)[:, None, None]).reshape(-1, rows.shape[2])
        self._gram = rows.T @ rows
        shared = slice(error_count + 1)
        local = slice(error_count + 1, None)
        self._gram[local, local] += np.eye(system.local_jacobians.shape[2])
        self._local_gain = np.linalg.solve(self._gram[local, local], self._gram[local, shared])
        schur_complement = self._gram[shared, shared] - self._gram[shared, local] @ self._local_gain
        self.likelihood = Gaussian(schur_complement[:-1, :-1], schur_complement[:-1, -1])

    def compute_weights(self, extrinsic_errors: Array) -> Array:
        """Return the (n,) weights of the next iteration of reweighted least squares."""
        system = self.system
        predictions = system.extrinsic_jacobians @ extrinsic_errors
        predictions += system.local_jacobians @ self._solve_local_parameters(extrinsic_errors)
        squared_distances = np.square(system.residuals - predictions).sum(axis=1)
        row_count = system.residuals.shape[1]
        return np.minimum(
            1.0, (_STUDENT_DEGREES_OF_FREEDOM + row_count) / (_STUDENT_DEGREES_OF_FREEDOM + squared_distances)
        )

    def compute_posterior(
        self, shared_prior: Gaussian, extrinsic_posterior: Gaussian, extrinsic_errors: Array
    ) -> InstancePosterior:
        error_count = len(extrinsic_errors)
        prior = extrinsic_posterior
        if self.system.is_trusted:
            prior = _multiply_gaussians(extrinsic_posterior, self.likelihood, exponent=-1.0)
        information = np.delete(np.delete(self._gram, error_count, axis=0), error_count, axis=1)
        information[:error_count, :error_count] += prior.information
        return InstancePosterior(
            extrinsic_prior=prior,
            extrinsic_sigmas=np.diag(shared_prior.information) ** -0.5,
            extrinsic_errors=extrinsic_errors,
            local_parameters=self._solve_local_parameters(extrinsic_errors),
            information=information,
            weights=self._weights,
        )

    def _solve_local_parameters(self, extrinsic_errors: Array) -> Array:
        return self._local_gain[:, -1] - self._local_gain[:, :-1] @ extrinsic_errors
