"""Read one dataset, or the concatenation of several."""

import zlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np

from activepose.arguments import validate_arguments
from activepose.dataset.crops import ObjectCrop, decode_crops
from activepose.dataset.depth_sensor import SurfaceProperties, simulate_depth_sensor
from activepose.dataset.inspection import find_missing_ranges, list_shards
from activepose.dataset.manifest import Manifest
from activepose.dataset.records import GroundTruth, decode_ground_truth, decode_image, decode_normals, decode_view
from activepose.dataset.shards import ShardFile, ShardName
from activepose.dataset.subsets import DatasetSubset, is_in_subset
from activepose.errors import UserError
from activepose.geometry.cameras import undistort_image
from activepose.geometry.depth_images import DepthImage
from activepose.geometry.mesh.triangle_mesh import Mesh
from activepose.geometry.poses import Array, Pose
from activepose.scenes.observed import Observed
from activepose.scenes.schema import Acceptance
from activepose.scenes.sensor_schema import DepthSensorSpec


@dataclass(frozen=True, eq=False)
class Sample:
    """One image. Each property is read and decoded on first use, and raises `UserError` if its data is corrupt.

    Attributes:
        shard: The shard that contains the image.
        row_index: The image's index in that shard.
        acceptance: The `acceptance` section of its dataset's scene, or None if that is the default.
        depth_sensor: The sensor that `sensor_depth` simulates, or None for a real image.
    """

    shard: ShardFile
    row_index: int
    acceptance: Acceptance | None = None
    depth_sensor: DepthSensorSpec | None = None

    @cached_property
    def colour(self) -> Array:
        """(h, w, 3) uint8 RGB image, with the distortion of `observed.camera`."""
        (data,) = self.shard.read_columns(self.row_index, "colour")
        return decode_image(data, as_rgb=True)

    @cached_property
    def undistorted(self) -> Array:
        """`colour` without lens distortion. The mask and the ground-truth pixel coordinates refer to this image."""
        return undistort_image(self.colour, self.observed.camera) if self.observed.camera.distortion else self.colour

    @cached_property
    def observed(self) -> Observed:
        """The metadata that the cell reported."""
        columns = self.shard.read_columns(self.row_index, "observed", "observed_frames", "distortion")
        return replace(decode_view(*columns), acceptance=self.acceptance)

    @cached_property
    def truth(self) -> GroundTruth | None:
        """The ground truth, or None for an unlabeled image."""
        rows, *instance_columns = self.shard.read_columns(self.row_index, "truth", "truth_instances", "keypoints")
        return decode_ground_truth(rows, *instance_columns) if len(rows) else None

    @cached_property
    def mask(self) -> Array | None:
        """(h, w) uint8 instance mask: k where `truth.instances[k - 1]` is visible, and 0 elsewhere."""
        return self._read_optional_image("mask")

    @cached_property
    def depth(self) -> Array | None:
        """(h, w) float32 z in meters, registered to `colour`, or 0 where there is no surface or no measurement."""
        return self._read_optional_image("depth") if self.measured_depth is None else self.measured_depth.meters

    @cached_property
    def measured_depth(self) -> DepthImage | None:
        """The values and the scale that a real sensor gave, or None."""
        data, scales = self.shard.read_columns(self.row_index, "measured_depth", "depth_scale")
        return DepthImage(decode_image(data), float(scales[0])) if len(data) else None

    @cached_property
    def sensor_depth(self) -> Array | None:
        """`depth` as the scene's depth sensor measures it, with 0 in its holes. It is the same on every load."""
        if self.depth is None or self.depth_sensor is None or self.mask is None:
            return self.depth
        color_data, surface_rows = self.shard.read_columns(self.row_index, "colour", "surfaces")
        return simulate_depth_sensor(
            self.depth,
            self.observed.camera,
            self.depth_sensor,
            np.random.default_rng(zlib.crc32(color_data.data)),  # Independent of how the images are sharded.
            rgb=self.colour,
            mask=self.mask,
            surfaces=[SurfaceProperties(*row) for row in surface_rows.tolist()],
        )

    @cached_property
    def normals(self) -> Array | None:
        """(h, w, 3) float32 unit surface normals in the camera frame, or 0 where there is no surface."""
        (data,) = self.shard.read_columns(self.row_index, "normals")
        return decode_normals(data) if len(data) else None

    @cached_property
    def close_ups(self) -> list[ObjectCrop]:
        """The object crops."""
        columns = "close_ups", "close_up_colour", "close_up_mask", "close_up_depth"
        return decode_crops(*self.shard.read_columns(self.row_index, *columns))

    @cached_property
    def origin(self) -> tuple[int, int] | None:
        """The scene id and image id of an image from a BOP directory, or the (sec, nanosec) stamp of a bag's."""
        (rows,) = self.shard.read_columns(self.row_index, "origin")
        return rows[0].item() if len(rows) else None

    @cached_property
    def base_from_flange(self) -> Pose | None:
        """The (4, 4) measured robot pose, for a real image that has one."""
        (rows,) = self.shard.read_columns(self.row_index, "flange")
        return rows["base_from_flange"][0] if len(rows) else None

    def _read_optional_image(self, column: str) -> Array | None:
        (data,) = self.shard.read_columns(self.row_index, column)
        return decode_image(data) if len(data) else None


