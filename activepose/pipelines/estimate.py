"""`estimate`: run a model on each group of a dataset or a BOP directory. Ground truth is never read."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from activepose.arguments import validate_arguments
from activepose.dataset.bop.reader import BopImage
from activepose.dataset.reader import Dataset, Sample
from activepose.dataset.view_source import BopDirectory, ViewGroup, open_view_source
from activepose.errors import UserError
from activepose.estimation.model import Model
from activepose.estimation.observation import Observation, read_observation
from activepose.evaluation.model_opening import open_model
from activepose.geometry.poses import Array
from activepose.io.atomic import report_disk_full, write_atomic
from activepose.pipelines.pose_results import GroupPose, InstancePose
from activepose.scenes.observed import Observed

_BOP_RESULTS_HEADER = "scene_id,im_id,obj_id,score,R,t,time"


@validate_arguments
def estimate_dataset(
    model: Model | Path | str,
    data: Dataset | Path | str,
    views: int | None = None,
    *,
    sensor: str | None = None,
    support_plane: tuple[float, float, float, float] | None = None,
    no_depth: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
    on_group: Callable[[GroupPose, list[Observation]], None] = lambda group_pose, observations: None,
) -> list[GroupPose]:
    """Estimate the poses of the parts in each group of views.

    Args:
        model: An open model, which stays open, or a model directory.
        data: An open dataset, or the directory of a dataset or of BOP data.
        views: For a dataset, the number of leading images of each group to fuse; by default all. For BOP data, the
            group size, as in `iter_bop_groups`; by default 1.
        sensor: The sensor of BOP data that has several, such as cam1.
        support_plane: (a, b, c, d) of the plane a x + b y + c z = d on which the parts rest, in meters in the world
            frame of the camera poses. BOP data then needs those poses even for one view.
        no_depth: Whether to ignore the depth images in `data`.
        progress: Called after each group with the completed and total group counts.
        on_group: Called after each group with its result and the views that were fused.

    Returns:
        One result for each group, in order.

    Raises:
        UserError: If `views` is below 1, if `support_plane`, the model or the data is invalid, or if they are
            incompatible.
    """
    if views is not None and views < 1:
        raise UserError(f"views must be at least 1, got {views}.", parameters=["views"])
    plane = None if support_plane is None else parse_support_plane(support_plane)
    group_poses = []
    with open_model(model) as loaded_model:
        source = open_view_source(data, views or 1, sensor=sensor)
        loaded_model.check_data(source)
        if plane is not None and loaded_model.capabilities.requires_cell_poses:
            raise UserError(
                f"support_plane needs a dense model: {loaded_model.method} takes the table from its scene.",
                parameters=["support_plane"],
            )
        max_view_count = None if isinstance(source, BopDirectory) else views
        groups: Iterable[ViewGroup] = source.iter_groups()
        for group_index, samples in enumerate(groups):
            observed_views = tuple(_read_observed(sample, plane) for sample in samples)
            observations = [
                replace(read_observation(sample, no_depth=no_depth), observed=observed)
                for sample, observed in zip(samples[:max_view_count], observed_views, strict=False)
            ]
            image_ids = [sample.origin or (group_index, view_index) for view_index, sample in enumerate(samples)]
            try:
                group_poses.append(estimate_group(loaded_model, observations, observed_views, image_ids, group_index))
            except UserError as error:
                raise UserError(f"{source.source}: group {group_index}: {error}") from None
            on_group(group_poses[-1], observations)
            progress(group_index + 1, source.group_count)
    return group_poses


def parse_support_plane(support_plane: tuple[float, float, float, float]) -> Array:
    """Return the (4,) homogeneous plane with a unit normal. Raise `UserError` if it is invalid."""
    normal_length = math.hypot(*support_plane[:3])
    if not (normal_length > 0 and np.isfinite(support_plane).all()):
        raise UserError(
            f"support_plane must be four finite numbers whose first three are not all 0, got {support_plane}.",
            parameters=["support_plane"],
        )
    return np.multiply(support_plane, (1, 1, 1, -1)) / normal_length


def _read_observed(sample: Sample | BopImage, plane: Array | None) -> Observed:
    if plane is None:
        return sample.observed
    return add_support_plane(sample.read_posed_view() if isinstance(sample, BopImage) else sample.observed, plane)


def add_support_plane(observed: Observed, plane: Array) -> Observed:
    """Return a view with the (4,) homogeneous `plane`, whose normal is turned toward the camera."""
    camera_height = plane @ observed.world_from_camera[:, 3]
    return replace(observed, support_plane=plane if camera_height >= 0 else -plane)


def estimate_group(
    model: Model,
    observations: Sequence[Observation],
    observed_views: tuple[Observed, ...],
    image_ids: Sequence[tuple[int, int]],
    group_index: int = 0,
) -> GroupPose:
    """Estimate the poses in one group of decoded views, and time it.

    Args:
        model: An open model.
        observations: The views to fuse.
        observed_views: The reported poses of every image of the group, including those that are not fused.
        image_ids: The BOP scene id and image id of each of `observed_views`.
        group_index: The group's index in its data.

    Returns:
        The group's result.

    Raises:
        UserError: If a view is invalid for the model.
    """
    start_time = time.perf_counter()
    estimates = model.fuse_views([model.predict_view(observation) for observation in observations])
    elapsed_seconds = time.perf_counter() - start_time

    parts = model.scene.parts
    return GroupPose(
        group=group_index,
        views=[observation.observed.transform for observation in observations],
        seconds=elapsed_seconds,
        images=list(image_ids),
        instances=[
            InstancePose(estimate=estimate, part_id=parts[estimate.part].id, observed_views=observed_views)
            for estimate in estimates
        ],
        default_part_id=next(iter(parts.values())).id,
    )


def check_bop_results_path(results_path: Path) -> None:
    """Check that writing BOP results would overwrite nothing but earlier results.

    Args:
        results_path: The CSV file to write.

    Raises:
        UserError: If the path exists and is neither an empty file nor a BOP results file.
    """
    if results_path.is_file():
        with results_path.open("rb") as file:
            if file.read(len(_BOP_RESULTS_HEADER)) in (b"", _BOP_RESULTS_HEADER.encode()):
                return
    if results_path.exists():
        raise UserError(
            f"{results_path} exists and does not hold BOP results. Choose another path.", parameters=["results_path"]
        )


def write_bop_results(
    group_poses: Iterable[GroupPose], results_path: Path | str, *, include_rejected: bool = False
) -> None:
    """Write a BOP results CSV, with one row for each accepted instance in each image.

    As in `export_bop`, each rendered group is one BOP scene.

    Args:
        group_poses: The results of `estimate_dataset`.
        results_path: The file to write. Missing parent directories are created.
        include_rejected: Whether to write rejected instances too, as BOP's leaderboard expects.

    Raises:
        UserError: If the path holds something other than BOP results, or cannot be written.
        DiskFullError: If the disk is full.
    """
    results_path = Path(results_path)
    check_bop_results_path(results_path)
    lines = [_BOP_RESULTS_HEADER]
    for group_pose in group_poses:
        for instance in group_pose.instances if include_rejected else group_pose.accepted_instances:
            for (scene_id, image_id), pose in zip(group_pose.images, instance.camera_from_part, strict=True):
                rotation = _format_bop_array(pose[:3, :3])
                translation_mm = _format_bop_array(1000 * pose[:3, 3])
                lines.append(
                    f"{scene_id},{image_id},{instance.part_id},{instance.score:.6g},"
                    f"{rotation},{translation_mm},{group_pose.seconds:.6f}"
                )
    try:
        with report_disk_full(results_path):
            results_path.parent.mkdir(parents=True, exist_ok=True)
            write_atomic(results_path, "\n".join([*lines, ""]).encode())
    except OSError as error:
        raise UserError(f"{results_path}: cannot be written: {error.strerror}. Choose another path.") from None


def _format_bop_array(array: Array) -> str:
    return " ".join(f"{value:.9g}" for value in array.flat)
