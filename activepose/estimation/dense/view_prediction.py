"""The single-view stage: detection, correspondence prediction and pose hypotheses."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from activepose.errors import UserError
from activepose.estimation.dense.configs.single_view import SingleViewConfig
from activepose.estimation.dense.consistency import ViewConsistency
from activepose.estimation.dense.correspondences import (
    CenterDetection,
    CorrespondencePrediction,
    CorrespondencePredictor,
    is_on_same_ray,
)
from activepose.estimation.dense.crop_prediction import CropRequest, is_crop_centered, predict_new_correspondences
from activepose.estimation.dense.depth.masked_depth import has_usable_depth
from activepose.estimation.dense.depth.registration import find_registration_error
from activepose.estimation.dense.depth.search import search_depth_poses
from activepose.estimation.dense.depth.unit_check import find_unit_error
from activepose.estimation.dense.estimator_config import DenseEstimatorConfig
from activepose.estimation.dense.object_model import ObjectModel
from activepose.estimation.dense.pose_constraints import UNCONSTRAINED_POSE
from activepose.estimation.observation import Observation
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.poses import Pose, invert_pose, transform_points
from activepose.optimization.pose_solver import ExtrinsicErrorModel, ExtrinsicPrior
from activepose.scenes.observed import Observed

_FIXTURE_GATE_SIGMAS = 4.5
_FIXTURE_GATE_DIAMETERS = 0.25
_MAX_FIXTURE_DETECTION_COUNT = 2


@dataclass(frozen=True, eq=False)
class PoseHypothesis:
    """An unconstrained pose that was fitted to one correspondence prediction.

    Attributes:
        camera_from_body: The pose.
        consistency: Its fit to the prediction.
    """

    camera_from_body: Pose
    consistency: ViewConsistency


@dataclass(frozen=True, eq=False)
class DenseViewPrediction:
    """The results for one view. Pose hypotheses and fallback detections are computed on demand, and cached.

    Attributes:
        observed: The view's camera and reported poses.
        pyramid: The undistorted image.
        correspondence_predictions: The predictions of all objects.
        cropped_detections: The detections of parts that got a crop.
        deferred_detections: The next best detections, which have no prediction.
        predictor: The predictor that made these.
        config: The estimator's thresholds.
    """

    observed: Observed
    pyramid: ImagePyramid
    correspondence_predictions: list[CorrespondencePrediction]
    cropped_detections: list[CenterDetection]
    deferred_detections: list[CenterDetection]
    predictor: CorrespondencePredictor
    config: DenseEstimatorConfig
    _hypothesis_cache: dict[CorrespondencePrediction, list[PoseHypothesis]] = field(default_factory=dict, init=False)

    def get_fallback_detections(self, object_model: ObjectModel) -> list[CenterDetection]:
        """Return an object's deferred detections, and its best in an upscaled image, where the errors differ."""
        deferred = [detection for detection in self.deferred_detections if detection.object_index == object_model.index]
        upscaled = _select_admissible_detections(self._upscaled_detections, object_model, self.observed)
        thresholds = self.config.single_view
        cropped = [detection for detection in self.cropped_detections if detection.object_index == object_model.index]
        return deferred[: thresholds.deferred_detection_count + thresholds.extra_detection_count] + [
            detection
            for detection in upscaled[: object_model.max_instance_count + thresholds.extra_detection_count]
            if not any(is_crop_centered(other, detection.center, object_model, thresholds) for other in cropped)
        ]

    def get_pose_hypotheses(
        self, prediction: CorrespondencePrediction, object_model: ObjectModel
    ) -> list[PoseHypothesis]:
        """Return the poses that fit one prediction, the best first. Most predictions are explained without them."""
        if prediction not in self._hypothesis_cache:
            self._hypothesis_cache[prediction] = self._fit_pose_hypotheses(prediction, object_model)
        return self._hypothesis_cache[prediction]

    @cached_property
    def exact_prior(self) -> ExtrinsicPrior:
        """The prior of a fit to this view alone, as view 0, without extrinsic errors."""
        exact_view = dataclasses.replace(self.observed, mount_sigma=(0.0, 0.0))
        return ExtrinsicPrior.from_error_model(ExtrinsicErrorModel([exact_view], {}))

    @cached_property
    def _upscaled_detections(self) -> list[CenterDetection]:
        return self.predictor.detect_objects(self.pyramid, self.config.single_view.fallback_upscale_factor)

    def _fit_pose_hypotheses(
        self, prediction: CorrespondencePrediction, object_model: ObjectModel
    ) -> list[PoseHypothesis]:
        if has_usable_depth(prediction, object_model.diameter):
            results = search_depth_poses(object_model, prediction, self.observed, self.config.depth_search)
            return [PoseHypothesis(camera_from_body=pose, consistency=consistency) for pose, consistency in results]
        thresholds = self.config.single_view
        hypotheses: list[PoseHypothesis] = []
        best_coarse_score = 0.0
        for coarse_pose in object_model.find_coarse_poses(prediction, self.observed):
            coarse_consistency = object_model.compute_consistency(prediction, coarse_pose)
            best_coarse_score = max(best_coarse_score, coarse_consistency.score)
            if coarse_consistency.score <= thresholds.relax_threshold(thresholds.min_coarse_score, best_coarse_score):
                continue
            solution = object_model.initialize_solution(self.exact_prior, 0, coarse_pose, UNCONSTRAINED_POSE)
            pose = solution.solve_pose({0: [coarse_consistency.residuals]}, max_iterations=3).get_camera_from_body(0)
            if any(
                object_model.compute_rotation_distance(pose, hypothesis.camera_from_body)
                < self.config.same_pose_distance
                for hypothesis in hypotheses
            ):
                continue
            consistency = object_model.compute_consistency(prediction, pose)
            hypotheses.append(PoseHypothesis(camera_from_body=pose, consistency=consistency))
        hypotheses.sort(key=lambda hypothesis: -hypothesis.consistency.score)
        best_score = hypotheses[0].consistency.score if hypotheses else 0.0
        min_score = thresholds.relax_threshold(thresholds.min_hypothesis_score, best_score)
        return [hypothesis for hypothesis in hypotheses if hypothesis.consistency.score > min_score]


