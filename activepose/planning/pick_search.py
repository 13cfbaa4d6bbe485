"""The module that takes views of a pile until it has a pick, or evidence that no part remains."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from activepose.estimation.model import Model
from activepose.estimation.observation import Observation
from activepose.geometry.poses import Array
from activepose.picking.planner import PickPlanner
from activepose.picking.results import STATUS_DESCRIPTIONS, PickList
from activepose.picking.snapshot import compute_robust_minimum
from activepose.planning.belief.occupancy_grid import OccupancyGrid
from activepose.planning.kinds import Kind
from activepose.planning.looks import Look
from activepose.planning.perception import DEFAULT_MAX_VIEWS, request_viewpoint
from activepose.planning.pick_views import compute_pick_benefits
from activepose.planning.platforms import Platform
from activepose.planning.wishes import FindPick, LookFrom, Reply, Request, Wish, build_wish_reply
from activepose.scenes.observed import Observed
from activepose.scenes.scene import Scene
from activepose.scenes.schema import TABLE

_MIN_BENEFIT = 0.01  # After the first view.
_COST_WEIGHT = 0.05  # Picks for each nat of `Platform.costs`. A short move saves much less time than a view takes.


class PickStep(NamedTuple):
    """One processed observation.

    Attributes:
        viewpoint: The viewpoint's name.
        observation: The captured images.
        pick_list: The result for all observations up to this one.
    """

    viewpoint: str
    observation: Look
    pick_list: PickList


class PickSearch:
    """Handles `FindPick` and `LookFrom` requests. All views since `reset` are fitted jointly.

    Args:
        scene: The cell's scene.
        model: The pose estimator.
        planner: The cell's pick planner.
        platform: The camera platform, whose world frame is the table's.
        prepare_view: Adds what the cell knows to the poses that `platform` reports.
        max_views: The number of observations after which `FindPick` fails.

    Attributes:
        steps: Every observation since `reset`, in order.
    """

    kinds: tuple[str, ...] = ("pick", "look")

    def __init__(
        self,
        scene: Scene,
        model: Model,
        planner: PickPlanner,
        platform: Platform,
        prepare_view: Callable[[Observed], Observed],
        max_views: int = DEFAULT_MAX_VIEWS,
    ) -> None:
        self._model = model
        self._planner = planner
        self._platform = platform
        self._prepare_view = prepare_view
        self._max_views = max_views
        grid = OccupancyGrid(scene, [Kind(part) for part in scene.parts.values()])
        self._table_obstacles = np.array(
            [(0, 0, math.hypot(*scene.spec.table.size) / 2, grid.get_obstacle_cylinders()[:, 3].max())]
        )
        self.reset()

    def reset(self) -> None:
        """Discard all observations, since the pile has changed."""
        self.steps: list[PickStep] = []
        self._observations: list[Observation] = []
        self._view_predictions: list[Any] = []

    def get_obstacles(self) -> Array:
        """Return (n, 4) vertical cylinders around all space that a pile can reach, or is measured to reach.

        Free space below that is never used: each pick changes the pile, so the next search could not leave it safely.
        """
        if not self.steps:
            return self._table_obstacles
        layout = self._planner.layout
        points = self.steps[-1].pick_list.surface_points
        top = -compute_robust_minimum(-points[layout.is_over_footprint(points), 2])
        return np.vstack([self._table_obstacles, (*layout.center[:2], math.dist(*layout.footprint) / 2, max(top, 0.0))])

    def handle(self, request: Request, refused: frozenset[Request] = frozenset()) -> Reply:
        """Handle a `FindPick` or `LookFrom` request. See `Module.handle`."""
        if isinstance(request, LookFrom):
            return request_viewpoint(self._platform, request.viewpoint, refused) or self._observe(request.viewpoint)
        assert isinstance(request, FindPick)
        pick_list = self.steps[-1].pick_list if self.steps else None
        if pick_list is None:
            return self._propose_views(None, refused, "No viewpoint can be reached.")
        summary = STATUS_DESCRIPTIONS[pick_list.status]
        if pick_list.is_conclusive:
            return Reply(status="done", reason=summary)
        if hint := self._planner.find_depth_fault(self._observations):
            return Reply(status="failed", reason=f"{summary} {hint}")
        if len(self.steps) >= self._max_views:
            return Reply(status="failed", reason=f"{summary} The search reached its limit of {len(self.steps)} views.")
        return self._propose_views(pick_list, refused, f"{summary} No reachable viewpoint would show more.")

    def _propose_views(self, pick_list: PickList | None, refused: frozenset[Request], failure_reason: str) -> Reply:
        platform = self._platform
        visited_names = {step.viewpoint for step in self.steps}
        names = [name for name in platform.reachable(self.get_obstacles()) if name not in visited_names]
        if not names:
            return Reply(status="failed", reason=failure_reason)
        benefits = compute_pick_benefits(
            self._planner,
            pick_list,
            platform.optics.camera,
            np.array([platform.viewpoints[name] for name in names]),
            np.reshape([step.observation.world_from_camera for step in self.steps], (-1, 4, 4)),
        )
        costs = platform.costs()
        wishes = [
            Wish(request=LookFrom(viewpoint=name), benefit=benefit, cost=_COST_WEIGHT * costs[name])
            for name, benefit in zip(names, benefits.tolist(), strict=True)
            if pick_list is None or benefit >= _MIN_BENEFIT
        ]
        return build_wish_reply(wishes, refused, failure_reason)

    def _observe(self, viewpoint: str) -> Reply:
        look = self._platform.look()
        for image, observed, depth in zip(look.images, look.observed, look.depth_images, strict=True):
            observation = Observation(rgb=image, observed=self._prepare_view(observed), depth=depth)
            self._view_predictions.append(self._model.predict_view(observation))
            self._observations.append(observation)
        estimates = self._model.fuse_views(self._view_predictions, TABLE)
        pick_list = self._planner.plan_picks(estimates, self._observations)
        self.steps.append(PickStep(viewpoint=viewpoint, observation=look, pick_list=pick_list))
        return Reply(status="done")
