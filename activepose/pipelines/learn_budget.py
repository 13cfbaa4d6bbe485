"""How many images `learn` renders in the time that it has for them."""

import math
import time
from contextlib import closing

from activepose.dataset.crops import CROP_SIZE
from activepose.generator.duration import BLENDER_CORE_SECONDS_PER_PIXEL
from activepose.generator.job import GenerationJob, ShardRenderer
from activepose.io.cpu_count import count_usable_cpus
from activepose.rendering.blender.devices import find_local_gpu
from activepose.rendering.quality import DEFAULT_QUALITY
from activepose.scenes.scene import Scene
from activepose.scenes.schema import CAMERA

# A rasterized scene has this many times more crops, from extra views, since a crop costs less than an image or a pile.
_EXTRA_VIEW_CROP_FACTOR = 2
_PILE_CROP_FACTOR = 4
_ONE_PART_PILE_CROP_FACTOR = 8  # One part starts with half the crops of several, but its pile costs as much.
_MAX_IMAGE_COUNT = 400_000  # About 15 GB.
_MAX_CROP_COUNT = 1_200_000
_MIN_GROUP_COUNT = 8
_TIMING_IMAGE_COUNT = 48
_MIN_SECONDS_FOR_POOL_TIMING = 20.0  # Of rasterizing. Starting and timing the workers takes about half of that.


def select_crop_factor(scene: Scene) -> int:
    """Return the factor on the crops of a rasterized image. Those beyond the first share come from extra views."""
    transforms = scene.spec.transforms.values()
    if not any(CAMERA in transform and transform[CAMERA].anywhere for transform in transforms):
        return 1
    if scene.spec.physics is None:
        return _EXTRA_VIEW_CROP_FACTOR
    return _PILE_CROP_FACTOR if len(scene.parts) > 1 else _ONE_PART_PILE_CROP_FACTOR


def measure_raster_image_count(seconds: float, job: GenerationJob) -> int:
    """Estimate the number of images that this host's workers render in `seconds`."""
    if find_local_gpu() is None:
        images_per_second = _measure_process_rate(job) * count_usable_cpus()
    elif seconds < _MIN_SECONDS_FOR_POOL_TIMING:
        images_per_second = _measure_process_rate(job)  # A lower bound, since the workers share this process's GPU.
    else:
        from activepose.generator.cluster.throughput import measure_images_per_second  # Ray is slow to import.

        images_per_second = measure_images_per_second(job)
    max_image_count = min(_MAX_IMAGE_COUNT, int(_MAX_CROP_COUNT / max(1.0, job.config.close_ups)))
    return min(max_image_count, max(_MIN_GROUP_COUNT * job.view_count, int(images_per_second * seconds)))


def _measure_process_rate(job: GenerationJob) -> float:
    """Time a small shard in this process, and return images a second."""
    groups = range(max(2, _TIMING_IMAGE_COUNT // job.view_count))
    with closing(ShardRenderer(job)) as renderer:
        renderer.render_shard(groups)  # The first call compiles the shaders.
        start_time = time.monotonic()
        renderer.render_shard(groups)
        return len(groups) * job.view_count / (time.monotonic() - start_time)


def estimate_blender_image_count(seconds: float, image_size: tuple[int, int], crops_per_image: float) -> int:
    """Estimate the number of images, each with its crops, that Blender renders on this host in `seconds`."""
    pixels_per_image = math.prod(image_size) + crops_per_image * CROP_SIZE**2
    seconds_per_image = BLENDER_CORE_SECONDS_PER_PIXEL[DEFAULT_QUALITY] * pixels_per_image / count_usable_cpus()
    return min(_MAX_IMAGE_COUNT, math.ceil(seconds / seconds_per_image))
