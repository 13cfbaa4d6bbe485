"""The `add-grasps` command: write sampled grasp frames into a cell file."""

from pathlib import Path

from activepose.arguments import validate_arguments
from activepose.capture.cell import load_cell
from activepose.capture.cell_editing import edit_cell
from activepose.errors import UserError
from activepose.picking.grasp_sampling import sample_grasps
from activepose.picking.gripper import load_gripper_body
from activepose.picking.part_shapes import PartShape
from activepose.scenes.loading import BUILTIN_SCENES
from activepose.scenes.mesh_loading import prefix_errors


@validate_arguments
def add_grasps(path: Path | str) -> dict[str, int]:
    """Sample grasp frames for `cell.gripper` on each loose part that has none, and write them to the cell file.

    Args:
        path: The cell file, in YAML.

    Returns:
        The number of grasp frames that were added, by part name.

    Raises:
        UserError: If the file is invalid, has no gripper, has grasp frames for every part, or the gripper can grasp
            some part nowhere. The file is then unchanged.
    """
    if path in BUILTIN_SCENES or Path(path).suffix.lower() == ".json":
        raise UserError(f"{path}: add-grasps writes into a YAML file of your own. Create one with `activepose init`.")
    cell = load_cell(path)
    gripper_spec = cell.require_field("cell.gripper", cell.spec.gripper, "Specify the gripper's collision model")
    with prefix_errors(str(path), "cell.gripper.meshes"):
        gripper_body = load_gripper_body(gripper_spec, cell.path.parent)
    grasps_by_part = {}
    for name, part in cell.scene.parts.items():
        if part.spec.grasp is None and name not in cell.spec.grasp_frames:
            with prefix_errors(str(path), f"parts.{name}"):
                grasps_by_part[name] = sample_grasps(PartShape(part), gripper_spec, gripper_body)
    if not grasps_by_part:
        raise cell.make_error("cell.grasp_frames", "every loose part has an entry. Remove one to have it sampled.")
    edit_cell(cell.path, {("cell", "grasp_frames", name): grasps for name, grasps in grasps_by_part.items()}, cell)
    return {name: len(grasps) for name, grasps in grasps_by_part.items()}
