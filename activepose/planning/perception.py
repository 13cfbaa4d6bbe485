"""The active perception module, which replies with object estimates or with a wish list of viewpoints."""

import math
import statistics
from typing import NamedTuple

import numpy as np

from activepose.errors import UserError
from activepose.geometry.poses import invert_pose
from activepose.planning.belief import InstanceBelief
from activepose.planning.knowledge import MIN_REPORTED_EXISTENCE, Knowledge
from activepose.planning.looks import Look
from activepose.planning.planner import (
    MIN_DISCOVERY_PROBABILITY,
    MIN_PENDING_EXISTENCE,
    AccuracyGoal,
    ViewUtility,
    compute_view_utility,
)
from activepose.planning.platforms import Platform
from activepose.planning.wishes import Find, GoTo, LookFrom, ObjectEstimate, Reply, Request, Wish, build_wish_reply

DEFAULT_MAX_VIEWS = 12
_MIN_GOAL_PROGRESS_NATS = 0.25  # A view with less expected progress is not worth capturing.


class PerceptionStep(NamedTuple):
    """One processed observation.

    Attributes:
        viewpoint: The viewpoint's name.
        observation: The captured images.
        instances: The belief after the update.
    """

    viewpoint: str
    observation: Look
    instances: list[InstanceBelief]


class Perception:
    """Handles `Find` and `LookFrom` requests.

    Args:
        knowledge: The scene belief to update.
        platform: The camera platform.
        max_views: The number of observations after which an unfinished `Find` fails.
        explore: Whether to search for undiscovered objects as well as refine known ones.

    Attributes:
        steps: Every observation so far, in order.
    """

    kinds: tuple[str, ...] = ("find", "look")

    def __init__(
        self, knowledge: Knowledge, platform: Platform, *, max_views: int = DEFAULT_MAX_VIEWS, explore: bool = True
    ) -> None:
        self.knowledge = knowledge
        self.steps: list[PerceptionStep] = []
        self._platform = platform
        self._max_views = max_views
        self._explore = explore

    def handle(self, request: Request, refused: frozenset[Request] = frozenset()) -> Reply:
        """Handle a `Find` or `LookFrom` request. See `Module.handle`."""
        if isinstance(request, LookFrom):
            return self._handle_look(request.viewpoint, refused)
        assert isinstance(request, Find)
        return self._handle_find(request, refused)

    def get_objects(self, request: Find) -> list[ObjectEstimate]:
        """Get the current estimates without capturing an image.

        Args:
            request: Selects the instances, and sets the tolerances for `ObjectEstimate.accurate`.

        Returns:
            The selected instances that are more likely to exist than not.

        Raises:
            UserError: `request.one_of` is not a class of the detector.
        """
        goal = _get_accuracy_goal(request)
        return [
            build_object_estimate(instance, goal.is_met(instance))
            for instance in self._select_instances(request)
            if instance.existence >= MIN_REPORTED_EXISTENCE
        ]

    def _select_instances(self, request: Find) -> list[InstanceBelief]:
        class_names = self.knowledge.detector.kinds
        if request.one_of is not None and request.one_of not in class_names:
            raise UserError(f'There is no class "{request.one_of}". Choose from: {", ".join(class_names)}.')
        return [
            instance
            for instance in self.knowledge.instances
            if request.instance in (None, instance.instance_id)
            and request.one_of in (None, instance.best_mode.kind.name)
        ]

    def _handle_find(self, request: Find, rejected_requests: frozenset[Request]) -> Reply:
        objects = self.get_objects(request)
        requests_all = request.one_of is None and request.instance is None
        if not requests_all and any(estimate.accurate for estimate in objects):
            return Reply(status="done", objects=objects)

        viewpoints = [
            name
            for name in self._platform.reachable(self.knowledge.obstacles())
            if LookFrom(viewpoint=name) not in rejected_requests
        ]
        if not viewpoints:
            reason = "No further viewpoint can be reached." if self.steps else "No viewpoint can be reached."
            return Reply(status="failed", reason=reason, objects=objects)

        utility = self._evaluate_viewpoints(request, viewpoints)
        has_converged = (
            utility.goal_progress.max() < _MIN_GOAL_PROGRESS_NATS
            and utility.discovery_probability.max() < MIN_DISCOVERY_PROBABILITY
        )
        if self.steps and has_converged:
            if requests_all and all(estimate.accurate for estimate in objects):
                return Reply(status="done", objects=objects)
            reason = "No viewpoint would give the requested accuracy." if objects else "No such object was found."
            return Reply(status="failed", reason=reason, objects=objects)
        if len(self.steps) >= self._max_views:
            reason = f"The search reached its limit of {len(self.steps)} views."
            return Reply(status="failed", reason=reason, objects=objects)

        costs = self._platform.costs()
        if self.steps:  # Without a typical cost, the current viewpoint would always be the cheapest.
            costs[self.steps[-1].viewpoint] = max(_MIN_GOAL_PROGRESS_NATS, statistics.median(costs.values()))
        wishes = [
            Wish(request=LookFrom(viewpoint=name), benefit=benefit, cost=costs[name])
            for name, benefit in zip(viewpoints, utility.benefit.tolist(), strict=True)
        ]
        return build_wish_reply(wishes, rejected_requests, "").model_copy(update={"objects": objects})

    def _evaluate_viewpoints(self, request: Find, viewpoints: list[str]) -> ViewUtility:
        goal = _get_accuracy_goal(request)
        pending_instances = [
            instance
            for instance in self._select_instances(request)
            if instance.existence > MIN_PENDING_EXISTENCE and not goal.is_met(instance)
        ]
        poses = np.array([self._platform.viewpoints[name] for name in viewpoints])
        explore = self._explore and request.instance is None
        return compute_view_utility(self.knowledge, poses, self._platform.optics, goal, pending_instances, explore)

    def _handle_look(self, viewpoint: str, rejected_requests: frozenset[Request]) -> Reply:
        platform = self._platform
        if reply := request_viewpoint(platform, viewpoint, rejected_requests):
            return reply
        observation = platform.look()
        if self.steps:
            previous_pose = self.steps[-1].observation.world_from_camera
            distance = math.dist(previous_pose[:3, 3], observation.world_from_camera[:3, 3])
            drift_variances = np.repeat(platform.drift.sigma, 3) ** 2
            self.knowledge.propagate_motion(distance * np.diag(drift_variances), observation.world_from_camera)
        self.knowledge.integrate_observation(observation)
        step = PerceptionStep(viewpoint=viewpoint, observation=observation, instances=self.knowledge.instances)
        self.steps.append(step)
        return Reply(status="done")


