import numpy as np
import pytest
import trimesh

from activepose.capture.cell import load_cell
from activepose.errors import UserError
from activepose.pipelines.add_grasps import add_grasps

HALF_SIZES = np.array([0.02, 0.015, 0.01])
CELL_TEXT = """
camera: {pose: {position: [0, 0, 0.4], rpy_deg: [180, 0, 0]}}
parts:
  block v1.2: {mesh: block.stl, units: m, symmetries: {}}  # A comment.
transform_sets: {views: {top: {}}}
cell:
  table: {}
  gripper: GRIPPER
"""


@pytest.fixture
def write_cell(tmp_path):
    def write(gripper):
        trimesh.creation.box(2 * HALF_SIZES).export(tmp_path / "block.stl")
        path = tmp_path / "cell.yaml"
        path.write_text(CELL_TEXT.replace("GRIPPER", gripper))
        return path

    return write


def test_cup_is_placed_inside_every_face(write_cell):
    path = write_cell("{cylinders: [{diameter: 0.01, z: [-0.1, 0]}]}")
    grasp_counts = add_grasps(path)
    grasps = load_cell(path).spec.grasp_frames["block v1.2"]
    assert grasp_counts == {"block v1.2": len(grasps)}
    poses = np.array([grasp.to_matrix() for grasp in grasps])
    normals = -poses[:, :3, 2].round(4)
    assert len(np.unique(normals, axis=0)) == 6
    assert (poses[:, :3, 3] * normals).sum(axis=1) == pytest.approx(np.abs(normals) @ HALF_SIZES, abs=1e-5)
    assert (HALF_SIZES - np.abs(poses[:, :3, 3]))[normals == 0].min() > 0.004
    text = path.read_text()
    assert "# A comment." in text and text.count("\n    - {position") == len(grasps)
    with pytest.raises(UserError, match="every loose part has an entry"):
        add_grasps(path)
    assert path.read_text() == text


def test_cup_keeps_its_distance_from_a_step(write_cell):
    path = write_cell("{cylinders: [{diameter: 0.006, z: [-0.1, 0]}]}")
    step = trimesh.creation.box(bounds=[(0, -0.015, 0.01), (0.02, 0.015, 0.03)])
    (trimesh.creation.box(2 * HALF_SIZES) + step).export(path.with_name("block.stl"))
    add_grasps(path)
    positions = np.array([grasp.position for grasp in load_cell(path).spec.grasp_frames["block v1.2"]])
    on_tread = np.isclose(positions[:, 2], 0.01, atol=1e-5) & (np.abs(positions[:, 1]) < 0.014)
    assert on_tread.any() and positions[on_tread, 0].max() < -0.0049


def test_fingers_close_only_across_sides_that_fit(write_cell):
    path = write_cell("{fingers: {width: 0.01, thickness: 0.004, z: [-0.08, 0.003], opening: 0.03}}")
    add_grasps(path)
    cell = load_cell(path)
    for grasp in cell.spec.grasp_frames["block v1.2"]:
        assert (abs(grasp.to_matrix()[2, 1]), grasp.position[2], grasp.opening) == pytest.approx((1, 0, 0.028))
    assert cell.pick_planner.shapes.keys() == {"block v1.2"}


@pytest.mark.parametrize(
    ("gripper", "expected_message"),
    [
        ("{cylinders: [{diameter: 0.05, z: [-0.1, 0]}]}", "Use a smaller cup"),
        ("{boxes: [{x: [0, 0.01], y: [0, 0.01], z: [-0.1, 0]}]}", "no suction cup"),
        ("null", r"cell\.gripper: missing"),
    ],
)
def test_unsuitable_gripper_leaves_the_file_unchanged(write_cell, gripper, expected_message):
    path = write_cell(gripper)
    text = path.read_text()
    with pytest.raises(UserError, match=expected_message):
        add_grasps(path)
    assert path.read_text() == text
