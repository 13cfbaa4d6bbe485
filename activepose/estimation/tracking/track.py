"""The state that one instance carries from frame to frame."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from activepose.estimation.estimate import Estimate, Verdict
from activepose.geometry.poses import Array

type TrackStatus = Literal["detected", "tracked", "lost"]

_MIN_INITIAL_SUPPORT = 0.9  # A less certain detection is often false, and losing it would cost a search in each frame.
_UNRESOLVED_VERDICTS = ("ambiguous", "inconsistent")
_track_ids = itertools.count(1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Track:
    """One instance as of one frame. It holds no image.

    Attributes:
        estimate: Its pose in the world frame. For a lost track, the last pose, with the verdict `unsupported`.
        track_id: Unique in this process. None for a detection that is too uncertain to be tracked.
        status: Whether the pose comes from a search, from the previous frame's pose, or from neither.
        velocity: (6,) displacement of the center in meters and then rotation vector in radians, in the world's axes,
            since the previous frame.
        frames_since_search: The number of frames since a search last ran.
        needs_search: Whether the track is lost, and no search has found a new instance of its part since.
        pending_confirmations: For a tentative track, the number of frames that must still support it. Else 0.
    """

    estimate: Estimate
    track_id: int | None
    status: TrackStatus
    velocity: Array = field(default_factory=lambda: np.zeros(6))
    frames_since_search: int = 0
    needs_search: bool = False
    pending_confirmations: int = 0

    @property
    def is_active(self) -> bool:
        """Whether the next frame refines this pose."""
        return self.track_id is not None and self.status != "lost"

    @property
    def unresolved_verdict(self) -> Verdict | None:
        """The verdict `ambiguous` or `inconsistent`, which only a search can clear, or else None."""
        return self.estimate.verdict if self.estimate.verdict in _UNRESOLVED_VERDICTS else None


def start_track(estimate: Estimate) -> Track:
    """Return the track of a search's result, with a new id if the images clearly support `estimate`."""
    is_supported = estimate.verdict != "unsupported" and estimate.support >= _MIN_INITIAL_SUPPORT
    return Track(estimate=estimate, track_id=next(_track_ids) if is_supported else None, status="detected")


def mark_track_lost(track: Track) -> Track:
    """Return `track` as lost, with its last pose and a score of 0."""
    estimate = replace(track.estimate, verdict="unsupported", cause=None, score=0.0, support=0.0)
    return Track(estimate=estimate, track_id=track.track_id, status="lost", needs_search=True)
