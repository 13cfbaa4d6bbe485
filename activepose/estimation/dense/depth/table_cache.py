"""The disk cache of the tables that the depth search renders from a mesh, which take about 0.5 s for each object."""

from collections.abc import Callable, Mapping

from activepose.estimation.dense.config import ObjectConfig
from activepose.estimation.dense.contour_renderer import ContourRenderer
from activepose.estimation.dense.view_templates import ViewTemplates
from activepose.geometry.poses import Array
from activepose.io.cache import load_or_compute_arrays

_CACHE_VERSION = 1  # Increment it whenever the code or a constant of a cached table changes.
_MAX_ENTRY_COUNT = 128

type TableFunction = Callable[[ObjectConfig, ViewTemplates, ContourRenderer], Mapping[str, Array]]


def load_depth_tables(
    kind: str, compute: TableFunction, config: ObjectConfig, templates: ViewTemplates, renderer: ContourRenderer
) -> dict[str, Array]:
    """Return `compute(config, templates, renderer)`, from the cache's subdirectory `kind` if it is there."""
    return load_or_compute_arrays(
        kind,
        _CACHE_VERSION,
        (renderer.mesh_digest, config.model_dump_json(exclude={"name"}), templates.rotations, templates.points),
        lambda: compute(config, templates, renderer),
        max_entry_count=_MAX_ENTRY_COUNT,
    )
