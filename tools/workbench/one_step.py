"""Checks of the one step against transformers, for the CPU and for real GPUs alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from fovea_vlm.engine.decoder.layers import Decoder
from fovea_vlm.engine.decoder.state import DecodeState
from fovea_vlm.engine.request import Request, Turn
from fovea_vlm.engine.runtime import scheduler, sequence
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.patches.attention.patch import AttentionPatch

from .parity import logit_errors, noise, uneven_requests


@contextmanager
def small_chunks() -> Iterator[list[tuple[int, int]]]:
    """So that short prompts span several. Gives the number of answers and of chunks in each step."""
    steps, advance = [], DecodeState.advance

    def counting(state: DecodeState, drawn: Any, answers: Any, chunks: Any, attend: Any) -> None:
        steps.append((len(answers), len(chunks)))
        advance(state, drawn, answers, chunks, attend)

    with (
        patch.multiple(sequence, MOST_CHUNK_TOKENS=24, LEAST_REUSED=4, LEAST_TURNS=12),
        patch.object(scheduler, "STEP_TOKENS", 32),
        patch.object(DecodeState, "advance", counting),
    ):
        yield steps


def errors_in_chunks_and_mixed_steps(vlm: Vlm, sees: bool, tokens: int = 36) -> tuple[Tensor, dict[str, Any]]:
    requests = uneven_requests(sees, tokens)
    with small_chunks() as steps:
        errors, report = logit_errors(vlm, requests, batch_size=3)
    assert [len(row) for row in errors] == [request.max_tokens for request in requests]
    assert any(answers and chunks for answers, chunks in steps), "no step was mixed"
    assert sum(chunks for _, chunks in steps) > len(requests), "the prompts were not split"
    return torch.cat(errors), report


def errors_of_like_prompts(vlm: Vlm, sees: bool) -> Tensor:
    """Prompts of one length share calls of attention, and only their last tokens go through the last layers."""
    requests = [
        Request(f"{digit} cats. " * 5, [noise(96, 64, digit)] * sees, max_tokens=3, max_megapixels=0.05)
        for digit in range(4)
    ]
    with (
        patch.object(sequence, "MOST_CHUNK_TOKENS", 12),
        patch.object(AttentionPatch, "attend_prompt", autospec=True, side_effect=AttentionPatch.attend_prompt) as calls,
        patch.object(Decoder, "finish", autospec=True, side_effect=Decoder.finish) as ends,
    ):
        errors, _ = logit_errors(vlm, requests)
    assert max(len(call.args[2]) for call in calls.call_args_list) > 1, "no call took several rows"
    assert max(call.args[1].tokens for call in ends.call_args_list) == len(requests)
    return torch.cat(errors)


def errors_after_a_reused_prefix(vlm: Vlm, sees: bool) -> Tensor:
    """Also holds the logits after a hit against those after a miss, bit for bit."""
    first = Request(
        "Describe it in a short sentence. " * 2, [noise(96, 64, 7)] * sees, max_tokens=3, max_megapixels=0.05
    )
    later = replace(first, prompt="What is in it? " * 3, images=[], history=[Turn(first, "There is a red cat on it.")])
    vlm.weights.resident.clear()
    with small_chunks():
        (missed,), cold = logit_errors(vlm, [later], reuse=True)
        vlm.weights.resident.clear()
        list(vlm.generate(first))
        (partly,), warm = logit_errors(vlm, [later], reuse=True)
        (again,), warmer = logit_errors(vlm, [later], reuse=True)
    assert cold["reused_tokens"] == 0 < warm["reused_tokens"] < warmer["reused_tokens"]
    assert torch.equal(missed, partly) and torch.equal(missed, again)
    return again
