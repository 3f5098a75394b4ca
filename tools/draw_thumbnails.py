"""Draws the thumbnail of each workflow in example_workflows/: what goes in, and what comes out."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

FOLDER = Path(__file__).resolve().parents[1] / "example_workflows"
SIDE, SAVED_SIDE = 800, 400  # drawn large, as Pillow does not smooth edges
INK, PAPER, CARD, ACCENT = "#f2f4f8", "#1c2430", "#2c3849", "#ffd60a"
Box = tuple[int, int, int, int]

# Each one's input, as a kind of drawing or as words, and the lines of its output.
THUMBNAILS = {
    "audio": ("wave", "A bell rings twice, and\nsomeone says hello."),
    "caption": ("image", "A red house on a green\nhill, under a low sun."),
    "caption_folder": ("images", "001.txt   002.txt\n003.txt   ..."),
    "compare_backends": ("bars", "Which attention is\nfastest on your GPU?"),
    "detect": ("box", "house: x, y,\nwidth, height"),
    "enhance_prompt": ('"a lighthouse"', "Prompts for Z-Image,\nFLUX.2, Wan, LTX, ..."),
    "json": ("image", '{"subject": "house",\n  "people": 0}'),
    "review_captions": ("images", "Read, search and\nedit the captions"),
    "rewrite_prompt": ('"a lighthouse"', "A white lighthouse above\nstorm waves, at dusk ..."),
    "several_images": ("pair", "In the second image,\nthe sun has moved."),
    "thinking_and_conversation": ('"Why?"  "And then?"', "It reasons, answers,\nand remembers."),
    "video": ("film", "The sun crosses the sky\nover a red house."),
    "wording": ("image", 'A photo of ...\nnever "this image"'),
}


def scene(draw: ImageDraw.ImageDraw, box: Box, sun: float = 0.8) -> None:
    left, top, right, bottom = box

    def at(*shares: float) -> list[float]:
        return [top + (bottom - top) * s if i % 2 else left + (right - left) * s for i, s in enumerate(shares)]

    draw.rectangle(box, "#8ecae6")
    draw.circle(at(sun, 0.24), (right - left) * 0.08, ACCENT)
    draw.polygon(at(0, 0.78, 0.35, 0.64, 1, 0.82, 1, 1, 0, 1), "#52a35c")
    draw.rectangle(at(0.24, 0.5, 0.46, 0.75), "#c8442f")
    draw.polygon(at(0.2, 0.5, 0.35, 0.3, 0.5, 0.5), "#54322b")


def draw_input(draw: ImageDraw.ImageDraw, kind: str) -> None:
    if kind in ("image", "box"):
        scene(draw, (160, 70, 640, 400))
        if kind == "box":
            draw.rectangle((246, 160, 410, 326), outline=ACCENT, width=9)
    elif kind == "pair":
        for left, sun in ((60, 0.15), (410, 0.85)):
            scene(draw, (left, 110, left + 330, 360), sun)
    elif kind == "film":
        draw.rectangle((40, 110, 760, 360), "black")
        for index in range(3):
            scene(draw, (55 + 235 * index, 155, 275 + 235 * index, 315), 0.15 + 0.35 * index)
        for left in range(58, 750, 44):
            for top in (123, 329):
                draw.rectangle((left, top, left + 22, top + 18), INK)
    elif kind == "images":
        for index in range(6):
            left, top = 60 + 232 * (index % 3), 70 + 172 * (index // 3)
            scene(draw, (left, top, left + 216, top + 156), 0.15 + 0.14 * index)
    elif kind == "bars":
        for index, length in enumerate((560, 420, 250)):
            draw.rectangle(
                (120, 100 + 100 * index, 120 + length, 170 + 100 * index), "#8ecae6" if index < 2 else ACCENT
            )
    elif kind == "wave":
        for index in range(21):
            height = 20 + index * index * 37 % 130
            draw.rounded_rectangle((112 + 28 * index, 235 - height, 128 + 28 * index, 235 + height), 8, "#8ecae6")
    else:
        draw.text((SIDE / 2, 250), kind, "#8ecae6", ImageFont.load_default(72), anchor="mm")


def thumbnail(kind: str, output: str) -> Image.Image:
    canvas = Image.new("RGB", (SIDE, SIDE), PAPER)
    draw = ImageDraw.Draw(canvas)
    draw_input(draw, kind)
    draw.polygon((365, 430, 435, 430, 400, 475), ACCENT)
    draw.rounded_rectangle((50, 505, 750, 730), 24, CARD)
    draw.multiline_text((SIDE / 2, 617), output, INK, ImageFont.load_default(56), anchor="mm", spacing=14)
    return canvas.resize((SAVED_SIDE, SAVED_SIDE), Image.Resampling.LANCZOS)


if __name__ == "__main__":
    for workflow in FOLDER.glob("*.json"):
        thumbnail(*THUMBNAILS[workflow.stem]).save(workflow.with_suffix(".jpg"), quality=88)
