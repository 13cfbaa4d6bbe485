import shutil

import numpy as np
import pytest
from PIL import Image

from activepose.errors import UserError
from activepose.textures import compute_image_directory_digest, generate_textures
from activepose.textures.image_textures import sample_image_textures


def write_images(directory, red_values):
    directory.mkdir(parents=True, exist_ok=True)
    for red in red_values:
        Image.new("RGB", (12, 8), (red, 200, 100)).save(directory / f"{red}.png")


def sample_crops(directory, held_out=False):
    return sample_image_textures(np.random.default_rng(0), directory, held_out)


def get_red_values(directory, held_out):
    return {int(texture[0, 0, 0]) for texture in sample_crops(directory, held_out)}


def test_image_textures_are_a_third_to_a_half_of_bank(tmp_path):
    write_images(tmp_path / "bureau été" / "a", [7])
    textures = generate_textures(0, "train", tmp_path)
    assert 1 / 3 < (textures[:, ::32, ::32] == (7, 200, 100)).all(axis=(1, 2, 3)).mean() < 1 / 2


def test_about_a_fifth_is_held_out_and_split_is_stable_under_new_images(tmp_path):
    write_images(tmp_path, range(60))
    train = get_red_values(tmp_path, False)
    test = get_red_values(tmp_path, True)
    assert train | test == set(range(60))
    assert not train & test
    assert 4 <= len(test) <= 22
    write_images(tmp_path / "copies and more", range(100))
    assert get_red_values(tmp_path, True) & set(range(60)) == test
    assert get_red_values(tmp_path, False) & set(range(60)) == train


def test_single_image_is_always_in_training_split(tmp_path):
    for red in range(15):
        write_images(tmp_path / str(red), [red])
        assert sample_crops(tmp_path / str(red), held_out=True) == []
        assert get_red_values(tmp_path / str(red), False) == {red}


def test_decoded_image_count_is_limited_to_texture_count(tmp_path, monkeypatch):
    write_images(tmp_path, range(256))
    opened_paths = []
    original_open = Image.open
    monkeypatch.setattr(
        Image, "open", lambda path, **options: opened_paths.append(path) or original_open(path, **options)
    )
    assert len(sample_crops(tmp_path)) == len(opened_paths) < 150


@pytest.mark.parametrize(
    ("name", "image", "color"),
    [
        ("gray.PNG", Image.new("L", (9, 9), 90), (90, 90, 90)),
        ("uint16.png", Image.fromarray(np.full((9, 9), 90 * 257, np.uint16)), (90, 90, 90)),
        ("uint16.tiff", Image.fromarray(np.full((9, 9), 90 * 257, np.uint16)), (90, 90, 90)),
        ("transparent.png", Image.new("RGBA", (9, 9), (0, 0, 0, 0)), (255, 255, 255)),
        ("palette.png", Image.new("RGB", (9, 9), (255, 0, 0)).quantize(), (255, 0, 0)),
        ("printed.Jpeg", Image.new("CMYK", (9, 9), (0, 255, 255, 0)), (255, 0, 0)),
        ("写真.bmp", Image.new("RGB", (1, 1), (10, 20, 30)), (10, 20, 30)),
    ],
)
def test_color_is_preserved_for_every_image_mode(tmp_path, name, image, color):
    image.save(tmp_path / name)
    texture = sample_crops(tmp_path)[0]
    assert texture.shape == (256, 256, 3)
    assert texture.dtype == np.uint8
    assert np.allclose(texture, color, atol=2)


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # displayed rotated clockwise, so the stored left edge is the top
    Image.fromarray(np.tile(np.arange(256, dtype=np.uint8), (256, 1))).save(tmp_path / "phone.jpg", exif=exif)
    texture = sample_crops(tmp_path)[0].astype(int)
    assert (texture[-1] - texture[0]).min() > 60


def test_digest_depends_on_content_and_not_on_names(tmp_path):
    write_images(tmp_path / "original", range(3))
    copy_directory = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    (copy_directory / "0.png").rename(copy_directory / "z.PNG")
    (copy_directory / "._1.png").write_text("resource fork")
    (copy_directory / "notes.txt").write_text("not an image")
    (copy_directory / "loop").symlink_to(copy_directory)
    assert compute_image_directory_digest(copy_directory) == compute_image_directory_digest(tmp_path / "original")
    assert np.array_equal(sample_crops(copy_directory), sample_crops(tmp_path / "original"))
    Image.new("RGB", (12, 8)).save(copy_directory / "1.png")
    assert compute_image_directory_digest(copy_directory) != compute_image_directory_digest(tmp_path / "original")


def test_error_names_missing_or_empty_directory_or_corrupt_image(tmp_path):
    with pytest.raises(UserError, match="absent: no such directory"):
        generate_textures(0, "train", tmp_path / "absent")
    with pytest.raises(UserError, match="contains no images"):
        compute_image_directory_digest(tmp_path)
    (tmp_path / "corrupt.jpg").write_text("not an image")
    with pytest.raises(UserError, match=r"corrupt\.jpg cannot be read"):
        generate_textures(0, "train", tmp_path)
