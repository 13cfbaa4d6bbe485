"""report.html: a self-contained page without scripts."""

from collections.abc import Sequence

from activepose.evaluation.cross_view_consistency import ConsistencyResults, ModelConsistencyResult
from activepose.evaluation.groups import EXCLUSION_REASONS
from activepose.evaluation.metrics import AXIS_NAMES
from activepose.evaluation.report.failure_cases import ESTIMATE_COLOR, GROUND_TRUTH_COLOR, FailureCase
from activepose.evaluation.report.figures import (
    plot_error_by_orientation,
    plot_error_by_view_count,
)
from activepose.evaluation.report.templating import format_number, render_page
from activepose.evaluation.results import EvaluationResults
from activepose.evaluation.subsets import MIN_RELIABLE_GROUP_COUNT, Recommendation, RejectionLimit, ToleranceJson

_MAX_SUBSET_ROWS = 765  # Summed over the models. It limits the page to a few megabytes.


def render_evaluation_report(results: EvaluationResults, failure_cases: Sequence[list[FailureCase]]) -> bytes:
    """Render the report for labeled data.

    Args:
        results: The contents of results.json.
        failure_cases: One list for each model in `results`.

    Returns:
        The UTF-8 HTML page.
    """
    models = results["models"]
    axis_names = AXIS_NAMES[results["label"]]
    context = {
        **results,
        "axis_names": axis_names,
        "failure_cases": failure_cases,
        "summaries": [format_recommendation(model["recommendation"], results["tolerance"]) for model in models],
        "tolerance_text": _format_tolerance(results["tolerance"]),
        "exclusion_reasons": EXCLUSION_REASONS,
        "min_reliable_group_count": MIN_RELIABLE_GROUP_COUNT,
        "max_subset_rows": max(1, _MAX_SUBSET_ROWS // len(models)),
        "contour_colors": (GROUND_TRUTH_COLOR, ESTIMATE_COLOR),
        "views_figure": plot_error_by_view_count(models) if len(models[0]["by_views"]) > 1 else None,
        "orientation_figure": plot_error_by_orientation(models, axis_names) if models[0]["by_orientation"] else None,
    }
    return render_page("report.html", context)


def render_consistency_report(results: ConsistencyResults) -> bytes:
    """Render the report for unlabeled data from the contents of results.json, as UTF-8 HTML."""
    summaries = [format_consistency_summary(model) for model in results["models"]]
    return render_page("consistency.html", {**results, "axis_names": AXIS_NAMES["full"], "summaries": summaries})


def format_consistency_summary(model_result: ModelConsistencyResult) -> str:
    """State a model's median leave-one-out difference in one sentence."""
    position = model_result["agreement"]["median"]["position_mm"]
    angle = model_result["agreement"]["median"]["angle_rad"]
    if position is None or angle is None:
        return "No view has an accepted pose to compare with that of the other views."
    return (
        f"One view differs from the others by a median of {format_number(position['value'])} mm "
        f"and {format_number(angle['value'])} rad."
    )


def format_recommendation(recommendation: Recommendation, tolerance: ToleranceJson) -> str:
    """State a model's recommendation and, if rejections prevent one, how many there are."""
    views = recommendation["views"]
    tolerance_text = _format_tolerance(tolerance)
    if views is None:
        conclusion = f"No subset of the views meets {tolerance_text}."
        limit = recommendation["limited_by_rejections"]
        return conclusion if limit is None else f"{conclusion} {_format_rejection_limit(limit)}"
    claim = f"One view meets {tolerance_text}" if len(views) == 1 else f"{len(views)} views meet {tolerance_text}"
    if recommendation["confirmed"]:
        return f"{claim}: {', '.join(views)}."
    caveat = "but not on the held-out groups" if recommendation["scoring"]["groups"] else "with no held-out groups"
    return f"{claim} on the selection groups, {caveat}: {', '.join(views)}."


def _format_rejection_limit(limit: RejectionLimit) -> str:
    rate = f"{limit['failed']:,} of {limit['groups']:,} selection groups are rejected, where 5% may be"
    if limit["failed"] == limit["groups"]:
        return f"Rejections are the cause: {rate}."
    if limit["accepted_meet"]:
        return f"Rejections are the cause: accepted poses from {', '.join(limit['views'])} meet it, but {rate}."
    return f"Rejections rule out any tolerance: at best, {rate}. The accepted poses miss it too."


def _format_tolerance(tolerance: ToleranceJson) -> str:
    position_text = f"{tolerance['position_mm']:g} mm"
    angle_rad = tolerance["angle_rad"]
    return position_text if angle_rad is None else f"{position_text} and {angle_rad:.3g} rad"
