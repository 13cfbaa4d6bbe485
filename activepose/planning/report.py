"""The HTML report of each perception step, modeled on Figure 5 of Eidenberger et al."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from activepose.dataset.records import encode_jpeg
from activepose.evaluation.report.templating import get_model_color, render_page
from activepose.geometry.cameras import Camera
from activepose.geometry.mesh.solids import make_regular_polygon
from activepose.geometry.poses import Array, Pose, invert_pose, transform_points
from activepose.planning.belief import InstanceBelief
from activepose.planning.controller import Exchange
from activepose.planning.gaussians import CHI_SQUARED_97_PERCENT_3D, compute_confidence_radii
from activepose.planning.perception import PerceptionStep
from activepose.planning.wishes import Find, LookFrom
from activepose.scenes.scene import Part, Scene

MAX_IMAGE_WIDTH_PX = 640
_MAX_WISH_COUNT = 12
_PLOT_WIDTH_PX = 420
_PLOT_MARGIN_PX = 36
_BLACK = (0, 0, 0)
_WHITE = (255, 255, 255)
_PROJECTIONS = {"From above (x, y)": [0, 1], "From the side (x, z)": [0, 2]}


def render_report(
    results: dict[str, Any], steps: Sequence[PerceptionStep], log: Sequence[Exchange], scene: Scene
) -> bytes:
    """Render the report of one run.

    Args:
        results: The contents of results.json.
        steps: The observations and the belief after each.
        log: The controller's log.
        scene: The cell's scene.

    Returns:
        A self-contained HTML page.
    """
    colors = {name: get_model_color(index) for index, name in enumerate(scene.parts)}
    find_exchanges = _index_find_exchanges(log)
    # At true scale an ellipsoid would be a dot, so the tolerance is drawn at about 1/15 of the table's length.
    magnification = max(1, round(max(scene.spec.table.size) / 15 / results["tolerance"]["position"]))
    step_contexts = [
        {
            "viewpoint": step.viewpoint,
            "overlay": _draw_overlay(step, colors),
            "ellipsoid_plot": _plot_ellipsoids(step, scene, colors, magnification),
            "instances": [_get_table_row(instance) for instance in step.instances],
            "exchange": find_exchanges.get(view_count),
        }
        for view_count, step in enumerate(steps, 1)
    ]
    context = {
        "steps": step_contexts,
        "colors": colors,
        "magnification": magnification,
        "max_wish_count": _MAX_WISH_COUNT,
        "degrees": math.degrees,
    }
    return render_page("perceive.html", results | context, __package__)


def _index_find_exchanges(log: Sequence[Exchange]) -> dict[int, Exchange]:
    """Return the last `Find` exchange after each number of completed observations."""
    exchanges = {}
    view_count = 0
    for exchange in log:
        if isinstance(exchange.request, LookFrom) and exchange.reply.status == "done":
            view_count += 1
        elif isinstance(exchange.request, Find):
            exchanges[view_count] = exchange
    return exchanges


def _get_table_row(instance: InstanceBelief) -> tuple[InstanceBelief, float, float]:
    position_radius, angle_radius = compute_confidence_radii(instance.best_mode.gaussian.covariance)
    return instance, position_radius, angle_radius


def _draw_overlay(step: PerceptionStep, colors: dict[str, str]) -> bytes:
    """Return the first image as a JPEG, with each instance's convex hull contour and id."""
    pyramid = step.observation.photos[0]
    image, camera = pyramid.resize_image(min(1.0, MAX_IMAGE_WIDTH_PX / pyramid.camera.width))
    camera_from_world = invert_pose(step.observation.world_from_camera)
    for instance in step.instances:
        _, kind, gaussian = instance.best_mode
        camera_from_part = camera_from_world @ gaussian.pose @ invert_pose(kind.part_from_centre)
        class_color = tuple(bytes.fromhex(colors[kind.name].removeprefix("#")))
        draw_instance(image, camera, kind.part, camera_from_part, str(instance.instance_id), class_color)
    return encode_jpeg(image).tobytes()


