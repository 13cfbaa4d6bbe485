"""Encoding of captured views as dataset records."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from activepose.capture.cell import Cell
from activepose.capture.labeling import Labeler
from activepose.capture.operators import GroundTruthPoses
from activepose.dataset.real_images import encode_lossless_image
from activepose.dataset.records import COLUMN_DTYPES, ImageRecord, encode_measured_depth, encode_view
from activepose.geometry.depth_images import DepthImage
from activepose.geometry.poses import Array, Pose, invert_pose
from activepose.scenes.observed import Observed


@dataclass(frozen=True, eq=False)
class CapturedView:
    """A real image with its reported geometry.

    Attributes:
        image: (height, width, 3) uint8 RGB.
        observed: The camera model and the reported poses.
        base_from_flange: (4, 4) measured pose, or None if the transform set does not use the robot.
        path: The source file of an imported image.
        depth_image: The depth as the camera gave it, registered to `image`, or None.
    """

    image: Array
    observed: Observed
    base_from_flange: Pose | None
    path: Path | None = None
    depth_image: DepthImage | None = None

    @property
    def depth(self) -> Array | None:
        """(height, width) float32 z in meters, with 0 for no measurement, or None."""
        return None if self.depth_image is None else self.depth_image.meters


class GroupEncoder(ExitStack):
    """Encodes a cell's groups. Use it as a context manager, which releases the label renderer."""

    def __init__(self, cell: Cell) -> None:
        super().__init__()
        self._cell = cell
        self._labeler = self.enter_context(Labeler(cell.scene))

    def encode_group(self, views: Sequence[CapturedView], ground_truth_poses: GroundTruthPoses) -> list[ImageRecord]:
        """Return one record per view, which includes training labels unless `ground_truth_poses` is empty."""
        records = []
        for view in views:
            record = encode_lossless_image(view.image, view.path) | encode_view(view.observed)
            if view.depth_image is not None:
                record |= encode_measured_depth(view.depth_image)
            if view.base_from_flange is not None:
                record["flange"] = np.array([(view.base_from_flange,)], COLUMN_DTYPES["flange"])
            if ground_truth_poses:
                record |= self._encode_labels(view, ground_truth_poses)
            records.append(record)
        return records

    def _encode_labels(self, view: CapturedView, ground_truth_poses: GroundTruthPoses) -> ImageRecord:
        cell = self._cell
        observed = view.observed
        body_poses = []
        for name, parent_from_grasp in ground_truth_poses:
            world_from_parent = observed.get_world_pose(name) @ invert_pose(cell.get_parent_from_frame(name))
            world_from_body = world_from_parent @ parent_from_grasp @ invert_pose(cell.get_body_from_grasp(name))
            body_poses.append((name, world_from_body))
        body_poses += [(name, observed.get_world_pose(name)) for name in cell.scene.fixtures]
        approximate_indices = [index for index, (name, _) in enumerate(body_poses) if name in cell.unmeasured_fixtures]
        return self._labeler.encode_labels(
            view.image, observed.camera, observed.world_from_camera, body_poses, approximate_indices
        )