def predict_dense_view(
    observation: Observation,
    object_models: Sequence[ObjectModel],
    predictor: CorrespondencePredictor,
    config: DenseEstimatorConfig,
) -> DenseViewPrediction:
    """Detect all objects in one view, and predict correspondences for the best detections.

    Args:
        observation: The view.
        object_models: The parts and fixtures.
        predictor: The networks.
        config: The estimator's thresholds.

    Returns:
        The input of the multi-view stage.

    Raises:
        UserError: The depth is not aligned to the color image, or has a wrong unit.
    """
    observed = observation.observed
    thresholds = config.single_view
    pyramid = ImagePyramid(observation.rgb, observed.camera, observation.depth)
    if pyramid.depth_map is not None:
        _raise_depth_error(find_registration_error(pyramid), observed)
    all_detections = predictor.detect_objects(pyramid)
    requests = []
    cropped_detections: list[CenterDetection] = []
    deferred_detections: list[CenterDetection] = []
    for object_model in object_models:
        detections = _select_admissible_detections(all_detections, object_model, observed)
        if object_model.part is None:
            detections = _select_fixture_detections(detections, object_model, observed, pyramid)
        else:
            confident_count = sum(detection.score > thresholds.confident_detection_score for detection in detections)
            count = max(_count_plausible_detections(detections, object_model, thresholds), confident_count)
            fallback_stop = thresholds.deferred_detection_count + max(
                count, object_model.max_instance_count + thresholds.extra_detection_count
            )
            deferred_detections += detections[count : None if object_model.is_crowded else fallback_stop]
            detections = detections[:count]
            cropped_detections += detections
        requests.append(CropRequest(object_model=object_model, detections=detections))
    predictions_by_object = predict_new_correspondences(pyramid, requests, predictor, thresholds)
    predictions = [prediction for predictions in predictions_by_object for prediction in predictions]
    if pyramid.depth_map is not None:
        _raise_depth_error(find_unit_error(predictions, object_models, observed, config.depth_search), observed)
    return DenseViewPrediction(
        observed=observed,
        pyramid=pyramid,
        correspondence_predictions=predictions,
        cropped_detections=cropped_detections,
        deferred_detections=deferred_detections,
        predictor=predictor,
        config=config,
    )


def _raise_depth_error(description: str | None, observed: Observed) -> None:
    if description is not None:
        raise UserError(f'Cannot use the image "{observed.transform}": {description}.')


def _count_plausible_detections(
    detections: Sequence[CenterDetection], object_model: ObjectModel, config: SingleViewConfig
) -> int:
    """Return the instance count, plus the number of extra detections whose score is not far below those within it."""
    count = object_model.max_instance_count
    extra_detections = detections[count : count + config.extra_detection_count]
    return count + sum(
        detection.score >= config.min_extra_score_ratio * detections[count - 1].score for detection in extra_detections
    )


def _select_admissible_detections(
    detections: Sequence[CenterDetection], object_model: ObjectModel, observed: Observed
) -> list[CenterDetection]:
    """Return the object's detections that the scene allows, projected to its support plane."""
    admissible_detections = []
    for detection in detections:
        if detection.object_index != object_model.index:
            continue
        center = object_model.project_to_support_plane(detection.center, observed)
        if center is not None:
            admissible_detections.append(detection._replace(center=center))
    return admissible_detections


def _select_fixture_detections(
    detections: list[CenterDetection], fixture: ObjectModel, observed: Observed, pyramid: ImagePyramid
) -> list[CenterDetection]:
    """Return the best detections near a fixture's reported position, at its depth, or else that position itself."""
    if fixture.name not in observed.world_from_frame:
        return []
    camera_from_fixture = invert_pose(observed.world_from_camera) @ observed.get_world_pose(fixture.name)
    expected_center = transform_points(camera_from_fixture, fixture.center)
    depth = expected_center[2]
    if depth < fixture.diameter / 2:
        return []
    position_sigma, angle_sigma = observed.camera_sigma
    center_sigma = math.hypot(position_sigma, angle_sigma * depth)
    tolerance = _FIXTURE_GATE_SIGMAS * center_sigma + _FIXTURE_GATE_DIAMETERS * fixture.diameter
    rays = [
        detection.center / detection.center[2]
        for detection in detections
        if is_on_same_ray(expected_center, detection.center, tolerance)
    ]
    if not rays and pyramid.contains_points(expected_center):
        rays = [expected_center / depth]
    return [
        CenterDetection(object_index=fixture.index, center=ray * depth) for ray in rays[:_MAX_FIXTURE_DETECTION_COUNT]
    ]
