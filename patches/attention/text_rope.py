"""Fused RoPE for the text layers: one launch in place of ten, with the same bits."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from ...kernels.dispatch import Kernels
from ...kernels.reference.rope import qk_rope
from ..override import Override

_ORIGINAL = "apply_rotary_pos_emb"


def text_forwards(model: Any, kernels: Kernels) -> list[Override]:
    """RoPE sits in the middle of each layer's forward, so a private copy of that function is given ours to call."""
    layers = [module for module in model.get_decoder().modules() if hasattr(module, "q_proj")]
    copies = {}
    for layer_class in {type(layer) for layer in layers}:
        forward = inspect.unwrap(layer_class.forward)
        if _ORIGINAL in forward.__code__.co_names and _turns_as_ours(forward.__globals__[_ORIGINAL]):
            names = forward.__globals__ | {_ORIGINAL: partial(_rotate, kernels)}
            copies[layer_class] = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    return [(layer, "forward", MethodType(copies[type(layer)], layer)) for layer in layers if type(layer) in copies]


def _rotate(run: Callable[..., None], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """q (B, H, S, D) and k (B, Hkv, S, D); cos and sin (B or 1, S, R)."""
    q, k = q.transpose(1, 2), k.transpose(1, 2)
    if len(cos) != len(q):
        cos, sin = cos.expand(len(q), -1, -1), sin.expand(len(q), -1, -1)
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    rows = [tensor.flatten(0, 1) for tensor in (q, k, cos, sin, q_out, k_out)]
    run(qk_rope, *rows[:4], "half", "each", *rows[4:])
    return q_out.transpose(1, 2), k_out.transpose(1, 2)


def _turns_as_ours(original: Callable[..., tuple[Tensor, Tensor]]) -> bool:
    """A release of transformers that changes the formula keeps its own."""
    values = torch.arange(4 * 2 * 3 * 8, dtype=torch.float32, device="cpu").sin().bfloat16()
    q, k, cos, sin = values.view(4, 1, 2, 3, 8)
    arguments = (q, k, cos[:, 0], sin[:, 0])
    ours = _rotate(lambda reference, *rest: reference(*rest), *arguments)
    return all(map(torch.equal, ours, original(*arguments)))
