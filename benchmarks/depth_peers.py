"""Compare a model with OpenCV's point-pair features and Open3D's registration, on the same RGB-D frames.

    python -m venv peers && peers/bin/pip install opencv-contrib-python-headless open3d-cpu
    python benchmarks/depth_peers.py MODEL DATA --peer-python peers/bin/python [--frames 20] [--tuning-frames 4]

DATA is a BOP directory or a dataset with depth, of which each group's first view is used. The peers have their own
environment, since opencv-contrib and the OpenCV that activepose needs install the same module.

The peers get help that the model does not: which parts are present and how many, and the region to search. That is
the container's contents or, without one, what stands on the dominant plane. Finding the region and preparing the parts
are not timed. Both rank their poses by agreement with the depth image. Each uses the entry of `PEER_SETTINGS` with the
fewest misses on separate frames of DATA.

A method may list as many poses of a part as the frame has labels of it. A target is a label that is over 70% visible in
a container, or else 10%. It is missed if no listed pose is within the tolerance, up to the part's symmetries.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from activepose.dataset.bop.reader import BopImage, BopLabel
from activepose.dataset.reader import Sample
from activepose.dataset.view_source import open_view_source
from activepose.estimation.model import Model
from activepose.estimation.observation import Observation, read_observation
from activepose.evaluation.bop_scores import count_greedy_matches
from activepose.evaluation.metrics import PoseErrorMetrics
from activepose.geometry.depth_images import undistort_depth
from activepose.geometry.mesh.triangle_mesh import Mesh, compute_area_vectors
from activepose.geometry.poses import Array, Pose, invert_pose, make_pose, transform_points

PEER_TITLES = {"opencv": "OpenCV PPF + ICP", "open3d": "Open3D FPFH + RANSAC + ICP"}
PEER_SETTINGS = {
    "opencv": [
        {"sampling": sampling, "reference_fraction": fraction, "diameter_units": units}
        for sampling, fraction, units in (
            (0.1, 0.25, 100),
            (0.07, 0.25, 100),
            (0.07, 0.25, 1),
            (0.07, 1.0, 100),
            (0.05, 0.2, 100),
        )
    ],
    "open3d": [
        {"sampling": sampling, "radius_voxels": radius, "patch_diameters": patch, "iterations": iterations}
        for sampling, radius, patch, iterations in (
            (0.05, 5, 0.5, 5_000),
            (0.05, 5, 0.5, 30_000),
            (0.03, 5, 0.5, 10_000),
            (0.03, 5, 0.3, 10_000),
        )
    ],
}
MAX_MSSD_DIAMETERS = 0.1
MAX_POSITION_ERROR_MM = 2.0
MAX_ANGLE_ERROR_DEGREES = 3.0
CONTAINER_MARGIN_METERS = 0.003
PART_SAMPLE_COUNT = 50_000
CONTAINER_SAMPLE_COUNT = 200_000


class LabeledFrame(NamedTuple):
    """One view with the labels of the model's parts."""

    observation: Observation
    labels: list[BopLabel]


class FrameResult(NamedTuple):
    """One method's `camera_from_part` poses by part id, best first, and its CPU and wall seconds."""

    poses: dict[int, list[Pose]]
    seconds: Array


class Score(NamedTuple):
    """The miss counts at both tolerances, and the mean times for a frame."""

    coarse_miss_count: int
    fine_miss_count: int
    cpu_seconds: float
    wall_seconds: float


def read_labels(view: Sample | BopImage) -> list[BopLabel]:
    """Return a view's labels in the camera frame."""
    if isinstance(view, BopImage):
        return view.read_labels() or []
    if view.truth is None:
        return []
    camera_from_world = invert_pose(view.truth.world_from_camera)
    return [
        BopLabel(instance.id, camera_from_world @ instance.world_from_body, instance.visibility.visible_fraction)
        for instance in view.truth.instances
    ]


def read_frames(model: Model, data_directory: Path, frame_count: int) -> list[LabeledFrame]:
    """Read the first views of `frame_count` evenly spaced groups."""
    source = open_view_source(data_directory, 1)
    model.check_data(source)
    if frame_count > source.group_count:
        raise SystemExit(f"{data_directory} has {source.group_count} groups, and {frame_count} frames were requested.")
    group_indices = set(np.linspace(0, source.group_count - 1, frame_count).round().astype(int).tolist())
    part_ids = {part.id for part in model.scene.parts.values()}
    frames = [
        LabeledFrame(read_observation(view), [label for label in read_labels(view) if label.id in part_ids])
        for group_index, (view, *_) in enumerate(source.iter_groups())
        if group_index in group_indices
    ]
    if any(frame.observation.depth is None for frame in frames):
        raise SystemExit(f"{data_directory} has images without depth. Generate it with --depth.")
    return frames


