"""The text form of a pick list."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from activepose.capture.notations import Notation
from activepose.picking.results import REASON_DESCRIPTIONS


def format_picks(results: Mapping[str, Any], notation: Notation) -> list[str]:
    """Describe each pick and then each unpickable instance in one line.

    Args:
        results: The keys of `PickList.to_json`.
        notation: The notation of the grasp poses.
    """
    pick_lines = [
        f"pick {rank}: {pick['part']} {pick['instance']}, grasp {pick['grasp']}: "
        f"{notation.text(np.array(pick['base_from_grasp']))}  "
        f"quality {pick['quality']:.2f}, clearance {1000 * pick['clearance']:.1f} mm"
        for rank, pick in enumerate(results["picks"], 1)
    ]
    reason_lines = [
        f"not pickable: {part['part']} {part['instance']}: {REASON_DESCRIPTIONS[part['reason']]}"
        for part in results["unpickable"]
    ]
    return pick_lines + reason_lines
