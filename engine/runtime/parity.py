"""Holds the fast decoder against transformers' own forward before it is trusted with an answer.

Each layer is given the input that transformers' layer had, and must give its output. Errors then cannot pile up with
depth, so one tight bound fits every model, and a mismatch names its layer.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...journal import Journal
from ...kernels.dispatch import Operation
from ...patches.attention.patch import AttentionPatch
from ..decoder.layers import Decoder
from ..decoder.state import DecodeState
from ..decoder.step import HeadShape
from ..loading.weights import Weights, tokenizer_of
from .prefill import prefill

_TEXT = "A grey cat sleeps on the warm windowsill, while two small birds quarrel outside in the old apple tree"
_TOKENS, _STEPS = 24, 4
# The error allowed, as a share of what a layer adds to the stream. On SmolLM2 and SmolVLM, plain bf16 layers are
# up to 1.3% off fp32 (tests/engine/runtime/test_parity.py measures it). fp32 leaves room for TF32.
TOLERANCE = {torch.bfloat16: 0.04, torch.float16: 0.02, torch.float32: 0.004}


def mismatch(weights: Weights, decoder: Decoder, attend: Mapping[HeadShape, Operation]) -> str | None:
    try:
        found = errors(weights, decoder, attend)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # such as a release of transformers that lays its cache out in another way
        return f"it failed on this model ({type(failure).__name__}: {failure})"
    for place, error in enumerate(found):
        if not error <= TOLERANCE[weights.dtype]:
            where = f"layer {place}" if place < len(decoder.layers) else "output head"
            return f"its {where} differs from transformers' by {error:.1%}"
    return None


def errors(weights: Weights, decoder: Decoder, attend: Mapping[HeadShape, Operation]) -> list[float]:
    """The error of each layer, then of the head."""
    model, device = weights.model, weights.device
    ids = torch.tensor([tokenizer_of(weights.processor).encode(_TEXT, add_special_tokens=False)[:_TOKENS]])
    with AttentionPatch(model, weights.kernels, "eager", "same", False, weights.family.adapters).applied(Journal()):
        (start,) = prefill(model, [{"input_ids": ids[:, :-_STEPS]}], device)
        streams, logits = reference_streams(model, ids.to(device))

    state = DecodeState(decoder, weights.kernels, attend, rows=1, capacity=256)
    state.admit(0, start)
    ours = torch.empty_like(streams[1:, -_STEPS:])
    our_logits = torch.empty_like(logits[-_STEPS:])
    for turn in range(-_STEPS, 0):
        state.embed(ids[:, turn].to(device))
        step = state.begin_step(1)
        step.normalise(step.hidden, decoder.norms[0], "normed")
        for index, layer in enumerate(decoder.layers):
            layer(step, decoder.norms[index + 1])
            ours[index, turn] = step.hidden[0]
            step.normalise(step.hidden.copy_(streams[index + 1, turn]), decoder.norms[index + 1], "normed")
        our_logits[turn] = decoder.logits(step)[0]

    before, after = streams[:-1, -_STEPS:], streams[1:, -_STEPS:]
    found = torch.cat([share(ours, after, before), share(our_logits, logits[-_STEPS:], 0 * our_logits)[None]])
    # A near tie may send one token to another expert, but a wrong formula is wrong at every step.
    return found.amin(dim=1).tolist()


def share(actual: Tensor, expected: Tensor, before: Tensor) -> Tensor:
    """The error, beyond the rounding of the stream itself, over the size of the change that was expected."""
    rounding = torch.finfo(actual.dtype).eps * expected.float().norm(dim=-1)
    error = (actual.float() - expected.float()).norm(dim=-1)
    return (error - rounding).clamp(min=0) / (expected.float() - before.float()).norm(dim=-1).clamp(min=1e-20)


def reference_streams(model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The residual stream before the first layer and after each, (layers + 1, tokens, width), and the logits."""
    text = model.get_decoder()
    streams = [text.embed_tokens(ids)[0]]
    hooks = [layer.register_forward_hook(lambda _, __, out: streams.append(out[0].clone())) for layer in text.layers]
    try:
        logits = model(input_ids=ids).logits[0]
    finally:
        for hook in hooks:
            hook.remove()
    return torch.stack(streams), logits
