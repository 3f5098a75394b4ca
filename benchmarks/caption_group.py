"""One image, one caption."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from reuse import known_system_prompt, long_prompt, second_question, swap
from rivals import at_its_best, transformers_generate, with_cudnn
from subject import BANNED, CAPTION, answer, build, check, decoding, first_token, limit, typical

from fovea_vlm.engine.vlm import Vlm
from workbench.hidden import triton_hidden

_ITEM = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "count": {"type": "integer", "maximum": 99, "minimum": 0},
    },
    "required": ["name", "count"],
    "additionalProperties": False,
}
_LONG_DOCUMENT = {"type": "array", "items": _ITEM, "minItems": 100}


def first_caption(vlm: Vlm) -> dict[str, Any]:
    """What the first caption of a process takes beyond a later one: kernels, libraries, self-checks and capture."""
    first, _, third = (answer(vlm, replace(CAPTION, max_tokens=16)) for _ in range(3))
    first_long, later_long = (answer(vlm, replace(CAPTION, max_tokens=48)) for _ in range(2))  # these compress
    waits = {"short": first["seconds"] - third["seconds"], "long": first_long["seconds"] - later_long["seconds"]}
    return waits | {"wait": sum(waits.values()), "seconds": first["report"]["seconds"]}


def run() -> dict[str, Any]:
    vlm = build()
    raw: dict[str, Any] = {}
    with TemporaryDirectory() as cache, patch.dict(os.environ, TRITON_CACHE_DIR=cache):
        raw["cold"] = first_caption(vlm)  # this group always comes first, so nothing is compiled in memory either
        again = subprocess.run(
            [sys.executable, Path(__file__).with_name("fresh.py"), "warm"], stdout=subprocess.PIPE, check=True
        )
        raw["warm"] = json.loads(again.stdout.splitlines()[-1])
    raw["error"] = check(vlm)
    vlm.weights.verdicts.clear()
    vlm.weights.resident.clear()  # so that the peak counts the parity check and the capture too
    torch.cuda.reset_peak_memory_stats()
    raw["ours"] = decoding(vlm, repeats=3)
    raw["peak_over_weights_gib"] = (torch.cuda.max_memory_allocated() - vlm.weights.nbytes) / 2**30
    raw["json"] = decoding(vlm, replace(CAPTION, json_schema=_LONG_DOCUMENT))
    raw["banned"] = decoding(vlm, replace(CAPTION, banned_phrases=BANNED))
    raw["ours_first_token"] = first_token(vlm)
    raw["second_question"], raw["known_system_prompt"] = second_question(vlm), known_system_prompt(vlm)
    raw["long_prompt"] = long_prompt(vlm)
    raw["limit"] = limit(vlm)

    rival = partial(transformers_generate, vlm.weights.model, vlm.weights.processor, CAPTION.prompt, CAPTION.images)
    raw["stock"] = at_its_best(rival, CAPTION.max_tokens)
    raw["stock_first_token"] = min(
        (with_cudnn(enabled, partial(typical, partial(rival, 2), "first_token", 7)) for enabled in (False, True)),
        key=lambda each: each["first_token"],
    )
    raw["swap"] = swap(vlm)
    del vlm, rival
    with triton_hidden():
        plain = build()
        check(plain, "torch")
        raw["no_triton"] = decoding(plain)

    ours, theirs = raw["ours"]["tokens_per_second"], raw["stock"]["tokens_per_second"]
    return {
        "decode_share_of_limit": ours / raw["limit"],
        "decode_vs_stock": ours / theirs,
        "decode_no_triton_vs_stock": raw["no_triton"]["tokens_per_second"] / theirs,
        "first_token_vs_stock": raw["stock_first_token"]["first_token"] / raw["ours_first_token"]["first_token"],
        "first_token_ms": 1000 * raw["ours_first_token"]["first_token"],
        "reask_first_token_ms": 1000 * raw["second_question"]["first_token"],
        "rewrite_first_token_ms": 1000 * raw["known_system_prompt"]["first_token"],
        "long_prompt_peak_gib": raw["long_prompt"]["peak_gib"],
        "swap_overhead_ms": 1000 * raw["swap"]["overhead"],
        "json_share_of_decode": raw["json"]["tokens_per_second"] / ours,
        "banned_share_of_decode": raw["banned"]["tokens_per_second"] / ours,
        "peak_over_weights_gib": raw["peak_over_weights_gib"],
        "cold_wait_seconds": raw["cold"]["wait"],
        "warm_wait_seconds": raw["warm"]["wait"],
        "raw": raw,
    }
