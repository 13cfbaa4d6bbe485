"""Load a scene file and its meshes, and resolve its ids, symmetries and gripper dimensions."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from activepose.arguments import validate_arguments
from activepose.errors import UserError
from activepose.geometry.mesh.stable_poses import compute_stable_poses
from activepose.geometry.mesh.triangle_mesh import Mesh
from activepose.geometry.poses import Array, make_pose, transform_points
from activepose.io.bop_metadata import parse_bop_object_id
from activepose.io.cache import load_or_compute_arrays
from activepose.io.camera_files import read_camera
from activepose.io.documents import read_document
from activepose.scenes.builtin.meshes import make_gripper
from activepose.scenes.capacity import check_container_capacity, check_container_floor
from activepose.scenes.clutter.user_meshes import resolve_clutter
from activepose.scenes.containers import make_builtin_container
from activepose.scenes.fields import BUILTIN_PREFIX, Intrinsics, PoseSpec, make_pose_from_rpy
from activepose.scenes.grasping import fit_jaws
from activepose.scenes.keypoints import check_keypoints
from activepose.scenes.mesh_loading import load_spec_mesh, prefix_errors, resolve_colors, resolve_path
from activepose.scenes.scene import HOLDER_FROM_GRASP_PLANE, Body, Part, Scene, compute_convex_hull
from activepose.scenes.scenery import BACKGROUND_MESH_NAME, CONTAINER_MESH_NAME, Container, Scenery
from activepose.scenes.scenery_loading import load_background, load_container, make_mesh_container
from activepose.scenes.schema import BodySpec, FixtureSpec, Grasp, PartSpec, SceneFile
from activepose.scenes.symmetry_specs import check_symmetries, resolve_symmetry_spec
from activepose.scenes.validation import parse_scene
from activepose.textures.hdris import index_hdris
from activepose.textures.pbr_materials import index_pbr_materials

_MIN_CACHED_FACE_COUNT = 5000
_STABLE_POSES_CACHE_VERSION = 1  # Increment it whenever `compute_stable_poses` changes.
BUILTIN_SCENES = {path.stem: path for path in sorted((Path(__file__).parent / "builtin").glob("*.yaml"))}
TEMPLATE_SCENES = ("reference", "gripper", "camera", "tabletop")  # A user's part can replace the peg in these.
_BUILTIN_GRIPPER = BUILTIN_PREFIX + "gripper"
_BUILTIN_PEG = BUILTIN_PREFIX + "peg"
_MIN_JAW_RATIO = 0.99  # of a specified jaw dimension to the required one; allows for rounding


@validate_arguments
def load_scene(scene: str | Path) -> Scene:
    """Load a built-in scene or a scene file.

    Args:
        scene: A built-in name, or the path of a YAML file. Paths in the file are relative to its directory.

    Returns:
        The scene with its meshes loaded.

    Raises:
        UserError: If the file, or a file that it refers to, is missing or invalid.
    """
    path = BUILTIN_SCENES.get(scene, Path(scene)) if isinstance(scene, str) else scene
    if not path.is_file():
        raise UserError(f"{scene}: no such scene file. Give a YAML file or one of: {', '.join(BUILTIN_SCENES)}.")
    try:
        return resolve_scene(read_document(path), str(scene), path.parent)
    except UserError as error:
        error.parameters = ()  # The remedy is in the file, not in a caller's parameter of the same name.
        raise


def resolve_scene(document: object, source: str, base_directory: Path) -> Scene:
    """Validate a scene document and load the files that it refers to.

    Args:
        document: The parsed YAML.
        source: The document's name in error messages.
        base_directory: The directory that relative paths start from.

    Returns:
        The scene with its meshes loaded.

    Raises:
        UserError: If the document, or a file that it refers to, is invalid.
    """
    spec = parse_scene(document, source)
    body_ids = _assign_body_ids(spec, source)
    parts = {
        name: _load_part(name, body_ids[name], part_spec, source, base_directory)
        for name, part_spec in spec.parts.items()
    }
    fixtures = {}
    for name, fixture_spec in spec.fixtures.items():
        for part_name, part in parts.items():
            if fixture_spec.mesh == _BUILTIN_GRIPPER and part.spec.grasp and part.spec.grasp.fixture == name:
                with prefix_errors(source, f"fixtures.{name}"):
                    fixture_spec, parts[part_name] = _fit_gripper(fixture_spec, part, part.spec.grasp)
        with prefix_errors(source, f"fixtures.{name}.mesh"):
            fixtures[name] = _load_fixture(name, body_ids[name], fixture_spec, base_directory)

    resolved_fields: dict[str, Any] = {
        "parts": {name: part.spec for name, part in parts.items()},
        "fixtures": {name: fixture.spec for name, fixture in fixtures.items()},
    }
    if spec.camera.file is not None:
        with prefix_errors(source, "camera.file"):
            camera = read_camera(resolve_path(spec.camera.file, base_directory))
            intrinsics = Intrinsics(**dataclasses.asdict(camera))
        resolved_fields["camera"] = spec.camera.model_copy(update={"intrinsics": intrinsics, "file": None})
    if spec.textures is not None:
        texture_directory = resolve_path(spec.textures, base_directory).resolve()
        if not texture_directory.is_dir():
            raise UserError(f"{source}: textures: {texture_directory} is not a directory. Give a directory of images.")
        resolved_fields["textures"] = str(texture_directory)
    with prefix_errors(source, "clutter"):
        resolved_fields["clutter"] = resolve_clutter(spec.clutter, base_directory)
    for field, index_assets in (("hdris", index_hdris), ("materials", index_pbr_materials)):
        if (directory := getattr(spec, field)) is not None:
            resolved_fields[field] = str(resolve_path(directory, base_directory).resolve())
            with prefix_errors(source, field):
                index_assets(Path(resolved_fields[field]))  # This checks the header of every file.
    with prefix_errors(source, "container.mesh"):
        container = None if spec.container is None else load_container(spec.container, base_directory)
    with prefix_errors(source, "background.mesh"):
        background = None if spec.background is None else load_background(spec.background, base_directory)
    resolved_fields["container"] = None if container is None else container.spec
    resolved_fields["background"] = None if background is None else background.spec
    scene = Scene(
        source=source,
        spec=spec.model_copy(update=resolved_fields),
        parts=_raise_to_container_floor(parts, container),
        fixtures=fixtures,
        container=container,
        background=background,
    )
    check_container_capacity(scene)
    check_container_floor(scene)
    return scene


def build_scene(spec: SceneFile, meshes: dict[str, Mesh], source: str) -> Scene:
    """Build a scene from an already resolved specification, such as a dataset's.

    Args:
        spec: The resolved scene file.
        meshes: As `Scene.meshes` returns them.
        source: The scene's name in error messages.

    Returns:
        The scene.
    """
    parts = {name: _make_part(name, part_spec, meshes[name]) for name, part_spec in spec.parts.items()}
    fixtures = {name: _make_body(name, fixture_spec, meshes[name]) for name, fixture_spec in spec.fixtures.items()}
    if spec.container is None:
        container = None
    elif spec.container.is_builtin:
        container = make_builtin_container(spec.container)
    else:
        container = make_mesh_container(spec.container, meshes[CONTAINER_MESH_NAME])
    parts = _raise_to_container_floor(parts, container)
    background = None
    if spec.background is not None:
        background = Scenery(spec=spec.background, mesh=meshes[BACKGROUND_MESH_NAME], hulls=None)
    return Scene(source=source, spec=spec, parts=parts, fixtures=fixtures, container=container, background=background)


def _raise_to_container_floor(parts: dict[str, Part], container: Container | None) -> dict[str, Part]:
    """Move the rest poses of the parts that are not held from the tabletop to the container's floor."""
    if container is None:
        return parts
    lift = make_pose(translation=(0.0, 0.0, container.interior.floor_height))
    return {
        name: part if part.spec.grasp else dataclasses.replace(part, rest_poses=lift @ part.rest_poses)
        for name, part in parts.items()
    }


