"""What stays on a node after its run: the text, one line on how it ran, and warnings."""

import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from ..engine.request import Reply
from ..printable import printable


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
        logging.warning("Fovea: %s", printable(warning))
    return {"text": list(texts), "summary": [summary], "warnings": warnings}


def answers_panel(
    replies: Sequence[Reply], reports: Sequence[dict[str, Any]], *more: str, cure: str = "Raise max_tokens."
) -> dict[str, list[str]]:
    """`cure` is for a truncated answer. The `marks` say what is wrong with each answer, if anything."""
    marks = ["truncated" if reply.finish_reason == "length" else "" if reply.text else "empty" for reply in replies]
    advice = {
        "truncated": f"truncated at the token limit. {cure}",
        "empty": "empty. Ask in other words, or try another seed.",
    }
    warnings = [f"{_which(marks, mark)} {words}" for mark, words in advice.items() if mark in marks]
    warnings += [*more, *(note for report in reports for note in report["notes"])]
    return panel([reply.text for reply in replies], summary_of(reports[-1]), warnings) | {"marks": marks}


def _which(marks: list[str], wanted: str) -> str:
    if len(marks) == 1:
        return "The answer was"
    numbers = [str(number) for number, mark in enumerate(marks, 1) if mark == wanted]
    if len(numbers) == 1:
        return f"Answer {numbers[0]} of {len(marks)} was"
    return f"{len(numbers)} of {len(marks)} answers were"
