"""Holds the fast decoder against transformers' own forward before it is trusted with an answer.

Each layer is given the input that transformers' layer had, and must give its output. Errors then cannot pile up with
depth, so one tight bound fits every model, and a mismatch names its layer.
"""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ...journal import Journal
from ...kernels.dispatch import Operation
from ...kernels.profiles.gpu import is_out_of_memory
from ...patches.attention.patch import Adapters, AttentionPatch
from ..decoder.layers import Decoder
from ..decoder.state import DecodeState
from ..decoder.step import HeadShape
from ..decoder.token_list import AnswerToken, Chunk
from ..loading.weights import Weights, tokenizer_of

_TEXT = (
    "A grey cat sleeps on the warm windowsill, while two small birds quarrel outside in the old apple tree "
    "by a red barn"
)
_TOKENS, _STEPS = 24, 4
_FARTHEST = 8192  # the tokens' positions are spread this far, since RoPE scaling acts on long distances
# The error allowed, as a share of what a layer adds to the stream. On SmolLM2 and SmolVLM, plain bf16 layers are
# up to 1.3% off fp32 (tests/engine/runtime/test_parity.py measures it). fp32 leaves room for TF32.
TOLERANCE = {torch.bfloat16: 0.04, torch.float16: 0.02, torch.float32: 0.004}


def mismatch(weights: Weights, decoder: Decoder, attend: Mapping[HeadShape, Operation]) -> str | None:
    try:
        if problem := _wrong_window(weights.model, decoder):
            return problem
        found = errors(weights, decoder, attend)
    except Exception as failure:  # such as a release of transformers that lays its layers out in another way
        if is_out_of_memory(failure):
            raise
        return f"it failed on this model ({type(failure).__name__}: {failure})"
    for place, error in enumerate(found):
        if not error <= TOLERANCE[weights.dtype]:
            where = f"layer {place}" if place < len(decoder.layers) else "output head"
            return f"its {where} differs from transformers' by {error:.1%}"
    return None


def _wrong_window(model: Any, decoder: Decoder) -> str | None:
    """No short text reaches a window's edge, and one key in a thousand would not show. So the numbers are compared."""
    kept = DynamicCache(config=model.config).layers
    for attention in decoder.attentions:
        if attention.window != (expected := getattr(kept[attention.cache], "sliding_window", None)):
            return f"its sliding window of {attention.window} tokens differs from transformers' of {expected}"
    return None


def _far_positions(model: Any, count: int) -> np.ndarray:
    """(3, count). Neighbours come in threes, so that near distances count too. Under M-RoPE each axis has its own."""
    reach, token = min(_FARTHEST, model.config.get_text_config().max_position_embeddings), np.arange(count)
    far = token // 3 * (3 * reach // count - 3) + token % 3
    has_axes = hasattr(model.get_decoder().rotary_emb, "mrope_section")
    return np.stack([far, far // 2, far // 3] if has_axes else [far] * 3)


def errors(weights: Weights, decoder: Decoder, attend: Mapping[HeadShape, Operation]) -> list[float]:
    """The error of each layer, then of the head."""
    model, device = weights.model, weights.device
    ids = torch.tensor([tokenizer_of(weights.processor).encode(_TEXT, add_special_tokens=False)[:_TOKENS]])
    # On SDPA the scores stay in fp32. Eager attention rounds them, which large Q and K biases make 13% wrong.
    patch, journal = AttentionPatch(model, weights.kernels, "sdpa", "same", False, Adapters()), Journal()
    positions = _far_positions(model, count := ids.shape[1])
    positions[:, -_STEPS:] = positions[0, -_STEPS:]  # an answer's token has one position
    with patch.applied(journal):
        streams, logits = reference_streams(model, ids.to(device), positions)

    state = DecodeState(decoder, weights.kernels, attend, rows=1, capacity=256, tokens=_TOKENS, reach=_FARTHEST)
    state.captures_prompts = False
    ours, our_logits = torch.empty_like(streams[1:]), torch.empty_like(logits)
    edges = [0, (count - _STEPS) // 2, *range(count - _STEPS, count + 1)]  # two chunks of a prompt, then an answer
    for start, stop in pairwise(edges):
        own, is_answer = slice(start, stop), start >= count - _STEPS
        answers = [AnswerToken(0, start, positions[0, start])] if is_answer else []
        chunks = [] if is_answer else [Chunk(0, start, ids[0, own].numpy(), positions[:, own])]
        step = state.begin_step(ids[0, own].to(device), answers, chunks, partial(patch.attend_prompt, journal))
        step.normalise(step.hidden, decoder.norms[0], "normed")
        for index, layer in enumerate(decoder.layers):
            layer(step, decoder.norms[index + 1])
            ours[index, own] = step.hidden
            step.normalise(step.hidden.copy_(streams[index + 1, own]), decoder.norms[index + 1], "normed")
        if is_answer:
            decoder.logits(weights.kernels, step.normed, our_logits[own])

    # A near tie may send one token to another expert, but a wrong formula is wrong at every token of a step.
    layers = share(ours, streams[1:], streams[:-1])
    # A text's first tokens have little to attend to, and a chunk's last ones have little to be kept from.
    parts = layers[:, 3 : edges[1] - 2], layers[:, edges[1] : edges[2] - 2], layers[:, -_STEPS:]
    head = share(our_logits[-_STEPS:], logits[-_STEPS:], 0 * logits[-_STEPS:])
    return [*torch.stack([part.amin(dim=1) for part in parts]).amax(dim=0).tolist(), float(head.min())]


def share(actual: Tensor, expected: Tensor, before: Tensor) -> Tensor:
    """The error, beyond the rounding of the stream itself, over the size of the change that was expected."""
    rounding = torch.finfo(actual.dtype).eps * expected.float().norm(dim=-1)
    error = (actual.float() - expected.float()).norm(dim=-1)
    return (error - rounding).clamp(min=0) / (expected.float() - before.float()).norm(dim=-1).clamp(min=1e-20)


def reference_streams(model: Any, ids: Tensor, positions: np.ndarray) -> tuple[Tensor, Tensor]:
    """The residual stream before the first layer and after each, (layers + 1, tokens, width), and the logits."""
    text = model.get_decoder()
    streams = [text.embed_tokens(ids)[0]]
    hooks = [layer.register_forward_hook(lambda _, __, out: streams.append(out[0].clone())) for layer in text.layers]
    axes = torch.from_numpy(positions).to(ids.device)[:, None]
    places = axes if hasattr(text.rotary_emb, "mrope_section") else axes[0]
    try:  # without a mask, transformers would take each jump for the start of another text
        logits = model(input_ids=ids, position_ids=places, attention_mask=torch.ones_like(ids)).logits[0]
    finally:
        for hook in hooks:
            hook.remove()
    return torch.stack(streams), logits
