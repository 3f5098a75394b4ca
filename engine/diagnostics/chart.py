"""Draws the report of `compare_backends`: a row for each backend, and a panel of bars for each measure."""

from typing import Any

from PIL import Image, ImageDraw, ImageFont

# The report's key, the panel's title, which way is better, and how a value is written.
_PANELS = (
    ("vision_ms", "Vision, ms", "lower", "{:,.1f}"),
    ("prefill_ms", "Prefill, ms", "lower", "{:,.1f}"),
    ("tokens_per_second", "Decode, tokens/s", "higher", "{:,.1f}"),
    ("peak_vram_gib", "Peak VRAM, GiB", "lower", "{:.2f}"),
    ("error", "Relative logit error", "lower", "{:.1e}"),
)
_MARGIN, _NAMES, _PANEL, _BAR, _ROW, _TOP = 24, 150, 210, 130, 38, 140
_INK, _FAINT, _COLOUR, _BEST = "#1c2430", "#667085", "#9db4d1", "#1f6fd0"


def bar_chart(report: dict[str, Any]) -> Image.Image:
    results = report["backends"]
    width = 2 * _MARGIN + _NAMES + _PANEL * len(_PANELS)
    chart = Image.new("RGB", (width, _TOP + _ROW * len(results) + _MARGIN), "white")
    draw = ImageDraw.Draw(chart)

    def write(x: float, y: float, text: str, size: int = 16, colour: str = _INK) -> None:
        font, line = ImageFont.load_default(size), " ".join(text.split())[:300]
        while draw.textlength(line, font) > width - _MARGIN - x:
            line = line[:-4] + "..."
        draw.text((x, y), line, colour, font, anchor="lm")

    image = " x ".join(map(str, report["picture"]))
    write(_MARGIN, 32, f"{report['card']['name']}: {report['model']}", 22)
    write(_MARGIN, 62, f"{report['precision']}, a {image} image, errors against {report['reference']}", 14, _FAINT)
    rows = {name: _TOP + _ROW * index + _ROW / 2 for index, name in enumerate(results)}
    for name, y in rows.items():
        write(_MARGIN, y, name)
        if "not_run" in results[name]:
            write(_MARGIN + _NAMES, y, f"Not run: {results[name]['not_run']}", 14, _FAINT)
    for index, (key, title, better, style) in enumerate(_PANELS):
        x = _MARGIN + _NAMES + _PANEL * index
        values = {name: result[key] for name, result in results.items() if result.get(key) is not None}
        write(x, _TOP - 36, title)
        write(x, _TOP - 16, f"{better} is better" if values else "not measured here", 12, _FAINT)
        for name, value in values.items():
            end = x + _BAR * value / (max(values.values()) or 1)
            best = value == (min if better == "lower" else max)(values.values())
            draw.rectangle((x, rows[name] - 10, end, rows[name] + 10), _BEST if best else _COLOUR)
            write(end + 6, rows[name], style.format(value), 14)
    return chart
