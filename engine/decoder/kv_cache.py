"""What the layers keep of each row's tokens. Layers of one shape share a tensor, so that a row is copied at once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.reference.lookahead_attention import SPARE_SLOTS
from .attention import Attention, ring_slots, write_ring
from .layers import Decoder
from .step import Window


class Snapshot(NamedTuple):
    """What tokens `start` to `stop` left in a row."""

    start: int
    stop: int
    tensors: list[Tensor]


class KvCache:
    def __init__(self, decoder: Decoder, rows: int, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.layers: dict[int, Sequence[Tensor] | Tensor] = {}
        self._rings: list[tuple[Tensor, Window]] = []  # (rows, layers, 2, KV heads, slots, dim)
        self.states: list[Tensor] = []  # (rows, layers, ...)
        alike = defaultdict(list)
        for index, layer in enumerate(decoder.layers):
            if layer.mixer.cache == index:
                alike[layer.mixer.shape, getattr(layer.mixer, "window", None), type(layer.mixer)].append(layer.mixer)
        for mixers in alike.values():
            first, indices = mixers[0], [mixer.cache for mixer in mixers]
            if isinstance(first, Attention):
                shape = 2, rows, first.shape[1], self.held(first.window) + SPARE_SLOTS, first.shape[2]
                whole = torch.zeros(len(mixers), *shape, dtype=decoder.dtype, device=device)
                self.layers |= zip(indices, whole, strict=True)
                self._rings.append((whole.movedim(2, 0), first.window))
            else:
                recent = torch.zeros(len(mixers), rows, *first.convolution.shape, dtype=decoder.dtype, device=device)
                recurrent = torch.zeros(len(mixers), rows, *first.shape, dtype=torch.float32, device=device)
                self.layers |= zip(indices, zip(recent, recurrent, strict=True), strict=True)
                self.states += recent.movedim(1, 0), recurrent.movedim(1, 0)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def held(self, window: Window) -> int:
        """The tokens that a layer keeps. The spare slot after them takes the writes of padding."""
        return min(self.capacity, window or self.capacity)

    def begin(self, row: int) -> None:
        for state in self.states:
            state[row].zero_()

    def scrub(self, row: int) -> None:
        """Attention may multiply unused slots by zero, which keeps a NaN."""
        for tensor in self._tensors():
            tensor[row].zero_()

    def move(self, source: int, target: int) -> None:
        for tensor in self._tensors():
            tensor[target] = tensor[source]

    def accept(self, start: int, stop: int) -> None:
        """Let row 0's tokens `start` to `stop` in from its spare slots, and drop the others that wait there."""
        for ring, window in self._rings:
            spare = ring[0, ..., self.held(window) :, :]
            write_ring(ring[0], spare[..., : stop - start, :], start, stop, window)
            spare.zero_()  # as in `scrub`

    def snapshot_bytes(self, tokens: int) -> int:
        rings = sum(ring[0, ..., : min(tokens, window or tokens), :].nbytes for ring, window in self._rings)
        return rings + sum(state[0].nbytes for state in self.states)

    def snapshot(self, row: int, start: int, stop: int) -> Snapshot:
        """Take it straight after the step that ends at `stop`, since rings and states hold only the present."""
        parts = (
            [ring[row, ..., slots, :] for slots in ring_slots(start, stop, window)] for ring, window in self._rings
        )
        rings = [torch.cat(each, dim=-2) for each in parts]
        return Snapshot(start, stop, [*rings, *(state[row].clone() for state in self.states)])

    def restore(self, row: int, snapshots: Sequence[Snapshot]) -> None:
        """They follow each other from the first token on."""
        for start, stop, tensors in snapshots:
            for (ring, window), values in zip(self._rings, tensors, strict=False):
                write_ring(ring[row], values, start, stop, window)
        for state, values in zip(self.states, snapshots[-1].tensors[len(self._rings) :], strict=True):
            state[row] = values

    def _tensors(self) -> list[Tensor]:
        return [*(ring for ring, _ in self._rings), *self.states]


def row_bytes(decoder: Decoder, capacity: int) -> int:
    return KvCache(decoder, 1, capacity, torch.device("meta")).nbytes
