"""What `evaluate` reports when no subset meets the tolerance."""

import numpy as np
import pytest

from activepose.evaluation.report.pages import format_recommendation
from activepose.evaluation.run import evaluate
from activepose.evaluation.scoring import SubsetErrors
from activepose.evaluation.subsets import Tolerance, select_recommended_subset

TOLERANCE = Tolerance(position_mm=2)


def make_errors(position_mm, rejected_count):
    """Return 80 groups, of which each half has `rejected_count` rejections."""
    errors = np.full((80, 5), float(position_mm))
    errors[: 2 * rejected_count] = np.nan
    return SubsetErrors(evaluated=np.ones(80, bool), errors=errors)


@pytest.mark.parametrize(
    ("subset_a", "subset_b", "expected"),
    [
        ((9, 0), (9, 8), ""),
        ((9, 2), (9, 2), ""),
        ((1, 8), (1, 3), "accepted poses from b meet it, but 3 of 40 selection groups"),
        ((9, 0), (1, 8), "accepted poses from b meet it, but 8 of 40 selection groups"),
        ((9, 4), (9, 8), "4 of 40 selection groups are rejected, where 5% may be. The accepted poses miss it"),
        ((1, 40), (1, 40), "the cause: 40 of 40 selection groups"),
    ],
)
def test_rejections_are_named_only_if_they_are_the_cause(subset_a, subset_b, expected):
    recommendation = select_recommended_subset(
        {("a",): make_errors(*subset_a), ("b",): make_errors(*subset_b)}, TOLERANCE
    )
    summary = format_recommendation(recommendation, TOLERANCE.to_json())
    assert summary.startswith("No subset of the views meets 2 mm.")
    assert ("Rejections" in summary) == bool(expected)
    assert expected in summary


def test_report_headlines_the_rejections_and_the_error_of_accepted_poses(generate_dataset, fake_model, tmp_path):
    data = generate_dataset({"a": (0.1, 0.1)}, 8)
    model = fake_model(data, lambda group_index, _: (1.5, 0, 0) if group_index > 1 else None)
    results = evaluate([model], data, tmp_path, tolerance_mm=2)
    expected_limit = {"views": ["a"], "groups": 4, "failed": 1, "accepted_meet": True}
    assert results["models"][0]["recommendation"]["limited_by_rejections"] == expected_limit
    page = (tmp_path / "report.html").read_text()
    assert "unbounded" not in page
    assert "Rejections are the cause" in page
    assert "<dd>1 of 4</dd>" in page
    assert "accepted positions, 95th percentile</dt><dd>1.50 mm" in page