class Dataset:
    """The images of one or more dataset directories, in order. It can be pickled, forked and shared between threads.

    Args:
        directory: The first dataset.
        *additional_directories: Further datasets with the same bodies and the same label definition.
        allow_incomplete: Whether to accept missing shards.
        source: The data's name in messages and reports. The default is `directory`.

    Attributes:
        directories: All directories.
        source: The data's name.
        manifests: One for each directory.
        manifest: The first directory's manifest.

    Raises:
        UserError: If a directory is not a dataset, is incomplete, or is incompatible with the first.
    """

    @validate_arguments
    def __init__(
        self,
        directory: Path | str,
        *additional_directories: Path | str,
        allow_incomplete: bool = False,
        source: Path | None = None,
    ) -> None:
        self.directories = [Path(path) for path in (directory, *additional_directories)]
        self.source = source or self.directories[0]
        self.manifests = [Manifest.from_directory(path) for path in self.directories]
        self.manifest = self.manifests[0]
        # A default section is not stored, so it cannot be told from an absent one, and defers to the model's.
        self._acceptances = [
            None if manifest.scene.acceptance == Acceptance() else manifest.scene.acceptance
            for manifest in self.manifests
        ]
        self._depth_sensors = [
            None if manifest.recipe is None else manifest.scene.camera.depth_sensor or DepthSensorSpec()
            for manifest in self.manifests
        ]
        self._shards: list[ShardFile] = []
        self._shard_directory_indices: list[int] = []
        for directory_index, (path, manifest) in enumerate(zip(self.directories, self.manifests, strict=True)):
            shards = list_shards(path)
            if not allow_incomplete and (missing_ranges := find_missing_ranges(shards, manifest.groups)):
                raise UserError(
                    f"{path} lacks {sum(map(len, missing_ranges)):,} of its {manifest.groups:,} groups. "
                    "Run the same `activepose generate` again to finish it."
                )
            if conflict := self.manifest.find_label_conflict(manifest):
                raise UserError(f"{path} cannot be mixed with {self.directories[0]}: {conflict}.")
            self._shards += shards
            self._shard_directory_indices += [directory_index] * len(shards)
        self._shard_starts = [0, *accumulate(shard.name.image_count for shard in self._shards)]

    def __len__(self) -> int:
        return self._shard_starts[-1]

    def __getitem__(self, image_index: int) -> Sample:
        image_index = range(len(self))[image_index]  # Normalizes a negative index, or raises IndexError.
        shard_index = bisect_right(self._shard_starts, image_index) - 1
        directory_index = self._shard_directory_indices[shard_index]
        return Sample(
            shard=self._shards[shard_index],
            row_index=image_index - self._shard_starts[shard_index],
            acceptance=self._acceptances[directory_index],
            depth_sensor=self._depth_sensors[directory_index],
        )

    def __iter__(self) -> Iterator[Sample]:
        return (self[image_index] for image_index in range(len(self)))

    @cached_property
    def group_keys(self) -> Array:
        """(groups, 2): for each group, the index of its directory, and its index in that directory."""
        keys = [np.empty((0, 2), np.int64)]
        for directory_index, shard in zip(self._shard_directory_indices, self._shards, strict=True):
            group_indices = np.arange(shard.name.first_group, shard.name.stop_group)
            keys.append(np.column_stack([np.full_like(group_indices, directory_index), group_indices]))
        return np.concatenate(keys)

    @cached_property
    def group_starts(self) -> Array:
        """(groups + 1,): group g has the image indices `range(group_starts[g], group_starts[g + 1])`."""
        return np.concatenate([[0], *(shard.read_group_lengths() for shard in self._shards)]).cumsum()

    @property
    def shard_names(self) -> list[ShardName]:
        return [shard.name for shard in self._shards]

    @property
    def group_count(self) -> int:
        return len(self.group_keys)

    @property
    def has_cell_poses(self) -> bool:
        """Whether the images have reported body frames. Imported BOP data and bags have none."""
        return not len(self) or self[0].observed.has_cell_poses

    def get_row_counts(self, column: str) -> Array:
        """Return the (images,) number of rows that each image has in `column`, such as "close_ups"."""
        return np.concatenate([np.empty(0, np.int64), *(shard.get_row_counts(column) for shard in self._shards)])

    def find_labeled_images(self, subset: DatasetSubset) -> Array:
        """Return the int32 indices of the images in `subset` that have ground truth."""
        in_subset = np.repeat(is_in_subset(self.group_keys[:, 1], subset), np.diff(self.group_starts))
        is_labeled = self.get_row_counts("truth") > 0
        return np.flatnonzero(in_subset & is_labeled).astype(np.int32)

    def group(self, group_index: int) -> list[Sample]:
        """Look up the views of one group.

        Args:
            group_index: The index over all directories. A negative index counts from the end.

        Returns:
            The group's images, in order.

        Raises:
            IndexError: If `group_index` is out of range.
        """
        group_index = range(self.group_count)[group_index]
        start, stop = self.group_starts[group_index : group_index + 2]
        return [self[image_index] for image_index in range(start, stop)]

    def iter_groups(self) -> Iterator[list[Sample]]:
        """Yield the views of each group, in order."""
        return (self.group(group_index) for group_index in range(self.group_count))

    @cached_property
    def meshes(self) -> dict[str, Mesh]:
        """The meshes of the parts and fixtures by name, in meters."""
        return {name: self.manifest.read_mesh(self.directories[0], name) for name in self.manifest.bodies}
