"""Non-maximum suppression of the hypotheses that explain the same instance."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from activepose.estimation.dense.configs.verdicts import VerdictConfig
from activepose.estimation.dense.hypothesis import MultiViewHypothesis
from activepose.estimation.dense.pixel_claims import find_adjacent_pairs, get_pixel_claim
from activepose.estimation.dense.verdicts import compute_default_logit
from activepose.geometry.poses import Array, transform_points

_MIN_SHARED_OVERLAP = 0.5


def suppress_duplicates(
    hypotheses: Sequence[MultiViewHypothesis], config: VerdictConfig
) -> list[tuple[MultiViewHypothesis, list[MultiViewHypothesis]]]:
    """Cluster the hypotheses that explain the same pixels or have the same position.

    Args:
        hypotheses: Hypotheses of any objects.
        config: The thresholds.

    Returns:
        The best hypothesis of each cluster with its competitors, by descending consistency score. Then follow the
        best other hypotheses of each part that has fewer clusters than the scene's minimum `count`.
    """
    hypotheses = sorted(hypotheses, key=lambda hypothesis: -hypothesis.consistency_score)
    is_adjacent = find_adjacent_pairs(hypotheses)
    is_listed = np.zeros(len(hypotheses), bool)
    clusters: dict[MultiViewHypothesis, list[MultiViewHypothesis]] = {}

    def select_adjacent(index: int, mask: Array) -> list[MultiViewHypothesis]:
        return [hypotheses[other] for other in np.flatnonzero(is_adjacent[index] & mask).tolist()]

    for index, hypothesis in enumerate(hypotheses):
        for best in select_adjacent(index, is_listed):
            if _is_same_instance(best, hypothesis, config):
                clusters[best].append(hypothesis)
                break
        else:
            if compute_default_logit(hypothesis) > config.min_listed_logit:
                is_listed[index] = True
                clusters[hypothesis] = []
    listed_counts = Counter(best.object_model for best in clusters)
    for index, hypothesis in enumerate(hypotheses):
        object_model = hypothesis.object_model
        if listed_counts[object_model] < object_model.min_instance_count and not any(
            best.object_model is object_model and _is_same_instance(best, hypothesis, config)
            for best in select_adjacent(index, is_listed)
        ):
            is_listed[index] = True
            listed_counts[object_model] += 1
            others = select_adjacent(index, np.arange(len(hypotheses)) != index)
            clusters[hypothesis] = [other for other in others if _is_same_instance(hypothesis, other, config)]
    return list(clusters.items())


def _is_same_instance(best: MultiViewHypothesis, candidate: MultiViewHypothesis, config: VerdictConfig) -> bool:
    """Return whether `candidate` mostly relies on the pixels of `best`, or is the same object at the same position."""
    shared_score = sum(
        consistency.score
        for view, consistency in candidate.inlier_views.items()
        if view in best.inlier_views
        and get_pixel_claim(consistency).compute_overlap(get_pixel_claim(best.inlier_views[view])) > _MIN_SHARED_OVERLAP
    )
    if shared_score > candidate.consistency_score / 2:
        return True
    object_model = best.object_model
    if candidate.object_model is not object_model:
        return False
    best_center = transform_points(best.solution.frame_from_body, object_model.center)
    candidate_center = transform_points(candidate.solution.frame_from_body, object_model.center)
    return math.dist(best_center, candidate_center) < config.duplicate_center_distance * object_model.diameter
