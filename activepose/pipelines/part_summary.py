"""The text in which `init` states a part's size, and the colors and resting poses that training will assume."""

import numpy as np

from activepose.geometry.poses import Array
from activepose.geometry.symmetry.revolution import find_approximate_revolution
from activepose.scenes.scene import Part
from activepose.scenes.scenery import Container
from activepose.scenes.scenery_schema import ContainerSpec


def format_part_summary(part: Part, is_piled: bool) -> str:
    """Return three lines: the part's id and size, its training colors, and its resting poses.

    A fourth line gives the symmetry to state for a part that is round except for small features.
    """
    dimensions = " x ".join(f"{1000 * extent:.1f}" for extent in np.ptp(part.mesh.bounds, axis=0))
    return (
        f"{part.name}: id {part.id}, {dimensions} mm\n"
        f"  colors: {_format_colors(part)}\n"
        f"  resting poses: {_format_pile(part) if is_piled else _format_resting_poses(part)}"
        f"{_format_symmetry_hint(part)}"
    )


def format_container_summary(container: Container) -> str:
    """Return one line: the size of the container's interior, and the rotation that turned its opening up."""
    interior = container.interior
    extents = np.ptp(interior.footprint, axis=0).tolist()
    if interior.is_enclosed:
        extents.append(interior.rim_height - interior.floor_height)
    summary = f"container: usable space of {' x '.join(f'{1000 * extent:.0f}' for extent in extents)} mm"
    if isinstance(container.spec, ContainerSpec) and any(container.spec.rpy_deg):
        angles = ", ".join(f"{angle:g}" for angle in container.spec.rpy_deg)
        return f"{summary}, with its opening turned up by `rpy_deg: [{angles}]`"
    return summary


def _format_symmetry_hint(part: Part) -> str:
    if part.symmetries.continuous or (part.uses_mesh_colors and not part.mesh.has_uniform_color):
        return ""
    revolution = find_approximate_revolution(part.mesh)
    if revolution is None:
        return ""
    axis = ", ".join(f"{component:zg}" for component in revolution.axis.round(3))
    offset = ", ".join(f"{component:zg}" for component in revolution.offset.round(4))
    return (
        f"\n  symmetry: round except for features of up to {1000 * revolution.max_deviation:.1f} mm. A pose is "
        "`ambiguous` unless a view shows them. If the angle about the axis does not matter, set "
        f"`symmetries: {{continuous: [{{axis: [{axis}], offset: [{offset}]}}]}}` before training"
    )


def _format_pile(part: Part) -> str:
    min_count, max_count = part.spec.count
    return f"any; {min_count} to {max_count} instances are dropped and settle"


def _format_colors(part: Part) -> str:
    mesh = part.mesh
    if part.spec.stated_color is not None:
        return f"{part.spec.stated_color}; finish: {part.spec.finish_name}"
    if mesh.colours is not None and mesh.has_uniform_color:
        color = f"#{mesh.colours[0].tobytes().hex()}"
        if part.uses_mesh_colors:
            return f"the file's single color, {color}"
        return f"random. The file's single color, {color}, is taken for a display color; `colours: own` trains on it"
    if not part.uses_mesh_colors:
        return "random, not the file's" if mesh.has_colors else "random; none were read from the file"
    source = "vertex or material colors" if mesh.texture is None else "texture"
    return f"the file's {source}. Set `colours: random` if the real part looks different"


def _format_resting_poses(part: Part) -> str:
    spec = part.spec
    if spec.grasp is not None:
        angles = ", ".join(f"{angle:g}" for angle in spec.grasp.rpy_deg)
        return f"none; it is held with `grasp.rpy_deg: [{angles}]`"
    if spec.rest == "stable":
        return f"any of its {len(part.rest_poses)} stable poses"
    up_direction = part.rest_poses[0, 2, :3]
    height_mm = 1000 * np.ptp(part.mesh.vertices @ up_direction)
    pose = "upright" if spec.rest == "upright" else "its likeliest stable pose"
    return (
        f"only {pose}, with the file's {_format_direction(up_direction)} up, {height_mm:.1f} mm tall. "
        "`rest: stable` allows any stable pose"
    )


def _format_direction(direction: Array) -> str:
    axis_index = int(np.abs(direction).argmax())
    if abs(direction[axis_index]) > 0.9999:
        return f"{'+' if direction[axis_index] > 0 else '-'}{'xyz'[axis_index]} axis"
    return f"direction ({', '.join(f'{component:z.2f}' for component in direction)})"
