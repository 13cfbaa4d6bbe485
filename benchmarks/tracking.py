"""Measure tracking on rasterized sequences: the time of a frame, the frames tracked and the wrong accepted poses.

    python benchmarks/tracking.py MODEL [--sequences 1] [--seed 0] [--part NAME] [--others 0] [--depth]

Each sequence of 72 frames takes a test group of the model's scene, with its camera, lights and clutter, and keeps one
instance and `--others` static ones. The instance is lifted and moves smoothly, by up to 0.07 diameters and 5 degrees
a frame. Frames 14 to 31 have an occluder that crosses it and hides it fully. At frame 40 it makes a half turn in place,
at frame 50 it jumps by 1.2 diameters, at frame 58 it jumps by 0.3 diameters and 35 degrees, and from frame 68 it is
absent. Every result of a frame is passed to the next one as `previous`.

    visible      frames in which over 70% of the moving instance is visible
    followed     those in which it has a correct pose with the status `tracked`, and any verdict
    accepted     accepted poses of any instance, in all frames, with the status `tracked` and with `detected`
    wrong        those of each that are not within 0.2 diameters and 15 degrees of an instance, modulo symmetry
    switches     accepted poses whose `track_id` had an accepted pose of another instance
    error        the median error of the followed poses that are accepted
    ms           the median and the 90th percentile of `Model.estimate_poses`, in frames that only refined one track
"""

import argparse
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from activepose.dataset.depth_sensor import simulate_depth_sensor
from activepose.dataset.frame_labels import list_surface_properties
from activepose.estimation.model import Model
from activepose.evaluation.metrics import ANGLE_COLUMN, POSITION_COLUMN, PoseErrorMetrics
from activepose.generator.job import GenerationJob, ShardRenderer
from activepose.generator.planning import make_generation_config, make_job
from activepose.geometry.poses import Array, Pose, invert_pose, make_pose, make_rotation_from_vector, transform_points
from activepose.scenes.frames import Frame, Item, Material
from activepose.scenes.sampling.background import SLAB_MESH_NAME
from activepose.scenes.sensor_schema import DepthSensorSpec

FRAME_COUNT = 72
OCCLUDER_FRAMES = range(14, 32)
HALF_TURN_FRAME = 40
LONG_JUMP_FRAME = 50
SHORT_JUMP_FRAME = 58
REMOVAL_FRAME = 68
MIN_VISIBLE_FRACTION = 0.7
CORRECT_DISTANCE = 0.2  # In diameters.
CORRECT_ANGLE = math.radians(15)


class SequenceFrame(NamedTuple):
    """One image, with its ground truth and the instance value of the moving item."""

    rgb: Array
    depth: Array | None
    frame: Frame
    moving_instance: int
    visible_fraction: float


@dataclass
class Measurements:
    """The counts of the table, the (wall, CPU) seconds of frames, and the errors of correct tracked poses."""

    counts: Counter[str] = field(default_factory=Counter)
    tracking_seconds: list[Array] = field(default_factory=list)
    search_seconds: list[Array] = field(default_factory=list)
    errors: list[Array] = field(default_factory=list)


def generate_trajectory(rng: np.random.Generator, rotation: Array, distance: float) -> Iterator[Pose]:
    """Yield the rotation and the center in the camera frame, in diameters, from an initial rotation and distance."""
    frequencies = rng.uniform(0.07, 0.13, 6)
    amplitudes = np.array([0.4, 0.3, 0.15, 0.35, 0.35, 0.45]) * rng.choice((-1, 1), 6)
    offset = np.array([-0.5, 0.0, distance])
    for index in range(FRAME_COUNT):
        if index == HALF_TURN_FRAME:
            rotation = make_rotation_from_vector((0, 0, math.pi)) @ rotation
        elif index == LONG_JUMP_FRAME:
            offset = offset + np.array([1.2, 0.0, 0.0])
        elif index == SHORT_JUMP_FRAME:
            offset = offset + np.array([-0.3, 0.0, 0.0])
            axis = rng.normal(size=3)
            rotation = make_rotation_from_vector(math.radians(35) * axis / np.linalg.norm(axis)) @ rotation
        twist = amplitudes * np.sin(frequencies * index)
        yield make_pose(make_rotation_from_vector(twist[3:]) @ rotation, offset + twist[:3])


