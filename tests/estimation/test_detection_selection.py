"""Which detections get a crop."""

from types import SimpleNamespace

import numpy as np
import pytest

from activepose.estimation.dense.configs.single_view import SingleViewConfig
from activepose.estimation.dense.correspondences import CenterDetection
from activepose.estimation.dense.crop_prediction import is_crop_centered
from activepose.estimation.dense.fallback_search import select_best_detections

CENTER = np.array([0.2, -0.1, 1.0])


def select_scores(*scores_by_part):
    detections = [[CenterDetection(0, CENTER, score) for score in scores] for scores in scores_by_part]
    return [[detection.score for detection in selected] for selected in select_best_detections(detections)]


def test_missing_parts_share_the_fallback_search_by_score():
    assert select_scores([0.3, 0.02, 0.5]) == [[0.3, 0.02, 0.5]]
    assert select_scores([0.3, 0.05, 0.02], [0.4, 0.1], [0.03], []) == [[0.3], [0.4, 0.1], [], []]
    assert select_scores([], []) == [[], []]


@pytest.mark.parametrize(
    ("center", "expected"),
    [(1.04 * CENTER, True), (1.07 * CENTER, False), ((0.202, -0.1, 1.0), True), ((0.204, -0.1, 1.0), False)],
)
def test_crop_is_repeated_only_if_it_is_off_in_position_or_scale(center, expected):
    object_model = SimpleNamespace(diameter=0.1)
    assert is_crop_centered(CenterDetection(0, CENTER), np.array(center), object_model, SingleViewConfig()) == expected
