"""Camera poses from tf."""

import numpy as np
import pytest

from activepose.errors import UserError
from activepose.geometry.poses import make_pose, make_rotation_from_vector

FLANGE_FROM_OPTICAL = make_pose([[0, 0, 1], [-1, 0, 0], [0, -1, 0]], (0.01, 0.0, 0.02))


def compute_flange_pose(seconds):
    """A constant velocity about one axis, which interpolation reproduces exactly. It passes 180 degrees at 0.14 s."""
    return make_pose(make_rotation_from_vector(np.array([0.6, 0, 0.8]) * (3 + seconds)), (seconds / 10, 0.2, 0.5))


def add_arm(bag, tf_seconds, **options):
    bag.add_camera_info()
    bag.add_transform(9, "flange", "/optical", FLANGE_FROM_OPTICAL, topic="/tf_static")
    for index, seconds in enumerate(tf_seconds):
        bag.add_transform(
            seconds, "/base", "flange", compute_flange_pose(seconds), quaternion_sign=(-1) ** index, **options
        )


def assert_camera_poses(dataset, expected_seconds):
    poses = [sample.observed.world_from_camera for sample in dataset]
    expected_poses = [compute_flange_pose(seconds) @ FLANGE_FROM_OPTICAL for seconds in expected_seconds]
    np.testing.assert_allclose(poses, expected_poses, atol=1e-9)


@pytest.mark.parametrize("storage", ["ros1", "sqlite3"])
def test_tf_is_interpolated_at_header_stamps(create_bag, import_dataset, storage):
    bag = create_bag(storage)
    add_arm(bag, np.arange(11) / 10, delay=0.7)
    for seconds, delay in ((0, 0.3), (0.125, 0.3), (0.18, 0.2), (1, 0.3)):
        bag.add_image(seconds, delay=delay)
    assert_camera_poses(import_dataset(bag.write_bag()), [0, 0.125, 0.18, 1])


def test_images_outside_tf_or_in_a_gap_are_skipped(bag, import_dataset, caplog):
    add_arm(bag, [1, 1.02, 1.04, 1.54, 1.56])
    for seconds in (0.99, 1.01, 1.3, 1.55, 1.57):
        bag.add_image(seconds)
    path = bag.write_bag()
    assert_camera_poses(import_dataset(path), [1.01, 1.55])
    assert "Skipped 3 images" in caplog.text
    assert_camera_poses(import_dataset(path, max_tf_gap=0.5), [1.01, 1.3, 1.55])
    assert len(import_dataset(path, no_tf=True)) == 5


def test_tf_on_another_clock_is_rejected(bag, import_dataset):
    add_arm(bag, [100, 100.1], delay=-100)
    bag.add_image(0.05)
    with pytest.raises(UserError, match="clocks may differ"):
        import_dataset(bag.write_bag())


def test_unstamped_image_uses_its_receive_time(bag, import_dataset, caplog):
    add_arm(bag, [0, 0.1])
    bag.add_image(None, delay=0.04)
    assert_camera_poses(import_dataset(bag.write_bag()), [0.04])
    assert "header stamp of 0" in caplog.text


def test_constant_transform_on_tf_bridges_any_gap(bag, import_dataset):
    bag.add_camera_info()
    bag.add_image(3)
    for seconds in (0, 10):
        bag.add_transform(seconds, "base", "optical", FLANGE_FROM_OPTICAL)
    np.testing.assert_allclose(
        import_dataset(bag.write_bag())[0].observed.world_from_camera, FLANGE_FROM_OPTICAL, atol=1e-9
    )


def test_world_frame_may_be_on_another_branch(bag, import_dataset):
    base_from_table = make_pose(make_rotation_from_vector((0, 0, 1)), (1, 0, 0))
    add_arm(bag, [0, 0.1])
    bag.add_transform(0, "base", "table", base_from_table, topic="/tf_static")
    bag.add_transform(50, "map", "base", make_pose())  # It has no value at the image's stamp, and is not needed.
    bag.add_image(0.05)
    path = bag.write_bag()
    (sample,) = import_dataset(path, world_frame="/table")
    expected_pose = compute_flange_pose(0.05) @ FLANGE_FROM_OPTICAL
    np.testing.assert_allclose(base_from_table @ sample.observed.world_from_camera, expected_pose, atol=1e-9)
    with pytest.raises(UserError, match="frames are: base, flange, map, optical, table"):
        import_dataset(path, world_frame="tabel")


def test_distant_root_is_replaced_only_for_single_views(bag, import_dataset):
    add_arm(bag, [0, 0.1])
    bag.add_transform(0, "map", "base", make_pose(translation=(500, 0, 0)), topic="/tf_static")
    bag.add_image(0.05)
    path = bag.write_bag()
    assert_camera_poses(import_dataset(path), [0.05])
    with pytest.raises(UserError, match="over 20 m from the origin of map"):
        import_dataset(path, views=2)


def test_body_frame_in_the_image_header_is_rejected(bag, import_dataset):
    add_arm(bag, [0, 0.1])
    bag.add_image(0.05, frame="flange")
    path = bag.write_bag()
    with pytest.raises(UserError, match="Set camera_frame to the optical frame, such as optical"):
        import_dataset(path)
    assert_camera_poses(import_dataset(path, camera_frame="optical"), [0.05])


@pytest.mark.parametrize(("frame", "expected_x"), [("left_optical", 0.1), ("right_optical", 0.0)])
def test_stereo_baseline_applies_only_in_the_first_camera_frame(bag, import_dataset, frame, expected_x):
    bag.add_camera_info(frame=frame, P=np.column_stack([bag.K, (-0.1 * bag.K[0, 0], 0, 0)]))
    bag.add_image(0, topic="/cam/image_rect", frame=frame)
    bag.add_transform(0, "base", frame, make_pose(), topic="/tf_static")
    assert import_dataset(bag.write_bag())[0].observed.world_from_camera[0, 3] == pytest.approx(expected_x)


@pytest.mark.parametrize(("has_tf", "expected"), [(False, "tf gives none"), (True, "does not move")])
def test_groups_need_a_moving_camera(bag, import_dataset, has_tf, expected):
    bag.add_camera_info()
    bag.add_image(0)
    bag.add_image(1)
    if has_tf:
        bag.add_transform(0, "camera_link", "optical", FLANGE_FROM_OPTICAL, topic="/tf_static")
    with pytest.raises(UserError, match=expected):
        import_dataset(bag.write_bag(), views=2)


def test_clock_reset_is_rejected_and_each_side_imports_with_its_own_tf(bag, import_dataset):
    bag.add_camera_info()
    for delay, x in ((0, 1), (3, 2)):
        for seconds in np.arange(25) / 10 + delay / 100:
            bag.add_transform(seconds, "base", "optical", make_pose(translation=(x, 0, 0)), delay=delay)
        for seconds in (0, 1.01, 2.01):
            bag.add_image(seconds, delay=delay)
    path = bag.write_bag()
    with pytest.raises(UserError, match=r"jump back by 2\.0 s, 3\.000 s into the bag"):
        import_dataset(path)
    for options, expected_x in (({"end": 2.9}, 1), ({"start": 3}, 2)):
        assert {sample.observed.world_from_camera[0, 3] for sample in import_dataset(path, **options)} == {expected_x}
