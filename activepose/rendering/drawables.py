"""A mesh's levels of detail, ready for drawing, with caches in memory and on disk."""

import itertools
import math
import threading
from dataclasses import dataclass, fields

import numpy as np
from cachetools import LRUCache, cached

from activepose.geometry.mesh.shading import ShadedMesh, build_shaded_mesh
from activepose.geometry.mesh.simplification import build_levels_of_detail, estimate_distance_quantiles
from activepose.geometry.mesh.texture_padding import pad_texture
from activepose.geometry.mesh.triangle_mesh import Mesh
from activepose.geometry.poses import Array, Pose
from activepose.io.cache import load_or_compute_arrays
from activepose.io.meshes.npz import compute_mesh_digest
from activepose.scenes.frames import Item

MAX_CACHE_BYTES = 100 << 20  # Limits the drawables that are kept for reuse after their assets are gone.
MIN_DISK_CACHE_FACE_COUNT = 1000  # A smaller mesh is simplified in a fraction of a second.
DISK_CACHE_VERSION = 3  # Increment it whenever simplification, shading or a constant below changes.
_MAX_CACHED_TEXTURE_COUNT = 64
ROBUST_ERROR_QUANTILE = 0.95
MAX_ERROR_PER_ROBUST_ERROR = 4.0


@dataclass(frozen=True, eq=False)
class Drawable:
    """A mesh relative to its own center, so that float32 suffices however distant its file's origin is.

    Attributes:
        center: (3,) center in the mesh file's frame, in meters.
        corners: (4, 8) homogeneous corners of the bounding box, relative to `center`.
        level_errors: Each level's maximum deviation from the mesh, in meters. The first is 0.
        robust_level_errors: For each level, a distance in meters that `ROBUST_ERROR_QUANTILE` of the surface is within,
            and that no point exceeds by more than the factor `MAX_ERROR_PER_ROBUST_ERROR`. It never decreases.
        levels: The levels of detail, finest first.
        texture: The mesh's own (h, w, 3) uint8 sRGB texture with padded charts, if it has one.
        is_box: Whether the mesh is a solid that fills its bounding box.
    """

    center: Array
    corners: Array
    level_errors: tuple[float, ...]
    robust_level_errors: tuple[float, ...]
    levels: tuple[ShadedMesh, ...]
    texture: Array | None
    is_box: bool

    def compute_world_from_drawable(self, item: Item) -> Pose:
        """Return the (4, 4) affine map from a level's vertices to the world frame, including the item's scale."""
        matrix = item.world_from_mesh * (*item.scale, 1.0)
        matrix[:3, 3] += matrix[:3, :3] @ self.center
        return matrix

    @property
    def nbytes(self) -> int:
        values = [self.texture, *(value for level in self.levels for value in vars(level).values())]
        return sum(value.nbytes for value in values if isinstance(value, np.ndarray))


def _get_cache_size(drawable: Drawable) -> int:
    """Cap the size, so that a drawable over the limit evicts all others instead of being rebuilt for each use."""
    return min(drawable.nbytes, MAX_CACHE_BYTES)


@cached(LRUCache(MAX_CACHE_BYTES, _get_cache_size), key=compute_mesh_digest, condition=threading.Condition())
def load_drawable(mesh: Mesh) -> Drawable:
    """Return the drawable of `mesh`. Only the first call on a machine simplifies a large mesh, which takes seconds."""
    if len(mesh.faces) < MIN_DISK_CACHE_FACE_COUNT:
        arrays = _build_level_arrays(mesh)
    else:
        inputs = (compute_mesh_digest(mesh),)
        arrays = load_or_compute_arrays(
            "levels_of_detail", DISK_CACHE_VERSION, inputs, lambda: _build_level_arrays(mesh)
        )
    levels = tuple(_unpack_level(arrays, index) for index in range(len(arrays["errors"])))
    centered_bounds = mesh.bounds - mesh.center
    return Drawable(
        center=mesh.center,
        corners=np.array([(*corner, 1.0) for corner in itertools.product(*centered_bounds.T)]).T,
        level_errors=tuple(arrays["errors"].tolist()),
        robust_level_errors=tuple(arrays["robust_errors"].tolist()),
        levels=levels,
        texture=_load_padded_texture(mesh),
        is_box=levels[0].is_closed and _is_solid_box(mesh),
    )


def _load_padded_texture(mesh: Mesh) -> Array | None:
    if mesh.texture is None or len(mesh.faces) < MIN_DISK_CACHE_FACE_COUNT:
        return pad_texture(mesh)
    return load_or_compute_arrays(
        "padded_texture",
        DISK_CACHE_VERSION,
        (compute_mesh_digest(mesh),),
        lambda: {"texture": np.asarray(pad_texture(mesh))},
        max_entry_count=_MAX_CACHED_TEXTURE_COUNT,
    )["texture"]


def _build_level_arrays(mesh: Mesh) -> dict[str, Array]:
    errors, level_meshes = zip(*build_levels_of_detail(mesh), strict=True)
    quantiles = [0.0, *estimate_distance_quantiles(mesh, level_meshes[1:], ROBUST_ERROR_QUANTILE)]
    robust_errors = np.maximum(quantiles, np.divide(errors, MAX_ERROR_PER_ROBUST_ERROR))
    arrays = {"errors": np.array(errors), "robust_errors": np.maximum.accumulate(robust_errors)}
    max_extent = float(np.ptp(mesh.bounds, axis=0).max())
    for index, level_mesh in enumerate(level_meshes):
        level = build_shaded_mesh(level_mesh, mesh.center, max_extent)
        arrays |= {f"{name}_{index}": np.asarray(value) for name, value in vars(level).items()}
    return arrays


def _unpack_level(arrays: dict[str, Array], index: int) -> ShadedMesh:
    values = {field.name: arrays[f"{field.name}_{index}"] for field in fields(ShadedMesh)}
    is_closed = bool(values.pop("is_closed"))
    return ShadedMesh(**values, is_closed=is_closed)


def _is_solid_box(mesh: Mesh) -> bool:
    """Whether the closed mesh has the volume of its bounding box."""
    volume = np.linalg.det((mesh.vertices - mesh.center)[mesh.faces]).sum() / 6
    return math.isclose(volume, np.ptp(mesh.bounds, axis=0).prod(), rel_tol=1e-9)
