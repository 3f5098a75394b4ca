"""Draws the report of `compare_backends`: a row for each backend, and a panel of bars for each measure."""

from typing import Any

from PIL import Image, ImageDraw, ImageFont

from .standings import MEASURES, cells, leaders, values_of

_MARGIN, _NAMES, _PANEL, _BAR, _ROW, _TOP = 24, 150, 220, 120, 38, 140
_INK, _FAINT, _COLOUR, _TIED, _BEST = "#1c2430", "#667085", "#c3cedd", "#6f9fdb", "#1f6fd0"


def bar_chart(report: dict[str, Any]) -> Image.Image:
    results = report["backends"]
    width = 2 * _MARGIN + _NAMES + _PANEL * len(MEASURES)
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
    for index, measure in enumerate(MEASURES):
        x = _MARGIN + _NAMES + _PANEL * index
        values, ahead, figures = values_of(results, measure), leaders(results, measure), cells(results, measure)
        write(x, _TOP - 36, measure.title)
        write(x, _TOP - 16, f"{measure.better} is better" if values else "not measured here", 12, _FAINT)
        for name, value in values.items():
            end = x + _BAR * value / (max(values.values()) or 1)
            colour = _COLOUR if name not in ahead else _BEST if len(ahead) == 1 else _TIED
            draw.rectangle((x, rows[name] - 10, end, rows[name] + 10), colour)
            write(end + 6, rows[name], figures[name], 14)
    return chart
