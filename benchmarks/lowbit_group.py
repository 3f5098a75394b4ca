"""fp8, int8 and int4 against our own bf16, and without Triton against bitsandbytes."""

import gc
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from batch_group import IMAGES, caption_images, warm_batch
from rivals import at_its_best, transformers_generate
from subject import CAPTION, GPU, MAIN_MODEL, build, check, decoding, first_token

from fovea_vlm.engine.vlm import Vlm
from workbench.ballast import all_but
from workbench.checkpoints import full_size, full_size_checkpoint
from workbench.hidden import triton_hidden
from workbench.load_peak import load_peak_gib

_RIVAL_TOKENS = 24


def few_answers(vlm: Vlm) -> dict[int, float]:
    """Milliseconds a step, by the number of answers that it advances."""
    times = {}
    for rows in (1, 2, 4, 8, 16):
        run = vlm.run([replace(CAPTION, images=(), seed=seed, max_tokens=64) for seed in range(rows)])
        times[rows] = 1000 * rows / run.report(list(run.in_order()))["tokens_per_second"]
    return times


def ours(precision: str) -> dict[str, Any]:
    vlm = build(precision=precision)
    found = {"error": check(vlm), "decode": decoding(vlm), "first_token": first_token(vlm, 3), "batch": warm_batch(vlm)}
    few_answers(vlm)
    found["step_ms"] = few_answers(vlm)
    if precision == "int4":
        vlm.weights.resident.clear()
        with all_but(12 * 2**30 - vlm.weights.nbytes):
            found["batch_12gib"] = caption_images(vlm, IMAGES)
    return found


def without_triton(precision: str) -> dict[str, Any]:
    with triton_hidden():
        vlm = build(precision=precision)
        return {"error": check(vlm, "torch"), "decode": decoding(vlm)}


def bitsandbytes_nf4() -> dict[str, Any]:
    """The swap that transformers makes while loading: every linear layer but the head."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    gc.collect()
    model, processor = full_size(MAIN_MODEL, GPU)
    for name, dense in list(model.model.named_modules()):
        if isinstance(dense, torch.nn.Linear):
            layer = Linear4bit(
                dense.in_features, dense.out_features, False, torch.bfloat16, False, "nf4", device="meta"
            )
            layer.weight = Params4bit(
                dense.weight.data, False, compress_statistics=False, quant_type="nf4", module=layer
            ).to(GPU)
            layer.bias = dense.bias
            model.model.set_submodule(name, layer)
    return at_its_best(
        partial(transformers_generate, model, processor, CAPTION.prompt, CAPTION.images), _RIVAL_TOKENS, _RIVAL_TOKENS
    )


def run() -> Iterator[dict[str, Any]]:
    raw = {precision: ours(precision) for precision in ("bf16", "fp8", "int8", "int4")}
    raw["int4_no_triton"] = without_triton("int4")
    rate = {name: each["decode"]["tokens_per_second"] for name, each in raw.items()}
    raw["nf4"] = bitsandbytes_nf4()
    slower_batch = max(raw[precision]["batch"]["seconds"] for precision in ("int8", "int4"))
    ratios = {
        "int8_vs_bf16": rate["int8"] / rate["bf16"],
        "int4_vs_bf16": rate["int4"] / rate["bf16"],
        "int4_no_triton_vs_nf4": rate["int4_no_triton"] / raw["nf4"]["tokens_per_second"],
        "fp8_folder_vs_bf16": raw["bf16"]["batch"]["seconds"] / raw["fp8"]["batch"]["seconds"],
        "folder_12gib_images_per_second": raw["int4"]["batch_12gib"]["images_per_second"],
        "lowbit_batch_vs_bf16": raw["bf16"]["batch"]["seconds"] / slower_batch,
    }
    yield ratios | {"raw": raw}  # writing and loading the checkpoints takes a while
    yield ratios | {
        "int4_peak_gib": load_peak_gib(full_size_checkpoint(MAIN_MODEL), "int4"),
        "int4_4b_peak_gib": load_peak_gib(full_size_checkpoint("Qwen3-VL-4B"), "int4"),
        "raw": raw,
    }
