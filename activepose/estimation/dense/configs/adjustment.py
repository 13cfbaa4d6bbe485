"""The priors of the joint solve of the camera poses and all instances."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class AdjustmentConfig:
    """Bundle adjustment, the noise of camera poses with no stated uncertainty, and a stated support plane.

    Attributes:
        min_trusted_score: An instance with a lower score is corrected by the others, and does not correct them.
        median_mount_sigma: The median of the hyperprior on the error that all poses of one camera share, in meters and
            radians. That of each view's own error is its `Observed.move_sigma`.
        log_sigma_spread: The standard deviation of the natural logarithm of each standard deviation.
        initial_noise_factor: Matching and refinement, which precede the estimate, assume this multiple of the medians.
        min_part_size_sigma: The lower bound on the scene's `acceptance.part_size`, since such data has scanned meshes.
        contact_odds: The prior odds that a part touches the support plane.
        stack_height: The range of the uniform height of a part that does not, in diameters.
    """

    min_trusted_score: float = 0.25
    median_mount_sigma: tuple[float, float] = (0.003, 0.0035)
    log_sigma_spread: float = 1.0
    initial_noise_factor: float = 3.0
    min_part_size_sigma: float = 0.02
    contact_odds: float = 9.0
    stack_height: float = 1.0
