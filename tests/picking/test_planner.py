import dataclasses
import json

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from activepose.errors import UserError
from activepose.geometry.mesh.solids import make_box
from activepose.geometry.poses import make_pose
from activepose.picking.gripper import load_gripper_body
from activepose.picking.planner import PickPlanner
from activepose.picking.point_clouds import PointCloud
from activepose.scenes.fields import PoseSpec
from activepose.scenes.loading import resolve_scene

FINGERS = {"fingers": {"width": 0.01, "thickness": 0.004, "z": [-0.08, 0.008], "opening": 0.05}}
PINCH = {"block": {"position": [0, 0, 0.01], "rpy_deg": [180, 0, 0], "opening": 0.038}}


def get_reasons(pick_list):
    return {part.instance: part.reason for part in pick_list.unpickable}


def test_pick_is_the_grasp_frame_in_the_base_frame(make_tote):
    tote = make_tote(table={"position": [0.5, 0, 0.1], "rpy_deg": [0, 0, 90]})
    pick_list = tote.plan_picks([tote.place_block(x=0.02)])
    (pick,) = pick_list.picks
    assert (pick_list.status, pick.grasp, pick.covered_fraction) == ("pickable", "top", 0)
    assert pick.base_from_grasp[:3, 3] == pytest.approx([0.5, 0.02, 0.12 + tote.floor_height])
    assert pick.base_from_grasp[:3, 2] == pytest.approx([0, 0, -1])
    assert pick.base_from_approach[:2, 3] == pytest.approx([0.5, 0.02])
    assert pick.base_from_approach[2, 3] > 0.1 + tote.floor_height + 0.05
    assert json.loads(json.dumps(pick_list.to_json()))["picks"][0]["grasp"] == "top"


def test_part_under_another_is_covered(tote):
    pick_list = tote.plan_picks([tote.place_block(), tote.place_block(x=0.022, layer=1)])
    assert [pick.instance for pick in pick_list.picks] == [1]
    assert get_reasons(pick_list) == {0: "covered"}


def test_touching_neighbor_does_not_cover(tote):
    pick_list = tote.plan_picks([tote.place_block(), tote.place_block(x=0.04), tote.place_block(x=0.04, layer=1)])
    assert {pick.instance: pick.covered_fraction for pick in pick_list.picks} == {0: 0, 2: 0}


def test_rank_falls_with_score_cover_and_proximity(tote):
    blocks = [tote.place_block(x=-0.05, score=0.92), tote.place_block(), tote.place_block(x=0.05)]
    assert tote.plan_picks(blocks).picks[-1].instance == 0
    blocks[0] = tote.place_block(x=-0.05)
    lid = make_box((-0.02, -0.012), (-0.015, 0.015), (0.023, 0.03))
    covered = tote.plan_picks(blocks, [lid]).picks[-1]
    assert (covered.instance, covered.covered_fraction) == (1, pytest.approx(0.15, abs=0.09))
    post = make_box((0.045, 0.055), (0.011, 0.013), (0.02, 0.04))
    crowded = tote.plan_picks(blocks, [post]).picks[-1]
    assert (crowded.instance, crowded.clearance) == (2, pytest.approx(0.006, abs=0.0015))


@pytest.mark.parametrize(
    ("fields", "expected_reason"),
    [
        ({"verdict": "ambiguous"}, "rejected"),
        ({"score": 0.6}, "low_score"),
        ({"covariance": 0.003**2 * np.eye(6)}, "imprecise"),
        ({"rpy_deg": (180, 0, 0)}, "tilted"),
    ],
)
def test_unpickable_part_has_a_reason(tote, fields, expected_reason):
    pick_list = tote.plan_picks([tote.place_block(**fields)])
    assert (pick_list.status, get_reasons(pick_list)) == ("unpickable", {0: expected_reason})


def test_tolerance_is_larger_along_the_approach(tote):
    assert tote.plan_picks([tote.place_block(covariance=np.diag([1, 1, 900, 1, 1, 1]) * 1e-8)]).status == "pickable"
    assert tote.plan_picks([tote.place_block(covariance=np.diag([900, 1, 1, 1, 1, 1]) * 1e-8)]).status == "unpickable"


