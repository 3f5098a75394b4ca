"""torch's scaled_dot_product_attention, steered away from its slow cases."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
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
    return gpu.sm >= 80 and dtype != torch.float32 and torch.backends.cuda.is_flash_attention_available()


def _one_query(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """(B, H, D) in and out. The query heads of a KV head become its rows, so that K and V are read once."""
    rows = q.unflatten(1, (k.shape[1], -1))
    return _sdpa(rows, k, v, mask, scale, causal=False, cudnn=False).flatten(1, 2)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool, cudnn: bool) -> Tensor:
    # cuDNN spends about 60 ms on every new length, and its one-token results vary from run to run.
    # torch has no switch for a single call, so its flag is lowered for just this one.
    allowed = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(allowed and cudnn)
    try:
        grouped = q.shape[1] != k.shape[1]
        return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(allowed)


def sdpa_step(q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, scale: float, *rest: Any) -> None:
    """`decode_attention` for the fast decoder, on SDPA."""
    sinks, scratch, out = rest
    if sinks is not None:
        return decode_attention(q, k_cache, v_cache, lengths, scale, sinks, scratch, out)
    seen = torch.arange(k_cache.shape[2], device=q.device) < lengths[:, None, None, None]
    out.copy_(_one_query(q, k_cache, v_cache, seen, scale))
