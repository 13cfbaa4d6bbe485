import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from activepose.dataset.bop_export import export_bop
from activepose.dataset.reader import Dataset
from activepose.errors import UserError
from activepose.pipelines.cli import app
from activepose.pipelines.estimate import estimate_dataset


@pytest.fixture
def recording_model(corner_dataset, fake_model, monkeypatch):
    """A model that needs no cell poses, records each view's `Observed`, and finds nothing."""
    model = fake_model(corner_dataset)
    model.capabilities = replace(model.capabilities, requires_cell_poses=False)
    model.predict_view = lambda observation: model.predicted_views.append(observation.observed)
    monkeypatch.setattr("activepose.estimation.model.Model", lambda directory, device: model)
    return model


@pytest.fixture
def bop_directory(copy_corner_dataset, tmp_path):
    export_bop(copy_corner_dataset(1), tmp_path / "bop", split="test")
    return tmp_path / "bop"


@pytest.mark.parametrize("plane", [["0", "0", "1", "0.1"], ["0", "0", "-2", "-0.2"]])
def test_single_bop_view_gets_its_camera_pose_and_an_upward_plane(
    recording_model, bop_directory, corner_dataset, plane
):
    result = CliRunner().invoke(app, ["estimate", "model", str(bop_directory), "--support-plane", *plane])
    assert result.exit_code == 0
    observed = recording_model.predicted_views[0]
    assert observed.support_plane == pytest.approx([0, 0, 1, -0.1])
    assert observed.world_from_camera == pytest.approx(Dataset(corner_dataset)[0].observed.world_from_camera, abs=1e-6)


def test_plane_without_camera_poses_is_rejected(recording_model, bop_directory):
    (path,) = bop_directory.rglob("scene_camera.json")
    entries = json.loads(path.read_text())
    path.write_text(json.dumps({key: {"cam_K": entry["cam_K"]} for key, entry in entries.items()}))
    with pytest.raises(UserError, match="'cam_R_w2c' is missing") as error:
        estimate_dataset(recording_model, bop_directory, support_plane=(0, 0, 1, 0))
    assert error.value.parameters == ("support_plane",)


@pytest.mark.parametrize("plane", [(0, 0, 0, 1), (0, 0, 1, float("nan")), (float("inf"), 0, 1, 0), (0, 0, 1)])
def test_invalid_plane_is_rejected(plane):
    with pytest.raises(UserError, match="support_plane must be"):
        estimate_dataset("model", "data", support_plane=plane)


def test_method_that_ignores_the_plane_is_rejected(corner_dataset, fake_model):
    with pytest.raises(UserError, match="support_plane needs a dense model"):
        estimate_dataset(fake_model(corner_dataset), corner_dataset, support_plane=(0, 0, 1, 0))
