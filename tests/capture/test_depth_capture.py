"""Depth from user-defined drivers, the simulated camera and `import-photos`, and its storage."""

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from activepose.capture.cameras import CameraFrame, Device
from activepose.capture.importing import import_photos
from activepose.capture.session import open_cell
from activepose.dataset.bop_export import export_bop
from activepose.dataset.reader import Dataset
from activepose.errors import UserError
from activepose.geometry.depth_images import DepthImage
from activepose.pipelines.cli import app

SHAPE = (240, 320)
LEVELS = np.random.default_rng(0).integers(4000, 9000, SHAPE, np.uint16)
IDEAL_SENSOR = {"noise": 0, "quantization": 0, "edge_dropout": 0, "dark_dropout": 0, "specular_dropout": 0}


class RgbdCamera(Device):
    """Writes the frame number into the first pixel of two reused buffers."""

    def __init__(self, make_depth=lambda levels: DepthImage(levels, 0.0001)):
        self._make_depth = make_depth
        self._rgb = np.zeros((*SHAPE, 3), np.uint8)
        self._levels = LEVELS.copy()

    def picture(self):
        return self.capture_frame().rgb

    def capture_frame(self, base_from_flange=None):
        self._rgb[0, 0] += 1
        self._levels[0, 0] = self._rgb[0, 0, 0]
        return CameraFrame(self._rgb, self._make_depth(self._levels))


def capture_views(cell_path, output_directory=None, camera=None):
    """Capture one group with the simulated robot. `camera` replaces the simulated camera's frames."""
    with open_cell(cell_path, output_directory) as session:
        if camera is not None:
            session.hardware.camera.capture_frame = camera.capture_frame
        return session.capture().views


def test_driver_depth_is_stored_losslessly_with_its_color_frame(write_cell_file, tmp_path):
    views = capture_views(write_cell_file(), tmp_path / "data", RgbdCamera())

    samples = list(Dataset(tmp_path / "data"))
    assert len({sample.colour[0, 0, 0] for sample in samples}) == 3
    for sample, view in zip(samples, views, strict=True):
        assert sample.measured_depth.scale == 0.0001
        assert sample.measured_depth.values.dtype == np.uint16
        assert sample.measured_depth.values[0, 0] == sample.colour[0, 0, 0]
        assert np.array_equal(sample.measured_depth.values[1:], LEVELS[1:])
        assert np.allclose(view.depth[1:], LEVELS[1:] / 10_000)
        assert np.array_equal(sample.sensor_depth, view.depth)


@pytest.mark.parametrize(
    ("make_depth", "message"),
    [
        (DepthImage, "no scale"),
        (lambda levels: DepthImage(levels / 10), "unit is wrong"),
        (lambda levels: DepthImage(levels[::2, ::2], 0.0001), "160x120 .* not aligned"),
        (lambda levels: levels / 10_000, "must be a DepthImage"),
    ],
)
def test_invalid_driver_depth_is_rejected(write_cell_file, make_depth, message):
    with pytest.raises(UserError, match=message):
        capture_views(write_cell_file(), camera=RgbdCamera(make_depth))


def test_depth_can_be_disabled_in_the_cell_file(write_cell_file):
    views = capture_views(write_cell_file(**{"cell.camera.depth": False}), camera=RgbdCamera())
    assert [view.depth for view in views] == [None] * 3


def test_simulated_depth_has_the_lens_distortion_and_exports_without_it(write_cell_file, tmp_path):
    changes = {
        "camera.depth_sensor": IDEAL_SENSOR,
        "clutter.count": [0, 0],
        "table": {"size": [10, 10]},
        "cell.simulation.noise": {"position": 0, "angle_deg": 0},
    }
    view = capture_views(write_cell_file(**changes), tmp_path / "data")[0]
    export_bop(tmp_path / "data", tmp_path / "bop", split="test")

    camera = view.observed.camera
    exported_depth = cv2.imread(str(tmp_path / "bop/test/000000/depth/000000.png"), cv2.IMREAD_UNCHANGED) / 10_000
    pixels = np.indices(camera.size, float).T.reshape(-1, 2)
    for depth, distortion in ((view.depth, np.array(camera.distortion)), (exported_depth, None)):
        rays = cv2.undistortPoints(pixels[:, None], camera.K, distortion)[:, 0]
        points = np.column_stack([rays, np.ones(len(rays))]) * depth.reshape(-1, 1)
        heights = points @ view.observed.world_from_camera[2, :3] + view.observed.world_from_camera[2, 3]
        assert (depth > 0).mean() > 0.5
        assert np.quantile(np.abs(heights[depth.ravel() > 0]), 0.8) < 0.001  # Most pixels show the table.


@pytest.fixture
def write_pose_file(tmp_path):
    """Writes a pose file of two rows, with `depth_cell` in the first row's depth column."""
    cv2.imwrite(str(tmp_path / "color.png"), np.full((*SHAPE, 3), 90, np.uint8))
    cv2.imwrite(str(tmp_path / "depth.png"), LEVELS)

    def write(header="image,depth", depth_cell="depth.png"):
        pose = "0.5,0,0.4,3.1,0,0"
        (tmp_path / "poses.csv").write_text(
            f"{header},x,y,z,rx,ry,rz\ncolor.png,{depth_cell},{pose}\ncolor.png,,{pose}"
        )
        return tmp_path / "poses.csv"

    return write


@pytest.mark.parametrize("header", ["image,depth", "RGB,Depth File"])
def test_import_photos_stores_the_depth_column(write_cell_file, write_pose_file, tmp_path, header):
    arguments = [write_pose_file(header), "--cell", write_cell_file(), "-o", tmp_path / "data", "--views", 2]
    result = CliRunner().invoke(app, ["import-photos", *map(str, arguments), "--depth-scale", "0.0001"])

    assert result.exit_code == 0, result.exception
    with_depth, without_depth = Dataset(tmp_path / "data")
    assert np.array_equal(with_depth.measured_depth.values, LEVELS)
    assert np.allclose(with_depth.sensor_depth, LEVELS / 10_000)
    assert without_depth.sensor_depth is None


@pytest.mark.parametrize(
    ("depth_cell", "depth_scale", "message"),
    [
        ("depth.png", None, r"depth\.png: .*no scale"),
        ("depth.png", 1.0, r"depth\.png: .*unit is wrong"),
        ("color.png", 0.001, r"color\.png: .*8-bit"),
        ("absent.png", 0.001, r"absent\.png .*No such file"),
        ("0.25", 0.001, "names no depth image"),
    ],
)
def test_import_photos_rejects_invalid_depth(
    write_cell_file, write_pose_file, tmp_path, depth_cell, depth_scale, message
):
    arguments = (write_pose_file(depth_cell=depth_cell), write_cell_file(), tmp_path / "data")
    with pytest.raises(UserError, match=message):
        import_photos(*arguments, views=2, depth_scale=depth_scale)
    assert not (tmp_path / "data").exists()
    assert import_photos(*arguments, views=2, no_depth=True) == 2
