"""Camera calibration files: ROS camera_info and ost.txt, OpenCV FileStorage, Kalibr, RealSense, and BOP."""

import re
import threading
from pathlib import Path

import numpy as np
from cachetools import LRUCache, cached

from activepose.errors import UserError
from activepose.geometry.cameras import Camera, check_camera
from activepose.io.camera_distortion import DISTORTION_KEYS, apply_distortion, check_lens_model
from activepose.io.camera_documents import (
    CalibrationField,
    KeyPath,
    find_field,
    iter_fields,
    normalize_name,
    parse_calibration_document,
)
from activepose.io.documents import read_text

# OpenCV does not standardize key names. Lookups ignore case and punctuation.
CAMERA_MATRIX_KEYS = ("camera_matrix", "intrinsic_matrix", "K", "cam_K", "mtx", "M")
INTRINSICS_KEYS = (*CAMERA_MATRIX_KEYS, "intrinsics", "fx")
IMAGE_SIZE_KEYS = ("resolution", "image_size", "camera_resolution")
# A section with one of these names describes the camera beside it.
_SECTION_NAMES = frozenset(map(normalize_name, (*DISTORTION_KEYS, *IMAGE_SIZE_KEYS, "image")))
_FORMAT_HINT = "Give a ROS, OpenCV, Kalibr, RealSense or BOP calibration file."
_SKEW_HINT = "Calibrate with skew fixed at 0."


def read_camera(path: Path | str) -> Camera:
    """Read a calibration file that describes one camera.

    Returns:
        The camera of the raw, unrectified images. If every distortion coefficient is zero, `distortion` is empty.

    Raises:
        UserError: The file is unreadable or malformed, has several cameras, uses an unsupported lens model, or has
            a field that looks like distortion and cannot be read as such.
    """
    return _parse_camera(read_text(path), path)


# A caller may give the same file with every frame, and parsing takes milliseconds. The suffix selects the parser.
@cached(LRUCache(8), key=lambda text, path: (text, Path(path).suffix), lock=threading.Lock())
def _parse_camera(text: str, path: Path | str) -> Camera:
    document = parse_calibration_document(text, path)
    if not isinstance(document, dict):
        raise UserError(f"{path}: has no named fields. {_FORMAT_HINT}")
    try:
        all_fields = list(iter_fields(path, document))
    except RecursionError:
        raise UserError(f"{path}: is nested too deeply. Check that it is the intended file.") from None
    camera_keys = _find_camera_section(path, all_fields)
    fields = _select_camera_fields(all_fields, camera_keys)
    check_lens_model(fields)
    intrinsics_field, intrinsics = _parse_intrinsics(
        path, [field for field in fields if field.keys[:-1] == camera_keys]
    )
    fx, fy, cx, cy = intrinsics
    width, height = _parse_image_size(path, fields)
    _check_full_sensor(fields, all_fields, (width, height))
    camera = apply_distortion(Camera(width=width, height=height, fx=fx, fy=fy, cx=cx, cy=cy), fields, all_fields)
    try:
        check_camera(camera)
    except ValueError as error:
        raise intrinsics_field.make_error(f"{error}.") from None
    return camera


def _find_camera_section(path: Path | str, all_fields: list[CalibrationField]) -> KeyPath:
    """Return the keys of the mapping that holds the intrinsics, at any depth. Its subsections are not candidates."""
    intrinsics_names = set(map(normalize_name, INTRINSICS_KEYS))
    sections = list(dict.fromkeys(field.keys[:-1] for field in all_fields if field.name in intrinsics_names))
    all_sections = set(sections)
    sections = [keys for keys in sections if not any(keys[:depth] in all_sections for depth in range(len(keys)))]
    if len(sections) == 1:
        return sections[0]
    if sections and all(len(keys) == 1 and keys[0].isdigit() for keys in sections):
        raise UserError(
            f"{path}: cam_K: is given for each image. Give the dataset's camera.json, which also has the image size."
        )
    stereo_pattern = r"(m|k|cameramatrix)([12lr]|left|right)"
    conflicting_keys = sections or [field.keys for field in all_fields if re.fullmatch(stereo_pattern, field.name)]
    if len(conflicting_keys) > 1:
        rename_hint = "" if sections else ", named camera_matrix and distortion_coefficients"
        raise UserError(
            f"{path}: {', '.join(map('.'.join, conflicting_keys))}: are several cameras. "
            f"Copy the file and keep only one{rename_hint}."
        )
    raise UserError(f"{path}: camera_matrix: is missing. {_FORMAT_HINT}")


