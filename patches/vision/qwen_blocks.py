"""The blocks of Qwen's vision encoders, in so little host time that a large GPU does not wait for their launches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.dispatch import Kernels
from ...kernels.reference.norm import Norm, add_norm, rms_norm
from ...kernels.reference.rope import qk_rope
from ..override import Attend, Override
from .fused import gelu_product, is_plain, joins_gelu

_Product = Callable[[Tensor, Tensor], Tensor]  # it may write its result into the second


class _Buffers:
    """What all blocks write to. Under ComfyUI's allocator, an allocation takes as long as a launch."""

    def __init__(self, hidden: Tensor, heads: int, inner_width: int) -> None:
        tokens, width = hidden.shape
        self.normed, self.update = hidden.new_empty(2, tokens, width).unbind()
        wide = hidden.new_empty(tokens * max(3 * width, inner_width))
        self.projected = wide[: tokens * 3 * width].view(tokens, -1)
        self.inner = wide[: tokens * inner_width].view(tokens, inner_width)
        q, k, v = self.projected.view(tokens, 3, heads, -1).unbind(1)
        self.unturned = q, k
        self.turned = self.normed.view(q.shape), self.update.view(q.shape)  # both are free during attention
        self.by_head = [each.transpose(0, 1)[None] for each in (*self.turned, v)]


class _Block:
    def __init__(self, module: Any, following: Any, kernels: Kernels, attend: Attend) -> None:
        self._kernels, self._attend = kernels, attend
        self._attention, self._mlp = module.attn, module.mlp
        self._norms = _norm_of(module.norm1), _norm_of(module.norm2), following and _norm_of(following.norm1)
        self._qkv, self._output = _product_of(module.attn.qkv), _product_of(module.attn.proj)
        self._up: _Product | None = None
        self._inner_width = 0
        mlp = module.mlp
        if hasattr(mlp, "linear_fc1") and joins_gelu(mlp.linear_fc1, mlp.act_fn, kernels.device):
            self._up = partial(gelu_product, mlp.linear_fc1.weight, mlp.linear_fc1.bias)
            self._down, self._inner_width = _product_of(mlp.linear_fc2), mlp.linear_fc1.out_features

    def __call__(
        self,
        shared: list[_Buffers],
        hidden: Tensor,
        cu_seqlens: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        max_seqlen: int | None = None,
        **keywords: Any,
    ) -> Tensor:
        """Changes `hidden` in place, and leaves its norm for the next block in what is `shared`."""
        run, attention, (first, second, following) = self._kernels, self._attention, self._norms
        if not shared:
            hidden = hidden.contiguous()
            shared.append(_Buffers(hidden, attention.num_heads, self._inner_width))
            run(rms_norm, hidden, first, shared[0].normed)
        own = shared[0]
        if (projected := self._qkv(own.normed, own.projected)) is not own.projected:
            own.projected.copy_(projected)
        run(qk_rope, *own.unturned, *position_embeddings, "half", "once", *own.turned)
        mixed, _ = self._attend(attention, *own.by_head, None, cu_seqlens, scaling=attention.scaling, **keywords)
        run(add_norm, hidden, self._output(mixed.reshape(hidden.shape), own.update), None, None, second, own.normed)
        update = self._down(self._up(own.normed, own.inner), own.update) if self._up else self._mlp(own.normed)
        if following is None:
            shared.clear()
            return hidden.add_(update)
        run(add_norm, hidden, update, None, None, following, own.normed)
        return hidden


class Blocks:
    def __init__(self, modules: nn.ModuleList, kernels: Kernels, attend: Attend) -> None:
        pairs = zip(modules, [*modules[1:], None], strict=True)
        self._blocks = {module: _Block(module, following, kernels, attend) for module, following in pairs}

    def for_one_pass(self) -> list[Override]:
        shared: list[_Buffers] = []
        return [(module, "forward", partial(block, shared)) for module, block in self._blocks.items()]


def _norm_of(module: Any) -> Norm:
    if isinstance(module, nn.LayerNorm):
        return Norm(module.weight, module.eps, "layer", module.bias)
    return Norm(module.weight, module.variance_epsilon, "round_first")


def _product_of(layer: Any) -> _Product:
    if not is_plain(layer):
        return lambda x, _: layer(x)
    weight, bias = layer.weight, layer.bias
    return lambda x, out: torch.addmm(bias, x, weight.t(), out=out)
