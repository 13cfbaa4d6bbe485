"""The thresholds of scene consistency."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SceneConsistencyConfig:
    """The tests of whether two estimates can both be correct.

    Attributes:
        max_claim_overlap: Two estimates conflict if a larger fraction of the pixels of either, in any view, is also
            the other's.
        max_penetration_depth: A surface point that is deeper inside another solid intersects it. In diameters of the
            smaller part. For a thin part it is at most a quarter of its thickness.
        min_translation: Two solids conflict only if they still intersect after a translation this long in each
            direction, in the same unit.
        translation_sigmas: That translation also covers this many standard deviations of their relative position.
        min_support_margin: The better of two conflicting estimates is ambiguous unless its support logit leads by this.
    """

    max_claim_overlap: float = 0.5
    max_penetration_depth: float = 0.015
    min_translation: float = 0.02
    translation_sigmas: float = 1.0
    min_support_margin: float = 1.0
