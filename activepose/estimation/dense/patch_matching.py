"""Normalized cross-correlation of small patches of a render with an image, over a range of displacements.

A patch on the silhouette is composited over the mean observed color of its background pixels. One measure therefore
covers texture, shading and the silhouette, and needs no predicted mask.
"""

from functools import cached_property

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from activepose.estimation.dense.image_pair import ImagePair, render_image_pair
from activepose.estimation.dense.object_model import ObjectModel
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.poses import (
    Array,
    Pose,
    compute_view_alignment,
    make_pose,
    make_rotation_from_vector,
    transform_points,
)
from activepose.optimization.residuals import PointToLineResiduals

SCORING_DIAMETER_PIXELS = 96  # Agreements are comparable only at one resolution.
_PATCH_SIDE = 5  # In pixels.
_PATCH_AREA = _PATCH_SIDE**2
_PATCHES_PER_DIAMETER = 16
_MIN_PATCH_STRIDE = 3
_MIN_PATCH_WEIGHT = 0.2
_NOISE_VARIANCE = 0.02**2  # Of a color, whose channels range from 0 to 1.
_HALF_WEIGHT_VARIANCE = 6 * _NOISE_VARIANCE  # The texture variance at which a patch has the weight 0.5.
_UNMATCHED_WEIGHT = 3  # Added to the patches' total weight, so that a few patches cannot give a high agreement.

_MATCH_SHARPNESS = 20.0  # The log likelihood of a displacement per unit of correlation.
_DISPLACEMENT_PRIOR_SIGMA = 2.5  # In pixels.
_MATCH_SIGMA = 0.4  # Of a perfect match, in pixels.
_INFORMATION_WEIGHT = 0.75  # Of a patch with a correlation of 1.

_LOG_SCALES, _ROLLS = (grid.ravel() for grid in np.meshgrid(0.07 * np.arange(-4, 5), 0.15 * np.arange(-1, 2)))
_MIN_PEAK_SEPARATION = 0.1  # In log scale.
# A larger silhouette explains more pixels with the same mean correlation.
_SIMILARITY_PRIORS = np.exp(0.75 * _LOG_SCALES - 0.5 * _LOG_SCALES**2 - _ROLLS**2)
_TRANSLATION_PENALTY = 4.0  # Per squared diameter.
_MAX_PATCH_SHIFT = 8  # By scale and roll, in pixels.