def create_occluder(frame: Frame, center: Array, diameter: float, progress: float) -> Item:
    """Return a bar in front of the (3,) `center` in the camera frame, which it crosses as `progress` goes to 1."""
    scale = 1 - 0.6 * diameter / center[2]
    position = scale * (center + np.array([2.4 * (progress - 0.5) * diameter, 0.0, 0.0]))
    return Item(
        mesh=SLAB_MESH_NAME,
        world_from_mesh=frame.world_from_camera @ make_pose(make_rotation_from_vector((0, 0, 0.2)), position),
        material=Material(tint=(0.6, 0.35, 0.25)),
        scale=(1.1 * scale * diameter, 3 * diameter, 0.05 * diameter),
    )


def render_sequence(
    job: GenerationJob, renderer: ShardRenderer, group_index: int, arguments: argparse.Namespace
) -> Iterator[SequenceFrame]:
    """Render the frames of one sequence, with the options `part`, `others` and `depth` of `arguments`."""
    scene = job.scene
    rng = job.sampler.make_auxiliary_rng(group_index)
    first_frame = job.sampler.sample_group(group_index)[0].frame
    camera_from_world = invert_pose(first_frame.world_from_camera)
    instances = [item for item in first_frame.items if item.mesh in scene.parts]
    part_name = arguments.part or instances[0].mesh
    target = next(item for item in instances if item.mesh == part_name)
    others = [item for item in instances if item is not target][: arguments.others]
    static_items = (*(item for item in first_frame.items if item not in instances), *others)
    metrics = PoseErrorMetrics(scene.parts[part_name])
    diameter = metrics.diameter
    initial_pose = camera_from_world @ target.world_from_mesh
    distance = transform_points(initial_pose, metrics.center)[2] / diameter - 0.8
    for index, pose in enumerate(generate_trajectory(rng, initial_pose[:3, :3], distance)):
        center = diameter * pose[:3, 3]
        camera_from_part = make_pose(pose[:3, :3], center - pose[:3, :3] @ metrics.center)
        items = static_items
        if index < REMOVAL_FRAME:
            items += (replace(target, world_from_mesh=first_frame.world_from_camera @ camera_from_part),)
        if index in OCCLUDER_FRAMES:
            progress = (index - OCCLUDER_FRAMES.start) / (len(OCCLUDER_FRAMES) - 1)
            items += (create_occluder(first_frame, center, diameter, progress),)
        frame = replace(first_frame, items=items)
        rgb = renderer.render_rgb(frame)
        labels = renderer.render_labels(frame, with_depth=arguments.depth)
        depth = None
        if labels.depth is not None:
            sensor = scene.spec.camera.depth_sensor or DepthSensorSpec()
            surfaces = list_surface_properties(frame)
            depth = simulate_depth_sensor(
                labels.depth, frame.camera, sensor, rng, rgb=rgb, mask=labels.mask, surfaces=surfaces
            )
        yield SequenceFrame(
            rgb=rgb,
            depth=depth,
            frame=frame,
            moving_instance=target.instance,
            visible_fraction=labels.coverage[target.instance].visible_fraction if index < REMOVAL_FRAME else 0.0,
        )


def find_matching_instance(
    frame: Frame, part_name: str, camera_from_part: Pose, metrics: PoseErrorMetrics
) -> tuple[int, Array] | None:
    """Return the instance for which a pose is correct, with its errors in millimeters and radians, or None."""
    world_from_part = frame.world_from_camera @ camera_from_part
    for item in frame.items:
        if item.mesh == part_name:
            errors = metrics.compute_pose_error(world_from_part, item.world_from_mesh)[[POSITION_COLUMN, ANGLE_COLUMN]]
            if (errors <= (1000 * CORRECT_DISTANCE * metrics.diameter, CORRECT_ANGLE)).all():
                return item.instance, errors
    return None


