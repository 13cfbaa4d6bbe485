"""The navigation module."""

from collections.abc import Callable

from activepose.geometry.poses import Array
from activepose.planning.platforms import Platform
from activepose.planning.wishes import ClearAway, GoTo, Reply, Request, Wish, build_wish_reply

_OBSTACLE_REMOVAL_COST_NATS = 5.0


class Navigation:
    """Moves the platform along collision-free paths.

    Args:
        platform: The camera platform.
        get_obstacles: Returns the known obstacles as (n, 4) cylinders, for example `Knowledge.obstacles`.
        blocked: Viewpoints whose paths are blocked by simulated obstacles that perception does not know about.
    """

    kinds: tuple[str, ...] = ("go",)

    def __init__(self, platform: Platform, get_obstacles: Callable[[], Array], blocked: set[str] | None = None) -> None:
        self._platform = platform
        self._get_obstacles = get_obstacles
        self.blocked_viewpoints = blocked or set()

    def handle(self, request: Request, refused: frozenset[Request] = frozenset()) -> Reply:
        """Handle a `GoTo` request. See `Module.handle`."""
        assert isinstance(request, GoTo)
        viewpoint = request.viewpoint
        if viewpoint in self.blocked_viewpoints:
            wish = Wish(request=ClearAway(viewpoint=viewpoint), benefit=0, cost=_OBSTACLE_REMOVAL_COST_NATS)
            return build_wish_reply([wish], refused, f'The path to "{viewpoint}" is blocked.')
        if not self._platform.is_reachable(viewpoint, self._get_obstacles()):
            return Reply(status="failed", reason=f'There is no safe move to "{viewpoint}".')
        self._platform.go(viewpoint)
        return Reply(status="done")
