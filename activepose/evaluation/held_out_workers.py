"""Run held-out trials for a given time, in one process for each CPU.

The workers are started as `python -m`, because `multiprocessing` would import the caller's main script again.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from activepose.errors import ActivePoseError, JobError
from activepose.estimation.model import Model
from activepose.evaluation.held_out_trials import Trial, TrialRunner
from activepose.evaluation.mismatched_renders import MismatchRenderer
from activepose.io.cpu_count import count_usable_cpus

_MAX_WORKER_COUNT = 32
_ABSENCE_PROBABILITY = 0.1
_POLL_SECONDS = 0.25
_MAX_OVERRUN_SECONDS = 120.0  # A worker may exceed the time limit by this while no trial at all has finished.
_LOG_TAIL_LENGTH = 2000
# PYTHON_CPU_COUNT limits ONNX Runtime, whose thread count follows `os.process_cpu_count`.
_THREAD_COUNT_VARIABLES = ("PYTHON_CPU_COUNT", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


class _WorkerRequest(NamedTuple):
    model_directory: Path
    seed: int
    group_indices: range
    output_directory: Path
    parent_pid: int


def run_held_out_trials(
    model_directory: Path, seconds: float, group_count: int, seed: int, progress: Callable[[float, float, str], None]
) -> list[Trial]:
    """Run trials on mismatched renders of a model's scene.

    Args:
        model_directory: A valid model.
        seconds: The wall time limit. It is exceeded only until the first trial has finished.
        group_count: The maximum number of groups.
        seed: Seeds the renders.
        progress: Called with the elapsed seconds, the total seconds, and the number of trials as text.

    Returns:
        The finished trials, by group index.

    Raises:
        JobError: A worker failed.
    """
    start_time = time.monotonic()
    worker_count = min(count_usable_cpus(), _MAX_WORKER_COUNT, group_count)
    with tempfile.TemporaryDirectory(prefix="activepose-") as directory_name, ExitStack() as stack:
        output_directory = Path(directory_name)
        log_path = output_directory / "workers.log"
        workers = []
        for index in range(worker_count):
            request = _WorkerRequest(
                model_directory=model_directory,
                seed=seed,
                group_indices=range(index, group_count, worker_count),
                output_directory=output_directory,
                parent_pid=os.getpid(),
            )
            workers.append(stack.enter_context(_start_worker(request, log_path)))
            stack.callback(workers[-1].kill)
        while True:
            exit_codes = [worker.poll() for worker in workers]
            if any(exit_codes):
                log_tail = log_path.read_text(errors="replace")[-_LOG_TAIL_LENGTH:].strip()
                raise JobError(f"A held-out trial of {model_directory} failed (exit codes {exit_codes}). {log_tail}")
            elapsed_seconds = time.monotonic() - start_time
            trial_paths = sorted(output_directory.glob("*.trial"))
            state = f"{len(trial_paths):,} trials"
            time_limit = seconds if trial_paths else seconds + _MAX_OVERRUN_SECONDS
            if None not in exit_codes or elapsed_seconds >= time_limit:
                progress(seconds, seconds, state)
                return [pickle.loads(path.read_bytes()) for path in trial_paths]
            if elapsed_seconds < seconds:
                progress(elapsed_seconds, seconds, state)
            time.sleep(_POLL_SECONDS)


def _start_worker(request: _WorkerRequest, log_path: Path) -> subprocess.Popen[bytes]:
    request_path = request.output_directory / f"{request.group_indices.start}.request"
    request_path.write_bytes(pickle.dumps(request))
    environment = os.environ | dict.fromkeys(_THREAD_COUNT_VARIABLES, "1") | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with log_path.open("ab") as log_file:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(request_path)],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            env=environment,
            process_group=0,  # Ctrl-C reaches only the parent, which ends the workers.
        )


def _run_worker(request: _WorkerRequest) -> None:
    """Write each trial to a file of its own, so that the worker can be killed at any time."""
    with Model(request.model_directory) as model:
        runner = TrialRunner(model)
        absence_probability = _ABSENCE_PROBABILITY if model.capabilities.provides_verdicts else 0.0
        with closing(MismatchRenderer(model.scene, request.seed, absence_probability)) as renderer:
            for group_index in request.group_indices:
                if os.getppid() != request.parent_pid:  # The parent was killed.
                    return
                for index, trial in enumerate(runner.run_trials(group_index, renderer.render_group(group_index))):
                    path = request.output_directory / f"{group_index:06d}-{index}"
                    path.write_bytes(pickle.dumps(trial))
                    path.rename(path.with_suffix(".trial"))


if __name__ == "__main__":
    try:
        _run_worker(pickle.loads(Path(sys.argv[1]).read_bytes()))
    except ActivePoseError as error:
        sys.exit(str(error))
