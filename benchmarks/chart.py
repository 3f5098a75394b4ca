"""Draws the chart of docs/benchmarks.md from the benchmark's JSON file."""

import argparse
import json
from pathlib import Path
from typing import Any

_NAMES, _BAR, _ROW, _TOP = 250, 420, 30, 48
_ENGINES = {
    "core": "ComfyUI's Generate Text, bf16",
    "llama_cpp": "llama.cpp, F16",
    "fovea": "Fovea, bf16",
    "llama_cpp_q4_k_m": "llama.cpp, Q4_K_M",
    "fovea_q4_k_m": "Fovea, the same Q4_K_M",
}


def bars(rivals: dict[str, Any]) -> list[tuple[str, float, bool]]:
    """Each engine's name, its seconds for a caption with its best settings, and whether it is Fovea."""
    return [
        (name, min(time for work, time in rivals[key].items() if work.split()[0] == "caption"), "fovea" in key)
        for key, name in _ENGINES.items()
        if key in rivals
    ]


def drawing(gpu: str, rows: list[tuple[str, float, bool]]) -> str:
    width, height, most = _NAMES + _BAR + 60, _TOP + _ROW * len(rows) + 10, max(seconds for _, seconds, _ in rows)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" style="font: 14px sans-serif">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="12" y="26" font-weight="bold">Qwen3-VL-8B (random weights), seconds a caption, {gpu}</text>',
    ]
    for index, (name, seconds, ours) in enumerate(rows):
        top, length, colour = _TOP + _ROW * index, round(_BAR * seconds / most), "#1f6fd0" if ours else "#98a2b3"
        lines += [
            f'<text x="12" y="{top + 15}">{name}</text>',
            f'<rect x="{_NAMES}" y="{top}" width="{length}" height="20" fill="{colour}"/>',
            f'<text x="{_NAMES + length + 6}" y="{top + 15}">{seconds:.2f}</text>',
        ]
    return "\n".join([*lines, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="with the rivals group")
    results = json.loads(parser.parse_args().file.read_bytes())
    target = Path(__file__).resolve().parents[1] / "docs" / "images" / "caption.svg"
    target.write_text(drawing(results["card"], bars(results["raw"]["rivals"])), encoding="utf-8")


if __name__ == "__main__":
    main()
