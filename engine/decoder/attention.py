"""An attention layer over the KV cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from ...kernels.formats.matrix import Matrix
from ...kernels.reference.activation import gated
from ...kernels.reference.attention import Mask
from ...kernels.reference.decode_attention import scratch_for
from ...kernels.reference.lookahead_attention import SPARE_SLOTS, lookahead_attention
from ...kernels.reference.norm import Norm
from ...kernels.reference.rope_cache import rope_cache
from ...kernels.transfer import upload
from ...patches.attention.masks import CAUSAL, OPEN, Sight
from .step import HeadShape, ImageSight, Segment, Step, Window


def ring_slots(start: int, stop: int, window: Window) -> list[slice]:
    """Where the last of these tokens lie, as many as a window holds, oldest first."""
    if window is None:
        return [slice(start, stop)]
    start = max(start, stop - window)
    first, end = start % window, start % window + stop - start
    return [slice(first, end)] if end <= window else [slice(first, window), slice(0, end - window)]


def write_ring(ring: Tensor, values: Tensor, start: int, stop: int, window: Window) -> None:
    """Both are (..., slots, dim), and `values` ends with the token before `stop`."""
    end = values.shape[-2]
    for slots in reversed(ring_slots(start, stop, window)):
        first = end - (slots.stop - slots.start)
        ring[..., slots, :], end = values[..., first:end, :], first


@dataclass(frozen=True)
class Attention:
    cache: int  # the layer whose cache this one reads
    qkv: Matrix  # queries, then keys unless they are shared, then values unless the keys serve as them
    output: Matrix
    shape: HeadShape
    scale: float
    rope: str = ""
    window: Window = None  # with one, the cache is a ring
    images: ImageSight = "causal"
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    output_gate: bool = False  # each query head is followed by its gate

    @property
    def fusing_matrices(self) -> tuple[Matrix, ...]:
        return (self.qkv,)

    def __call__(self, step: Step) -> Tensor:
        heads, kv_heads, dim = self.shape
        projected = step.project_stream(self.qkv, "qkv").view(step.tokens, -1, dim)
        q_width = 2 * heads if self.output_gate else heads
        q, kv = projected[:, : q_width : q_width // heads], projected[:, q_width:]
        k, v = (kv[:, :kv_heads], kv[:, -kv_heads:]) if kv.shape[1] else (None, None)
        places = step.positions, step.cache_rows, step.slots[self.window]
        outputs = step.buffer("q", heads, dim), step.buffer("kv", 2, kv_heads, dim) if self.window else None
        norms, (keys, values) = (self.q_norm, self.k_norm, self.v_norm), step.caches[self.cache]
        step.run(rope_cache, q, k, v, *norms, *step.tables[self.rope], *places, keys, values, *outputs)
        step.beyond_graph(self._mix, step)
        mixed = step.mixer_output(heads, dim).flatten(1)
        if self.output_gate:
            gate = step.buffer("gate", heads, dim).copy_(projected[:, 1:q_width:2])
            step.run(gated, gate.flatten(1), mixed, "sigmoid", mixed)
        return step.project(mixed, self.output, "update")

    def _mix(self, step: Step) -> None:
        heads, _, dim = self.shape
        q, mixed, rows = step.buffer("q", heads, dim), step.mixer_output(heads, dim), step.rows
        cache = step.caches[self.cache]
        assert isinstance(cache, Tensor)
        if rows:
            scratch = step.buffers.get(self.shape, lambda: scratch_for(step.buffers.rows, heads, dim, q.device))
            seen = step.lengths[self.window]
            step.attend[self.shape](q[:rows], *cache[:, :rows], seen, self.scale, None, scratch, mixed[:rows])
        if step.pending:
            scratch = step.buffers.get(("ahead", self.shape), lambda: scratch_for(SPARE_SLOTS, heads, dim, q.device))
            step.run(lookahead_attention, q, cache[0, 0], cache[1, 0], *step.pending, self.scale, scratch, mixed)
        for segment, count in self._calls(step.segments):
            assert step.attend_prompt is not None
            k, v = self._keys_and_values(step, segment, cache[:, segment.row : segment.row + count]).unbind()
            own = slice(segment.place.start, segment.place.start + count * (segment.stop - segment.start))
            queries, out = (each[own].view(count, -1, heads, dim) for each in (q, mixed))
            sight = self._sight(segment, k.shape[2], q.device)
            step.attend_prompt(queries.transpose(1, 2), k, v, self.scale, sight, out)

    def _calls(self, segments: Sequence[Segment]) -> Iterator[tuple[Segment, int]]:
        """Each with the number of rows that it stands for. Like chunks in neighbouring rows fill the GPU together."""

        def likeness(numbered: tuple[int, Segment]) -> object:
            index, segment = numbered
            if self.window and segment.stop > self.window:
                return index
            return segment.row - index, segment.start, segment.stop, segment.images

        for _, group in groupby(enumerate(segments), likeness):
            alike = list(group)
            yield alike[0][1], len(alike)

    def _keys_and_values(self, step: Step, segment: Segment, cache: Tensor) -> Tensor:
        """(2, rows, KV heads, keys, dim), oldest first, up to the segment's last token."""
        if self.window is None or segment.stop <= self.window:
            return cache[..., : segment.stop, :]
        # The chunk would overwrite what its own first tokens see, so it enters the ring only now.
        if self.cache not in segment.unrolled:
            earlier = (cache[..., slots, :] for slots in ring_slots(0, segment.start, self.window))
            fresh = step.buffer("kv", 2, *self.shape[1:])[None, segment.place].permute(2, 0, 3, 1, 4)
            segment.unrolled = {self.cache: torch.cat([*earlier, fresh], dim=3)}  # later layers may share it
            write_ring(cache, fresh, segment.start, segment.stop, self.window)
        return segment.unrolled[self.cache]

    def _sight(self, segment: Segment, keys: int, device: torch.device) -> Sight:
        images = segment.images if self.images != "causal" else ()
        if not images and keys <= (self.window or keys):
            return CAUSAL if segment.stop - segment.start > 1 else OPEN
        if (self.window, self.images) not in segment.sights:
            own = np.arange(segment.start, segment.stop)
            spans = np.stack([own + 1 - (self.window or keys), own + 1], axis=1)
            for first, stop in images:
                inside = spans[first - segment.start : stop - segment.start]
                inside[:, 1] = stop
                if self.images == "whole":
                    inside[:, 0] = inside[:, 0].clip(max=first)
            spans = (spans - (segment.stop - keys)).clip(min=0).astype(np.int32)
            mask = Mask(spans=upload(torch.from_numpy(spans[None]), device))
            segment.sights[self.window, self.images] = Sight("spans", mask)
        return segment.sights[self.window, self.images]
