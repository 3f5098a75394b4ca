"""The backends that run Fovea's own kernels. Triton is imported when one first runs."""

from collections.abc import Callable
from functools import cached_property
from importlib import import_module

import torch
from torch import Tensor

from ...kernels.dispatch import Operation, triton_namesake
from ...kernels.profiles import attention_tiles as tiles
from ...kernels.reference.decode_attention import decode_attention, scratch_for
from .contract import AttentionCall, Operands, unhonoured


class Fmha:
    name, design, module = "blackwell_fmha", "generic", "triton.attention"
    tolerance: float | None = 0.0
    int8 = False
    profile = staticmethod(tiles.fmha_profile)

    def declines(self, call: AttentionCall) -> str | None:
        if reason := unhonoured(call) or tiles.unsupported(call.gpu, call.dtype, call.head_dim, self.int8):
            return reason
        if call.mask == "additive":
            return "it takes no additive mask"
        return "the mask is not one run of keys for each query" if call.mask == "dense" else None

    def run(self, call: AttentionCall, operands: Operands) -> Tensor:
        q, k, v, scale, sight = operands[:5]
        return self._launch(q, k, v, scale, sight.mask, operands.sinks, self.profile(call.gpu), operands.out)

    @cached_property
    def _launch(self) -> Callable[..., Tensor]:
        launch: Callable[..., Tensor] = import_module(f"...kernels.{self.module}", __package__).attention
        return launch


class VisionH72(Fmha):
    name = "rdna4_h72"
    profile = staticmethod(tiles.vision_profile)

    def declines(self, call: AttentionCall) -> str | None:
        if call.head_dim not in (64, 72, 80):
            return f"it takes head dims 64, 72 and 80, and this is {call.head_dim}"
        return super().declines(call)


class Int8(Fmha):
    name, module = "sage_int8", "triton.attention_int8"
    tolerance: float | None = 0.03
    int8 = True


class SplitKv:
    """One query over a whole cache, which is what transformers' `generate` asks at each step."""

    name = "blackwell_fmha_split_kv"
    tolerance: float | None = 0.0

    def declines(self, call: AttentionCall) -> str | None:
        if not call.one_query or call.mask != "none":
            return "it takes one query that sees every key"
        # Unlike the many-query kernels, this one also takes fp32.
        dtype = torch.float16 if call.dtype == torch.float32 else call.dtype
        return unhonoured(call) or tiles.unsupported(call.gpu, dtype, call.head_dim)

    def run(self, call: AttentionCall, operands: Operands) -> Tensor:
        q, k, v, scale = operands[:4]
        rows = len(q)
        lengths = torch.full((rows,), k.shape[2], dtype=torch.int32, device=q.device)
        scratch = scratch_for(rows, call.heads, call.head_dim, q.device)
        out = q.new_empty(rows, call.heads, call.head_dim)
        self.step(q[:, :, 0].contiguous(), k.contiguous(), v.contiguous(), lengths, scale, operands.sinks, scratch, out)
        return out[:, None]

    @cached_property
    def step(self) -> Operation:
        return triton_namesake(decode_attention)
