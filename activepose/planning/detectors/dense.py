"""An adapter from a trained dense model to the detector interface."""

import numpy as np
from scipy.special import expit

from activepose.errors import UserError
from activepose.estimation.estimate import Estimate
from activepose.estimation.model import Model
from activepose.geometry.poses import Array
from activepose.planning.belief import Hypothesis
from activepose.planning.detectors import Detection, Detector, Expectation
from activepose.planning.gaussians import Gaussian
from activepose.planning.kinds import Kind
from activepose.planning.looks import Look, Optics
from activepose.scenes.scene import Scene

_MIN_SUPPORT = 0.15
# (weight, covariance scale) pairs. The heavy tail covers fits whose error far exceeds their covariance.
_NOISE_MIXTURE = ((0.8, 1.0), (0.2, 9.0))
_EXTRA_POSITION_SIGMA_RADII = {"ambiguous": 0.1, "inconsistent": 1.0}  # By verdict.
_UNKNOWN_ROTATION_SIGMA_RADIANS = 1.0
_MAX_EFFECTIVE_DIAMETER_PX = 200  # The pose fit gains no accuracy from a larger image of the part.


class DenseDetector(Detector):
    """Detects parts with a dense model. It fits all six degrees of freedom, regardless of the scene's rest poses.

    Args:
        model: A model that estimates covariances.
        scene: The cell's scene, if its table differs from that of the training scene.

    Raises:
        UserError: The model does not estimate covariances.
    """

    def __init__(self, model: Model, scene: Scene | None = None) -> None:
        if not model.capabilities.provides_covariance:
            raise UserError(
                f"{model.directory}: the {model.method} method estimates no covariance. Train a dense model.",
                parameters=["model"],
            )
        super().__init__(scene or model.scene)
        self._model = model
        self.most = {name: part.spec.count[1] for name, part in model.scene.parts.items()}

    def detect(self, look: Look) -> list[Detection]:
        """Run the model on all images of `look` jointly."""
        return [
            Detection(hypotheses=self._build_hypotheses(estimate), presence=estimate.support)
            for estimate in self._model.estimate_all(look.images, look.relative, depths=look.depth_images)
            if estimate.support > _MIN_SUPPORT
        ]

    def expect(self, kind: Kind, eyes: Array, shown: Array, optics: Optics) -> Expectation:
        """Predict performance from the part's apparent size and visible fraction."""
        distances = np.linalg.norm(eyes, axis=-1)
        diameter = 2 * kind.radius
        diameters_px = optics.camera.fx * diameter / distances
        probabilities = 0.92 * expit(9 * (shown - 0.5)) * expit((diameters_px - 30) / 8)
        effective_diameters_px = np.minimum(diameters_px, _MAX_EFFECTIVE_DIAMETER_PX)
        lateral_sigmas = 0.4 * diameter / effective_diameters_px / np.maximum(shown, 0.2) ** 2
        return Expectation(
            chance=probabilities,
            features=diameters_px * shown,
            across=lateral_sigmas,
            along=lateral_sigmas * distances / np.hypot(0.4 * diameter, optics.baseline),
            turn=6 * lateral_sigmas / diameter,
        )

    def _build_hypotheses(self, estimate: Estimate) -> tuple[Hypothesis, ...]:
        kind = self.kinds[estimate.part]
        covariance = estimate.covariance
        assert covariance is not None
        if estimate.verdict in _EXTRA_POSITION_SIGMA_RADII:  # The part is present, but the fit understates the error.
            position_sigma = _EXTRA_POSITION_SIGMA_RADII[estimate.verdict] * kind.radius
            extra_sigmas = np.repeat((position_sigma, _UNKNOWN_ROTATION_SIGMA_RADIANS), 3)
            covariance = covariance + np.diag(extra_sigmas**2)
        pose = estimate.frame_from_part @ kind.part_from_centre
        return tuple(
            Hypothesis(weight=weight, kind=kind, gaussian=Gaussian(pose=pose, covariance=scale * covariance))
            for weight, scale in _NOISE_MIXTURE
        )
