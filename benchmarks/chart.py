"""Draws the chart of docs/benchmarks.md from the benchmark's JSON files."""

import argparse
import json
from pathlib import Path
from typing import Any

_NAMES, _BAR, _ROW, _TOP = 250, 420, 30, 48


def bars(raw: dict[str, Any]) -> list[tuple[str, float, bool]]:
    """Each path's name, its tokens a second, and whether it is Fovea's."""
    caption, compiled = raw["caption"], max(raw["compile"]["compiled"], key=lambda each: each["tokens_per_second"])
    paths = [
        ("transformers", caption["stock"], False),
        ("transformers, torch.compile", compiled, False),
        ("Fovea without Triton", caption["no_triton"], True),
        ("Fovea", caption["ours"], True),
    ]
    if lowbit := raw.get("lowbit"):
        paths += [(f"Fovea, {precision}", lowbit[precision]["decode"], True) for precision in ("int8", "int4")]
    return [(name, run["tokens_per_second"], ours) for name, run, ours in paths]


def drawing(gpu: str, rows: list[tuple[str, float, bool]]) -> str:
    width, height, most = _NAMES + _BAR + 60, _TOP + _ROW * len(rows) + 10, max(rate for _, rate, _ in rows)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" style="font: 14px sans-serif">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="12" y="26" font-weight="bold">Qwen3-VL-8B (random weights), tokens a second, {gpu}</text>',
    ]
    for index, (name, rate, ours) in enumerate(rows):
        top, length, colour = _TOP + _ROW * index, round(_BAR * rate / most), "#1f6fd0" if ours else "#98a2b3"
        lines += [
            f'<text x="12" y="{top + 15}">{name}</text>',
            f'<rect x="{_NAMES}" y="{top}" width="{length}" height="20" fill="{colour}"/>',
            f'<text x="{_NAMES + length + 6}" y="{top + 15}">{rate:.0f}</text>',
        ]
    return "\n".join([*lines, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="the caption and compile groups, and any lowbit")
    results = [json.loads(file.read_bytes()) for file in parser.parse_args().files]
    raw = {group: found for result in results for group, found in result["raw"].items()}
    target = Path(__file__).resolve().parents[1] / "docs" / "images" / "decoding.svg"
    target.write_text(drawing(results[0]["card"], bars(raw)), encoding="utf-8")


if __name__ == "__main__":
    main()
