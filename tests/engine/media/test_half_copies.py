"""A file that was half copied is refused, and a whole one that looks like it is not."""

import re
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFile
from skimage import data

from fovea_vlm.engine.media.images import as_rgb
from fovea_vlm.errors import FoveaError

CAT = Image.fromarray(data.chelsea()).resize((200, 140))
EXIF = Image.Exif()
EXIF[0x010E] = "a cat"
FORMATS = {
    "jpeg": ("JPEG", {}),
    "jpeg with restarts": ("JPEG", {"restart_marker_rows": 1}),
    "progressive jpeg": ("JPEG", {"progressive": True}),
    "png": ("PNG", {}),
    "webp": ("WEBP", {}),
    "webp with exif": ("WEBP", {"exif": EXIF}),
    "lossless webp": ("WEBP", {"lossless": True, "method": 1}),
    "avif": ("AVIF", {"speed": 10}),
    "gif": ("GIF", {}),
    "jp2": ("JPEG2000", {}),
    "tiff": ("TIFF", {}),
    "lzw tiff": ("TIFF", {"compression": "tiff_lzw"}),
    "bmp": ("BMP", {}),
    "tga": ("TGA", {}),
    "rle tga": ("TGA", {"rle": True}),
    "ppm": ("PPM", {}),
}


def encoded(image, name):
    kind, options = FORMATS[name]
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "copy").write_bytes(content)
        return as_rgb(tmp_path / "copy", **options)

    return read


def is_image_of(image, content):
    return np.array_equal(image, Image.open(BytesIO(content)).convert("RGB"))


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
@pytest.mark.parametrize("lenient", [False, True], ids=["as shipped", "where another pack made Pillow lenient"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_half_copied_file_is_refused(read, monkeypatch, name, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    whole = encoded(CAT, name)
    assert is_image_of(read(whole), whole)
    for cut in (int(len(whole) * share) for share in (0.083, 0.317, 0.5, 0.739, 0.946)):
        for content in (whole[:cut], whole[:cut].ljust(len(whole), b"\0")):
            with pytest.raises(FoveaError, match="copy cannot be read"):
                read(content)
    assert ImageFile.LOAD_TRUNCATED_IMAGES is lenient


@pytest.mark.parametrize("name", ["progressive jpeg", "jpeg with restarts"])
@pytest.mark.parametrize("enough_pixels", [0, 100])
def test_a_jpeg_that_ends_between_two_of_its_parts_is_refused(read, name, enough_pixels):
    whole = encoded(CAT, name)
    cuts = [found.start() for found in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", whole)]
    assert len(cuts) > 10
    for cut in cuts:
        with pytest.raises(FoveaError, match="cannot be read"):
            read(whole[:cut], enough_pixels=enough_pixels)


def test_the_end_of_a_thumbnail_is_not_the_end_of_its_jpeg(read):
    thumbnail, whole = encoded(CAT.resize((16, 16)), "jpeg"), encoded(CAT, "jpeg")
    whole = whole[:2] + b"\xff\xe5" + (len(thumbnail) + 2).to_bytes(2, "big") + thumbnail + whole[2:]
    assert is_image_of(read(whole), whole)
    with pytest.raises(FoveaError, match="truncated"):
        read(whole[:-900])


@pytest.mark.parametrize("name", ["jpeg", "jpeg with restarts", "progressive jpeg"])
@pytest.mark.parametrize("ending", [b"", bytes(999), b"\xff\xd9 a motion photo's video \xff\xda"], ids=range(3))
def test_a_whole_jpeg_with_an_odd_ending_is_read(read, name, ending):
    for image in (CAT, CAT.convert("L"), Image.new("RGB", (50, 50), (128, 128, 128))):
        whole = encoded(image, name)
        assert is_image_of(read(whole[:-2] + ending), whole)


@pytest.mark.parametrize("ending", [b"", bytes(12), b"\0\0\1\0tEXtworkflow\0half of it"], ids=range(3))
def test_a_png_that_has_all_its_pixels_is_read(read, ending):
    whole = encoded(CAT, "png")
    assert is_image_of(read(whole[:-12] + ending), whole)


@pytest.mark.parametrize("name", FORMATS)
def test_black_areas_and_padding_are_no_damage(read, name):
    boxed, disc = Image.new("RGB", (200, 400)), Image.new("RGB", (200, 200))
    boxed.paste(CAT, (0, 130))
    ImageDraw.Draw(disc).ellipse((0, 20, 200, 180), "white")
    for image in (boxed, boxed.rotate(1), disc, CAT.rotate(30, expand=True), Image.new("RGB", (640, 640))):
        whole = encoded(image, name)
        assert is_image_of(read(whole), whole)
    whole = encoded(CAT, name)
    assert is_image_of(read(whole + bytes(4096)), whole)
