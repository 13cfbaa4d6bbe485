"""Empirical Bayes estimation of the standard deviations of groups of parameters."""

from dataclasses import dataclass

import numpy as np
import scipy  # It imports `optimize`, which is slow to load, on first use.

from activepose.geometry.poses import Array

_MAX_LOG_SIGMA_SCORE = 4.0  # The search range, in standard deviations of the hyperprior.


@dataclass(frozen=True, eq=False)
class VarianceComponents:
    """A family of zero-mean priors on m independent parameters, each of which belongs to one of g groups.

    Attributes:
        group_indices: (m,) group of each parameter.
        median_sigmas: (g,) median of the log-normal hyperprior on each group's standard deviation.
        log_sigma_spread: The standard deviation of its natural logarithm.
    """

    group_indices: Array
    median_sigmas: Array
    log_sigma_spread: float

    def estimate_sigmas(self, information: Array, information_vector: Array) -> Array:
        """Maximize the product of the marginal likelihood and the hyperprior.

        Args:
            information: (m, m) information of the measurements about the parameters. It may be singular.
            information_vector: (m,) negative gradient of their cost at zero.

        Returns:
            (m,) standard deviation of each parameter. Without information, it is its group's median.
        """
        group_count = len(self.median_sigmas)

        def compute_sigmas(scores: Array) -> Array:
            return (self.median_sigmas * np.exp(self.log_sigma_spread * scores))[self.group_indices]

        def compute_cost_and_gradient(scores: Array) -> tuple[float, Array]:
            sigmas = compute_sigmas(scores)
            covariance = np.linalg.inv(np.eye(len(sigmas)) + information * np.outer(sigmas, sigmas))
            scaled_vector = sigmas * information_vector
            mean = covariance @ scaled_vector
            cost = (scores @ scores - scaled_vector @ mean - np.linalg.slogdet(covariance).logabsdet) / 2
            excess_moments = np.bincount(self.group_indices, mean**2 + np.diag(covariance) - 1, group_count)
            return float(cost), scores - self.log_sigma_spread * excess_moments

        # The likelihood is flat where a standard deviation is far too small, so the search starts above the median.
        result = scipy.optimize.minimize(
            compute_cost_and_gradient,
            np.ones(group_count),
            jac=True,
            method="L-BFGS-B",
            bounds=[(-_MAX_LOG_SIGMA_SCORE, _MAX_LOG_SIGMA_SCORE)] * group_count,
            options={"gtol": 0.01},
        )
        return compute_sigmas(result.x)
