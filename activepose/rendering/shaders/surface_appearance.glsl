// The surface point, the depth, the unlit color and the normal of one mesh, without antialiasing.
#ifdef VERTEX
// The origin of the vertices in the body frame; then the rows of clip_from_vertices.
uniform vec4 item[5];
in vec3 position;
in vec3 normal;
in vec2 uv;
in vec3 color;
out vec4 surface;
out vec3 surface_normal;
out vec2 surface_uv;
out vec3 surface_color;

void main() {
    gl_Position = vec4(position, 1.0) * mat4(item[1], item[2], item[3], item[4]);
    surface = vec4(position + item[0].xyz, gl_Position.w);
    surface_normal = normal;
    surface_uv = vec2(uv.x, 1.0 - uv.y);  // The texture's top row is first.
    surface_color = color;
}
#else
uniform sampler2D color_texture;
in vec4 surface;
in vec3 surface_normal;
in vec2 surface_uv;
in vec3 surface_color;
layout(location = 0) out vec4 point_value;
layout(location = 1) out vec4 color_value;
layout(location = 2) out vec4 normal_value;

void main() {
    point_value = surface;
    color_value = vec4(surface_color * texture(color_texture, surface_uv).rgb, 1.0);
    normal_value = vec4(surface_normal, 1.0);
}
#endif
