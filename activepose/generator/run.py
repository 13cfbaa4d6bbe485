"""`generate`: render a scene into a complete dataset."""

import logging
import os
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from activepose.arguments import validate_arguments
from activepose.dataset.shards import Shard
from activepose.dataset.writer import open_dataset_writer
from activepose.errors import UserError
from activepose.generator.duration import DurationEstimate, estimate_duration
from activepose.generator.job import GenerationJob, ShardRenderer
from activepose.generator.planning import (
    iter_shard_ranges,
    make_generation_config,
    make_job,
    plan_manifest,
    read_crops_per_image,
)
from activepose.rendering.backends import RENDERER_BACKENDS
from activepose.rendering.quality import QualityName, RendererName
from activepose.scenes.loading import load_scene
from activepose.scenes.sampling.sampler import Split
from activepose.scenes.scene import Scene

MAX_IMAGE_COUNT = 100_000_000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GenerationResult:
    """The outcome of `generate`.

    Attributes:
        image_count: The number of images in the dataset.
        rendered_image_count: How many of them this call rendered.
        elapsed_seconds: The duration of the call.
        repaired_shard_count: The number of corrupt shards that were replaced.
        retry_causes: A description of each worker failure that was retried.
    """

    image_count: int
    rendered_image_count: int
    elapsed_seconds: float
    repaired_shard_count: int
    retry_causes: list[str]


@validate_arguments
def generate(
    scene: Scene | Path | str,
    images: int,
    out: Path | str,
    *,
    renderer: RendererName = "blender",
    size: tuple[int, int] | None = None,
    seed: int = 0,
    split: Split = "train",
    quality: QualityName | None = None,
    depth: bool = False,
    normals: bool = False,
    close_ups: float | None = None,
    extra_views: bool = False,
    workers: int | None = None,
    address: str | None = None,
    timeout: float | None = None,
    progress: Callable[[int, int], None] = lambda completed, total: None,
    on_estimate: Callable[[DurationEstimate], None] | None = None,
) -> GenerationResult:
    """Create, resume, repair or extend a dataset, rendering only the groups that it lacks.

    Args:
        scene: A scene, the path of a scene file, or the name of a built-in scene.
        images: The minimum number of images. It is rounded up to whole groups.
        out: The dataset's directory: new, empty, or holding a dataset with the same scene and settings.
        renderer: "blender" for Cycles, or "raster" for OpenGL.
        size: (width, height) in pixels. The default is at most 256 wide for "train", and the camera's for "test".
        seed: Seeds the frames and the textures.
        split: "train" or "test". Each has its own frames and textures.
        quality: Blender's preset, by default "fast".
        depth: Whether to store depth images.
        normals: Whether to store surface normals.
        close_ups: The mean number of crops per image. The default is the existing dataset's, or else 0.7 for "train"
            and 0 for "test".
        extra_views: Whether an image with fewer visible instances than `close_ups` takes the other crops from further
            `anywhere` camera poses of its group. Such a crop's `camera_from_body` is not its image's. On the
            rasterized training split it also selects coarser meshes, so the labels lose their 0.25-pixel error bound.
        workers: The maximum number of Ray workers, by default one per CPU. With 0, this process renders without Ray.
        address: The HOST:PORT of a Ray cluster, or "auto". By default a private Ray is started on this host.
        timeout: The seconds after which a shard is retried on a new worker. The default adapts to the shards' duration.
        progress: Called with the completed and the total image count, at the start and after each shard.
        on_estimate: Called with the expected duration before any worker starts, unless the dataset is complete.

    Returns:
        The image counts and the failures that were retried.

    Raises:
        UserError: An argument or the scene is invalid, `out` holds something else, or a renderer cannot start.
        JobError: Rendering or writing failed. Finished shards are kept, and the same call resumes.
    """
    start_time = time.monotonic()
    output_directory = Path(out)
    check_generation_request(images, workers, address, timeout)
    scene = scene if isinstance(scene, Scene) else load_scene(scene)
    if close_ups is None:
        close_ups = read_crops_per_image(output_directory)
    config = make_generation_config(scene, renderer, size, seed, split, quality, depth, close_ups, normals, extra_views)
    manifest = plan_manifest(scene, config, images, output_directory)
    job = make_job(scene, config)
    if on_estimate is not None:
        estimate = estimate_duration(job, manifest.groups, output_directory, workers, address)
        if estimate is not None:
            on_estimate(estimate)
    if address in (None, "local"):
        # This process has a terminal and the user's pip settings. A cluster's workers install on their own nodes.
        RENDERER_BACKENDS[renderer].install()
    retry_causes: list[str] = []
    with open_dataset_writer(output_directory, manifest, scene.meshes) as writer:
        total_count = writer.manifest.groups * job.view_count
        missing_count = sum(map(len, writer.missing_ranges)) * job.view_count
        completed_count = total_count - missing_count
        progress(completed_count, total_count)
        group_ranges = list(iter_shard_ranges(writer.missing_ranges, job))
        with closing(_render_shards(job, group_ranges, workers, address, timeout, retry_causes)) as shards:
            for shard in shards:
                writer.write_shard(shard)
                completed_count += shard.name.image_count
                progress(completed_count, total_count)
    return GenerationResult(
        image_count=total_count,
        rendered_image_count=missing_count,
        elapsed_seconds=time.monotonic() - start_time,
        repaired_shard_count=writer.repaired_shard_count,
        retry_causes=retry_causes,
    )


