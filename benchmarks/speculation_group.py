"""What a check of drafts costs on the GPU, and what drafts gain there."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from drafts import check_over_step, trained, useless_against_plain
from rival_files import gguf_files
from speculation_replay import replayed_lookup
from subject import CAPTION, GPU, build, check

from fovea_vlm import load
from fovea_vlm.engine.vlm import Vlm


def costs(vlm: Vlm) -> dict[str, Any]:
    vlm.weights.model.generation_config.stop_loops = False  # random weights may repeat themselves
    found = {"error": check(vlm), "check_over_step": check_over_step(vlm, replace(CAPTION, max_tokens=128))}
    return found | ({"useless": useless_against_plain(vlm, CAPTION)} if vlm.weights.precision == "bf16" else {})


def run() -> Iterator[dict[str, Any]]:
    raw = {precision: costs(build(precision=precision)) for precision in ("bf16", "int4")}
    raw["replayed"] = replayed_lookup(GPU)
    ratios = {
        "useless_draft_vs_plain": raw["bf16"]["useless"]["ratio"],
        "replayed_lookup_vs_plain": raw["replayed"]["ratio"],
    }
    yield ratios | {"raw": raw}
    raw["Q4_K_M"] = costs(load(gguf_files("Q4_K_M")[0]))
    ratios["verify4_over_step"] = max(raw[name]["check_over_step"] for name in ("bf16", "int4", "Q4_K_M"))
    yield ratios | {"raw": raw}  # the rest needs a download
    raw["trained"] = trained("gpu:0", "bf16")
    yield ratios | {"lookup_vs_plain": raw["trained"]["lookup"]["ratio"], "raw": raw}
