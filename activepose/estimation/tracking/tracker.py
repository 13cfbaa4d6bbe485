"""The update of all tracks by one frame: refinement, loss, and association with the results of a search."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from scipy.special import expit

from activepose.errors import UserError
from activepose.estimation.dense.correspondences import CorrespondencePredictor, is_on_same_ray
from activepose.estimation.dense.estimator_config import DenseEstimatorConfig
from activepose.estimation.dense.object_model import ObjectModel
from activepose.estimation.dense.scene_consistency import enforce_scene_consistency
from activepose.estimation.estimate import Estimate
from activepose.estimation.observation import Observation
from activepose.estimation.tracking.config import TrackingConfig
from activepose.estimation.tracking.motion import compute_velocity
from activepose.estimation.tracking.track import Track, mark_track_lost, start_track
from activepose.estimation.tracking.track_refinement import TrackRefiner
from activepose.geometry.poses import transform_points
from activepose.geometry.symmetry.pose_averaging import find_nearest_equivalent_pose
from activepose.scenes.observed import Observed
from activepose.scenes.scene import Scene

_CONFIRMED_VERDICTS = ("accepted", "imprecise")
_MAX_LOG_DEPTH_RATIO = 0.25  # Between two estimates of one object from one view.


class Tracker:
    """Updates tracks. It keeps no state between frames, so several sequences can share it.

    Args:
        scene: The model's scene.
        object_models: Its parts and fixtures.
        predictor: The networks.
        dense_config: The thresholds of the dense method.
        config: The thresholds of tracking. The default is `TrackingConfig()`.
    """

    def __init__(
        self,
        scene: Scene,
        object_models: Sequence[ObjectModel],
        predictor: CorrespondencePredictor,
        dense_config: DenseEstimatorConfig,
        config: TrackingConfig | None = None,
    ) -> None:
        self._object_models = {model.name: model for model in object_models if model.part is not None}
        self._dense_config = dense_config
        self._config = config or TrackingConfig()
        self._refiner = TrackRefiner(scene, predictor, dense_config, self._config)

    def update_tracks(
        self, observation: Observation, tracks: Sequence[Track], search_image: Callable[[], list[Estimate]]
    ) -> list[Track]:
        """Refine each active track in a new frame, and search the frame if any needs that or none is active.

        Args:
            observation: The frame, without cell poses.
            tracks: Results for the previous frame.
            search_image: Estimates every instance in `observation` from scratch.

        Returns:
            The tracked instances in the order of `tracks`, then new detections, then the lost tracks. Within that
            order, accepted poses come first.

        Raises:
            UserError: A track is of a part that the model does not have, or occurs twice.
        """
        self._validate_tracks(tracks)
        active, lost = self._refine_tracks(observation, [track for track in tracks if track.is_active])
        lost += [track for track in tracks if track.needs_search]
        if lost or not active or any(map(self._is_search_due, active)):
            active, contradicted, detected = self._associate_detections(active, search_image(), observation.observed)
            found_parts = {track.estimate.part for track in detected if track.is_active}
            lost = [replace(item, needs_search=item.estimate.part not in found_parts) for item in lost + contradicted]
            pending_confirmations = self._config.confirmation_count if lost else 0
            active += [replace(track, pending_confirmations=pending_confirmations) for track in detected]
        active = [self._confirm_track(track) for track in active]
        return sorted(active + lost, key=lambda track: not track.estimate.accepted)

    def _validate_tracks(self, tracks: Sequence[Track]) -> None:
        track_ids = set()
        for track in tracks:
            if track.estimate.part not in self._object_models:
                raise UserError(
                    f'previous has a pose of "{track.estimate.part}", but the parts of this model are '
                    f"{', '.join(self._object_models)}. Pass this model's own results.",
                    parameters=["previous"],
                )
            if track.track_id is not None and track.track_id in track_ids:
                raise UserError(
                    f"previous has track_id {track.track_id} twice. Pass the results of the last frame only.",
                    parameters=["previous"],
                )
            track_ids.add(track.track_id)

    def _refine_tracks(self, observation: Observation, tracks: Sequence[Track]) -> tuple[list[Track], list[Track]]:
        """Return the tracks that this frame supports, and the lost ones."""
        results = {
            track: result
            for track in tracks
            if (result := self._refiner.refine_track(track, self._object_models[track.estimate.part], observation))
        }
        estimates = [result.estimate for result in results.values()]
        if len(results) > 1:
            hypotheses = [result.hypothesis for result in results.values()]
            estimates = enforce_scene_consistency(estimates, hypotheses, self._dense_config.scene_consistency)
        updated = {}
        for (track, result), estimate in zip(results.items(), estimates, strict=True):
            if estimate is not result.estimate:  # It conflicts with another track, so its identity is uncertain.
                continue
            center = result.hypothesis.object_model.center
            updated[track] = Track(
                estimate=estimate,
                track_id=track.track_id,
                status="tracked",
                velocity=compute_velocity(track.estimate.frame_from_part, estimate.frame_from_part, center),
                frames_since_search=track.frames_since_search + 1,
                pending_confirmations=track.pending_confirmations,
            )
        return list(updated.values()), [mark_track_lost(track) for track in tracks if track not in updated]

    def _confirm_track(self, track: Track) -> Track:
        """Count this frame for a tentative track, which is `unsupported` until it is confirmed."""
        estimate = track.estimate
        if not track.pending_confirmations:
            return track
        if estimate.verdict not in _CONFIRMED_VERDICTS:
            return replace(track, pending_confirmations=self._config.confirmation_count)
        if track.pending_confirmations == 1 or estimate.support >= expit(self._config.min_confident_logit):
            return replace(track, pending_confirmations=0)
        withheld_estimate = replace(estimate, verdict="unsupported")
        return replace(track, estimate=withheld_estimate, pending_confirmations=track.pending_confirmations - 1)

    def _is_search_due(self, track: Track) -> bool:
        is_confirmed = track.estimate.verdict in _CONFIRMED_VERDICTS
        return not is_confirmed and track.frames_since_search >= self._config.search_interval

    def _associate_detections(
        self, tracks: Sequence[Track], detections: Sequence[Estimate], observed: Observed
    ) -> tuple[list[Track], list[Track], list[Track]]:
        """Return the tracks that remain, those that the search contradicts, and those that it starts."""
        unassociated = list(detections)
        remaining = []
        contradicted = []
        for track in tracks:
            track = replace(track, frames_since_search=0)
            overlapping = [other for other in unassociated if self._is_same_object(track.estimate, other, observed)]
            matches = [other for other in overlapping if self._is_same_pose(track.estimate, other)]
            if not matches and any(other.verdict in _CONFIRMED_VERDICTS for other in overlapping):
                contradicted.append(mark_track_lost(track))
                continue
            # Next to a match, an overlapping detection is another instance that the search has told apart from it.
            unassociated = [other for other in unassociated if other not in (matches[:1] or overlapping)]
            if matches and matches[0].verdict != "unsupported":
                track = replace(track, estimate=self._align_symmetry(matches[0], track.estimate))
            remaining.append(track)
        return remaining, contradicted, [start_track(detection) for detection in unassociated]

    def _is_same_object(self, first: Estimate, second: Estimate, observed: Observed) -> bool:
        models = [self._object_models[estimate.part] for estimate in (first, second)]
        first_center, second_center = (
            transform_points(estimate.camera_from_part(observed), model.center)
            for estimate, model in zip((first, second), models, strict=True)
        )
        tolerance = self._config.association_distance * min(model.diameter for model in models)
        has_same_depth = abs(math.log(first_center[2] / second_center[2])) < _MAX_LOG_DEPTH_RATIO
        return has_same_depth and is_on_same_ray(first_center, second_center, tolerance)

    def _is_same_pose(self, first: Estimate, second: Estimate) -> bool:
        """Return whether two estimates of one object agree, apart from the distance that one view measures poorly."""
        object_model = self._object_models[first.part]
        return (
            first.part == second.part
            and object_model.compute_rotation_distance(first.frame_from_part, second.frame_from_part)
            < self._dense_config.same_pose_distance
        )

    def _align_symmetry(self, estimate: Estimate, reference: Estimate) -> Estimate:
        """Return the symmetry-equivalent of `estimate` that continues the poses of `reference` without a jump."""
        symmetries = self._object_models[estimate.part].symmetries
        pose = find_nearest_equivalent_pose(estimate.frame_from_part, reference.frame_from_part, symmetries)
        return replace(estimate, frame_from_part=pose)
