"""The HTML report of a search for picks."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from activepose.dataset.records import encode_jpeg
from activepose.evaluation.report.templating import render_page
from activepose.geometry.poses import Pose, invert_pose, transform_points
from activepose.picking.results import REASON_DESCRIPTIONS
from activepose.planning.pick_search import PickStep
from activepose.planning.report import MAX_IMAGE_WIDTH_PX, draw_instance
from activepose.scenes.scene import Scene

_PICKABLE_COLOR = (20, 150, 60)
_UNPICKABLE_COLOR = (200, 60, 40)
_APPROACH_LENGTH_RADII = 1.0  # Of the arrow that marks the best pick.


def render_pick_report(results: dict[str, Any], steps: Sequence[PickStep], scene: Scene) -> bytes:
    """Render the report of one search.

    Args:
        results: The contents of results.json.
        steps: The observations and the picks after each.
        scene: The cell's scene.

    Returns:
        A self-contained HTML page.
    """
    context = {"steps": [(step, _draw_overlay(step, scene)) for step in steps], "reasons": REASON_DESCRIPTIONS}
    return render_page("picks.html", results | context, __package__)


def _draw_overlay(step: PickStep, scene: Scene) -> bytes:
    """Return the first image as a JPEG, with each accepted instance's contour and the best approach."""
    pyramid = step.observation.photos[0]
    image, camera = pyramid.resize_image(min(1.0, MAX_IMAGE_WIDTH_PX / pyramid.camera.width))
    image = image.copy()
    camera_from_table = invert_pose(step.observation.world_from_camera)
    pick_list = step.pick_list
    for results, color in ((pick_list.unpickable, _UNPICKABLE_COLOR), (pick_list.picks, _PICKABLE_COLOR)):
        for result in results:
            if result.estimate.accepted:
                camera_from_part = camera_from_table @ result.table_from_part
                draw_instance(image, camera, scene.parts[result.part], camera_from_part, str(result.instance), color)
    if best := pick_list.best:
        camera_from_grasp: Pose = camera_from_table @ best.table_from_part @ best.part_from_grasp
        length = _APPROACH_LENGTH_RADII * scene.parts[best.part].mesh.radius
        ends = transform_points(camera_from_grasp, np.array([(0, 0, -length), (0, 0, 0)]))
        if ends[:, 2].min() > 0.1 * length:
            start, end = np.rint(camera.project(ends)).astype(int).tolist()
            cv2.arrowedLine(image, start, end, (255, 220, 0), 3, cv2.LINE_AA, tipLength=0.3)
    return encode_jpeg(image).tobytes()
