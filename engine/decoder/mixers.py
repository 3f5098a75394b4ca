"""The halves of a layer that look at earlier tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.formats.matrix import Matrix
from ...kernels.reference.activation import gated
from ...kernels.reference.decode_attention import scratch_for
from ...kernels.reference.delta import conv_step, delta_step
from ...kernels.reference.norm import Norm
from ...kernels.reference.rope_cache import rope_cache
from .step import HeadShape, LayerCache, Step

CacheLayout = tuple[tuple[tuple[int, ...], torch.dtype], ...]


@dataclass(frozen=True)
class Attention:
    cache: int  # the layer whose cache this one reads
    qkv: Matrix  # queries, then keys unless they are shared, then values unless the keys serve as them
    output: Matrix
    shape: HeadShape
    scale: float
    rope: str
    window: int | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    output_gate: bool = False  # each query head is followed by its gate

    def __call__(self, step: Step) -> Tensor:
        heads, kv_heads, dim = self.shape
        projected = step.project(step.normed, self.qkv, "qkv").view(step.rows, -1, dim)
        q_width = 2 * heads if self.output_gate else heads
        q, kv = projected[:, : q_width : q_width // heads], projected[:, q_width:]
        k, v = (kv[:, :kv_heads], kv[:, -kv_heads:]) if kv.shape[1] else (None, None)
        keys, values = step.caches[self.cache]
        cos, sin = step.tables[self.rope]
        turned, mixed = step.buffer("q", heads, dim), step.buffer("mixed", heads, dim)
        norms = self.q_norm, self.k_norm, self.v_norm
        step.run(rope_cache, q, k, v, *norms, cos, sin, step.positions, step.lengths, keys, values, turned)
        scratch = step.buffers.get(self.shape, lambda: scratch_for(step.buffers.rows, heads, dim, q.device))
        step.attend[self.shape](turned, keys, values, step.lengths, self.scale, None, scratch, mixed)
        if self.output_gate:
            gate = step.buffer("gate", heads, dim).copy_(projected[:, 1:q_width:2])
            step.run(gated, gate.flatten(1), mixed.flatten(1), "sigmoid", mixed.flatten(1))
        return step.project(mixed.flatten(1), self.output, "update")

    def layout(self, capacity: int, dtype: torch.dtype) -> CacheLayout:
        _, kv_heads, dim = self.shape
        return (((kv_heads, min(capacity, self.window or capacity), dim), dtype),) * 2

    def remember(self, cache: LayerCache, prefilled: LayerCache, length: int) -> None:
        """Move one row's prefilled keys and values, which end at its last token, into its rings."""
        for ring, source in zip(cache, prefilled, strict=True):
            slots = ring.shape[1]
            kept = min(length, slots, source.shape[1])
            start = (length - kept) % slots
            first = min(kept, slots - start)
            source = source[:, source.shape[1] - kept :]
            ring[:, start : start + first] = source[:, :first]
            if first < kept:
                ring[:, : kept - first] = source[:, first:]


@dataclass(frozen=True)
class DeltaRule:
    cache: int
    inputs: Matrix  # queries, keys, values, output gate
    rates: Matrix  # write strength, decay
    output: Matrix
    convolution: Tensor  # (channels, taps)
    decay_log: Tensor
    decay_bias: Tensor
    norm: Norm
    shape: tuple[int, int, int]  # value heads, key dim, value dim

    def __call__(self, step: Step) -> Tensor:
        channels = len(self.convolution)
        recent, recurrent = step.caches[self.cache]
        projected = step.project(step.normed, self.inputs, "delta inputs")
        qkv, mixed = step.buffer("convolved", channels), step.buffer("recalled", self.output.columns)
        step.run(conv_step, projected[:, :channels], self.convolution, recent, qkv)
        gate, rates = projected[:, channels:], step.project(step.normed, self.rates, "rates")
        step.run(delta_step, qkv, gate, rates, self.decay_log, self.decay_bias, self.norm, recurrent, mixed)
        return step.project(mixed, self.output, "update")

    def layout(self, capacity: int, dtype: torch.dtype) -> CacheLayout:
        return (tuple(self.convolution.shape), dtype), (self.shape, torch.float32)

    def remember(self, cache: LayerCache, prefilled: LayerCache, length: int) -> None:
        for target, source in zip(cache, prefilled, strict=True):
            target.copy_(source)
