"""Count the images whose depth is refused, as measured and after a change of its unit or its registration.

    python benchmarks/depth_checks.py MODEL DATA [--stride N] [--conditions NAME...]

`DATA` is a BOP directory or a dataset with depth. `accepted` counts the poses in altered images that are not refused.
"""

import argparse
import itertools
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from activepose.dataset.view_source import open_view_source
from activepose.errors import UserError
from activepose.estimation.model import Model
from activepose.estimation.observation import Observation, read_observation


class Alteration(NamedTuple):
    """A `factor` on the depth, a `zoom` about the principal point, and a `shift` along x in pixels."""

    factor: float = 1.0
    zoom: float = 1.0
    shift: float = 0.0


CONDITIONS = {
    "unchanged": Alteration(),
    "times-10": Alteration(factor=10),
    "times-25.4": Alteration(factor=25.4),
    "times-0.1": Alteration(factor=0.1),
    "times-1.1": Alteration(factor=1.1),
    "shift-25": Alteration(shift=25),
    "zoom-0.75": Alteration(zoom=0.75),
}


def alter_depth(observation: Observation, alteration: Alteration) -> Observation:
    """Return an observation that has depth, with that depth altered."""
    assert observation.depth is not None, "DATA has no depth."
    camera = observation.observed.camera
    factor, zoom, shift = alteration
    transform = np.array([[zoom, 0, (1 - zoom) * camera.cx + shift], [0, zoom, (1 - zoom) * camera.cy]])
    depth = cv2.warpAffine(factor * observation.depth, transform, camera.size, flags=cv2.INTER_NEAREST)
    return replace(observation, depth=depth)


def count_outcomes(model: Model, observations: list[Observation], alteration: Alteration) -> tuple[int, int]:
    """Return the number of refused images, and of accepted poses in the others if the depth is altered."""
    refused_count = 0
    accepted_count = 0
    for observation in observations:
        try:
            view = model.predict_view(alter_depth(observation, alteration))
        except UserError:
            refused_count += 1
        else:
            if alteration != Alteration():
                accepted_count += sum(estimate.accepted for estimate in model.fuse_views([view]))
    return refused_count, accepted_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--stride", type=int, default=1, help="use every N-th group")
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=CONDITIONS)
    arguments = parser.parse_args()
    groups = itertools.islice(open_view_source(arguments.data, 1).iter_groups(), 0, None, arguments.stride)
    observations = [read_observation(group[0]) for group in groups]
    print("| depth | images | refused | accepted |\n| --- | --- | --- | --- |")
    with Model(arguments.model) as model:
        for name in arguments.conditions:
            refused_count, accepted_count = count_outcomes(model, observations, CONDITIONS[name])
            print(f"| {name} | {len(observations)} | {refused_count} | {accepted_count} |", flush=True)


if __name__ == "__main__":
    main()
