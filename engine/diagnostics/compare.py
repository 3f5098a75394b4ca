"""Times every attention backend on the user's own GPU, model and image."""

from contextlib import closing
from functools import partial
from statistics import median
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from ...errors import FoveaError
from ...kernels.profiles.gpu import describe, is_out_of_memory
from ...patches.attention.names import CHOICES
from ...patches.attention.priority import cannot_run
from ..request import Request
from ..runtime.context import Watch
from ..vlm import Vlm
from .machine import machine_facts

_TOKENS = 32
_TIMED_RUNS, _TIMED_RUNS_ON_CPU = 5, 2


def compare_backends(vlm: Vlm, image: Image, watch: Watch | None = None) -> dict[str, Any]:
    """`watch` is told the backend's number in place of the request's, from 0 to 5."""
    weights = vlm.weights
    request = Request("Describe this picture in detail.", images=[image], max_tokens=_TOKENS, sampling="greedy")
    results: dict[str, dict[str, Any]] = {}
    logits: dict[str, Tensor] = {}
    errors = []
    for number, choice in enumerate(CHOICES):
        if reason := cannot_run(choice, describe(weights.device), weights.kernels.missing, weights.dtype):
            results[choice] = {"not_run": reason}
            continue
        candidate = Vlm(weights, attention=choice, decoder=vlm.decoder, speculation="off")
        try:
            results[choice] = _measure(
                candidate, request, watch and partial(lambda n, _, answer: watch(n, answer), number)
            )
            logits[choice] = candidate.prompt_logits(request).cpu()
        except (FoveaError, RuntimeError, MemoryError) as error:
            if not (isinstance(error, FoveaError) or is_out_of_memory(error)):
                raise
            results[choice] = {"not_run": str(error)}
            errors.append(str(error))
        finally:
            weights.resident.clear()  # its graphs and caches would count towards the next one's memory
    if not logits:
        raise FoveaError(errors[0])
    # SDPA keeps its scores in fp32. Eager attention rounds them, which large Q and K biases make 13% wrong.
    reference = "sdpa" if "sdpa" in logits else next(iter(logits))
    for choice, found in logits.items():
        results[choice]["error"] = float((found - logits[reference]).norm() / logits[reference].norm())
    return {
        "model": weights.name,
        "precision": weights.precision,
        "picture": list(image.size),
        **machine_facts(weights.device),
        "reference": reference,
        "backends": results,
    }


def _measure(vlm: Vlm, request: Request, watch: Watch | None) -> dict[str, Any]:
    device = vlm.weights.device
    on_gpu = device.type == "cuda"
    vlm.weights.resident.clear()
    _report(vlm, request, watch)  # compiles, checks and captures
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    reports = [_report(vlm, request, watch) for _ in range(_TIMED_RUNS if on_gpu else _TIMED_RUNS_ON_CPU)]
    last = reports[-1]
    timings = {
        "vision_ms": [1000 * report["seconds"]["vision"] for report in reports],
        "prefill_ms": [1000 * report["seconds"]["prefill"] for report in reports],
        "tokens_per_second": [report["tokens_per_second"] for report in reports],
    }
    return {
        **{key: median(values) for key, values in timings.items()},
        "ranges": {key: [min(values), max(values)] for key, values in timings.items()},
        "peak_vram_gib": torch.cuda.max_memory_allocated(device) / 2**30 if on_gpu else None,
        "prompt_tokens": last["replies"][0]["prompt_tokens"],
        "tokens": last["replies"][0]["tokens"],
        **{key: last[key] for key in ("decoder", "attention", "notes")},
    }


def _report(vlm: Vlm, request: Request, watch: Watch | None) -> dict[str, Any]:
    with closing(vlm.run([request], watch=watch, reuse_features=False)) as run:
        return run.report(list(run.in_order()))
