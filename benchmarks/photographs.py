"""A dense model on the real images of a BOP directory: accuracy, verdicts, covariances, time and memory.

    python benchmarks/photographs.py MODEL BOP [--views 1 2 4] [--noise [FACTOR]] [--support-plane A B C D]
        [--results DIRECTORY]

--noise adds Gaussian noise of FACTOR times 1 mm and 0.2 degrees on each axis to every camera pose. --support-plane is
that of `activepose estimate`. --results keeps BOP's CSV files.
"""

import argparse
import json
import resource
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from activepose.dataset.bop.reader import SCENE_CAMERA_FILENAME, iter_bop_groups
from activepose.dataset.bop.results import MIN_TARGET_VISIBLE_FRACTION
from activepose.estimation.estimate import Estimate
from activepose.estimation.model import Model
from activepose.evaluation.metrics import PoseErrorMetrics
from activepose.evaluation.recall import ADD_THRESHOLD_DIAMETERS, GROSS_ERROR_DIAMETERS
from activepose.geometry.poses import make_pose, make_pose_from_twist
from activepose.pipelines.estimate import estimate_dataset, write_bop_results

CAMERA_NOISE_SIGMAS = np.repeat((1.0, np.radians(0.2)), 3)  # A twist in BOP's millimeters, and radians.
COLUMN_NAMES = (
    "model",
    "views",
    "ADD(-S)",
    "translation, mm",
    "correct and accepted",
    "correct and inconsistent",
    "gross",
    "coverage",
    "ms",
)


class LabelResult(NamedTuple):
    """The errors of the best estimate of a labeled part. The defaults describe a part without any estimate."""

    part_id: int
    is_accepted: bool = False
    is_inconsistent: bool = False
    add_diameters: float = np.inf
    translation_error: float = np.inf  # In meters.
    coverage: float = np.nan


def write_noisy_copy(bop_directory, output_directory, noise_factor):
    """Link the images into `output_directory`, with perturbed camera poses and without labels."""
    rng = np.random.default_rng(0)
    for camera_path in sorted(bop_directory.glob(f"test/*/{SCENE_CAMERA_FILENAME}")):
        scene_directory = output_directory / "test" / camera_path.parent.name
        scene_directory.mkdir(parents=True)
        (scene_directory / "rgb").symlink_to(camera_path.with_name("rgb").resolve())
        cameras = json.loads(camera_path.read_text())
        for entry in cameras.values():
            perturbation = make_pose_from_twist(rng.normal(0, noise_factor * CAMERA_NOISE_SIGMAS))
            pose = perturbation @ make_pose(np.reshape(entry["cam_R_w2c"], (3, 3)), entry["cam_t_w2c"])
            entry |= {"cam_R_w2c": pose[:3, :3].ravel().tolist(), "cam_t_w2c": pose[:3, 3].tolist()}
        (scene_directory / SCENE_CAMERA_FILENAME).write_text(json.dumps(cameras))
    return output_directory


def iter_label_results(model, bop_groups, group_poses):
    """Yield a `LabelResult` for each sufficiently visible label of one of the model's parts."""
    metrics_by_id = {part.id: PoseErrorMetrics(part) for part in model.scene.parts.values()}
    for images, group_pose in zip(bop_groups, group_poses, strict=True):
        for view_index, cached_image in enumerate(images):
            image = cached_image.copy_without_cache()
            for label in image.read_labels():
                is_occluded = (
                    label.visible_fraction is not None and label.visible_fraction < MIN_TARGET_VISIBLE_FRACTION
                )
                if label.id not in metrics_by_id or is_occluded:
                    continue
                instances = [instance for instance in group_pose.instances if instance.part_id == label.id]
                if instances:
                    yield score_instance(instances[0], view_index, label, image.observed, metrics_by_id[label.id])
                else:
                    yield LabelResult(part_id=label.id)


def score_instance(instance, view_index, label, observed, metrics):
    estimated_pose = instance.camera_from_part[view_index]
    true_pose = label.camera_from_part
    add, _, _ = metrics.compute_bop_errors(estimated_pose, true_pose, observed.camera)
    world_estimate = Estimate(
        part=instance.part,
        reference=instance.relative_to,
        frame_from_part=instance.world_from_part,
        covariance=instance.covariance,
    )
    return LabelResult(
        part_id=label.id,
        is_accepted=instance.estimate.accepted,
        is_inconsistent=instance.verdict == "inconsistent",
        add_diameters=add / metrics.diameter,
        translation_error=np.linalg.norm(estimated_pose[:3, 3] - true_pose[:3, 3]),
        coverage=metrics.compute_confidence_coverage(world_estimate, observed.world_from_camera @ true_pose),
    )


def print_row(model, labeled_directory, input_directory, view_count, support_plane, results_directory):
    group_poses = estimate_dataset(model, input_directory, view_count, support_plane=support_plane)
    if results_directory:
        write_bop_results(group_poses, results_directory / f"{model.name}-{view_count}.csv")
    results = list(iter_label_results(model, iter_bop_groups(labeled_directory, view_count), group_poses))
    columns = map(np.array, zip(*results, strict=True))
    part_ids, is_accepted, is_inconsistent, add_diameters, translation_errors, coverage = columns
    is_correct = add_diameters < ADD_THRESHOLD_DIAMETERS
    recalls = [100 * (is_accepted & is_correct)[part_ids == part_id].mean() for part_id in np.unique(part_ids)]
    recall_cell = f"{np.mean(recalls):.1f}%"
    if len(recalls) > 1:
        recall_cell += f" ({', '.join(f'{recall:.0f}' for recall in recalls)})"
    cells = [
        recall_cell,
        f"{1000 * np.median(np.where(is_accepted, translation_errors, np.inf)):.1f}",
        f"{is_accepted[is_correct].mean():.1%}",
        f"{is_inconsistent[is_correct].mean():.1%}",
        f"{(add_diameters[is_accepted] > GROSS_ERROR_DIAMETERS).mean():.1%}",
        f"{coverage[is_accepted].mean():.1%}",
        f"{1000 * np.median([group_pose.seconds for group_pose in group_poses]):.0f}",
    ]
    print(f"| {model.name} | {view_count} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("bop", type=Path)
    parser.add_argument("--views", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--noise", type=float, nargs="?", const=1.0, metavar="FACTOR")
    parser.add_argument("--support-plane", type=float, nargs=4, metavar=("A", "B", "C", "D"))
    parser.add_argument("--results", type=Path)
    arguments = parser.parse_args()
    print(f"| {' | '.join(COLUMN_NAMES)} |")
    print("| --- " * len(COLUMN_NAMES) + "|")
    with Model(arguments.model) as model, tempfile.TemporaryDirectory() as directory:
        input_directory = arguments.bop
        if arguments.noise:
            input_directory = write_noisy_copy(arguments.bop, Path(directory), arguments.noise)
        for view_count in arguments.views:
            print_row(model, arguments.bop, input_directory, view_count, arguments.support_plane, arguments.results)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000:.0f} MB")


if __name__ == "__main__":
    main()
