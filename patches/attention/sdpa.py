"""torch's scaled_dot_product_attention, steered away from its slow cases."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import scaled_dot_product_attention

from ...kernels.profiles.gpu import Gpu
from ...kernels.reference.decode_attention import decode_attention
from .contract import AttentionCall, Operands, by_segment, unhonoured


class Sdpa:
    name = "sdpa"
    tolerance: float | None = 0.0

    def declines(self, call: AttentionCall) -> str | None:
        return "it has no attention sinks" if call.sinks else unhonoured(call)

    def run(self, call: AttentionCall, operands: Operands) -> Tensor:
        q, k, v, scale = operands[:4]
        if call.mask == "packed":
            return by_segment(partial(_attend, call, scale, None), operands)
        # is_causal would align a causal mask that is not square top left.
        mask = None if call.mask == "none" or (call.mask == "causal" and call.square) else operands.boolean_mask
        return _attend(call, scale, mask, q, k, v)


def _attend(call: AttentionCall, scale: float, mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if call.one_query and (mask is None or mask.shape[1] == 1):
        return _one_query(q[:, :, 0], k, v, mask, scale)[:, None]
    if call.heads != call.kv_heads and not (call.plain and _shares_kv_heads(call.gpu, call.dtype)):
        k, v = (tensor.repeat_interleave(call.heads // call.kv_heads, 1) for tensor in (k, v))
    causal = mask is None and call.mask == "causal"
    return _sdpa(q, k, v, mask, scale, causal, cudnn=call.plain and call.long).transpose(1, 2)


@cache
def _shares_kv_heads(gpu: Gpu, dtype: torch.dtype) -> bool:
    """Only the flash kernel does. Without it, as on Windows, `enable_gqa` would hold every score in memory."""
    if gpu.vendor == "cpu":
        return True
    return gpu.sm >= 80 and dtype != torch.float32 and cuda.is_flash_attention_available()


def _one_query(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """(B, H, D) in and out. The query heads of a KV head become its rows, so that K and V are read once."""
    rows = q.unflatten(1, (k.shape[1], -1))
    return _sdpa(rows, k, v, mask, scale, causal=False, cudnn=False).flatten(1, 2)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool, cudnn: bool) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    # cuDNN spends about 60 ms on every new length, and its one-token results vary from run to run.
    # torch's switch for it is shared by all threads, so the kernel that would run in its place is called by name.
    if q.is_cuda and not cudnn:
        call = cuda.SDPAParams(q, k, v, mask, 0.0, causal, grouped)
        if cuda.can_use_cudnn_attention(call):
            if cuda.can_use_flash_attention(call):
                return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[0]
            if cuda.can_use_efficient_attention(call):
                efficient, bias = torch.ops.aten._scaled_dot_product_efficient_attention, _bias(mask, q, k)
                return efficient(q, k, v, bias, False, 0.0, causal, scale=scale)[0]
    return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def _bias(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """A mask as the memory-efficient kernel reads it: additive, with aligned rows."""
    if mask is None:
        return None
    keys = k.shape[2]
    bias = q.new_zeros(*mask.shape[:-1], -(-keys // 16) * 16)[..., :keys]
    bias = bias.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else bias.copy_(mask)
    return bias.expand(*q.shape[:3], keys)


def sdpa_step(q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, scale: float, *rest: Any) -> None:
    """`decode_attention` for the fast decoder, on SDPA."""
    sinks, scratch, out = rest
    if sinks is not None:
        return decode_attention(q, k_cache, v_cache, lengths, scale, sinks, scratch, out)
    seen = torch.arange(k_cache.shape[2], device=q.device) < lengths[:, None, None, None]
    out.copy_(_one_query(q, k_cache, v_cache, seen, scale))
