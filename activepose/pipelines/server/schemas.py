"""The response bodies, as the OpenAPI schema describes them."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from activepose.estimation.estimate import Cause, Verdict

type PoseMatrix = Annotated[
    list[list[float]], Field(description="A 4x4 rigid transform as a list of rows, in meters, with OpenCV camera axes.")
]


class Instance(BaseModel):
    """One estimate. Act on it only if its verdict is `accepted`."""

    part: str
    part_id: int
    verdict: Verdict
    cause: Cause | None = Field(description="The likely cause of the verdict `inconsistent`.")
    score: float = Field(description="The probability that the pose is correct.")
    covariance: list[list[float]] | None = Field(description="6x6: the center in meters, then a rotation in radians.")
    frame_from_part: PoseMatrix = Field(description="The pose in the frame in which the part is stationary.")
    relative_to: str = Field(description="The frame of `reference_from_part`.")
    reference_from_part: PoseMatrix
    world_from_part: PoseMatrix = Field(description="The pose in the frame of `poses`, or else in the camera's.")
    camera_from_part: list[PoseMatrix] = Field(description="The pose in the camera frame of each image.")


class Group(BaseModel):
    """The estimates for the request's images. Its own poses are the best accepted instance's, or null."""

    group: int
    part_id: int
    views: list[str]
    seconds: float = Field(description="The time spent on estimation, without decoding.")
    images: list[list[int]]
    instances: list[Instance] = Field(description="Every instance, accepted or not, the best first.")
    reference_from_part: PoseMatrix | None
    world_from_part: PoseMatrix | None
    camera_from_part: list[PoseMatrix] | None


class EstimateResult(BaseModel):
    """The output of `activepose estimate --json`, with one group."""

    model: str
    part: str
    relative_to: str
    groups: list[Group]


class Limits(BaseModel):
    """The limits on requests."""

    queue_length: int
    body_bytes: int
    images: int
    pixels: int


class Health(BaseModel):
    """The state of a server whose model is loaded."""

    status: Literal["ok"]
    version: str
    model: str
    parts: list[str]
    pending_requests: int = Field(description="The number that are queued or being processed.")
    limits: Limits


class StageSeconds(BaseModel):
    """The duration of each stage of a request."""

    queue: float
    decode: float
    estimate: float


class PreviewOverlay(BaseModel):
    """An uploaded image with the estimates drawn on it."""

    name: str
    url: str = Field(description="A JPEG file as a data URL.")


class PreviewPose(BaseModel):
    """An estimate in the camera frame of the first image, in meters and radians."""

    part: str
    verdict: str = Field(description="With its likely cause, for display.")
    accepted: bool
    score: float
    translation: list[float]
    rotation_vector: list[float]


class Preview(BaseModel):
    """The latest result of any client, as the page shows it."""

    id: str
    time: float = Field(description="When it was completed, in seconds since the Unix epoch.")
    seconds: StageSeconds
    overlays: list[PreviewOverlay]
    poses: list[PreviewPose]


class Error(BaseModel):
    """Why a request was refused."""

    field: str | None = Field(description="The form field or header at fault, or `body`. Null if there is none.")
    detail: str
