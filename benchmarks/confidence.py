"""Whether a dense model's verdicts, scores and covariances hold on the labeled real images of a BOP directory.

    python benchmarks/confidence.py MODEL BOP [--views 1 4] [--stride 1]

docs/confidence.md defines the columns.
"""

import argparse
import math
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from activepose.dataset.bop.reader import iter_bop_groups
from activepose.estimation.estimate import Estimate
from activepose.estimation.model import Model
from activepose.evaluation.metrics import PoseErrorMetrics
from activepose.evaluation.recall import ADD_THRESHOLD_DIAMETERS, GROSS_ERROR_DIAMETERS
from activepose.scenes.schema import CAMERA

LABEL_COVARIANCE = np.diag(np.repeat((0.003, math.radians(2)), 3) ** 2)


class Outcome(NamedTuple):
    """An estimate in one image, compared with the nearest label of its part."""

    estimate: Estimate
    error: float  # ADD(-S) in diameters, or infinity if the image has no such label.
    frame_from_label: np.ndarray | None  # The label's pose, through the camera pose as the estimate corrected it.


def iter_outcomes(model, bop_directory, view_count, stride):
    metrics_by_part = {name: PoseErrorMetrics(part) for name, part in model.scene.parts.items()}
    for cached_images in islice(iter_bop_groups(bop_directory, view_count), 0, None, stride):
        images = [image.copy_without_cache() for image in cached_images]
        estimates = model.estimate_all([image.colour for image in images], [image.observed for image in images])
        for image in images:
            labels = image.read_labels()
            for estimate in estimates:
                part_id = model.scene.parts[estimate.part].id
                true_poses = [label.camera_from_part for label in labels if label.id == part_id]
                yield compare_with_labels(estimate, image.observed, true_poses, metrics_by_part[estimate.part])


def compare_with_labels(estimate, observed, true_poses, metrics):
    if not true_poses:
        return Outcome(estimate=estimate, error=math.inf, frame_from_label=None)
    pose = estimate.camera_from_part(observed)
    errors = [metrics.compute_bop_errors(pose, true_pose, observed.camera)[0] for true_pose in true_poses]
    frame_from_label = estimate.corrections.get_world_pose(observed, CAMERA) @ true_poses[np.argmin(errors)]
    return Outcome(estimate=estimate, error=min(errors) / metrics.diameter, frame_from_label=frame_from_label)


def format_share(flags):
    return f"{np.mean(flags):.1%} of {len(flags)}" if flags else "none"


def format_row(model, view_count, outcomes):
    metrics_by_part = {name: PoseErrorMetrics(part) for name, part in model.scene.parts.items()}

    def is_covered(outcome):
        if outcome.frame_from_label is None:
            return False
        widened = replace(outcome.estimate, covariance=outcome.estimate.covariance + LABEL_COVARIANCE)
        return bool(metrics_by_part[widened.part].compute_confidence_coverage(widened, outcome.frame_from_label))

    accepted = [outcome for outcome in outcomes if outcome.estimate.accepted]
    correct = [outcome for outcome in outcomes if outcome.error < ADD_THRESHOLD_DIAMETERS]
    scored = [outcome for outcome in outcomes if outcome.estimate.verdict not in ("ambiguous", "inconsistent")]
    mean_score = np.mean([outcome.estimate.score for outcome in scored] or [math.nan])
    cells = (
        model.name,
        view_count,
        format_share([outcome.error > GROSS_ERROR_DIAMETERS for outcome in accepted]),
        format_share([outcome.estimate.accepted for outcome in correct]),
        format_share([is_covered(outcome) for outcome in accepted]),
        f"{mean_score:.1%}",
        format_share([outcome.error <= GROSS_ERROR_DIAMETERS for outcome in scored]),
    )
    return f"| {' | '.join(map(str, cells))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("bop", type=Path)
    parser.add_argument("--views", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--stride", type=int, default=1, help="use every STRIDE-th group")
    arguments = parser.parse_args()
    print("| model | views | gross of accepted | accepted of correct | 95% coverage | mean score | not gross |")
    print("| --- " * 7 + "|")
    with Model(arguments.model) as model:
        for view_count in arguments.views:
            outcomes = list(iter_outcomes(model, arguments.bop, view_count, arguments.stride))
            print(format_row(model, view_count, outcomes), flush=True)


if __name__ == "__main__":
    main()
