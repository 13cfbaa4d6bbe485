"""A generation job's inputs, and the renderer that turns them into shards."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from activepose.dataset.crop_rendering import CropLabels, CropRequest, assemble_crop, submit_crop_labels
from activepose.dataset.crops import CROP_SIZE, encode_crops
from activepose.dataset.frame_labels import build_ground_truth, has_keypoints, list_surface_properties
from activepose.dataset.manifest import GenerationConfig
from activepose.dataset.records import (
    ImageRecord,
    encode_ground_truth,
    encode_normals,
    encode_rendered_images,
    encode_surfaces,
    encode_view,
)
from activepose.dataset.shards import Shard, pack_shard
from activepose.generator.crops import select_crops
from activepose.geometry.poses import Array
from activepose.rendering.assets import Assets
from activepose.rendering.camera_response import apply_camera_response, meter_image
from activepose.rendering.labels import LabelPass, Labels
from activepose.rendering.layout import Detail
from activepose.rendering.quality import QUALITY_PRESETS
from activepose.rendering.readback import Deferred
from activepose.rendering.renderer import create_renderer
from activepose.rendering.stage import Stage
from activepose.scenes.frames import Frame
from activepose.scenes.sampling.sampler import SampledView, SceneSampler
from activepose.scenes.scene import Scene

# The limits of one batch, whose read-backs share a synchronization. A batch has at least one group.
MAX_BATCH_IMAGES = 32
MAX_BATCH_PIXELS = 1 << 21

# Render time on a slow CPU core, for timeouts. Each cost is expressed as a number of Cycles samples per pixel.
SECONDS_PER_SAMPLE = 2e-6  # for one sample of one pixel
RASTERIZER_COST_SAMPLES = 0.1
BLENDER_OVERHEAD_SAMPLES = 3


@dataclass(frozen=True, eq=False)
class GenerationJob:
    """A worker's inputs, all in memory, so that it needs no shared file system.

    Attributes:
        scene: The scene.
        config: The generation settings.
        sampler: Samples the frames of each group.
        assets: The meshes and textures that those frames refer to.
    """

    scene: Scene
    config: GenerationConfig
    sampler: SceneSampler
    assets: Assets

    @property
    def view_count(self) -> int:
        """The number of images in a group."""
        return len(self.scene.spec.transforms)

    @property
    def detail(self) -> Detail:
        """How meshes are simplified. Only the rasterized training split with `extra_views` relaxes the strict bound."""
        config = self.config
        is_training_only = config.extra_views and config.renderer == "raster" and config.split == "train"
        return Detail.TRAINING if is_training_only else Detail.STRICT

    @property
    def pixels_per_image(self) -> float:
        """The mean number of pixels in an image and its crops."""
        return math.prod(self.config.size) + self.config.close_ups * CROP_SIZE**2

    @property
    def max_seconds_per_group(self) -> float:
        """An estimate for a slow core, from which timeouts are derived until a shard has been timed."""
        quality = self.config.quality
        samples = (
            RASTERIZER_COST_SAMPLES if quality is None else BLENDER_OVERHEAD_SAMPLES + QUALITY_PRESETS[quality].samples
        )
        return self.view_count * self.pixels_per_image * samples * SECONDS_PER_SAMPLE


class _PendingGroup(NamedTuple):
    """A sampled group whose labels have been submitted."""

    group_index: int
    views: list[SampledView]
    labels: list[Deferred[Labels]]


class _LabeledImage(NamedTuple):
    """An image whose labels have been read, and whose crops' labels have been submitted."""

    view: SampledView
    labels: Labels
    crops: list[Deferred[CropLabels | None]]


class _PendingImage(NamedTuple):
    """An image whose color and crops have been submitted."""

    view: SampledView
    labels: Labels
    read_rgb: Deferred[Array]
    crops: list[tuple[CropLabels, Deferred[Array]]]


