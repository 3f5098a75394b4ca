"""Models larger than VRAM, through the real loader, with the rest of the GPU's memory held."""

import gc
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from batch_group import caption_images
from subject import CAPTION, GPU, MAIN_MODEL, answer, check, decoding, first_token

from fovea_vlm.engine.loading import streaming
from fovea_vlm.engine.loading.load import load_weights
from fovea_vlm.engine.loading.pinned import host_memory
from fovea_vlm.engine.vlm import Vlm
from workbench.ballast import all_but
from workbench.checkpoints import full_size_checkpoint
from workbench.checkpoints.architectures import RELEASES
from workbench.drawn_experts import drawing_experts, narrow_checkpoint
from workbench.offloading import expert_cache_of, expert_room_of, logits_of

_GIB, _RESERVE = 2**30, 600 << 20  # ComfyUI's, under Windows
_COMPARED = [replace(CAPTION, max_tokens=32)]


def pinned_bandwidth() -> float:
    (source, is_pinned), target, times = (
        host_memory(_GIB, pin=True),
        torch.empty(_GIB, dtype=torch.uint8, device=GPU),
        [],
    )
    assert is_pinned
    for _ in range(5):
        torch.cuda.synchronize()
        started = perf_counter()
        target.copy_(source)
        times.append(perf_counter() - started)
    return _GIB / median(times)


def loaded(folder: Path, capacity: int | None) -> tuple[Vlm, float]:
    gc.collect()
    started = perf_counter()
    with drawing_experts(streaming):
        weights = load_weights(folder, name=folder.name, precision="int4", device=GPU, capacity=capacity)
    weights.reserved_bytes = _RESERVE
    print(f"  Loaded in {perf_counter() - started:.0f} s: {weights.notes}", flush=True)
    return Vlm(weights, speculation="off"), perf_counter() - started


def fetched_a_token(vlm: Vlm, request: Any) -> tuple[dict[str, Any], float]:
    """An answer, and the bytes that each of its steps read from the host. The prompt's are left out."""
    weights, marks = vlm.weights, list[int]()
    layers = sum(each.nbytes for each in weights.host_weights if len(each.shape) == 2)

    def experts() -> int:
        return int(cache.fetched_bytes()) if (cache := expert_cache_of(weights)) else 0

    def note_first(*_: object) -> None:
        marks.append(marks[0] if marks else experts())

    found = answer(vlm, request, inspect=note_first)
    return found, layers + (experts() - marks[0]) / (request.max_tokens - 1)


def against_limit(vlm: Vlm, request: Any, known: dict[str, Any]) -> dict[str, Any]:
    answer(vlm, request)
    found, fetched = fetched_a_token(vlm, replace(request, seed=1))
    limit = 1 / (1 / known["fits"]["tokens_per_second"] + fetched / known["bandwidth"])
    share = found["tokens_per_second"] / limit
    return {"offloaded": found, "fetched_bytes": fetched, "limit": limit, "share_of_limit": share}


def against_fitting(folder: Path, gib: float, tokens: int) -> dict[str, Any]:
    request, (fits, _) = replace(CAPTION, max_tokens=tokens), loaded(folder, None)
    raw: dict[str, Any] = {"error": check(fits), "fits": decoding(fits, request), "bandwidth": pinned_bandwidth()}
    expected, _ = logits_of(fits, _COMPARED)
    del fits
    with all_but(int(gib * _GIB)):
        vlm, raw["load_seconds"] = loaded(folder, int(gib * _GIB) - _RESERVE)
        found, report = logits_of(vlm, _COMPARED)
        if not (vlm.weights.host_weights and report["graph"] and set(report["kernels"].values()) == {"triton"}):
            raise SystemExit(f"It was not offloaded, or fell back: {report}")
        if not torch.equal(found, expected):
            raise SystemExit(f"Its logits differ from those of the model that fits: {(found - expected).abs().max()}")
        raw |= against_limit(vlm, request, raw)
        raw["first_token"] = first_token(vlm, 3)["first_token"]
        if cache := expert_cache_of(vlm.weights):
            raw["expert_cache_gib"] = cache.nbytes / _GIB
            del cache
            raw["folder"] = caption_images(vlm, 16, tokens=32)
            vlm.weights.resident.clear()
            with expert_room_of(0):  # random weights choose the same experts again and again, and trained ones may not
                raw["smallest_cache"] = against_limit(vlm, replace(request, max_tokens=32), raw)
        del vlm
        gc.collect()
    return raw


def run() -> Iterator[dict[str, Any]]:
    with TemporaryDirectory() as folder:
        checkpoint = narrow_checkpoint(RELEASES["Qwen3-VL-30B-A3B"], Path(folder), GPU)
        raw = {"experts": against_fitting(checkpoint, 12, 256)}
    ratios = {"offload_share_of_limit": raw["experts"]["share_of_limit"]}
    yield ratios | {"raw": raw}
    raw["dense"] = against_fitting(full_size_checkpoint(MAIN_MODEL), 6, 64)
    yield ratios | {"dense_offload_share_of_limit": raw["dense"]["share_of_limit"], "raw": raw}
