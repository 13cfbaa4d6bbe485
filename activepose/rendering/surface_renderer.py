"""Small renders of one mesh alone, without the cost of a frame's layout. Estimation makes many for each image."""

import threading
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import moderngl
import numpy as np

from activepose.geometry.cameras import Camera
from activepose.geometry.mesh.colors import encode_srgb
from activepose.geometry.poses import Array, Pose
from activepose.rendering.context import compile_program, create_context, get_uniform
from activepose.rendering.drawables import Drawable
from activepose.rendering.layout import compute_clip_from_camera

_WHITE_TEXTURE = np.full((1, 1, 3), 255, np.uint8)


@dataclass(frozen=True, eq=False)
class Surface:
    """The triangles of one level of detail.

    Attributes:
        origin: (3,) point in the body frame, in meters. Float32 suffices for offsets from it.
        vertices: (n, 3) float32 positions relative to `origin`.
        faces: (m, 3) int32 vertex indices.
        is_closed: Whether it is watertight with outward normals, so that back faces can be culled.
    """

    origin: Array
    vertices: Array
    faces: Array
    is_closed: bool


class Appearance(NamedTuple):
    """A render of a mesh with its own colors. Each array is (height, width, 4) float32, with zeros on the background.

    Attributes:
        points: The surface point in the body frame and the depth, in meters.
        colors: The unlit sRGB color from 0 to 1, and then 1.
        normals: The normal in the body frame, and then 1.
    """

    points: Array
    colors: Array
    normals: Array


class SurfaceRenderer:
    """A thread-safe renderer with its own OpenGL context, which `close` or garbage collection frees.

    It keeps the buffers of every surface and the framebuffer of every image size that it has rendered.

    Raises:
        UserError: OpenGL cannot start.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._context = create_context()
        self._finalizer = weakref.finalize(self, self._context.release)
        self._context.front_face = "cw"  # The projection flips y, which reverses the winding order.
        self._program = compile_program(self._context, "surface_points")
        self._appearance_program = compile_program(self._context, "surface_appearance")
        self._vertex_arrays: dict[Surface, moderngl.VertexArray] = {}
        self._appearance_vertex_arrays: dict[tuple[Drawable, int], moderngl.VertexArray] = {}
        self._textures: dict[Drawable, moderngl.Texture] = {}
        self._framebuffers: dict[tuple[tuple[int, int], int], moderngl.Framebuffer] = {}
        self._context.__exit__(None, None, None)  # Any thread may now bind it.

    def close(self) -> None:
        """Free the OpenGL context."""
        with self._lock:
            self._finalizer()

    def render_points(self, surface: Surface, camera: Camera, camera_from_body: Pose, cull: bool) -> Array:
        """Render one surface.

        Args:
            surface: The triangles.
            camera: A pinhole camera.
            camera_from_body: The pose, without a reflection.
            cull: Whether to cull a closed surface's back faces. They are all that a camera inside it sees.

        Returns:
            (height, width, 4) float32 surface point in the body frame and depth, in meters. Zeros on the background.
        """
        uniforms = _pack_uniforms(surface.origin, camera, camera_from_body)
        with self._lock, self._context:
            vertex_array = self._get_vertex_array(surface)
            return self._render(vertex_array, uniforms, camera.size, 1, cull and surface.is_closed)[0]

    def render_appearance(self, drawable: Drawable, level: int, camera: Camera, camera_from_body: Pose) -> Appearance:
        """Render one mesh with its texture or vertex colors.

        Args:
            drawable: The mesh.
            level: An index into its levels of detail.
            camera: A pinhole camera outside the mesh.
            camera_from_body: The pose, without a reflection.

        Returns:
            The points, colors and normals.
        """
        uniforms = _pack_uniforms(drawable.center, camera, camera_from_body)
        with self._lock, self._context:
            self._get_texture(drawable).use()
            vertex_array = self._get_appearance_vertex_array(drawable, level)
            return Appearance(*self._render(vertex_array, uniforms, camera.size, 3, drawable.levels[level].is_closed))

    def _render(
        self, vertex_array: moderngl.VertexArray, uniforms: Array, size: tuple[int, int], output_count: int, cull: bool
    ) -> Array:
        """Return the (output_count, height, width, 4) outputs of the fragment shader."""
        framebuffer = self._get_framebuffer(size, output_count)
        framebuffer.use()
        framebuffer.clear()
        get_uniform(vertex_array.program, "item").write(uniforms)
        self._context.enable_only(moderngl.DEPTH_TEST | moderngl.CULL_FACE * cull)
        vertex_array.render()
        outputs = np.empty((output_count, size[1], size[0], 4), np.float32)
        for attachment, output in enumerate(outputs):
            framebuffer.read_into(output, components=4, attachment=attachment, dtype="f4")
        return outputs

    def _get_framebuffer(self, size: tuple[int, int], output_count: int) -> moderngl.Framebuffer:
        if (size, output_count) not in self._framebuffers:
            color_buffers = [self._context.renderbuffer(size, 4, dtype="f4") for _ in range(output_count)]
            depth_buffer = self._context.depth_renderbuffer(size)
            self._framebuffers[size, output_count] = self._context.framebuffer(color_buffers, depth_buffer)
        return self._framebuffers[size, output_count]

    def _get_texture(self, drawable: Drawable) -> moderngl.Texture:
        if drawable not in self._textures:
            pixels = _WHITE_TEXTURE if drawable.texture is None else np.ascontiguousarray(drawable.texture)
            texture = self._context.texture((pixels.shape[1], pixels.shape[0]), 3, pixels)
            texture.build_mipmaps()
            self._textures[drawable] = texture
        return self._textures[drawable]

    def _get_appearance_vertex_array(self, drawable: Drawable, level: int) -> moderngl.VertexArray:
        if (drawable, level) not in self._appearance_vertex_arrays:
            mesh = drawable.levels[level]
            attributes = np.hstack([mesh.vertices, mesh.normals, mesh.uv, encode_srgb(mesh.colors) / 255], dtype="f4")
            bindings = [(self._context.buffer(attributes), "3f 3f 2f 3f", "position", "normal", "uv", "color")]
            self._appearance_vertex_arrays[drawable, level] = self._context.vertex_array(
                self._appearance_program, bindings, self._context.buffer(mesh.faces)
            )
        return self._appearance_vertex_arrays[drawable, level]

    def _get_vertex_array(self, surface: Surface) -> moderngl.VertexArray:
        if surface not in self._vertex_arrays:
            bindings = [(self._context.buffer(surface.vertices), "3f", "position")]
            index_buffer = self._context.buffer(surface.faces)
            self._vertex_arrays[surface] = self._context.vertex_array(self._program, bindings, index_buffer)
        return self._vertex_arrays[surface]


def _pack_uniforms(origin: Array, camera: Camera, camera_from_body: Pose) -> Array:
    """Return the shaders' (5, 4) `item` for vertices relative to (3,) `origin`."""
    clip_from_vertices = compute_clip_from_camera(camera) @ camera_from_body
    clip_from_vertices[:, 3] += clip_from_vertices[:, :3] @ origin
    uniforms = np.zeros((5, 4), np.float32)
    uniforms[0, :3] = origin
    uniforms[1:] = clip_from_vertices
    return uniforms
