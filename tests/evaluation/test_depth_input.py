"""The depth that `Model`, `estimate`, `evaluate` and `adapt` pass to an estimator."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from activepose.dataset.bop_export import export_bop
from activepose.dataset.bop_import import import_bop
from activepose.dataset.reader import Dataset
from activepose.errors import UserError
from activepose.estimation.dense.estimator import DenseEstimator
from activepose.estimation.model import Model
from activepose.evaluation.run import evaluate
from activepose.generator.run import generate
from activepose.pipelines.cli import app
from activepose.pipelines.estimate import estimate_dataset
from activepose.pipelines.pseudo_labeling import PseudoLabeler


class DepthRecordingModel(Model):
    """Validates views as `Model` does, records the depth that its estimator receives, and finds nothing."""

    method = "dense"
    capabilities = DenseEstimator.capabilities
    directory = name = "recorder"

    def __init__(self, data_directory):
        self.scene = Dataset(data_directory).manifest.load_scene(data_directory)
        self.depths = []
        self._is_closed = False
        self._estimator = SimpleNamespace(
            validate_view=lambda observed: None,
            predict_view=lambda observation: self.depths.append(observation.depth),
            fuse_views=lambda predictions, relative_to: [],
            close=lambda: None,
        )

    def check_data(self, dataset):
        pass

    def compute_training_group_mask(self, dataset):
        return np.zeros(dataset.group_count, bool)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """One rendered image with depth. Its BOP export, with the sensor's depth, is the sibling directory `bop`."""
    directory = tmp_path_factory.mktemp("depth_input")
    scene = {
        "camera": {"pose": {"position": [0, -0.3, 0.4], "look_at": [0, 0, 0]}, "depth_sensor": {"noise": 0.01}},
        "parts": {"peg": {"mesh": "builtin:peg", "rest": "upright", "area": [0.1, 0.1]}},
        "transform_sets": {"views": {"only": {"peg": {"by": {}}}}},
        "clutter": {"count": [0, 0]},
    }
    (directory / "scene.yaml").write_text(json.dumps(scene))
    generate(directory / "scene.yaml", 1, directory / "data", renderer="raster", size=(64, 48), depth=True, workers=0)
    export_bop(directory / "data", directory / "bop", split="test", sensor_depth=True)
    return directory / "data"


@pytest.fixture
def model(data_directory):
    return DepthRecordingModel(data_directory)


@pytest.fixture
def sample(data_directory):
    return Dataset(data_directory)[0]


@pytest.mark.parametrize("source_name", ["data", "bop"])
@pytest.mark.parametrize("command", ["estimate", "evaluate"])
def test_command_passes_sensor_depth_unless_disabled(model, sample, data_directory, tmp_path, source_name, command):
    source = data_directory.with_name(source_name)
    for no_depth in (False, True):
        if command == "estimate":
            estimate_dataset(model, source, no_depth=no_depth)
        else:
            evaluate([model], source, tmp_path, tolerance_mm=5, no_depth=no_depth)

    depth, disabled_depth = model.depths
    assert np.abs(depth - sample.sensor_depth).max() < 1e-4 < np.abs(depth - sample.depth).mean()
    assert disabled_depth is None


def test_pseudo_labeler_passes_depth_unless_disabled(model, sample):
    for no_depth in (False, True):
        assert not list(PseudoLabeler(model, None, no_depth=no_depth).label_group([sample]))
    assert np.array_equal(model.depths[0], sample.sensor_depth)
    assert model.depths[1] is None


@pytest.mark.parametrize("scale_factor", [1000, 0.001])
def test_wrong_bop_depth_scale_is_rejected_unless_depth_is_disabled(
    model, data_directory, tmp_path, monkeypatch, scale_factor
):
    shutil.copytree(data_directory.with_name("bop"), tmp_path / "bop")
    camera_path = tmp_path / "bop/test/000000/scene_camera.json"
    entries = json.loads(camera_path.read_text())
    entries["0"]["depth_scale"] *= scale_factor
    camera_path.write_text(json.dumps(entries))
    with pytest.raises(UserError, match="unit is wrong"):
        estimate_dataset(model, tmp_path / "bop")
    with pytest.raises(UserError, match="unit is wrong"):
        import_bop(tmp_path / "bop", tmp_path / "imported")

    import_bop(tmp_path / "bop", tmp_path / "imported", no_depth=True)
    assert Dataset(tmp_path / "imported")[0].depth is None
    monkeypatch.setattr("activepose.estimation.model.Model", lambda directory, device: model)
    assert CliRunner().invoke(app, ["estimate", "model", str(tmp_path / "bop"), "--no-depth"]).exit_code == 0
    assert model.depths == [None]


@pytest.mark.parametrize("hole_value", [np.nan, np.inf, -np.inf, -1.0])
def test_non_finite_and_negative_values_are_holes(model, sample, hole_value):
    depth = np.where(sample.sensor_depth > 0, sample.sensor_depth, hole_value).astype(float)
    original = depth.copy()
    model.estimate([sample.colour] * 3, [sample.observed] * 3, depths=[depth, None, np.full_like(depth, hole_value)])

    assert model.depths[0].dtype == np.float32
    assert np.array_equal(model.depths[0], sample.sensor_depth)
    assert model.depths[1:] == [None, None]
    assert np.array_equal(depth, original, equal_nan=True)


@pytest.mark.parametrize(
    ("convert_depth", "message"),
    [
        (lambda depth: [depth * 1000], "unit is wrong"),
        (lambda depth: [depth / 1000], "unit is wrong"),
        (lambda depth: [(depth * 1000).astype(np.uint16)], "uint16 and no scale"),
        (lambda depth: [(depth * 100).astype(np.uint8)], "8-bit"),
        (lambda depth: [np.dstack([depth] * 3)], "colorized"),
        (lambda depth: [depth.T], "48x64 .* not aligned"),
        (lambda depth: [depth, depth], "same length"),
    ],
)
def test_invalid_depth_never_reaches_the_estimator(model, sample, convert_depth, message):
    with pytest.raises(UserError, match=message):
        model.estimate_all([sample.colour], [sample.observed], depths=convert_depth(sample.sensor_depth))
    assert not model.depths
