"""Maximum a posteriori fit of a `ConfidenceCalibration` to estimates whose errors are known."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # It imports `optimize`, which is slow to load, on first use.
from scipy.special import expit

from activepose.estimation.dense.confidence import (
    DEFAULT_CALIBRATION,
    ERROR_WEIGHT_FIELDS,
    ConfidenceCalibration,
    compute_unit_information,
)
from activepose.estimation.evidence import PoseEvidence
from activepose.geometry.poses import Array

_SAMPLE_WEIGHT = 0.25  # Several estimates are of one instance, and their errors are correlated.
# Standard deviations of the priors about the default calibration.
_SUPPORT_WEIGHT_SIGMA = 0.4
_NEW_SUPPORT_WEIGHT_SIGMA = 1.5  # For a feature that has no default weight.
_ERROR_WEIGHT_SIGMA = 0.1
_ERROR_BIAS_SIGMA = 0.4
_LIKELIHOOD_DEGREES_OF_FREEDOM = 100  # Nearly Gaussian, so that the covariance holds the tail of the errors too.
_MAX_PRIOR_SIGMAS = 5.0  # Keeps the line search from trying weights at which a covariance is singular.
_MAX_ITERATIONS = 60
_MIN_VARIANCE = 1e-12  # Keeps a covariance invertible where the scene states no error.


@dataclass(frozen=True, eq=False, kw_only=True)
class CalibrationSample:
    """An estimate with its error.

    Attributes:
        evidence: The estimate's evidence.
        is_supported: Whether the pose is correct, apart from a position error that its covariance allows.
        residual: (6,) true pose minus the estimate, in the coordinates of the covariance.
    """

    evidence: PoseEvidence
    is_supported: bool
    residual: Array


def fit_calibration(
    samples: Sequence[CalibrationSample], prior: ConfidenceCalibration = DEFAULT_CALIBRATION
) -> ConfidenceCalibration:
    """Fit the score and the covariance.

    Args:
        samples: Estimates from held-out images, correct or not. There may be none.
        prior: The calibration that the result approaches as `samples` become few.

    Returns:
        The calibration, with a weight for each feature of `samples` or `prior`.
    """
    update: dict[str, object] = {"sample_count": len(samples)}
    if samples:
        update["support_weights"] = _fit_support_weights(samples, prior.support_weights)
    if error_samples := [sample for sample in samples if sample.is_supported]:
        update |= _fit_error_model(error_samples, prior)
    return ConfidenceCalibration.model_validate(prior.model_dump() | update)


def _fit_support_weights(samples: Sequence[CalibrationSample], prior_weights: Mapping[str, float]) -> dict[str, float]:
    """Fit a logistic regression. A weight keeps its prior's sign, so that a better fit never lowers the score."""
    names, features = _tabulate_features(samples, prior_weights)
    prior_mean = np.array([prior_weights.get(name, 0.0) for name in names])
    prior_sigmas = np.where(np.isin(names, list(prior_weights)), _SUPPORT_WEIGHT_SIGMA, _NEW_SUPPORT_WEIGHT_SIGMA)
    labels = np.array([sample.is_supported for sample in samples], float)

    def compute_cost(weights: Array) -> tuple[float, Array]:
        logits = features @ weights
        deviations = (weights - prior_mean) / prior_sigmas
        cost = _SAMPLE_WEIGHT * (np.logaddexp(0, logits) - labels * logits).sum() + deviations @ deviations / 2
        return cost, _SAMPLE_WEIGHT * (expit(logits) - labels) @ features + deviations / prior_sigmas

    bounds = [
        (None, None) if name.endswith("bias") else (0.0 if mean > 0 else None, 0.0 if mean < 0 else None)
        for name, mean in zip(names, prior_mean, strict=True)
    ]
    result = scipy.optimize.minimize(compute_cost, prior_mean, jac=True, method="L-BFGS-B", bounds=bounds)
    return dict(zip(names, result.x.tolist(), strict=True))


