"""The thresholds of pose refinement."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RefinementLevel:
    """One level of a coarse-to-fine schedule.

    Attributes:
        max_diameter_pixels: A larger object is downscaled to this diameter.
        search_radii: The edge search radius of each iteration, in pixels. With 0, image edges are not used.
        contour_stride: One contour sample in this many is used.
    """

    max_diameter_pixels: int
    search_radii: tuple[float, ...]
    contour_stride: int = 1


@dataclass(frozen=True, kw_only=True)
class RefinementConfig:
    """Contour refinement.

    Attributes:
        levels: The schedule of the first pass.
        second_pass_levels: The schedule of the second pass, which searches farther.
        photometric_levels: The schedule for a result of the photometric search, which needs no coarse level.
        depth_levels: The schedule for a hypothesis with depth in every view, which ICP has already aligned.
        min_level_gain: An intermediate level is skipped unless some view has this many times its resolution.
        information_weight: The factor on the information of a view with a typical fit.
        apparent_size_sigma: The relative error of the object's size in a view with depth. It keeps the contours from
            contradicting the measured distance.
    """

    levels: tuple[RefinementLevel, ...] = (
        RefinementLevel(max_diameter_pixels=56, search_radii=(0.0, 2.0, 1.5)),
        RefinementLevel(max_diameter_pixels=100, search_radii=(1.5, 1.5)),
        RefinementLevel(max_diameter_pixels=200, search_radii=(1.2, 0.8)),
    )
    second_pass_levels: tuple[RefinementLevel, ...] = (
        RefinementLevel(max_diameter_pixels=56, search_radii=(0.0, 3.0, 2.5)),
        RefinementLevel(max_diameter_pixels=100, search_radii=(2.5, 2.0, 1.5)),
        RefinementLevel(max_diameter_pixels=200, search_radii=(1.5, 1.2, 0.8)),
    )
    photometric_levels: tuple[RefinementLevel, ...] = (
        RefinementLevel(max_diameter_pixels=128, search_radii=(1.5,)),
        RefinementLevel(max_diameter_pixels=200, search_radii=(1.2, 0.8)),
    )
    depth_levels: tuple[RefinementLevel, ...] = (
        RefinementLevel(max_diameter_pixels=72, search_radii=(1.5,)),
        RefinementLevel(max_diameter_pixels=140, search_radii=(1.5, 1.0)),
    )
    min_level_gain: float = 1.4
    information_weight: float = 0.33
    apparent_size_sigma: float = 0.015
