"""Refinement and classification of one track's predicted pose in one frame."""

from dataclasses import replace
from typing import NamedTuple

from activepose.estimation.dense.body_measurements import BodyMeasurements
from activepose.estimation.dense.cell_model import compute_nominal_covariance
from activepose.estimation.dense.classification import apply_calibration
from activepose.estimation.dense.consistency import ViewConsistency
from activepose.estimation.dense.correspondences import CenterDetection, CorrespondencePredictor
from activepose.estimation.dense.depth.masked_depth import has_usable_depth
from activepose.estimation.dense.estimator_config import DenseEstimatorConfig
from activepose.estimation.dense.extrinsic_priors import create_extrinsic_prior
from activepose.estimation.dense.hypothesis import MultiViewHypothesis
from activepose.estimation.dense.object_model import ObjectModel
from activepose.estimation.dense.pose_constraints import UNCONSTRAINED_POSE
from activepose.estimation.dense.pose_features import collect_pose_evidence, compute_pose_features
from activepose.estimation.dense.refinement import ContourRefiner
from activepose.estimation.dense.verdicts import RefinedInstance, classify_estimate
from activepose.estimation.dense.view_prediction import DenseViewPrediction
from activepose.estimation.estimate import Estimate, Verdict
from activepose.estimation.observation import Observation
from activepose.estimation.tracking.config import TrackingConfig
from activepose.estimation.tracking.image_window import create_window_pyramid
from activepose.estimation.tracking.motion import extrapolate_pose
from activepose.estimation.tracking.track import Track
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.poses import Pose, invert_pose, transform_points
from activepose.scenes.observed import Observed
from activepose.scenes.scene import Scene
from activepose.scenes.schema import CAMERA


class RefinedTrack(NamedTuple):
    """A track's pose in a new frame, and the hypothesis from which it was computed."""

    estimate: Estimate
    hypothesis: MultiViewHypothesis


