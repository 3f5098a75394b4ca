"""What stays on a node after its run: the text, one line on how it ran, and warnings."""

import json
import logging
from collections.abc import Iterable
from typing import Any


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def summary_of(report: dict[str, Any]) -> str:
    """Such as "163 tok/s · vision rdna4_h72 · prefill sdpa"."""
    parts = [f"{report['tokens_per_second']:.0f} tok/s"] if report["tokens_per_second"] else []
    for phase in ("vision", "prefill"):
        if kernels := report["attention"][phase]:
            parts.append(f"{phase} {' + '.join(kernels)}")
    return " · ".join(parts)


def panel(texts: Iterable[str], summary: str, warnings: Iterable[str]) -> dict[str, list[str]]:
    """A node's `ui`, which web/panel.js shows. The warnings go to the log too, for those who use the API."""
    warnings = list(warnings)
    for warning in warnings:
        logging.warning("Fovea: %s", warning)
    return {"text": list(texts), "summary": [summary], "warnings": warnings}
