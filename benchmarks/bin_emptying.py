"""Empty simulated bins, and judge every pick against the true meshes and poses.

python benchmarks/bin_emptying.py SCENE.yaml MODEL -o DIRECTORY --bins 3 --policy planned tour random

SCENE.yaml comes from `activepose init --scene bin`, with `camera.depth_sensor`. It is copied into DIRECTORY, calibrated
by `teach` in the simulated cell, and given a gripper that is sized by one rule, with the grasps of `add-grasps`.
"""

import argparse
import json
import statistics
import sys
import time
from collections import Counter
from operator import itemgetter
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

from activepose.capture.bin_picker import open_bin_picker
from activepose.capture.cell import load_cell
from activepose.capture.cell_editing import edit_cell
from activepose.capture.simulation.bin import SimulatedBin
from activepose.capture.simulation.hardware import DEFAULT_INTRINSICS
from activepose.capture.teaching import teach
from activepose.estimation.model import Model
from activepose.geometry.mesh.proximity import ProximityQuery
from activepose.geometry.mesh.solids import make_regular_polygon
from activepose.geometry.poses import invert_pose, transform_points
from activepose.picking.grasp_sampling import MAX_CUP_GAP_METERS
from activepose.pipelines.add_grasps import add_grasps
from activepose.planning.wishes import LookFrom
from activepose.scenes.loading import load_scene

CUP_DIAMETER_FRACTION = 0.1  # Of the part's diameter.
FINGER_WIDTH = 0.01
FINGER_THICKNESS = 0.004
FINGER_OVERSHOOT = 0.003  # Of the tips, beyond the contact points.
WRIST_DIAMETER = 0.08
MAX_POSITION_ERROR = 0.002
MAX_ANGLE_ERROR_DEG = 5.0  # Without it, a flipped part could pass by the position of one point.
RAY_SPACING = 0.0007


def make_gripper(kind, part_diameter, container_depth):
    """Return a `cell.gripper` section. The tool is 1.5 container depths long, and the wrist is behind it."""
    length = round(1.5 * container_depth, 3)
    wrist = {"diameter": WRIST_DIAMETER, "z": [-length - 0.04, -length]}
    if kind == "suction":
        cup_diameter = round(CUP_DIAMETER_FRACTION * part_diameter, 3)
        tube = {"diameter": 2 * cup_diameter, "z": [-length, -4 * cup_diameter]}
        return {"cylinders": [{"diameter": cup_diameter, "z": [-4 * cup_diameter, 0]}, tube, wrist]}
    opening = round(0.6 * part_diameter + 0.008, 3)
    fingers = {"width": FINGER_WIDTH, "thickness": FINGER_THICKNESS, "z": [-length, FINGER_OVERSHOOT]}
    return {"cylinders": [wrist], "fingers": fingers | {"opening": opening}}


def sample_leading_faces(gripper, opening, spacing):
    """Return (n, 3) points on each solid's leading face. Rays from them along -z fill the volume that it sweeps."""
    points = []
    for cylinder in gripper["cylinders"]:
        radius = cylinder["diameter"] / 2
        for ring_radius in np.linspace(0, radius, 2 + int(radius / spacing)):
            ring = make_regular_polygon(1 + int(2 * np.pi * ring_radius / spacing), ring_radius)
            points.append(np.column_stack([ring, np.full(len(ring), cylinder["z"][1])]))
    if fingers := gripper.get("fingers"):
        x = np.linspace(-fingers["width"] / 2, fingers["width"] / 2, 2 + int(fingers["width"] / spacing))
        y = opening / 2 + np.linspace(0, fingers["thickness"], 2 + int(fingers["thickness"] / spacing))
        points.append(np.stack(np.meshgrid(x, np.append(y, -y), fingers["z"][1]), axis=-1).reshape(-1, 3))
    return np.vstack(points)


def write_cell(scene_path, directory, gripper_kind, part_count):
    """Write and calibrate the cell file, unless `directory` has it."""
    path = directory / f"{scene_path.stem}-{gripper_kind}-{part_count}.yaml"
    if path.exists():
        return path
    directory.mkdir(parents=True, exist_ok=True)
    scene = load_scene(scene_path)
    (part,) = scene.parts.values()
    gripper = make_gripper(gripper_kind, 2 * part.mesh.radius, scene.container.interior.rim_height)
    tool = {"position": [0, 0, -gripper["cylinders"][-1]["z"][0]]}
    staging_path = path.with_suffix(".partial")
    staging_path.write_text(scene_path.read_text())
    changes = {
        f"parts.{part.name}.mesh": str((scene_path.parent / part.spec.mesh).resolve()),
        f"parts.{part.name}.count": [part_count, part_count],
        "camera.intrinsics": DEFAULT_INTRINSICS,  # An RGB-D camera reports its own, so only its pose is calibrated.
        "cell": {"tool": tool, "simulation": {"tool_offset": tool}},
    }
    edit_cell(staging_path, changes)
    settings = {"cell.robot.kind": "simulated", "cell.camera.kind": "simulated"}
    teach(staging_path, settings, lessons=["calibration", "table", "workspace"])
    edit_cell(staging_path, {"cell.gripper": gripper})
    add_grasps(staging_path)
    return staging_path.rename(path)


