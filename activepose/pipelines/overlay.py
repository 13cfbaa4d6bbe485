"""Draws estimated poses on their image: each part's outline, its axes and its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from activepose.estimation.estimate import Estimate
from activepose.estimation.image_size import round_up_to_multiple
from activepose.geometry.cameras import Camera
from activepose.geometry.mesh.triangle_mesh import Mesh
from activepose.geometry.poses import Array, Pose, transform_points
from activepose.rendering.assets import NEAR_PLANE
from activepose.rendering.surface_renderer import Surface, SurfaceRenderer
from activepose.scenes.observed import Observed
from activepose.scenes.scene import Scene

type _Color = tuple[int, int, int]

ACCEPTED_COLOR = (0, 255, 170)
REJECTED_COLOR = (255, 150, 0)
AXIS_COLORS = ((255, 40, 40), (40, 220, 40), (50, 110, 255))

_LABEL_BACKGROUND_COLOR = (20, 20, 20)
_AXIS_LENGTH_RADII = 0.6
_CANVAS_SIDE_PIXELS = 1280  # Silhouettes are rendered at this resolution, whatever the image's.
_CANVAS_MARGIN_PIXELS = 16  # Keeps the edge of a clipped silhouette outside the image.
_WINDOW_STEP_PIXELS = 64  # The renderer keeps one framebuffer for each window size.
_MAX_WINDOW_SIDE_PIXELS = 512
_REFERENCE_SIDE_PIXELS = 640  # Line widths and text scale with the image size over this.
_MIN_HOLE_POINT_COUNT = 12
_SUBPIXEL_BITS = 4
_FONT = cv2.FONT_HERSHEY_SIMPLEX


@dataclass(frozen=True, eq=False)
class _Silhouette:
    """One rendered instance. `depth` is z in meters in a window of the canvas, with infinity on the background."""

    estimate: Estimate
    camera_from_part: Pose
    left: int
    top: int
    depth: Array

    @property
    def window(self) -> tuple[slice, slice]:
        height, width = self.depth.shape
        return np.s_[self.top : self.top + height, self.left : self.left + width]


class OverlayRenderer:
    """Draws a scene's parts on images. It is thread-safe. `close`, or a `with` block, frees its OpenGL context.

    Args:
        scene: The model's scene, which has the meshes.

    Raises:
        UserError: OpenGL cannot start.
    """

    def __init__(self, scene: Scene) -> None:
        self._parts = scene.parts
        self._surfaces = {name: _build_surface(part.mesh) for name, part in scene.parts.items()}
        self._renderer = SurfaceRenderer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the OpenGL context."""
        self._renderer.close()

    def draw_estimates(self, rgb: Array, observed: Observed, estimates: Sequence[Estimate]) -> Array:
        """Draw each estimate's outline, its axes at the mesh's center, and a label with its number and verdict.

        An outline is omitted where an accepted estimate is in front of it.

        Args:
            rgb: (height, width, 3) uint8 image as the camera took it, with its distortion.
            observed: The image's camera and reported poses.
            estimates: The estimates of the image's group. They are numbered from 1.

        Returns:
            A new (height, width, 3) uint8 RGB image.
        """
        overlay = np.array(rgb, order="C")
        camera = observed.camera
        canvas = _build_canvas_camera(camera)
        scale = max(camera.size) / _REFERENCE_SIDE_PIXELS
        silhouettes = {
            number: silhouette
            for number, estimate in enumerate(estimates, start=1)
            if (silhouette := self._render_silhouette(estimate, observed, canvas))
        }
        nearest_depth = np.full((canvas.height, canvas.width), np.inf, np.float32)
        for silhouette in silhouettes.values():
            if silhouette.estimate.accepted:
                nearest_depth[silhouette.window] = np.minimum(nearest_depth[silhouette.window], silhouette.depth)

        for silhouette in reversed(silhouettes.values()):
            polylines = [
                _project_points(camera, canvas.unproject_pixels(pixels))
                for pixels in _trace_visible_outline(silhouette, nearest_depth)
            ]
            thickness = _get_thickness(silhouette.estimate, scale)
            _draw_polylines(overlay, polylines, _get_color(silhouette.estimate), thickness)
        anchors = {
            number: _draw_axes(overlay, camera, self._parts[item.estimate.part].mesh, item, scale)
            for number, item in reversed(silhouettes.items())
        }
        label_boxes: list[Array] = []
        for number, silhouette in silhouettes.items():
            estimate = silhouette.estimate
            words = [str(number), *([estimate.part] if len(self._parts) > 1 else []), estimate.verdict]
            part_extent = max(silhouette.depth.shape) * camera.fx / canvas.fx
            label_boxes.append(
                _draw_label(
                    overlay, " ".join(words), anchors[number], part_extent, _get_color(estimate), scale, label_boxes
                )
            )
        return overlay

    def _render_silhouette(self, estimate: Estimate, observed: Observed, canvas: Camera) -> _Silhouette | None:
        """Return None if the part is outside the image or reaches the camera."""
        camera_from_part = estimate.camera_from_part(observed)
        points = transform_points(camera_from_part, self._parts[estimate.part].hull_vertices)
        if not points[:, 2].min() > NEAR_PLANE:
            return None
        pixels = canvas.project(points)
        left, top = np.clip(pixels.min(axis=0) - 1, 0, canvas.size).astype(int).tolist()
        right, bottom = np.clip(pixels.max(axis=0) + 2, 0, canvas.size).astype(int).tolist()
        if left == right or top == bottom:
            return None
        side = round_up_to_multiple(max(right - left, bottom - top), _WINDOW_STEP_PIXELS)
        render_side = min(side, _MAX_WINDOW_SIDE_PIXELS)
        window_camera = canvas.crop_to(left, top, side, side).resize_to(render_side, render_side)
        surface = self._surfaces[estimate.part]
        depth = self._renderer.render_points(surface, window_camera, camera_from_part, cull=False)[..., 3].copy()
        coverage = cv2.resize((depth > 0).astype(np.float32), (side, side))
        depth = np.where(coverage > 0.5, cv2.resize(depth, (side, side)) / np.maximum(coverage, 0.5), np.inf)
        return _Silhouette(
            estimate=estimate,
            camera_from_part=camera_from_part,
            left=left,
            top=top,
            depth=depth[: bottom - top, : right - left],
        )


