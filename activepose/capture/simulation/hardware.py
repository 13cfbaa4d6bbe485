"""The simulated cell's camera and robot. Only they read the ground truth in `cell.simulation`."""

import dataclasses
from typing import Literal

import cv2
import numpy as np
from scipy.special import ndtri

from activepose.capture.arm import read_flange_pose
from activepose.capture.calibration.targets import CalibrationTarget, parse_target
from activepose.capture.cameras import CameraFrame, Device
from activepose.capture.cell import Cell
from activepose.capture.robots import ARRIVAL_TOLERANCE, Robot
from activepose.dataset.depth_sensor import simulate_depth_sensor
from activepose.dataset.frame_labels import list_surface_properties
from activepose.geometry.cameras import Camera
from activepose.geometry.depth_images import DepthImage
from activepose.geometry.distortion_maps import compute_distortion_maps
from activepose.geometry.mesh.triangle_mesh import Mesh
from activepose.geometry.poses import Array, Pose, invert_pose, is_pose_close, make_pose
from activepose.rendering.assets import get_texture_bank, prepare_assets
from activepose.rendering.camera_response import apply_camera_response
from activepose.rendering.labels import LabelPass
from activepose.rendering.raster import Rasterizer
from activepose.rendering.stage import Stage
from activepose.scenes.asset_library import load_scene_library
from activepose.scenes.cell_schema import StereoSpec
from activepose.scenes.fields import Intrinsics, PoseSpec, make_pose_from_rpy
from activepose.scenes.frames import Environment, Frame, Item, Light, Material
from activepose.scenes.sampling.sampler import SceneSampler, sample_pose_error
from activepose.scenes.schema import CAMERA

DEFAULT_INTRINSICS = Intrinsics(
    width=640, height=480, fx=612, fy=610, cx=324.3, cy=236.8, distortion=(-0.18, 0.08, 8e-4, -5e-4, 0)
)
FLANGE_FROM_TARGET = make_pose(translation=(0.02, -0.01, 0.05))  # During eye-to-hand calibration.
DOWNWARD_ORIENTATION = make_pose_from_rpy((180, 0, 0))

_DEFAULT_FLANGE_FROM_CAMERA = PoseSpec(position=(0.05, -0.03, 0.04), rpy_deg=(2.0, -3.0, 90.0))
_TARGET_MESH_NAME = "\ttarget"  # A body's name cannot contain a tab, so this cannot collide with one.
_START_MARGIN_METERS = 0.05  # By which the arm starts above the height that `perceive` requires over a pile.
_SENSOR_NOISE_SIGMA = 1.5  # In 8-bit intensity levels.
# A lookup of random bytes is five times as fast as sampling a normal distribution.
_SENSOR_NOISE_QUANTILES = np.rint(_SENSOR_NOISE_SIGMA * ndtri((np.arange(256) + 0.5) / 256)).astype(np.int8)
_CALIBRATION_LIGHT = Light("sun", position=(0.3, -0.2, 2.0), target=(0.0, 0.0, 0.0), colour=(0.3, 0.3, 0.3))
_CALIBRATION_ENVIRONMENT = Environment(tint=(0.5, 0.5, 0.5))


