"""The geometry of the dense networks' inputs and outputs. A model stores it."""

from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from activepose.estimation.dense.fragments import SurfaceFragments
from activepose.estimation.image_size import compute_camera_distances, compute_scaled_image_size
from activepose.geometry.poses import Array
from activepose.geometry.symmetry.pose_averaging import compute_invariant_sphere
from activepose.scenes.fields import Triple
from activepose.scenes.scene import Body, Part, Scene
from activepose.scenes.schema import SymmetrySpec
from activepose.scenes.symmetry_specs import detect_symmetry_spec, parse_symmetry_spec

DETECTOR_STRIDE = 8  # Input pixels per output cell.
CORRESPONDENCE_STRIDE = 4
CENTER_OFFSET_UNIT = 0.1  # The unit of the correspondence head's center offset, in diameters.
LOG_SIZE_UNIT = 0.1  # The unit of its log size.
MIN_CROWDED_COUNT = 10  # A part with this maximum count is detected and matched as a pile.

_MIN_OBJECT_PIXELS = 30  # The diameter of the smallest part in the detector's input, at the maximum distance.
_MIN_DETECTOR_WIDTH = 256
_MAX_DETECTOR_WIDTH = 448
_ANCHOR_CANDIDATE_COUNT = 4000


class ObjectConfig(BaseModel):
    """One part or fixture. The field names are keys of `model.json`.

    Attributes:
        name: The body's name in the scene.
        centre: The symmetry-invariant center in the body frame, in meters.
        diameter: The diameter of the bounding sphere about `centre`, in meters.
        symmetries: The body's symmetries.
        anchors: The anchor of each surface fragment, relative to `centre`, in diameters.
    """

    name: str
    centre: Triple
    diameter: float
    symmetries: SymmetrySpec
    anchors: list[Triple]

    def create_fragments(self) -> SurfaceFragments:
        """Return the surface fragments that `anchors` defines."""
        return SurfaceFragments(np.array(self.anchors), parse_symmetry_spec(self.symmetries))

    def normalize_points(self, points: Array) -> Array:
        """Convert (..., 3) points from meters in the body frame to diameters from the center."""
        return (points - self.centre) / self.diameter


class DenseConfig(BaseModel):
    """The detector takes the downscaled image, and the correspondence head a square crop around one object.

    The field names are keys of `model.json`.

    Attributes:
        network: The architecture.
        bodies: The parts and fixtures, in the order of the networks' classes.
        image_size: (width, height) of the detector's training images.
        side: The side of a crop, in pixels.
        span: An object's diameter in its crop, in pixels.
    """

    model_config = ConfigDict(frozen=True)

    network: Literal["dense"] = "dense"
    bodies: list[ObjectConfig]
    image_size: tuple[int, int]
    side: int = 80
    span: float = 72.0


def create_dense_config(scene: Scene, image_size: tuple[int, int]) -> DenseConfig:
    """Derive the networks' geometry from a scene.

    Args:
        scene: The training scene.
        image_size: (width, height) of the training images.

    Returns:
        The config to store with the model.
    """
    return DenseConfig(bodies=[_create_object_config(body) for body in scene.bodies.values()], image_size=image_size)


def compute_detector_image_size(scene: Scene) -> tuple[int, int]:
    """Return the smallest (width, height) at which the detector can resolve every part of `scene`."""
    camera = scene.camera
    min_diameter_pixels = min(
        2 * part.mesh.radius * camera.fx / max(compute_camera_distances(scene, part)) for part in scene.parts.values()
    )
    scale = _MIN_OBJECT_PIXELS / min_diameter_pixels
    return compute_scaled_image_size(camera, scale, _MIN_DETECTOR_WIDTH, _MAX_DETECTOR_WIDTH)


def _create_object_config(body: Part | Body) -> ObjectConfig:
    mesh = body.mesh
    symmetry_spec = body.spec.symmetries if isinstance(body, Part) else detect_symmetry_spec(mesh, body.spec)
    assert symmetry_spec is not None
    symmetries = parse_symmetry_spec(symmetry_spec)
    center, diameter = compute_invariant_sphere(mesh, symmetries)
    surface_points = mesh.sample_surface(_ANCHOR_CANDIDATE_COUNT, np.random.default_rng(0))[1]
    fragments = SurfaceFragments.from_surface_points((surface_points - center) / diameter, symmetries)
    return ObjectConfig(
        name=body.name,
        centre=center.tolist(),
        diameter=diameter,
        symmetries=symmetry_spec,
        anchors=fragments.anchors.round(4).tolist(),
    )
