"""Reads an image as a viewer shows it: upright, in sRGB, on white."""

import threading
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms

from ...errors import FoveaError
from ..request import Request
from . import jpeg, png
from .half_copies import check_ending, refuse_early_end
from .webp import is_webp, plain_webp

MAX_PIXELS = 256_000_000  # above a phone's 200 megapixels; in formats other than JPEG, Pillow stops at 178 million

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_loading = threading.Lock()  # an opened image may be shared by requests that are prepared on several threads


def as_rgb(image: Image.Image | Path | str, enough_pixels: int = 0) -> Image.Image:
    """The image in RGB; of an animation, the first frame. A given image is never changed.

    With `enough_pixels`, a JPEG file many times that size is decoded at a fraction of it, which is much faster.
    """
    if not isinstance(image, Image.Image | Path | str):
        raise FoveaError(f"An image must be a PIL image or a file's path, not {type(image).__name__}.")
    name = "The image" if isinstance(image, Image.Image) else f"The image {Path(image).name}"
    try:
        if isinstance(image, Image.Image):
            with _loading:
                _loaded(image)
            return _as_shown(image)
        return _as_shown(_decode(Path(image).read_bytes(), enough_pixels))
    except FileNotFoundError:
        raise FoveaError(f"There is no file {image}. Check the path.") from None
    except Image.DecompressionBombError as error:
        raise FoveaError(f"{name} is too large: scale it down. {error}") from error
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        raise FoveaError(f"{name} cannot be read: {error}. Replace it, or save it again as PNG or JPEG.") from error


def with_own_images(request: Request) -> Request:
    """With copies of its PIL images as they are now. A bad request is left to fail in its turn."""
    if isinstance(request, Request) and isinstance(request.images, list | tuple):
        with suppress(FoveaError):
            images = [as_rgb(each).copy() if isinstance(each, Image.Image) else each for each in request.images]
            return replace(request, images=images)
    return request


def _decode(data: bytes, enough_pixels: int) -> Image.Image:
    if data.startswith(jpeg.SIGNATURE):
        return jpeg.decode_jpeg(data, enough_pixels, _check_size)
    if data.startswith(png.SIGNATURE):
        return _decoded(png.plain_png(data))
    if is_webp(data):
        return _decoded(plain_webp(data))
    image = _decoded(data)
    check_ending(image, data, _decoded)
    return image


def _decoded(data: bytes) -> Image.Image:
    heic = data[4:12] in _HEIC_BRANDS
    if heic:
        with suppress(ImportError):
            import pillow_heif

            pillow_heif.register_heif_opener()
    Image.init()
    formats = [name for name in Image.ID if name != "EPS"]  # which Pillow hands to Ghostscript
    try:
        image = Image.open(BytesIO(data), formats=formats)
    except Image.UnidentifiedImageError:
        if heic:
            raise ValueError("it is HEIC, which Pillow reads only after `pip install pillow-heif`") from None
        raise ValueError("it is damaged, or in a format that Pillow does not know") from None
    refuse_early_end(image)
    return _loaded(image)


def _loaded(image: Image.Image) -> Image.Image:
    _check_size(image)
    image.load()
    return image


def _check_size(image: Image.Image) -> None:
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError(f"It has {image.width}x{image.height} pixels; the limit is {MAX_PIXELS:,}.")


def _as_shown(image: Image.Image) -> Image.Image:
    turn = None
    with suppress(Exception):  # viewers pass over broken EXIF data
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    shown = _in_srgb(_in_8_bits(image), image.info.get("icc_profile"))
    if image.has_transparency_data and not _is_deep(image):
        alpha = (image if "A" in image.getbands()[1:] else image.convert("RGBA")).getchannel("A")
        shown = Image.composite(shown, Image.new("RGB", image.size, "white"), alpha)
    if turn is not None:
        shown = shown.transpose(turn)
    if shown is not image:
        shown.info = {}  # or a second reading would turn it and convert it again
    return shown


def _is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys at 255, which turns a 16-bit scan white."""
    if not _is_deep(image):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    white = max(1.0 if image.mode == "F" else 65535.0, float(values.max()))
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.mode == "P":
        image = image.convert("RGBA")  # straight to RGB, Pillow warns about a palette's transparency
    plain = image if image.mode == mode else image.convert(mode)
    if profile and (transform := _to_srgb(profile, mode)):
        return transform.apply(plain)
    return plain if mode == "RGB" else plain.convert("RGB")


@lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):  # viewers pass over a profile that is broken or for other channels
        return None
