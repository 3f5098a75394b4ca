import struct
import sys
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from skimage import data

from fovea_vlm.engine.media.images import as_rgb
from fovea_vlm.errors import FoveaError


@pytest.fixture(scope="module")
def cat():
    return Image.fromarray(data.chelsea())


def distance(one, other):
    assert (one.mode, one.size) == ("RGB", other.size)
    return np.abs(np.asarray(one, float) - np.asarray(other.convert("RGB"), float)).mean()


def saved(image, path, **options):
    image.save(path, **options)
    return path


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "tif", "bmp", "gif", "jp2", "tga", "ppm"])
def test_formats(cat, tmp_path, suffix):
    assert distance(as_rgb(saved(cat, tmp_path / f"кошка é 猫.{suffix}")), cat) < 5


def test_the_content_decides_the_format_not_the_name(cat, tmp_path):
    assert distance(as_rgb(str(saved(cat, tmp_path / "download.jpg", format="WEBP"))), cat) < 5


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(cat, tmp_path, suffix, orientation):
    small = cat.resize((90, 60))
    small.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(small)
    path = saved(small, tmp_path / f"phone.{suffix}", exif=small.getexif())
    assert distance(as_rgb(path), upright) < 6
    assert distance(as_rgb(as_rgb(path)), upright) < 6
    with Image.open(path) as opened:
        assert distance(as_rgb(opened), upright) < 6
        assert distance(as_rgb(opened), upright) < 6


def test_broken_exif_and_profile_are_passed_over(cat, tmp_path):
    path = saved(cat, tmp_path / "a.jpg", exif=b"Exif\0\0nonsense", icc_profile=b"nonsense")
    assert distance(as_rgb(path), cat) < 5


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB", "L"])
def test_transparency_shows_white(tmp_path, mode):
    image = Image.new(mode, (2, 1))
    options = {}
    if mode.endswith("A"):
        image.putpixel((1, 0), (*[0] * (len(mode) - 1), 255))
    else:
        image.putpixel((0, 0), (9, 9, 9) if mode == "RGB" else 1)
        options = {"transparency": image.getpixel((0, 0))}
    if mode == "P":
        image.putpalette([0, 0, 0, 9, 9, 9])
    shown = as_rgb(saved(image, tmp_path / "logo.png", **options))
    assert np.asarray(shown).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize(("mode", "suffix"), [("CMYK", "jpg"), ("CMYK", "tif"), ("L", "jpg"), ("1", "tif")])
def test_print_and_scan_modes(cat, tmp_path, mode, suffix):
    image = cat.convert(mode)
    assert distance(as_rgb(saved(image, tmp_path / f"scan.{suffix}")), image) < 5


def test_lab_is_not_taken_for_transparent(cat, tmp_path):
    assert distance(as_rgb(saved(cat.convert("LAB"), tmp_path / "scan.tif")), cat) < 3


@pytest.mark.parametrize(("kind", "white", "suffix"), [("<u2", 65535, "png"), (">u2", 65535, "tif"), ("f4", 1, "tif")])
def test_deep_greys_keep_their_tones(tmp_path, kind, white, suffix):
    deep = Image.fromarray((data.camera() / 255 * white).astype(kind))
    assert distance(as_rgb(saved(deep, tmp_path / f"scan.{suffix}")), Image.fromarray(data.camera())) < 0.1


def test_a_colour_profile_is_applied_once(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    shown = as_rgb(saved(Image.new("RGB", (4, 4), (255, 0, 0)), tmp_path / "wide.png", icc_profile=swapped))
    assert distance(shown, Image.new("RGB", (4, 4), (0, 0, 255))) < 2
    assert as_rgb(shown) is shown


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_an_animation_gives_its_first_frame(tmp_path, suffix):
    red, blue = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    assert distance(as_rgb(saved(red, tmp_path / f"a.{suffix}", save_all=True, append_images=[blue])), red) < 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (b"<html>404</html>", "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "format that Pillow does not know"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "pip install pillow-heif"),
    ],
)
def test_unreadable_files_are_named(tmp_path, monkeypatch, content, message):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(FoveaError, match=f"bad.jpg.*{message}"):
        as_rgb(tmp_path / "bad.jpg")


