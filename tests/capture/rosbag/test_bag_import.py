"""Storage formats, topics, calibration, depth and image selection in `import_bag`."""

import json
import sqlite3
import tracemalloc
from contextlib import closing

import cv2
import numpy as np
import pytest

from activepose.capture.rosbag.importing import import_bag
from activepose.dataset.bop.reader import iter_bop_groups
from activepose.dataset.inspection import inspect_dataset
from activepose.dataset.reader import Dataset
from activepose.errors import UserError
from activepose.estimation.observation import read_observation
from activepose.geometry.poses import make_pose, make_rotation_from_vector

STORAGE_FORMATS = ["ros1", "sqlite3", "mcap"]
RGB = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
DISTORTION = (0.1, -0.05, 0.001, 0.002, 0.0)
P = np.array([[70.0, 0, 30, 0], [0, 71, 22, 0], [0, 0, 1, 0]])
DEPTH_TOPIC = "/depth/image_raw"


def make_depth(millimeters):
    return np.full((48, 64), millimeters, np.uint16)


def list_seconds(samples):
    return [round(sample.origin[0] % 1000 + sample.origin[1] / 1e9, 6) for sample in samples]


def write_minimal_bag(bag):
    bag.add_camera_info()
    bag.add_image(0, RGB)
    return bag.write_bag()


@pytest.mark.parametrize("storage", STORAGE_FORMATS)
def test_each_storage_format_imports_losslessly(create_bag, import_dataset, storage):
    bag = create_bag(storage)
    pose = make_pose(make_rotation_from_vector((0.3, -1, 2)), (0.1, 0.2, 0.3))
    bag.add_camera_info(D=DISTORTION, P=P)
    bag.add_image(0.25, RGB)
    bag.add_image(0.25, make_depth(700), "16UC1", topic=DEPTH_TOPIC)
    bag.add_transform(0.25, "base", "optical", pose)
    dataset = import_dataset(bag.write_bag())
    (sample,) = dataset
    assert np.array_equal(sample.colour, RGB)
    assert np.array_equal(sample.measured_depth.values, make_depth(700))
    assert sample.measured_depth.scale == 0.001
    assert np.array_equal(sample.observed.camera.K, bag.K)
    assert sample.observed.camera.distortion == DISTORTION
    np.testing.assert_allclose(sample.observed.world_from_camera, pose, atol=1e-12)
    assert sample.origin == (1_700_000_000, 250_000_000)
    assert inspect_dataset(dataset.source).complete


def test_command_imports_a_real_ros1_bag(cli, external_data_directory, tmp_path):
    result = cli("import-bag", external_data_directory / "rosbag/aruco_images.bag", "-o", tmp_path / "data")
    assert result.returncode == 0, result.stderr
    assert "/raspicam_node/image/compressed, raw" in result.stdout
    (sample,) = Dataset(tmp_path / "data")
    assert sample.colour.shape == (960, 1280, 3)
    assert sample.observed.camera.fx == pytest.approx(1014.3431)
    assert sample.observed.camera.distortion[0] == pytest.approx(0.157005801)


def test_bag_of_bop_frames_gives_the_estimator_the_same_input(bag, import_dataset, external_data_directory):
    images = next(iter_bop_groups(external_data_directory / "ycb-video", 2))[:2]
    for seconds, image in enumerate(images):
        bag.add_camera_info(seconds, K=image.observed.camera.K, width=640, height=480)
        bag.add_compressed_image(seconds, image.path.read_bytes(), "jpeg")
        bag.add_image(seconds, image.sensor_depth, "32FC1", topic=DEPTH_TOPIC)
        bag.add_transform(seconds, "world", "optical", image.observed.world_from_camera)
    dataset = import_dataset(bag.write_bag(), views=2)
    assert not dataset.has_cell_poses
    for actual, expected in zip(map(read_observation, dataset.group(0)), map(read_observation, images), strict=True):
        assert np.array_equal(actual.rgb, expected.rgb)
        assert np.array_equal(actual.depth, expected.depth)
        np.testing.assert_allclose(actual.observed.world_from_camera, expected.observed.world_from_camera, atol=1e-5)
        for name in ("transform", "camera", "mount_sigma", "move_sigma"):
            assert getattr(actual.observed, name) == getattr(expected.observed, name)


