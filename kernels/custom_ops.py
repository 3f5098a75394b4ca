"""`torch.ops.fovea.qk_rope` and `torch.ops.fovea.attention`, for other packs. See docs/custom-ops.md."""

import math
import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..errors import FoveaError
from .dispatch import Kernels
from .profiles.attention_tiles import HEAD_DIMS, fmha_profile, unsupported
from .profiles.gpu import describe, triton_problem
from .reference import attention as attention_reference
from .reference import rope as rope_reference
from .reference.attention import Mask
from .samples import makers
from .self_check import self_check

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_SCHEMAS = {
    "qk_rope": (
        '(Tensor q, Tensor k, Tensor cos, Tensor sin, str pairing="half", str rounding="once") -> (Tensor, Tensor)'
    ),
    "attention": (
        '(Tensor q, Tensor k, Tensor v, float? scale=None, str causal="none", int? window=None, '
        "Tensor? spans=None, Tensor? keys=None, Tensor? sinks=None) -> Tensor"
    ),
}
_kernels = cache(Kernels)


def register() -> None:
    """Does nothing the second time, even for a second copy of the pack."""
    for name, run, fake in (("qk_rope", _qk_rope, _empty_qk_rope), ("attention", _attention, _empty_attention)):
        if not hasattr(torch.ops.fovea, name):
            torch.library.custom_op(f"fovea::{name}", run, mutates_args=(), schema=_SCHEMAS[name]).register_fake(fake)


def _require(condition: bool, need: str, *given: Any) -> None:
    if not condition:
        shown = (f"{x.dtype} {tuple(x.shape)} on {x.device}" if isinstance(x, Tensor) else repr(x) for x in given)
        raise FoveaError(f"This Fovea op needs {need}; it was given {', '.join(shown)}.")


def _warn_of_torch(device: torch.device, reason: str) -> None:
    if device.type == "cuda":
        warnings.warn(f"A Fovea op ran on plain torch: {reason}", RuntimeWarning, stacklevel=2)


def _empty_qk_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, pairing: str = "half", rounding: str = "once"
) -> tuple[Tensor, Tensor]:
    """Checks the arguments and makes the outputs, for real and for fake tensors."""
    _require(pairing in ("half", "interleaved"), 'pairing "half" or "interleaved"', pairing)
    _require(rounding in ("once", "each"), 'rounding "once" or "each"', rounding)
    _require(q.device == k.device == cos.device == sin.device, "all tensors on one device", q, k, cos, sin)
    _require(q.dtype == k.dtype and q.dtype in _FLOATS, "q and k of one type: fp16, bf16 or fp32", q, k)
    _require(cos.dtype == sin.dtype and cos.dtype in _FLOATS, "cos and sin of one type: fp16, bf16 or fp32", cos, sin)
    alike = q.ndim == k.ndim and q.ndim in (3, 4) and q.shape[:-2] == k.shape[:-2] and q.shape[-1] == k.shape[-1]
    _require(alike, "q and k as ([batch,] tokens, heads, dim), differing only in heads", q, k)
    fitting = cos.shape == sin.shape and cos.shape[:-1] in (q.shape[:-2], q.shape[-3:-2], (1, *q.shape[1:-2]))
    _require(fitting, "cos and sin as ([batch,] tokens, width)", q, cos, sin)
    _require(0 < cos.shape[-1] <= q.shape[-1] and cos.shape[-1] % 2 == 0, "an even width, at most dim", q, cos)
    return q.new_empty(q.shape), k.new_empty(k.shape)


def _qk_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, pairing: Any = "half", rounding: Any = "once"
) -> tuple[Tensor, Tensor]:
    outputs = _empty_qk_rope(q, k, cos, sin, pairing, rounding)
    if math.prod(q.shape[:-2]):
        kernels = _kernels(q.device)
        cos, sin = (table.expand(*q.shape[:-2], -1).flatten(0, -2) for table in (cos, sin))
        q, k, q_out, k_out = (x.flatten(0, -3) for x in (q, k, *outputs))
        with torch.cuda.device_of(q):
            kernels(rope_reference.qk_rope, q, k, cos, sin, pairing, rounding, q_out, k_out)
        if reason := kernels.missing or " ".join(kernels.problems):
            _warn_of_torch(q.device, reason)
    return outputs