def check_generation_request(images: int, workers: int | None, address: str | None, timeout: float | None) -> None:
    """Validate the arguments of `generate` that do not affect the data.

    Raises:
        UserError: An argument is out of range, or `address` is a URL, or is set while `workers` is 0.
    """
    if not 1 <= images <= MAX_IMAGE_COUNT:
        raise UserError(f"images must be between 1 and {MAX_IMAGE_COUNT:,}, got {images}.", parameters=["images"])
    if workers is not None and workers < 0:
        raise UserError(f"workers must be 0 or more, got {workers}.", parameters=["workers"])
    if workers == 0 and address is not None:
        raise UserError(
            "workers=0 renders without Ray, so it cannot use an address. Omit one of them.",
            parameters=["workers", "address"],
        )
    is_client_address_in_environment = address == "auto" and os.environ.get("RAY_ADDRESS", "").startswith("ray://")
    if "://" in (address or "") or is_client_address_in_environment:
        raise UserError(
            "Ray Client and dashboard addresses, such as ray://HOST:10001, are not supported, because the driver must "
            "be a node of the cluster. Run `ray start --address HOST:6379 --num-cpus 0` on this host and use the "
            "address HOST:6379, or run the job on the head node with the address auto and without RAY_ADDRESS.",
            parameters=["address"],
        )
    if timeout is not None and not timeout > 0:
        raise UserError(f"timeout must be more than 0 seconds, got {timeout}.", parameters=["timeout"])


def _render_shards(
    job: GenerationJob,
    group_ranges: list[range],
    workers: int | None,
    address: str | None,
    timeout: float | None,
    retry_causes: list[str],
) -> Generator[Shard]:
    if not group_ranges:
        return
    if workers == 0:
        gpu_id = RENDERER_BACKENDS[job.config.renderer].find_local_gpu()
        with closing(ShardRenderer(job, gpu_id)) as shard_renderer:
            warning = shard_renderer.renderer.check_device()
            if warning is not None:
                logger.warning(warning)
            yield from map(shard_renderer.render_shard, group_ranges)
        return
    # Ray is slow to import, and `workers=0` must work without it.
    from activepose.generator.cluster.pool import WorkerPool
    from activepose.generator.cluster.session import open_ray_session

    cpu_count = None if workers is None else min(workers, len(group_ranges))
    with open_ray_session(address, cpu_count):
        pool = WorkerPool(job, max_workers=workers, timeout=timeout, retry_causes=retry_causes)
        yield from pool.render_shards(group_ranges)