class SimulatedCell(Device):
    """The simulated world and the camera that renders it. All its poses are ground truth.

    Attributes:
        robot: The robot that the camera follows. Any driver works, including one for a real controller or URSim.
        base_from_table: The table's pose.
        mount_from_camera: The camera's pose in the flange frame or, for a fixed camera, in the table frame.
        camera_model: The intrinsics, including distortion.
        target: The calibration target, if the cell file names one.
        target_location: Where the target is. While this is not None, only the target is rendered.
        table_from_target: The target's pose while it is on the table.
        frame_poses: `table_from_frame`, by body name.
        bodies: Each instance's render item and its `frame_from_body`.
    """

    robot: Robot

    def __init__(self, cell: Cell) -> None:
        scene = cell.scene
        spec = cell.spec.simulation
        self.cell = cell
        self.simulation_spec = spec
        self.base_from_table = spec.table.to_matrix()
        self.rng = np.random.default_rng(spec.seed)
        default_mount = _DEFAULT_FLANGE_FROM_CAMERA if cell.mount == "flange" else scene.spec.camera.pose
        self.mount_from_camera = cell.require_field("camera.pose", spec.camera or default_mount, "Add it").to_matrix()
        self.camera_model = (spec.lens or scene.spec.camera.intrinsics).to_camera()
        self.target = parse_target(cell.spec.target) if cell.spec.target else None
        self.target_location: Literal["table", "flange"] | None = None
        self.table_from_target = np.eye(4)

        textures = get_texture_bank(spec.seed, "test")
        library = load_scene_library(scene, spec.seed, "test")
        self._sampler = SceneSampler(scene, self.camera_model.to_pinhole(), spec.seed, "test", len(textures), library)
        target_meshes = {_TARGET_MESH_NAME: _build_target_mesh(self.target)} if self.target else {}
        self.stage = Stage(prepare_assets(self._sampler.meshes | target_meshes, textures, library))
        self._render_rgb = Rasterizer(self.stage).colour
        self._label_pass = LabelPass(self.stage)
        self.arrange_scene(0)

    def arrange_scene(self, group_index: int) -> None:
        """Load the parts, clutter and lighting of one group of the scene's test split."""
        scene = self.cell.scene
        view = self._sampler.sample_group(group_index)[0]
        self._frame = view.frame
        self.frame_poses = dict(view.observed.world_from_frame)
        fixture_poses = {item.mesh: item.world_from_mesh for item in view.frame.items if item.mesh in scene.fixtures}
        rendered_frame_poses = scene.attach_held_parts(self.frame_poses | fixture_poses)
        self.bodies = [
            (item, invert_pose(rendered_frame_poses[item.mesh]) @ item.world_from_mesh)
            for item in view.frame.items
            if item.instance
        ]

    def replace_items(self, items: tuple[Item, ...]) -> None:
        """Replace everything that is rendered. `items` is ordered as in `build_frame`, and holds no carried body."""
        self._frame = dataclasses.replace(self._frame, items=items)
        self.bodies = [
            (item, invert_pose(self.frame_poses[item.mesh]) @ item.world_from_mesh) for item in items if item.instance
        ]

    def perturb_pose(self, pose: Pose) -> Pose:
        """Return `pose` with a random positioning error from `cell.simulation.noise`."""
        return pose @ sample_pose_error(self.rng, self.simulation_spec.noise)

    def picture(self) -> Array:
        return self.render_image(self.camera_model, np.eye(4))

    def capture_frame(self, base_from_flange: Pose | None = None) -> CameraFrame:
        """Render the color image and, if the scene has `camera.depth_sensor`, that sensor's depth."""
        sensor = self.cell.scene.spec.camera.depth_sensor
        device_spec = self.cell.spec.camera
        if sensor is None or self.target_location is not None or (device_spec is not None and not device_spec.depth):
            return super().capture_frame(base_from_flange)
        pinhole_camera, map_x, map_y = compute_distortion_maps(self.camera_model)
        frame = self.build_frame(pinhole_camera)
        rgb = apply_camera_response(self._render_rgb(frame), frame.response)
        with self.stage.binding:
            read_depth = self._label_pass.submit_depth(frame)
            mask = self._label_pass.submit_mask(frame)()
            exact_depth = read_depth()
        depth = simulate_depth_sensor(
            exact_depth, pinhole_camera, sensor, self.rng, rgb=rgb, mask=mask, surfaces=list_surface_properties(frame)
        )
        distorted_depth = cv2.remap(depth, map_x, map_y, cv2.INTER_NEAREST)
        return CameraFrame(self._apply_lens_and_noise(rgb, self.camera_model), DepthImage(distorted_depth))

    def render_image(self, camera: Camera, first_from_camera: Pose) -> Array:
        """Render the cell with lens distortion and sensor noise.

        Args:
            camera: The intrinsics.
            first_from_camera: (4, 4) pose of that camera relative to the cell's first camera.

        Returns:
            (height, width, 3) uint8 RGB.
        """
        pinhole_camera, _, _ = compute_distortion_maps(camera)
        frame = self.build_frame(pinhole_camera)
        frame = dataclasses.replace(frame, world_from_camera=frame.world_from_camera @ first_from_camera)
        return self._apply_lens_and_noise(apply_camera_response(self._render_rgb(frame), frame.response), camera)

    def _apply_lens_and_noise(self, rgb: Array, camera: Camera) -> Array:
        _, map_x, map_y = compute_distortion_maps(camera)
        image = cv2.remap(rgb, map_x, map_y, cv2.INTER_CUBIC)
        quantile_indices = np.frombuffer(self.rng.bytes(image.size), np.uint8).reshape(image.shape)
        noise = cv2.LUT(quantile_indices, _SENSOR_NOISE_QUANTILES)
        return cv2.add(image, noise, dtype=cv2.CV_8U)

    def build_frame(self, pinhole_camera: Camera) -> Frame:
        """Return the ground truth of the first camera's current view, in the table frame."""
        cell = self.cell
        robot = self.robot
        base_from_flange = robot.true_base_from_flange if isinstance(robot, SimulatedRobot) else read_flange_pose(robot)
        table_from_flange = invert_pose(self.base_from_table) @ base_from_flange
        table_from_camera = self.mount_from_camera
        if cell.mount == "flange":
            table_from_camera = table_from_flange @ self.mount_from_camera

        if self.target_location is not None:
            is_on_flange = self.target_location == "flange"
            table_from_target = table_from_flange @ FLANGE_FROM_TARGET if is_on_flange else self.table_from_target
            return Frame(
                camera=pinhole_camera,
                world_from_camera=table_from_camera,
                items=(Item(_TARGET_MESH_NAME, table_from_target, Material(None, roughness=1.0)),),
                lights=(_CALIBRATION_LIGHT,),
                environment=_CALIBRATION_ENVIRONMENT,
            )

        frame_poses = dict(self.frame_poses)
        if cell.carried_name is not None and cell.carried_name != CAMERA:
            frame_poses[cell.carried_name] = table_from_flange @ cell.flange_from_tool
        frame_poses = cell.scene.attach_held_parts(frame_poses)
        body_items = [
            dataclasses.replace(item, world_from_mesh=frame_poses[item.mesh] @ frame_from_body)
            for item, frame_from_body in self.bodies
        ]
        items = (*body_items, *self._frame.items[len(body_items) :])
        return dataclasses.replace(self._frame, camera=pinhole_camera, world_from_camera=table_from_camera, items=items)

    def close(self) -> None:
        self.stage.close()


