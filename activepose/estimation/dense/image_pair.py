"""A crop of an image, and a render of an object into that crop under fitted lighting."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from activepose.estimation.dense.object_model import ObjectModel
from activepose.geometry.cameras import Camera
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.poses import Array, Pose, transform_points

_COLOR_TRANSFORM = np.eye(3) - 0.55 / 3  # It attenuates brightness, which shadows and highlights change.
_BLUR_SIGMA = 0.6  # In pixels. The render has no antialiasing.
_MAX_LIGHTING_SAMPLE_COUNT = 300
_BLACK_LEVEL = 0.033  # Added to each channel, so that ratios of dark colors are stable.
_CHROMATICITY_SIGMA = 0.2
_MAX_LOG_GAIN = 0.7
_LOG_GAIN_SCALE = 0.4  # Of the Cauchy weights.
_LIGHTING_REGULARIZATION = 0.05
_SURROUND_KERNEL_DIAMETERS = 0.14


@dataclass(frozen=True, eq=False)
class ImagePair:
    """Two square images from one camera. Colors are blurred float32, with attenuated brightness.

    Attributes:
        camera: The camera of the crop.
        margin: The number of pixels by which `observed_colors` extends beyond the crop on each side.
        diameter_pixels: The object's diameter in the crop.
        observed_srgb: (side, side, 3) uint8 crop of the image.
        observed_colors: (side + 2 margin, side + 2 margin, 3) colors of the image.
        rendered_colors: (side, side, 3) colors of the object, premultiplied by `coverage`.
        coverage: (side, side) blurred mask of the object.
        points: (side, side, 4) surface points in the body frame and depths, in meters. Zeros on the background.
        is_in_image: (side, side) whether a pixel is inside the image.
    """

    camera: Camera
    margin: int
    diameter_pixels: int
    observed_srgb: Array
    observed_colors: Array
    rendered_colors: Array
    coverage: Array
    points: Array
    is_in_image: Array

    def compute_log_area(self) -> float:
        """Return the logarithm of the silhouette's area inside the image, on the plane z = 1."""
        return math.log((float(self.coverage[self.is_in_image].sum()) + 1) / self.camera.fx**2)

    def compute_color_separation(self) -> float:
        """Return 1 minus the Bhattacharyya coefficient of the observed colors inside and around the silhouette."""
        is_inside = self.points[..., 3] > 0
        kernel = np.ones((round(_SURROUND_KERNEL_DIAMETERS * self.diameter_pixels) | 1,) * 2, np.uint8)
        is_around = cv2.dilate(is_inside.view(np.uint8), kernel) > is_inside
        histograms = []
        for mask in (is_inside, is_around):
            red, green, blue = self.observed_srgb[mask & self.is_in_image].T / np.float32(255) + _BLACK_LEVEL
            totals = red + green + blue
            brightness_bins = np.minimum(4 * (totals / 3 - 0.99 * _BLACK_LEVEL) ** 0.6, 3).astype(int)
            bins = 48 * (12 * red / totals).astype(int) + 4 * (12 * blue / totals).astype(int) + brightness_bins
            if not len(bins):
                return 0.0
            histograms.append(np.bincount(bins, minlength=12 * 48) / len(bins))
        return 1 - float(np.sqrt(histograms[0] * histograms[1]).sum())


def render_image_pair(
    object_model: ObjectModel, pyramid: ImagePyramid, camera_from_body: Pose, diameter_pixels: int, margin: int
) -> ImagePair:
    """Crop an image around a pose, and render the object there.

    Args:
        object_model: An object whose mesh has colors.
        pyramid: The undistorted image.
        camera_from_body: A pose in front of the camera.
        diameter_pixels: The object's diameter in the crop.
        margin: The extra pixels of the observed colors on each side.

    Returns:
        The two images.
    """
    side = int(1.1 * diameter_pixels) + 6
    center = transform_points(camera_from_body, object_model.center)
    camera = Camera.from_crop_center(center, object_model.diameter / diameter_pixels, side)
    padded_srgb = pyramid.warp_to_camera(camera.crop_to(-margin, -margin, side + 2 * margin, side + 2 * margin))
    observed_srgb = padded_srgb[margin : margin + side, margin : margin + side]
    appearance = object_model.renderer.render_appearance(camera, camera_from_body)

    image_camera = pyramid.camera
    x = (np.arange(side) - camera.cx) * (image_camera.fx / camera.fx) + image_camera.cx
    y = (np.arange(side) - camera.cy) * (image_camera.fy / camera.fy) + image_camera.cy
    is_in_image = np.outer((y >= 0) & (y <= image_camera.height - 1), (x >= 0) & (x <= image_camera.width - 1))
    indices = np.flatnonzero((appearance.points[..., 3] > 0) & is_in_image)
    samples = np.divmod(indices[:: len(indices) // _MAX_LIGHTING_SAMPLE_COUNT + 1], side)
    lighting = _fit_lighting(appearance.colors[samples][:, :3], appearance.normals[samples], observed_srgb[samples])
    gains = cv2.exp(cv2.transform(appearance.normals, lighting[None]))
    lit_colors = np.minimum(appearance.colors * gains[..., None], 1)
    return ImagePair(
        camera=camera,
        margin=margin,
        diameter_pixels=diameter_pixels,
        observed_srgb=observed_srgb,
        observed_colors=_blur_image(cv2.transform(padded_srgb.astype(np.float32), _COLOR_TRANSFORM / 255)),
        rendered_colors=_blur_image(cv2.transform(lit_colors, _COLOR_TRANSFORM @ np.eye(3, 4))),
        coverage=_blur_image(appearance.colors[..., 3]),
        points=appearance.points,
        is_in_image=is_in_image,
    )


def _fit_lighting(unlit_colors: Array, normals: Array, observed_srgb: Array) -> Array:
    """Return (4,) coefficients of the log gain in (n, 4) homogeneous `normals`. Samples of another hue count little."""
    if not len(normals):
        return np.zeros(4)
    colors = np.stack([unlit_colors.T, observed_srgb.T / 255]) + _BLACK_LEVEL
    totals = colors.sum(axis=1)
    unlit_chromaticities, observed_chromaticities = colors / totals[:, None]
    squared_distances = ((unlit_chromaticities - observed_chromaticities) ** 2).sum(axis=0)
    weights = np.exp(squared_distances / (-2 * _CHROMATICITY_SIGMA**2)) + 1e-3
    log_gains = np.log(totals[1] / totals[0])
    mean_log_gain = min(_MAX_LOG_GAIN, max(-_MAX_LOG_GAIN, weights @ log_gains / weights.sum()))
    deviations = log_gains - mean_log_gain
    weights /= 1 + (deviations / _LOG_GAIN_SCALE) ** 2
    weighted_normals = normals.T * (weights / weights.sum())
    information = weighted_normals @ normals + _LIGHTING_REGULARIZATION * np.eye(4)
    coefficients = np.linalg.solve(information, weighted_normals @ deviations)
    coefficients[3] += mean_log_gain
    return coefficients


def _blur_image(image: Array) -> Array:
    return cv2.GaussianBlur(image, (3, 3), _BLUR_SIGMA)
