"""The thresholds of tracking."""

from dataclasses import dataclass

from activepose.estimation.dense.configs.refinement import RefinementLevel


@dataclass(frozen=True, kw_only=True)
class TrackingConfig:
    """Refinement from a predicted pose, and the association of tracks with the results of a search.

    Attributes:
        levels: The short refinement schedule without depth. Its last search radius must be that of
            `RefinementConfig.levels`, at which the edge inlier fraction of the score is calibrated.
        depth_levels: The same with depth, for `RefinementConfig.depth_levels`.
        photometric_levels: The same for a pose that the photometric search found.
        min_photometric_agreement: Such a pose is lost below this agreement, since the network cannot correct its drift.
        min_confident_logit: A pose that is accepted with a lower support logit is checked for competitors.
        window_radius: Half the side of the image region that is read, in diameters.
        velocity_gain: The fraction of the last frame's motion that is extrapolated. Below 1, it damps the drift along
            directions that the image hardly determines.
        max_innovation: A pose that is farther from its prediction, by `ObjectModel.compute_pose_distance`, may be
            another instance's, so the track is lost.
        confirmation_count: After a loss, a new track is tentative until it has reached `min_confident_logit`, or has
            passed every test in this many consecutive frames. A search in each frame has many chances to be wrong.
        search_interval: While a track has an unresolved verdict, one frame in this many is searched.
        association_distance: A track and a detection whose center rays are nearer than this, in diameters, are one
            object.
    """

    levels: tuple[RefinementLevel, ...] = (
        RefinementLevel(max_diameter_pixels=128, search_radii=(2.0, 0.8), contour_stride=2),
    )
    depth_levels: tuple[RefinementLevel, ...] = (
        RefinementLevel(max_diameter_pixels=128, search_radii=(1.0,), contour_stride=2),
    )
    photometric_levels: tuple[RefinementLevel, ...] = (
        RefinementLevel(max_diameter_pixels=56, search_radii=(0.0,)),
        RefinementLevel(max_diameter_pixels=128, search_radii=(1.5, 0.8)),
    )
    min_photometric_agreement: float = 0.4
    min_confident_logit: float = 3.5
    window_radius: float = 0.9
    velocity_gain: float = 0.6
    max_innovation: float = 0.3
    confirmation_count: int = 3
    search_interval: int = 15
    association_distance: float = 0.2