def test_discrete_symmetry_makes_a_flipped_part_pickable(make_tote):
    tote = make_tote(part={"symmetries": {"discrete": [np.diag([1, -1, -1, 1]).ravel().tolist()]}})
    pick = tote.plan_picks([tote.place_block(rpy_deg=(180, 0, 0))]).best
    assert pick.part_from_grasp[:3, 3] == pytest.approx([0, 0, -0.01])
    assert pick.base_from_grasp[2, 3] == pytest.approx(tote.floor_height + 0.02)


def test_round_part_is_grasped_from_above_at_any_roll(make_tote):
    part = {"mesh": "roller.stl", "symmetries": {"continuous": [{"axis": [0, 0, 1]}]}}
    tote = make_tote(part=part, grasp_frames={"block": {"position": [0.01, 0, 0], "look_at": [0, 0, 0]}})
    roller = tote.place_block(rpy_deg=(90, 133, 0))
    axis = np.append(np.zeros(3), roller.frame_from_part[:3, 2])
    # The angle about the axis is unobservable, which must not make the grasp imprecise.
    pick = tote.plan_picks([dataclasses.replace(roller, covariance=roller.covariance + np.outer(axis, axis))]).best
    assert np.trace(pick.covariance) < 1e-6
    assert np.degrees(np.arccos(-pick.base_from_grasp[2, 2])) <= 5


def test_each_of_several_grasps_is_used(make_tote):
    grasps = [{"position": [0, 0, z], "look_at": [0, 0, 0]} for z in (0.01, -0.01)]
    tote = make_tote(grasp_frames={"block": grasps})
    pick_list = tote.plan_picks([tote.place_block(x=-0.03), tote.place_block(x=0.03, rpy_deg=(180, 0, 0))])
    assert {pick.instance: pick.grasp for pick in pick_list.picks} == {0: "0", 1: "1"}
    assert tote.cell.get_body_from_grasp("block")[2, 3] == 0.01


def test_fingers_need_room_beside_the_part(make_tote):
    tote = make_tote(gripper=FINGERS, grasp_frames=PINCH)
    assert tote.plan_picks([tote.place_block()]).best.opening == 0.038
    assert get_reasons(tote.plan_picks([tote.place_block(y=0.043)])) == {0: "container"}
    pair = [tote.place_block(y=-0.017), tote.place_block(y=0.017)]
    assert get_reasons(tote.plan_picks(pair)) == {0: "other_part", 1: "other_part"}
    undetected = tote.cell.pick_planner.plan_picks(pair[:1], [tote.observe(pair)])
    assert (undetected.status, get_reasons(undetected)) == ("unpickable", {0: "unexplained_depth"})


def test_gripper_rotation_turns_a_bracket_away_from_the_wall(make_tote):
    gripper = {
        "cylinders": [{"diameter": 0.01, "z": [-0.1, 0]}],
        "boxes": [{"x": [0, 0.04], "y": [-0.005, 0.005], "z": [-0.03, -0.015]}],
    }
    tote = make_tote(gripper=gripper)
    assert get_reasons(tote.plan_picks([tote.place_block(x=0.055)])) == {0: "container"}
    tote = make_tote(gripper=gripper | {"rotations": 2})
    assert tote.plan_picks([tote.place_block(x=0.055)]).best.base_from_grasp[0, 0] == pytest.approx(-1)


def test_thin_wire_over_the_grasp_blocks_it(tote):
    wire = make_box((-0.08, 0.08), (0.001, 0.0025), (0.045, 0.046))
    assert tote.plan_picks([tote.place_block()], [wire]).status == "unpickable"


