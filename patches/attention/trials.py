"""The small made-up calls, of the same kind as the real ones, on which a backend is self-checked."""

import torch
from torch import Tensor

from ...kernels.dispatch import Operation
from ...kernels.reference.attention import attend
from ...kernels.reference.decode_attention import decode_attention, scratch_for
from ...kernels.samples import makers
from ...kernels.self_check import self_check
from .contract import AttentionCall, Backend, Operands
from .masks import ADDITIVE, CAUSAL, DENSE, OPEN, MaskKind, PackedSight, Sight, causal_mask, examine

# Relative to the result's norm: about four times what rounding to the type costs a right kernel.
_ROUNDING = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 2e-3}


def check_backend(
    backend: Backend, call: AttentionCall, device: torch.device, like: Operands | None = None
) -> str | None:
    """What is wrong with the backend, or None. Only the batch, the lengths and the values differ from `like`'s."""
    if backend.tolerance is None:
        return None
    operands, seen = _sample(call, device, like)

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = backend.run(call._replace(long=False), operands._replace(q=q, k=k, v=v))
        if not (torch.equal(k, operands.k) and torch.equal(v, operands.v)):
            raise ValueError("it overwrote K or V")
        return result

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, operands.scale, seen[:, 0], operands.sinks).transpose(1, 2)

    return self_check(kernel, reference, *operands[:3], tolerance=_ROUNDING[call.dtype] + backend.tolerance)


def check_step(step: Operation, call: AttentionCall, device: torch.device) -> str | None:
    """The same for the fast decoder's attention, with a short row and a row that has wrapped round its cache."""
    random, _ = makers(device, call.dtype)
    q = random(2, call.heads, call.head_dim)
    k, v = random(2, 2, call.kv_heads, 320, call.head_dim)
    lengths = torch.tensor([37, 400], dtype=torch.int32, device=device)
    arguments = (q, k, v, lengths, call.head_dim**-0.5, None, scratch_for(2, call.heads, call.head_dim, device))
    return self_check(
        step, decode_attention, *arguments, torch.full_like(q, torch.nan), tolerance=_ROUNDING[call.dtype]
    )


def _sample(call: AttentionCall, device: torch.device, like: Operands | None) -> tuple[Operands, Tensor]:
    """Operands that span more than one tile, and their boolean (B, 1, Q, K) mask."""
    batch = 1 if call.mask == "packed" else 2
    keys = 256 if call.whole_tiles else 149
    queries = 1 if call.one_query else keys if call.square else 23
    random, _ = makers(device, call.dtype)

    def tensor(index: int, heads: int, tokens: int) -> Tensor:
        shape = (batch, heads, tokens, call.head_dim)
        real = like[index] if like else None
        if not isinstance(real, Tensor) or real.stride(1) > real.stride(2):
            return random(*shape)
        row = max(real.stride(2), heads * real.stride(1))
        return random(batch * tokens * row).as_strided(shape, (tokens * row, real.stride(1), row, 1))

    q, k, v = tensor(0, call.heads, queries), tensor(1, call.kv_heads, keys), tensor(2, call.kv_heads, keys)
    sight, seen = _sample_mask(call.mask, batch, queries, keys, device)
    model_mask = q.new_zeros(()).where(seen, -torch.inf) if call.mask == "additive" else seen
    sinks = random(call.heads) if call.sinks else None
    return Operands(q, k, v, call.head_dim**-0.5, sight, model_mask, sinks), seen


def _sample_mask(kind: MaskKind, batch: int, queries: int, keys: int, device: torch.device) -> tuple[Sight, Tensor]:
    causal = causal_mask(queries, keys, device)
    columns = torch.arange(keys, device=device)
    if kind in ("none", "causal"):
        return (CAUSAL, causal) if kind == "causal" else (OPEN, torch.ones_like(causal))
    if kind == "packed":
        bounds = torch.tensor([0, 9, 100, keys], dtype=torch.int32, device=device)
        segment = (columns[:, None] >= bounds).sum(-1)
        return PackedSight(bounds, keys, device), (segment[:, None] == segment)[None, None]
    seen = causal.triu(keys - queries - 70).repeat(batch, 1, 1, 1)  # a sliding window
    if kind == "spans":
        return examine(seen, batch, queries, keys), seen
    if kind == "holes":
        seen &= columns % 5 != 2
        return examine(seen, batch, queries, keys), seen
    return (DENSE if kind == "dense" else ADDITIVE), seen
