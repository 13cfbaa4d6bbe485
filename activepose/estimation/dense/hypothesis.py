"""A pose hypothesis for one instance, with its evidence from several views."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from activepose.estimation.dense.consistency import ViewConsistency
from activepose.estimation.dense.correspondences import CorrespondencePrediction
from activepose.estimation.dense.object_model import ObjectModel
from activepose.geometry.poses import invert_pose
from activepose.optimization.pose_solver import PoseSolution

DEFAULT_EDGE_INLIER_FRACTION = 0.35  # Assumed for a view in which it has not been measured.
_SAME_VIEWPOINT_DISTANCE = 0.02  # As a fraction of the distance to the object.


@dataclass(frozen=True, eq=False)
class MultiViewHypothesis:
    """One instance at one pose.

    Attributes:
        object_model: The object.
        solution: The pose, and the extrinsic errors that were estimated with it.
        inlier_views: The consistency of each inlier view, by view index.
        candidate_view_count: The number of views that contain the object's center.
        edge_inlier_fractions: After refinement, the fraction of the contour that is on image edges, by view index.
        is_second_pass: Whether it was refined again, from the better of two predictions in each view.
        is_adjusted: Whether the joint solve of all instances has moved it from its own best fit to the images.
        photometric_agreements: For a part with a color pattern, its `PatchCorrelation.agreement`, by view index.
        merit_margin: If the photometric search found the pose, by how much it leads every distinct one. Else None.
        is_contested: Whether that margin is too small to decide between them.
    """

    object_model: ObjectModel
    solution: PoseSolution
    inlier_views: dict[int, ViewConsistency]
    candidate_view_count: int
    edge_inlier_fractions: dict[int, float] = field(default_factory=dict)
    is_second_pass: bool = False
    is_adjusted: bool = False
    photometric_agreements: dict[int, float] = field(default_factory=dict)
    merit_margin: float | None = None
    is_contested: bool = False

    @cached_property
    def view_weights(self) -> dict[int, float]:
        """By view index, 1 over the number of views from the same viewpoint, whose errors are the same."""
        camera_positions = [invert_pose(self.solution.get_camera_from_body(view))[:3, 3] for view in self.inlier_views]
        offsets = np.array(camera_positions) - self.solution.center
        is_same_viewpoint = cdist(offsets, offsets) < _SAME_VIEWPOINT_DISTANCE * np.linalg.norm(offsets, axis=1)
        weights = 1 / is_same_viewpoint.sum(axis=1)
        return dict(zip(self.inlier_views, weights.tolist(), strict=True))

    @property
    def depth_views(self) -> list[int]:
        """The indices of the inlier views that have usable depth."""
        return [view for view, consistency in self.inlier_views.items() if consistency.depth is not None]

    @property
    def logit(self) -> float:
        """The weighted sum of the views' logits, for comparing two poses."""
        return sum(self.view_weights[view] * consistency.logit for view, consistency in self.inlier_views.items())

    @property
    def consistency_score(self) -> float:
        """The sum of the views' consistency scores."""
        return sum(consistency.score for consistency in self.inlier_views.values())

    def get_consistency(self, view_index: int, prediction: CorrespondencePrediction) -> ViewConsistency | None:
        """Return the consistency in a view if the hypothesis uses `prediction` there, and else None."""
        consistency = self.inlier_views.get(view_index)
        return consistency if consistency is not None and consistency.prediction is prediction else None


def evaluate_inlier_views(
    object_model: ObjectModel, solution: PoseSolution, consistencies: dict[int, ViewConsistency]
) -> dict[int, ViewConsistency]:
    """Recompute each view's consistency at a new pose.

    Args:
        object_model: The object.
        solution: The new pose.
        consistencies: Gives the prediction of each view index.

    Returns:
        The new consistencies, with the same keys.
    """
    return {
        view: object_model.compute_consistency(consistency.prediction, solution.get_camera_from_body(view))
        for view, consistency in consistencies.items()
    }