def test_what_is_no_image(tmp_path):
    with pytest.raises(FoveaError, match="no file"):
        as_rgb(tmp_path / "gone.png")
    with pytest.raises(FoveaError, match="not ndarray"):
        as_rgb(np.zeros((4, 4, 3)))
    with pytest.raises(FoveaError, match="no pixels"):
        as_rgb(Image.new("RGB", (0, 4)))


def test_the_pixel_limit_is_read_from_the_header(tmp_path):
    jpeg, png = BytesIO(), BytesIO()
    Image.new("L", (17, 19)).save(jpeg, "JPEG")
    Image.new("L", (17, 19)).save(png, "PNG")
    header = b"IHDR" + struct.pack(">II", 20000, 20000) + png.getvalue()[24:29]
    for content in (
        jpeg.getvalue().replace(struct.pack(">HH", 19, 17), struct.pack(">HH", 20000, 20000)),
        png.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png.getvalue()[33:],
    ):
        (tmp_path / "vast").write_bytes(content)
        with pytest.raises(FoveaError, match=r"too large.*limit"):
            as_rgb(tmp_path / "vast")


def test_a_200_megapixel_photo_is_decoded_small(tmp_path):
    path = saved(Image.new("L", (16320, 12240), 200), tmp_path / "phone.jpg")
    assert distance(as_rgb(path, enough_pixels=2**20), Image.new("L", (2040, 1530), 200)) < 1


def test_a_jpeg_near_the_budget_is_decoded_whole(cat, tmp_path):
    assert as_rgb(saved(cat, tmp_path / "a.jpg"), enough_pixels=cat.width * cat.height // 4).size == cat.size


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


PACKED = zlib.compress(b"x" * 3_000_000)
LARGE_CHUNKS = {
    "zTXt": png_chunk(b"zTXt", b"workflow\0\0" + PACKED),
    "iTXt": png_chunk(b"iTXt", b"prompt\0\1\0\0\0" + PACKED),
    "tEXt": png_chunk(b"tEXt", b"workflow\0" + b"x" * 5000),
    "xmp": png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + PACKED),
    "iCCP": png_chunk(b"iCCP", b"printer\0\0" + PACKED),
    "many": png_chunk(b"tEXt", b"exif\0" + b"x" * 900) * 9,
}


@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize("chunk", LARGE_CHUNKS)
def test_large_text_in_a_png_is_passed_over(cat, tmp_path, monkeypatch, chunk, place):
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_MEMORY", 4000)  # in place of 64 MiB
    limit, small = PngImagePlugin.MAX_TEXT_CHUNK, cat.resize((60, 40))
    content = saved(small, tmp_path / "a.png").read_bytes()
    (tmp_path / "a.png").write_bytes(content[:place] + LARGE_CHUNKS[chunk] + content[place:])
    with pytest.raises(ValueError, match="MAX_TEXT"), Image.open(tmp_path / "a.png") as opened:
        opened.load()
    assert distance(as_rgb(tmp_path / "a.png"), small) == 0
    assert (limit, 4000) == (PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


def test_an_orientation_in_a_pngs_text_outlasts_a_large_workflow(cat, tmp_path):
    texts = PngImagePlugin.PngInfo()
    texts.add_text("workflow", "x" * 3_000_000, zip=True)
    texts.add_itxt("XML:com.adobe.xmp", '<rdf:Description tiff:Orientation="6"/>')
    assert distance(as_rgb(saved(cat, tmp_path / "a.png", pnginfo=texts)), cat.rotate(-90, expand=True)) == 0
