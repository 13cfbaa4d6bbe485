"""Label real images with a model's own multi-view estimates, for self-training."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from activepose.capture.labeling import Labeler
from activepose.dataset.real_images import encode_lossless_image
from activepose.dataset.records import ImageRecord, encode_view
from activepose.dataset.view_source import ViewGroup
from activepose.estimation.dense.contour_correction import ContourResiduals
from activepose.estimation.estimate import Estimate
from activepose.estimation.model import Model
from activepose.estimation.observation import read_observation
from activepose.scenes.schema import CAMERA

_MIN_PRESENT_SUPPORT = 0.5
_MIN_INLIER_VIEWS = 2  # A pose from one view would only repeat that view's error.


class PseudoLabeler:
    """Turn groups of unlabeled views into training records.

    Args:
        model: A model that provides verdicts and supports contour correction.
        labeler: Renders masks and crops for the model's scene.
        no_depth: Whether to ignore the views' depth images.

    Attributes:
        contour_residuals: By part name, one entry for each accepted multi-view estimate so far.
    """

    def __init__(self, model: Model, labeler: Labeler, *, no_depth: bool = False) -> None:
        self._no_depth = no_depth
        self._model = model
        self._labeler = labeler
        self.contour_residuals: defaultdict[str, list[ContourResiduals]] = defaultdict(list)

    def label_group(self, group: ViewGroup) -> Iterator[ImageRecord]:
        """Yield a record for each view that is an inlier of an accepted multi-view estimate.

        A group with a rejected estimate of a part that is probably there yields none: training would treat that part
        as background.
        """
        group = copy_view_group(group)
        predictions = predict_views(self._model, group, no_depth=self._no_depth)
        estimates = [
            estimate
            for estimate in self._model.fuse_views(predictions)
            if estimate.verdict != "unsupported" or estimate.support >= _MIN_PRESENT_SUPPORT
        ]
        for estimate in estimates:
            if estimate.accepted and len(estimate.inlier_views) >= _MIN_INLIER_VIEWS:
                residuals = self._model.measure_contour_residuals(predictions, estimate)
                self.contour_residuals[estimate.part].append(residuals)
        if not all(estimate.accepted for estimate in estimates):
            return
        for view_index, view in enumerate(group):
            approximate_indices = [
                index
                for index, estimate in enumerate(estimates)
                if view_index not in estimate.inlier_views or len(estimate.inlier_views) < _MIN_INLIER_VIEWS
            ]
            if len(approximate_indices) < len(estimates):
                yield self._encode_labeled_view(view, estimates, approximate_indices)

    def _encode_labeled_view(
        self, view: Any, estimates: Sequence[Estimate], approximate_indices: list[int]
    ) -> ImageRecord:
        """Encode one view. The poses of fixtures are only reported, so they count as approximate too."""
        scene = self._model.scene
        observed = view.observed
        corrections = estimates[0].corrections
        world_from_camera = corrections.get_world_pose(observed, CAMERA)
        poses = [(estimate.part, world_from_camera @ estimate.camera_from_part(observed)) for estimate in estimates]
        fixture_names = [name for name in scene.fixtures if name in observed.world_from_frame]
        poses += [(name, corrections.get_world_pose(observed, name)) for name in fixture_names]
        approximate_indices = [*approximate_indices, *range(len(estimates), len(poses))]
        world_from_frame = observed.world_from_frame or dict.fromkeys(scene.parts, np.eye(4))
        cell_observed = dataclasses.replace(observed, world_from_frame=world_from_frame, has_cell_poses=True)
        record = encode_lossless_image(view.colour, None) | encode_view(cell_observed)
        labels = self._labeler.encode_labels(
            view.colour, observed.camera, world_from_camera, poses, approximate_indices
        )
        return record | labels


def copy_view_group(group: ViewGroup) -> ViewGroup:
    """Copy views without their cached pixels, so that decoding the copies does not grow a long-lived list of groups."""
    return [dataclasses.replace(view) for view in group]


def predict_views(model: Model, group: ViewGroup, *, no_depth: bool = False) -> list[Any]:
    """Run `model.predict_view` on each view of `group`."""
    return [model.predict_view(read_observation(view, no_depth=no_depth)) for view in group]
