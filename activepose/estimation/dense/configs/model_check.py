"""The thresholds of the model check."""

from dataclasses import dataclass

from activepose.estimation.dense.configs.refinement import RefinementLevel


@dataclass(frozen=True, kw_only=True)
class ModelCheckConfig:
    """The test of the scene's assumptions. The errors of a faithful cell are in the scene's `acceptance` section.

    Attributes:
        levels: The schedule that measures the pose in one view, with at least two levels.
        lateral_noise: The noise floor of one view's position, in diameters.
        depth_noise: The noise floor of its distance, as a fraction.
        rotation_noise: The noise floor of its rotation, in radians.
        outlier_odds: The prior odds that a measurement is poor, as under occlusion.
        outlier_noise_factor: The standard deviation that this adds, relative to the measurement's own.
        fault_odds: The prior odds of each kind of fault. Its Bayes factor must exceed their inverse.
        offset_odds: Those of the most common fault, an offset from the plane or the grasp with no tilt.
        displacement_sigma: The standard deviation of a misplaced body's pose, in diameters and radians.
        scale_sigma: That of a wrong focal length or part size, as a fraction.
        hand_eye_sigma: That of a wrong hand-eye rotation, in radians. Its translation is half the arc at the part.
        min_conflict_score_ratio: A view shows the part elsewhere if a pose there has this fraction of the inlier views'
            median consistency score.
        min_missing_score_ratio: The same for a view that should show the estimate and does not.
        explained_score_ratio: In an inlier view, the estimate must also score below this fraction of that pose.
        same_instance_distance: A prediction within this many diameters of an instance's center ray is that instance.
        overlap_distance: With several instances, a prediction conflicts in an inlier view only within this many
            diameters of the instance's center ray.
        min_confident_score: The consistency score at which a view clearly shows a body, wherever it is.
        min_depth_logit: A pose in measured depth shows a body only above this `ViewConsistency.logit`.
        mirror_levels: The coarse and the fine level that fit the mirror image.
        min_mirror_z_score: The mirror image is chosen if, on the contour points at which it differs from the mesh, its
            edge inlier fraction exceeds the mesh's by this many standard errors.
        max_mesh_z_score: The mesh is chosen below this. Between the two thresholds the chirality is undecided.
        min_mirror_depth_difference: That requires a view in which the two depths differ by this, in diameters.
        max_flip_test_inlier_fraction: Flipped images are tested only below this edge inlier fraction.
        max_flip_test_depth_score: Nor are they if a view with depth has a higher consistency score than this.
        min_flipped_score_ratio: The mirror image is also chosen if they have this many times the consistency score.
    """

    levels: tuple[RefinementLevel, ...] = (
        RefinementLevel(max_diameter_pixels=56, search_radii=(0.0, 2.0)),
        RefinementLevel(max_diameter_pixels=140, search_radii=(1.5, 1.0)),
    )
    lateral_noise: float = 0.004
    depth_noise: float = 0.005
    rotation_noise: float = 0.01
    outlier_odds: float = 0.1
    outlier_noise_factor: float = 3.0
    fault_odds: float = 0.01
    offset_odds: float = 0.1
    displacement_sigma: float = 0.15
    scale_sigma: float = 0.07
    hand_eye_sigma: float = 0.02
    min_conflict_score_ratio: float = 0.6
    min_missing_score_ratio: float = 0.35
    same_instance_distance: float = 0.2
    explained_score_ratio: float = 0.75
    overlap_distance: float = 0.5
    min_confident_score: float = 0.4
    min_depth_logit: float = 1.5
    mirror_levels: tuple[RefinementLevel, RefinementLevel] = (
        RefinementLevel(max_diameter_pixels=48, search_radii=(0.0, 0.0, 2.5, 1.5, 1.0)),
        RefinementLevel(max_diameter_pixels=140, search_radii=(2.0, 1.2, 0.8)),
    )
    min_mirror_z_score: float = 2.5
    max_mesh_z_score: float = -0.5
    min_mirror_depth_difference: float = 0.015
    max_flip_test_inlier_fraction: float = 0.4
    max_flip_test_depth_score: float = 0.66
    min_flipped_score_ratio: float = 1.15
