"""Estimate how long a job takes, before its workers start."""

import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from activepose.dataset.inspection import find_missing_ranges, list_shards
from activepose.generator.job import GenerationJob, ShardRenderer
from activepose.generator.planning import iter_shard_ranges
from activepose.io.cpu_count import count_usable_cpus
from activepose.rendering.blender.devices import find_local_gpu
from activepose.rendering.quality import QualityName

# From docs/benchmarks.md. Starting Blender to measure it would delay the estimate by many seconds.
BLENDER_CORE_SECONDS_PER_PIXEL: dict[QualityName, float] = {"fast": 7e-6, "good": 2.1e-5, "bop": 1.9e-4}
_RASTER_CORE_SECONDS_PER_PIXEL = 4e-7  # Typical. It varies tenfold with the meshes, so longer jobs are measured.
_MIN_GROUP_COUNT_FOR_TIMING = 32  # Timing a shorter job would prolong it appreciably.
_TIMING_SECONDS = 0.3
_MAX_TIMING_GROUP_COUNT = 8
_RAY_STARTUP_SECONDS = 8.0
_BLENDER_STARTUP_SECONDS = 4.0


@dataclass(frozen=True)
class DurationEstimate:
    """A rough prediction for the images that a dataset lacks.

    Attributes:
        image_count: The number of images to render.
        seconds: The wall time on `core_count` idle CPU cores, with startup but without installing Blender.
        core_count: The number of cores. It is 1 for a cluster, whose size is not yet known.
        has_gpu: Whether this host has an NVIDIA GPU, which the estimate does not model.
    """

    image_count: int
    seconds: float
    core_count: int
    has_gpu: bool


def estimate_duration(
    job: GenerationJob, group_count: int, output_directory: Path, workers: int | None, address: str | None
) -> DurationEstimate | None:
    """Estimate the duration of `generate`. This takes up to about a second.

    Args:
        job: What to render.
        group_count: The number of groups in the complete dataset.
        output_directory: The dataset's directory, which need not exist. Its shards are assumed to be valid.
        workers: As for `generate`.
        address: As for `generate`.

    Returns:
        The estimate, or None if no group is missing.

    Raises:
        UserError: OpenGL cannot start, or a part cannot be placed.
    """
    shards = list_shards(output_directory) if output_directory.is_dir() else []
    missing_ranges = find_missing_ranges(shards, group_count)
    missing_group_count = sum(map(len, missing_ranges))
    if not missing_group_count:
        return None
    is_local = address in (None, "local")
    core_count = 1
    if is_local and workers != 0:
        shard_count = sum(1 for _ in iter_shard_ranges(missing_ranges, job))
        core_count = min(count_usable_cpus(), workers or shard_count, shard_count)
    startup_seconds = _RAY_STARTUP_SECONDS * (workers != 0)
    startup_seconds += _BLENDER_STARTUP_SECONDS * (job.config.renderer == "blender")
    core_seconds = missing_group_count * _estimate_group_core_seconds(job, missing_group_count)
    return DurationEstimate(
        image_count=missing_group_count * job.view_count,
        seconds=startup_seconds + core_seconds / core_count,
        core_count=core_count,
        has_gpu=is_local and find_local_gpu() is not None,
    )


def _estimate_group_core_seconds(job: GenerationJob, group_count: int) -> float:
    pixel_count = job.view_count * job.pixels_per_image
    if job.config.quality is not None:
        return pixel_count * BLENDER_CORE_SECONDS_PER_PIXEL[job.config.quality]
    if group_count < _MIN_GROUP_COUNT_FOR_TIMING:
        return pixel_count * _RASTER_CORE_SECONDS_PER_PIXEL
    return _measure_group_core_seconds(job)


def _measure_group_core_seconds(job: GenerationJob) -> float:
    """Rasterize and discard a few groups. CPU time includes the threads of a software OpenGL driver."""
    with closing(ShardRenderer(job)) as renderer:
        renderer.render_shard(range(1))  # The first group compiles the shaders.
        start_time = time.process_time()
        for group_count in range(1, _MAX_TIMING_GROUP_COUNT + 1):
            renderer.render_shard(range(group_count, group_count + 1))
            elapsed_seconds = time.process_time() - start_time
            if elapsed_seconds >= _TIMING_SECONDS:
                break
    return elapsed_seconds / group_count
