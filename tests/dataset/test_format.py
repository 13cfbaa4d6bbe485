import json
import multiprocessing
import shutil

import h5py
import imageio.v3 as iio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from activepose.dataset.inspection import inspect_dataset
from activepose.dataset.reader import Dataset, Sample
from activepose.dataset.records import (
    GroundTruth,
    GroundTruthInstance,
    encode_ground_truth,
    encode_rendered_images,
    encode_view,
)
from activepose.dataset.shards import ShardFile, pack_shard
from activepose.errors import UserError
from activepose.generator.run import generate
from activepose.geometry.cameras import Camera
from activepose.rendering.visibility import VisibilityInfo
from activepose.scenes.observed import Observed


def test_dataset_is_readable_with_only_h5py_and_imageio(small_dataset):
    assert json.loads((small_dataset / "manifest.json").read_text())["format_version"] == 5
    with h5py.File(min(small_dataset.glob("*.h5"))) as file:

        def read_rows(column):
            start, count, _ = file["index"][5][column]
            return file[column][start : start + count]

        sample = Dataset(small_dataset)[5]
        assert np.abs(iio.imread(read_rows("colour").tobytes()).astype(int) - sample.colour).max() <= 3
        assert np.array_equal(iio.imread(read_rows("mask").tobytes()), sample.mask)
        assert np.array_equal(iio.imread(read_rows("depth").tobytes(), plugin="pillow"), sample.depth)
        assert read_rows("observed")["transform"].tolist() == [b"near_right"]
        assert read_rows("truth_instances")["id"].tolist() == [1, 2]
        assert file["index"]["group"][:6].tolist() == [0, 0, 0, 0, 1, 1]


@given(
    st.lists(st.lists(st.none() | st.integers(0, 3), min_size=1, max_size=3), min_size=1, max_size=3), st.integers(0)
)
def test_shard_round_trips_groups_of_any_length_and_content(tmp_path_factory, groups, seed):
    rng = np.random.default_rng(seed)
    expected_images = []

    def make_record(instance_count):
        width, height = rng.integers(1, 40, 2).tolist()
        frames = {"pièce <b>": rng.random((4, 4))}
        camera = Camera(width, height, *rng.random(4).tolist())
        observed = Observed("vue é", "left", camera, rng.random((4, 4)), frames, (0.1, 0.2), (0.3, 0.4))
        mask = rng.integers(0, 256, (height, width), np.uint8)
        record = encode_rendered_images(np.zeros((height, width, 3), np.uint8), mask) | encode_view(observed)
        truth = None
        if instance_count is not None:
            visibility = VisibilityInfo(3, 4, (1, 2, 3, 4), (-5, 6, 7, 8))
            poses = rng.random((instance_count, 2, 4, 4))
            truth = GroundTruth(
                rng.random((4, 4)), tuple(GroundTruthInstance(7, *pair, (1.0, 2.0, 3.0), visibility) for pair in poses)
            )
            record |= encode_ground_truth(truth)
        expected_images.append((observed, truth, mask))
        return record

    shard = pack_shard(3, [[make_record(instance_count) for instance_count in group] for group in groups])
    file = ShardFile(tmp_path_factory.mktemp("shard"), shard.name)
    file.path.write_bytes(shard.data)
    assert file.has_valid_checksum()
    assert file.read_group_lengths().tolist() == [len(group) for group in groups]
    for row_index, (observed, truth, mask) in enumerate(expected_images):
        sample = Sample(file, row_index)
        np.testing.assert_equal(vars(sample.observed), vars(observed))
        assert np.array_equal(sample.mask, mask)
        assert sample.depth is None
        assert (sample.truth is None) == (truth is None)
        if truth is not None:
            np.testing.assert_equal(sample.truth.world_from_camera, truth.world_from_camera)
            np.testing.assert_equal(list(map(vars, sample.truth.instances)), list(map(vars, truth.instances)))


def read_images_and_labels(dataset):
    return [(sample.colour.tobytes(), sample.truth.instances[0].planar) for sample in dataset]


def test_forked_readers_match_parent_process(small_dataset):
    dataset = Dataset(small_dataset)
    expected = read_images_and_labels(dataset)
    assert len(expected) == 160
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    readers = [
        context.Process(target=lambda: results.put(read_images_and_labels(dataset) == expected)) for _ in range(2)
    ]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    assert [reader.exitcode for reader in readers] == [0, 0]
    assert results.get()
    assert results.get()


def test_labels_are_mutually_consistent(small_dataset):
    for group in Dataset(small_dataset).iter_groups():
        assert [view.observed.transform for view in group] == ["near_left", "near_right", "far_right", "far_left"]
        for view in group:
            peg, cylinder = view.truth.instances
            assert np.allclose(cylinder.world_from_body @ peg.reference_from_body, peg.world_from_body)
            x, y = peg.world_from_body[:2, 3] - cylinder.world_from_body[:2, 3]
            assert peg.planar[:2] == pytest.approx((x, y), abs=0.001)
            assert peg.visibility.visible_pixels == (view.mask == 1).sum()
            assert 1e-3 < np.abs(view.observed.world_from_camera - view.truth.world_from_camera).max() < 0.15


@pytest.mark.slow
def test_compatible_datasets_are_concatenated(small_dataset, tmp_path):
    generate("reference", 4, tmp_path / "blender", size=(64, 48), seed=1, workers=0)
    mixed = Dataset(small_dataset, tmp_path / "blender")
    assert len(mixed) == 164
    assert mixed.group_keys[-2:].tolist() == [[0, 39], [1, 0]]
    assert [view.colour.shape for view in mixed.group(40)] == [(48, 64, 3)] * 4
    generate("camera", 3, tmp_path / "other", renderer="raster", workers=0)
    with pytest.raises(UserError, match=r"cannot be mixed.*mesh of peg"):
        Dataset(small_dataset, tmp_path / "other")


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-5000])


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"JFIF") + 900] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "corrupt", [truncate_file, flip_bit, lambda path: path.write_bytes(b""), lambda path: path.unlink()]
)
@pytest.mark.parametrize("shard_index", [1, -1])
def test_corrupt_shard_is_detected_rejected_and_repaired(small_dataset, tmp_path, corrupt, shard_index):
    directory = shutil.copytree(small_dataset, tmp_path / "data")
    shard = sorted(directory.glob("*.h5"))[shard_index]
    corrupt(shard)
    inspection = inspect_dataset(directory)
    assert not inspection.complete
    assert inspection.images == 160 - int(shard.name.split("-")[2])
    with pytest.raises(UserError, match="activepose generate"):
        [sample.colour for sample in Dataset(directory)]
    generate("reference", 160, directory, renderer="raster", size=(128, 96), depth=True, workers=0)
    assert inspect_dataset(directory).complete
    assert shard.read_bytes() == (small_dataset / shard.name).read_bytes()


def test_corrupt_mesh_is_detected(small_dataset, tmp_path):
    directory = shutil.copytree(small_dataset, tmp_path / "data")
    shutil.copy(directory / "meshes/000002.npz", directory / "meshes/000001.npz")
    assert inspect_dataset(directory).damaged == ["meshes/000001.npz"]


@pytest.mark.parametrize(
    ("text", "message"), [('{"format_version": 99}', "too new"), ("{", "corrupt"), ("[]", "corrupt")]
)
def test_invalid_manifest_error_names_file(tmp_path, text, message):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(UserError, match=f"manifest.json.*{message}"):
        Dataset(tmp_path)
