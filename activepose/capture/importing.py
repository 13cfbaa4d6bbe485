"""`import-photos`: conversion of a robot's saved images and flange poses to a dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from activepose.arguments import validate_arguments
from activepose.capture.cell import Cell, load_cell
from activepose.capture.image_grabber import check_depth_image, check_image_size
from activepose.capture.operators import GroundTruthPoses
from activepose.capture.pose_files import PoseRow, read_poses
from activepose.capture.recording import CapturedView, GroupEncoder
from activepose.dataset.appending_writer import write_imported_dataset
from activepose.dataset.real_images import read_camera_image
from activepose.errors import UserError
from activepose.io.depth_files import read_depth_file
from activepose.scenes.fields import MAX_NAME_BYTES


@validate_arguments
def import_photos(
    poses: Path | str,
    cell: Cell | Path | str,
    out: Path | str,
    *,
    notation: str | None = None,
    units: str | None = None,
    views: int | None = None,
    truth: Path | str | None = None,
    depth_scale: float | None = None,
    no_depth: bool = False,
) -> int:
    """Write a dataset, atomically, from image files and their flange poses.

    Args:
        poses: A pose file with one image and its `base_from_flange` in each row. A `depth` column names the depth
            images, which must be registered to the color images.
        cell: The cell, or its file.
        out: The dataset directory to create.
        notation: The notation of the pose files, if neither they nor the cell specify it.
        units: Their length unit, "m" or "mm", if their headers do not specify it.
        views: The rows per group of a file with no group column; by default the number of transforms.
        truth: A pose file with the ground truth poses of the parts' grasp frames.
        depth_scale: Meters per unit of the depth images. Integer images require it.
        no_depth: Whether to ignore the `depth` column.

    Returns:
        The number of images written.

    Raises:
        UserError: If a file is invalid or inconsistent with the cell.
    """
    cell = cell if isinstance(cell, Cell) else load_cell(cell)
    path = Path(poses)
    rows = read_poses(path, notation, units, defaults=cell.pose_file_defaults, robot_notation=_get_robot_notation(cell))
    if no_depth:
        rows = [replace(row, depth=None) for row in rows]
    elif depth_scale is not None and not any(row.depth for row in rows):
        raise UserError(
            f"depth_scale is set, but {path} names no depth image. Put their paths in a column named depth.",
            parameters=["depth_scale"],
        )
    if views is not None and views < 1:
        raise UserError(f"views must be at least 1, got {views}.", parameters=["views"])
    if views is not None and any(row.group is not None for row in rows):
        raise UserError(f"views cannot be set, because {path} has a group column.", parameters=["views"])
    group_size = views or len(cell.scene.commanded_poses)
    groups = _group_rows(path, rows, group_size)
    if views is None and rows[0].group is None and len(rows) % group_size:
        raise UserError(
            f"{path}: its {len(rows)} rows do not make groups of {group_size}, the number of transforms in "
            f"{cell.path}. Add a group column, or set views.",
            parameters=["views"],
        )
    transform_names = {label: _assign_transform_names(path, cell, group) for label, group in groups.items()}

    ground_truth = read_ground_truth(Path(truth), cell, notation, units) if truth is not None else {None: []}
    for label in groups:
        if None not in ground_truth and label not in ground_truth:
            raise UserError(f"{truth}: it has no row for the group {label} of {path}. Add one.")

    with GroupEncoder(cell) as encoder:
        encoded_groups = (
            encoder.encode_group(
                list(_read_views(cell, group, transform_names[label], depth_scale)),
                ground_truth.get(None) or ground_truth.get(label, []),
            )
            for label, group in groups.items()
        )
        return write_imported_dataset(Path(out), cell.scene, encoded_groups)


def read_ground_truth(
    path: Path, cell: Cell, notation: str | None = None, units: str | None = None
) -> dict[str | None, GroundTruthPoses]:
    """Read the ground truth poses of grasp frames.

    Args:
        path: The pose file.
        cell: The cell whose parts the file names.
        notation: See `read_poses`.
        units: See `read_poses`.

    Returns:
        The poses by group label. A file with one row per part and no group column describes a jig: its poses apply
        to every group, and have the key None.

    Raises:
        UserError: If the file is invalid, or a row's part or group is ambiguous.
    """
    rows = read_poses(
        path,
        notation,
        units,
        images=False,
        flange=False,
        defaults=cell.pose_file_defaults,
        robot_notation=_get_robot_notation(cell),
    )
    part_names = list(cell.scene.parts)
    distinct_part_count = len({row.part for row in rows})
    is_jig = rows[0].group is None and distinct_part_count == len(rows)
    if rows[0].group is None and 1 < distinct_part_count < len(rows):
        raise UserError(f"{path}: it has several poses of several parts. Add a group column.")
    ground_truth: dict[str | None, GroundTruthPoses] = {}
    for label, group in _group_rows(path, rows, 1).items():
        for row in group:
            part_name = row.part or (part_names[0] if len(part_names) == 1 else None)
            if part_name is None or part_name not in part_names:
                raise UserError(f"{path}: line {row.line}: its part column must name one of: {', '.join(part_names)}.")
            ground_truth.setdefault(None if is_jig else label, []).append((part_name, row.pose))
    return ground_truth


def _get_robot_notation(cell: Cell) -> str | None:
    """Return "ur" for a robot that is known to report rotation vectors. Any other can be of any make."""
    return "ur" if cell.spec.robot is not None and cell.spec.robot.kind in ("ur", "simulated") else None


def _group_rows(path: Path, rows: Sequence[PoseRow], group_size: int) -> dict[str, list[PoseRow]]:
    """Group by the group column or, without one, into consecutive runs of `group_size` that are numbered from 0."""
    groups: dict[str, list[PoseRow]] = {}
    for index, row in enumerate(rows):
        if (row.group is None) != (rows[0].group is None):
            raise UserError(f"{path}: line {row.line}: only some rows have a group. Set it in every row.")
        groups.setdefault(row.group or str(index // group_size), []).append(row)
    return groups


def _assign_transform_names(path: Path, cell: Cell, group: Sequence[PoseRow]) -> list[str]:
    scene_names = list(cell.scene.commanded_poses)
    # If only the flange moves, its pose determines the whole view and the name is just a label.
    accepts_any_name = set(cell.moved_names) <= {cell.carried_name}
    names = []
    for index, row in enumerate(group):
        name = row.transform or (scene_names[index] if len(group) == len(scene_names) else f"view_{index + 1}")
        if (name not in scene_names and not accepts_any_name) or len(name.encode()) > MAX_NAME_BYTES:
            raise UserError(
                f"{path}: line {row.line}: its transform column must name one of: {', '.join(scene_names)}."
            )
        names.append(name)
    return names


def _read_views(
    cell: Cell, group: Sequence[PoseRow], transform_names: Sequence[str], depth_scale: float | None
) -> Iterator[CapturedView]:
    for row, transform_name in zip(group, transform_names, strict=True):
        assert row.image is not None
        image = read_camera_image(row.image, cell.camera.size)
        check_image_size(image, cell.camera, row.image, cell)
        depth_image = None
        if row.depth is not None:
            depth_image = read_depth_file(row.depth, depth_scale)
            check_depth_image(depth_image, cell.camera, row.depth, cell)
        observed = cell.build_observed(transform_name, row.pose, {})
        yield CapturedView(
            image=image, observed=observed, base_from_flange=row.pose, path=row.image, depth_image=depth_image
        )
