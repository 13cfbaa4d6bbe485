"""`score-bop`: the average recall of a results file, by the rules of BOP's 6D localization task."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from activepose.arguments import validate_arguments
from activepose.dataset.bop.layout import find_bop_root
from activepose.dataset.bop.models import EvaluationModel, read_evaluation_models
from activepose.dataset.bop.reader import BopImage, BopLabel
from activepose.dataset.bop.results import (
    MIN_TARGET_VISIBLE_FRACTION,
    TARGETS_FILENAME,
    read_bop_results,
    read_bop_targets,
)
from activepose.dataset.view_source import BopDirectory
from activepose.errors import UserError
from activepose.evaluation.metrics import compute_max_distances
from activepose.evaluation.recall import MSPD_THRESHOLDS_PIXELS, MSSD_THRESHOLDS_DIAMETERS
from activepose.evaluation.visible_surface import compute_vsd
from activepose.geometry.poses import Array, Pose
from activepose.rendering.assets import prepare_label_assets
from activepose.rendering.labels import LabelPass
from activepose.rendering.stage import Stage
from activepose.scenes.frames import Frame, Item

_VSD_TOLERANCES_DIAMETERS = 0.05 * np.arange(1, 11)
_VSD_THRESHOLDS = 0.05 * np.arange(1, 11)


@dataclass(frozen=True)
class AverageRecall:
    """Recalls from 0 to 1, each averaged over its thresholds.

    Attributes:
        instance_count: The number of targets.
        vsd: Visible Surface Discrepancy. None unless every scored image has depth.
        mssd: Maximum Symmetry-aware Surface Distance.
        mspd: Maximum Symmetry-aware Projection Distance.
        average: BOP's score, the mean of the three. None if `vsd` is.
    """

    instance_count: int
    vsd: float | None
    mssd: float
    mspd: float
    average: float | None


@dataclass(frozen=True)
class BopScores:
    """The result of `score_bop`.

    Attributes:
        overall: Over all targets, each with the same weight.
        by_object: By object id.
    """

    overall: AverageRecall
    by_object: dict[int, AverageRecall]


@validate_arguments
def score_bop(
    directory: Path | str,
    results: Path | str,
    *,
    sensor: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> BopScores:
    """Score a results file of any method against a labeled BOP directory.

    Args:
        directory: A BOP root, split or scene.
        results: The results CSV.
        sensor: The suffix of one sensor's files, such as cam1, if `directory` has several.
        progress: Called after each image with the completed and total image counts.

    Returns:
        The average recalls.

    Raises:
        UserError: If a file is invalid, a target has no label or model, or there is no target.
    """
    poses_by_key = read_bop_results(Path(results))
    source = BopDirectory(Path(directory), 1, sensor)
    root = find_bop_root(source.source)
    models = read_evaluation_models(root)
    target_counts = _read_target_counts(root, source)
    # By object id, a row for each image: the instance count, then the mean match counts for VSD, MSSD and MSPD.
    rows_by_object = defaultdict(list)
    with Stage(prepare_label_assets({str(object_id): model.mesh for object_id, model in models.items()})) as stage:
        label_pass = LabelPass(stage)
        for image_index, (image,) in enumerate(source.iter_groups()):
            scorer = None
            for object_id, labels in _iter_targets(image, target_counts):
                if object_id not in models:
                    raise UserError(f"{image.path}: object {object_id} is labeled, but {root} has no model of it.")
                scorer = scorer or _ImageScorer(image, label_pass)
                best_poses = poses_by_key.get((*image.origin, object_id), [])[: len(labels)]
                match_counts = scorer.count_matches(
                    models[object_id], [pose.camera_from_part for pose in best_poses], labels
                )
                rows_by_object[object_id].append((len(labels), *match_counts))
            progress(image_index + 1, source.group_count)
    if not rows_by_object:
        raise UserError(f"{directory} has no labeled instance to score. Give a split that has scene_gt.json.")
    return BopScores(
        overall=_summarize_rows([row for rows in rows_by_object.values() for row in rows]),
        by_object={object_id: _summarize_rows(rows) for object_id, rows in sorted(rows_by_object.items())},
    )


def count_greedy_matches(errors: Array, threshold: float) -> int:
    """Match each estimate in turn to the unmatched instance with its least error, if that is below `threshold`.

    Args:
        errors: (estimates, instances), with the estimates by descending score.
        threshold: The exclusive limit of a match's error.

    Returns:
        The number of matched instances.
    """
    is_matched = np.zeros(errors.shape[1], bool)
    for row in errors:
        candidate_errors = np.where(is_matched, np.inf, row)
        is_matched[candidate_errors.argmin()] |= candidate_errors.min() < threshold
    return int(is_matched.sum())


class _ImageScorer:
    """Computes the errors in one image."""

    def __init__(self, image: BopImage, label_pass: LabelPass) -> None:
        self._camera = image.observed.camera
        self._label_pass = label_pass
        self._ray_lengths = np.linalg.norm(self._camera.unproject_pixels().astype(np.float32), axis=2)
        depth = image.sensor_depth
        self._test_distances = None if depth is None else depth * self._ray_lengths

    def count_matches(
        self, model: EvaluationModel, poses: Sequence[Pose], labels: Sequence[BopLabel]
    ) -> tuple[float, float, float]:
        """Return the mean match counts over the thresholds of VSD (NaN without depth), MSSD and MSPD."""
        shape = (len(poses), len(labels))
        max_distances = [
            compute_max_distances(pose @ model.symmetries, label.camera_from_part, model.hull_vertices, self._camera)
            for pose in poses
            for label in labels
        ]
        mssd, mspd = np.moveaxis(np.reshape(max_distances, (*shape, 2)), 2, 0)
        vsd_count = np.nan
        if self._test_distances is not None:
            true_images = [self._render_distances(label.id, label.camera_from_part) for label in labels]
            estimated_images = (self._render_distances(labels[0].id, pose) for pose in poses)
            tolerances = _VSD_TOLERANCES_DIAMETERS * model.diameter
            vsd = [
                compute_vsd(estimated_image, true_image, self._test_distances, tolerances)
                for estimated_image in estimated_images
                for true_image in true_images
            ]
            errors_by_tolerance = np.moveaxis(np.reshape(vsd, (*shape, len(tolerances))), 2, 0)
            vsd_count = float(np.mean([_average_matches(errors, _VSD_THRESHOLDS) for errors in errors_by_tolerance]))
        mssd_count = _average_matches(mssd, MSSD_THRESHOLDS_DIAMETERS * model.diameter)
        return vsd_count, mssd_count, _average_matches(mspd, MSPD_THRESHOLDS_PIXELS)

    def _render_distances(self, object_id: int, camera_from_part: Pose) -> Array:
        item = Item(mesh=str(object_id), world_from_mesh=camera_from_part, instance=1)
        frame = Frame(camera=self._camera, world_from_camera=np.eye(4), items=(item,))
        return self._label_pass.submit_depth(frame)() * self._ray_lengths


def _average_matches(errors: Array, thresholds: Array) -> float:
    return float(np.mean([count_greedy_matches(errors, threshold) for threshold in thresholds]))


def _read_target_counts(root: Path, source: BopDirectory) -> dict[tuple[int, int], dict[int, int]] | None:
    """Return the instance counts by image and then by object id, or None if no targets file describes the split."""
    split_name = source.groups[0][0].scene.directory.resolve().parent.name
    if not (root / TARGETS_FILENAME).exists() or not split_name.startswith("test"):
        return None
    counts_by_image: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    for (scene_id, image_id, object_id), count in read_bop_targets(root / TARGETS_FILENAME).items():
        counts_by_image[scene_id, image_id][object_id] = count
    return counts_by_image


def _iter_targets(
    image: BopImage, target_counts: dict[tuple[int, int], dict[int, int]] | None
) -> Iterator[tuple[int, list[BopLabel]]]:
    """Yield each object id with its scored labels, which are its most visible ones."""
    labels = sorted(image.read_labels() or [], key=_get_visible_fraction, reverse=True)
    if target_counts is None:
        counts: dict[int, int] = Counter(
            label.id for label in labels if _get_visible_fraction(label) >= MIN_TARGET_VISIBLE_FRACTION
        )
    else:
        counts = target_counts.get(image.origin, {})
    for object_id, count in counts.items():
        object_labels = [label for label in labels if label.id == object_id]
        if len(object_labels) < count:
            raise UserError(
                f"{image.path}: {TARGETS_FILENAME} has {count} instances of object {object_id}, "
                f"but {len(object_labels)} are labeled. Give a split that has its labels."
            )
        if count > 0:
            yield object_id, object_labels[:count]


def _get_visible_fraction(label: BopLabel) -> float:
    return 1.0 if label.visible_fraction is None else label.visible_fraction


def _summarize_rows(rows: list[tuple[int, float, float, float]]) -> AverageRecall:
    instance_count, *match_counts = np.sum(rows, axis=0).tolist()
    vsd, mssd, mspd = (count / instance_count for count in match_counts)
    has_depth = not np.isnan(vsd)
    return AverageRecall(
        instance_count=int(instance_count),
        vsd=vsd if has_depth else None,
        mssd=mssd,
        mspd=mspd,
        average=(vsd + mssd + mspd) / 3 if has_depth else None,
    )