def measure_sequence(model: Model, sequence: Iterable[SequenceFrame], measurements: Measurements) -> None:
    """Track one sequence, and add its outcomes to `measurements`."""
    metrics = {name: PoseErrorMetrics(part) for name, part in model.scene.parts.items()}
    counts = measurements.counts
    instances_by_track: dict[int | None, int] = {}
    results = []
    for rgb, depth, frame, moving_instance, visible_fraction in sequence:
        start_times = np.array([time.perf_counter(), time.process_time()])
        results = model.estimate_poses(rgb, frame.camera, depth=depth, previous=results)
        seconds = [time.perf_counter(), time.process_time()] - start_times
        if not any(result.track.frames_since_search for result in results):
            measurements.search_seconds.append(seconds)
        elif len(results) == 1:
            measurements.tracking_seconds.append(seconds)
        is_visible = visible_fraction > MIN_VISIBLE_FRACTION
        counts.update(frames=1, visible=int(is_visible))
        for result in results:
            status = result.tracking_status
            match = find_matching_instance(frame, result.part, result.camera_from_part, metrics[result.part])
            counts[f"accepted, {status}"] += result.accepted
            if match is None:
                counts[f"wrong, {status}"] += result.accepted
                continue
            instance, errors = match
            is_followed = instance == moving_instance and is_visible and status == "tracked"
            counts["followed"] += is_followed
            if result.accepted:
                counts["switches"] += instances_by_track.setdefault(result.track_id, instance) != instance
            if result.accepted and is_followed:
                measurements.errors.append(errors)


def format_table(name: str, measurements: Measurements) -> str:
    """Return a Markdown table with one row."""

    def format_percentiles(values: list[Array], column: int, scale: float, percentiles: tuple[int, ...]) -> str:
        if not values:
            return "none"
        return ", ".join(f"{value:.1f}" for value in np.percentile(scale * np.array(values)[:, column], percentiles))

    pose_counts = [f"{outcome}, {status}" for status in ("tracked", "detected") for outcome in ("accepted", "wrong")]
    count_names = ("frames", "visible", "followed", *pose_counts, "switches")
    cells = {
        "model": name,
        **{count_name: str(measurements.counts[count_name]) for count_name in count_names},
        "median error, mm": format_percentiles(measurements.errors, 0, 1, (50,)),
        "degrees": format_percentiles(measurements.errors, 1, math.degrees(1), (50,)),
        "wall ms": format_percentiles(measurements.tracking_seconds, 0, 1000, (50, 90)),
        "CPU ms": format_percentiles(measurements.tracking_seconds, 1, 1000, (50, 90)),
        "searches": str(len(measurements.search_seconds)),
        "their median CPU ms": format_percentiles(measurements.search_seconds, 1, 1000, (50,)),
    }
    return f"| {' | '.join(cells)} |\n|{' --- |' * len(cells)}\n| {' | '.join(cells.values())} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", help="the part that moves; the default is the first")
    parser.add_argument("--others", type=int, default=0, help="the number of static instances")
    parser.add_argument("--depth", action="store_true", help="simulate the scene's depth sensor")
    arguments = parser.parse_args()
    measurements = Measurements()
    with Model(arguments.model) as model:
        job = make_job(model.scene, make_generation_config(model.scene, "raster", seed=arguments.seed, split="test"))
        with closing(ShardRenderer(job)) as renderer:
            for group_index in range(arguments.sequences):
                # Rendering between the frames would evict the estimator's data from the processor's caches.
                measure_sequence(model, list(render_sequence(job, renderer, group_index, arguments)), measurements)
    print(format_table(str(arguments.model), measurements))


if __name__ == "__main__":
    main()