def draw_instance(
    image: Array, camera: Camera, part: Part, camera_from_part: Pose, label: str, rgb: tuple[int, ...]
) -> None:
    """Draw the contour of a part's convex hull and its `label` into `image`, unless the part reaches the camera."""
    vertices = transform_points(camera_from_part, part.hull_vertices)
    if vertices[:, 2].min() <= 0.1 * part.mesh.radius:
        return
    contour = cv2.convexHull(np.rint(camera.project(vertices)).astype(np.int32))
    for color, thickness in ((_WHITE, 4), (rgb, 2)):
        cv2.polylines(image, [contour], True, color, thickness, cv2.LINE_AA)
    label_position = contour.mean(axis=(0, 1)).astype(int).tolist()
    for color, thickness in ((_BLACK, 5), (_WHITE, 2)):
        cv2.putText(image, label, label_position, cv2.FONT_HERSHEY_SIMPLEX, 0.7, color, thickness, cv2.LINE_AA)


def _plot_ellipsoids(step: PerceptionStep, scene: Scene, colors: dict[str, str], magnification: int) -> bytes:
    """Return an SVG of the table, the camera and the position ellipsoids, in top and side views."""
    panels = [
        _lay_out_panel(step, scene, axes, colors, magnification) | {"title": title}
        for title, axes in _PROJECTIONS.items()
    ]
    return render_page("ellipsoids.svg", {"panels": panels, "width": _PLOT_WIDTH_PX}, __package__)


def _lay_out_panel(
    step: PerceptionStep, scene: Scene, axes: list[int], colors: dict[str, str], magnification: int
) -> dict[str, Any]:
    """Project the scene onto two world axes, and convert it to the pixels of one panel."""
    half_extents = np.append(scene.spec.table.size, 0) / 2
    table = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * half_extents[axes]
    world_from_camera = step.observation.world_from_camera
    optical_axis = world_from_camera[axes, 3] + np.outer((0, 0.3 * half_extents.max()), world_from_camera[axes, 2])
    centers = {instance.instance_id: instance.best_mode.gaussian.pose[axes, 3] for instance in step.instances}
    points = np.vstack([table, optical_axis, *centers.values()])
    minimum = points.min(axis=0)
    maximum = points.max(axis=0)
    pixels_per_meter = (_PLOT_WIDTH_PX - 2 * _PLOT_MARGIN_PX) / (maximum - minimum).max()

    def convert_to_pixels(positions: Array) -> list[Any]:
        offsets = (positions - (minimum[0], maximum[1])) * (1, -1)
        return (_PLOT_MARGIN_PX + pixels_per_meter * offsets).round(1).tolist()

    ellipses = []
    for instance in step.instances:
        for weight, kind, gaussian in instance.hypotheses:
            contour = magnification * _compute_confidence_ellipse(gaussian.covariance[np.ix_(axes, axes)])
            ellipses.append((convert_to_pixels(gaussian.pose[axes, 3] + contour), colors[kind.name], weight))
    return {
        "height": round(2 * _PLOT_MARGIN_PX + pixels_per_meter * (maximum - minimum)[1]),
        "table": convert_to_pixels(table),
        "table_length": scene.spec.table.size[0],
        "optical_axis": convert_to_pixels(optical_axis),
        "ellipses": ellipses,
        "labels": {instance_id: convert_to_pixels(center) for instance_id, center in centers.items()},
    }


def _compute_confidence_ellipse(covariance: Array) -> Array:
    """Return the (40, 2) projected contour of a 97% ellipsoid, from the plane's (2, 2) block of its covariance."""
    return math.sqrt(CHI_SQUARED_97_PERCENT_3D) * make_regular_polygon(40) @ np.linalg.cholesky(covariance).T
