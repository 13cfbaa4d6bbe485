"""Measure the dense method on rendered bins: recall, wrong accepted poses, time, and the loss of each stage.

    python benchmarks/bins.py render SCENE OUT [--metal] [--count 30] [--piles 5] [--renderer raster]
    python benchmarks/bins.py score MODEL DATA... [--views N] [--no-depth]

`render` takes the bin scene that a model was trained on, and writes test piles of exactly `--count` parts with depth:
one view of each, or with `--metal` all views of parts in polished steel. `score` fuses the first `--views` views of
each pile. A target is an instance that is over 70% visible in one of them. Each stage's column is the percentage of
targets that have, in any view:

    detected     a detection within 0.2 diameters of their center's ray
    cropped      a correspondence prediction there
    listed       an estimate, with any verdict, within 0.1 diameters and 15 degrees
    precise      one within 2 mm and 3 degrees
    accepted     that is also accepted

Errors are those of the center in the first view's camera frame, modulo the part's symmetries. `imprecise` and `wrong`
count the accepted poses that have no instance within the limits of `precise` and of `listed`.
"""

import argparse
import math
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML

from activepose.dataset.reader import Dataset, Sample
from activepose.estimation.dense.correspondences import is_on_same_ray
from activepose.estimation.dense.view_prediction import DenseViewPrediction
from activepose.estimation.estimate import Estimate
from activepose.estimation.model import Model
from activepose.estimation.observation import read_observation
from activepose.evaluation.metrics import ANGLE_COLUMN, POSITION_COLUMN, PoseErrorMetrics
from activepose.generator.run import generate
from activepose.geometry.poses import Array, invert_pose, transform_points

STAGES = ("detected", "cropped", "listed", "precise", "accepted")
MIN_VISIBLE_FRACTION = 0.7
MAX_RAY_DISTANCE = 0.2  # In diameters.
PRECISE_LIMITS = (2.0, math.radians(3))  # In millimeters and radians.
CORRECT_DISTANCE = 0.1  # In diameters.
CORRECT_ANGLE = math.radians(15)


def render_piles(arguments: argparse.Namespace) -> None:
    """Render a test dataset from a modified copy of a bin scene with one part."""
    yaml = YAML()
    scene = yaml.load(arguments.scene)
    (part,) = scene["parts"].values()
    part["mesh"] = str((arguments.scene.parent / part["mesh"]).resolve())
    part["count"] = [arguments.count, arguments.count]
    (views,) = scene["transform_sets"].values()
    if arguments.metal:
        part["finish"] = "polished steel"
    else:
        for name in list(views)[1:]:
            del views[name]
    with tempfile.TemporaryDirectory() as directory:
        yaml.dump(scene, Path(directory, "scene.yaml"))
        generate(
            Path(directory, "scene.yaml"),
            arguments.piles * len(views),
            arguments.out,
            renderer=arguments.renderer,
            quality=arguments.quality,
            seed=arguments.seed,
            split="test",
            depth=True,
            workers=0,
        )


def get_true_poses(sample: Sample) -> Array:
    """Return the (instances, 4, 4) labeled `camera_from_part`."""
    assert sample.truth is not None
    world_poses = np.array([instance.world_from_body for instance in sample.truth.instances])
    return invert_pose(sample.truth.world_from_camera) @ world_poses


def match_estimates(
    sample: Sample, estimates: Sequence[Estimate], metrics: PoseErrorMetrics
) -> list[tuple[int, Array]]:
    """Return the index of the instance that is nearest to each estimate, and the position and angle errors."""
    true_poses = get_true_poses(sample)
    matches = []
    for estimate in estimates:
        pose = estimate.camera_from_part(sample.observed)
        errors = np.array([metrics.compute_pose_error(pose, true_pose) for true_pose in true_poses])
        errors = errors[:, [POSITION_COLUMN, ANGLE_COLUMN]]
        index = int((errors @ (1, 1000 * metrics.diameter / 4)).argmin())
        matches.append((index, errors[index]))
    return matches


