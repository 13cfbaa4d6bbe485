"""Writing of overlays to one image file or to a directory, without overwriting any other image."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from activepose.errors import UserError
from activepose.estimation.observation import Observation
from activepose.io.atomic import report_disk_full, write_atomic
from activepose.io.images import InvalidImageError, open_image
from activepose.pipelines.overlay import OverlayRenderer
from activepose.pipelines.pose_results import GroupPose
from activepose.scenes.scene import Scene

MAX_SHEET_IMAGE_COUNT = 12

_FORMAT_BY_SUFFIX = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_SIGNATURE = "activepose overlay"  # Stored as the file's comment, which permits a later run to overwrite it.
_MAX_TILE_SIZE = (1280, 1280)
_JPEG_QUALITY = 90


class OverlayWriter:
    """A context manager that draws each group's estimates. A single file is written when its block succeeds.

    Args:
        overlay_path: A PNG or JPEG file, which tiles the first `MAX_SHEET_IMAGE_COUNT` overlays, or else a directory,
            which receives GROUP_VIEW.jpg for each image. With None, nothing is drawn.
        scene: The model's scene.
        input_paths: Files that must not be overwritten, even if they are overlays.

    Raises:
        UserError: If `overlay_path` has another image format's suffix, or a file is an input, holds other data or
            cannot be written.
        DiskFullError: If the disk is full.
    """

    def __init__(self, overlay_path: Path | None, scene: Scene, input_paths: Sequence[Path] = ()) -> None:
        self._input_paths = [path for path in input_paths if path.exists()]
        self._sheet_path: Path | None = None
        self._output_directory: Path | None = None
        self._tiles: list[Image.Image] = []
        if overlay_path is None or overlay_path.is_dir():
            self._output_directory = overlay_path
        elif overlay_path.suffix.lower() in _FORMAT_BY_SUFFIX:
            self._check_replaceable(overlay_path)
            self._sheet_path = overlay_path
        elif overlay_path.exists() or overlay_path.suffix.lower() in Image.registered_extensions():
            raise UserError(f"{overlay_path} must be a .png or .jpg file, or a directory.", parameters=["overlay_path"])
        else:
            self._output_directory = overlay_path
        self._renderer = None if overlay_path is None else OverlayRenderer(scene)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._renderer is not None:
            self._renderer.close()
        if error_type is None and self._sheet_path is not None and self._tiles:
            self._write_image(self._sheet_path, _arrange_tiles(self._tiles))

    def add_group(self, group_pose: GroupPose, observations: Sequence[Observation]) -> None:
        """Draw a group's estimates on each of its `observations`."""
        estimates = [instance.estimate for instance in group_pose.instances]
        for view_index, observation in enumerate(observations):
            if self._renderer is None or len(self._tiles) == MAX_SHEET_IMAGE_COUNT:
                return
            image = Image.fromarray(self._renderer.draw_estimates(observation.rgb, observation.observed, estimates))
            if self._output_directory is not None:
                self._write_image(self._output_directory / f"{group_pose.group:06}_{view_index}.jpg", image)
                continue
            self._tiles.append(image)
            if len(self._tiles) > 1:
                for tile in self._tiles:
                    tile.thumbnail(_MAX_TILE_SIZE)

    def _check_replaceable(self, path: Path) -> None:
        if not path.exists():
            return
        if any(path.samefile(input_path) for input_path in self._input_paths):
            raise UserError(f"{path} is an input of this command. Choose another path.", parameters=["overlay_path"])
        if not path.is_file() or (path.stat().st_size and not _is_overlay(path)):
            raise UserError(f"{path} exists and is not an overlay. Choose another path.", parameters=["overlay_path"])

    def _write_image(self, path: Path, image: Image.Image) -> None:
        self._check_replaceable(path)
        png_info = PngImagePlugin.PngInfo()
        png_info.add_text("comment", _SIGNATURE)
        options: dict[str, dict[str, Any]] = {
            "PNG": {"pnginfo": png_info, "compress_level": 1},
            "JPEG": {"comment": _SIGNATURE, "quality": _JPEG_QUALITY, "subsampling": "4:4:4"},
        }
        image_format = _FORMAT_BY_SUFFIX[path.suffix.lower()]
        encoded = io.BytesIO()
        image.save(encoded, image_format, **options[image_format])
        try:
            with report_disk_full(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomic(path, encoded.getvalue())
        except OSError as error:
            raise UserError(
                f"{path}: cannot be written: {error.strerror}. Choose another path.", parameters=["overlay_path"]
            ) from None


def _arrange_tiles(tiles: Sequence[Image.Image]) -> Image.Image:
    """Arrange images row by row, in cells of the first one's size."""
    width, height = tiles[0].size
    row_count = math.isqrt(len(tiles))
    column_count = math.ceil(len(tiles) / row_count)
    sheet = Image.new("RGB", (column_count * width, row_count * height))
    for tile, (row, column) in zip(tiles, np.ndindex(row_count, column_count), strict=False):
        sheet.paste(ImageOps.pad(tile, (width, height)), (column * width, row * height))
    return sheet


def _is_overlay(path: Path) -> bool:
    try:
        with open_image(path) as image:
            return image.info.get("comment") in (_SIGNATURE, _SIGNATURE.encode())
    except InvalidImageError:
        return False
