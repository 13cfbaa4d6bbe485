"""Compute one model's errors under subsets of the views."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from activepose.dataset.reader import Dataset
from activepose.errors import UserError
from activepose.estimation.estimate import Estimate
from activepose.estimation.model import Model
from activepose.estimation.observation import read_observation
from activepose.evaluation.groups import EvaluationGroup
from activepose.evaluation.matching import iter_instance_errors
from activepose.evaluation.metrics import ERROR_COLUMNS, POSITION_COLUMN, PoseErrorMetrics
from activepose.evaluation.recall import RecallAccumulator
from activepose.evaluation.rejections import Rejection, accept_unverified_estimates, find_rejection
from activepose.geometry.poses import Array

type ViewSubset = tuple[str, ...]  # Transform names, in the scene's order.

# A single thread leaves cores idle during image decoding and between network layers.
_THREAD_COUNT = 2


@dataclass(frozen=True, eq=False)
class SubsetErrors:
    """The errors of one view subset in each group.

    Attributes:
        evaluated: (groups,) bool, true where the group was selected and has all views of the subset.
        errors: (groups, 5) values of `ERROR_COLUMNS`. NaN where the group was not evaluated, or an instance has no
            accepted pose.
    """

    evaluated: Array
    errors: Array

    @property
    def accepted(self) -> Array:
        """(groups,) bool, true where every scored instance has an accepted pose."""
        return ~np.isnan(self.errors[:, POSITION_COLUMN])

    @property
    def failed(self) -> Array:
        """(groups,) bool, true where the group was evaluated but not accepted."""
        return self.evaluated & ~self.accepted

    def select_groups(self, group_mask: Array) -> SubsetErrors:
        """Return a copy in which only the groups in the (groups,) boolean `group_mask` count as evaluated."""
        return SubsetErrors(
            evaluated=self.evaluated & group_mask, errors=np.where(group_mask[:, None], self.errors, np.nan)
        )


class SubsetScorer:
    """Runs a model on evaluation groups, and fuses its per-view predictions for any subsets of the views.

    Args:
        model: The model to evaluate.
        dataset: The dataset that holds the images.
        groups: The groups to evaluate on.
        on_image: Called once for each image, when its group is first evaluated.
        no_depth: Whether to ignore the depth images.

    Attributes:
        metrics_by_part: The metrics by part name.
        single_view_recall: The recall of each view's own estimates, over the groups evaluated so far.
        all_views_recall: The recall of the estimates from all views, over the same groups.
        fused_estimates: By index into `groups`, the estimates from all views, as they are scored.
        rejections: By index into `groups`, why the first scored instance without an accepted pose from all views has
            none. Groups without such an instance are omitted.
    """

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        groups: Sequence[EvaluationGroup],
        on_image: Callable[[], None],
        *,
        no_depth: bool = False,
    ) -> None:
        self.model = model
        self.groups = groups
        self.metrics_by_part = {name: PoseErrorMetrics(part) for name, part in model.scene.parts.items()}
        self.single_view_recall = RecallAccumulator(model.scene, self.metrics_by_part)
        self.all_views_recall = RecallAccumulator(model.scene, self.metrics_by_part)
        self.fused_estimates: dict[int, list[Estimate]] = {}
        self.rejections: dict[int, Rejection] = {}
        self._dataset = dataset
        self._on_image = on_image
        self._no_depth = no_depth
        self._prediction_cache: dict[int, dict[str, Any]] = {}

    def evaluate_subsets(
        self, subsets: Sequence[ViewSubset], group_mask: Array | None = None
    ) -> dict[ViewSubset, SubsetErrors]:
        """Compute the errors of view subsets.

        Args:
            subsets: The subsets to fuse.
            group_mask: (groups,) bool selection of the groups to evaluate. By default all.

        Returns:
            The errors of each subset.

        Raises:
            UserError: If the model cannot process one of the images.
        """
        group_count = len(self.groups)
        errors_by_subset = {
            subset: SubsetErrors(
                evaluated=np.zeros(group_count, bool), errors=np.full((group_count, len(ERROR_COLUMNS)), np.nan)
            )
            for subset in subsets
        }
        indices = list(range(group_count)) if group_mask is None else np.flatnonzero(group_mask).tolist()
        with ThreadPoolExecutor(_THREAD_COUNT) as executor:
            fusion_results = executor.map(lambda index: self._fuse_subsets(index, subsets), indices)
            for index, estimates_by_subset in zip(indices, fusion_results, strict=True):
                for subset in errors_by_subset.keys() & estimates_by_subset.keys():
                    group_error = self.compute_group_error(self.groups[index], subset, estimates_by_subset[subset])
                    errors_by_subset[subset].evaluated[index] = True
                    errors_by_subset[subset].errors[index] = group_error
                if index not in self.fused_estimates:
                    self._record_group(index, estimates_by_subset)
        return errors_by_subset

    def compute_group_error(self, group: EvaluationGroup, subset: ViewSubset, estimates: list[Estimate]) -> Array:
        """Compute the error of a subset's estimates in its first view.

        Returns:
            (5,) values of `ERROR_COLUMNS`: signed for one instance, and the mean absolute error for several. NaN if
            an instance has no accepted pose.
        """
        view = group.views[subset[0]]
        estimates = accept_unverified_estimates(self.model, estimates)
        instance_errors = [errors for _, _, errors in iter_instance_errors(view, estimates, self.metrics_by_part)]
        return instance_errors[0] if len(instance_errors) == 1 else np.abs(instance_errors).mean(axis=0)

    def _record_group(self, index: int, estimates_by_subset: dict[ViewSubset, list[Estimate]]) -> None:
        views = self.groups[index].views
        estimates = estimates_by_subset[tuple(views)]
        self.fused_estimates[index] = accept_unverified_estimates(self.model, estimates)
        first_view = self.groups[index].first_view
        for instance, estimate, _ in iter_instance_errors(first_view, estimates, self.metrics_by_part):
            if estimate is None:
                self.rejections.setdefault(index, find_rejection(estimates, instance.part))
        for name, view in views.items():
            self.single_view_recall.add_view(
                view, accept_unverified_estimates(self.model, estimates_by_subset[(name,)])
            )
            self.all_views_recall.add_view(view, self.fused_estimates[index])
            self._on_image()

    def _fuse_subsets(self, index: int, subsets: Sequence[ViewSubset]) -> dict[ViewSubset, list[Estimate]]:
        """Fuse the subsets that a group has. Its first evaluation adds the subsets that `_record_group` needs."""
        group = self.groups[index]
        predictions = self._prediction_cache.get(index)
        if predictions is None:
            predictions = {name: self._predict_view(group, name) for name in group.views}
            if not self.model.capabilities.predictions_retain_images:
                self._prediction_cache[index] = predictions
        available_subsets = [subset for subset in subsets if all(name in predictions for name in subset)]
        if index not in self.fused_estimates:
            available_subsets += [(name,) for name in group.views]
            available_subsets.append(tuple(group.views))
        return {
            subset: self.model.fuse_views([predictions[name] for name in subset])
            for subset in dict.fromkeys(available_subsets)
        }

    def _predict_view(self, group: EvaluationGroup, view_name: str) -> Any:
        view = group.views[view_name]
        observation = read_observation(self._dataset[view.image_index], no_depth=self._no_depth)
        try:
            return self.model.predict_view(observation)
        except UserError as error:
            raise UserError(f"{self._dataset.source}: group {group.group_index}, view {view_name}: {error}") from None