def count_outcomes(
    samples: Sequence[Sample],
    views: Sequence[DenseViewPrediction],
    estimates: Sequence[Estimate],
    metrics: PoseErrorMetrics,
) -> Counter[str]:
    """Count the targets that pass each of `STAGES` in one pile, and its accepted poses by their error."""
    passed: dict[str, set[int]] = {stage: set() for stage in STAGES}
    targets = set()
    for sample, view in zip(samples, views, strict=True):
        assert sample.truth is not None
        candidates = {"detected": view.cropped_detections, "cropped": view.correspondence_predictions}
        for index, (instance, pose) in enumerate(zip(sample.truth.instances, get_true_poses(sample), strict=True)):
            if instance.visibility.visible_fraction > MIN_VISIBLE_FRACTION:
                targets.add(index)
            center = transform_points(pose, metrics.center)
            for stage, items in candidates.items():
                if any(is_on_same_ray(center, item.center, MAX_RAY_DISTANCE * metrics.diameter) for item in items):
                    passed[stage].add(index)
    counts = Counter(targets=len(targets))
    for estimate, (index, errors) in zip(estimates, match_estimates(samples[0], estimates, metrics), strict=True):
        is_precise = bool((errors <= PRECISE_LIMITS).all())
        is_correct = bool((errors <= (1000 * CORRECT_DISTANCE * metrics.diameter, CORRECT_ANGLE)).all())
        outcomes = {"listed": is_correct, "precise": is_precise, "accepted": is_precise and estimate.accepted}
        for stage, has_passed in outcomes.items():
            if has_passed:
                passed[stage].add(index)
        if estimate.accepted:
            counts.update(poses=1, imprecise=int(not is_precise), wrong=int(not is_correct))
    counts.update({stage: len(indices & targets) for stage, indices in passed.items()})
    return counts


def score_dataset(model: Model, directory: Path, view_count: int, no_depth: bool) -> str:
    """Estimate each pile of a dataset, and return its row of the table. The times exclude decoding."""
    (part,) = model.scene.parts.values()
    metrics = PoseErrorMetrics(part)
    counts = Counter[str]()
    durations = []
    for group in Dataset(directory).iter_groups():
        samples = group[:view_count]
        observations = [read_observation(sample, no_depth=no_depth) for sample in samples]
        start_times = np.array([time.perf_counter(), time.process_time()])
        views = [model.predict_view(observation) for observation in observations]
        estimates = model.fuse_views(views)
        durations.append([time.perf_counter(), time.process_time()] - start_times)
        counts += count_outcomes(samples, views, estimates, metrics)
    cells = [
        part.name,
        directory.name,
        counts["targets"],
        *(f"{100 * counts[stage] / counts['targets']:.0f}" for stage in STAGES),
        *(counts[name] for name in ("poses", "imprecise", "wrong")),
        *(f"{seconds:.2f}" for seconds in np.median(durations, axis=0)),
    ]
    return f"| {' | '.join(map(str, cells))} |"


def score_datasets(arguments: argparse.Namespace) -> None:
    """Print the table of `score_dataset`."""
    columns = ["part", "data", "targets", *STAGES, "accepted poses", "imprecise", "wrong", "median s", "median CPU-s"]
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    with Model(arguments.model) as model:
        for directory in arguments.data:
            print(score_dataset(model, directory, arguments.views, arguments.no_depth))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    render = commands.add_parser("render")
    render.set_defaults(run=render_piles)
    render.add_argument("scene", type=Path)
    render.add_argument("out", type=Path)
    render.add_argument("--metal", action="store_true")
    render.add_argument("--count", type=int, default=30)
    render.add_argument("--piles", type=int, default=5)
    render.add_argument("--seed", type=int, default=0)
    render.add_argument("--renderer", choices=("blender", "raster"), default="blender")
    render.add_argument("--quality", choices=("fast", "good", "bop"))
    score = commands.add_parser("score")
    score.set_defaults(run=score_datasets)
    score.add_argument("model", type=Path)
    score.add_argument("data", type=Path, nargs="+")
    score.add_argument("--views", type=int, default=4)
    score.add_argument("--no-depth", action="store_true")
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
