"""Boxes and cylinders along the tool's z axis. Moving one along that axis sweeps a longer one of the same section."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from activepose.geometry.poses import Array


class Prism(NamedTuple):
    """An extruded rounded rectangle in the tool frame, in meters.

    Attributes:
        center: x and y of its axis.
        half_extents: Along x and y, before rounding. Zeros for a cylinder.
        radius: The distance by which the rectangle is expanded. Zero for a box.
        z_range: The minimum and maximum z. The maximum leads during an approach.
    """

    center: tuple[float, float]
    half_extents: tuple[float, float]
    radius: float
    z_range: tuple[float, float]

    @classmethod
    def from_ranges(cls, x_range: Sequence[float], y_range: Sequence[float], z_range: Sequence[float]) -> Prism:
        """Build a box from its minimum and maximum on each axis."""
        return cls(
            center=((x_range[0] + x_range[1]) / 2, (y_range[0] + y_range[1]) / 2),
            half_extents=((x_range[1] - x_range[0]) / 2, (y_range[1] - y_range[0]) / 2),
            radius=0.0,
            z_range=(z_range[0], z_range[1]),
        )

    def sweep_backward(self, distance: float) -> Prism:
        """Return the volume that this prism sweeps during an approach of `distance` meters."""
        return self._replace(z_range=(self.z_range[0] - distance, self.z_range[1]))

    def compute_section_distances(self, x: Array, y: Array) -> Array:
        """Return the signed distance of each point (x, y) from the cross section, negative inside."""
        x_offsets = np.abs(x - self.center[0]) - self.half_extents[0]
        y_offsets = np.abs(y - self.center[1]) - self.half_extents[1]
        return _combine_offsets(x_offsets, y_offsets) - self.radius

    def compute_distances(self, points: Array) -> Array:
        """Return the (...) signed distance of (..., 3) `points` from the prism, negative inside."""
        z = points[..., 2]
        z_offsets = np.maximum(self.z_range[0] - z, z - self.z_range[1])
        return _combine_offsets(self.compute_section_distances(points[..., 0], points[..., 1]), z_offsets)

    def sample_outline(self, spacing: float) -> Array:
        """Return (n, 2) points on the boundary of the cross section, at most `spacing` apart."""
        if self.radius:
            angles = np.linspace(0, 2 * math.pi, max(6, math.ceil(2 * math.pi * self.radius / spacing)), endpoint=False)
            return self.center + self.radius * np.column_stack([np.cos(angles), np.sin(angles)])
        grid = self._sample_section_grid(spacing)
        return np.vstack([grid[0], grid[-1], grid[1:-1, 0], grid[1:-1, -1]])

    def sample_surface(self, spacing: float) -> Array:
        """Return (n, 3) points on the sides and on the leading face, at most `spacing` apart."""
        outline = self.sample_outline(spacing)
        heights = _sample_range(*self.z_range, spacing)
        sides = np.column_stack([np.tile(outline, (len(heights), 1)), heights.repeat(len(outline))])
        face = self._sample_section_grid(spacing).reshape(-1, 2)
        face = face[self.compute_section_distances(*face.T) < 0]
        return np.vstack([sides, np.column_stack([face, np.full(len(face), self.z_range[1])])])

    def _sample_section_grid(self, spacing: float) -> Array:
        half_sizes = np.add(self.half_extents, self.radius)
        axes = [_sample_range(-half_size, half_size, spacing) for half_size in half_sizes]
        return np.stack(np.meshgrid(*axes), axis=-1) + self.center


def compute_union_distances(prisms: Sequence[Prism], points: Array) -> Array:
    """Return the (...) signed distance of (..., 3) `points` from the nearest of `prisms`, negative inside one."""
    return np.minimum.reduce([prism.compute_distances(points) for prism in prisms])


def _combine_offsets(first: Array, second: Array) -> Array:
    """Return the signed distance from the intersection of two sets, given those from each along orthogonal axes."""
    outside = np.sqrt(np.maximum(first, 0) ** 2 + np.maximum(second, 0) ** 2)
    return outside + np.minimum(np.maximum(first, second), 0)


def _sample_range(start: float, stop: float, spacing: float) -> Array:
    return np.linspace(start, stop, 1 + max(1, math.ceil((stop - start) / spacing)))
