"""Schema of the `cell` section of a scene file: the robot and the camera. docs/robot.md describes each field."""

import math
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from activepose.io.documents import ZeroPaddedInt
from activepose.scenes.fields import (
    DEFAULT_ROBOT_NOISE,
    Intrinsics,
    Length,
    Name,
    Noise,
    Point,
    PoseSpec,
    Section,
    Size,
)
from activepose.scenes.picking_schema import GraspList, GripperSpec, PickingSpec

_MIN_STEREO_BASELINE = 0.005  # meters
_MAX_DEVICE_INDEX_DIGITS = 2


class RobotSpec(Section):
    """The robot driver and its motion settings."""

    kind: str  # ur, manual, simulated, or module:Class
    address: str | None = None
    speed: float = Field(0.1, gt=0, le=0.25)  # m/s
    acceleration: float = Field(0.3, gt=0, le=1.0)  # m/s^2
    settle_seconds: float = Field(0.3, ge=0, le=60)
    notation: str | None = None
    units: Literal["m", "mm"] | None = None
    gripper_output: str | None = Field(None, pattern=r"^(standard_[0-7]|tool_[01])$")  # high closes the gripper
    gripper_seconds: float = Field(1.0, ge=0, le=60)
    options: dict[str, Any] = Field(default_factory=dict)  # passed to a user-defined class


class DeviceSpec(Section):
    """The camera driver."""

    kind: str  # opencv, realsense, simulated, or module:Class
    source: int | str | None = Field(None, repr=False)  # a URL may hold a password
    serial_number: str | None = None  # of the calibrated camera; `teach` writes it
    latency_seconds: float | None = Field(None, ge=0, le=60)  # the worst delay of a frame, if it is known
    size: tuple[int, int] | None = None  # the resolution to request while the scene has no intrinsics
    depth: bool = Field(True, exclude_if=bool)  # whether to use the camera's depth, if it has any
    options: dict[str, Any] = Field(default_factory=dict, repr=False)

    @field_validator("source", "serial_number", mode="before")
    @classmethod
    def _keep_leading_zeros(cls, value: object) -> object:
        return value.text if isinstance(value, ZeroPaddedInt) and len(value.text) > _MAX_DEVICE_INDEX_DIGITS else value


class Box(Section):
    """An axis-aligned box, given by its minimum and maximum corners in meters."""

    low: Point
    high: Point

    @model_validator(mode="after")
    def _validate_extent(self) -> Self:
        if any(low >= high for low, high in zip(self.low, self.high, strict=True)):
            raise ValueError("each coordinate of low must be less than that of high")
        return self


class SimulationSpec(Section):
    """The ground truth of the simulated cell. Only the simulated robot, camera and operator read it."""

    table: PoseSpec = PoseSpec(position=(0.55, -0.12, 0.03), rpy_deg=(0.4, -0.3, 35.0))  # in the base frame
    camera: PoseSpec | None = None  # in the flange frame, or in the table frame for a fixed camera
    lens: Intrinsics | None = None
    tool_offset: PoseSpec = PoseSpec(position=(0.0, 0.0, 0.15))  # as set on the teach pendant
    noise: Noise = DEFAULT_ROBOT_NOISE
    seed: int = Field(0, ge=0)


class StereoSpec(Section):
    """The second view of a stereo pair. Without `camera`, the arm moves the first camera to capture it."""

    pose: PoseSpec = PoseSpec(position=(0.08, 0.0, 0.0))  # in the first camera's frame
    camera: DeviceSpec | None = None
    intrinsics: Intrinsics | None = None  # of the second camera, if they differ from the first camera's

    @model_validator(mode="after")
    def _validate_pair(self) -> Self:
        x, y, z = self.pose.position
        if math.hypot(x, y) < max(_MIN_STEREO_BASELINE, 2 * abs(z)):
            raise ValueError("pose must lie beside the first camera, by 5 mm or more, and not ahead of it or behind")
        if self.intrinsics is not None and self.camera is None:
            raise ValueError("intrinsics describe a second camera; set camera, or remove intrinsics")
        return self


class PerceptionSpec(Section):
    """Settings of `perceive`."""

    stereo: StereoSpec | None = None
    draws: int = Field(8, ge=1, le=200)  # viewpoints sampled for each `anywhere` transform
    clearance: Length = 0.05
    drift: Noise = Noise()  # pose error accumulated per meter of travel, as by a mobile base
    turns_freely: bool = False  # no wrist or cable limits the rotation


class CellSpec(Section):
    """The hardware of a robot cell and its calibration."""

    robot: RobotSpec | None = None
    camera: DeviceSpec | None = None
    target: str | None = None
    hand_eye: PoseSpec | None = None
    hand_eye_file: str | None = None
    table: PoseSpec | None = None  # in the base frame
    workspace: Box | None = None  # in the base frame
    tool: PoseSpec | None = None  # the grasp center, in the flange frame
    guarded: tuple[Point, ...] = ()  # additional points that must stay in the workspace, in the flange frame
    grasp_frames: dict[Name, GraspList] = Field(default_factory=dict)  # each in its body's frame
    gripper: GripperSpec | None = None
    picking: PickingSpec = PickingSpec()
    nests: dict[Name, PoseSpec] = Field(default_factory=dict)  # a nested part's grasp frame, in the base frame
    placing: Literal["operator", "gripper"] = "operator"
    park: PoseSpec | None = None  # the flange, in the base frame
    lift: Size = 0.1
    perception: PerceptionSpec = PerceptionSpec()
    simulation: SimulationSpec = SimulationSpec()

    @model_validator(mode="after")
    def _validate_calibration_source(self) -> Self:
        if self.hand_eye is not None and self.hand_eye_file is not None:
            raise ValueError("give hand_eye or hand_eye_file, not both")
        return self