@pytest.mark.parametrize(("storage", "pattern"), [("sqlite3", "*.db3"), ("mcap", "*.mcap"), ("mcap", "*.yaml")])
def test_ros2_bag_opens_by_one_of_its_files(create_bag, import_dataset, storage, pattern):
    (path,) = write_minimal_bag(create_bag(storage)).glob(pattern)
    assert len(import_dataset(path)) == 1


@pytest.mark.parametrize("storage", STORAGE_FORMATS)
def test_path_may_have_uri_characters(create_bag, import_dataset, storage):
    path = write_minimal_bag(create_bag(storage))
    assert len(import_dataset(path.rename(path.with_name(f"run #1 100%25? é{path.suffix}")))) == 1


def test_bag_without_message_definitions_imports(create_bag, import_dataset):
    path = write_minimal_bag(create_bag("sqlite3"))
    with closing(sqlite3.connect(next(path.glob("*.db3")))) as database:
        database.executescript("DROP TABLE message_definitions; UPDATE schema SET schema_version = 3;")
    assert np.array_equal(import_dataset(path)[0].colour, RGB)


@pytest.mark.parametrize("kept_fraction", [0, 0.6])
@pytest.mark.parametrize("storage", STORAGE_FORMATS)
def test_truncated_bag_is_rejected_without_output(create_bag, tmp_path, storage, kept_fraction):
    path = write_minimal_bag(create_bag(storage))
    data_path = path if path.is_file() else next(path.glob("bag_*"))
    content = data_path.read_bytes()
    data_path.write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(UserError, match=r"truncated.*reindex"):
        import_bag(path, tmp_path / "data")
    assert list(tmp_path.iterdir()) == [path]


