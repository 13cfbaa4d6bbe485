"""The simulated cell's pile, from which picked parts are removed."""

import dataclasses

import numpy as np

from activepose.capture.cameras import Device
from activepose.capture.simulation.hardware import SimulatedCell
from activepose.errors import UserError
from activepose.geometry.poses import invert_pose, transform_points
from activepose.picking.results import Pick
from activepose.scenes.frames import Item
from activepose.scenes.sampling.background import BackgroundSampler
from activepose.scenes.sampling.physics.simulation import Simulation
from activepose.scenes.sampling.physics.workspace import make_workspace, transform_pieces

_MAX_CENTER_ERROR_RADII = 1.0  # A pick whose part is farther than this from every true one removes nothing.


class SimulatedBin:
    """Removes parts from a simulated cell, and lets the rest settle. It does not test a pick for collisions.

    Args:
        camera: The camera driver of a cell whose `camera.kind` is `simulated`.

    Raises:
        UserError: If `camera` is not simulated, or the scene has no `physics` section.
    """

    def __init__(self, camera: Device) -> None:
        if not isinstance(camera, SimulatedCell):
            raise UserError(f"camera must be the simulated one, got {type(camera).__name__}.", parameters=["camera"])
        scene = camera.cell.scene
        self._world = camera
        self._friction = camera.cell.require_field("physics", scene.spec.physics, "Add `physics: {}`").friction
        self._workspace = make_workspace(scene, BackgroundSampler(scene, 1, camera.simulation_spec.seed, "test"))

    @property
    def parts(self) -> list[Item]:
        """The loose parts that remain. `mesh` is a part's name, and `world_from_mesh` its true pose on the table."""
        names = self._world.cell.scene.parts.keys() - self._workspace.moving_names
        return [item for item in self._get_items() if item.instance and item.mesh in names]

    def find_picked_part(self, pick: Pick) -> int | None:
        """Return the index in `parts` of the instance whose center is nearest to the estimated one, if one is near."""
        cell = self._world.cell
        shape = cell.pick_planner.shapes[pick.part]
        table_from_part = (
            invert_pose(self._world.base_from_table) @ pick.base_from_grasp @ invert_pose(pick.part_from_grasp)
        )
        center = transform_points(table_from_part, shape.center)
        distances = {
            index: float(np.linalg.norm(transform_points(item.world_from_mesh, shape.center) - center))
            for index, item in enumerate(self.parts)
            if item.mesh == pick.part
        }
        nearest = min(distances, key=distances.__getitem__, default=None)
        return (
            nearest
            if nearest is not None and distances[nearest] < _MAX_CENTER_ERROR_RADII * shape.diameter / 2
            else None
        )

    def execute_pick(self, pick: Pick) -> bool:
        """Remove the part that `pick` refers to, and return whether there was one."""
        index = self.find_picked_part(pick)
        if index is not None:
            self.remove_part(index)
        return index is not None

    def remove_part(self, index: int) -> None:
        """Remove `parts[index]`, and simulate the other parts and the clutter until they rest."""
        removed_instance = self.parts[index].instance
        items = [
            dataclasses.replace(item, instance=item.instance - (item.instance > removed_instance))
            for item in self._get_items()
            if item.instance != removed_instance
        ]
        workspace = self._workspace
        parts = self._world.cell.scene.parts
        static_pieces = list(workspace.static_pieces)
        free_indices = []
        for item_index, item in enumerate(items):
            if item.is_background or item.mesh not in workspace.shapes or item.mesh in workspace.moving_names:
                continue
            if item.mesh in parts and parts[item.mesh].spec.rest != "stable":
                static_pieces += transform_pieces(item.world_from_mesh, workspace.shapes[item.mesh].pieces)
            else:
                free_indices.append(item_index)
        if free_indices:
            free_items = [items[item_index] for item_index in free_indices]
            shapes = [
                workspace.shapes[item.mesh] if item.instance else workspace.shapes[item.mesh].apply_scale(item.scale)
                for item in free_items
            ]
            simulation = Simulation(shapes, static_pieces, self._friction)
            simulation.set_poses(list(range(len(shapes))), np.array([item.world_from_mesh for item in free_items]))
            simulation.settle_bodies()
            for item_index, pose in zip(free_indices, simulation.get_poses(), strict=True):
                items[item_index] = dataclasses.replace(items[item_index], world_from_mesh=pose)
        self._world.replace_items(tuple(items))

    def _get_items(self) -> tuple[Item, ...]:
        return self._world.build_frame(self._world.camera_model.to_pinhole()).items