def _assign_body_ids(spec: SceneFile, source: str) -> dict[str, int]:
    body_ids: dict[str, int] = {}
    for position, (name, part) in enumerate(spec.parts.items(), 1):
        candidate_ids = (part.id, parse_bop_object_id(Path(part.mesh)), position)
        body_ids[name] = next(body_id for body_id in candidate_ids if body_id is not None)
    for name, fixture in spec.fixtures.items():
        body_ids[name] = max(body_ids.values()) + 1 if fixture.id is None else fixture.id
    name_by_id: dict[int, str] = {}
    for name, body_id in body_ids.items():
        first_name = name_by_id.setdefault(body_id, name)
        if first_name != name:
            raise UserError(f"{source}: {first_name} and {name} both have id {body_id}. Set id on one of them.")
    return body_ids


def _fit_gripper(spec: FixtureSpec, part: Part, grasp: Grasp) -> tuple[FixtureSpec, Part]:
    """Return the built-in gripper with its jaws fitted to `part`, and the part centered between them."""
    is_default_peg = part.spec.mesh == _BUILTIN_PEG and part.spec.scale == 1
    is_default_gripper = spec.scale == 1 and spec.opening is None and spec.reach is None
    if is_default_peg and is_default_gripper and grasp == Grasp(fixture=grasp.fixture):
        return spec, part  # The default jaws are designed for this grasp.
    if spec.origin != PoseSpec():
        raise UserError("the built-in gripper's origin is already its grasp center. Remove origin.")

    jaws = fit_jaws(part.mesh, grasp, spec.scale)
    offset = jaws.offset if grasp.offset is None else grasp.offset
    min_opening = jaws.opening + 2 * abs(offset - jaws.offset)
    for field, value, minimum in (("opening", spec.opening, min_opening), ("reach", spec.reach, jaws.reach)):
        if value is not None and value < _MIN_JAW_RATIO * minimum:
            raise UserError(f"{field} is {value:g}, but {part.name} needs {minimum:.4g}. Remove it to have it fitted.")
    fitted_spec = spec.model_copy(update={"opening": spec.opening or min_opening, "reach": spec.reach or jaws.reach})
    part_spec = part.spec.model_copy(update={"grasp": grasp.model_copy(update={"offset": offset})})
    rest_poses, _ = _compute_rest_poses(part.mesh, part_spec)
    return fitted_spec, dataclasses.replace(part, spec=part_spec, rest_poses=rest_poses)


