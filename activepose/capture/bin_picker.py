"""A cell that takes only as many views as it needs for each pick."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import itemgetter
from pathlib import Path

from activepose.arguments import validate_arguments
from activepose.capture.cameras import Device
from activepose.capture.cell import Cell, load_cell
from activepose.capture.operators import Operator
from activepose.capture.part_localization import prepare_view
from activepose.capture.robots import Robot
from activepose.capture.viewing import CellPlatform, open_platform
from activepose.errors import JobError, UserError
from activepose.estimation.model import Model
from activepose.picking.results import PickList
from activepose.planning.controller import Controller, Exchange
from activepose.planning.navigation import Navigation
from activepose.planning.perception import DEFAULT_MAX_VIEWS
from activepose.planning.pick_search import PickSearch, PickStep
from activepose.planning.wishes import FindPick, Wish
from activepose.scenes.observed import Observed
from activepose.scenes.schema import CAMERA
from activepose.scenes.storage import make_stored_scene


class BinPicker:
    """An open cell. Create one with `open_bin_picker`.

    Attributes:
        cell: The cell.
        hardware: Its drivers. Moves that bypass the picker are not checked.
        viewpoints: `table_from_camera` of each candidate viewpoint, by name.
        log: The requests and replies of the last search.
        reason: Why the last search ended.
    """

    def __init__(self, platform: CellPlatform, model: Model, max_views: int) -> None:
        cell = platform.cell
        self.cell = cell
        self.hardware = platform.hardware
        self.viewpoints = platform.viewpoints
        self.log: list[Exchange] = []
        self.reason = ""
        self._platform = platform
        self._has_faulted = False
        # The platform moves only the camera, so every body stays at its first commanded pose.
        frame_poses = dict(next(iter(cell.scene.commanded_poses.values())))
        frame_poses.pop(CAMERA, None)

        def add_cell_poses(observed: Observed) -> Observed:
            return prepare_view(
                cell, model, dataclasses.replace(observed, world_from_frame=frame_poses, has_cell_poses=True)
            )

        self._search = PickSearch(cell.scene, model, cell.pick_planner, platform, add_cell_poses, max_views)

    @property
    def steps(self) -> list[PickStep]:
        """The views of the last search, each with the picks that it led to."""
        return self._search.steps

    @property
    def pick_list(self) -> PickList:
        """The result of the last search. Its status is "unknown" if no view was taken."""
        return self.steps[-1].pick_list if self.steps else PickList(status="unknown", picks=[], unpickable=[])

    def find_picks(self, select_wish: Callable[[Sequence[Wish]], Wish | None] = itemgetter(0)) -> PickList:
        """Take views until there is a pick, no part remains, or no further view would help.

        Nothing is remembered from earlier searches, and the arm may have been moved since.

        Args:
            select_wish: Selects from the ranked viewpoints and moves, as for `Controller`.

        Returns:
            The picks, in the robot's base frame.

        Raises:
            UserError: If the arm is outside the workspace, or an image is invalid.
            JobError: On a hardware fault. The arm is stopped, and the picker cannot be used again.
        """
        if self._has_faulted:
            raise JobError("This picker ended in a fault. Clear the cell, and open it again.")
        self._search.reset()
        navigation = Navigation(self._platform, self._search.get_obstacles)
        controller = Controller(self._search, navigation, select_wish=select_wish)
        self.log = controller.log
        try:
            self._platform.read_start_pose()
            self.reason = controller.run(FindPick()).reason
        except UserError:
            raise
        except BaseException as fault:
            self._has_faulted = True
            self._platform.stop_after_fault(fault)
            raise
        return self.pick_list


@validate_arguments
@contextmanager
def open_bin_picker(
    cell: Cell | Path | str,
    model: Model | Path | str,
    *,
    most_views: int = DEFAULT_MAX_VIEWS,
    yes: bool = False,
    robot: Robot | None = None,
    camera: Device | None = None,
    operator: Operator | None = None,
) -> Iterator[BinPicker]:
    """Open a cell's hardware for finding picks, and close it on exit.

    Args:
        cell: The cell, or its file. It needs `cell.gripper` and `cell.grasp_frames`.
        model: A dense model, or its directory. A `Model` instance is not closed.
        most_views: The maximum number of views of each search.
        yes: Whether to move the arm without asking for confirmation.
        robot: Overrides `cell.robot`. It is not closed.
        camera: Overrides `cell.camera`. It is not closed.
        operator: Overrides the terminal operator.

    Yields:
        The picker, with its viewpoints confirmed.

    Raises:
        UserError: If an argument or the cell is invalid, the cell does not match `model`, or the operator declines.
    """
    if most_views < 1:
        raise UserError(f"most_views must be at least 1, got {most_views}.", parameters=["most_views"])
    cell = cell if isinstance(cell, Cell) else load_cell(cell)
    if cell.carried_name not in (None, CAMERA):
        raise cell.make_error("cell.gripper", "the arm is holding a part, so it cannot pick one. Remove this section.")
    _ = cell.pick_planner  # An error in the gripper or a grasp frame must precede the first move.
    with ExitStack() as stack:
        if isinstance(model, Path | str):
            model = stack.enter_context(Model(Path(model)))
        model.check_scene(make_stored_scene(cell.scene), cell.path)
        if model.capabilities.requires_cell_poses:
            raise UserError(
                f"{model.directory}: the {model.method} method needs its trained viewpoints. Train a dense model.",
                parameters=["model"],
            )
        platform = stack.enter_context(open_platform(cell, yes=yes, robot=robot, camera=camera, operator=operator))
        yield BinPicker(platform, model, most_views)
