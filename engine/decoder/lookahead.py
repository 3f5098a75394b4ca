"""Runs a few tokens past the end of row 0, and lets the cache take only those that turn out to be right.

Until then their keys and values wait in the cache's spare slots, and recurrent states advance in a copy. So nothing has
to be rolled back, not even in a ring. Between two checks the GPU waits for the host, so that path is kept short.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...kernels.reference.linear import embedding
from ...kernels.reference.lookahead_attention import SPARE_SLOTS
from .delta_rule import DeltaRule
from .graph import Replay
from .kv_cache import KvCache
from .state import DecodeState
from .step import Pending, Step

MOST_TOKENS = SPARE_SLOTS
# The table's lines. A place is how far a token is past the cached ones. Then comes its slot for each window.
_IDS, _POSITIONS, _ROWS, _CACHED, _PLACES = range(5)
_EACH = np.arange(MOST_TOKENS)


class Lookahead:
    def __init__(self, state: DecodeState) -> None:
        self._state, decoder, device = state, state.decoder, state.kernels.device
        self._recurrent = [layer.mixer for layer in decoder.layers if isinstance(layer.mixer, DeltaRule)]
        self._copy = KvCache(decoder, 1, 0, device)
        self._caches = state.cache.layers | {each.cache: self._copy.layers[each.cache] for each in self._recurrent}
        self._held = {each.window: state.cache.held(each.window) for each in decoder.attentions}
        self._table = torch.zeros(_PLACES + 1 + len(self._held), MOST_TOKENS, dtype=torch.int64, device=device)
        self._ids = [self._table[_IDS, :size] for size in range(MOST_TOKENS + 1)]
        self._staged, self._embeddings = self._blank_table(), decoder.table if state.captures else None
        self._live = torch.ones(1, dtype=torch.int64, device=device)
        self._logits = state.logits.new_zeros(MOST_TOKENS, decoder.head.rows)
        self._pending = self._written = 0  # tokens; and those of them that lie in the row already
        # By tokens. Each is captured when it comes a second time: its first run has made the buffers.
        self._graphs: dict[bool, dict[int, Replay | None]] = {False: {}, True: {}}
        self.replay_graphs: dict[int, Replay | None] = {}

    @property
    def graphs(self) -> dict[int, Replay | None]:
        """Those for the form that the weights have now."""
        return self._graphs[self._state.compression.is_on]

    def run(self, cached: int, position: int, ids: Sequence[int]) -> Tensor:
        """The logits after each of `ids`. The row holds `cached` tokens, and the next would be at `position`.

        Until `keep`, further calls go on from here, with one token each.
        """
        state, first, count, table = self._state, self._pending, len(ids), self._staged.numpy()
        assert first + count <= MOST_TOKENS and (count == 1 or not first)
        if not first:
            for copy, own in zip(self._copy.states, state.cache.states, strict=True):
                copy[0] = own[0]
        table[_IDS, :count], table[_POSITIONS], table[_CACHED] = ids, _EACH + (position + first), cached
        table[_PLACES:] += first
        self._table.copy_(self._staged, non_blocking=True)
        self._embed_ahead(count)
        if graph := self.graphs.get(count):
            graph()
        else:
            embed = partial(self._embed_ahead, count)
            self._run_or_capture(self.graphs, count, self._forward, self._copy.states, embed, self._logits[:count])
        self._staged = self._blank_table()
        self._pending += count
        return self._logits[:count]

    def write_early(self, cached: int, count: int) -> None:
        """While no ring is full, wrong tokens overwrite nothing. So all can enter it while the GPU is still busy."""
        if cached + count <= min(self._held.values()):
            self._state.cache.accept(cached, cached + count)
            self._written = count

    def keep(self, cached: int, count: int) -> None:
        """Let the first `count` pending tokens into the row, and forget the others."""
        cache = self._state.cache
        if not (self._written and count):  # with none kept, zeros replace what was written: it may hold a NaN
            cache.accept(cached, cached + (count or self._written))
        if count == self._pending:
            for copy, own in zip(self._copy.states, cache.states, strict=True):
                own[0] = copy[0]
        elif graph := self.replay_graphs.get(count):
            graph()
        elif count and self._recurrent:
            states = [state[0] for state in cache.states]
            self._run_or_capture(self.replay_graphs, count, self._replay, states, lambda: None, states[-1])
        self._pending = self._written = 0

    def _blank_table(self) -> Tensor:
        """A new one each time, since the GPU may not have read the last."""
        table = torch.zeros(self._table.shape, dtype=torch.int64, pin_memory=self._table.is_cuda)
        table.numpy()[_PLACES:] = np.array([0, *self._held.values()])[:, None] + _EACH
        return table

    def _step(self, tokens: int) -> Step:
        _, positions, rows, cached, places, *slots = self._table[:, :tokens]
        return replace(
            self._state.step(tokens, 0),
            caches=self._caches,
            positions=positions[:, None].expand(-1, 3),
            cache_rows=rows,
            slots=dict(zip(self._held, slots, strict=True)),
            live=self._live,
            pending=Pending(cached[:1], places),
        )

    def _embed_ahead(self, tokens: int) -> None:
        """What the graph cannot look up itself."""
        if self._embeddings is None:
            self._state.embed(self._ids[tokens])

    def _forward(self, tokens: int) -> None:
        step, decoder = self._step(tokens), self._state.compression.decoder
        if self._embeddings is not None:
            step.run(embedding, self._ids[tokens], self._embeddings, step.hidden)
        decoder(step)
        decoder.logits(step.run, step.normed, self._logits[:tokens])

    def _replay(self, tokens: int) -> None:
        step = replace(self._step(tokens), caches=self._state.cache.layers)
        for mixer in self._recurrent:
            mixer.replay(step)

    def _run_or_capture(
        self,
        graphs: dict[int, Replay | None],
        tokens: int,
        work: Callable[[int], None],
        states: Sequence[Tensor],
        restore_inputs: Callable[[], None],
        result: Tensor,
    ) -> None:
        """Either way the work advances `states` once."""
        if self._state.captures and tokens in graphs:
            before = [each.clone() for each in states]

            def reset() -> None:
                restore_inputs()
                for state, saved in zip(states, before, strict=True):
                    state.copy_(saved)

            pieces = self._state.capture(lambda _: work(tokens), reset, result)
            graphs[tokens] = pieces[0] if pieces else None
            reset()
        (graphs.setdefault(tokens, None) or partial(work, tokens))()