def _select_camera_fields(all_fields: list[CalibrationField], camera_keys: KeyPath) -> list[CalibrationField]:
    """List the fields of the camera's section, then those of each enclosing section, with their subsections."""
    fields = []
    for depth in range(len(camera_keys), -1, -1):
        section_fields = [field for field in all_fields if field.keys[:depth] == camera_keys[:depth]]
        fields += [field for field in section_fields if len(field.keys) == depth + 1]
        fields += [
            field
            for field in section_fields
            if len(field.keys) == depth + 2 and normalize_name(field.keys[depth]) in _SECTION_NAMES
        ]
    return fields


def _require_field(path: Path | str, fields: list[CalibrationField], names: list[str], hint: str) -> CalibrationField:
    field = find_field(fields, *names)
    if field is None:
        raise UserError(f"{path}: {names[0]}: is missing. {hint}")
    return field


def _check_full_sensor(
    fields: list[CalibrationField], all_fields: list[CalibrationField], image_size: tuple[int, int]
) -> None:
    """Reject binning and cropping, since a ROS message's matrix always describes the full sensor."""
    explanation = "so the camera matrix does not match the images. Calibrate at the size of the published images."
    for name in ("binning_x", "binning_y"):
        field = find_field(fields, name)
        if field and field.parse_scalar() > 1:
            raise field.make_error(f"is {field.value}, {explanation}")
    roi_fields = [field for field in all_fields if field.keys[-2:-1] == ("roi",)]
    for name, length in zip(("width", "height"), image_size, strict=True):
        field = find_field(roi_fields, name)
        if field and field.parse_scalar() not in (0, length):
            raise field.make_error(f"covers only part of the sensor, {explanation}")


def _parse_intrinsics(path: Path | str, fields: list[CalibrationField]) -> tuple[CalibrationField, list[float]]:
    """Return the source field, for error messages, and [fx, fy, cx, cy]."""
    if field := find_field(fields, *CAMERA_MATRIX_KEYS):
        fx, skew, cx, below_diagonal, fy, cy, *last_row = field.parse_numbers(9)
        if not np.allclose([below_diagonal, *last_row], [0, 0, 0, 1]):
            raise field.make_error("is not a camera matrix. Write it row by row: fx, 0, cx, 0, fy, cy, 0, 0, 1.")
        if not abs(skew) < 1e-6:
            raise field.make_error(f"has a skew of {skew:g}, which is not supported. {_SKEW_HINT}")
        return field, [fx, fy, cx, cy]
    if field := find_field(fields, "intrinsics"):
        return field, field.parse_numbers(4)
    field = find_field(fields, "skew")
    if field and field.parse_scalar():
        raise field.make_error(f"is not supported. {_SKEW_HINT}")
    scalar_fields = [
        _require_field(path, fields, names, "Add it, in pixels.")
        for names in (["fx"], ["fy"], ["cx", "ppx"], ["cy", "ppy"])
    ]
    values = [field.parse_scalar() for field in scalar_fields]
    joined_keys = ", ".join(field.keys[-1] for field in scalar_fields)
    return CalibrationField(path=path, keys=(*scalar_fields[0].keys[:-1], joined_keys), value=values), values


def _parse_image_size(path: Path | str, fields: list[CalibrationField]) -> tuple[int, int]:
    # The nearest section that states a size decides, since an enclosing one may describe another stream.
    size_names = set(map(normalize_name, (*IMAGE_SIZE_KEYS, "image_width", "width")))
    section_keys = next((field.keys[:-1] for field in fields if field.name in size_names), ())
    section_fields = [field for field in fields if field.keys[:-1] == section_keys]
    if size_field := find_field(section_fields, *IMAGE_SIZE_KEYS):
        length_fields = [size_field, size_field]
        lengths = size_field.parse_numbers(2)
    else:
        hint = "Add image_width and image_height: the size in pixels at which the camera was calibrated."
        length_fields = [
            _require_field(path, section_fields, [f"image_{name}", name], hint) for name in ("width", "height")
        ]
        lengths = [field.parse_scalar() for field in length_fields]
    for field, length in zip(length_fields, lengths, strict=True):
        if not (length.is_integer() and length > 0):
            raise field.make_error(f"is {length:g}. Give a positive integer number of pixels.")
    width, height = lengths
    return int(width), int(height)
