"""Picks in the simulated cell. A fake model reports the true poses, so these tests cover everything around it."""

import dataclasses
import json

import numpy as np
import pytest
import trimesh

from activepose.capture import hardware
from activepose.capture.bin_picker import open_bin_picker
from activepose.capture.cell_editing import edit_cell
from activepose.capture.simulation.bin import SimulatedBin
from activepose.capture.simulation.hardware import SimulatedCell
from activepose.capture.viewing import open_platform
from activepose.errors import JobError, UserError
from activepose.estimation.estimate import Estimate
from activepose.estimation.methods import ESTIMATOR_CLASSES
from activepose.estimation.model import Model
from activepose.geometry.poses import invert_pose, make_pose
from activepose.pipelines.capture import capture, open_pose_printer
from activepose.pipelines.init import init_scene
from activepose.pipelines.perceive import perceive
from activepose.planning.belief.occupancy_grid import OccupancyGrid
from activepose.planning.kinds import Kind
from activepose.planning.stereo import FREE, build_measured_depth
from activepose.scenes.cell_schema import SimulationSpec
from activepose.scenes.fields import Intrinsics, PoseSpec

HAND_EYE = PoseSpec(position=(0.05, -0.03, 0.04), rpy_deg=(2, -3, 90))
CELL_SECTION = {
    "robot": {"kind": "simulated"},
    "camera": {"kind": "simulated"},
    "table": SimulationSpec().table,
    "hand_eye": HAND_EYE,
    "workspace": {"low": [-0.5, -1.2, 0], "high": [1.6, 1, 1.5]},
    "perception": {"draws": 3},
}
FACE_CENTERS = [*np.diag([0.02, 0.015, 0.01]).tolist(), *np.diag([-0.02, -0.015, -0.01]).tolist()]
PICKING = {
    "cell.gripper": {"cylinders": [{"diameter": 0.008, "z": [-0.1, 0]}]},
    "cell.grasp_frames.block": [{"position": center, "look_at": [0, 0, 0]} for center in FACE_CENTERS],
}


class FakeModel(Model):
    """Reports every part of the newest simulated cell, as ambiguous until it has `min_view_count` views."""

    def __init__(self, cell, worlds, min_view_count=1):
        self.scene = cell.scene
        self.capabilities = ESTIMATOR_CLASSES["dense"].capabilities
        self.worlds = worlds
        self.min_view_count = min_view_count

    def check_scene(self, data_scene, source):
        pass

    def predict_view(self, observation):
        return observation

    def fuse_views(self, view_predictions, relative_to=None):
        verdict = "accepted" if len(view_predictions) >= self.min_view_count else "ambiguous"
        return [
            Estimate(part=item.mesh, reference="table", frame_from_part=pose, verdict=verdict)
            for item, pose in self.worlds[-1].bodies
        ]


@pytest.fixture(scope="module")
def scene_texts(tmp_path_factory):
    """The default `bin` and `tabletop` scenes of a 40 x 30 x 20 mm block."""
    directory = tmp_path_factory.mktemp("scenes")
    trimesh.creation.box((40, 30, 20)).export(directory / "block.stl")
    texts = {}
    for name in ("bin", "tabletop"):
        init_scene([directory / "block.stl"], name, directory / f"{name}.yaml", units="mm")
        texts[name] = (directory / f"{name}.yaml").read_text().replace("block.stl", str(directory / "block.stl"))
    return texts


@pytest.fixture
def make_cell(scene_texts, tmp_path):
    def make(scene="bin", **changes):
        path = tmp_path / "cell.yaml"
        path.write_text(scene_texts[scene])
        intrinsics = Intrinsics(width=320, height=240, fx=300, fy=300, cx=161, cy=118, distortion=(-0.1, 0, 0, 0))
        settings = {
            "camera.intrinsics": intrinsics,
            "camera.uncertainty": {"position": 0.0003},
            "parts.block.count": [3, 3],
            "parts.block.finish": "plastic",
            "lights.ambient_occlusion": False,
            "cell": CELL_SECTION,
        }
        return edit_cell(path, settings | changes)

    return make


@pytest.fixture
def worlds(monkeypatch):
    """Every simulated cell that is opened."""
    opened = []

    class RecordedCell(SimulatedCell):
        def __init__(self, cell):
            super().__init__(cell)
            opened.append(self)

    monkeypatch.setattr(hardware, "_open_camera", RecordedCell)
    return opened


def test_bin_is_emptied_with_evidence(make_cell, worlds):
    cell = make_cell(**PICKING)
    with open_bin_picker(cell, FakeModel(cell, worlds), yes=True) as picker:
        pile = SimulatedBin(picker.hardware.camera)
        pick_count = 0
        while pick := picker.find_picks().best:
            assert not any(step.pick_list.picks for step in picker.steps[:-1])
            assert pile.execute_pick(pick)
            pick_count += 1
        assert (pick_count, pile.parts, picker.pick_list.status) == (3, [], "empty")


def test_part_falls_when_its_support_is_removed(make_cell, worlds):
    cell = make_cell(**{"parts.block.count": [2, 2]})
    with open_platform(cell, yes=True) as platform:
        world = platform.hardware.camera
        pile = SimulatedBin(world)
        floor_height = cell.scene.container.interior.floor_height
        items = list(world.build_frame(cell.camera).items)
        for index in (0, 1):
            pose = make_pose(translation=(0, 0, floor_height + 0.01 + 0.02 * index))
            items[index] = dataclasses.replace(items[index], world_from_mesh=pose)
        world.replace_items(tuple(items))
        pile.remove_part(0)
        (part,) = pile.parts
        assert part.world_from_mesh[2, 3] == pytest.approx(floor_height + 0.01, abs=0.001)