def _load_fixture(name: str, body_id: int, spec: FixtureSpec, base_directory: Path) -> Body[FixtureSpec]:
    mesh = load_spec_mesh(spec, base_directory)
    spec = resolve_colors(spec, mesh)
    if spec.opening is not None or spec.reach is not None:
        if spec.mesh != _BUILTIN_GRIPPER or spec.opening is None or spec.reach is None:
            raise UserError(
                f"opening and reach apply only to {_BUILTIN_GRIPPER}, which needs both if it is empty. Remove them."
            )
        mesh = make_gripper((spec.opening / spec.scale, spec.reach / spec.scale))
        mesh = dataclasses.replace(mesh, vertices=mesh.vertices * spec.scale)
    mesh = dataclasses.replace(mesh, vertices=transform_points(spec.origin.to_matrix(), mesh.vertices))
    return _make_body(name, spec.model_copy(update={"id": body_id}), mesh)


def _load_part(name: str, body_id: int, spec: PartSpec, source: str, base_directory: Path) -> Part:
    with prefix_errors(source, f"parts.{name}.mesh"):
        mesh = load_spec_mesh(spec, base_directory)
    spec = resolve_colors(spec, mesh)
    with prefix_errors(source, f"parts.{name}.symmetries"):
        symmetries = spec.symmetries or resolve_symmetry_spec(mesh, spec, resolve_path(spec.mesh, base_directory))
        check_symmetries(symmetries, mesh)
    with prefix_errors(source, f"parts.{name}.keypoints"):
        check_keypoints(spec.keypoints, mesh)
    return _make_part(name, spec.model_copy(update={"id": body_id, "symmetries": symmetries}), mesh)


def _make_body[Spec: BodySpec](name: str, spec: Spec, mesh: Mesh) -> Body[Spec]:
    hull_vertices, hull_volume_fraction = compute_convex_hull(mesh)
    return Body(
        name=name,
        id=spec.id or 0,
        spec=spec,
        mesh=mesh,
        hull_vertices=hull_vertices,
        hull_volume_fraction=hull_volume_fraction,
    )


def _make_part(name: str, spec: PartSpec, mesh: Mesh) -> Part:
    rest_poses, rest_probabilities = _compute_rest_poses(mesh, spec)
    return Part(**vars(_make_body(name, spec, mesh)), rest_poses=rest_poses, rest_probabilities=rest_probabilities)


def _load_stable_poses(mesh: Mesh) -> tuple[Array, Array]:
    """Return the result of `compute_stable_poses`. That of a large mesh is cached on disk."""
    if len(mesh.faces) < _MIN_CACHED_FACE_COUNT:
        return compute_stable_poses(mesh)
    arrays = load_or_compute_arrays(
        "stable_poses",
        _STABLE_POSES_CACHE_VERSION,
        (mesh.vertices, mesh.faces),
        lambda: dict(zip(("poses", "probabilities"), compute_stable_poses(mesh), strict=True)),
    )
    return arrays["poses"], arrays["probabilities"]


def _compute_rest_poses(mesh: Mesh, spec: PartSpec) -> tuple[Array, Array]:
    """Return the (k, 4, 4) `plane_from_part` poses and their (k,) sampling probabilities."""
    if spec.grasp is not None:
        rest_pose = (
            HOLDER_FROM_GRASP_PLANE.T
            @ make_pose(translation=(0.0, spec.grasp.offset or 0.0, 0.0))
            @ make_pose_from_rpy(spec.grasp.rpy_deg)
            @ make_pose(translation=-mesh.center)
        )
    elif spec.rest == "upright":
        rotation = np.roll(np.eye(3), 2 - "xyz".index(spec.up), axis=0)  # The cyclic permutation that takes up to z.
        center_x, center_y, _ = rotation @ mesh.center
        rest_pose = make_pose(rotation, (-center_x, -center_y, -(rotation @ mesh.bounds[0])[2]))
    else:
        stable_poses, weights = _load_stable_poses(mesh)
        if spec.rest == "stable":
            # Mix with a uniform distribution: operators also place a part on faces that a drop rarely ends on.
            return stable_poses, (weights / weights.sum() + 1 / len(weights)) / 2
        rest_pose = stable_poses[weights.argmax()]
    return rest_pose[None], np.ones(1)
