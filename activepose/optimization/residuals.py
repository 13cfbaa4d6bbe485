"""Residual blocks: point-to-line for correspondences, silhouettes and image edges, and point-to-plane for depth."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from activepose.geometry.cameras import Camera
from activepose.geometry.poses import Array, Pose, transform_points
from activepose.optimization.gauss_newton import solve_linear_system

_CAUCHY_SCALE = 2.0  # The residual, in standard deviations, at which a row's weight is halved.


class ResidualBlock(Protocol):
    """Measurements of one body in one view, which share their biases."""

    def compute_normal_equations(self, camera_from_body: Pose) -> Array:
        """Linearize the robust cost at a pose, and marginalize out the biases with a Schur complement.

        The loss is Cauchy's. Its scale grows with the median residual, so that a poor initial pose converges.

        Args:
            camera_from_body: The pose at which to linearize.

        Returns:
            (6, 7) information matrix, with the gradient as its last column, for a twist in the camera frame.
        """
        ...


@dataclass(frozen=True, eq=False)
class PointToLineResiduals:
    """Constraints that each of n body points projects onto a line in one image.

    The constraints are the last axis of each array, so that NumPy's inner loops are long.

    Attributes:
        points: (3, n) positions in the body frame, in meters.
        lines: (3, n) homogeneous lines. The dot product with a ray at z = 1 is its signed distance from the line, in
            standard deviations.
        weights: (n,) factors on the information. They are well below 1, because neighboring errors are correlated.
        biases: (k, n) effect on each residual of one standard deviation of k errors that all rows share, such as a
            silhouette that is too wide.
    """

    points: Array
    lines: Array
    weights: Array
    biases: Array

    @classmethod
    def from_pixels(
        cls,
        camera: Camera,
        points: Array,
        pixels: Array,
        directions: Array,
        sigmas: Array,
        weights: Array,
        biases: Array,
    ) -> PointToLineResiduals:
        """Build residuals that constrain each point's projection along one image direction.

        Args:
            camera: The pinhole camera of `pixels`.
            points: (n, 3) positions in the body frame, in meters.
            pixels: (n, 2) observed positions.
            directions: (n, 2) unit normals of the lines through `pixels`.
            sigmas: (n,) standard deviations along `directions`, in pixels.
            weights: (n,) factors on the information.
            biases: (n, k) shared errors, in pixels.

        Returns:
            The whitened residuals.
        """
        x, y = pixels.T
        normal_x, normal_y = directions.T / sigmas
        line_offsets = normal_x * (camera.cx - x) + normal_y * (camera.cy - y)
        return cls(
            points=np.ascontiguousarray(points.T),
            lines=np.array([camera.fx * normal_x, camera.fy * normal_y, line_offsets]),
            weights=weights,
            biases=biases.T / sigmas,
        )

    def add_scale_bias(self, camera_from_body: Pose, center: Array, sigma: float) -> PointToLineResiduals:
        """Return these residuals with another bias: the body's scale about its (3,) `center`, to a fraction `sigma`."""
        points = transform_points(camera_from_body, self.points.T).T
        center_in_camera = transform_points(camera_from_body, center)[:, None]
        displacements = points / points[2] - center_in_camera / center_in_camera[2]
        return replace(self, biases=np.vstack([self.biases, sigma * np.einsum("in,in->n", self.lines, displacements)]))

    def compute_normal_equations(self, camera_from_body: Pose) -> Array:
        """See `ResidualBlock`."""
        row_count = len(self.weights)
        if not row_count:
            return np.zeros((6, 7))
        # Rows 0 to 5 are the Jacobian, row 6 has the residuals, and the others are the biases.
        rows = np.empty((7 + len(self.biases), row_count))
        rows[7:] = self.biases
        points = camera_from_body[:3, :3] @ self.points
        points += camera_from_body[:3, 3:]
        x, y, z = points
        inverse_depths = 1 / np.maximum(z, 1e-6)
        a, b, c = np.multiply(self.lines, inverse_depths, out=rows[:3])
        residuals = np.einsum("in,in->n", rows[:3], points, out=rows[6])
        c -= residuals * inverse_depths  # Now (a, b, c) is the derivative with respect to the point.
        np.subtract(y * c, z * b, out=rows[3])
        np.subtract(z * a, x * c, out=rows[4])
        np.subtract(x * b, y * a, out=rows[5])
        return _reduce_rows(rows, self.weights)


@dataclass(frozen=True, eq=False)
class PointToPlaneResiduals:
    """Constraints that each of n measured points lies on a tangent plane of the body.

    Attributes:
        points: (3, n) measured positions in the camera frame, in meters.
        planes: (4, n) planes in the body frame. The dot product with a homogeneous point is its signed distance from
            the plane, in standard deviations.
        weights: (n,) factors on the information.
        biases: (k, n) effect on each residual of one standard deviation of k errors that all rows share, such as the
            sensor's depth scale.
    """

    points: Array
    planes: Array
    weights: Array
    biases: Array

    def compute_normal_equations(self, camera_from_body: Pose) -> Array:
        """See `ResidualBlock`."""
        row_count = len(self.weights)
        if not row_count:
            return np.zeros((6, 7))
        rows = np.empty((7 + len(self.biases), row_count))
        rows[7:] = self.biases
        a, b, c = np.matmul(camera_from_body[:3, :3], self.planes[:3], out=rows[:3])
        x, y, z = self.points
        np.subtract(y * c, z * b, out=rows[3])
        np.subtract(z * a, x * c, out=rows[4])
        np.subtract(x * b, y * a, out=rows[5])
        rows[6] = np.einsum("in,in->n", rows[:3], camera_from_body[:3, 3:] - self.points) - self.planes[3]
        return _reduce_rows(rows, self.weights)


def _reduce_rows(rows: Array, weights: Array) -> Array:
    """Return the normal equations of (7 + k, n) `rows`: the Jacobian, the residuals and k biases."""
    bias_count = len(rows) - 7
    median_index = len(weights) // 2
    squared_residuals = rows[6] * rows[6]
    partitioned = squared_residuals.copy()
    partitioned.partition(median_index)
    squared_scale = _CAUCHY_SCALE**2 * max(1.0, float(partitioned[median_index]))
    gram: Array = rows * (squared_scale * weights / (squared_scale + squared_residuals)) @ rows.T
    if not bias_count:
        return gram[:6]
    return gram[:6, :7] - gram[:6, 7:] @ solve_linear_system(gram[7:, 7:] + np.eye(bias_count), gram[7:, :7])