class Judge:
    """Tests picks by casting rays at the true meshes. It shares no geometry code with the planner."""

    def __init__(self, cell, world):
        self.world = world
        self.scene = cell.scene
        self.gripper = cell.spec.gripper.model_dump(exclude_none=True)
        self.casters = {name: ProximityQuery(part.mesh) for name, part in cell.scene.parts.items()}
        self.container_caster = ProximityQuery(cell.scene.container.mesh)

    def judge_pick(self, pick, parts, target_index):
        """Return the position error in meters, the angle error in degrees, and what the gripper hits, if anything."""
        table_from_tool = invert_pose(self.world.base_from_table) @ pick.base_from_grasp
        length = np.linalg.norm((pick.base_from_grasp - pick.base_from_approach)[:3, 3])
        origins = transform_points(table_from_tool, sample_leading_faces(self.gripper, pick.opening, RAY_SPACING))
        backward = -table_from_tool[:3, 2]

        def is_hit(caster, table_from_mesh, skipped_length=0.0):
            mesh_from_table = invert_pose(table_from_mesh)
            starts = transform_points(mesh_from_table, origins + skipped_length * backward)
            # The rays reach far enough to include each solid's own length, since the solids are stacked along z.
            return bool((caster.cast_rays(starts, mesh_from_table[:3, :3] @ backward)[1] < 2 * length + 1).any())

        collision = "container" if origins[:, 2].min() < 0 or is_hit(self.container_caster, np.eye(4)) else None
        for index, item in enumerate(parts):
            is_target = index == target_index
            # The cup touches its target, so the position error and the seal's gap are allowed there.
            skipped_length = (MAX_POSITION_ERROR + MAX_CUP_GAP_METERS) * (is_target and pick.opening is None)
            if is_hit(self.casters[item.mesh], item.world_from_mesh, skipped_length):
                collision = collision or ("target" if is_target else "other part")
        if target_index is None:
            return np.inf, np.inf, collision

        symmetries = self.scene.parts[pick.part].symmetries.sample_transforms(1440)
        true_poses = parts[target_index].world_from_mesh @ symmetries @ pick.part_from_grasp
        distances = np.linalg.norm(true_poses[:, :3, 3] - table_from_tool[:3, 3], axis=1)
        traces = np.einsum("nij,ij->n", true_poses[:, :3, :3], table_from_tool[:3, :3])
        angles = np.degrees(np.arccos(((traces - 1) / 2).clip(-1, 1)))
        best = np.maximum(distances / MAX_POSITION_ERROR, angles / MAX_ANGLE_ERROR_DEG).argmin()
        return float(distances[best]), float(angles[best]), collision


class Stopwatch:
    """Replaces a method by one that accumulates its elapsed and CPU seconds."""

    def __init__(self, owner, method_name):
        self.seconds = np.zeros(2)
        self.call_count = 0
        method = getattr(owner, method_name)

        def call_timed(*arguments):
            start = np.array([time.perf_counter(), time.process_time()])
            result = method(*arguments)
            self.seconds = self.seconds + np.subtract((time.perf_counter(), time.process_time()), start)
            self.call_count += 1
            return result

        setattr(owner, method_name, call_timed)


def make_policy(name, viewpoints, seed):
    """Return a `select_wish`. Every policy stops as soon as there is a pick, and has the same reachable viewpoints."""
    if name == "planned":
        return itemgetter(0)
    rng = np.random.default_rng(seed)
    # The tour starts at the steepest view, and always continues with the direction farthest from the earlier ones.
    directions = np.array([pose[:3, 3] / np.linalg.norm(pose[:3, 3]) for pose in viewpoints.values()])
    order = [int(directions[:, 2].argmax())]
    while len(order) < len(directions):
        order.append(int(cdist(directions, directions[order]).min(axis=1).argmax()))
    tour = [list(viewpoints)[index] for index in order]

    def select_wish(wishes):
        if not isinstance(wishes[0].request, LookFrom):
            return wishes[0]
        if name == "random":
            return wishes[rng.integers(len(wishes))]
        return min(wishes, key=lambda wish: tour.index(wish.request.viewpoint))

    return select_wish


