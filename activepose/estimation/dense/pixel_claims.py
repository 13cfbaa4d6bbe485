"""The pixels of one view that a hypothesis explains, and their overlap with those of another."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial.distance import cdist

from activepose.estimation.dense.consistency import ViewConsistency
from activepose.estimation.dense.hypothesis import MultiViewHypothesis
from activepose.geometry.cameras import Camera
from activepose.geometry.image_pyramid import resample_image
from activepose.geometry.poses import Array


class PixelClaim(NamedTuple):
    """A region of one view.

    Attributes:
        camera: A crop of the view.
        mask: (height, width) uint8 image in that crop, which is 1 in the region and 0 elsewhere.
    """

    camera: Camera
    mask: Array

    def compute_overlap(self, other: PixelClaim) -> float:
        """Return the fraction of this region that is inside `other`, which must be of the same view."""
        other_mask = resample_image(other.mask, other.camera, self.camera, cv2.INTER_NEAREST)
        return cv2.countNonZero(cv2.bitwise_and(self.mask, other_mask)) / max(cv2.countNonZero(self.mask), 1)


def get_pixel_claim(consistency: ViewConsistency) -> PixelClaim:
    """Return the pixels whose measured depth is on the pose's surface, or without depth the predicted visible mask."""
    if consistency.depth is not None:
        return PixelClaim(camera=consistency.depth.camera, mask=consistency.depth.is_inlier.view(np.uint8))
    prediction = consistency.prediction
    return PixelClaim(camera=prediction.camera, mask=(prediction.mask_logits[0] > 0).view(np.uint8))


def find_adjacent_pairs(hypotheses: Sequence[MultiViewHypothesis]) -> Array:
    """Find the pairs that can intersect or claim the same pixels. It is the only step that visits every pair.

    Args:
        hypotheses: n hypotheses in one set of views.

    Returns:
        The (n, n) mask of the pairs whose bounding spheres overlap as seen from an inlier view of either.
    """
    is_adjacent = np.zeros((len(hypotheses), len(hypotheses)), bool)
    radii = np.array([hypothesis.object_model.diameter / 2 for hypothesis in hypotheses])
    for view in {view for hypothesis in hypotheses for view in hypothesis.inlier_views}:
        centers = np.array([hypothesis.solution.get_center_in_camera(view) for hypothesis in hypotheses])
        distances = np.maximum(np.linalg.norm(centers, axis=1), radii)
        directions = centers / distances[:, None]
        angular_radii = np.arcsin(radii / distances)
        is_inlier = np.array([view in hypothesis.inlier_views for hypothesis in hypotheses])
        overlaps = cdist(directions, directions) < np.add.outer(angular_radii, angular_radii)
        is_adjacent |= overlaps & np.logical_or.outer(is_inlier, is_inlier)
    return is_adjacent