def _attention_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    causal: Any = "none",
    window: int | None = None,
    spans: Tensor | None = None,
    keys: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, float, Mask, Tensor | None]:
    """Checks the arguments, and gives them as the kernel takes them."""
    tensors = [x for x in (q, k, v, spans, keys, sinks) if x is not None]
    _require(all(x.device == q.device for x in tensors), "all tensors on one device", *tensors)
    _require(q.dtype == k.dtype == v.dtype and q.dtype in _FLOATS[:2], "q, k and v all in fp16 or all in bf16", q, k, v)
    alike = q.ndim == k.ndim == 4 and k.shape == v.shape and q.shape[::3] == k.shape[::3]
    _require(alike, "q as (batch, heads, queries, dim), and k and v as (batch, kv_heads, keys, dim)", q, k, v)
    batch, heads, queries, dim = q.shape
    _require(k.shape[1] > 0 and heads % k.shape[1] == 0, "heads to be a multiple of kv_heads", q, k)
    _require(k.shape[2] > 0, "at least one key", k)
    _require(dim in HEAD_DIMS, f"a head dim among {HEAD_DIMS}", q)
    _require(scale is None or 0 < scale < math.inf, "a positive scale", scale)
    _require(causal in ("none", "top_left", "bottom_right"), 'causal "none", "top_left" or "bottom_right"', causal)
    _require(window is None or window > 0, "a positive window", window)
    if spans is not None:
        _require(causal == "none" and window is None, "spans in place of causal and window, not beside", causal, window)
        _require(
            spans.dtype == torch.int32 and spans.shape == (batch, queries, 2), "int32 spans (batch, queries, 2)", spans
        )
    if keys is not None:
        _require(keys.dtype == torch.bool and keys.shape == (batch, k.shape[2]), "bool keys (batch, keys)", keys)
    if sinks is not None:
        _require(sinks.dtype in _FLOATS and sinks.shape == (heads,), "sinks (heads,) in fp16, bf16 or fp32", sinks)
    return q, k, v, scale or dim**-0.5, Mask(causal, window, spans, keys), sinks


def _empty_attention(*arguments: Any, **keywords: Any) -> Tensor:
    q = _attention_call(*arguments, **keywords)[0]
    return q.new_empty(q.transpose(1, 2).shape)


def _attention(*arguments: Any, **keywords: Any) -> Tensor:
    q, k, _, _, mask, sinks = call = _attention_call(*arguments, **keywords)
    if not q.numel():
        return _empty_attention(*arguments, **keywords)
    gpu, dim = describe(q.device), q.shape[3]
    variant = q.device, q.dtype, (q.shape[1], k.shape[1], dim), mask.keys is not None, getattr(sinks, "dtype", None)
    with torch.cuda.device_of(q):
        if reason := triton_problem(q.device) or unsupported(gpu, q.dtype, dim) or _attention_problem(*variant):
            _warn_of_torch(q.device, reason)
            return attention_reference.attention(*call, fmha_profile(gpu))
        from .triton.attention import attention

        return attention(*call, fmha_profile(gpu))


@cache
def _attention_problem(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], holes: bool, sinks: torch.dtype | None
) -> str | None:
    """Tries one compiled variant against its reference implementation."""
    from .triton.attention import attention

    (heads, kv_heads, dim), (random, _) = shape, makers(device, dtype)
    q, k, v = (random(2, count, 149, dim) for count in (heads, kv_heads, kv_heads))
    mask = Mask("top_left", keys=k[:, 0, :, 0] > -1 if holes else None)
    call = q, k, v, dim**-0.5, mask, None if sinks is None else q[0, :, 0, 0].to(sinks), fmha_profile(describe(device))
    problem = self_check(attention, attention_reference.attention, *call, tolerance=0.01)
    return problem and f"the attention kernel failed its self-check ({problem})"
