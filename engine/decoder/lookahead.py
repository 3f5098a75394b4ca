"""Runs a few tokens past the end of row 0, and lets the cache take only those that turn out to be right.

Until then their keys and values wait in the cache's spare slots, and recurrent states advance in a copy. So nothing has
to be rolled back, not even in a ring.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...kernels.reference.lookahead_attention import SPARE_SLOTS
from .delta_rule import DeltaRule
from .graph import Replay
from .kv_cache import KvCache
from .state import DecodeState
from .step import Step
from .token_list import Chunk

MOST_TOKENS = SPARE_SLOTS


class Lookahead:
    def __init__(self, state: DecodeState) -> None:
        self._state, decoder, device = state, state.decoder, state.kernels.device
        self._recurrent = [layer.mixer for layer in decoder.layers if isinstance(layer.mixer, DeltaRule)]
        self._copy = KvCache(decoder, 1, 0, device)
        self._caches = state.cache.layers | {each.cache: self._copy.layers[each.cache] for each in self._recurrent}
        self._live = torch.ones(1, dtype=torch.int64, device=device)
        self._logits = state.logits.new_zeros(MOST_TOKENS, decoder.head.rows)
        self._pending = 0  # with any padding
        self.graphs: dict[int, Replay] = {}  # by tokens
        self._seen: set[int] = set()  # a size is captured when it comes again. Its first run has made the buffers

    def run(self, cached: int, position: int, ids: Sequence[int]) -> Tensor:
        """The logits after each of `ids`. The row holds `cached` tokens, and the next would be at `position`.

        Until `keep`, further calls go on from here, with one token each.
        """
        state, first = self._state, self._pending
        size = 1 << (len(ids) - 1).bit_length() if state.captures else len(ids)  # so that four graphs serve all
        assert first + size <= MOST_TOKENS and (size == 1 or not first)
        if not first:
            for copy, own in zip(self._copy.states, state.cache.states, strict=True):
                copy[0] = own[0]
        padded = np.arange(size).clip(max=len(ids) - 1)  # no position may pass the end of the RoPE table
        chunk = Chunk(0, cached, np.array(ids)[padded], (position + first + padded)[None], behind=first)
        if state.captures and size in self._seen and size not in self.graphs:
            self._capture(chunk)
        state.fill(None, size, 0, (), [chunk])
        self.graphs.get(size, partial(self._forward, size))()
        self._seen.add(size)
        self._pending += size
        return self._logits[: len(ids)]

    def keep(self, cached: int, count: int) -> None:
        """Let the first `count` pending tokens into the row, and forget the others."""
        cache = self._state.cache
        cache.accept(cached, cached + count)
        if count == self._pending:
            for copy, own in zip(self._copy.states, cache.states, strict=True):
                own[0] = copy[0]
        elif count and self._recurrent:
            step = replace(self._step(count), caches=cache.layers)
            for mixer in self._recurrent:
                mixer.replay(step)
        self._pending = 0

    def _step(self, tokens: int) -> Step:
        return replace(
            self._state.step(tokens, 0), caches=self._caches, live=self._live, pending=self._state.pending(tokens)
        )

    def _forward(self, tokens: int) -> None:
        step, decoder = self._step(tokens), self._state.decoder
        decoder(step)
        decoder.logits(step.run, step.normed, self._logits[:tokens])

    def _capture(self, chunk: Chunk) -> None:
        tokens, before = len(chunk.ids), [each.clone() for each in self._copy.states]

        def reset() -> None:
            self._state.fill(None, tokens, 0, (), [chunk])
            for copy, saved in zip(self._copy.states, before, strict=True):
                copy.copy_(saved)

        if pieces := self._state.capture(lambda _: self._forward(tokens), reset, self._logits[:tokens]):
            self.graphs[tokens] = pieces[0]
        reset()
