"""Turn the hypotheses of all parts into estimates with verdicts."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from scipy.special import expit

from activepose.estimation.dense.confidence import compute_precision_probability
from activepose.estimation.dense.configs.verdicts import VerdictConfig
from activepose.estimation.dense.duplicate_suppression import suppress_duplicates
from activepose.estimation.dense.hypothesis import MultiViewHypothesis
from activepose.estimation.dense.model_check import ModelChecker
from activepose.estimation.dense.pose_features import collect_pose_evidence
from activepose.estimation.dense.verdicts import (
    RefinedInstance,
    classify_estimate,
    find_distractors,
    is_within_tolerance,
)
from activepose.estimation.estimate import Estimate, Verdict
from activepose.scenes.schema import Acceptance


class ClassifiedInstance(NamedTuple):
    hypothesis: MultiViewHypothesis  # Refined.
    verdict: Verdict  # Before the model check and the thresholds of `apply_calibration`.
    features: dict[str, float]
    support_logit: float

    @property
    def score(self) -> float:
        """The probability that the images show the part at about this pose."""
        return float(expit(self.support_logit))


def classify_instances(
    hypotheses: Sequence[MultiViewHypothesis],
    refine: Callable[[MultiViewHypothesis], MultiViewHypothesis],
    config: VerdictConfig,
) -> list[ClassifiedInstance]:
    """Suppress duplicates, refine and classify, the best first, so that those beyond `count` are the worst."""
    instances = [
        RefinedInstance(hypothesis=hypothesis, competitors=competitors, refined=refine(hypothesis))
        for hypothesis, competitors in suppress_duplicates(hypotheses, config)
    ]
    distractors = find_distractors([instance.refined for instance in instances], config)
    supported_counts = Counter[str]()
    classified_instances = []
    for instance in instances:
        object_model = instance.refined.object_model
        is_distractor = instance.refined in distractors
        is_surplus = is_distractor or supported_counts[object_model.name] >= object_model.max_instance_count
        verdict, features = classify_estimate(instance, config, is_surplus)
        if is_distractor:
            verdict = "unsupported"
        elif verdict == "accepted" and _may_join_different_instances(instance.refined, config):
            verdict = "ambiguous"
        supported_counts[object_model.name] += verdict != "unsupported"
        classified_instances.append(
            ClassifiedInstance(
                hypothesis=instance.refined,
                verdict=verdict,
                features=features,
                support_logit=config.calibration.compute_support_logit(features),
            )
        )
    return classified_instances


def _may_join_different_instances(hypothesis: MultiViewHypothesis, config: VerdictConfig) -> bool:
    """Among many copies, two views can agree by chance, so depth or a third view must confirm the pose."""
    required_count = min(config.min_crowded_view_count, len(hypothesis.solution.prior.error_model.views))
    return (
        hypothesis.object_model.is_crowded
        and not hypothesis.depth_views
        and len(hypothesis.inlier_views) < required_count
    )


def check_instances(
    instances: Sequence[ClassifiedInstance], checker: ModelChecker, reference: str, config: VerdictConfig
) -> list[Estimate]:
    """Apply the model check and the tolerance to each instance that the images support."""
    supported = [instance.hypothesis for instance in instances if instance.verdict != "unsupported"]
    estimates = []
    for hypothesis, verdict, features, _ in instances:
        object_model = hypothesis.object_model
        solution = hypothesis.solution
        check = None
        # A large fault leaves no pose supported. The check then only names the cause.
        if verdict != "unsupported" or (not supported and checker.has_confident_single_view_poses(hypothesis)):
            check = checker.check_instance(hypothesis, supported)
        if check and check.cause is not None:
            verdict = "inconsistent"
        elif check and verdict == "accepted" and check.is_chirality_undecided:
            verdict = "ambiguous"
        evidence = collect_pose_evidence(hypothesis, features, check.covariance if check else None)
        estimate = Estimate(
            part=object_model.name,
            reference=reference,
            frame_from_part=solution.frame_from_body,
            verdict=verdict,
            corrections=solution.prior.error_model.compute_corrections(solution.extrinsic_errors),
            inlier_views=tuple(hypothesis.inlier_views),
            cause=check.cause if check else None,
            evidence=evidence,
        )
        estimates.append(apply_calibration(estimate, checker.acceptance, config))
    return estimates


def apply_calibration(estimate: Estimate, acceptance: Acceptance, config: VerdictConfig) -> Estimate:
    """Compute an estimate's score and covariance from its evidence, and test them against the thresholds.

    Args:
        estimate: A dense estimate.
        acceptance: Gives the tolerance.
        config: The calibration and the thresholds.

    Returns:
        The new estimate. Only the verdicts `accepted` and `imprecise` can change, since others skip some tests.
    """
    evidence = estimate.evidence
    assert evidence is not None
    covariance = config.calibration.compute_covariance(evidence)
    support_logit = config.calibration.compute_support_logit(evidence.features)
    verdict = estimate.verdict
    if verdict in ("accepted", "imprecise"):
        tolerance = acceptance.tolerance or config.default_tolerance * evidence.diameter
        if support_logit < config.min_accepted_logit:
            verdict = "unsupported"
        else:
            verdict = "accepted" if is_within_tolerance(covariance, tolerance) else "imprecise"
    support = float(expit(support_logit))
    # An inconsistent pose's covariance includes the fault, which would rank it below false detections.
    precision = 1.0 if verdict == "inconsistent" else compute_precision_probability(covariance, evidence.diameter)
    return replace(estimate, verdict=verdict, score=support * precision, support=support, covariance=covariance)