def test_wide_depth_hole_is_not_free_but_dropout_is_filled(tote):
    blocks = [tote.place_block()]
    observation = tote.observe(blocks)
    observation.depth[np.random.default_rng(0).random(observation.depth.shape) < 0.3] = 0
    assert tote.cell.pick_planner.plan_picks(blocks, [observation]).status == "pickable"
    observation.depth[72:88, 92:108] = 0
    assert get_reasons(tote.cell.pick_planner.plan_picks(blocks, [observation])) == {0: "unobserved"}


def test_shadow_is_not_free_until_another_view_shows_it(make_tote):
    tote = make_tote(gripper=FINGERS, grasp_frames=PINCH)
    blocks = [tote.place_block()]
    screen = [make_box((-0.03, 0.03), (0.035, 0.037), (0, 0.065))]
    views = [tote.observe(blocks, screen, position=(0, y, 0.36)) for y in (0.18, -0.05)]
    assert get_reasons(tote.cell.pick_planner.plan_picks(blocks, views[:1])) == {0: "unobserved"}
    assert tote.cell.pick_planner.plan_picks(blocks, views).status == "pickable"


def test_space_outside_the_image_is_not_free(tote):
    blocks = [tote.place_block(x=0.04)]
    close_view = tote.observe(blocks, position=(0, 0, 0.2))
    assert get_reasons(tote.cell.pick_planner.plan_picks(blocks, [close_view])) == {0: "unobserved"}


def test_without_depth_only_an_explicit_setting_frees_the_approach(tote, make_tote):
    blocks = [tote.place_block()]
    views = [dataclasses.replace(tote.observe(blocks), depth=None)]
    assert get_reasons(tote.cell.pick_planner.plan_picks(blocks, views)) == {0: "unobserved"}
    planner = make_tote(picking={"free_space": "detected"}).cell.pick_planner
    assert planner.plan_picks(blocks, views).status == "pickable"
    assert planner.plan_picks([tote.place_block(inlier_views=())], views).status == "unpickable"
    assert planner.plan_picks([], views).status == "unknown"


def test_empty_needs_measured_free_space(tote):
    planner = tote.cell.pick_planner
    view = tote.observe([])
    assert planner.plan_picks([], [view]).status == "empty"
    assert planner.plan_picks([], [tote.observe([tote.place_block(x=0.058, y=0.043)])]).status == "unpickable"
    assert planner.plan_picks([], [dataclasses.replace(view, depth=None)]).status == "unknown"
    assert planner.plan_picks([], [tote.observe([], position=(0, 0.25, 0.3))]).status == "unknown"  # A wall's shadow.
    assert planner.plan_picks([], [dataclasses.replace(view, depth=view.depth + 0.025)]).status == "unknown"
    view.depth[60:85, 60:95] = 0  # A black part.
    assert planner.plan_picks([], [view]).status == "unknown"


def test_accepted_pose_in_free_space_is_not_picked(tote):
    pick_list = tote.cell.pick_planner.plan_picks([tote.place_block()], [tote.observe([])])
    assert (pick_list.status, get_reasons(pick_list)) == ("empty", {0: "contradicted"})


def test_gripper_in_its_own_cameras_view_is_no_obstacle(make_tote):
    tool = PoseSpec(position=(0.03, 0, 0.15))
    tote = make_tote(tool=tool.model_dump(), hand_eye={})
    camera_spec = tote.cell.scene.spec.camera.model_copy(update={"mount": "flange"})
    scene = dataclasses.replace(tote.cell.scene, spec=tote.cell.scene.spec.model_copy(update={"camera": camera_spec}))
    blocks = [tote.place_block(x=-0.04)]
    view = tote.observe(blocks)
    x, y, z = (view.observed.world_from_camera @ tool.to_matrix())[:3, 3]
    view = tote.observe(blocks, [make_box((x - 0.004, x + 0.004), (y - 0.004, y + 0.004), (z, z + 0.1))])
    pick = dataclasses.replace(tote.cell, scene=scene).pick_planner.plan_picks(blocks, [view]).best
    assert pick.base_from_approach[2, 3] < 0.1


