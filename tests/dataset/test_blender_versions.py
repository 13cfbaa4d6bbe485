"""The manifest records which version of Blender rendered each group."""

import json

import pytest

from activepose.dataset import writer
from activepose.dataset.inspection import list_shards
from activepose.dataset.manifest import Manifest
from activepose.generator.job import ShardRenderer
from activepose.generator.planning import make_generation_config, make_job
from activepose.scenes.loading import load_scene
from activepose.scenes.storage import make_stored_scene


@pytest.fixture(scope="module")
def write_groups():
    """Open a Blender dataset as `version` would, and add the shard of each listed group. The pixels are rasterized."""
    scene = load_scene("reference")
    shard_renderer = ShardRenderer(make_job(scene, make_generation_config(scene, "raster", size=(64, 48), close_ups=0)))
    shards = [shard_renderer.render_shard(range(index, index + 1)) for index in range(4)]
    shard_renderer.close()
    meshes = {name: body.mesh for name, body in scene.bodies.items()}

    def write_with_version(directory, version, group_count, group_indices, renderer="blender"):
        manifest = Manifest(
            **dict(make_stored_scene(scene)), groups=group_count, recipe=make_generation_config(scene, renderer)
        )
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(writer, "BLENDER_VERSION", version)
            with writer.open_dataset_writer(directory, manifest, meshes) as dataset_writer:
                for index in group_indices:
                    dataset_writer.write_shard(shards[index])
        document = json.loads((directory / "manifest.json").read_text())
        return [(entry["first"], entry["stop"], entry["version"]) for entry in document["blender_versions"]]

    return write_with_version


def test_extending_with_the_same_version_keeps_one_range(write_groups, tmp_path):
    write_groups(tmp_path, "5", 2, [0, 1])
    assert write_groups(tmp_path, "5", 4, [2, 3]) == [(0, 4, "5")]


def test_missing_and_corrupt_groups_take_the_new_version(write_groups, tmp_path):
    write_groups(tmp_path, "5", 4, [0, 1, 2])
    list_shards(tmp_path)[1].path.write_bytes(b"corrupt")
    expected = [(0, 1, "5"), (1, 2, "6"), (2, 3, "5"), (3, 4, "6")]
    assert write_groups(tmp_path, "6", 4, [1, 3]) == expected
    assert write_groups(tmp_path, "7", 1, []) == expected


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_earlier_formats_were_rendered_by_blender_4(write_groups, tmp_path, format_version):
    write_groups(tmp_path, "5", 3, [0, 1])
    path = tmp_path / "manifest.json"
    document = json.loads(path.read_text()) | {"format_version": format_version}
    del document["blender_versions"]
    path.write_text(json.dumps(document))
    assert write_groups(tmp_path, "5", 4, [2, 3]) == [(0, 2, "4.2.23"), (2, 4, "5")]
    assert json.loads(path.read_text())["format_version"] == 5


def test_rasterized_dataset_records_no_version(write_groups, tmp_path):
    assert write_groups(tmp_path, "5", 1, [0], renderer="raster") == []