def test_existing_output_is_kept(bag, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/notes.txt").write_text("user data")
    with pytest.raises(UserError):
        import_bag(write_minimal_bag(bag), tmp_path / "data")
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["notes.txt"]


def test_several_image_topics_are_listed_and_each_has_its_own_calibration(bag, import_dataset):
    for side, focal_length in (("left", 50), ("right", 80)):
        K = [[focal_length, 0, 31], [0, focal_length, 24], [0, 0, 1]]
        bag.add_camera_info(topic=f"/{side}/camera_info", K=K)
        bag.add_image(0, topic=f"/{side}/image_raw")
    path = bag.write_bag()
    with pytest.raises(UserError, match=r"/left/image_raw: 1 messages, 64x48 rgb8.*\n  /right/image_raw"):
        import_dataset(path)
    assert import_dataset(path, image_topic="right/image_raw")[0].observed.camera.fx == 80


@pytest.mark.parametrize("topics", [["/a/depth", "/b/depth"], ["/ir/image_raw"], ["/depth/confidence"]])
def test_ambiguous_depth_topics_are_listed(bag, import_dataset, topics):
    for topic in topics:
        bag.add_image(0, make_depth(500), "16UC1", topic=topic)
    path = write_minimal_bag(bag)
    with pytest.raises(UserError, match=topics[-1]):
        import_dataset(path)
    assert import_dataset(path, no_depth=True)[0].depth is None
    assert import_dataset(path, depth_topic=topics[0])[0].depth[0, 0] == 0.5


@pytest.mark.parametrize(
    ("name", "options", "is_rectified"),
    [
        ("image_color", {}, False),
        ("direct_image", {}, False),
        ("image_rect_color", {}, True),
        ("image_rect_raw", {}, True),
        ("image", {"rectified": True}, True),
        ("image_rect", {"rectified": False}, False),
    ],
)
def test_rectified_images_use_the_projection_matrix(bag, import_dataset, name, options, is_rectified):
    bag.add_camera_info(D=DISTORTION, P=P)
    bag.add_image(0, topic=f"/cam/{name}")
    camera = import_dataset(bag.write_bag(), **options)[0].observed.camera
    assert np.array_equal(camera.K, P[:, :3] if is_rectified else bag.K)
    assert camera.distortion == (() if is_rectified else DISTORTION)


@pytest.mark.parametrize("left", [4, 36])
def test_roi_and_binning_project_a_point_onto_its_super_pixel(bag, import_dataset, left):
    bag.add_camera_info(roi=(left, 8, 24, 32), binning_x=2, binning_y=4)
    bag.add_image(0, RGB[:8, :12])
    camera = import_dataset(bag.write_bag())[0].observed.camera
    # Binned pixel (3, 1) combines the ROI's columns 6 to 7 and rows 4 to 7.
    ray = np.linalg.solve(bag.K, (left + 6.5, 8 + 5.5, 1))
    np.testing.assert_allclose(camera.project(ray), (3, 1))


def test_each_image_has_the_calibration_at_its_stamp(bag, import_dataset):
    bag.add_camera_info(0.5)
    bag.add_camera_info(2, K=P[:, :3])
    for seconds in range(4):
        bag.add_image(seconds)
    assert [sample.observed.camera.fx for sample in import_dataset(bag.write_bag())] == [60, 60, 70, 70]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"K": np.zeros((3, 3))}, "not calibrated"),
        ({"distortion_model": "equidistant", "D": np.zeros(4)}, "equidistant"),
        ({"width": 128, "height": 96}, "is 64x48.*describes 128x96"),
        ({"topic": "/other/camera_info", "frame": "other"}, "no CameraInfo topic.*\n  /other/camera_info"),
    ],
)
def test_unusable_calibration_is_rejected_unless_a_file_replaces_it(bag, import_dataset, tmp_path, fields, expected):
    bag.add_camera_info(**fields)
    bag.add_image(0)
    bag.add_image(0, make_depth(500), "16UC1", topic=DEPTH_TOPIC)
    path = bag.write_bag()
    with pytest.raises(UserError, match=expected):
        import_dataset(path)
    camera_path = tmp_path / "camera.json"
    camera_path.write_text(json.dumps({"fx": 90, "fy": 90, "cx": 30, "cy": 20, "width": 64, "height": 48}))
    (sample,) = import_dataset(path, camera=camera_path)
    assert sample.observed.camera.fx == 90
    assert (sample.depth == 0.5).all()


def test_depth_is_paired_by_stamp_and_not_by_receive_time(bag, import_dataset):
    bag.add_camera_info()
    for index in range(4):
        bag.add_image(index / 10)
    for index, delay in ((0, 0.8), (1, 0.1), (3, 0.0)):
        bag.add_image(index / 10 + 0.01, make_depth(500 + index), "16UC1", topic=DEPTH_TOPIC, delay=delay)
    depths = [
        sample.measured_depth and sample.measured_depth.values[0, 0] for sample in import_dataset(bag.write_bag())
    ]
    assert depths == [500, 501, None, 503]


def render_plane_depth(plane, K, size):
    """Return the z at which each pixel's ray meets the plane of the points x with `plane @ (x, 1) == 0`."""
    rays = np.dstack([*np.meshgrid(*map(np.arange, size)), np.ones(size[::-1])]) @ np.linalg.inv(K).T
    return (-plane[3] / (rays @ plane[:3])).astype(np.float32)


def test_depth_of_another_camera_is_registered_through_tf(bag, import_dataset):
    plane = np.array([0.3, 0.1, 1, -0.5])
    color_from_depth = make_pose(make_rotation_from_vector((0.02, -0.05, 0.01)), (0.05, 0.0, 0.02))
    depth_K = np.array([[50.0, 0, 50], [0, 50, 40], [0, 0, 1]])
    depth = render_plane_depth(plane @ color_from_depth, depth_K, (100, 80))
    bag.add_camera_info(topic="/depth/camera_info", frame="depth_optical", K=depth_K, width=100, height=80)
    bag.add_image(0, depth, "32FC1", topic=DEPTH_TOPIC, frame="depth_optical")
    bag.add_transform(0, "link", "optical", make_pose(), topic="/tf_static")
    bag.add_transform(0, "link", "depth_optical", color_from_depth, topic="/tf_static")
    registered_depth = import_dataset(write_minimal_bag(bag))[0].depth
    assert (registered_depth > 0).mean() > 0.98
    expected_depth = render_plane_depth(plane, bag.K, (64, 48))
    assert np.abs(registered_depth - expected_depth)[registered_depth > 0].max() < 0.006


