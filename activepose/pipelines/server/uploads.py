"""The form of `POST /estimate`: its limits, and its conversion to a call of `estimate_images`."""

import math
import os
import re
import shutil
import tempfile
from http import HTTPStatus
from pathlib import Path

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field

from activepose.errors import UserError
from activepose.estimation.model import Model
from activepose.io.depth_files import read_depth_shape
from activepose.io.images import open_image
from activepose.pipelines.estimate_images import ImageResults, estimate_images
from activepose.pipelines.server import limits
from activepose.pipelines.server.responses import RequestError

# Some of Pillow's other decoders run external programs, or decode more than the header declares.
_IMAGE_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM")
_MAX_FILENAME_BYTES = 255
_FIELDS_BY_PARAMETER = {
    "image_paths": "image",
    "camera_path": "camera",
    "depth_paths": "depth",
    "poses_path": "poses",
    "camera_pose": "poses",
    "hand_eye_path": "hand_eye",
}


class EstimateForm(BaseModel):
    """The inputs of `activepose estimate` on image files."""

    model_config = ConfigDict(extra="forbid")

    image: list[UploadFile] = Field(
        max_length=limits.MAX_IMAGE_COUNT,
        description="A JPEG, PNG, TIFF, BMP, WebP or PPM file. Repeat it for several views of one static scene.",
    )
    camera: UploadFile = Field(description="A ROS, OpenCV, Kalibr, RealSense or BOP calibration file.")
    depth: list[UploadFile] = Field(
        default=[],
        max_length=limits.MAX_IMAGE_COUNT,
        description="A 16-bit PNG, TIFF, EXR or NPY file for each image, registered to it.",
    )
    depth_scale: float | None = Field(default=None, description="Meters per unit of depth. Integers require it.")
    poses: UploadFile | None = Field(
        default=None, description="A CSV pose file with the camera's pose for each image. Several images require it."
    )
    hand_eye: UploadFile | None = Field(
        default=None, description="The calibration of a camera on the flange. Then poses holds the flange's poses."
    )
    notation: str | None = Field(default=None, description="The notation of poses, if the file does not specify it.")
    units: str | None = Field(default=None, description="The length unit of poses, m or mm.")
    support_plane: str | None = Field(
        default=None, description='"A B C D" of the plane Ax + By + Cz = D on which the parts rest, in meters.'
    )


def estimate_uploads(model: Model, form: EstimateForm) -> ImageResults:
    """Check the uploaded files against the limits, and estimate the poses in them.

    Args:
        model: An open model.
        form: The request.

    Returns:
        The result that `estimate_images` gives for the same files.

    Raises:
        RequestError: A field is invalid or over a limit. The message has no path of the server.
    """
    _check_text_file_size("camera", form.camera)
    _check_text_file_size("poses", form.poses)
    _check_text_file_size("hand_eye", form.hand_eye)
    with tempfile.TemporaryDirectory(prefix="activepose-upload-") as directory_name:
        directory = Path(directory_name)
        image_paths = [_stage_upload(directory, "image", upload, index) for index, upload in enumerate(form.image)]
        depth_paths = [_stage_upload(directory, "depth", upload, index) for index, upload in enumerate(form.depth)]
        try:
            _check_pixel_count("image", sum(map(_read_pixel_count, image_paths)))
            _check_pixel_count("depth", sum(math.prod(read_depth_shape(path)) for path in depth_paths))
            return estimate_images(
                model,
                image_paths,
                _stage_upload(directory, "camera", form.camera),
                depth_paths=depth_paths,
                depth_scale=form.depth_scale,
                poses_path=None if form.poses is None else _stage_upload(directory, "poses", form.poses),
                hand_eye_path=None if form.hand_eye is None else _stage_upload(directory, "hand_eye", form.hand_eye),
                notation=form.notation,
                units=form.units,
                support_plane=None if form.support_plane is None else _parse_plane_text(form.support_plane),
            )
        except UserError as error:
            raise _convert_error(error, directory, model, default_field="depth" if depth_paths else "image") from None


def _parse_plane_text(text: str) -> tuple[float, float, float, float]:
    try:
        normal_x, normal_y, normal_z, offset = map(float, re.split(r"\s*,\s*|\s+", text.strip("()[] \r\n")))
    except ValueError:
        raise UserError('must be four numbers, such as "0 0 1 0".', parameters=["support_plane"]) from None
    return normal_x, normal_y, normal_z, offset


def _check_text_file_size(field: str, upload: UploadFile | None) -> None:
    if upload is not None and (upload.size or 0) > limits.MAX_TEXT_FILE_BYTES:
        message = f"is over {limits.MAX_TEXT_FILE_BYTES // 10**6} MB. Check that it is the intended file."
        raise RequestError(HTTPStatus.CONTENT_TOO_LARGE, field, message)


def _check_pixel_count(field: str, pixel_count: int) -> None:
    if pixel_count > limits.MAX_REQUEST_PIXELS:
        message = f"has {pixel_count:,} pixels in all, over the limit of {limits.MAX_REQUEST_PIXELS:,} for a request."
        raise RequestError(HTTPStatus.CONTENT_TOO_LARGE, field, message)


def _read_pixel_count(image_path: Path) -> int:
    with open_image(image_path, _IMAGE_FORMATS) as image:
        return image.width * image.height


def _stage_upload(directory: Path, field: str, upload: UploadFile, index: int = 0) -> Path:
    """Copy an upload to a new directory. Its base name is kept, since a pose file's rows refer to it."""
    name = re.split(r"[/\\]", upload.filename or "")[-1]
    if name in ("", ".", "..") or "\0" in name or len(os.fsencode(name)) > _MAX_FILENAME_BYTES:
        name = field
    path = directory / f"{field}-{index}" / name
    path.parent.mkdir()
    with path.open("xb") as file:
        shutil.copyfileobj(upload.file, file)
    return path


def _convert_error(error: UserError, directory: Path, model: Model, default_field: str) -> RequestError:
    """Attribute an error to the parameter that it names, or else to the first file that it mentions."""
    staging_pattern = re.compile(rf"{re.escape(str(directory))}/(\w+)-\d+/")
    candidates = [_FIELDS_BY_PARAMETER.get(name, name) for name in error.parameters]
    candidates += staging_pattern.findall(str(error))
    field = next((name for name in candidates if name in EstimateForm.model_fields), default_field)
    message = re.sub(rf"^{re.escape(str(model.directory))} ", "The model ", staging_pattern.sub("", str(error)))
    return RequestError.from_invalid_field(field, message)
