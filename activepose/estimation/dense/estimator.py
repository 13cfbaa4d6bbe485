"""The dense estimator, which runs the stages of the method in order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Self

from activepose.errors import UserError
from activepose.estimation.dense.classification import ClassifiedInstance, check_instances, classify_instances
from activepose.estimation.dense.confidence import read_calibration
from activepose.estimation.dense.config import DenseConfig, compute_detector_image_size
from activepose.estimation.dense.configs.verdicts import VerdictConfig
from activepose.estimation.dense.contour_correction import ContourCorrection, ContourResiduals
from activepose.estimation.dense.correspondences import CenterDetection, CorrespondencePredictor
from activepose.estimation.dense.duplicate_suppression import suppress_duplicates
from activepose.estimation.dense.estimator_config import DenseEstimatorConfig
from activepose.estimation.dense.extrinsic_priors import create_extrinsic_prior
from activepose.estimation.dense.fallback_search import match_fallback_detections
from activepose.estimation.dense.hypothesis import MultiViewHypothesis
from activepose.estimation.dense.inference import DenseInference
from activepose.estimation.dense.joint_adjustment import adjust_hypotheses
from activepose.estimation.dense.model_check import ModelChecker
from activepose.estimation.dense.multi_view_matching import MultiViewMatcher
from activepose.estimation.dense.object_geometry import ObjectGeometry, derive_geometries, read_geometries
from activepose.estimation.dense.object_model import ObjectModel
from activepose.estimation.dense.photometric_verification import PhotometricVerifier
from activepose.estimation.dense.refinement import ContourRefiner, PoseRefiner, compute_contour_residuals
from activepose.estimation.dense.scene_consistency import enforce_scene_consistency
from activepose.estimation.dense.support_contact import apply_support_plane
from activepose.estimation.dense.verdicts import (
    RefinedInstance,
    classify_estimate,
    needs_second_pass,
)
from activepose.estimation.dense.view_prediction import (
    DenseViewPrediction,
    predict_dense_view,
)
from activepose.estimation.estimate import Estimate, check_reference_frame
from activepose.estimation.estimator import Estimator, EstimatorCapabilities
from activepose.estimation.metadata import GEOMETRY_FILENAME, ModelMetadata
from activepose.estimation.observation import Observation
from activepose.estimation.tracking.track import Track
from activepose.estimation.tracking.tracker import Tracker
from activepose.geometry.poses import transform_points
from activepose.optimization.pose_solver import ExtrinsicPrior
from activepose.rendering.surface_renderer import SurfaceRenderer
from activepose.scenes.observed import Observed
from activepose.scenes.scene import Scene
from activepose.scenes.schema import CAMERA, Acceptance

MAX_FUSED_VIEWS = 128


class DenseEstimator(Estimator[DenseViewPrediction]):
    """Estimates every instance of every part by a joint fit to all views.

    Args:
        network_config: The objects, and the geometry of the networks.
        scene: The scene, which gives the meshes and the pose constraints.
        predictor: Detects objects and predicts correspondences. `close` closes it.
        contour_corrections: The correction that `adapt` fitted, by part name.
        config: The thresholds. The default is `DenseEstimatorConfig()`.
        refiner: The refinement stage. The default is a `ContourRefiner` with `config.refinement`.
        geometries: What was derived from each object's mesh. The default is the result of `derive_geometries`.
    """

    capabilities = EstimatorCapabilities(
        provides_covariance=True,
        provides_verdicts=True,
        supports_contour_correction=True,
        supports_tracking=True,
        requires_cell_poses=False,
        requires_trained_placement=False,
        predictions_retain_images=True,
    )

    def __init__(
        self,
        network_config: DenseConfig,
        scene: Scene,
        predictor: CorrespondencePredictor,
        contour_corrections: Mapping[str, ContourCorrection],
        *,
        config: DenseEstimatorConfig | None = None,
        refiner: PoseRefiner | None = None,
        geometries: Sequence[ObjectGeometry] | None = None,
    ) -> None:
        self._scene = scene
        self._inference = predictor
        self._config = config or DenseEstimatorConfig()
        self._refiner = refiner or ContourRefiner(predictor, self._config.refinement)
        self._renderer = SurfaceRenderer()
        geometries = geometries or derive_geometries(network_config, scene)
        self._object_models = [
            ObjectModel(index, body, scene, geometry, self._renderer, contour_corrections.get(body.name))
            for index, (body, geometry) in enumerate(zip(network_config.bodies, geometries, strict=True))
        ]
        self._tracker = Tracker(scene, self._object_models, predictor, self._config)

    @classmethod
    def from_directory(cls, model_directory: Path, metadata: ModelMetadata, scene: Scene, device: str) -> Self:
        network_config = metadata.get_config(DenseConfig, model_directory)
        config = DenseEstimatorConfig(verdicts=VerdictConfig(calibration=read_calibration(model_directory)))
        inference = DenseInference(model_directory, metadata, network_config, device)
        geometries = None
        if metadata.geometry_digest is not None:
            geometries = read_geometries(model_directory / GEOMETRY_FILENAME, metadata.geometry_digest)
        return cls(network_config, scene, inference, metadata.outlines, config=config, geometries=geometries)

    @staticmethod
    def compute_training_image_size(scene: Scene) -> tuple[int, int]:
        return compute_detector_image_size(scene)

    def close(self) -> None:
        self._inference.close()
        self._renderer.close()

    def validate_view(self, observed: Observed) -> str | None:
        """Accept any camera and any move, since the fit is geometric. A fixture with no reported pose is ignored."""
        missing_names = [name for name in self._scene.parts if name not in observed.world_from_frame]
        if missing_names and observed.has_cell_poses:
            return f"it has no reported pose for {missing_names[0]}"
        return None

    def predict_view(self, observation: Observation) -> DenseViewPrediction:
        return predict_dense_view(observation, self._object_models, self._inference, self._config)

    def fuse_views(
        self, view_predictions: Sequence[DenseViewPrediction], relative_to: str | None = None
    ) -> list[Estimate]:
        if not view_predictions:
            return []
        if len(view_predictions) > MAX_FUSED_VIEWS:
            raise UserError(
                f"At most {MAX_FUSED_VIEWS} views can be fused, got {len(view_predictions)}. Use smaller groups."
            )
        reference = self._select_reference_frame(view_predictions, relative_to)
        prior, fixtures = self._estimate_extrinsics(view_predictions)
        matchers = [
            MultiViewMatcher(object_model, view_predictions, self._inference, prior, self._config)
            for object_model in self._object_models
            if object_model.part is not None
        ]
        refine = cache(self._run_refinement_passes)  # The fallback search repeats most hypotheses.
        verifier = PhotometricVerifier(view_predictions, prior, self._config)
        hypotheses = verifier.collect_hypotheses(matchers)
        instances = classify_instances(hypotheses, refine, self._config.verdicts)
        if incomplete_matchers := _select_incomplete_matchers(matchers, instances):
            match_fallback_detections(
                incomplete_matchers, view_predictions[: self._config.matching.fallback_view_count]
            )
            hypotheses = verifier.collect_hypotheses(matchers)
            instances = classify_instances(hypotheses, refine, self._config.verdicts)
        acceptance = view_predictions[-1].observed.acceptance or self._scene.spec.acceptance
        if prior.is_noise_estimated or (_has_support_plane(prior) and not view_predictions[0].observed.has_cell_poses):
            part_size_sigma = max(acceptance.part_size, self._config.adjustment.min_part_size_sigma)
            acceptance = acceptance.model_copy(update={"part_size": part_size_sigma})
        if self._needs_adjustment(instances, prior):
            adjusted = self._adjust_instances(instances, matchers, prior, acceptance)
            instances = classify_instances(
                hypotheses, lambda hypothesis: adjusted[refine(hypothesis)], self._config.verdicts
            )
        checker = ModelChecker(view_predictions, fixtures, acceptance, self._config)
        estimates = check_instances(instances, checker, reference, self._config.verdicts)
        refined_hypotheses = [instance.hypothesis for instance in instances]
        estimates = enforce_scene_consistency(estimates, refined_hypotheses, self._config.scene_consistency)
        return sorted(estimates, key=lambda estimate: (not estimate.accepted, -estimate.score))

    def update_tracks(self, observation: Observation, tracks: Sequence[Track]) -> list[Track]:
        return self._tracker.update_tracks(
            observation, tracks, lambda: self.fuse_views([self.predict_view(observation)])
        )

    def measure_contour_residuals(
        self, view_predictions: Sequence[DenseViewPrediction], estimate: Estimate
    ) -> ContourResiduals:
        (object_model,) = (candidate for candidate in self._object_models if candidate.name == estimate.part)
        batches = []
        for view_index in estimate.inlier_views:
            view = view_predictions[view_index]
            camera_from_part = estimate.camera_from_part(view.observed)
            center = transform_points(camera_from_part, object_model.center)
            detection = CenterDetection(object_index=object_model.index, center=center)
            (prediction,) = self._inference.predict_correspondences(view.pyramid, [detection])
            batches.append(
                compute_contour_residuals(object_model, prediction, camera_from_part, self._config.refinement)
            )
        return ContourResiduals.from_batches(batches)

    def _select_reference_frame(self, view_predictions: Sequence[DenseViewPrediction], relative_to: str | None) -> str:
        views = [prediction.observed for prediction in view_predictions]
        reference = relative_to or (self._scene.spec.relative_to if views[0].has_cell_poses else CAMERA)
        check_reference_frame(reference, views)
        return reference

    def _estimate_extrinsics(
        self, view_predictions: Sequence[DenseViewPrediction]
    ) -> tuple[ExtrinsicPrior, dict[ObjectModel, MultiViewHypothesis | None]]:
        """Condition the extrinsic errors on each accepted fixture, whose pose is known, and return those fits too."""
        views = [prediction.observed for prediction in view_predictions]
        prior = create_extrinsic_prior(self._scene, views, self._config.adjustment)
        fixtures: dict[ObjectModel, MultiViewHypothesis | None] = {}
        for object_model in self._object_models:
            if object_model.part is not None:
                continue
            fixtures[object_model] = None
            matcher = MultiViewMatcher(object_model, view_predictions, self._inference, prior, self._config)
            if clusters := suppress_duplicates(matcher.hypotheses, self._config.verdicts):
                hypothesis, _ = clusters[0]
                fixture = RefinedInstance(
                    hypothesis=hypothesis, competitors=(), refined=self._refiner.refine_hypothesis(hypothesis)
                )
                verdict, _ = classify_estimate(fixture, self._config.verdicts)
                if verdict == "accepted":
                    prior = fixture.refined.solution.posterior
                    fixtures[object_model] = fixture.refined
        return prior, fixtures

    def _is_trusted(self, instance: ClassifiedInstance) -> bool:
        return instance.score >= self._config.adjustment.min_trusted_score

    def _needs_adjustment(self, instances: Sequence[ClassifiedInstance], prior: ExtrinsicPrior) -> bool:
        """With a stated prior, the fit of a single instance already is the joint solve."""
        if prior.is_noise_estimated or _has_support_plane(prior):
            return bool(instances)
        if len(prior.error_model.views) == 1 and all(
            instance.hypothesis.solution.twist_basis.shape[1] == 6 for instance in instances
        ):
            return False  # Free poses in one view tell nothing about the camera.
        return prior.error_model.parameter_count > 0 and sum(map(self._is_trusted, instances)) > 1

    def _adjust_instances(
        self,
        instances: Sequence[ClassifiedInstance],
        matchers: Sequence[MultiViewMatcher],
        prior: ExtrinsicPrior,
        acceptance: Acceptance,
    ) -> dict[MultiViewHypothesis, MultiViewHypothesis]:
        """Solve jointly, retry each instance's outlier views with the corrected cameras, and map old to new."""
        hypotheses = [instance.hypothesis for instance in instances]
        is_trusted = [self._is_trusted(instance) for instance in instances]
        adjusted = adjust_hypotheses(hypotheses, is_trusted, prior, acceptance.part_size, self._config)
        matchers_by_model = {matcher.object_model: matcher for matcher in matchers}
        propagated = []
        for hypothesis in adjusted:
            extended = matchers_by_model[hypothesis.object_model].propagate_hypothesis(hypothesis)
            propagated.append(self._run_refinement_passes(extended) if extended else hypothesis)
        if propagated != adjusted:
            adjusted = adjust_hypotheses(propagated, is_trusted, prior, acceptance.part_size, self._config)
        return {
            old: apply_support_plane(new, acceptance.seating, self._config.adjustment)
            for old, new in zip(hypotheses, adjusted, strict=True)
        }

    def _run_refinement_passes(self, hypothesis: MultiViewHypothesis) -> MultiViewHypothesis:
        refined = self._refiner.refine_hypothesis(hypothesis)
        if needs_second_pass(refined, self._config.verdicts):
            return self._refiner.refine_second_pass(refined)
        return refined


def _has_support_plane(prior: ExtrinsicPrior) -> bool:
    return prior.error_model.views[0].support_plane is not None


def _select_incomplete_matchers(
    matchers: Sequence[MultiViewMatcher], instances: Sequence[ClassifiedInstance]
) -> list[MultiViewMatcher]:
    """Return the matchers of the parts that have fewer supported instances than the images should show."""
    supported_counts = Counter(
        instance.hypothesis.object_model for instance in instances if instance.verdict != "unsupported"
    )
    return [
        matcher
        for matcher in matchers
        if supported_counts[matcher.object_model] < matcher.object_model.min_visible_count
    ]
