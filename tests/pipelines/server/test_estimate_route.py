"""`POST /estimate`: its results, and its errors for invalid forms."""

import io
import json
import struct
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jsonschema import Draft202012Validator
from PIL import Image

from activepose.pipelines.estimate_images import estimate_images
from activepose.pipelines.server.client import ServerError


def remove_timing(document):
    return json.loads(json.dumps(document), object_hook=lambda mapping: mapping | {"seconds": None})


def encode_image(pixels, image_format="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format)
    return file.getvalue()


def encode_png_header(side):
    """Return a PNG of a few bytes that declares `side` x `side` pixels."""
    content = bytearray(encode_image(np.zeros((1, 1), np.uint16)))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def encode_tiff_with_overlapping_tags():
    """Return a TIFF of 100 kB whose tags refer to 20 MB."""
    content = encode_image(np.zeros((1, 1), np.uint16), "TIFF") + bytes(100_000)
    (tag_count,) = struct.unpack_from("<H", content, 8)
    entries = content[10 : 10 + 12 * tag_count]
    entries += b"".join(struct.pack("<HHII", 60_000 + index, 7, 100_000, 100) for index in range(200))
    directory = struct.pack("<H", tag_count + 200) + entries + bytes(4)
    return content[:4] + struct.pack("<I", len(content)) + content[8:] + directory


DEPTH_PNG = encode_image(np.full((240, 320), 400, np.uint16))
BLACK_PIXELS = np.zeros((240, 320, 3), np.uint8)
ALIAS_YAML = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


def test_concurrent_clients_get_the_results_of_their_own_files(server, served_model, input_files):
    expected = [estimate_images(served_model, [path], input_files.camera).to_json() for path in input_files.images]
    assert all(document["groups"][0]["instances"] for document in expected)
    with ThreadPoolExecutor(3) as executor:
        actual = list(executor.map(server.client.estimate_poses, input_files.images, [input_files.camera] * 3))
    assert remove_timing(actual) == remove_timing(expected)


def test_group_matches_pose_rows_by_name_and_fits_the_schema(server, served_model, input_files):
    expected = estimate_images(served_model, input_files.images, input_files.camera, poses_path=input_files.poses)
    actual = server.client.estimate_poses(input_files.images, input_files.camera, poses=input_files.poses)
    assert remove_timing(actual) == remove_timing(expected.to_json())
    assert actual["groups"][0]["instances"][0]["verdict"] == "accepted"

    _, _, schema = server.send_request("GET", "/openapi.json")
    for component in schema["components"]["schemas"].values():
        component["additionalProperties"] = False
    operation = schema["paths"]["/estimate"]["post"]
    response_schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
    Draft202012Validator(response_schema | {"components": schema["components"]}).validate(actual)
    assert list(operation["requestBody"]["content"]) == ["multipart/form-data"]


def test_hand_eye_and_support_plane_reach_the_model(server, served_model, input_files):
    files = (input_files.images[:1], input_files.camera)
    options = {"support_plane": (0, 0, 1, 0)}
    expected = estimate_images(
        served_model, *files, poses_path=input_files.poses, hand_eye_path=input_files.hand_eye, **options
    ).to_json()
    actual = server.client.estimate_poses(*files, poses=input_files.poses, hand_eye=input_files.hand_eye, **options)
    assert expected["groups"][0]["instances"]
    assert remove_timing(actual) == remove_timing(expected)


def test_depth_and_its_scale_reach_the_model(server, served_model, input_files, tmp_path):
    depth_path = tmp_path / "depth.png"
    depth_path.write_bytes(DEPTH_PNG)
    image_paths = input_files.images[:1]
    expected = estimate_images(
        served_model, image_paths, input_files.camera, depth_paths=[depth_path], depth_scale=1e-3
    )
    actual = server.client.estimate_poses(image_paths, input_files.camera, depth=DEPTH_PNG, depth_scale=1e-3)
    assert remove_timing(actual) == remove_timing(expected.to_json())
    assert remove_timing(actual) != remove_timing(server.client.estimate_poses(image_paths, input_files.camera))


@pytest.mark.parametrize(
    ("arguments", "status", "field", "expected_text"),
    [
        ({"image": None}, 422, "image", "is missing"),
        ({"camera": None}, 422, "camera", "is missing"),
        ({"camera": None, "intrinsics": "1"}, 422, "intrinsics", "is not a field"),
        ({"camera": [b"a", b"b"]}, 422, "camera", "is repeated"),
        ({"image": b""}, 422, "image", "cannot be read as an image"),
        ({"image": encode_image(BLACK_PIXELS)[:-200]}, 422, "image", "truncated"),
        ({"image": encode_image(BLACK_PIXELS, "EPS")}, 422, "image", "is not a JPEG"),
        ({"image": encode_image(BLACK_PIXELS[:100])}, 422, "camera", "320x100"),
        ({"image": encode_png_header(8000)}, 413, "image", "64,000,000 pixels"),
        ({"image": [encode_png_header(5000)] * 3}, 413, "image", "75,000,000 pixels"),
        ({"image": [b"a"] * 17}, 422, "image", "over 16 files"),
        ({"image": [DEPTH_PNG] * 2}, 422, "poses", "pose file"),
        ({"camera": b"\xff\xd8"}, 422, "camera", "UTF-8"),
        ({"camera": b"#" * 1_000_001}, 413, "camera", "over 1 MB"),
        ({"camera": ALIAS_YAML.encode()}, 422, "camera", "aliases"),
        ({"camera": b'<!DOCTYPE a [<!ENTITY b SYSTEM "other.xml">]><a>&b;</a>'}, 422, "camera", "entity"),
        ({"camera": b"K: !include other.yaml"}, 422, "camera", "!include"),
        ({"camera": {"K": "\ud800", "width": 1}}, 422, "camera", "Write numbers"),
        ({"camera": {"K": [[1, 2], [3]]}}, 422, "camera", "Write numbers"),
        ({"image": encode_tiff_with_overlapping_tags()}, 422, "image", "tags overlap"),
        ({"depth": encode_tiff_with_overlapping_tags()}, 422, "depth", "tags overlap"),
        ({"depth": b"abcd"}, 422, "depth", "cannot be read as a depth image"),
        ({"depth": encode_png_header(8000)}, 413, "depth", "64,000,000 pixels"),
        ({"depth": [DEPTH_PNG] * 2}, 422, "depth", "for each image"),
        ({"depth": DEPTH_PNG}, 422, "depth_scale", "no scale"),
        ({"depth": DEPTH_PNG, "depth_scale": "mm"}, 422, "depth_scale", "number"),
        ({"depth": DEPTH_PNG, "depth_scale": "nan"}, 422, "depth_scale", "positive"),
        ({"depth": DEPTH_PNG, "depth_scale": 1}, 422, "depth", "unit is wrong"),
        ({"support_plane": "0 0 1"}, 422, "support_plane", "four numbers"),
        ({"support_plane": "0 0 0 1"}, 422, "support_plane", "not all 0"),
        ({"poses": b"x_m,y_m,z_m,qw,qx,qy,qz\n0,0,1,1,0,0,0", "hand_eye": b"a: 1"}, 422, "hand_eye", "mount"),
        ({"poses": b"x,y\n1"}, 422, "poses", "poses"),
        ({"poses": b"x,y,z,rx,ry,rz\n0,0,1,0.1,0.2,0.3"}, 422, "notation", "several notations"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_field_is_named_without_a_server_path(server, input_files, arguments, status, field, expected_text):
    with pytest.raises(ServerError, match=f"^{field}: .*{expected_text}") as error:
        server.client.estimate_poses(**{"image": input_files.images[0], "camera": input_files.camera} | arguments)
    assert (error.value.status, error.value.field) == (status, field)
    assert tempfile.gettempdir() not in str(error.value)


@pytest.mark.parametrize("field", ["image", "camera", "depth", "poses", "hand_eye"])
def test_path_in_a_text_field_is_refused(server, input_files, valid_parts, encode_form, field):
    parts = [part for part in valid_parts if part[0] != field] + [(field, None, bytes(input_files.camera))]
    status, _, error = server.send_request("POST", "/estimate", *encode_form(parts))
    assert (status, error["field"]) == (422, field)
    assert "must be an uploaded file" in error["detail"]


def test_filenames_cannot_leave_the_staging_directory(server, valid_parts, encode_form, tmp_path, monkeypatch):
    staging_root = tmp_path / "staging"
    staging_root.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(staging_root))
    for filename in (f"{tmp_path}/written.png", "../../../written.png", "..", "a" * 300):
        parts = [("image", filename, valid_parts[0][2]), ("camera", filename, b"width: 1")]
        status, _, error = server.send_request("POST", "/estimate", *encode_form(parts))
        assert status == 422
        assert "camera_matrix: is missing" in error["detail"]
    assert list(tmp_path.rglob("*")) == [staging_root]


def test_overlong_json_integer_is_refused(server, valid_parts, encode_form):
    parts = [valid_parts[0], ("camera", "camera.json", b'{"K": %b}' % (b"1" * 5000))]
    status, _, error = server.send_request("POST", "/estimate", *encode_form(parts))
    assert (status, error["field"]) == (422, "camera")


def test_pose_file_cannot_substitute_an_image_on_the_server(server, input_files):
    poses = f"image,x,y,z,rx,ry,rz,notation\n{input_files.images[1]},0,0,1,0,0,0,ur\n".encode()
    with pytest.raises(ServerError, match=r"^poses: .*0 rows name the image 0\.png"):
        server.client.estimate_poses(input_files.images[0], input_files.camera, poses=poses)


def test_internal_error_is_not_disclosed(server, input_files, monkeypatch):
    monkeypatch.setattr(server.worker.model, "fuse_views", lambda _: {}["internal state"])
    with pytest.raises(ServerError, match=r"^An internal error occurred") as error:
        server.client.estimate_poses(input_files.images[0], input_files.camera)
    assert error.value.status == 500
    assert server.client.get_health()["pending_requests"] == 0
