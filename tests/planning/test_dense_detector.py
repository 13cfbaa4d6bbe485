from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from activepose.errors import UserError
from activepose.estimation.estimate import Estimate
from activepose.estimation.methods import ESTIMATOR_CLASSES
from activepose.planning.detectors.dense import DenseDetector
from activepose.planning.looks import Look
from activepose.scenes.fields import Noise
from activepose.scenes.schema import Acceptance


def make_fake_model(scene, capabilities_method):
    capabilities = ESTIMATOR_CLASSES[capabilities_method].capabilities
    return SimpleNamespace(directory="model", method="custom", scene=scene, capabilities=capabilities)


def test_any_method_that_provides_covariance_is_accepted(kitchen):
    detector = DenseDetector(make_fake_model(kitchen, "dense"))
    assert detector.most.keys() == kitchen.parts.keys()


@pytest.mark.parametrize(("verdict", "expected_sigma_radii"), [("accepted", 0), ("inconsistent", 1)])
def test_inconsistent_estimate_has_a_wide_covariance(kitchen, verdict, expected_sigma_radii):
    part_name = next(iter(kitchen.parts))
    estimate = Estimate(part_name, "camera", np.eye(4), verdict=verdict, covariance=1e-10 * np.eye(6))
    model = make_fake_model(kitchen, "dense")
    model.estimate_all = lambda images, views, depths: [estimate]
    (detection,) = DenseDetector(model).detect(Look(images=(), observed=()))
    _, kind, gaussian = detection.hypotheses[0]
    assert np.sqrt(gaussian.covariance[0, 0]) / kind.radius == pytest.approx(expected_sigma_radii, abs=0.01)


def test_observation_keeps_the_acceptance_of_its_scene(kitchen):
    acceptance = Acceptance(hand_eye=Noise(position=0.004))
    view = replace(kitchen.observed(next(iter(kitchen.commanded_poses))), acceptance=acceptance)
    assert Look(images=(), observed=(view,)).relative[0].acceptance == acceptance
    assert Look(images=(), observed=(view,)).optics.mount_sigma == kitchen.spec.camera.uncertainty.sigma
    assert (
        Look(images=(), observed=(replace(view, mount_sigma=(0, 0)),)).optics.mount_sigma == acceptance.hand_eye.sigma
    )


def test_method_without_covariance_is_rejected(kitchen):
    with pytest.raises(UserError, match="custom method estimates no covariance") as raised:
        DenseDetector(make_fake_model(kitchen, "itdr"))
    assert raised.value.parameters == ("model",)