class PatchCorrelation:
    """The correlations of n patches of one pose, each at every displacement up to `radius`.

    Args:
        object_model: An object whose mesh has colors.
        pyramid: The undistorted image.
        camera_from_body: A pose in front of the camera.
        diameter_pixels: The object's diameter during the comparison.
        radius: The largest displacement on each axis, in pixels.
        max_patch_count: The patches are subsampled evenly to this number.

    Attributes:
        pair: The compared images.
        camera_from_body: As given.
    """

    def __init__(
        self,
        object_model: ObjectModel,
        pyramid: ImagePyramid,
        camera_from_body: Pose,
        diameter_pixels: int,
        radius: int = 3,
        max_patch_count: int = 100,
    ) -> None:
        self.camera_from_body = camera_from_body
        self.pair = render_image_pair(object_model, pyramid, camera_from_body, diameter_pixels, radius)
        self._object_model = object_model
        self._radius = radius
        self._rows, self._columns, self._weights = _select_patches(self.pair, max_patch_count)
        self._background_weights = 1 - self._extract_patches(self.pair.coverage[..., None])[..., 0]
        self._correlations = self._compute_correlations()

    @property
    def agreement(self) -> float:
        """The weighted mean of the squared positive correlations without displacement, from 0 to 1."""
        return float(self._compute_patch_scores()[:, self._correlations.shape[1] // 2].sum())

    def make_residuals(self) -> PointToLineResiduals:
        """Return two rows for each patch, along the principal axes of the posterior over its displacement."""
        offsets = np.arange(-self._radius, self._radius + 1)
        displacements = np.stack(np.meshgrid(offsets, offsets), axis=-1).reshape(-1, 2)
        prior = np.exp((displacements**2).sum(axis=1) / (-2 * _DISPLACEMENT_PRIOR_SIGMA**2))
        posteriors = np.exp(_MATCH_SHARPNESS * self._correlations) * prior
        posteriors /= posteriors.sum(axis=1, keepdims=True)
        means = posteriors @ displacements
        moments = posteriors @ (displacements[:, :, None] * displacements[:, None]).reshape(-1, 4)
        variances, axes = np.linalg.eigh(moments.reshape(-1, 2, 2) - means[:, :, None] * means[:, None])
        # Along an edge the posterior is the prior, which is no measurement.
        prior_information = prior.sum() / (prior @ displacements[:, 0] ** 2)
        information = np.maximum(1 / (variances + _MATCH_SIGMA**2) - prior_information, 1e-4)
        qualities = np.maximum((posteriors * self._correlations).sum(axis=1), 0) ** 3
        return PointToLineResiduals.from_pixels(
            camera=self.pair.camera,
            points=self._points.repeat(2, axis=0),
            pixels=(self._pixels + means).repeat(2, axis=0),
            directions=axes.mT.reshape(-1, 2),
            sigmas=information.ravel() ** -0.5,
            weights=(_INFORMATION_WEIGHT * self._weights * qualities).repeat(2),
            biases=np.empty((2 * len(means), 0)),
        )

    def search_similarities(self) -> list[Pose]:
        """Score a grid of translations, scales and rolls in the image by looking up each patch's displacement.

        Returns:
            The `camera_from_body` with the highest score, and the best one at a distinct scale.
        """
        side = 2 * self._radius + 1
        padding = (_MAX_PATCH_SHIFT, _MAX_PATCH_SHIFT)
        patch_scores = np.pad(self._compute_patch_scores().reshape(-1, side, side), ((0, 0), padding, padding))
        camera = self.pair.camera
        crop_center = (camera.width - 1) / 2
        shifts = np.outer(np.exp(_LOG_SCALES + 1j * _ROLLS) - 1, (self._pixels - crop_center) @ (1, 1j))
        columns, rows = np.rint([shifts.real, shifts.imag]).astype(int).clip(-_MAX_PATCH_SHIFT, _MAX_PATCH_SHIFT)
        # The outer two displacements are left to scale and roll.
        translations = np.arange(2 - self._radius, self._radius - 1)
        windows = sliding_window_view(patch_scores, (len(translations),) * 2, axis=(1, 2))
        start = _MAX_PATCH_SHIFT + 2
        scores = windows[np.arange(len(patch_scores)), rows + start, columns + start].sum(axis=1)
        translation_priors = np.exp(-_TRANSLATION_PENALTY * (translations / self.pair.diameter_pixels) ** 2)
        scores = scores * _SIMILARITY_PRIORS[:, None, None] * np.outer(translation_priors, translation_priors)

        center = transform_points(self.camera_from_body, self._object_model.center)
        allocentric_rotation = compute_view_alignment(center).T @ self.camera_from_body[:3, :3]
        poses = []
        for _ in range(2):
            index, row, column = np.unravel_index(scores.argmax(), scores.shape)
            scores[np.abs(_LOG_SCALES - _LOG_SCALES[index]) < _MIN_PEAK_SEPARATION] = -1
            ray = camera.unproject_pixels(crop_center + translations[[column, row]])
            new_center = ray * center[2] * np.exp(-_LOG_SCALES[index])
            roll = make_rotation_from_vector((0, 0, float(_ROLLS[index])))
            rotation = compute_view_alignment(new_center) @ roll @ allocentric_rotation
            poses.append(self._object_model.translate_to_center(make_pose(rotation), new_center))
        return poses

    @cached_property
    def _points(self) -> Array:
        """(n, 3) mean surface point of each patch. On the silhouette it is near the boundary, which is what moves."""
        points = self._extract_patches(self.pair.points)
        weights = (points[..., 3] > 0) * (self._background_weights + 0.02)
        weights /= weights.sum(axis=1, keepdims=True) + 1e-12
        return np.asarray((weights[:, None] @ points)[:, 0, :3], float)

    @cached_property
    def _pixels(self) -> Array:
        return self.pair.camera.project(transform_points(self.camera_from_body, self._points))

    def _compute_patch_scores(self) -> Array:
        """Return each patch's (n, displacements) contribution to the agreement."""
        weights = self._weights / (self._weights.sum() + _UNMATCHED_WEIGHT)
        return np.asarray(np.maximum(self._correlations, 0) ** 2 * weights[:, None])

    def _extract_patches(self, image: Array, side: int = _PATCH_SIDE) -> Array:
        """Return the (n, side^2, channels) windows of `image` whose first pixels are those of the patches."""
        channel_count = image.shape[2]
        windows = sliding_window_view(image, (side, side, channel_count))[self._rows, self._columns, 0]
        return windows.reshape(len(self._rows), side * side, channel_count)

    def _compute_correlations(self) -> Array:
        """Return (n, displacements) correlations of the three channels jointly, each without its own mean."""
        patch_count = len(self._rows)
        window_side = _PATCH_SIDE + 2 * self._radius
        displacement_count = (2 * self._radius + 1) ** 2
        colors = self.pair.observed_colors
        windows = self._extract_patches(colors, window_side).reshape(patch_count, window_side, window_side, 3)
        observed = sliding_window_view(windows, (_PATCH_SIDE, _PATCH_SIDE, 3), axis=(1, 2, 3))
        observed = observed.reshape(patch_count, displacement_count, 3 * _PATCH_AREA)
        rendered = self._extract_patches(self.pair.rendered_colors)
        background = self._background_weights

        # One matrix product gives the dot product with the render, the background sums and the plain sums.
        filters = np.zeros((patch_count, 7, _PATCH_AREA, 3), np.float32)
        filters[:, 0] = rendered
        for channel in range(3):
            filters[:, 1 + channel, :, channel] = background
            filters[:, 4 + channel, :, channel] = 1
        sums = filters.reshape(patch_count, 7, 3 * _PATCH_AREA) @ observed.mT
        background_sums = sums[:, 1:4]
        observed_sums = sums[:, 4:]
        background_means = background_sums / (background.sum(axis=1)[:, None, None] + 1e-4)

        # The composite is rendered + background * background_means, which is expanded here.
        composite_sums = rendered.sum(axis=1)[..., None] + background_sums
        mean_products = composite_sums * observed_sums / _PATCH_AREA
        covariances = sums[:, 0] + (background_means * background_sums - mean_products).sum(axis=1)
        background_energies = (background * background).sum(axis=1)[:, None, None]
        background_terms = 2 * (background[:, None] @ rendered).mT + background_means * background_energies
        composite_variances = (background_means * background_terms - composite_sums**2 / _PATCH_AREA).sum(axis=1)
        composite_variances += (rendered * rendered).sum(axis=(1, 2))[:, None]
        observed_variances = np.vecdot(observed, observed) - (observed_sums**2).sum(axis=1) / _PATCH_AREA
        noise = _PATCH_AREA * _NOISE_VARIANCE
        return np.asarray(covariances / np.sqrt((composite_variances + noise) * (observed_variances + noise)))


def _select_patches(pair: ImagePair, max_patch_count: int) -> tuple[Array, Array, Array]:
    """Return the (n,) first rows, first columns and weights of the patches with texture or on the silhouette."""
    stride = max(_MIN_PATCH_STRIDE, round(pair.diameter_pixels / _PATCHES_PER_DIAMETER))
    centers = slice(_PATCH_SIDE // 2, pair.camera.width - _PATCH_SIDE // 2, stride)

    def average_patches(image: Array) -> Array:
        return cv2.blur(image, (_PATCH_SIDE, _PATCH_SIDE))[centers, centers]

    colors = pair.rendered_colors
    coverage = average_patches(pair.coverage)
    # This is the variance about the object's own mean color, to which the silhouette contributes nothing.
    mean_factors = (2 * coverage - average_patches(pair.coverage**2)) / np.maximum(coverage, 1e-3) ** 2
    variances = (average_patches(colors * colors) - average_patches(colors) ** 2 * mean_factors[..., None]).sum(axis=2)
    variances = np.maximum(variances, 0) * (coverage > 0.5)
    weights = np.maximum(6 * coverage * (1 - coverage) - 0.5, variances / (variances + _HALF_WEIGHT_VARIANCE))
    weights *= average_patches(pair.is_in_image.astype(np.float32)) > 0.99
    indices = np.flatnonzero(weights > _MIN_PATCH_WEIGHT)
    subsampling_factor = max(1.0, len(indices) / max_patch_count)
    indices = indices[np.linspace(0, len(indices) - 1, min(len(indices), max_patch_count)).astype(int)]
    rows, columns = np.divmod(indices, weights.shape[1])
    return stride * rows, stride * columns, subsampling_factor * weights.take(indices)
