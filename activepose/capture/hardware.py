"""Construction of the robot, camera and operator that a cell file specifies."""

import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

from activepose.capture.camera_identity import check_camera_identity
from activepose.capture.cameras import Device
from activepose.capture.cell import Cell
from activepose.capture.drivers.cameras import OpenCvCamera, RealSenseCamera
from activepose.capture.drivers.ur import UniversalRobot
from activepose.capture.operators import Operator
from activepose.capture.robots import ManualRobot, Robot
from activepose.capture.simulation.hardware import SimulatedCell, SimulatedRobot, SimulatedSecondCamera
from activepose.capture.simulation.operators import SimulatedOperator
from activepose.errors import UserError
from activepose.redaction import redact_credentials
from activepose.scenes.cell_schema import DeviceSpec, RobotSpec


class Hardware(NamedTuple):
    """The open drivers of a cell, and its operator interface."""

    robot: Robot
    camera: Device
    operator: Operator


@contextmanager
def open_hardware(
    cell: Cell, robot: Robot | None = None, camera: Device | None = None, operator: Operator | None = None
) -> Iterator[Hardware]:
    """Open the cell's drivers, and close them on exit.

    Args:
        cell: The cell.
        robot: Overrides `cell.robot`. It is not closed.
        camera: Overrides `cell.camera`. It is not closed.
        operator: Overrides the terminal operator, or the simulated one.

    Raises:
        UserError: If a driver is misconfigured or cannot be opened, or the camera is not the calibrated one.
    """
    with ExitStack() as stack:
        camera = camera or stack.enter_context(closing(_open_camera(cell)))
        if cell.has_intrinsics:
            check_camera_identity(cell, "cell.camera", cell.spec.camera, cell.camera, camera)
        robot = robot or stack.enter_context(closing(_open_robot(cell, camera, operator or Operator())))
        if isinstance(camera, SimulatedCell):
            camera.robot = robot
            operator = operator or SimulatedOperator(camera)
        yield Hardware(robot=robot, camera=camera, operator=operator or Operator())


def open_second_camera(cell: Cell, first_camera: Device) -> Device | None:
    """Open the second camera of a stereo pair.

    Returns:
        The camera, which the caller must close, or None if the cell has only one.

    Raises:
        UserError: If it is misconfigured, cannot be opened, or is not the calibrated one.
    """
    stereo = cell.spec.perception.stereo
    if stereo is None or stereo.camera is None:
        return None
    if stereo.camera.kind != "simulated":
        camera_model = stereo.intrinsics.to_camera() if stereo.intrinsics else cell.camera
        field = "cell.perception.stereo.camera"
        with ExitStack() as stack:
            color_spec = stereo.camera.model_copy(update={"depth": False})
            device = stack.enter_context(closing(_open_device(cell, field, color_spec, camera_model.size)))
            check_camera_identity(cell, field, stereo.camera, camera_model, device)
            stack.pop_all()
        return device
    if not isinstance(first_camera, SimulatedCell):
        raise cell.make_error(
            "cell.perception.stereo.camera.kind", "is simulated, but the first camera is not. Change one."
        )
    return SimulatedSecondCamera(first_camera, stereo)


def _open_camera(cell: Cell) -> Device:
    spec = cell.require_field("cell.camera", cell.spec.camera)
    if spec.kind == "simulated":
        return SimulatedCell(cell)
    return _open_device(cell, "cell.camera", spec, cell.camera.size if cell.has_intrinsics else None)


def _open_device(cell: Cell, field: str, spec: DeviceSpec, default_size: tuple[int, int] | None) -> Device:
    factory: Callable[..., Device]
    match spec.kind:
        case "realsense":
            factory = partial(RealSenseCamera, spec.source, depth=spec.depth)
        case "opencv":
            source = cell.require_field(f"{field}.source", spec.source, "Specify a device index, path or URL")
            factory = partial(OpenCvCamera, source)
        case _:
            return _instantiate_user_driver(cell, field, spec, Device, "opencv, realsense, simulated")
    try:
        return factory(spec.size or default_size, spec.latency_seconds)
    except UserError as error:
        raise UserError(f"{cell.path}: {str(error).replace('cell.camera', field)}") from None


def _open_robot(cell: Cell, camera: Device, operator: Operator) -> Robot:
    spec = cell.require_field("cell.robot", cell.spec.robot)
    match spec.kind:
        case "ur":
            address = cell.require_field("cell.robot.address", spec.address or None, "Specify the controller's address")
            return UniversalRobot(spec, address)
        case "manual":
            return ManualRobot(operator, cell.notation)
        case "simulated" if isinstance(camera, SimulatedCell):
            return SimulatedRobot(camera)
        case "simulated":
            raise cell.make_error(
                "cell.camera.kind", "a simulated robot cannot move a real camera. Set it to simulated."
            )
    return _instantiate_user_driver(cell, "cell.robot", spec, Robot, "ur, manual, simulated")


def _instantiate_user_driver(
    cell: Cell, field: str, spec: DeviceSpec | RobotSpec, base_class: type, builtin_kinds: str
) -> Any:
    """Import the class that `spec.kind` names as `module:Class`, and call it with `spec`."""
    kind_field = f"{field}.kind"
    base_name = f"{base_class.__module__}.{base_class.__name__}"
    hint = f"Choose from: {builtin_kinds}, or your own subclass of {base_name} as module:Class."
    if not re.fullmatch(r"[\w.]+:[\w.]+", spec.kind):
        raise cell.make_error(kind_field, f'unknown kind "{redact_credentials(spec.kind)}". {hint}')
    try:
        driver_class = pkgutil.resolve_name(spec.kind)
    except (ImportError, AttributeError, ValueError) as error:
        raise cell.make_error(kind_field, f"{error}. Install {spec.kind}, or put it on PYTHONPATH.") from None
    if base_class not in getattr(driver_class, "__mro__", ()):
        raise cell.make_error(kind_field, f"{spec.kind} is not a {field.rpartition('.')[2]}. {hint}")
    return driver_class(spec)