class ShardRenderer:
    """Renders a job's shards. Close it to release the OpenGL context and the renderer.

    Args:
        job: What to render.
        gpu_id: The GPU that is assigned to this process, as in CUDA_VISIBLE_DEVICES, or None.

    Attributes:
        renderer: The color renderer.

    Raises:
        UserError: OpenGL cannot start.
    """

    def __init__(self, job: GenerationJob, gpu_id: str | None = None) -> None:
        self._job = job
        self._stage = Stage(job.assets, int(gpu_id) if gpu_id and gpu_id.isdigit() else None, job.detail)
        self._label_pass = LabelPass(self._stage)
        self.renderer = create_renderer(
            job.config.renderer, self._stage, job.config.quality, use_gpu=gpu_id is not None
        )

    def close(self) -> None:
        """Release the renderer and the OpenGL context."""
        self.renderer.close()
        self._stage.close()

    def render_rgb(self, frame: Frame) -> Array:
        """Render one frame, and return its (h, w, 3) uint8 sRGB image."""
        return apply_camera_response(self.renderer.colour(frame), frame.response)

    def render_labels(self, frame: Frame, with_depth: bool = False) -> Labels:
        """Render the instance mask and the visibility of one frame, and with `with_depth` its exact depth."""
        return self._label_pass.labels(frame, with_depth)

    def render_shard(self, group_range: range) -> Shard:
        """Render and encode consecutive groups.

        Batches pass through four stages: labels, the labels of the crops that those select, color, and encoding.
        Each stage runs one batch ahead of the next, so the device draws while this process samples and encodes.

        Args:
            group_range: The groups' indices. A group's rows do not depend on the other groups in the range.

        Returns:
            The shard, in memory.
        """
        max_image_count = min(MAX_BATCH_IMAGES, MAX_BATCH_PIXELS / self._job.pixels_per_image)
        batch_size = max(1, int(max_image_count / self._job.view_count))
        batches = (group_range[start : start + batch_size] for start in range(0, len(group_range), batch_size))
        labeled_batches = _prefetch_batches(map(self._submit_labels, batches))
        cropped_batches = _prefetch_batches(map(self._submit_crop_labels, labeled_batches))
        image_batches = _prefetch_batches(map(self._submit_colors, cropped_batches))
        encoded_groups = [list(map(self._encode_image, images)) for batch in image_batches for images in batch]
        return pack_shard(group_range.start, encoded_groups)

    def _submit_labels(self, group_indices: range) -> list[_PendingGroup]:
        sampled_groups = [self._job.sampler.sample_group(index) for index in group_indices]
        config = self._job.config
        needs_depth = config.depth or has_keypoints(self._job.scene)
        pending_groups = []
        with self._stage.record_batch():
            for index, views in zip(group_indices, sampled_groups, strict=True):
                labels = [self._label_pass.submit_labels(view.frame, needs_depth, config.normals) for view in views]
                pending_groups.append(_PendingGroup(group_index=index, views=views, labels=labels))
        return pending_groups

    def _submit_crop_labels(self, groups: list[_PendingGroup]) -> list[list[_LabeledImage]]:
        with self._stage.record_batch():
            return [self._submit_group_crop_labels(group) for group in groups]

    def _submit_group_crop_labels(self, group: _PendingGroup) -> list[_LabeledImage]:
        job = self._job
        labels = [read_labels() for read_labels in group.labels]
        requests: list[list[CropRequest]] = [[] for _ in labels]
        if job.config.close_ups:
            rng = job.sampler.make_auxiliary_rng(group.group_index)

            def sample_extra_frame(view_index: int) -> Frame | None:
                return job.sampler.sample_extra_frame(rng, group.views[view_index])

            frames = [view.frame for view in group.views]
            extra_frames = sample_extra_frame if job.config.extra_views else None
            requests = select_crops(job.scene, job.assets, frames, labels, job.config.close_ups, rng, extra_frames)
        # Consecutive layouts are faster than layouts between draw calls, since llvmpipe evicts the CPU's caches.
        for request in chain.from_iterable(requests):
            self._stage.get_layout(request.frame)
        return [
            _LabeledImage(
                view=view,
                labels=view_labels,
                crops=[submit_crop_labels(request, self._label_pass) for request in view_requests],
            )
            for view, view_labels, view_requests in zip(group.views, labels, requests, strict=True)
        ]

    def _submit_colors(self, groups: list[list[_LabeledImage]]) -> list[list[_PendingImage]]:
        with self._stage.record_batch():
            return [self._submit_group_colors(images) for images in groups]

    def _submit_group_colors(self, labeled_images: list[_LabeledImage]) -> list[_PendingImage]:
        submit_color = self.renderer.submit_color
        images = [
            _PendingImage(view=view, labels=labels, read_rgb=submit_color(view.frame), crops=[])
            for view, labels, _ in labeled_images
        ]
        # Crops come after all the frames, since both renderers update only what changes between consecutive frames.
        for image, labeled_image in zip(images, labeled_images, strict=True):
            accepted_crops = filter(None, (read_labels() for read_labels in labeled_image.crops))
            image.crops.extend((labels, submit_color(labels.request.frame)) for labels in accepted_crops)
        return images

    def _encode_image(self, image: _PendingImage) -> ImageRecord:
        frame = image.view.frame
        labels = image.labels
        stores_depth = self._job.config.depth
        rgb = image.read_rgb()
        crops = [assemble_crop(crop_labels, read_rgb()) for crop_labels, read_rgb in image.crops]
        if frame.response is not None:
            tone_mapping = meter_image(rgb, frame.response)
            rgb = tone_mapping.apply_to_image(rgb)
            crops = [replace(crop, colour=tone_mapping.apply_to_image(crop.colour)) for crop in crops]
        record = encode_rendered_images(rgb, labels.mask, labels.depth if stores_depth else None)
        record |= encode_view(image.view.observed)
        record |= encode_ground_truth(build_ground_truth(self._job.scene, frame, labels))
        record |= encode_crops(crops)
        if stores_depth:
            record |= encode_surfaces(list_surface_properties(frame))
        if labels.normals is not None:
            record |= encode_normals(labels.normals)
        return record


def _prefetch_batches[Batch](batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield each batch only after the next one has been produced."""
    queue: deque[Batch] = deque()
    for batch in batches:
        queue.append(batch)
        if len(queue) > 1:
            yield queue.popleft()
    yield from queue
