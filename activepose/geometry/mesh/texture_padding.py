"""Edge padding of a texture atlas, without which mipmaps blend its background into every seam."""

import cv2
import numpy as np
from scipy.ndimage import distance_transform_edt

from activepose.geometry.mesh.triangle_mesh import Mesh
from activepose.geometry.poses import Array


def pad_texture(mesh: Mesh) -> Array | None:
    """Give each texel that no face covers the color of the nearest covered one.

    Args:
        mesh: Any mesh.

    Returns:
        The new texture. It is `mesh.texture` itself if that is None, or if the coordinates repeat it.
    """
    if mesh.texture is None or mesh.uv is None or not (np.abs(mesh.uv - 0.5) <= 0.501).all():
        return mesh.texture
    height, width = mesh.texture.shape[:2]
    texels = np.rint(mesh.uv * (width, -height) + (-0.5, height - 0.5)).clip(0, (width - 1, height - 1))
    is_unused = np.ones((height, width), np.uint8)
    for triangle in texels.astype(np.int32)[mesh.faces]:  # One call of fillPoly would cancel overlapping faces.
        cv2.fillConvexPoly(is_unused, triangle, (0,))
    rows, columns = distance_transform_edt(is_unused, return_distances=False, return_indices=True)
    return np.asarray(mesh.texture[rows, columns])