def _build_surface(mesh: Mesh) -> Surface:
    return Surface(
        origin=mesh.center,
        vertices=np.ascontiguousarray(mesh.vertices - mesh.center, np.float32),
        faces=np.ascontiguousarray(mesh.faces, np.int32),
        is_closed=False,
    )


def _build_canvas_camera(camera: Camera) -> Camera:
    """Return a pinhole camera that covers the field of view of `camera`, with a margin."""
    grid = np.indices((3, 3)).T.reshape(-1, 1, 2) * np.divide(camera.size, 2)
    pixels = cv2.undistortPoints(grid, *camera.opencv_intrinsics, P=camera.K).reshape(-1, 2)
    left, top = pixels.min(axis=0).tolist()
    extent = np.ceil(np.ptp(pixels, axis=0)).astype(int)
    width, height = np.ceil(extent * _CANVAS_SIDE_PIXELS / extent.max()).astype(int).tolist()
    canvas = camera.to_pinhole().crop_to(left, top, *extent.tolist()).resize_to(width, height)
    margin = _CANVAS_MARGIN_PIXELS
    return canvas.crop_to(-margin, -margin, width + 2 * margin, height + 2 * margin)


def _trace_visible_outline(silhouette: _Silhouette, nearest_depth: Array) -> list[Array]:
    """Return the unoccluded runs of the silhouette's contours, as (n, 2) canvas pixels."""
    is_visible = silhouette.depth <= nearest_depth[silhouette.window]
    contours, _ = cv2.findContours(np.isfinite(silhouette.depth).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    runs = []
    for contour in contours:
        if len(contour) < _MIN_HOLE_POINT_COUNT:
            continue
        pixels = np.concatenate([contour, contour[:1]]).reshape(-1, 2)
        transitions = np.flatnonzero(np.diff(is_visible[pixels[:, 1], pixels[:, 0]], prepend=False, append=False))
        runs += [
            pixels[start:stop] + np.array((silhouette.left, silhouette.top))
            for start, stop in transitions.reshape(-1, 2)
        ]
    return runs


def _project_points(camera: Camera, points_in_camera: Array) -> Array:
    """Project (n, 3) points to (n, 2) pixels, with the lens distortion."""
    pixels, _ = cv2.projectPoints(points_in_camera, np.zeros(3), np.zeros(3), *camera.opencv_intrinsics)
    return pixels.reshape(-1, 2).clip(-max(camera.size), 2 * max(camera.size))


def _get_color(estimate: Estimate) -> _Color:
    return ACCEPTED_COLOR if estimate.accepted else REJECTED_COLOR


def _get_thickness(estimate: Estimate, scale: float) -> int:
    return max(1, round(scale * (1.5 if estimate.accepted else 0.75)))


def _draw_polylines(overlay: Array, polylines: Sequence[Array], color: _Color, thickness: int) -> None:
    fixed_point_polylines = [np.rint(pixels * 2**_SUBPIXEL_BITS).astype(np.int32) for pixels in polylines]
    cv2.polylines(overlay, fixed_point_polylines, False, color, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)


def _draw_axes(overlay: Array, camera: Camera, mesh: Mesh, silhouette: _Silhouette, scale: float) -> Array:
    """Draw the part's axes from the mesh's center, and return that point's (2,) pixel coordinates."""
    offsets = np.vstack([np.zeros(3), _AXIS_LENGTH_RADII * mesh.radius * np.eye(3)])
    points = transform_points(silhouette.camera_from_part, mesh.center + offsets)
    points[:, 2] = np.maximum(points[:, 2], NEAR_PLANE)
    pixels = _project_points(camera, points)
    for axis in np.argsort(-points[1:, 2]).tolist():
        _draw_polylines(overlay, [pixels[[0, axis + 1]]], AXIS_COLORS[axis], _get_thickness(silhouette.estimate, scale))
    return np.asarray(pixels[0])


def _draw_label(
    overlay: Array,
    text: str,
    anchor: Array,
    part_extent: float,
    color: _Color,
    scale: float,
    occupied_boxes: Sequence[Array],
) -> Array:
    """Draw `text` beside `anchor` where it overlaps `occupied_boxes` least, and return its (2, 2) corners.

    The label goes above or below a part whose `part_extent` in pixels is so small that it would be covered.
    """
    font_scale = 0.36 * max(1.0, scale)
    thickness = max(1, round(0.6 * scale))
    padding = max(2, round(2 * scale))
    (text_width, text_height), baseline = cv2.getTextSize(text, _FONT, font_scale, thickness)
    size = np.array([text_width + 2 * padding, text_height + baseline + padding])
    offsets = np.array([(-0.5, 0.6), (-0.5, -1.6), (-0.5, 1.6), (-0.5, -2.6), (0.1, -0.5), (-1.1, -0.5)])
    clearances = np.sign(offsets + 0.5) * (part_extent / 2 if part_extent < size[0] else 0)
    corners = (
        np.minimum(anchor + offsets * size + clearances, np.array(overlay.shape[1::-1]) - size).clip(0).astype(int)
    )
    boxes = np.reshape(occupied_boxes, (-1, 1, 2, 2))
    overlaps = (np.minimum(boxes[:, :, 1], corners + size) - np.maximum(boxes[:, :, 0], corners)).clip(0)
    corner = corners[np.argmin(overlaps.prod(axis=2).sum(axis=0))]
    left, top = corner.tolist()
    background = overlay[top : top + size[1], left : left + size[0]]
    background[:] = 0.3 * background + 0.7 * np.array(_LABEL_BACKGROUND_COLOR)
    cv2.putText(
        overlay,
        text,
        (left + padding, top + text_height + padding // 2),
        _FONT,
        font_scale,
        color,
        thickness,
        cv2.LINE_AA,
    )
    return np.array([corner, corner + size])
