"""A linear model of how the errors of a cell change the pose that each view measures, and the test of its faults."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import softmax

from activepose.estimation.dense.body_measurements import BodyMeasurements, LinearMeasurement, linearize_measurements
from activepose.estimation.dense.configs.model_check import ModelCheckConfig
from activepose.estimation.estimate import Cause
from activepose.geometry.poses import Array, transform_points
from activepose.optimization.fault_detection import FaultDetector, LinearEffect, concatenate_effects
from activepose.scenes.schema import Acceptance


class CheckResult(NamedTuple):
    """The result of the model check.

    Attributes:
        cause: The likeliest fault if the views contradict the scene, and else None.
        covariance: (6, 6) mean squared error of the part's pose, as `Estimate.covariance`.
        is_chirality_undecided: Whether the views show how the mirror image differs, and favor neither it nor the mesh.
    """

    cause: Cause | None
    covariance: Array
    is_chirality_undecided: bool = False


def check_cell_model(
    part: BodyMeasurements, fixtures: Sequence[BodyMeasurements], acceptance: Acceptance, config: ModelCheckConfig
) -> CheckResult:
    """Compare the scene, with its realistic errors, with each single fault by their marginal likelihoods.

    Args:
        part: One instance of a part, with at least one measurement.
        fixtures: The fixtures that the same views show.
        acceptance: The realistic errors of the scene's assumptions.
        config: The noise floor, the sizes of the faults and their prior odds.

    Returns:
        The fault, if one is likelier than none, and the covariance averaged over the models.
    """
    model = _CellModel(part, fixtures, config)
    nominal_effect = model.compute_nominal_effect(acceptance)
    candidates = [*model.generate_faults(), *model.generate_view_faults(), *model.generate_outliers()]
    while True:
        detector = FaultDetector(model.residuals, model.noise_covariance, nominal_effect)
        posteriors = [detector.compute_fault_posterior(candidate.effect) for candidate in candidates]
        log_odds = [
            _compute_log_odds(candidate.prior_odds, posterior.log_bayes_factor)
            for candidate, posterior in zip(candidates, posteriors, strict=True)
        ]
        best_index = int(np.argmax(log_odds))
        if log_odds[best_index] <= 0 or candidates[best_index].cause is not None:
            break
        # A poor measurement could mask a fault, so it joins the nominal model and the faults are tested again.
        nominal_effect = concatenate_effects([nominal_effect, candidates.pop(best_index).effect])
    errors = [posterior.mean_squared_error for posterior in (detector.nominal_posterior, *posteriors)]
    covariance = np.tensordot(softmax([0.0, *log_odds]), errors, 1)
    cause = candidates[best_index].cause if log_odds[best_index] > 0 else None
    return CheckResult(cause=cause, covariance=(covariance + covariance.T) / 2)


def compute_nominal_covariance(part: BodyMeasurements, acceptance: Acceptance, config: ModelCheckConfig) -> Array:
    """Return the (6, 6) covariance of `check_cell_model` for one free fit to one view, which can show no fault."""
    model = _CellModel(part, (), config)
    detector = FaultDetector(model.residuals, model.noise_covariance, model.compute_nominal_effect(acceptance))
    return detector.nominal_posterior.mean_squared_error


def _compute_log_odds(prior_odds: float, log_bayes_factor: float) -> float:
    """Count only the Bayes factor's excess over 1, since the nominal model has what the views cannot test."""
    if log_bayes_factor <= 0:
        return -math.inf
    return math.log(prior_odds) + log_bayes_factor + math.log(-math.expm1(-log_bayes_factor))


class _Fault(NamedTuple):
    cause: Cause | None  # None for a poor measurement, which does not contradict the scene.
    prior_odds: float
    effect: LinearEffect


