import sys

import numpy as np
import pytest
import torch
from PIL import Image

from outsize.errors import DataError, UnsupportedError
from outsize.feed import Feed, ImageFolder

PIXELS = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)


@pytest.fixture
def save(tmp_path):
    def save(name, image=None, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (image or Image.fromarray(PIXELS)).save(tmp_path / name, **options)

    return save


def test_classes_and_files_are_sorted_and_clutter_is_passed_over(tmp_path, save):
    names = ["cat/10.PNG", "cat/9.JpEg", "cat/deep/1.bmp", "dog/é.webp"]
    for name in [*reversed(names), "cat/._9.png", ".cache/1.png", "__MACOSX/cat/1.png", "top.png"]:
        save(name)
    (tmp_path / "cat/Thumbs.db").touch()
    (tmp_path / "cat/deep/loop").symlink_to(tmp_path / "cat")
    images = ImageFolder(tmp_path)
    assert images.classes == ["cat", "dog"]
    assert [images.path(at) for at in range(len(images))] == [tmp_path / name for name in names]
    ((pixels, labels),) = Feed(images, 8, readers=1)
    assert labels.tolist() == images.targets.tolist() == [0, 0, 0, 1]
    assert torch.equal(pixels[0], torch.from_numpy(PIXELS).permute(2, 0, 1) / 255)

    listed = ImageFolder(tmp_path, lambda image: image.mode, mode="L", classes=["dog", "x", "cat"])
    assert listed[0] == ("L", 2)
    assert listed.fingerprint != images.fingerprint


@pytest.mark.filterwarnings("error")
def test_every_kind_of_pixel_becomes_upright_rgb(tmp_path, save):
    grey = PIXELS[..., 0]
    palette = Image.fromarray(grey % 2, "P")
    palette.putpalette([10, 20, 30, 40, 50, 60])
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    save("a/0.png", Image.fromarray(grey))
    save("a/1.png", Image.fromarray(grey.astype(np.uint16) * 257))
    save("a/2.pgm", Image.fromarray(grey.astype(np.int32) * 257))
    save("a/3.png", palette, transparency=b"\x80\xff")
    save("a/4.png", Image.fromarray(np.dstack([PIXELS, grey])))
    save("a/5.tif", Image.fromarray(PIXELS).convert("CMYK"))
    save("a/6.png", exif=exif)
    save("a/7.tif", exif=exif)
    coloured = np.array([[10, 20, 30], [40, 50, 60]])[grey % 2]
    turned = np.rot90(PIXELS, -1)
    expected = [*[np.dstack([grey] * 3)] * 3, coloured, PIXELS, PIXELS, turned, turned]
    for (found, _), pixels in zip(ImageFolder(tmp_path, np.asarray), expected, strict=True):
        np.testing.assert_array_equal(found, pixels)


@pytest.mark.parametrize(("kept", "cause"), [(0, "its format is unknown"), (-40, "truncated")])
def test_a_corrupt_image_is_named(tmp_path, save, kept, cause):
    save("a/good.jpg"), save("a/torn.jpg")
    (tmp_path / "a/torn.jpg").write_bytes((tmp_path / "a/good.jpg").read_bytes()[:kept])
    with pytest.raises(DataError, match=rf"sample 1: .*a/torn\.jpg cannot be read.*(?i:{cause})"):
        list(Feed(ImageFolder(tmp_path), 2))


def test_folders_that_would_mislead_are_refused(tmp_path, save, monkeypatch):
    with pytest.raises(DataError, match="absent cannot be listed: No such file"):
        ImageFolder(tmp_path / "absent")
    with pytest.raises(DataError, match="has no folders"):
        ImageFolder(tmp_path)
    save("a/1.tif", Image.fromarray(PIXELS[..., 0].astype(np.float32)))
    with pytest.raises(DataError, match="32-bit pixels"):
        ImageFolder(tmp_path)[0]
    with pytest.raises(DataError, match='"a", which is not among classes'):
        ImageFolder(tmp_path, classes=["b"])
    (tmp_path / "notes").mkdir()
    with pytest.raises(DataError, match=r"notes has no images.*count as a class"):
        ImageFolder(tmp_path)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(UnsupportedError, match=r'pip install pillow, .* "images" extra'):
        ImageFolder(tmp_path)
