"""A tote of blocks, whose estimates and depth images the tests construct."""

import igl
import numpy as np
import pytest
import trimesh

from activepose.capture.cell import build_cell
from activepose.estimation.estimate import Estimate
from activepose.estimation.observation import Observation
from activepose.geometry.cameras import Camera
from activepose.geometry.mesh.solids import concatenate_meshes, make_box, transform_mesh
from activepose.geometry.poses import look_at
from activepose.scenes.fields import PoseSpec
from activepose.scenes.loading import resolve_scene

CAMERA = Camera(width=200, height=160, fx=350, fy=350, cx=99.5, cy=79.5)


class Tote:
    """A 160 x 120 x 50 mm tote. A block is 40 x 30 x 20 mm, and its grasp `top` is at the center of its +z face."""

    def __init__(self, directory, cell_section, part_section):
        document = {
            "camera": {"pose": {"position": [0, 0, 0.4], "rpy_deg": [180, 0, 0]}},
            "container": {"size": [0.16, 0.12, 0.05]},
            "physics": {},
            "clutter": {"count": [0, 0]},
            "parts": {"block": {"mesh": "block.stl", "units": "m", "symmetries": {}} | part_section},
            "transform_sets": {"views": {"top": {}}},
            "cell": {
                "table": {},
                "gripper": {"cylinders": [{"diameter": 0.01, "z": [-0.1, 0]}]},
                "grasp_frames": {"block": {"name": "top", "position": [0, 0, 0.01], "rpy_deg": [180, 0, 0]}},
            }
            | cell_section,
        }
        self.cell = build_cell(directory / "cell.yaml", resolve_scene(document, "cell.yaml", directory))
        self.floor_height = self.cell.scene.container.interior.floor_height

    def place_block(self, x=0.0, y=0.0, layer=0, rpy_deg=(0, 0, 0), **fields):
        pose = PoseSpec(position=(x, y, self.floor_height + 0.01 + 0.02 * layer), rpy_deg=rpy_deg).to_matrix()
        defaults = {"covariance": 1e-8 * np.eye(6), "inlier_views": (0,)}
        return Estimate(part="block", reference="table", frame_from_part=pose, **defaults | fields)

    def observe(self, blocks, other_meshes=(), position=(0, 0, 0.4)):
        """Ray-cast the depth of `blocks`, `other_meshes`, the tote and the table, with 0.3 mm of noise."""
        scene = self.cell.scene
        block_meshes = [transform_mesh(scene.parts["block"].mesh, block.frame_from_part) for block in blocks]
        table = make_box((-1, 1), (-1, 1), (-0.01, 0))
        mesh = concatenate_meshes(table, scene.container.mesh, *block_meshes, *other_meshes)
        pose = look_at(position, (0, 0, 0))
        rays = CAMERA.unproject_pixels().reshape(-1, 3) @ pose[:3, :3].T
        faces = mesh.faces.astype(np.int64)
        tree = igl.AABB()
        tree.init(mesh.vertices, faces)
        _, depth, _ = tree.intersect_ray_first(mesh.vertices, faces, np.tile(pose[:3, 3], (len(rays), 1)), rays)
        depth = (depth + np.random.default_rng(0).normal(0, 0.0003, len(depth))).reshape(CAMERA.height, CAMERA.width)
        observed = scene.make_observed("top", CAMERA, {"camera": pose})
        return Observation(rgb=np.zeros((*depth.shape, 3), np.uint8), observed=observed, depth=depth.astype(np.float32))

    def plan_picks(self, blocks, other_meshes=()):
        return self.cell.pick_planner.plan_picks(blocks, [self.observe(blocks, other_meshes)])


@pytest.fixture(scope="session")
def make_tote(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tote")
    trimesh.creation.box((0.04, 0.03, 0.02)).export(directory / "block.stl")
    trimesh.creation.cylinder(0.01, 0.04, sections=64).export(directory / "roller.stl")
    return lambda part=None, **cell_section: Tote(directory, cell_section, part or {})


@pytest.fixture(scope="session")
def tote(make_tote):
    return make_tote()