class SimulatedSecondCamera(Device):
    """The second camera of a simulated stereo pair."""

    def __init__(self, simulated_cell: SimulatedCell, stereo: StereoSpec) -> None:
        self._world = simulated_cell
        self._first_from_second = stereo.pose.to_matrix()
        self._camera_model = stereo.intrinsics.to_camera() if stereo.intrinsics else simulated_cell.camera_model

    def picture(self) -> Array:
        return self._world.render_image(self._camera_model, self._first_from_second)


class SimulatedRobot(Robot):
    """An arm that moves instantly. Like a real one, it reports the commanded pose and has a positioning error.

    Attributes:
        true_base_from_flange: The flange pose, including that error.
    """

    sways = False

    def __init__(self, simulated_cell: SimulatedCell) -> None:
        self._world = simulated_cell
        self._held_names: list[str] = []
        cell = simulated_cell.cell
        first_poses = next(iter(cell.scene.commanded_poses.values()))
        if cell.carried_name is not None and cell.carried_name in first_poses:
            base_from_flange = self.compute_flange_pose(first_poses[cell.carried_name])
            table_from_flange = invert_pose(simulated_cell.base_from_table) @ base_from_flange
        else:
            table_from_flange = make_pose(translation=(0, 0, 0.45)) @ DOWNWARD_ORIENTATION
        if cell.carried_name == CAMERA and cell.scene.max_pile_height:
            min_height = 1.1 * cell.scene.max_pile_height + cell.spec.perception.clearance + _START_MARGIN_METERS
            min_height += float(np.linalg.norm(self.tool_offset()[:3, 3]))
            table_from_flange[2, 3] = max(table_from_flange[2, 3], min_height)
        self.jog_flange(simulated_cell.base_from_table @ table_from_flange)

    def pose(self) -> Pose:
        return self._reported_pose

    def tool_offset(self) -> Pose:
        return self._world.simulation_spec.tool_offset.to_matrix()

    def move_to(self, base_from_tool: Pose) -> None:
        self._reported_pose = base_from_tool
        self.true_base_from_flange = self._world.perturb_pose(base_from_tool @ invert_pose(self.tool_offset()))
        self._world.frame_poses |= {name: self._compute_held_frame_pose(name) for name in self._held_names}

    def jog_flange(self, base_from_flange: Pose) -> None:
        """Move the flange, as an operator would from the pendant."""
        self.move_to(base_from_flange @ self.tool_offset())

    def compute_flange_pose(self, table_from_carried: Pose) -> Pose:
        """Return the `base_from_flange` that puts the carried camera or gripper at a pose, by the true calibration."""
        world = self._world
        flange_from_carried = world.mount_from_camera if world.cell.mount == "flange" else world.cell.flange_from_tool
        return world.base_from_table @ table_from_carried @ invert_pose(flange_from_carried)

    def grip(self, closed: bool) -> None:
        """Release, or grasp each body whose grasp frame or nest is at the tool. The jaws center the body."""
        if not closed:
            self._held_names.clear()
            return
        world = self._world
        base_from_tool = self.true_base_from_flange @ world.cell.flange_from_tool
        for item, frame_from_body in world.bodies:
            name = item.mesh
            base_from_body = world.base_from_table @ world.frame_poses[name] @ frame_from_body
            grasp_poses = [base_from_body @ world.cell.get_body_from_grasp(name)]
            if name in world.cell.spec.nests:
                grasp_poses.append(world.cell.spec.nests[name].to_matrix())
            if any(is_pose_close(base_from_tool, pose, *ARRIVAL_TOLERANCE) for pose in grasp_poses):
                self._held_names.append(name)

    def stop(self) -> None:
        """Do nothing, because moves are instantaneous."""

    def _compute_held_frame_pose(self, name: str) -> Pose:
        """Return `table_from_frame` for a body in the gripper."""
        world = self._world
        frame_from_body = next(pose for item, pose in world.bodies if item.mesh == name)
        frame_from_grasp = frame_from_body @ world.cell.get_body_from_grasp(name)
        table_from_tool = invert_pose(world.base_from_table) @ self.true_base_from_flange @ world.cell.flange_from_tool
        return table_from_tool @ invert_pose(frame_from_grasp)


def _build_target_mesh(target: CalibrationTarget) -> Mesh:
    """Return a textured quad in the target's xy plane, centered on its origin."""
    pattern, size = target.picture()
    uv = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], np.float32)
    vertices = np.column_stack([(uv - 0.5) * size, np.zeros(4)])
    faces = np.array([(0, 1, 2), (0, 2, 3)], np.int32)
    return Mesh(vertices=vertices, faces=faces, uv=uv, texture=np.dstack([pattern] * 3))
