"""The input of an estimator."""

from dataclasses import dataclass

from activepose.dataset.bop.reader import BopImage
from activepose.dataset.reader import Sample
from activepose.geometry.poses import Array
from activepose.scenes.observed import Observed


@dataclass(frozen=True, eq=False)
class Observation:
    """One image with its camera and reported poses. It never holds ground truth.

    Attributes:
        rgb: (height, width, 3) uint8 image as the camera took it, with its distortion. `Model` also takes
            a gray one.
        observed: The camera and the poses that the cell reported for this image.
        depth: (height, width) floating-point z in meters, registered to `rgb`, or None. Zero means no measurement,
            and `Model` also takes NaN and infinity for that.
    """

    rgb: Array
    observed: Observed
    depth: Array | None = None


def read_observation(view: Sample | BopImage, *, no_depth: bool = False) -> Observation:
    """Decode one stored view. A render gives the depth of its simulated sensor, never the exact depth.

    Args:
        view: An image of a dataset or a BOP directory.
        no_depth: Whether to leave its depth unread.

    Returns:
        The observation.

    Raises:
        UserError: If the view's data is invalid.
    """
    return Observation(rgb=view.colour, observed=view.observed, depth=None if no_depth else view.sensor_depth)