def test_invalid_observations_are_rejected(tote):
    view = tote.observe([])
    with pytest.raises(UserError, match="unit is wrong"):
        tote.cell.pick_planner.plan_picks([], [dataclasses.replace(view, depth=1000 * view.depth)])
    with pytest.raises(UserError, match="at least one view"):
        tote.cell.pick_planner.plan_picks([], [])


@pytest.mark.parametrize(
    ("cell_section", "expected_message"),
    [
        ({"grasp_frames": {"block": {"position": [0, 0, 0.01]}}}, r"grasp_frames\.block: .* penetrates the part"),
        ({"grasp_frames": {"block": {"position": [0, 0, 0.1], "rpy_deg": [180, 0, 0]}}}, r"90\.0 mm from the part"),
        ({"grasp_frames": {"block": [{"positon": [0, 0, 0]}]}}, 'Did you mean "position"'),
        ({"grasp_frames": {"block": {"positon": [0, 0, 0]}}}, 'Did you mean "position"'),
        ({"grasp_frames": {"block": []}}, "expected 1 to 500 grasp frames"),
        ({"grasp_frames": {"block": [{"name": "1"}, {}]}}, "already in use"),
        ({"grasp_frames": {}}, "missing for every part"),
        ({"grasp_frames": PINCH}, "has no fingers"),
        ({"gripper": FINGERS, "grasp_frames": {"block": {"opening": 0.06}}}, "exceeds cell.gripper.fingers.opening"),
        ({"gripper": {}}, "give at least one of"),
        ({"gripper": None}, r"cell\.gripper: missing"),
        ({"gripper": {"cylinders": [{"diameter": 10, "z": [-1, 0]}]}}, "10 mm is 0.01"),
        ({"gripper": {"cylinders": [{"diametre": 0.01, "z": [-1, 0]}]}}, 'Did you mean "diameter"'),
        ({"gripper": {"meshes": [{"mesh": "absent.stl"}]}}, r"cell\.gripper\.meshes: .*absent\.stl"),
        ({"picking": {"pile_height": 0.01}}, "below the top of a part"),
    ],
)
def test_invalid_cell_is_rejected(make_tote, cell_section, expected_message):
    with pytest.raises(UserError, match=expected_message):
        _ = make_tote(**cell_section).cell.pick_planner


def test_finger_cannot_pass_between_the_samples_of_obstacles_around_large_parts(tmp_path):
    trimesh.creation.box((0.25, 0.15, 0.05)).export(tmp_path / "block.stl")
    document = {
        "camera": {"pose": {"position": [0, 0, 1], "rpy_deg": [180, 0, 0]}},
        "container": {"size": [0.4, 0.35, 0.1]},
        "physics": {},
        "parts": {"block": {"mesh": "block.stl", "units": "m", "symmetries": {}}},
        "transform_sets": {"views": {"top": {}}},
        "cell": {
            "gripper": {"boxes": [{"x": [-0.005, 0.005], "y": [-0.002, 0.002], "z": [-0.08, 0]}]},
            "grasp_frames": {"block": {"position": [0, 0, 0.025], "rpy_deg": [180, 0, 0]}},
        },
    }
    scene = resolve_scene(document, "cell.yaml", tmp_path)
    planner = PickPlanner(scene, np.eye(4), tmp_path)
    finger = load_gripper_body(scene.spec.cell.gripper, tmp_path)
    part_cloud = PointCloud(planner.shapes["block"].points, planner.layout.block_size)
    rng = np.random.default_rng(0)
    for cloud, height in ((planner.static_obstacles["container"], planner.layout.floor_height), (part_cloud, 0.025)):
        for _ in range(200):
            angles = rng.uniform((0, 120, 0), (360, 180, 360))
            pose = make_pose(Rotation.from_euler("zxz", angles, degrees=True).as_matrix())
            lowest_offset = finger.compute_lowest_offsets(pose[None, 2, :3])[0]
            pose[:3, 3] = (*rng.uniform(-0.05, 0.05, 2), height - lowest_offset - 0.001)  # 1 mm into the surface.
            assert cloud.find_nearby_points(finger.prisms, pose, scene.spec.cell.picking.clearance)[0].size