def sample_oriented_points(mesh: Mesh, point_count: int) -> Array:
    """Return (point_count, 6) surface points and their normals."""
    face_indices, points = mesh.sample_surface(point_count, np.random.default_rng(0))
    normals = compute_area_vectors(mesh.vertices[mesh.faces[face_indices]])
    return np.hstack([points, normals / np.linalg.norm(normals, axis=1, keepdims=True)])


class PeerBenchmark:
    """Runs and scores all methods on `frames`. The peers' input files are written to `job_directory`."""

    def __init__(self, model: Model, frames: Sequence[LabeledFrame], job_directory: Path) -> None:
        self._model = model
        self._frames = frames
        self._job_directory = job_directory
        self._parts = {part.id: part for part in model.scene.parts.values()}
        self._metrics = {part_id: PoseErrorMetrics(part) for part_id, part in self._parts.items()}
        has_cell_poses = frames[0].observation.observed.has_cell_poses
        self.container = model.scene.container if has_cell_poses else None
        self._min_visible_fraction = 0.1 if self.container is None else 0.7
        self._write_job()

    def _write_job(self) -> None:
        for part_id, part in self._parts.items():
            points = sample_oriented_points(part.mesh, PART_SAMPLE_COUNT)
            points[:, :3] -= part.mesh.center
            np.savez(
                self._job_directory / f"part_{part_id}.npz", points=points, diameter=self._metrics[part_id].diameter
            )
        if self.container is not None:
            container_tree = KDTree(sample_oriented_points(self.container.mesh, CONTAINER_SAMPLE_COUNT)[:, :3])
        for frame_index, (observation, labels) in enumerate(self._frames):
            camera = observation.observed.camera
            depth = undistort_depth(observation.depth, camera)
            counts = np.column_stack(np.unique([label.id for label in labels], return_counts=True))
            arrays = {"depth": depth, "K": camera.K, "instance_counts": counts}
            if self.container is not None:
                camera_points = camera.unproject_pixels() * depth[..., None]
                points = transform_points(observation.observed.world_from_camera, camera_points)
                low, high = self.container.mesh.bounds[:, :2]
                region = (depth > 0) & ((points[..., :2] > low) & (points[..., :2] < high)).all(axis=2)
                region &= points[..., 2] > self.container.interior.floor_height
                distances, _ = container_tree.query(points[region], distance_upper_bound=CONTAINER_MARGIN_METERS)
                region[region] = np.isinf(distances)
                arrays["region"] = region
            np.savez(self._job_directory / f"frame_{frame_index}.npz", **arrays)

    def run_model(self, frame_indices: Sequence[int]) -> tuple[list[FrameResult], list[FrameResult]]:
        """Return the results with the accepted poses, and those with the rejected ones too."""
        model = self._model
        model.fuse_views([model.predict_view(self._frames[frame_indices[0]].observation)])  # Warms up the caches.
        accepted_results = []
        listed_results = []
        for frame_index in frame_indices:
            observation = self._frames[frame_index].observation
            start_times = np.array([time.process_time(), time.perf_counter()])
            estimates = model.fuse_views([model.predict_view(observation)])
            seconds = np.array([time.process_time(), time.perf_counter()]) - start_times
            for results, includes_rejected in ((accepted_results, False), (listed_results, True)):
                poses = defaultdict(list)
                for estimate in sorted(estimates, key=lambda estimate: -estimate.score):
                    if estimate.accepted or includes_rejected:
                        part_id = model.scene.parts[estimate.part].id
                        poses[part_id].append(estimate.camera_from_part(observation.observed))
                results.append(FrameResult(poses=poses, seconds=seconds))
        return accepted_results, listed_results

    def run_peer(
        self, python: Path, method: str, settings: Sequence[dict], frame_indices: Sequence[int]
    ) -> list[list[FrameResult]]:
        """Return a peer's results for each entry of `settings`."""
        script = Path(__file__).with_name("depth_peer_methods.py")
        command = [python, script, self._job_directory, method, json.dumps(settings), *map(str, frame_indices)]
        subprocess.run(command, check=True)
        documents = json.loads((self._job_directory / "results.json").read_text())
        return [[self._parse_result(document) for document in frame_documents] for frame_documents in documents]

    def _parse_result(self, document: dict) -> FrameResult:
        poses = {}
        for key, centered_poses in document["poses"].items():
            centered_from_part = make_pose(translation=-self._parts[int(key)].mesh.center)
            poses[int(key)] = [np.array(pose) @ centered_from_part for pose in centered_poses]
        return FrameResult(poses=poses, seconds=np.array(document["seconds"]))

    def list_targets(self, frame_index: int) -> list[BopLabel]:
        """Return the frame's labels that count as a miss if they are not found."""
        return [
            label
            for label in self._frames[frame_index].labels
            if label.visible_fraction is None or label.visible_fraction > self._min_visible_fraction
        ]

    def score_results(self, results: Sequence[FrameResult], frame_indices: Sequence[int]) -> Score:
        """Count the misses of one method's `results` on the frames that they belong to."""
        miss_counts = np.zeros(2, int)
        for result, frame_index in zip(results, frame_indices, strict=True):
            observation, labels = self._frames[frame_index]
            for part_id, metrics in self._metrics.items():
                targets = [label for label in self.list_targets(frame_index) if label.id == part_id]
                if not targets:
                    continue
                poses = result.poses.get(part_id, [])[: sum(label.id == part_id for label in labels)]
                errors = np.empty((2, len(poses), len(targets)))  # As fractions of each tolerance.
                for row, column in np.ndindex(errors.shape[1:]):
                    pose = poses[row]
                    true_pose = targets[column].camera_from_part
                    _, mssd, _ = metrics.compute_bop_errors(pose, true_pose, observation.observed.camera)
                    *_, position_mm, angle = metrics.compute_pose_error(pose, true_pose)
                    errors[:, row, column] = (
                        mssd / metrics.diameter / MAX_MSSD_DIAMETERS,
                        max(position_mm / MAX_POSITION_ERROR_MM, np.degrees(angle) / MAX_ANGLE_ERROR_DEGREES),
                    )
                miss_counts += [len(targets) - count_greedy_matches(matrix, 1.0) for matrix in errors]
        return Score(*miss_counts.tolist(), *np.mean([result.seconds for result in results], axis=0).tolist())


