"""Draws boxes: as a mask, and as a labelled preview."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from PIL import Image, ImageDraw, ImageFont

from .detection import Box

_COLOURS = ("#ffd60a", "#4cc9f0", "#ff7096", "#80ed99", "#ff9f1c", "#c8b6ff")
# Pillow's own font has only Latin letters. It looks for these in the system's font folders.
_FONTS = (
    *("segoeui.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf", "Nirmala.ttc", "LeelawUI.ttf"),  # Windows
    "Arial Unicode.ttf",  # macOS
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc"),  # Linux
    *("NotoSansArabic-Regular.ttf", "NotoSansDevanagari-Regular.ttf", "NotoSansThai-Regular.ttf"),
)
_NO_SUCH_LETTER = "\U0010ffff"

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def mask(size: tuple[int, int], boxes: Sequence[Box]) -> Image.Image:
    """White inside any box, black elsewhere."""
    union = Image.new("L", size)
    for box in boxes:
        ImageDraw.Draw(union).rectangle(_corners(box), fill=255)
    return union


def preview(image: Image.Image, boxes: Sequence[Box]) -> Image.Image:
    """A label that no font on this machine can write is replaced by the box's number."""
    canvas = image.convert("RGB")
    draw = ImageDraw.Draw(canvas)
    size = max(12, max(canvas.size) // 50)
    labels = list(dict.fromkeys(box["label"] for box in boxes))
    for number, box in enumerate(boxes, 1):
        colour = _COLOURS[labels.index(box["label"]) % len(_COLOURS)]
        draw.rectangle(_corners(box), outline=colour, width=max(2, size // 7))
        label = " ".join(box["label"].split())
        font = _font_for(label, size) if label else None
        if font is None:
            label, font = f"#{number}", ImageFont.load_default(size)
        width, height = draw.textlength(label, font) + size / 2, size * 1.4
        left, top = max(0, min(box["x"], canvas.width - width)), max(0, box["y"] - height)
        draw.rectangle((left, top, left + width, top + height), fill=colour)
        draw.text((left + size / 4, top + height / 2), label, fill="black", font=font, anchor="lm")
    return canvas


def _corners(box: Box) -> tuple[int, int, int, int]:
    return box["x"], box["y"], box["x"] + box["width"] - 1, box["y"] + box["height"] - 1


def _font_for(text: str, size: int) -> Font | None:
    for name in (None, *_FONTS):
        if font := _font(name, size):
            blank = bytes(font.getmask(_NO_SUCH_LETTER))
            if all(bytes(font.getmask(letter)) != blank for letter in set(text) - {" "}):
                return font
    return None


@lru_cache(maxsize=64)
def _font(name: str | None, size: int) -> Font | None:
    with suppress(OSError):
        return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
    return None
