"""Submitting many frames before collecting any result changes no result."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest

from activepose.dataset.records import COLUMN_DTYPES
from activepose.dataset.shards import ShardFile
from activepose.generator.job import ShardRenderer
from activepose.rendering import readback
from activepose.rendering.labels import LabelPass
from activepose.rendering.raster import Rasterizer
from activepose.rendering.stage import Stage


@pytest.mark.parametrize("buffer_bytes", [1, readback.MIN_BUFFER_BYTES])
def test_results_collected_in_reverse_equal_synchronous_results(job, stage, monkeypatch, buffer_bytes):
    monkeypatch.setattr(readback, "MIN_BUFFER_BYTES", buffer_bytes)
    frames = [view.frame for index in range(2) for view in job.sampler.sample_group(index)]
    rasterizer = Rasterizer(stage)
    label_pass = LabelPass(stage)
    with stage.record_batch():
        submissions = [(rasterizer.submit_color(frame), label_pass.submit_labels(frame)) for frame in frames]

    for frame, (read_rgb, read_labels) in reversed(list(zip(frames, submissions, strict=True))):
        expected_labels = label_pass.labels(frame)
        assert np.array_equal(read_rgb(), Rasterizer(stage).colour(frame))
        assert np.array_equal(read_labels().mask, expected_labels.mask)
        assert read_labels().coverage == expected_labels.coverage


def test_modifying_an_image_does_not_affect_the_next_one(job, stage):
    frame = job.sampler.sample_group(0)[0].frame
    rasterizer = Rasterizer(stage)
    image = rasterizer.colour(frame)
    expected_image = image.copy()
    image[:] = 0
    assert np.array_equal(rasterizer.colour(frame), expected_image)


def test_rows_are_read_correctly_at_an_unaligned_width(job, stage):
    frame = job.sampler.sample_group(0)[0].frame
    frame = dataclasses.replace(frame, camera=frame.camera.resize_to(101, 75))
    label_pass = LabelPass(stage)
    labels = label_pass.labels(frame, geometry=True)
    assert labels.mask.any()
    assert np.array_equal(labels.mask > 0, labels.coordinates.any(axis=2))
    assert np.array_equal(label_pass.render_mask(frame), labels.mask)
    assert np.array_equal(label_pass.submit_depth(frame)(), labels.depth)
    assert np.array_equal(label_pass.render_geometry(frame), np.dstack([labels.coordinates, labels.depth]))


def test_rows_of_a_group_do_not_depend_on_its_batch(job, tmp_path, monkeypatch):
    monkeypatch.setattr("activepose.generator.job.MAX_BATCH_IMAGES", 2 * job.view_count)

    def read_rows(shard):
        (tmp_path / str(shard.name)).write_bytes(shard.data)
        shard_file = ShardFile(tmp_path, shard.name)
        return [
            [rows.tobytes() for rows in shard_file.read_columns(index, *COLUMN_DTYPES)]
            for index in range(shard.name.image_count)
        ]

    with closing(ShardRenderer(job)) as renderer:
        batched_rows = read_rows(renderer.render_shard(range(5)))
        expected_rows = [
            rows for index in range(5) for rows in read_rows(renderer.render_shard(range(index, index + 1)))
        ]
    assert batched_rows == expected_rows


def test_rendering_continues_after_a_pixel_buffer_is_outgrown(job, stage, monkeypatch):
    monkeypatch.setattr(readback, "MIN_BUFFER_BYTES", 1)
    frame = job.sampler.sample_group(0)[0].frame
    with Stage(stage.assets) as new_stage:
        rasterizer = Rasterizer(new_stage)
        for width in (32, 64, 128, 256):
            resized_frame = dataclasses.replace(frame, camera=frame.camera.resize_to(width, width))
            assert rasterizer.colour(resized_frame).shape == (width, width, 3)