def test_perceive_takes_views_until_a_pick_is_sure(make_cell, worlds, tmp_path):
    cell = make_cell(**PICKING)
    results = perceive(cell, tmp_path / "run", model=FakeModel(cell, worlds, min_view_count=2), yes=True)
    assert (results["status"], results["pick_status"], len(set(results["views"]))) == ("done", "pickable", 2)
    assert json.loads((tmp_path / "run" / "results.json").read_text()) == results
    assert "its pose was not accepted" in (tmp_path / "run" / "report.html").read_text()
    with pytest.raises(UserError, match=r"Set cell\.picking\.tolerance"):
        perceive(cell, tmp_path / "other", model=FakeModel(cell, worlds), tolerance_mm=1.0, yes=True)


def test_search_without_depth_ends_after_one_view(make_cell, worlds, tmp_path):
    cell = make_cell(**PICKING | {"cell.camera.depth": False})
    results = perceive(cell, tmp_path / "run", model=FakeModel(cell, worlds), yes=True)
    assert (results["status"], results["picks"], len(results["views"])) == ("failed", [], 1)
    assert "No view has depth" in results["reason"]


def test_camera_fault_stops_the_arm_and_closes_the_picker(make_cell, worlds):
    cell = make_cell(**PICKING)
    with open_bin_picker(cell, FakeModel(cell, worlds), yes=True) as picker:
        stops = []
        picker.hardware.robot.stop = lambda: stops.append(True)

        def fail(base_from_flange):
            raise JobError("The camera was unplugged.")

        picker.hardware.camera.capture_frame = fail
        with pytest.raises(JobError, match="unplugged"):
            picker.find_picks()
        assert stops
        with pytest.raises(JobError, match="ended in a fault"):
            picker.find_picks()


def test_arm_inside_the_pile_is_not_moved(make_cell, worlds):
    cell = make_cell(**PICKING)
    with open_bin_picker(cell, FakeModel(cell, worlds), yes=True) as picker:
        robot = picker.hardware.robot
        low_pose = cell.base_from_table @ PoseSpec(position=(0, 0, 0.04), rpy_deg=(180, 0, 0)).to_matrix()
        robot.move_to(low_pose)
        assert (picker.find_picks().status, picker.reason) == ("unknown", "No viewpoint can be reached.")
        assert robot.pose() is low_pose


@pytest.mark.parametrize("as_json", [False, True])
def test_capture_prints_picks(make_cell, worlds, tmp_path, capsys, as_json):
    view = {"camera": {"to": {"position": [0, -0.02, 0.4], "look_at": [0, 0, 0]}}}
    cell = make_cell(**PICKING | {"transform_sets": {"views": {"top": view}}})
    with open_pose_printer(as_json, "kuka") as print_group:
        result = capture(cell, tmp_path / "data", model=FakeModel(cell, worlds), yes=True, on_group=print_group)
    output = capsys.readouterr().out
    assert result.rejected_group_count == 0
    if not as_json:
        assert "group 0: pick 1: block" in output
        return
    (group,) = json.loads(output)["groups"]
    assert {entry["instance"] for entry in group["picks"] + group["unpickable"]} == set(range(len(group["poses"])))
    pick = group["picks"][0]
    _, true_pose = worlds[-1].bodies[pick["instance"]]
    assert np.allclose(pick["base_from_grasp"], cell.base_from_table @ true_pose @ pick["part_from_grasp"])


@pytest.mark.parametrize("scene", ["bin", "tabletop"])
def test_default_scene_has_safe_viewpoints(make_cell, scene):
    cell = make_cell(scene)
    grid = OccupancyGrid(cell.scene, [Kind(cell.scene.parts["block"])])
    with open_platform(cell, yes=True) as platform:
        names = platform.reachable(grid.get_obstacle_cylinders())
        assert len(names) >= 3
        for name in names[:3]:
            platform.go(name)
            tool_height = (invert_pose(cell.base_from_table) @ platform.hardware.robot.pose())[2, 3]
            assert tool_height > cell.scene.max_pile_height + cell.spec.perception.clearance
            x, y = cell.camera.project(invert_pose(platform.viewpoints[name])[:3, 3])
            assert 40 < x < 280 and 30 < y < 210


def test_measured_depth_frees_space_and_exploration_covers_the_pile(make_cell):
    cell = make_cell()
    grid = OccupancyGrid(cell.scene, [Kind(cell.scene.parts["block"])])
    heights = np.unique(grid.candidate_positions[:, 2])
    assert heights[0] < 0.025 and heights[-1] > cell.scene.container.interior.rim_height - 0.01
    assert grid.compute_undiscovered_probabilities([]).sum() == pytest.approx(1)
    with open_platform(cell, yes=True) as platform:
        platform.go(platform.reachable(grid.get_obstacle_cylinders())[0])
        depth = build_measured_depth(platform.look(), cell.scene)
    assert depth.classify_points(np.array([[0, 0, 0.07]]), 0.001) == FREE
    grid.integrate_depth(depth)
    assert grid.compute_undiscovered_probabilities([]).sum() < 0.5
