"""The text output of `estimate`."""

from collections.abc import Iterator, Sequence

from scipy.spatial.transform import Rotation

from activepose.estimation.estimate import CAUSE_DESCRIPTIONS, Verdict
from activepose.geometry.poses import Pose
from activepose.pipelines.pose_results import GroupPose, InstancePose, format_rejection
from activepose.scenes.pose_formats import PoseFormat

_UNITS = "mm, and a rotation vector in rad"
_POSE_HEADER = "".join(f"{name:>10}" for name in ("x", "y", "z", "rx", "ry", "rz"))
_VERDICT_DESCRIPTIONS: dict[Verdict, str] = {
    "ambiguous": "another pose fits about as well. Add a view from another side",
    "imprecise": "the pose is less certain than the scene's acceptance allows. Add depth or a view",
    "inconsistent": "the images contradict the scene",
    "unsupported": "the images do not support the pose. Use a clearer view, or train longer",
}


def format_group_table(
    group_poses: Sequence[GroupPose], part_names: str, reference_name: str, pose_format: PoseFormat | None
) -> Iterator[str]:
    """Format the results of a dataset, with one row for each instance.

    Args:
        group_poses: The result of each group.
        part_names: The model's parts, for the title.
        reference_name: The frame of the poses.
        pose_format: A notation in which to repeat each accepted pose, or None.

    Yields:
        The lines.
    """
    yield f"The frame of {part_names}, relative to {reference_name} in each group's first view: {_UNITS}."
    yield f"{'group':>7}{'views':>7}{_POSE_HEADER}"
    for group_pose in group_poses:
        rows = [_format_group_row(instance, pose_format) for instance in group_pose.instances]
        for row in rows or ["  no accepted pose"]:
            yield f"{group_pose.group:7}{len(group_pose.views):7}{row}"


def format_instance_table(group_pose: GroupPose, frame_name: str, pose_format: PoseFormat | None) -> Iterator[str]:
    """Format one group's `world_from_part` poses, numbered as in its overlay, and explain each rejection.

    Args:
        group_pose: The result.
        frame_name: A description of the world frame, for the title.
        pose_format: A notation in which to repeat each accepted pose, or None.

    Yields:
        The lines.
    """
    instances = group_pose.instances
    if not instances:
        yield "No part was detected."
        return
    name_width = max(len("part"), *(len(instance.part) for instance in instances))
    yield f"Poses in {frame_name}: {_UNITS}."
    yield f"  #  {'part':{name_width}}  {'verdict':12}  score{_POSE_HEADER}"
    for number, instance in enumerate(instances, start=1):
        pose = instance.world_from_part
        notation_text = f"  {pose_format.text(pose)}" if pose_format and instance.estimate.accepted else ""
        labels = f"{number:3}  {instance.part:{name_width}}  {instance.verdict:12}  {instance.score:5.2f}"
        yield f"{labels}{_format_pose(pose)}{notation_text}"
    yield f"Accepted {len(group_pose.accepted_instances)} of {len(instances)}, in {group_pose.seconds:.2f} s."
    for verdict, cause in dict.fromkeys((instance.verdict, instance.cause) for instance in instances):
        if verdict != "accepted":
            description = f"probably {CAUSE_DESCRIPTIONS[cause]}" if cause else _VERDICT_DESCRIPTIONS[verdict]
            yield f"  {verdict}: {description}."


def _format_group_row(instance: InstancePose, pose_format: PoseFormat | None) -> str:
    if not instance.estimate.accepted:
        return f"  {format_rejection(instance.estimate)}"
    pose = instance.reference_from_part
    notation_text = f"  {pose_format.text(pose)}" if pose_format else ""
    return f"{_format_pose(pose)}  {instance.part}{notation_text}"


def _format_pose(pose: Pose) -> str:
    translation = "".join(f"{1000 * value:z10.2f}" for value in pose[:3, 3])
    rotation = "".join(f"{value:z10.4f}" for value in Rotation.from_matrix(pose[:3, :3]).as_rotvec())
    return translation + rotation
