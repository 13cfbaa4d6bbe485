"""An exported ITDR model in use, and `learn`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from activepose.dataset.reader import Dataset
from activepose.errors import UserError
from activepose.estimation.model import Model
from activepose.generator.run import generate
from activepose.pipelines.learn import learn
from activepose.scenes.loading import BUILTIN_SCENES

pytestmark = pytest.mark.slow

# The exit handler's output would make stdout invalid JSON.
RUN_WITHOUT_TRAINING_PACKAGES = """
import atexit, sys
sys.modules.update(dict.fromkeys(["timm", "ray", "bpy"]))
atexit.register(lambda: "torch" in sys.modules and print("torch"))
import activepose.__main__
"""
TERMINATE_AFTER_ONE_STEP = """
import signal
from activepose.training.module import PoseModule
PoseModule.on_train_batch_end = lambda *_: signal.raise_signal(signal.SIGTERM)
import activepose.__main__
"""


@pytest.fixture(scope="module")
def model_directory(glimpse_trainer, tmp_path_factory):
    """A copy of the model, which therefore cannot depend on its run directory."""
    return shutil.copytree(Path(glimpse_trainer.default_root_dir, "model"), tmp_path_factory.mktemp("copy") / "model")


def test_estimate_requires_no_torch_ray_or_blender(model_directory, dataset_directory):
    arguments = ["estimate", model_directory, dataset_directory, "--views", "1", "--json"]
    command = [sys.executable, "-c", RUN_WITHOUT_TRAINING_PACKAGES, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)


def test_estimate_sends_no_telemetry(run_isolated_cli, model_directory, dataset_directory):
    assert not run_isolated_cli("estimate", model_directory, dataset_directory, "--views", "1")


def test_estimate_accepts_transform_names(model_directory, dataset_directory):
    model = Model(model_directory)
    images = [cv2.resize(view.colour, (640, 480)) for view in Dataset(dataset_directory).group(0)[:2]]
    (estimate,) = model.estimate_all(images, ["front", "near"])  # After six training steps, it is not accepted.
    pose = estimate.frame_from_part
    assert pose[1] == pytest.approx([0, 1, 0, 0], abs=1e-6)  # Between the jaws, and rotated only about their axis.
    with pytest.raises(UserError, match="front, near"):
        model.estimate(images[:1], ["behind"])
    with pytest.raises(UserError, match=r'"front": .*uint8.*\(100, 640, 3\)'):
        model.estimate([images[0][:100]], ["front"])


def test_training_groups_are_recognized_at_another_image_size(model_directory, tmp_path):
    for split in ("train", "test"):
        generate("gripper", 310, tmp_path / split, renderer="raster", size=(128, 96), split=split, workers=0)
    is_training_group = Model(model_directory).compute_training_group_mask(
        Dataset(tmp_path / "train", tmp_path / "test")
    )
    assert np.flatnonzero(~is_training_group).tolist() == [1, 2, 51, 52, *range(60, 124)]


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("mesh: builtin:peg", "mesh: builtin:peg\n    scale: 0.9", "differ in the mesh"),
        ("relative_to: gripper", "relative_to: camera", "labels are relative to"),
        ("[0, 0, 0.22], rpy_deg: [180, 0, 0]", "[0, 0, 0.22], rpy_deg: [180, 0, 25]", "none of the model's transforms"),
        ("mount: fixed", "intrinsics: {width: 640, height: 480, fx: 900, fy: 900, cx: 320, cy: 240}", "less than"),
    ],
)
def test_incompatible_data_gives_an_error_and_no_pose(cli, model_directory, tmp_path, original, replacement, message):
    (tmp_path / "cell.yaml").write_text(BUILTIN_SCENES["gripper"].read_text().replace(original, replacement))
    generate(tmp_path / "cell.yaml", 5, tmp_path / "data", renderer="raster", split="test", workers=0)
    result = cli("estimate", model_directory, tmp_path / "data")
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_corrupt_graph_is_rejected(model_directory, tmp_path):
    graph_path = shutil.copytree(model_directory, tmp_path / "model") / "network.onnx"
    graph_path.write_bytes(graph_path.read_bytes()[:-1])
    with pytest.raises(UserError, match=r"network.onnx is missing or damaged"):
        Model(tmp_path / "model")


@pytest.mark.parametrize("arguments", [{"minutes": 0.5}, {"method": "sparse"}, {"renderer": "cycles"}])
def test_learn_names_the_invalid_parameter(arguments, tmp_path):
    with pytest.raises(UserError, match="must be") as error:
        learn("gripper", tmp_path / "model", **arguments)
    assert error.value.parameters == tuple(arguments)


def test_learn_resumes_after_sigterm_and_deletes_its_work_directory(cli, tmp_path):
    arguments = ["learn", "gripper", "-o", tmp_path / "model", "--minutes", "1"]
    subprocess.run([sys.executable, "-c", TERMINATE_AFTER_ONE_STEP, *arguments], capture_output=True, timeout=300)
    assert (tmp_path / "model.learning/checkpoints/last.ckpt").exists()
    assert not (tmp_path / "model").exists()
    result = cli(*arguments)
    assert result.returncode == 0, result.stderr
    assert "Restored all states" in result.stdout + result.stderr
    assert "Held-out renders" in result.stderr
    metadata = Model(tmp_path / "model").metadata
    assert metadata.steps > 0
    assert metadata.method == "dense"
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
