"""Requests, wishes and replies: the messages between modules and the controller (Eidenberger et al., section III-A).

Field names are JSON keys of results.json and log.jsonl. Lengths are in meters, and angles are in radians.
"""

import math
from typing import Annotated, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

type Matrix = list[list[float]]


class Message(BaseModel):
    """An immutable, hashable record with `model_dump_json` and `model_validate_json`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True, validate_by_name=True
    )


class Find(Message):
    """Asks perception to locate objects: all of them, unless `one_of` or `instance` is set.

    Attributes:
        position: The maximum semi-major axis of the position's 97% confidence ellipsoid.
        angle: The same for the rotation.
        one_of: A class name. Any one object of that class satisfies the request.
        instance: The id of one known instance.
    """

    kind: Literal["find"] = "find"
    position: float = Field(0.005, gt=0)
    angle: float = Field(math.radians(3), gt=0)
    one_of: str | None = None
    instance: int | None = None


class FindPick(Message):
    """Asks perception for a collision-free pick, or for evidence that no part remains."""

    kind: Literal["pick"] = "pick"


class LookFrom(Message):
    """Asks perception to capture and process an observation at `viewpoint`."""

    kind: Literal["look"] = "look"
    viewpoint: str


class GoTo(Message):
    """Asks navigation to move the platform to `viewpoint`."""

    kind: Literal["go"] = "go"
    viewpoint: str


class Grasp(Message):
    """Asks manipulation to grasp the object whose id is `instance`."""

    kind: Literal["grasp"] = "grasp"
    instance: int


class ClearAway(Message):
    """Asks manipulation to remove the obstacle that blocks the path to `viewpoint`."""

    kind: Literal["clear"] = "clear"
    viewpoint: str


type Request = Annotated[Find | FindPick | LookFrom | GoTo | Grasp | ClearAway, Field(discriminator="kind")]


class Wish(Message):
    """A request that would help a module complete its own, with a benefit and a cost in nats or their equivalent."""

    request: Request
    benefit: float
    cost: float


class ObjectEstimate(Message):
    """The most likely class and pose of one instance.

    Attributes:
        instance: The instance id.
        class_: The part's name. Its JSON key is "class".
        pose: The 4x4 `world_from_part`.
        centre: The part's center in the world frame.
        covariance: 6x6, in world axes: the center's position, followed by a rotation vector.
        existence: The probability that the object exists.
        accurate: Whether the estimate meets the request's tolerances.
    """

    instance: int
    class_: str = Field(alias="class")
    pose: Matrix
    centre: list[float]
    covariance: Matrix
    existence: float
    accurate: bool


class Reply(Message):
    """A module's response to a request.

    Attributes:
        status: "wishing" if the module needs one of `wishes` to be granted before it can continue.
        reason: The cause of a failure, or a summary of the result.
        objects: The current estimates of the requested objects.
        wishes: The wish list, by descending benefit minus cost.
    """

    status: Literal["done", "wishing", "failed"]
    reason: str = ""
    objects: list[ObjectEstimate] = []
    wishes: list[Wish] = []


class Module(Protocol):
    """A component that the controller dispatches requests to.

    Attributes:
        kinds: The `kind` values of the requests that it handles.
    """

    kinds: tuple[str, ...]

    def handle(self, request: Request, refused: frozenset[Request]) -> Reply:
        """Process a request as far as possible without another module.

        Args:
            request: The request. It is repeated after each granted or rejected wish.
            refused: Requests that the controller has rejected, which the reply must not wish for.

        Returns:
            The result, or a wish list.
        """


def build_wish_reply(wishes: list[Wish], rejected_requests: frozenset[Request], failure_reason: str) -> Reply:
    """Build a ranked wish list.

    Args:
        wishes: The candidate wishes.
        rejected_requests: The requests to exclude.
        failure_reason: The reason to report if no wish remains.

    Returns:
        A "wishing" reply, or a "failed" reply if no wish remains.
    """
    ranked = sorted(
        (wish for wish in wishes if wish.request not in rejected_requests), key=lambda wish: wish.cost - wish.benefit
    )
    return Reply(status="wishing", wishes=ranked) if ranked else Reply(status="failed", reason=failure_reason)