def _fit_error_model(samples: Sequence[CalibrationSample], prior: ConfidenceCalibration) -> dict[str, dict[str, float]]:
    """Fit the weights of the three standard deviations, by a Student's t likelihood."""
    prior_weights = [getattr(prior, field) for field in ERROR_WEIGHT_FIELDS]
    names, features = _tabulate_features(samples, [name for weights in prior_weights for name in weights])
    prior_mean = np.array([[weights.get(name, 0.0) for weights in prior_weights] for name in names])
    prior_sigmas = np.array([[_ERROR_BIAS_SIGMA if name.endswith("bias") else _ERROR_WEIGHT_SIGMA] for name in names])
    errors = _PoseErrors(samples)

    def compute_cost(deviations: Array) -> tuple[float, Array]:
        cost, gradients = errors.compute_likelihood_cost(
            features @ (prior_mean + prior_sigmas * deviations.reshape(-1, 3))
        )
        gradient = (prior_sigmas * (features.T @ gradients)).ravel()
        return _SAMPLE_WEIGHT * cost + deviations @ deviations / 2, _SAMPLE_WEIGHT * gradient + deviations

    bounds = [(-_MAX_PRIOR_SIGMAS, _MAX_PRIOR_SIGMAS)] * prior_mean.size
    options = {"maxiter": _MAX_ITERATIONS}
    result = scipy.optimize.minimize(
        compute_cost, np.zeros(prior_mean.size), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    weights = prior_mean + prior_sigmas * result.x.reshape(-1, 3)
    return {
        field: dict(zip(names, column, strict=True))
        for field, column in zip(ERROR_WEIGHT_FIELDS, weights.T.tolist(), strict=True)
    }


class _PoseErrors:
    """The residuals of n samples, and their covariances as a function of the calibration's parameters."""

    def __init__(self, samples: Sequence[CalibrationSample]) -> None:
        evidence = [sample.evidence for sample in samples]
        self._residuals = np.array([sample.residual for sample in samples])
        self._base_covariances = np.array([item.base_covariance for item in evidence]) + _MIN_VARIANCE * np.eye(6)
        self._unit_information = np.array([compute_unit_information(item) for item in evidence])
        # Each basis is padded to six columns, so that one call inverts the information of all samples.
        self._bases = np.array(
            [np.pad(item.twist_basis, ((0, 0), (0, 6 - item.twist_basis.shape[1]))) for item in evidence]
        )
        self._padding = ~self._bases.any(axis=1)[:, None] * np.eye(6)

    def compute_likelihood_cost(self, log_sigmas: Array) -> tuple[float, Array]:
        """Return the negative log likelihood, and its (n, 3) derivatives with respect to `log_sigmas`."""
        information = np.exp(-2 * log_sigmas)[..., None, None] * self._unit_information
        reduced_information = self._bases.mT @ information.sum(axis=1) @ self._bases + self._padding
        unmodeled = self._bases @ np.linalg.inv(reduced_information) @ self._bases.mT
        covariances = self._base_covariances + unmodeled
        inverses = np.linalg.inv(covariances)
        solved = np.einsum("nij,nj->ni", inverses, self._residuals)
        squared_distances = np.einsum("ni,ni->n", self._residuals, solved)
        exponent = _LIKELIHOOD_DEGREES_OF_FREEDOM + 6
        costs = np.linalg.slogdet(covariances).logabsdet + exponent * np.log1p(
            squared_distances / _LIKELIHOOD_DEGREES_OF_FREEDOM
        )
        robust_weights = exponent / (_LIKELIHOOD_DEGREES_OF_FREEDOM + squared_distances)
        sensitivities = inverses - np.einsum("n,ni,nj->nij", robust_weights, solved, solved)
        return costs.sum() / 2, np.einsum("nij,nkij->nk", unmodeled @ sensitivities @ unmodeled, information)


def _tabulate_features(samples: Sequence[CalibrationSample], prior_names: Iterable[str]) -> tuple[list[str], Array]:
    """Return the k names that the samples or the prior have, and the (n, k) features."""
    names = sorted({*prior_names, *(name for sample in samples for name in sample.evidence.features)})
    return names, np.array([[sample.evidence.features.get(name, 0.0) for name in names] for sample in samples])
