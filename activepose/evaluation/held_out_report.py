"""The accuracy of each part on held-out renders, and whether more training would help."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from activepose.evaluation.held_out_trials import EstimateOutcome, Trial
from activepose.evaluation.recall import ADD_THRESHOLD_DIAMETERS, GROSS_ERROR_DIAMETERS

type TrainingStatus = Literal["learned", "undertrained", "not learned", "unknown"]

_MIN_COUNTED_VISIBLE_FRACTION = 0.3
_MIN_CLEAR_VISIBLE_FRACTION = 0.7
_MIN_CLEAR_INSTANCE_COUNT = 5
_MIN_CONCLUSIVE_FAILURE_COUNT = 3
_MIN_RECOGNIZED_SUPPORT = 0.9  # A correct pose that the model cannot confirm is of no use to a robot.
_MIN_LEARNED_SHARE = 0.9
_MIN_UNDERTRAINED_SHARE = 0.5


class PartAccuracy(NamedTuple):
    """The results of one part from one number of views.

    Attributes:
        part: The part's name.
        view_count: The number of fused views.
        instance_count: The true instances that are at least 30% visible in one of the views.
        correct_count: Those with an estimate, accepted or not, whose ADD is under 0.1 diameters.
        accepted_count: Those with an accepted estimate whose ADD is at most 0.2 diameters.
        wrong_count: The accepted estimates with a larger error, including those of an absent part.
        median_position_error_mm: Of the estimates in `accepted_count`, or None if there is none.
        has_depth: Whether the views have depth.
    """

    part: str
    view_count: int
    instance_count: int
    correct_count: int
    accepted_count: int
    wrong_count: int
    median_position_error_mm: float | None
    has_depth: bool = False


class PartRecognition(NamedTuple):
    """How often one clear view gives a part's pose up to its distance. Only the networks limit that.

    Attributes:
        part: The part's name.
        instance_count: The true instances that are at least 70% visible, summed over single views.
        recognized_count: Those with such an estimate, whose `support` is at least 0.9.
    """

    part: str
    instance_count: int
    recognized_count: int

    @property
    def status(self) -> TrainingStatus:
        """`learned` from 90% recognized and `undertrained` from 50%, or `unknown` with too few instances."""
        failure_count = self.instance_count - self.recognized_count
        if self.instance_count < _MIN_CLEAR_INSTANCE_COUNT and failure_count < _MIN_CONCLUSIVE_FAILURE_COUNT:
            return "unknown"
        share = self.recognized_count / self.instance_count
        if share >= _MIN_LEARNED_SHARE:
            return "learned"
        return "undertrained" if share >= _MIN_UNDERTRAINED_SHARE else "not learned"


class HeldOutReport(NamedTuple):
    """A model's results on renders that it was not trained on.

    Attributes:
        group_count: The number of groups.
        accuracies: For each part, from one view and from the most views, without depth and with it if trials had it.
        recognitions: For each part, with depth if any trial had it.
    """

    group_count: int
    accuracies: list[PartAccuracy]
    recognitions: list[PartRecognition]

    @property
    def table(self) -> str:
        """The accuracies as aligned text, one line for each."""
        rows = [("part", "views", "instances", "correct", "accepted", "wrongly accepted", "median error")]
        rows += [
            (
                accuracy.part,
                f"{accuracy.view_count} RGB-D" if accuracy.has_depth else str(accuracy.view_count),
                str(accuracy.instance_count),
                _format_share(accuracy.correct_count, accuracy.instance_count),
                _format_share(accuracy.accepted_count, accuracy.instance_count),
                str(accuracy.wrong_count),
                "-" if accuracy.median_position_error_mm is None else f"{accuracy.median_position_error_mm:.1f} mm",
            )
            for accuracy in self.accuracies
        ]
        name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [
            "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)]) for name, *cells in rows
        ]
        return "\n".join([f"Held-out renders with realistic errors, groups: {self.group_count}", *lines])

    @property
    def summary(self) -> str:
        """For each status that occurs, one line with its parts and whether more training would help."""
        templates: dict[TrainingStatus, str] = {
            "learned": "Learned: {}. More training would gain little.",
            "unknown": "Too few clear views to judge: {}. Run `activepose calibrate-confidence` for more.",
            "undertrained": "Undertrained: {}. More training should help.",
            "not learned": "NOT LEARNED: {}. Do not rely on these poses. Train much longer, or on fewer parts.",
        }
        lines = []
        for status, template in templates.items():
            descriptions = [
                f"{item.part} (recognized in {item.recognized_count} of {item.instance_count} clear views)"
                for item in self.recognitions
                if item.status == status
            ]
            if descriptions:
                lines.append(template.format(", ".join(descriptions)))
        return "\n".join(lines)


def summarize_trials(trials: Sequence[Trial], part_names: Iterable[str]) -> HeldOutReport:
    """Count the results of each part.

    Args:
        trials: The trials of one model. There may be none.
        part_names: The parts of its scene.

    Returns:
        The report, with the parts in the order of `part_names`.
    """
    view_counts = sorted({1, max((trial.view_count for trial in trials), default=1)})
    depth_flags = sorted({trial.has_depth for trial in trials}) or [False]
    trials_by_setting = {
        (count, has_depth): [trial for trial in trials if (trial.view_count, trial.has_depth) == (count, has_depth)]
        for has_depth in depth_flags
        for count in view_counts
    }
    single_view_trials = trials_by_setting[1, depth_flags[-1]]
    accuracies = []
    recognitions = []
    for name in part_names:
        accuracies += [_compute_accuracy(name, *setting, selected) for setting, selected in trials_by_setting.items()]
        clear_instances = _group_outcomes_by_instance(name, single_view_trials, _MIN_CLEAR_VISIBLE_FRACTION)
        recognized_count = sum(any(map(_is_recognized, outcomes)) for outcomes in clear_instances)
        recognitions.append(
            PartRecognition(part=name, instance_count=len(clear_instances), recognized_count=recognized_count)
        )
    group_count = len({trial.group_index for trial in trials})
    return HeldOutReport(group_count=group_count, accuracies=accuracies, recognitions=recognitions)


def _compute_accuracy(part_name: str, view_count: int, has_depth: bool, trials: Sequence[Trial]) -> PartAccuracy:
    instances = _group_outcomes_by_instance(part_name, trials, _MIN_COUNTED_VISIBLE_FRACTION)
    position_errors = []
    for outcomes in instances:
        accepted = [item for item in outcomes if item.estimate.accepted and item.error <= GROSS_ERROR_DIAMETERS]
        position_errors += [outcome.position_error for outcome in accepted[:1]]
    return PartAccuracy(
        part=part_name,
        view_count=view_count,
        instance_count=len(instances),
        correct_count=sum(any(item.error < ADD_THRESHOLD_DIAMETERS for item in outcomes) for outcomes in instances),
        accepted_count=len(position_errors),
        wrong_count=sum(
            outcome.estimate.part == part_name and outcome.estimate.accepted and outcome.error > GROSS_ERROR_DIAMETERS
            for trial in trials
            for outcome in trial.outcomes
        ),
        median_position_error_mm=1000 * statistics.median(position_errors) if position_errors else None,
        has_depth=has_depth,
    )


def _group_outcomes_by_instance(
    part_name: str, trials: Sequence[Trial], min_visible_fraction: float
) -> list[list[EstimateOutcome]]:
    """For each sufficiently visible instance in each trial, return the estimates that are nearest to it."""
    return [
        [outcome for outcome in trial.outcomes if outcome.instance == instance.instance]
        for trial in trials
        for instance in trial.instances
        if instance.part == part_name and instance.visible_fraction >= min_visible_fraction
    ]


def _is_recognized(outcome: EstimateOutcome) -> bool:
    return outcome.is_supported and outcome.estimate.support >= _MIN_RECOGNIZED_SUPPORT


def _format_share(count: int, total_count: int) -> str:
    return f"{count / total_count:.0%}" if total_count else "-"
