"""`estimate` on image files, and `Model.estimate_poses`, with a stored dense model."""

import json
import lzma
import os
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from activepose import Model, UserError, estimate_dataset, estimate_images, export_bop
from activepose.capture.calibration.hand_eye_files import read_hand_eye, write_hand_eye
from activepose.capture.notations import NOTATIONS
from activepose.dataset.view_source import BopDirectory
from activepose.geometry.poses import invert_pose
from activepose.pipelines.camera_pose_files import read_camera_poses
from activepose.pipelines.cli import app
from activepose.pipelines.overlay import ACCEPTED_COLOR
from activepose.pipelines.pose_results import serialize_results
from activepose.scenes.fields import Noise

RELEASE_DIRECTORY = Path(__file__).parents[1] / "released/fixtures/291ad9b"
HAND_EYE_PATH = RELEASE_DIRECTORY / "cell/hand_eye.yaml"
IMAGE_NAMES = ["view0.png", "view1.png", "view2.png"]


def write_pose_file(path, poses, image_names):
    rows = [",".join([name, *map(repr, pose.ravel().tolist())]) for name, pose in zip(image_names, poses, strict=True)]
    Path(path).write_text("\n".join([",".join(["image", *NOTATIONS["matrix"].columns]), *rows]))


def run_estimate(*arguments):
    return CliRunner().invoke(app, ["estimate", "model", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    """The first group of `bop`. The working directory also has it as image files, `camera.json` and `poses.csv`."""
    with chdir(tmp_path_factory.mktemp("images")):
        for path in list(shutil.copytree(RELEASE_DIRECTORY / "models/dense", Path("model")).glob("*.xz")):
            path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        export_bop(RELEASE_DIRECTORY / "datasets/test_split", Path("bop"))
        shutil.rmtree("bop/test/000001")
        (group,) = BopDirectory(Path("bop").absolute(), 3).groups
        for name, view in zip(IMAGE_NAMES, group, strict=True):
            Image.fromarray(view.colour).save(name)
        shutil.copy("view0.png", "other.png")
        camera = group[0].observed.camera
        Path("camera.json").write_text(json.dumps({"K": camera.K.tolist(), "resolution": camera.size}))
        write_pose_file("poses.csv", [view.observed.world_from_camera for view in group][::-1], IMAGE_NAMES[::-1])
        yield group


@pytest.fixture(scope="module")
def model(views):
    with Model("model") as loaded_model:
        yield loaded_model


def test_one_image_gives_equal_results_as_a_file_in_bop_and_as_an_array(model, views):
    (group_pose, *_) = estimate_dataset(model, "bop")
    expected = json.loads(json.dumps(serialize_results(model, [group_pose])))
    document = json.loads(run_estimate("view0.png", "--camera", "camera.json", "--json"))
    document["groups"][0]["seconds"] = group_pose.seconds
    assert group_pose.instances
    assert document == expected

    world_from_camera = views[0].observed.world_from_camera
    K = views[0].observed.camera.K.tolist()
    pose, *_ = model.estimate_poses(views[0].colour, K)
    assert np.array_equal(pose.camera_from_part, group_pose.instances[0].camera_from_part[0])
    assert (pose.part, pose.verdict) == ("bracket", group_pose.instances[0].verdict)
    world_pose, *_ = model.estimate_poses(views[0].colour, K, camera_pose=world_from_camera)
    assert world_pose.world_from_part == pytest.approx(world_from_camera @ pose.camera_from_part, abs=1e-3)
    assert world_pose.to_values("kuka")[:3] == pytest.approx(1000 * world_pose.world_from_part[:3, 3])
    assert world_pose.to_values("quat-xyzw")[:3] == pytest.approx(world_pose.world_from_part[:3, 3])
    assert NOTATIONS["fanuc"].parse(pose.to_text("FANUC")) == pytest.approx(pose.camera_from_part, abs=1e-5)
    with pytest.raises(UserError, match="notation must be one of ur, "):
        pose.to_text("yaskawa")


def test_group_of_files_matches_bop_and_is_printed_and_drawn(model, views):
    (group_pose,) = estimate_dataset(model, "bop", 3)
    options = "--camera", "camera.json", "--poses", "poses.csv", "--units", "m", "--overlay", "sheet.png"
    _, _, row, *_ = run_estimate(*IMAGE_NAMES, *options).splitlines()
    number, part, verdict, _, *values = row.split()
    assert (number, part, verdict) == ("1", "bracket", "accepted")
    assert NOTATIONS["rotvec"].pose(values, "mm") == pytest.approx(group_pose.world_from_part, abs=2e-4)
    height, width, _ = views[0].colour.shape
    with Image.open("sheet.png") as sheet:
        assert sheet.size == (3 * width, height)
        tiles = np.split(np.asarray(sheet, int), 3, axis=1)
    assert all((np.abs(tile - ACCEPTED_COLOR).max(axis=2) < 60).sum() > 20 for tile in tiles)


def test_dataset_overlays_are_written_to_a_directory_and_can_be_replaced(views):
    for _ in range(2):
        run_estimate(RELEASE_DIRECTORY / "datasets/test_split", "--views", 1, "--overlay", "overlays")
    assert sorted(path.name for path in Path("overlays").iterdir()) == ["000000_0.jpg", "000001_0.jpg"]


def test_command_imports_neither_training_nor_cluster_libraries(cli, views):
    arguments = "estimate", "model", "view0.png", "--camera", "camera.json", "--overlay", "single.jpg"
    result = cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0, result.stderr
    imported_names = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "onnxruntime" in imported_names
    assert not imported_names & {"torch", "ray", "matplotlib", "scipy.stats", "scipy.optimize"}


def test_flange_poses_are_composed_with_the_hand_eye_calibration(views):
    expected = np.array([view.observed.world_from_camera for view in views])
    camera_from_flange = invert_pose(read_hand_eye(HAND_EYE_PATH).mount_from_camera)
    write_pose_file("flange.csv", expected @ camera_from_flange, [f"elsewhere/{name}" for name in IMAGE_NAMES])
    poses, _ = read_camera_poses(Path("flange.csv"), list(map(Path, IMAGE_NAMES[1:])), None, "m", HAND_EYE_PATH)
    assert np.array(poses) == pytest.approx(expected[1:], abs=1e-6)


@pytest.mark.parametrize("view_count", [1, 3])
def test_covariance_and_verdict_include_the_hand_eye_uncertainty(model, views, view_count):
    uncertainty = Noise(position=0.03, angle_deg=1.0)
    calibration = replace(read_hand_eye(HAND_EYE_PATH), mount_from_camera=np.eye(4), uncertainty=uncertainty)
    write_hand_eye("uncertain.yaml", calibration)
    options = {"poses_path": Path("poses.csv"), "units": "m", "hand_eye_path": Path("uncertain.yaml")}
    results = estimate_images(model, list(map(Path, IMAGE_NAMES[:view_count])), Path("camera.json"), **options)
    estimate = results.group_pose.instances[0].estimate
    assert np.sqrt(np.linalg.eigvalsh(estimate.covariance[:3, :3])[-1]) > 0.9 * uncertainty.sigma[0]
    assert not estimate.accepted


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.png", "missing.png: no such file"),
        ("view0.png", "needs --camera"),
        ("view0.png view1.png --camera camera.json", "needs a pose file"),
        ("view0.png view0.png --camera camera.json --poses poses.csv --units m", "match the same row"),
        ("other.png --camera camera.json --poses poses.csv --units m", "0 rows name the image other.png"),
        ("view0.png --camera camera.json --depth a.png --depth b.png", "one depth file for each image"),
        ("view0.png --camera camera.json --views 2", "--views applies to a dataset"),
        ("bop --camera camera.json", "--camera applies to image files"),
        ("view0.png --camera camera.json --overlay bop/../view0.png", "is an input"),
        ("view0.png --camera camera.json --overlay view1.png", "is not an overlay"),
        ("view0.png --camera camera.json --overlay camera.json", "must be a .png or .jpg file"),
        ("view0.png --camera camera.json --overlay out.tif", "must be a .png or .jpg file"),
    ],
)
def test_invalid_command_is_reported_and_changes_no_file(model, monkeypatch, arguments, message):
    monkeypatch.setattr("activepose.estimation.model.Model", lambda directory, device: model)
    monkeypatch.setattr(model, "close", lambda: None)
    contents = {path: path.read_bytes() for path in Path().glob("*.*")}
    with pytest.raises(UserError, match=message):
        run_estimate(*arguments.split())
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == contents