def request_viewpoint(platform: Platform, viewpoint: str, rejected_requests: frozenset[Request]) -> Reply | None:
    """Return a wish to go to `viewpoint`, or a failure if that was rejected, or None if `platform` is there."""
    if platform.at == viewpoint:
        return None
    wish = Wish(request=GoTo(viewpoint=viewpoint), benefit=0, cost=platform.costs().get(viewpoint, 0))
    return build_wish_reply([wish], rejected_requests, f'The viewpoint "{viewpoint}" cannot be reached.')


def build_object_estimate(instance: InstanceBelief, is_accurate: bool) -> ObjectEstimate:
    """Convert an instance's best mode to a message.

    Args:
        instance: The belief.
        is_accurate: Whether it meets the requested tolerances.

    Returns:
        The estimate. Its covariance has one squared radian added about each axis of continuous symmetry.
    """
    _, kind, gaussian = instance.best_mode
    return ObjectEstimate(
        instance=instance.instance_id,
        class_=kind.name,
        pose=(gaussian.pose @ invert_pose(kind.part_from_centre)).tolist(),
        centre=gaussian.pose[:3, 3].tolist(),
        covariance=(gaussian.covariance + kind.compute_symmetry_projection(gaussian.pose)).tolist(),
        existence=instance.existence,
        accurate=is_accurate,
    )


def _get_accuracy_goal(request: Find) -> AccuracyGoal:
    return AccuracyGoal(position_tolerance=request.position, angle_tolerance=request.angle)
