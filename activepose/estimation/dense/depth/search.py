"""The search for the poses that fit the depth in a predicted mask: grid rotations, then ICP with successive halving."""

import math
from dataclasses import replace

import numpy as np

from activepose.estimation.dense.configs.depth import DepthSearchConfig, IcpRound
from activepose.estimation.dense.consistency import ViewConsistency
from activepose.estimation.dense.correspondences import CorrespondencePrediction
from activepose.estimation.dense.depth.batch_icp import run_batch_icp
from activepose.estimation.dense.depth.depth_crop import DepthCrop
from activepose.estimation.dense.depth.masked_depth import CENTER_DEPTH, measure_masked_depth
from activepose.estimation.dense.object_model import ObjectModel
from activepose.estimation.dense.pose_constraints import UNCONSTRAINED_POSE
from activepose.estimation.dense.rotation_search import RotationScores
from activepose.geometry.poses import Array, Pose, compute_nearest_rotation, make_pose
from activepose.scenes.observed import Observed

_MIN_POINT_COUNT = 12
_EXPLAINED_WEIGHT = 0.5  # Of the fraction of the mask's points that are on the surface, in a pose's score.


def search_depth_poses(
    object_model: ObjectModel, prediction: CorrespondencePrediction, observed: Observed, config: DepthSearchConfig
) -> list[tuple[Pose, ViewConsistency]]:
    """Find the unconstrained poses that best explain the depth in one visible mask.

    Args:
        object_model: The object.
        prediction: Gives the mask, the fragment probabilities and the depth map.
        observed: The view's reported poses, which can exclude rotations.
        config: The schedule.

    Returns:
        Distinct `camera_from_body` with their consistencies, by descending logit. There are none if the mask has too
        few measurements, or if they are far from the predicted distance.
    """
    depth = measure_masked_depth(prediction)
    if depth is None:
        return []
    distance_ratio = (depth + CENTER_DEPTH * object_model.diameter) / prediction.center[2]
    if abs(math.log(distance_ratio)) > math.log(config.max_distance_ratio):
        return []
    center = distance_ratio * prediction.center
    moved_prediction = replace(prediction, center=center)
    templates = object_model.search_templates
    crop = DepthCrop(moved_prediction, object_model.diameter, templates)
    grid = _select_grid_rotations(object_model, moved_prediction, observed, config.grid_rotation_count)
    if crop.point_count < _MIN_POINT_COUNT or not len(grid.scores):
        return []

    poses, scores = crop.score_grid(grid)
    poses = poses[np.argsort(-scores)[: config.first_round.pose_count]]
    poses, scores = _fit_poses(object_model, crop, poses, config.first_round)
    poses = poses[templates.select_distinct_poses(poses, scores, config.second_round.pose_count)]
    poses, scores = _fit_poses(object_model, crop, poses, config.second_round)
    poses = poses[templates.select_distinct_poses(poses, scores, config.last_round.pose_count)]
    restarts, scores = _fit_poses(object_model, crop, templates.make_restart_poses(poses[0]), config.restart_round)
    restarts = restarts[templates.select_distinct_poses(restarts, scores, config.restart_round.pose_count)]
    poses, scores = _fit_poses(object_model, crop, np.concatenate([poses, restarts]), config.last_round)

    results = []
    for index in templates.select_distinct_poses(poses, scores, config.last_round.pose_count):
        if scores[index] >= scores.max() - config.max_score_gap:
            rotation = compute_nearest_rotation(poses[index, :, :3].T.astype(float))
            body_center = center - object_model.diameter * rotation @ poses[index, :, 3]
            pose = object_model.translate_to_center(make_pose(rotation), body_center)
            results.append((pose, object_model.compute_consistency(prediction, pose)))
            if len(results) > 1 and max(consistency.logit for _, consistency in results) < config.min_promising_logit:
                break
    results.sort(key=lambda result: -result[1].logit)
    return [result for result in results if result[1].logit >= results[0][1].logit - config.max_logit_gap]


def _select_grid_rotations(
    object_model: ObjectModel, prediction: CorrespondencePrediction, observed: Observed, max_count: int
) -> RotationScores:
    """Return the admissible rotations that the network scores highest, without most symmetry-equivalent ones."""
    grid = object_model.score_rotations(prediction, observed)
    indices = np.arange(len(grid.scores))
    if object_model.get_pose_constraint(observed) is UNCONSTRAINED_POSE:
        indices = np.flatnonzero(object_model.search_templates.is_canonical[grid.template_indices])
    if len(indices) > max_count:
        indices = indices[np.argpartition(-grid.scores[indices], max_count)[:max_count]]
    return RotationScores._make(array.take(indices, axis=0) for array in grid)


def _fit_poses(object_model: ObjectModel, crop: DepthCrop, poses: Array, icp_round: IcpRound) -> tuple[Array, Array]:
    """Return the (m, 3, 4) poses after one round of ICP, and their (m,) scores."""
    cloud = crop.sample_cloud(icp_round.point_count)
    poses, distances = run_batch_icp(object_model.distance_field, cloud, poses, icp_round.scales)
    tolerance = max(crop.tolerance, 0.7 * icp_round.scales[-1])
    explained_fractions = np.maximum(1 - np.square(distances / tolerance), 0).mean(axis=1)
    return poses, crop.score_poses(poses, tolerance) + _EXPLAINED_WEIGHT * explained_fractions