def print_scores(title: str, target_count: int, scores: dict[str, Score]) -> None:
    print(f"\n{title}: {target_count} targets\n")
    print("| method | misses at MSSD 0.1 d | misses at 2 mm and 3 degrees | CPU-s a frame | wall s a frame |")
    print(f"|{' --- |' * 5}")
    for name, score in scores.items():
        print("| {} | {} | {} | {:.2f} | {:.2f} |".format(name, *score), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer-python", type=Path, required=True, help="the interpreter that has the peers")
    parser.add_argument("--frames", type=int, default=20, help="the number of frames to score")
    parser.add_argument("--tuning-frames", type=int, default=4, help="the number of other frames to tune the peers on")
    arguments = parser.parse_args()
    if min(arguments.frames, arguments.tuning_frames) < 1:
        parser.error("--frames and --tuning-frames must be at least 1")

    frame_count = arguments.frames + arguments.tuning_frames
    tuning_indices = [
        int((index + 0.5) * frame_count / arguments.tuning_frames) for index in range(arguments.tuning_frames)
    ]
    test_indices = [index for index in range(frame_count) if index not in tuning_indices]
    with Model(arguments.model) as model, tempfile.TemporaryDirectory() as job_directory:
        benchmark = PeerBenchmark(model, read_frames(model, arguments.data, frame_count), Path(job_directory))

        def count_targets(frame_indices: Sequence[int]) -> int:
            return sum(len(benchmark.list_targets(index)) for index in frame_indices)

        def rank_score(score: Score) -> tuple[int, int, float]:
            # The labels of photographs are not accurate to the fine tolerance.
            miss_count = score.coarse_miss_count if benchmark.container is None else score.fine_miss_count
            return miss_count, score.coarse_miss_count, score.cpu_seconds

        accepted_results, listed_results = benchmark.run_model(test_indices)
        scores = {
            "activepose, accepted poses": benchmark.score_results(accepted_results, test_indices),
            "activepose, rejected poses too": benchmark.score_results(listed_results, test_indices),
        }
        for method, title in PEER_TITLES.items():
            candidates = PEER_SETTINGS[method]
            tuning_scores = {
                json.dumps(settings): benchmark.score_results(results, tuning_indices)
                for settings, results in zip(
                    candidates,
                    benchmark.run_peer(arguments.peer_python, method, candidates, tuning_indices),
                    strict=True,
                )
            }
            print_scores(f"Tuning of {title}", count_targets(tuning_indices), tuning_scores)
            best_settings = min(tuning_scores, key=lambda settings: rank_score(tuning_scores[settings]))
            print(f"\nSelected: {best_settings}")
            (results,) = benchmark.run_peer(arguments.peer_python, method, [json.loads(best_settings)], test_indices)
            scores[title] = benchmark.score_results(results, test_indices)
        print_scores(f"{len(test_indices)} test frames", count_targets(test_indices), scores)


if __name__ == "__main__":
    main()
