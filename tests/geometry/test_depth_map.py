import numpy as np
import pytest

from activepose.geometry.cameras import Camera
from activepose.geometry.depth_map import DepthMap, compute_depth_normals, fill_holes

CAMERA = Camera(320, 240, 300, 290, 150, 130)
NORMAL = np.array([0.36, -0.48, -0.8])
PLANE_DISTANCE = 0.5


def render_plane():
    return (-PLANE_DISTANCE / (CAMERA.unproject_pixels() @ NORMAL)).astype(np.float32)


def test_resampling_never_interpolates_and_is_zero_outside_the_image():
    depth = np.random.default_rng(0).choice([0.0, 0.5, 2.0], (240, 320)).astype(np.float32)
    depth_map = DepthMap(depth, CAMERA)
    assert set(np.unique(depth_map.resample_depth(CAMERA.resize_to(77, 51)))) == {0.0, 0.5, 2.0}
    assert np.array_equal(depth_map.resample_depth(CAMERA.crop_to(-3, -2, 326, 244)), np.pad(depth, ((2, 2), (3, 3))))


def test_normals_of_a_plane_are_exact_beside_a_step():
    depth = render_plane()
    depth[:, 200:] *= 2
    rows, columns = np.array([[5, 100, 100, 230], [5, 199, 200, 310]])
    normals, is_reliable = compute_depth_normals(depth, CAMERA, rows, columns, 2)
    assert is_reliable.all()
    assert pytest.approx(np.tile(NORMAL, (4, 1)), abs=0.02) == normals.T


def test_isolated_measurement_has_no_reliable_normal():
    depth = np.zeros((240, 320), np.float32)
    depth[9, 9] = 1
    assert not compute_depth_normals(depth, CAMERA, np.array([9]), np.array([9]), 1)[1].any()


def test_small_holes_are_filled_and_large_ones_are_kept():
    depth = np.full((40, 40), 0.7, np.float32)
    depth[5:7, 5:7] = 0
    depth[20:35, 20:35] = 0
    filled = fill_holes(depth)
    assert filled[5, 5] == pytest.approx(0.7)
    assert filled[27, 27] == 0


def test_noise_level_and_support_plane_are_recovered_in_clutter():
    rng = np.random.default_rng(0)
    depth = render_plane()
    depth[40:140, 60:200] -= 0.08
    depth += 0.003 * depth**2 * rng.standard_normal(depth.shape)
    depth[rng.random(depth.shape) < 0.1] = 0
    depth_map = DepthMap(depth, CAMERA)
    assert depth_map.compute_noise_sigma(2.0) == pytest.approx(0.012, rel=0.1)
    assert depth_map.support_plane == pytest.approx([*NORMAL, PLANE_DISTANCE], abs=0.002)


@pytest.mark.parametrize("max_depth", [0.0, 1.0])
def test_empty_or_random_depth_has_no_support_plane(max_depth):
    blocks = np.random.default_rng(0).uniform(0.3 * max_depth, max_depth, (12, 16))
    assert DepthMap(np.kron(blocks, np.ones((20, 20))), CAMERA).support_plane is None
