"""The settings of a bag import, and their validation."""

import math
from dataclasses import dataclass
from pathlib import Path

from activepose.errors import UserError
from activepose.geometry.depth_images import check_depth_scale

MAX_VIEW_COUNT = 64  # A group is held in memory.


@dataclass(frozen=True, kw_only=True)
class BagImportConfig:
    """The keyword arguments of `import_bag`, which documents them.

    Raises:
        UserError: If a value is out of range, or two values conflict.
    """

    image_topic: str | None
    camera_info_topic: str | None
    camera: Path | None
    rectified: bool | None
    encoding: str | None
    depth_topic: str | None
    depth_info_topic: str | None
    depth_frame: str | None
    depth_scale: float | None
    max_depth_offset: float
    no_depth: bool
    world_frame: str | None
    camera_frame: str | None
    max_tf_gap: float | None
    no_tf: bool
    start: float
    end: float | None
    interval: float
    views: int

    def __post_init__(self) -> None:
        for name in ("start", "end", "interval", "max_depth_offset"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < math.inf:
                raise UserError(f"{name} must be a finite number of seconds from 0, got {value}.", parameters=[name])
        if self.max_tf_gap is not None and not self.max_tf_gap > 0:
            raise UserError(
                f"max_tf_gap must be more than 0 seconds, got {self.max_tf_gap}.", parameters=["max_tf_gap"]
            )
        if not 1 <= self.views <= MAX_VIEW_COUNT:
            raise UserError(f"views must be from 1 to {MAX_VIEW_COUNT}, got {self.views}.", parameters=["views"])
        if self.depth_scale is not None:
            check_depth_scale(self.depth_scale)
        for first_name, second_name in (
            ("no_depth", "depth_topic"),
            ("no_depth", "depth_info_topic"),
            ("no_depth", "depth_frame"),
            ("no_depth", "depth_scale"),
            ("no_tf", "world_frame"),
            ("camera", "camera_info_topic"),
            ("camera", "rectified"),
        ):
            if getattr(self, first_name) and getattr(self, second_name):
                raise UserError(
                    f"{first_name} and {second_name} conflict. Omit one of them.", parameters=[first_name, second_name]
                )
