"""Rows being decoded together: their caches and lengths, and the graphs that advance them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...kernels.dispatch import Kernels, Operation
from .graph import captured
from .layers import Decoder
from .step import Buffers, HeadShape, LayerCache, Step


@dataclass(frozen=True)
class Prefilled:
    """One prompt after its forward pass."""

    logits: Tensor
    caches: Mapping[int, LayerCache]
    length: int
    next_position: int  # differs from the length under M-RoPE


class DecodeState:
    def __init__(
        self, decoder: Decoder, kernels: Kernels, attend: Mapping[HeadShape, Operation], rows: int, capacity: int
    ) -> None:
        self.decoder, self.kernels, self.attend, self.rows, self.capacity = decoder, kernels, attend, rows, capacity
        device = kernels.device
        self.buffers = Buffers(rows, decoder.dtype, device)
        self.logits = self.buffers.per_row("logits", decoder.head.rows)
        self.hidden = self.buffers.per_row("hidden", decoder.head.columns)
        self.tables = {name: decoder.rope_table(name, capacity) for name in {each.rope for each in decoder.attentions}}
        self.caches: dict[int, LayerCache] = {}
        for index, mixer in decoder.cache_owners.items():
            first, second = (
                torch.zeros(rows, *shape, dtype=dtype, device=device)
                for shape, dtype in mixer.layout(capacity, decoder.dtype)
            )
            self.caches[index] = first, second
        # Length, position, and whether the row advances. Padded, so that each line is aligned for the kernels.
        self.counters = torch.zeros(3, -(-rows // 4) * 4, dtype=torch.int32, device=device)
        self.counters[0] = 1
        self.per_layer_inputs: Tensor | None = None
        self.graphs: dict[int, Callable[[], None]] = {}
        # Few rows are cheaper than many, so there is a step for 1, 4, 16 and all of them.
        self.buckets = [*(size for size in (1, 4, 16) if size < rows), rows]

    def warm_up(self) -> str | None:
        """Make every buffer, check every kernel and capture the graphs. Says why, if there are none."""
        # Real embeddings, as zeros would pass any self-check.
        tokens = torch.arange(1, self.rows + 1, device=self.kernels.device)
        for size in self.buckets:
            self.embed(tokens[:size])
            self._advance(size)
        if self.kernels.device.type != "cuda":
            return None
        try:
            self.graphs = {size: captured(partial(self._advance, size)) for size in self.buckets}
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return f"The decoder could not be captured as a CUDA graph ({error}), so it ran uncaptured."
        return None

    def admit(self, row: int, prefilled: Prefilled) -> None:
        for index, mixer in self.decoder.cache_owners.items():
            first, second = self.caches[index]
            mixer.remember((first[row], second[row]), prefilled.caches[index], prefilled.length)
        self.logits[row] = prefilled.logits
        self._set_counters(row, prefilled.length, prefilled.next_position - 1, 1)

    def release(self, row: int, poisoned: bool = False) -> None:
        self._set_counters(row, 1, 0, 0)
        if poisoned:  # attention may multiply unused slots by zero, which keeps a NaN
            for cache in self.caches.values():
                for tensor in cache:
                    tensor[row].zero_()

    def bucket(self, rows: int) -> int:
        return next(size for size in self.buckets if size >= rows)

    def advance(self, tokens: Tensor) -> None:
        """Feed one token to each row of a bucket, and leave the next token's scores in `logits`."""
        self.embed(tokens)
        if self.graphs:
            self.graphs[len(tokens)]()
        else:
            self._advance(len(tokens))

    def embed(self, tokens: Tensor) -> None:
        # Outside the graph, so that a table may live in host memory.
        embeddings, per_layer_inputs = self.decoder.embed(tokens)
        self.hidden[: len(tokens)] = embeddings
        if per_layer_inputs is not None:
            self.per_layer_inputs = self.buffers.per_row("per-layer inputs", *per_layer_inputs.shape[1:])
            self.per_layer_inputs[: len(tokens)] = per_layer_inputs

    def begin_step(self, rows: int) -> Step:
        self.counters[:2].add_(self.counters[2])
        return Step(
            rows=rows,
            run=self.kernels,
            attend=self.attend,
            buffers=self.buffers,
            hidden=self.hidden[:rows],
            normed=self.buffers.per_row("normed", self.hidden.shape[1])[:rows],
            lengths=self.counters[0, :rows],
            positions=self.counters[1, :rows],
            tables=self.tables,
            caches={index: (first[:rows], second[:rows]) for index, (first, second) in self.caches.items()},
            per_layer_inputs=None if self.per_layer_inputs is None else self.per_layer_inputs[:rows],
        )

    def _advance(self, rows: int) -> None:
        self.decoder(self.begin_step(rows))

    def _set_counters(self, row: int, *values: int) -> None:
        for line, value in enumerate(values):
            self.counters[line, row].fill_(value)  # unlike a copy from the host, this does not wait for the GPU
