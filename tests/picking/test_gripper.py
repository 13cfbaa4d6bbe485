import igl
import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from activepose.geometry.mesh.solids import concatenate_meshes, make_box, revolve_profile
from activepose.geometry.poses import make_pose, transform_points
from activepose.picking.gripper import Gripper
from activepose.picking.mesh_prisms import enclose_mesh
from activepose.picking.point_clouds import PointCloud
from activepose.picking.prisms import Prism, compute_union_distances

BOX_RANGES = ((0.01, 0.03), (-0.02, 0.01), (-0.05, -0.01))
BOX = Prism.from_ranges(*BOX_RANGES)
CYLINDER = Prism(center=(0, 0), half_extents=(0, 0), radius=0.01, z_range=(-0.04, 0))
MESHES = {BOX: make_box(*BOX_RANGES), CYLINDER: revolve_profile([(0.01, -0.04), (0.01, 0)], 256)}


@pytest.mark.parametrize("prism", [BOX, CYLINDER])
def test_distance_matches_that_of_the_mesh(prism):
    points = np.random.default_rng(0).uniform(-0.06, 0.04, (500, 3))
    mesh = MESHES[prism]
    expected = igl.signed_distance(points, mesh.vertices, mesh.faces.astype(np.int64))[0]
    assert prism.compute_distances(points) == pytest.approx(expected, abs=1e-5)


def test_lowest_offset_matches_the_mesh_vertices():
    directions = Rotation.random(20, rng=0).apply([0, 0, 1])
    expected = (concatenate_meshes(*MESHES.values()).vertices @ directions.T).min(axis=0)
    assert Gripper(prisms=(BOX, CYLINDER)).compute_lowest_offsets(directions) == pytest.approx(expected, abs=1e-5)


def test_swept_samples_leave_no_gap_on_the_gripper():
    samples = Gripper(prisms=(BOX, CYLINDER)).sample_swept_surface(height=0.1, max_tilt=1.0, spacing=0.002)
    _, points = concatenate_meshes(*MESHES.values()).sample_surface(2000, np.random.default_rng(0))
    is_trailing_face = np.isclose(points[:, 2:], (-0.05, -0.04)).any(axis=1)
    assert KDTree(samples).query(points[~is_trailing_face])[0].max() < 0.002 * 0.75
    assert samples[:, 2].min() < -0.1 / np.cos(1.0)


def test_block_culling_finds_the_same_points_as_brute_force():
    rng = np.random.default_rng(0)
    cloud = PointCloud(rng.uniform(-0.1, 0.1, (20_000, 3)), block_size=0.02)
    pose = make_pose(Rotation.random(rng=rng).as_matrix(), (0.01, -0.02, 0.03))
    indices, _ = cloud.find_nearby_points([BOX, CYLINDER], pose, 0.01)
    distances = compute_union_distances([BOX, CYLINDER], transform_points(np.linalg.inv(pose), cloud.points))
    assert sorted(indices) == np.flatnonzero(distances < 0.01).tolist()


def test_mesh_is_enclosed_with_room_between_its_fingers():
    mesh = concatenate_meshes(
        revolve_profile([(0.04, -0.12), (0.03, -0.05)], 32),
        make_box((-0.005, 0.005), (0.02, 0.025), (-0.05, 0.005)),
        make_box((-0.005, 0.005), (-0.025, -0.02), (-0.05, 0.005)),
    )
    prisms = enclose_mesh(mesh)
    _, points = mesh.sample_surface(2000, np.random.default_rng(0))
    assert compute_union_distances(prisms, points).max() < 1e-9
    free_points = np.array([(0, 0.018, 0), (0, 0, -0.048), (0, 0, 0), (0.035, 0.035, -0.1)])
    assert compute_union_distances(prisms, free_points).min() > 0
    assert len(prisms) < 12
