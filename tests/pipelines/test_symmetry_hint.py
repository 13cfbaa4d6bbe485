"""The axis of a part that is round except for small features."""

import re

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

from activepose.geometry.mesh.triangle_mesh import Mesh
from activepose.geometry.symmetry.revolution import find_approximate_revolution
from activepose.pipelines.cli.scene_commands import app
from activepose.scenes.loading import load_scene


def make_cup_with_tab(tab_height):
    """Return a stepped cylinder about z, in millimeters, with a tab on its top."""
    body = trimesh.creation.revolve([(0, 0), (20, 0), (20, 30), (14, 50), (0, 50)], sections=64)
    tab = trimesh.creation.box((5, 5, tab_height)).apply_translation((9, 0, 50 + tab_height / 2))
    return trimesh.util.concatenate([body, tab])


@pytest.mark.parametrize("seed", range(3))
def test_axis_of_a_displaced_part_is_recovered(seed):
    rotation = Rotation.random(rng=seed)
    translation = np.random.default_rng(seed).normal(0, 0.05, 3)
    cup = make_cup_with_tab(2.5)
    revolution = find_approximate_revolution(Mesh(rotation.apply(cup.vertices / 1000) + translation, cup.faces))
    assert np.linalg.norm(np.cross(revolution.axis, rotation.apply((0, 0, 1)))) < 0.005
    assert np.linalg.norm(np.cross(revolution.axis, revolution.offset - translation)) < 2e-4
    assert revolution.max_deviation == pytest.approx(0.0025, abs=2e-4)


@pytest.mark.parametrize(
    "mesh", [make_cup_with_tab(10), trimesh.creation.box((40, 40, 2)), trimesh.creation.cylinder(10, 8, sections=6)]
)
def test_part_with_large_features_has_no_axis(mesh):
    assert find_approximate_revolution(Mesh(mesh.vertices / 1000, mesh.faces)) is None


def test_symmetry_that_init_suggests_loads(tmp_path):
    make_cup_with_tab(2.5).apply_translation((30, 0, 0)).export(tmp_path / "cup.stl")
    scene_path = tmp_path / "cell.yaml"
    arguments = ["init", str(tmp_path / "cup.stl"), "--scene", "camera", "--units", "mm", "-o", str(scene_path)]
    output = CliRunner().invoke(app, arguments).output
    (suggestion,) = re.findall(r"`(symmetries: .*?)`", output)
    scene_path.write_text(scene_path.read_text().replace("symmetries: {}", suggestion))
    ((axis, offset),) = load_scene(scene_path).parts["cup"].symmetries.continuous
    assert axis == pytest.approx((0, 0, 1), abs=0.003)
    assert offset == pytest.approx((0.03, 0, 0), abs=2e-4)