class _CellModel:
    """The stacked measurements of a part and the fixtures, linearized at the part's solution."""

    def __init__(self, part: BodyMeasurements, fixtures: Sequence[BodyMeasurements], config: ModelCheckConfig) -> None:
        self._part = part
        self._fixtures = fixtures
        self._config = config
        self._views = part.solution.prior.error_model.views
        self._rows = [row for body in (part, *fixtures) for row in linearize_measurements(body, part.solution, config)]
        self._is_free = part.solution.twist_basis.any(axis=1)
        self._twist_units = np.repeat((part.solution.diameter, 1.0), 3)
        self._camera_fault_sigma = (config.hand_eye_sigma * self._rows[0].center[2] / 2, config.hand_eye_sigma)
        self._extrinsic_jacobian = np.vstack([row.extrinsic_jacobian for row in self._rows])
        # A stated prior has a mean of zero, so the corrections of the fit count as residuals.
        corrections = self._extrinsic_jacobian @ part.solution.extrinsic_errors
        prior = part.solution.prior
        if prior.is_noise_estimated:
            corrections -= self._extrinsic_jacobian @ prior.mean
            self._extrinsic_jacobian = self._extrinsic_jacobian @ np.linalg.cholesky(np.linalg.inv(prior.information))
        self.residuals = np.concatenate([row.residual for row in self._rows]) + corrections
        self.noise_covariance = block_diag(*(row.noise_covariance for row in self._rows))

    def compute_nominal_effect(self, acceptance: Acceptance) -> LinearEffect:
        """Return the parameters of a cell that matches its scene as well as a real one does."""
        pose_effect = self._compute_pose_effect(np.where(self._is_free, 1.0, acceptance.seating))
        if (normal := self._part.solution.contact_normal) is not None:
            height_direction = np.pad(normal, (0, 3))
            scaling = np.eye(6) + (acceptance.seating - 1) * np.outer(height_direction, height_direction)
            pose_effect = LinearEffect(
                on_residuals=pose_effect.on_residuals @ scaling, on_estimate=pose_effect.on_estimate @ scaling
            )
        effects = [
            pose_effect,
            _make_nuisance_effect(self._extrinsic_jacobian),
            *(self._compute_size_effect(body, acceptance.part_size) for body in (self._part, *self._fixtures)),
        ]
        for camera_name, view in {view.camera_name: view for view in self._views}.items():
            effects.append(self._compute_focal_effect(camera_name, acceptance.focal_length))
            if view.has_cell_poses and not any(view.mount_sigma):
                effects.append(self._compute_mount_effect(camera_name, acceptance.hand_eye.sigma))
        return concatenate_effects(effects)

    def generate_faults(self) -> Iterator[_Fault]:
        """Yield each way in which the cell can differ from its scene in all views."""
        config = self._config
        odds = config.fault_odds
        if not self._is_free.all():
            sigmas = config.displacement_sigma * ~self._is_free
            yield _Fault("seating", config.offset_odds, self._compute_pose_effect(sigmas * (1, 1, 1, 0, 0, 0)))
            yield _Fault("seating", odds, self._compute_pose_effect(sigmas))
        yield _Fault("part_size", odds, self._compute_size_effect(self._part, config.scale_sigma))
        for camera_name in sorted({view.camera_name for view in self._views}):
            yield _Fault("focal_length", odds, self._compute_focal_effect(camera_name, config.scale_sigma))
            if self._views[0].has_cell_poses:
                yield _Fault("hand_eye", odds, self._compute_mount_effect(camera_name, self._camera_fault_sigma))
        for fixture in self._fixtures:
            sigmas = config.displacement_sigma * np.repeat((fixture.solution.diameter, 1.0), 3)
            jacobians = [row.pose_jacobian * sigmas * (row.body is fixture) for row in self._rows]
            yield _Fault("fixture", odds, _make_nuisance_effect(np.vstack(jacobians)))

    def generate_view_faults(self) -> Iterator[_Fault]:
        """Yield a motion of the part before each view, and a wrong reported camera pose in each view."""
        config = self._config
        view_indices = sorted(self._part.by_view)
        odds = config.fault_odds / len(view_indices)
        # Without a cell, as in BOP, the scene is static by definition and camera poses are labels, so a majority wins.
        cause: Cause | None = "motion" if self._views[0].has_cell_poses or len(view_indices) < 3 else None
        for index in range(1, len(view_indices)) if cause else ():
            effect = self._compute_pose_effect(config.displacement_sigma * self._is_free, view_indices[index:])
            yield _Fault(cause, odds, effect)
        for view_index in sorted({row.view_index for row in self._rows}):
            jacobians = [row.camera_jacobian * (row.view_index == view_index) for row in self._rows]
            yield _Fault(
                cause, odds, _make_nuisance_effect(np.vstack(jacobians) * np.repeat(self._camera_fault_sigma, 3))
            )

    def generate_outliers(self) -> Iterator[_Fault]:
        """Yield, for each measurement, the additional noise that it has if it is poor."""
        config = self._config
        for index, row in enumerate(self._rows):
            jacobian = np.zeros((len(self.residuals), 6))
            jacobian[6 * index : 6 * index + 6] = config.outlier_noise_factor * np.linalg.cholesky(row.noise_covariance)
            yield _Fault(None, config.outlier_odds, _make_nuisance_effect(jacobian))

    def _compute_pose_effect(self, relative_sigmas: Array, view_indices: Sequence[int] | None = None) -> LinearEffect:
        """Displace the part in all views or in some, by (6,) standard deviations in diameters and radians."""
        sigmas = relative_sigmas * self._twist_units
        jacobians = [
            row.pose_jacobian * (row.body is self._part and (view_indices is None or row.view_index in view_indices))
            for row in self._rows
        ]
        return LinearEffect(on_residuals=np.vstack(jacobians) * sigmas, on_estimate=np.diag(sigmas))

    def _compute_size_effect(self, body: BodyMeasurements, sigma: float) -> LinearEffect:
        """A larger body looks nearer along its ray. On the table, its center is also higher."""
        solution = body.solution
        lift = np.zeros(6)
        if body is self._part and self._is_free.tolist() == [True, True, False, False, False, True]:
            lift[2] = transform_points(solution.frame_from_body, solution.center)[2]
        twists = [(row.pose_jacobian @ lift + row.size_jacobian) * (row.body is body) for row in self._rows]
        return LinearEffect(on_residuals=sigma * np.concatenate(twists)[:, None], on_estimate=sigma * lift[:, None])

    def _compute_focal_effect(self, camera_name: str, sigma: float) -> LinearEffect:
        """With a longer focal length, a body looks nearer along the optical axis, and turns with its ray.

        Where depth fixes its distance, it looks farther from that axis instead.
        """
        twists = []
        for row in self._rows:
            x, y, z = row.center
            ray_rotation = np.array([-y, x, 0.0]) * z / (row.center @ row.center)
            translation = (x, y, 0.0) if row.has_depth else (0.0, 0.0, -z)
            twists.append(np.concatenate([translation, ray_rotation]) * self._uses_camera(row, camera_name))
        return _make_nuisance_effect(sigma * np.concatenate(twists)[:, None])

    def _compute_mount_effect(self, camera_name: str, sigma: tuple[float, float]) -> LinearEffect:
        jacobians = [row.camera_jacobian * self._uses_camera(row, camera_name) for row in self._rows]
        return _make_nuisance_effect(np.vstack(jacobians) * np.repeat(sigma, 3))

    def _uses_camera(self, row: LinearMeasurement, camera_name: str) -> bool:
        return self._views[row.view_index].camera_name == camera_name


def _make_nuisance_effect(jacobian: Array) -> LinearEffect:
    """Return the effect of parameters that change the measurements by (n, k) `jacobian`, and do not move the part."""
    return LinearEffect(on_residuals=jacobian, on_estimate=np.zeros((6, jacobian.shape[1])))