class TrackRefiner:
    """Fits a track to one view with six degrees of freedom, without the detector.

    Args:
        scene: The model's scene.
        predictor: Predicts the correspondences of one crop.
        dense_config: The thresholds of the dense method.
        config: The thresholds of tracking.
    """

    def __init__(
        self,
        scene: Scene,
        predictor: CorrespondencePredictor,
        dense_config: DenseEstimatorConfig,
        config: TrackingConfig,
    ) -> None:
        self._scene = scene
        self._predictor = predictor
        self._dense_config = dense_config
        self._config = config
        self._full_refiner = ContourRefiner(predictor, dense_config.refinement)
        short_schedules = replace(
            dense_config.refinement,
            levels=config.levels,
            depth_levels=config.depth_levels,
            photometric_levels=config.photometric_levels,
        )
        self._short_refiner = ContourRefiner(predictor, short_schedules)

    def refine_track(self, track: Track, object_model: ObjectModel, observation: Observation) -> RefinedTrack | None:
        """Predict a track's pose in the next frame, refine it and classify it.

        Args:
            track: An active track.
            object_model: Its part.
            observation: The next frame, without cell poses.

        Returns:
            The result, or None if the image does not show the part near the predicted pose.
        """
        config = self._config
        observed = observation.observed
        velocity = config.velocity_gain * track.velocity
        world_from_part = extrapolate_pose(track.estimate.frame_from_part, velocity, object_model.center)
        predicted_pose = invert_pose(observed.world_from_camera) @ world_from_part
        center = transform_points(predicted_pose, object_model.center)
        if center[2] <= object_model.diameter / 2:
            return None
        pyramid = create_window_pyramid(observation, center, config.window_radius * object_model.diameter)
        if pyramid is None:
            return None
        hypothesis = self._fit_prediction(track, object_model, observed, pyramid, predicted_pose)
        if hypothesis is None:
            return None
        refined = self._short_refiner.refine_hypothesis(hypothesis)
        logit = self._compute_support_logit(refined)
        min_accepted_logit = self._dense_config.verdicts.min_accepted_logit
        if logit < min_accepted_logit:
            refined = self._full_refiner.refine_hypothesis(refined)
            logit = self._compute_support_logit(refined)
        innovation = object_model.compute_pose_distance(refined.solution.frame_from_body, world_from_part)
        if refined.solution.information is None or innovation > config.max_innovation:
            return None
        if refined.merit_margin is not None and refined.photometric_agreements[0] < config.min_photometric_agreement:
            return None
        is_marginal = min_accepted_logit <= logit < config.min_confident_logit and not track.unresolved_verdict
        competitors = self._find_competitors(refined, observed) if is_marginal else []
        instance = RefinedInstance(hypothesis=refined, competitors=competitors, refined=refined)
        verdict, features = classify_estimate(instance, self._dense_config.verdicts)
        if verdict == "unsupported":
            return None
        estimate = self._create_estimate(refined, observed, track.unresolved_verdict or verdict, features)
        return RefinedTrack(estimate=replace(estimate, cause=track.estimate.cause), hypothesis=refined)

    def _fit_prediction(
        self, track: Track, object_model: ObjectModel, observed: Observed, pyramid: ImagePyramid, predicted_pose: Pose
    ) -> MultiViewHypothesis | None:
        """Run the network on a crop at `predicted_pose`, and fit the pose to its correspondences and any depth."""
        single_view = self._dense_config.single_view
        center = transform_points(predicted_pose, object_model.center)
        detection = CenterDetection(object_index=object_model.index, center=center)
        (prediction,) = self._predictor.predict_correspondences(pyramid, [detection])
        if prediction.presence_probability <= single_view.min_presence_probability:
            return None
        has_depth = has_usable_depth(prediction, object_model.diameter)
        is_photometric = not has_depth and _is_photometric(track)
        pose = predicted_pose
        if not (has_depth or is_photometric):
            # Edges confirm a pose that drifts along a weakly observed direction, so start where a search would.
            pose = object_model.translate_to_center(predicted_pose, prediction.center)
        consistency = object_model.compute_consistency(prediction, pose)
        hypothesis = self._create_hypothesis(object_model, observed, pose, consistency)
        if is_photometric:
            # The network was too uncertain to find this pose. The least uncontested margin adds nothing to the score.
            return replace(hypothesis, merit_margin=self._dense_config.photometric.min_merit_margin)
        solution = hypothesis.solution.solve_pose({0: consistency.residual_blocks}, max_iterations=2)
        if not solution.is_in_front_of_cameras([0]):
            return None
        return replace(hypothesis, solution=solution)

    def _create_hypothesis(
        self, object_model: ObjectModel, observed: Observed, camera_from_part: Pose, consistency: ViewConsistency
    ) -> MultiViewHypothesis:
        prior = create_extrinsic_prior(self._scene, [observed], self._dense_config.adjustment)
        solution = object_model.initialize_solution(prior, 0, camera_from_part, UNCONSTRAINED_POSE)
        return MultiViewHypothesis(
            object_model=object_model, solution=solution, inlier_views={0: consistency}, candidate_view_count=1
        )

    def _compute_support_logit(self, hypothesis: MultiViewHypothesis) -> float:
        return self._dense_config.verdicts.calibration.compute_support_logit(compute_pose_features(hypothesis))

    def _find_competitors(self, hypothesis: MultiViewHypothesis, observed: Observed) -> list[MultiViewHypothesis]:
        """Search the crop for other rotations if the network is more confident than this pose explains."""
        object_model = hypothesis.object_model
        consistency = hypothesis.inlier_views[0]
        prediction = consistency.prediction
        min_explained_score = self._dense_config.matching.explained_score_ratio * prediction.confidence
        if consistency.network_score > min_explained_score or hypothesis.merit_margin is not None:
            return []
        view = DenseViewPrediction(
            observed=observed,
            pyramid=prediction.pyramid,
            correspondence_predictions=[prediction],
            cropped_detections=[],
            deferred_detections=[],
            predictor=self._predictor,
            config=self._dense_config,
        )
        return [
            self._create_hypothesis(object_model, observed, pose.camera_from_body, pose.consistency)
            for pose in view.get_pose_hypotheses(prediction, object_model)
        ]

    def _create_estimate(
        self, hypothesis: MultiViewHypothesis, observed: Observed, verdict: Verdict, features: dict[str, float]
    ) -> Estimate:
        solution = hypothesis.solution
        acceptance = observed.acceptance or self._scene.spec.acceptance
        measurements = BodyMeasurements(
            solution=solution,
            symmetries=hypothesis.object_model.symmetries,
            by_view={0: solution.compute_view_measurement(0)},
            depth_views=hypothesis.depth_views,
        )
        covariance = compute_nominal_covariance(measurements, acceptance, self._dense_config.model_check)
        estimate = Estimate(
            part=hypothesis.object_model.name,
            reference=CAMERA,
            frame_from_part=solution.frame_from_body,
            verdict=verdict,
            corrections=solution.prior.error_model.compute_corrections(solution.extrinsic_errors),
            inlier_views=(0,),
            evidence=collect_pose_evidence(hypothesis, features, covariance),
        )
        return apply_calibration(estimate, acceptance, self._dense_config.verdicts)


def _is_photometric(track: Track) -> bool:
    evidence = track.estimate.evidence
    return evidence is not None and "photometric_search" in evidence.features