def test_rectified_depth_is_registered_to_raw_color(bag, import_dataset):
    plane = np.array([0.3, 0.1, 1, -0.5])
    R = make_rotation_from_vector((0, 0.1, 0))
    bag.add_camera_info(R=R, P=P)
    bag.add_image(0)
    bag.add_image(0, render_plane_depth(plane, P[:, :3], (64, 48)), "32FC1", topic="/depth_registered/image_rect")
    registered_depth = import_dataset(bag.write_bag())[0].depth
    expected_depth = render_plane_depth(plane @ make_pose(R), bag.K, (64, 48))
    assert np.abs(registered_depth - expected_depth)[registered_depth > 0].max() < 0.006


def test_depth_in_an_unconnected_frame_is_rejected(bag, import_dataset):
    bag.add_camera_info(topic="/depth/camera_info", frame="depth_optical")
    bag.add_image(0, make_depth(500), "16UC1", topic=DEPTH_TOPIC, frame="depth_optical")
    path = write_minimal_bag(bag)
    with pytest.raises(UserError, match="cannot be registered"):
        import_dataset(path)
    assert (import_dataset(path, depth_frame="optical", depth_scale=0.002)[0].depth == 1).all()


def test_jpeg_is_stored_unchanged_and_a_corrupt_frame_is_skipped(bag, import_dataset, caplog):
    jpeg = cv2.imencode(".jpg", RGB)[1]
    bag.add_camera_info()
    bag.add_compressed_image(0, jpeg[:-500], "jpeg")
    bag.add_compressed_image(1, jpeg, "jpeg")
    (sample,) = import_dataset(bag.write_bag())
    assert np.array_equal(sample.shard.read_columns(0, "colour")[0], jpeg)
    assert "Skipped 1 images that cannot be decoded" in caplog.text


def test_time_range_interval_and_groups(bag, import_dataset):
    bag.add_camera_info()
    for index in range(40):
        bag.add_image(index / 10)
        bag.add_transform(index / 10, "base", "optical", make_pose(translation=(index / 100, 0, 0)))
    dataset = import_dataset(bag.write_bag(), start=1, end=3.2, interval=0.5, views=3)
    assert [list_seconds(group) for group in dataset.iter_groups()] == [[1, 1.5, 2], [2.5, 3]]
    assert [sample.observed.transform for sample in dataset.group(1)] == ["view_1", "view_2"]


@pytest.mark.parametrize(
    "options",
    [{"views": 0}, {"interval": -1}, {"end": float("nan")}, {"start": 9}, {"no_tf": True, "world_frame": "a"}],
)
def test_invalid_option_is_named(bag, import_dataset, options):
    with pytest.raises(UserError) as error:
        import_dataset(write_minimal_bag(bag), **options)
    assert set(options) <= set(error.value.parameters)


def test_memory_does_not_grow_with_the_image_count(create_bag, import_dataset):
    pixels = np.zeros((240, 320, 3), np.uint8)
    peak_bytes = []
    for image_count in (20, 100):
        bag = create_bag()
        bag.add_camera_info(width=320, height=240)
        for index in range(image_count):
            bag.add_image(index, pixels)
            bag.add_image(index, pixels[..., 0].astype(np.uint16), "16UC1", topic=DEPTH_TOPIC, delay=1000)
        path = bag.write_bag()
        tracemalloc.start()
        try:
            import_dataset(path)
            peak_bytes.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peak_bytes[1] - peak_bytes[0] < 20 * pixels.nbytes
