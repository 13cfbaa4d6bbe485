"""Schema of the grasp frames, the gripper and the pick limits of a cell. docs/bin-picking.md describes each field."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from activepose.scenes.fields import Coordinate, Length, Name, OrderedRange, PoseSpec, Section, Size, Units

MAX_GRASP_COUNT = 500  # for each part
_MAX_SHAPE_COUNT = 50  # of each type
_MAX_GRIPPER_LENGTH = 1.0  # meters; a larger value was almost certainly entered in millimeters


def _validate_gripper_length(length: float) -> float:
    if abs(length) > _MAX_GRIPPER_LENGTH:
        raise ValueError(
            f"{length:g} m exceeds the limit of {_MAX_GRIPPER_LENGTH:g} m. "
            f"Lengths are in meters: {length:g} mm is {length / 1e3:g}"
        )
    return length


type _Offset = Annotated[Coordinate, AfterValidator(_validate_gripper_length)]
type _Size = Annotated[Size, AfterValidator(_validate_gripper_length)]
type _Length = Annotated[Length, AfterValidator(_validate_gripper_length)]
type _Range = Annotated[tuple[_Offset, _Offset], OrderedRange]


class GraspSpec(PoseSpec):
    """The pose of the tool frame when it grasps a body, in the body frame."""

    name: Name | None = None  # by default, its index in the list
    opening: _Length | None = None  # between the fingers during the approach; by default `gripper.fingers.opening`


def _wrap_single_grasp(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _validate_grasp_list(grasps: tuple[GraspSpec, ...]) -> tuple[GraspSpec, ...]:
    if not 1 <= len(grasps) <= MAX_GRASP_COUNT:
        raise ValueError(f"expected 1 to {MAX_GRASP_COUNT} grasp frames, got {len(grasps)}")
    names = get_grasp_names(grasps)
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f'the name "{name}" is already in use; give each grasp frame a unique name')
    return grasps


def get_grasp_names(grasps: tuple[GraspSpec, ...]) -> list[str]:
    """Return each grasp's `name`, or its index if it has none."""
    return [grasp.name or str(index) for index, grasp in enumerate(grasps)]


type GraspList = Annotated[
    tuple[GraspSpec, ...],
    BeforeValidator(_wrap_single_grasp, json_schema_input_type=tuple[GraspSpec, ...] | GraspSpec),
    AfterValidator(_validate_grasp_list),
]


class GripperBox(Section):
    """A box, given by its range along each axis of the tool frame."""

    x: _Range
    y: _Range
    z: _Range


class GripperCylinder(Section):
    """A cylinder whose axis is parallel to the tool's z axis."""

    diameter: _Size
    z: _Range
    center: tuple[_Offset, _Offset] = (0.0, 0.0)


class GripperFingers(Section):
    """Two box-shaped fingers that close symmetrically along the tool's y axis."""

    width: _Size  # along x
    thickness: _Size  # along y
    z: _Range
    opening: _Length  # the maximum distance between the inner faces


class GripperMesh(Section):
    """A mesh file, with the pose of its frame in the tool frame."""

    mesh: str
    units: Units | None = None
    pose: PoseSpec = PoseSpec()


class GripperSpec(Section):
    """The collision model of the open gripper, in the tool frame: it approaches along +z."""

    boxes: tuple[GripperBox, ...] = ()
    cylinders: tuple[GripperCylinder, ...] = ()
    meshes: tuple[GripperMesh, ...] = ()
    fingers: GripperFingers | None = None
    rotations: int = Field(1, ge=1, le=36)  # equally spaced angles about z at which each grasp is equally good

    @model_validator(mode="after")
    def _validate_shapes(self) -> Self:
        if not (self.boxes or self.cylinders or self.meshes or self.fingers):
            raise ValueError("give at least one of: boxes, cylinders, meshes, fingers")
        if max(len(self.boxes), len(self.cylinders), len(self.meshes)) > _MAX_SHAPE_COUNT:
            raise ValueError(f"boxes, cylinders and meshes may each have at most {_MAX_SHAPE_COUNT} entries")
        if self.fingers is not None and self.rotations > 2:
            raise ValueError(f"with fingers, rotations must be 1 or 2, got {self.rotations}")
        return self


class PickingSpec(Section):
    """The limits that a pick must meet, and the assumptions about space that no view has measured."""

    min_score: float = Field(0.9, ge=0, le=1)
    # The limits on the 97% confidence ellipsoid of the grasp position.
    tolerance: _Size = 0.005  # across the approach
    approach_tolerance: _Size = 0.01  # along it, where a cup's bellows or the length of a finger absorbs an error
    clearance: Annotated[float, Field(gt=0, le=0.1)] = 0.002
    max_tilt_deg: float = Field(60.0, gt=0, le=75)  # of the approach, from vertical
    max_covered_fraction: float = Field(0.25, ge=0, le=1)
    pile_height: Size | None = None  # above the table; unmeasured space above it is free
    max_hole_width: _Length | None = None  # A narrower depth hole takes the depth of its nearest border.
    free_space: Literal["measured", "detected"] = "measured"
