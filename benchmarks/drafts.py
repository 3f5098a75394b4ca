"""What drafts gain and cost on trained SmolLM2-360M. It needs no GPU."""

import argparse
import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any
from unittest.mock import patch

from run import prepare
from speculation_texts import FREE_TEXT, TYPOS

MODEL, DRAFT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
_PAIRS = 3


def plain_tokens(vlm: Any, request: Any) -> list[int]:
    from workbench.drafting import tokens_of

    return tokens_of(type(vlm)(vlm.weights, speculation="off"), request)[0]


def against_plain(vlm: Any, request: Any, drafting: Callable[[], Any] = nullcontext) -> dict[str, Any]:
    """Whole answers in turns, after the prompt has entered the prefix cache."""
    from workbench.drafting import tokens_of

    expected, ratios, reports, same = plain_tokens(vlm, request), [], [], True
    with drafting():  # compiles and captures
        tokens_of(vlm, request)
    for _ in range(_PAIRS):
        started = perf_counter()
        plain_tokens(vlm, request)
        middle = perf_counter()
        with drafting():
            tokens, report = tokens_of(vlm, request)
        ratios.append((middle - started) / len(expected) * len(tokens) / (perf_counter() - middle))
        reports.append(report["speculation"])
        same &= tokens == expected
    if not all(each["drafted"] for each in reports):
        raise SystemExit(f"Nothing was drafted: {report}")
    return {"ratio": median(ratios), "ratios": ratios, "tokens": len(expected), "same_text": same, "drafts": reports}


def useless_against_plain(vlm: Any, request: Any) -> dict[str, Any]:
    from workbench.drafting import Scripted, drafting_with

    wrong = Scripted(plain_tokens(vlm, request), lambda _: True)
    if len(wrong.tokens) != request.max_tokens:
        raise SystemExit(f"The answer ended after {len(wrong.tokens)} of {request.max_tokens} tokens")
    return against_plain(vlm, request, lambda: drafting_with(wrong))


def check_over_step(vlm: Any, request: Any, drafted: int = 4) -> float:
    """A whole round with its draws, where every draft is right, over a plain step."""
    from fovea_vlm.engine.runtime.scheduler import Scheduler
    from workbench.drafting import Scripted, always_drafting, drafting_with, saying, tokens_of

    def typical_step(*lengths: int) -> float:
        began: list[float] = []
        step = Scheduler._step

        def timed(scheduler: Scheduler) -> None:
            began.append(perf_counter())
            step(scheduler)

        with (
            drafting_with(right),
            saying(right.tokens),
            always_drafting(*lengths),
            patch.object(Scheduler, "_step", timed),
        ):
            counts = tokens_of(vlm, request)[1]["speculation"]
        if lengths != (0,) and counts["accepted"] < request.max_tokens / 2:
            raise SystemExit(f"Too little was drafted: {counts}")
        return median(later - earlier for earlier, later in pairwise(began))

    right = Scripted(plain_tokens(vlm, request), lambda _: False)
    return typical_step(drafted) / typical_step(0)


def acceptance(vlm: Any, request: Any, method: str) -> dict[str, Any]:
    """With three tokens drafted wherever the drafter has any, whatever they cost."""
    from workbench.drafting import always_drafting, drafting_only, tokens_of

    with drafting_only(method), always_drafting(3):
        tokens, report = tokens_of(vlm, request)
    return {"tokens": len(tokens), "same_text": tokens == plain_tokens(vlm, request), **report["speculation"]}


def trained(device: str, precision: str) -> dict[str, Any]:
    from fovea_vlm import Request, load

    both = load(MODEL, device=device, precision=precision, draft_model=DRAFT_MODEL)
    vlm = type(both)(both.weights)
    typos = Request(TYPOS, sampling="greedy", max_tokens=512)
    free = replace(typos, prompt=FREE_TEXT, max_tokens=256)
    jobs = {"typos": typos, "free_greedy": free, "free_sampled": replace(free, sampling="custom", seed=1)}
    found: dict[str, Any] = {}
    for name, measure in {
        "lookup": lambda: against_plain(vlm, typos),
        "useless": lambda: useless_against_plain(vlm, replace(typos, max_tokens=256)),
        "check_over_step": lambda: check_over_step(vlm, replace(typos, max_tokens=128)),
        "draft_model": lambda: against_plain(both, free),
        "acceptance": lambda: {
            f"{method} {job}": acceptance(both, request, method)
            for method in ("lookup", "draft_model")
            for job, request in jobs.items()
        },
    }.items():
        found[name] = measure()
        print(name, json.dumps(found[name]), flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True, metavar="FILE")
    arguments = parser.parse_args()
    prepare()
    arguments.json.write_text(json.dumps(trained("cpu", "fp32"), indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