def empty_bin(cell_path, model, seed, policy, max_views, max_picks):
    """Pick until no part is pickable. A failed pick still removes its part, but that part does not count."""
    cell = load_cell(cell_path)
    with open_bin_picker(cell, model, most_views=max_views, yes=True) as picker:
        world = picker.hardware.camera
        world.arrange_scene(seed)
        pile = SimulatedBin(world)
        judge = Judge(cell, world)
        select_wish = make_policy(policy, picker.viewpoints, seed)
        rendering = Stopwatch(world, "capture_frame")
        searching = Stopwatch(picker, "find_picks")
        ranking = Stopwatch(cell.pick_planner, "plan_picks")
        result = {"policy": policy, "seed": seed, "part_count": len(pile.parts), "picks": [], "view_count": 0}
        while len(result["picks"]) < max_picks:
            start = searching.seconds - rendering.seconds
            pick_list = picker.find_picks(select_wish)
            result["view_count"] += len(picker.steps)
            if (pick := pick_list.best) is None:
                break
            target_index = pile.find_picked_part(pick)
            distance, angle, collision = judge.judge_pick(pick, pile.parts, target_index)
            record = {
                "is_good": distance <= MAX_POSITION_ERROR and angle <= MAX_ANGLE_ERROR_DEG and collision is None,
                "error_mm": 1000 * distance,
                "error_deg": angle,
                "collision": collision,
                "score": pick.score,
                "views": len(picker.steps),
                "seconds": (searching.seconds - rendering.seconds - start).tolist(),
            }
            result["picks"].append(record)
            print(json.dumps(record), file=sys.stderr, flush=True)
            if target_index is None:
                break  # The same pick would be returned again.
            pile.remove_part(target_index)
        return result | {
            "status": pick_list.status,
            "remaining_count": len(pile.parts),
            "reasons": Counter(part.reason for part in pick_list.unpickable),
            "ranking_cpu_seconds": ranking.seconds[1] / max(1, ranking.call_count),
        }


def print_summary(policy, results):
    picks = [pick for result in results for pick in result["picks"]]
    good_count = sum(pick["is_good"] for pick in picks)
    print(f"{policy}: {good_count} of {len(picks)} picks are good, of {sum(r['part_count'] for r in results)} parts")
    print(f"  views: {sum(r['view_count'] for r in results)}, of which {sum(p['views'] for p in picks)} led to a pick")
    for result in results:
        first_seconds = np.round(result["picks"][0]["seconds"], 2) if result["picks"] else None
        print(
            f"  bin {result['seed']}: {result['status']} with {result['remaining_count']} left "
            f"{dict(result['reasons'])}; first pick (elapsed, CPU) {first_seconds} s; "
            f"ranking {1000 * result['ranking_cpu_seconds']:.0f} CPU-ms a view"
        )
    if picks:
        errors = [pick["error_mm"] for pick in picks]
        print(f"  error: median {statistics.median(errors):.2f} mm, max {max(errors):.2f} mm")
        print(f"  CPU-s a pick: median {statistics.median(pick['seconds'][1] for pick in picks):.2f}")
    for pick in picks:
        if not pick["is_good"]:
            print(f"  failed: {pick['error_mm']:.1f} mm, {pick['error_deg']:.1f} deg, collision: {pick['collision']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scene", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("-o", "--out", type=Path, required=True)
    parser.add_argument("--gripper", choices=["suction", "parallel"], default="suction")
    parser.add_argument("--policy", choices=["planned", "tour", "random"], nargs="+", default=["planned"])
    parser.add_argument("--bins", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="of the first bin")
    parser.add_argument("--count", type=int, default=30, help="parts in a bin")
    parser.add_argument("--most-views", type=int, default=12, help="for each pick")
    parser.add_argument("--most-picks", type=int, default=1000, help="for each bin")
    arguments = parser.parse_args()
    cell_path = write_cell(arguments.scene, arguments.out, arguments.gripper, arguments.count)
    with Model(arguments.model) as model:
        for policy in arguments.policy:
            results = [
                empty_bin(cell_path, model, seed, policy, arguments.most_views, arguments.most_picks)
                for seed in range(arguments.seed, arguments.seed + arguments.bins)
            ]
            with cell_path.with_suffix(".jsonl").open("a") as file:
                file.writelines(json.dumps(result) + "\n" for result in results)
            print_summary(policy, results)


if __name__ == "__main__":
    main()
