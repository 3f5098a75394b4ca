"""Fovea as the benchmark runs it: the nodes' code path, checked before it is timed."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import count
from statistics import median
from time import perf_counter
from typing import Any

import torch

from fovea_vlm.engine.chat.answer import Answer
from fovea_vlm.engine.loading.weights import Weights
from fovea_vlm.engine.request import Request
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.kernels.dispatch import Kernels
from workbench.checkpoints import full_size
from workbench.in_memory import quantise_model
from workbench.parity import logit_errors, noise

GPU = torch.device("cuda", 0)
MAIN_MODEL = "Qwen3-VL-8B"
CAPTION = Request("Describe this picture in detail, as a caption for a data set.", [noise(1024, 1024)], max_tokens=256)
BANNED = (
    "this image, the image, this picture, the picture, appears to, seems to, likely, possibly, suggests, suggesting, "
    "overall, atmosphere, mood, stunning, a sense of, in the background, captures, showcases, evokes, it is"
).replace(", ", "\n")
_SEEDS = count(1)


def build(release: str = MAIN_MODEL, precision: str = "bf16", layers: int | None = None) -> Vlm:
    gc.collect()
    model, processor = full_size(release, GPU, layers=layers)
    if precision != "bf16":
        quantise_model(model, precision, Kernels(GPU))
    return Vlm(Weights(model, processor, name=release, precision=precision, device=GPU))


def check(vlm: Vlm, kernels: str = "triton", rows: int = 1) -> float:
    """The logits' error against transformers' forward. Only the graphed fast path on these kernels passes."""
    errors, report = logit_errors(vlm, [replace(CAPTION, max_tokens=8)] * rows)
    if (report["decoder"], report["graph"], set(report["kernels"].values())) != ("fast", True, {kernels}):
        raise SystemExit(f"{vlm.weights.name} fell back: {report}")
    # Both sides round in bf16 through every layer; unrelated logits would be about 1.4 apart.
    if not (error := float(torch.cat(errors).median())) < 0.1:
        raise SystemExit(f"{vlm.weights.name}'s logits are {error:.0%} off transformers' forward's")
    return error


def answer(vlm: Vlm, request: Request = CAPTION, reuse: bool = False, inspect: Any = None) -> dict[str, Any]:
    """One caption, timed from outside, with its text read ten times a second as the node does."""
    times: list[float] = []
    shown = [0.0, ""]

    def watch(_: int, so_far: Answer | None) -> None:
        if so_far:
            times.append(perf_counter())
            if int(times[-1] * 10) != shown[0]:
                shown[:] = int(times[-1] * 10), so_far.text

    torch.cuda.synchronize()
    started = perf_counter()
    run = vlm.run([request], watch=watch, reuse_features=reuse, inspect=inspect)
    report = run.report(list(run.in_order()))
    if len(times) != request.max_tokens:
        raise SystemExit(f"The answer ended after {len(times)} of {request.max_tokens} tokens")
    if report["speculation"]["accepted"]:
        print(f"  {vlm.weights.name} repeats itself, which drafts would turn into speed: speculation is now off")
        vlm.speculation = "off"
        return answer(vlm, request, reuse, inspect)
    return {
        "seconds": perf_counter() - started,
        "first_token": times[0] - started,
        "tokens_per_second": (len(times) - 1) / (times[-1] - times[0]),
        "report": report,
    }


def typical(measure: Callable[[], dict[str, Any]], key: str, repeats: int) -> dict[str, Any]:
    """The run in the middle by this key, after one that is thrown away."""
    runs = [measure() for _ in range(repeats + 1)][1:]
    return sorted(runs, key=lambda each: each[key])[repeats // 2]


def first_token(vlm: Vlm, repeats: int = 7) -> dict[str, Any]:
    """As the nodes run it, with the caches on, and so each time with an image that is new."""

    def once() -> dict[str, Any]:
        found = answer(vlm, replace(CAPTION, images=[noise(1024, 1024, next(_SEEDS))], max_tokens=2), reuse=True)
        if found["report"]["reused_tokens"] or found["report"]["reused_features"]:
            raise SystemExit("A new image was found in a cache")
        return found

    return typical(once, "first_token", repeats)


def decoding(vlm: Vlm, request: Request = CAPTION, repeats: int = 1) -> dict[str, Any]:
    return typical(lambda: answer(vlm, request), "tokens_per_second", repeats)


@cache
def copy_bandwidth() -> float:
    source = torch.rand(2**29, device=GPU)
    target, times = torch.empty_like(source), []
    for _ in range(12):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        target.copy_(source)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return 2 * source.nbytes / median(times)


def limit(vlm: Vlm) -> float:
    """Tokens a second, if a dense model's weights were read once a token at copy speed and nothing else took time."""
    model = vlm.weights.model
    layers = (weight for name, weight in model.get_decoder().named_parameters() if "embed_tokens" not in name)
    return float(copy_bandwidth() / (sum(weight.nbytes for weight in layers) + model.lm_head.weight.nbytes))
