"""Progress reporting: a bar on a terminal, and a periodic line when standard error is redirected."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

if TYPE_CHECKING:
    from activepose.generator.duration import DurationEstimate

_LOG_INTERVAL_SECONDS = 15.0
_MIN_RATE_WINDOW_SECONDS = 3


class _ProgressSample(NamedTuple):
    timestamp: float
    completed_count: int


@contextmanager
def open_progress_bar(unit_name: str) -> Iterator[Callable[[int, int], None]]:
    """Show progress on standard error.

    Args:
        unit_name: The plural noun for what is counted, such as "images".

    Yields:
        A callback that takes the completed count and the total count.
    """
    initial_samples: list[_ProgressSample] = []  # The first two updates. Startup time lies between them.
    with _open_display() as show_progress:

        def update_progress(completed_count: int, total_count: int) -> None:
            sample = _ProgressSample(timestamp=time.monotonic(), completed_count=completed_count)
            description = f"{completed_count:,}/{total_count:,} {unit_name}"
            if len(initial_samples) == 2:
                description += f", {_format_rate(initial_samples, sample, total_count)}"
            else:
                initial_samples.append(sample)
            show_progress(completed_count, total_count, description)

        yield update_progress


@contextmanager
def open_time_progress_bar(activity: str) -> Iterator[Callable[[float, float, str], None]]:
    """Show on standard error the progress of work that runs for a given time.

    Args:
        activity: What is done, such as "training".

    Yields:
        A callback that takes the elapsed seconds, the total seconds, and a description of the state.
    """
    with _open_display() as show_progress:

        def update_progress(elapsed_seconds: float, total_seconds: float, state: str) -> None:
            remaining_time = timedelta(seconds=round(max(0.0, total_seconds - elapsed_seconds)))
            description = f"{activity}: {state}, {remaining_time} left"
            show_progress(min(elapsed_seconds, total_seconds), total_seconds, description)

        yield update_progress


def format_duration_estimate(estimate: DurationEstimate) -> str:
    """State in one line how long `generate` is expected to take."""
    if estimate.seconds < 100:
        duration = f"{max(1, round(estimate.seconds))} s"
    elif estimate.seconds < 100 * 60:
        duration = f"{estimate.seconds / 60:.0f} min"
    else:
        duration = f"{estimate.seconds / 3600:,.1f} h"
    cores = "one CPU core" if estimate.core_count == 1 else f"{estimate.core_count} CPU cores"
    caveat = " The GPU changes that: see the measured rate." if estimate.has_gpu else ""
    return f"Rendering {estimate.image_count:,} images takes about {duration} on {cores}.{caveat}"


@contextmanager
def _open_display() -> Iterator[Callable[[float, float, str], None]]:
    """Yield a callback that takes the completed amount, the total amount and their description."""
    console = Console(stderr=True, highlight=False)
    last_log_time = -_LOG_INTERVAL_SECONDS
    columns = (BarColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2) as bar:
        task_id = bar.add_task("starting", total=None)

        def show_progress(completed: float, total: float, description: str) -> None:
            nonlocal last_log_time
            bar.update(task_id, completed=completed, total=total, description=description)
            is_log_due = time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS or completed == total
            if is_log_due and not console.is_terminal:
                console.print(description)
                last_log_time = time.monotonic()

        yield show_progress


def _format_rate(initial_samples: list[_ProgressSample], current: _ProgressSample, total_count: int) -> str:
    """Format the rate and the remaining time. Startup is excluded once enough time has passed since then."""
    first, second = initial_samples
    baseline = second if current.timestamp - second.timestamp > _MIN_RATE_WINDOW_SECONDS else first
    rate = (current.completed_count - baseline.completed_count) / max(current.timestamp - baseline.timestamp, 1e-9)
    remaining_seconds = round((total_count - current.completed_count) / max(rate, 1e-3))
    return f"{rate:,.1f}/s, {timedelta(seconds=remaining_seconds)} left"
