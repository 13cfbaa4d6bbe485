"""Pin the keys of manifests, stored scenes and cell files.

These keys are pydantic field names. After a rename, an existing file would fail to load, or the renamed field would
silently take its default. Add a key here when adding a field; never rename or remove one.
"""

from typing import TypeAliasType, get_args

from pydantic import BaseModel

from activepose.dataset.manifest import Manifest

POSE = "position rpy_deg look_at"
NOISE = "position angle_deg"
INTRINSICS = "width height fx fy cx cy distortion"
DEVICE = "kind source size options latency_seconds serial_number depth"
APPEARANCE = "colours finish color roughness metalness material_jitter"
BODY = f"mesh units scale id {APPEARANCE}"

# By the path of each mapping, without list indices and user-defined names.
EXPECTED_KEYS = {
    "": "scene mesh_digests texture_digest scenery_digests asset_digests format_version groups recipe blender_versions",
    "recipe": "seed split size renderer quality depth sampler_version close_ups normals extra_views",
    "blender_versions": "first stop version",
    "scene": "camera table parts fixtures relative_to transform_sets transform_set move_noise clutter lights textures "
    "acceptance cell container background physics hdris materials",
    "scene.physics": "friction clustering",
    "scene.camera.response": "brightness contrast saturation clipping",
    "scene.camera.depth_sensor": "noise quantization range max_incidence_deg edge_dropout specular_dropout "
    "dark_dropout",
    "scene.container": f"mesh units scale {APPEARANCE} size rpy_deg position",
    "scene.background": f"mesh units scale {APPEARANCE} pose",
    "scene.background.pose": POSE,
    "scene.acceptance": "tolerance focal_length part_size seating hand_eye",
    "scene.acceptance.hand_eye": NOISE,
    "scene.camera": "name intrinsics file mount pose uncertainty jitter response depth_sensor",
    "scene.camera.intrinsics": INTRINSICS,
    "scene.camera.pose": POSE,
    "scene.camera.uncertainty": NOISE,
    "scene.table": "size",
    "scene.parts": f"{BODY} count rest up area grasp symmetries keypoints",
    "scene.parts.grasp": "fixture rpy_deg slide turn_rad offset",
    "scene.parts.symmetries": "discrete continuous",
    "scene.parts.symmetries.continuous": "axis offset",
    "scene.fixtures": f"{BODY} origin pose opening reach",
    "scene.fixtures.origin": POSE,
    "scene.fixtures.pose": POSE,
    "scene.transform_sets": "to by anywhere",
    "scene.transform_sets.to": POSE,
    "scene.transform_sets.by": "shift rpy_deg about",
    "scene.transform_sets.anywhere": "distance elevation_deg azimuth_deg roll_deg target off_centre",
    "scene.move_noise": NOISE,
    "scene.clutter": "count size kinds meshes units",
    "scene.lights": "count kinds strength ambient ambient_occlusion hdri_probability",
    "scene.cell": "robot camera target hand_eye hand_eye_file table workspace tool guarded grasp_frames nests placing "
    "park lift perception simulation gripper picking",
    "scene.cell.robot": "kind address speed acceleration settle_seconds notation units gripper_output gripper_seconds "
    "options",
    "scene.cell.camera": DEVICE,
    "scene.cell.hand_eye": POSE,
    "scene.cell.table": POSE,
    "scene.cell.workspace": "low high",
    "scene.cell.tool": POSE,
    "scene.cell.grasp_frames": f"{POSE} name opening",
    "scene.cell.gripper": "boxes cylinders meshes fingers rotations",
    "scene.cell.gripper.boxes": "x y z",
    "scene.cell.gripper.cylinders": "diameter z center",
    "scene.cell.gripper.meshes": "mesh units pose",
    "scene.cell.gripper.meshes.pose": POSE,
    "scene.cell.gripper.fingers": "width thickness z opening",
    "scene.cell.picking": "min_score tolerance clearance max_tilt_deg max_covered_fraction pile_height max_hole_width "
    "free_space approach_tolerance",
    "scene.cell.nests": POSE,
    "scene.cell.park": POSE,
    "scene.cell.perception": "stereo draws clearance drift turns_freely",
    "scene.cell.perception.stereo": "pose camera intrinsics",
    "scene.cell.perception.stereo.pose": POSE,
    "scene.cell.perception.stereo.camera": DEVICE,
    "scene.cell.perception.stereo.intrinsics": INTRINSICS,
    "scene.cell.perception.drift": NOISE,
    "scene.cell.simulation": "table camera lens tool_offset noise seed",
    "scene.cell.simulation.table": POSE,
    "scene.cell.simulation.camera": POSE,
    "scene.cell.simulation.lens": INTRINSICS,
    "scene.cell.simulation.tool_offset": POSE,
    "scene.cell.simulation.noise": NOISE,
}


def collect_keys(annotation, path=()):
    """Return the keys of every pydantic model that is reachable from a type annotation, by path."""
    if isinstance(annotation, TypeAliasType):
        return collect_keys(annotation.__value__, path)
    keys_by_path = {}
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields
        keys_by_path[".".join(path)] = {
            field.validation_alias if isinstance(field.validation_alias, str) else name
            for name, field in fields.items()
        }
        for name, field in fields.items():
            keys_by_path |= collect_keys(field.annotation, (*path, name))
    for argument in get_args(annotation):
        keys_by_path |= collect_keys(argument, path)
    return keys_by_path


def test_manifest_scene_and_cell_keys_are_unchanged():
    assert collect_keys(Manifest) == {path: set(keys.split()) for path, keys in EXPECTED_KEYS.items()}
