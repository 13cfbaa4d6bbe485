"""Evidence from depth about whether anything remains on the floor."""

from typing import Literal, NamedTuple

import numpy as np
from scipy import ndimage

from activepose.geometry.poses import Array
from activepose.picking.free_space import find_free_points
from activepose.picking.layout import Layout
from activepose.picking.part_shapes import PartShape
from activepose.picking.point_clouds import thin_points
from activepose.picking.snapshot import Snapshot

_MIN_AREA_FRACTION = 0.25  # Of the least area that a part covers. A smaller region is not a part.
_MAX_SUNKEN_FRACTION = 0.5  # Of the floor. With more below its stated height, parts could lie under the tested layer.


class FloorEvidence(NamedTuple):
    """The result of `assess_floor`.

    Attributes:
        state: "occupied" if something is measured above the floor, "empty" if the free space leaves no room for a part,
            and otherwise "unknown".
        unobserved_points: (n, 3) points of the tested layer that are not known to be free, in the table frame.
    """

    state: Literal["occupied", "empty", "unknown"]
    unobserved_points: Array


def assess_floor(layout: Layout, shapes: list[PartShape], snapshot: Snapshot) -> FloorEvidence:
    """Test a layer of points that any part on the floor would hide: at half the height of the lowest one.

    Args:
        layout: The cell's layout.
        shapes: The parts that may be there.
        snapshot: The measurements.

    Returns:
        The evidence. Detections play no role in it.
    """
    spacing = layout.spacing
    layer_offset = min(shape.min_height for shape in shapes) / 2
    min_cell_count = max(1.0, _MIN_AREA_FRACTION * min(shape.min_area for shape in shapes) / spacing**2)
    inset = snapshot.depth_tolerance + spacing  # A wall's measured points lie this far inside it.
    axes = [np.arange(low + inset, high - inset, spacing) for low, high in layout.footprint.T]
    grid = np.stack(np.meshgrid(*axes, [layout.floor_height + layer_offset]), axis=-1)[:, :, 0]
    points = grid.reshape(-1, 3).astype(np.float32)
    is_unobserved = ~find_free_points(snapshot.measured_views, points)
    unobserved_points = points[is_unobserved]

    measured_points = snapshot.depth_cloud.points
    is_raised = measured_points[:, 2] > layout.floor_height + max(layer_offset, snapshot.depth_tolerance)
    raised_points = measured_points[is_raised & layout.is_over_footprint(measured_points, -inset)]
    if len(thin_points(raised_points * (1, 1, 0), spacing)) >= min_cell_count:
        return FloorEvidence(state="occupied", unobserved_points=unobserved_points)

    if not len(points) or layer_offset < snapshot.depth_tolerance:  # The sensor cannot tell a part from the floor.
        return FloorEvidence(state="unknown", unobserved_points=unobserved_points)
    window = round(max(shape.diameter for shape in shapes) / spacing) + 1
    window_means = ndimage.uniform_filter(is_unobserved.reshape(grid.shape[:2]).astype(float), window, mode="constant")
    is_sunken = find_free_points(snapshot.measured_views, points - np.float32((0, 0, 2 * layer_offset)))
    is_empty = window_means.max() * window**2 < min_cell_count and is_sunken.mean() < _MAX_SUNKEN_FRACTION
    return FloorEvidence(state="empty" if is_empty else "unknown", unobserved_points=unobserved_points)
