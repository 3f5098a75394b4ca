"""For the `caption` group: what a model saves when it is asked again, given a long prompt, or evicted."""

from dataclasses import replace
from itertools import count
from statistics import median
from time import perf_counter
from typing import Any

import torch
from subject import CAPTION, GPU, answer, typical

from fovea_vlm.engine.request import Clip, Request
from fovea_vlm.engine.runtime.sizing import capacity_for
from fovea_vlm.engine.vlm import Vlm
from workbench.parity import noise

_SYSTEM = "Write one short sentence with a red cat in it. " * 70


def after_a_prefix(vlm: Vlm, known: Request, least_reused: int) -> dict[str, Any]:
    """The first token of a new question, after one with the same images and system prompt."""
    numbers = count()

    def ask() -> dict[str, Any]:
        prompt = f"What is in the photo, and what colour is it? Answer {next(numbers):02}"
        return answer(vlm, replace(known, prompt=prompt, max_tokens=2), reuse=True)

    ask()
    found = typical(ask, "first_token", 7)
    if found["report"]["reused_tokens"] < least_reused:
        raise SystemExit(f"The prefix was not reused: {found['report']}")
    return found


def second_question(vlm: Vlm) -> dict[str, Any]:
    return after_a_prefix(vlm, CAPTION, 1024)


def known_system_prompt(vlm: Vlm) -> dict[str, Any]:
    tokenizer = vlm.weights.processor.tokenizer
    return after_a_prefix(vlm, Request(system_prompt=tokenizer.decode(tokenizer.encode(_SYSTEM * 2)[:1000])), 1000)


def long_prompt(vlm: Vlm) -> dict[str, Any]:
    """The peak beyond the weights and the KV cache. The features that are held count, and so does the prefix cache."""
    frames = [noise(1024, 512, seed) for seed in range(4)] * 31
    clip = Clip(
        [frame.rotate(index) for index, frame in enumerate(frames)], [index / 2 for index in range(len(frames))]
    )
    vlm.weights.resident.clear()
    torch.cuda.reset_peak_memory_stats()
    found = answer(
        vlm, Request("What happens?", video=clip, max_frames=124, max_megapixels=2, max_tokens=4), reuse=True
    )
    tokens = found["report"]["replies"][0]["prompt_tokens"]
    if tokens < 32_000:
        raise SystemExit(f"The video had only {tokens} tokens")
    cache = capacity_for(tokens + 4) * vlm.weights.cache_bytes_per_token
    return found | {"peak_gib": (torch.cuda.max_memory_allocated() - vlm.weights.nbytes - cache) / 2**30}


def swap(vlm: Vlm) -> dict[str, Any]:
    """Evict, come back, first token. `copy` is the time in which the bus moves that many pinned bytes."""
    turns = []
    for seed in range(4):
        request = replace(CAPTION, images=[noise(1024, 1024, 1000 + seed)], max_tokens=2)
        torch.cuda.synchronize()
        started = perf_counter()
        vlm.weights.offload()
        torch.cuda.empty_cache()  # as ComfyUI does
        evicted = perf_counter() - started
        if torch.cuda.memory_allocated() > 2**30:
            raise SystemExit("The weights were not evicted")
        found = answer(vlm, request, reuse=True)
        turns.append({"evict": evicted, "total": evicted + found["first_token"], "stages": found["report"]["seconds"]})
    host = torch.empty(2**30, dtype=torch.uint8, pin_memory=True)
    target, times = torch.empty_like(host, device=GPU), []
    for _ in range(5):
        torch.cuda.synchronize()
        started = perf_counter()
        target.copy_(host)
        times.append(perf_counter() - started)
    copy = min(times) * vlm.weights.nbytes / host.nbytes
    return {"turns": turns, "copy": copy, "overhead": median(turn["total"] for turn in turns[1:]) - copy}
