"""`calibrate-confidence`: measure a model on held-out renders, and fit its score and covariance to them."""

import math
from pathlib import Path

from activepose.arguments import validate_arguments
from activepose.errors import UserError
from activepose.estimation.dense.confidence import write_calibration
from activepose.estimation.dense.confidence_fitting import fit_calibration
from activepose.estimation.model import Model
from activepose.evaluation.held_out_report import HeldOutReport, summarize_trials
from activepose.evaluation.held_out_trials import apply_calibration_to_trials, collect_calibration_samples
from activepose.evaluation.held_out_workers import run_held_out_trials
from activepose.pipelines.progress import open_time_progress_bar


@validate_arguments
def calibrate_confidence(
    model: Path | str, *, minutes: float = 2.0, max_groups: int = 500, seed: int = 0
) -> HeldOutReport:
    """Fit a dense model's score and covariance on held-out renders, and store them in its directory.

    Args:
        model: The model directory. Only its `confidence.json` is written. An ITDR model is only measured.
        minutes: The wall time limit of the renders and their estimates, which use all CPUs.
        max_groups: The limit on rendered groups.
        seed: Seeds the renders.

    Returns:
        Each part's accuracy on those renders, with the verdicts of the new calibration.

    Raises:
        UserError: An argument or the model is invalid, or its directory cannot be written.
        JobError: Rendering or estimation failed, or the disk is full. An earlier calibration is kept.
    """
    if not 0 < minutes < math.inf:
        raise UserError(f"minutes must be a positive number, got {minutes:g}.", parameters=["minutes"])
    if max_groups < 1:
        raise UserError(f"max_groups must be at least 1, got {max_groups}.", parameters=["max_groups"])
    if seed < 0:
        raise UserError(f"seed must not be negative, got {seed}.", parameters=["seed"])
    model_directory = Path(model)
    with Model(model_directory) as loaded_model:  # This reports an invalid model before any worker starts.
        scene = loaded_model.scene
    with open_time_progress_bar("testing on held-out renders") as progress:
        trials = run_held_out_trials(model_directory, 60 * minutes, max_groups, seed, progress)
    if samples := collect_calibration_samples(trials):
        calibration = fit_calibration(samples)
        write_calibration(calibration, model_directory)
        trials = apply_calibration_to_trials(trials, calibration, scene.spec.acceptance)
    return summarize_trials(trials, scene.parts)
