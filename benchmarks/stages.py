"""Measure what each stage of the dense method loses on labeled photographs, from one view.

    python benchmarks/stages.py MODEL BOP_DIRECTORY [--stride N]

Each column is the mean of BOP's MSSD and MSPD average recalls, in percent, and differs from the last by one step:

    accepted     the accepted poses
    listed       rejected poses too
    detection    the detector is replaced by the labeled centers of the objects that are present
    distance     those poses are then moved along their rays to the labeled distance
    rotation     and get the labeled rotation, which leaves only the error across the ray

Each label is scored by the nearest of its part's best estimates, of which there are as many as labels.
"""

import argparse
import itertools
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np

from activepose.dataset.bop.reader import BopImage
from activepose.dataset.view_source import open_view_source
from activepose.estimation.dense.correspondences import CenterDetection
from activepose.estimation.dense.inference import DenseInference
from activepose.estimation.estimate import Estimate
from activepose.estimation.model import Model
from activepose.estimation.observation import Observation
from activepose.evaluation.metrics import PoseErrorMetrics
from activepose.evaluation.recall import MSPD_THRESHOLDS_PIXELS, MSSD_THRESHOLDS_DIAMETERS
from activepose.geometry.cameras import Camera
from activepose.geometry.mesh.triangle_mesh import compute_diameter
from activepose.geometry.poses import Array, Pose, make_pose, transform_points

COLUMNS = ("accepted", "listed", "detection", "distance", "rotation")


def compute_recall(
    metrics: PoseErrorMetrics, diameter: float, poses: Sequence[Pose], true_pose: Pose, camera: Camera
) -> float:
    """Return the highest fraction of the MSSD and MSPD thresholds that any of `poses` meets."""
    recalls = [0.0]
    for pose in poses:
        _, mssd, mspd = metrics.compute_bop_errors(pose, true_pose, camera)
        recalls.append(float(np.mean([mssd / diameter < MSSD_THRESHOLDS_DIAMETERS, mspd < MSPD_THRESHOLDS_PIXELS])))
    return max(recalls)


def substitute_distance(pose: Pose, true_pose: Pose, center: Array, rotation: Array) -> Pose:
    """Return the pose with `rotation` that has the body's `center` on the ray of `pose`, at the true depth."""
    ray = transform_points(pose, center)
    return make_pose(rotation, ray * transform_points(true_pose, center)[2] / ray[2] - rotation @ center)


def estimate_poses(model: Model, observation: Observation) -> list[Estimate]:
    """Return the estimates of one image by descending score."""
    return sorted(model.fuse_views([model.predict_view(observation)]), key=lambda estimate: -estimate.score)


def measure_stages(model: Model, data_directory: Path, stride: int) -> tuple[dict[str, list[list[float]]], float]:
    """Return the recalls in `COLUMNS` of each label by part name, and the mean CPU seconds of an ordinary estimate."""
    parts = {part.id: part for part in model.scene.parts.values()}
    metrics = {part_id: PoseErrorMetrics(part) for part_id, part in parts.items()}
    diameters = {part_id: compute_diameter(part.mesh.vertices) for part_id, part in parts.items()}
    rows: dict[str, list[list[float]]] = defaultdict(list)
    durations = []
    for (image,) in itertools.islice(open_view_source(data_directory, 1).iter_groups(), 0, None, stride):
        assert isinstance(image, BopImage), f"{data_directory} is not a BOP directory."
        observed = image.observed
        observation = Observation(image.colour, observed)
        labels = [label for label in image.read_labels() or () if label.id in parts]
        start_time = time.process_time()
        estimates = estimate_poses(model, observation)
        durations.append(time.process_time() - start_time)
        detections = [
            CenterDetection(
                object_index=list(model.scene.bodies).index(parts[label.id].name),
                center=transform_points(label.camera_from_part, parts[label.id].mesh.center),
            )
            for label in labels
        ]
        with patch.object(DenseInference, "detect_objects", return_value=detections):
            detected_estimates = estimate_poses(model, observation)

        for label in labels:
            part = parts[label.id]
            true_pose = label.camera_from_part
            count = sum(other.id == label.id for other in labels)
            accepted, listed, detected = (
                [estimate.camera_from_part(observed) for estimate in source if estimate.part == part.name][:count]
                for source in ([item for item in estimates if item.accepted], estimates, detected_estimates)
            )
            moved = [substitute_distance(pose, true_pose, part.mesh.center, pose[:3, :3]) for pose in detected]
            rotated = [substitute_distance(pose, true_pose, part.mesh.center, true_pose[:3, :3]) for pose in detected]
            rows[part.name].append(
                [
                    compute_recall(metrics[part.id], diameters[part.id], poses, true_pose, observed.camera)
                    for poses in (accepted, listed, detected, moved, rotated)
                ]
            )
    return rows, float(np.mean(durations))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("bop_directory", type=Path)
    parser.add_argument("--stride", type=int, default=1, help="use every N-th image")
    arguments = parser.parse_args()
    with Model(arguments.model) as model:
        rows, seconds = measure_stages(model, arguments.bop_directory, arguments.stride)
    print(f"| part | labels | {' | '.join(COLUMNS)} |\n|{' --- |' * (2 + len(COLUMNS))}")
    for name, recalls in [*sorted(rows.items()), ("all", list(itertools.chain(*rows.values())))]:
        print(f"| {name} | {len(recalls)} | {' | '.join(f'{100 * value:.0f}' for value in np.mean(recalls, axis=0))} |")
    print(f"\n{seconds:.2f} CPU-seconds for each image")


if __name__ == "__main__":
    main()
