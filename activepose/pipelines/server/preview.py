"""What the page shows of a result: its overlays, poses and timing."""

import base64
import io
import time
import uuid
from dataclasses import dataclass, field

from PIL import Image
from scipy.spatial.transform import Rotation

from activepose.evaluation.rejections import format_verdict
from activepose.geometry.poses import Array
from activepose.pipelines.estimate_images import ImageResults
from activepose.pipelines.overlay import OverlayRenderer
from activepose.pipelines.pose_results import InstancePose
from activepose.pipelines.server.schemas import Preview, PreviewOverlay, PreviewPose, StageSeconds

_MAX_OVERLAY_SIDE_PIXELS = 1440
_JPEG_QUALITY = 90


@dataclass(frozen=True, eq=False)
class ServedResult:
    """The outcome of one request.

    Attributes:
        results: The estimates and the decoded images.
        image_names: Each image's name, as the client sent it.
        seconds: The duration of each stage.
        id: Unique even across restarts of the server.
        completion_time: In seconds since the Unix epoch.
    """

    results: ImageResults
    image_names: list[str]
    seconds: StageSeconds
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    completion_time: float = field(default_factory=time.time)


def build_preview(result: ServedResult, renderer: OverlayRenderer) -> Preview:
    """Draw and encode the overlay of each image of `result`, and list its poses in the overlays' order."""
    overlays = [
        PreviewOverlay(name=name, url=_encode_data_url(result.results.draw_overlay(renderer, view_index)))
        for view_index, name in enumerate(result.image_names)
    ]
    poses = [_build_pose(instance) for instance in result.results.group_pose.instances]
    return Preview(id=result.id, time=result.completion_time, seconds=result.seconds, overlays=overlays, poses=poses)


def _build_pose(instance: InstancePose) -> PreviewPose:
    estimate = instance.estimate
    camera_from_part = instance.camera_from_part[0]
    return PreviewPose(
        part=estimate.part,
        verdict=format_verdict(estimate.verdict, estimate.cause),
        accepted=estimate.accepted,
        score=estimate.score,
        translation=camera_from_part[:3, 3].tolist(),
        rotation_vector=Rotation.from_matrix(camera_from_part[:3, :3]).as_rotvec().tolist(),
    )


def _encode_data_url(rgb: Array) -> str:
    image = Image.fromarray(rgb)
    image.thumbnail((_MAX_OVERLAY_SIDE_PIXELS, _MAX_OVERLAY_SIDE_PIXELS))
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=_JPEG_QUALITY, subsampling="4:4:4")  # Subsampling would fade thin outlines.
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
