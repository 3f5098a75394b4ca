"""Drafts with Qwen3.5's multi-token head. From a token's hidden state and the next token, it guesses the one after."""

from collections.abc import Sequence as Tokens

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ...kernels.transfer import upload
from ..decoder.compression import Compression
from ..decoder.lookahead import MOST_TOKENS
from ..loading.weights import Weights
from .draft_sampler import DraftSampler
from .sequence import Sequence
from .trail import Trail


class DraftHead:
    method = "multi_token_head"

    def __init__(self, head: Weights, model: Compression, asked: Sequence, trail: Trail, sampler: DraftSampler) -> None:
        self._head, self._model, self._asked, self._trail, self._sampler = head, model, asked, trail, sampler
        self._cache = DynamicCache()
        self._read = 0  # its cache ends before this token's hidden state

    def backlog(self, answer: Tokens[int]) -> int | None:
        start = self._trail.start_for(self._asked)
        return None if start is None else self._asked.length - max(start, self._read)

    def catch_up(self, answer: Tokens[int]) -> None:
        """A few tokens are left to the first pass of `draft`, where they cost nothing."""
        if self._asked.length - self._read > MOST_TOKENS:
            self._read_until(self._asked.length - 1, answer)

    def draft(self, answer: Tokens[int], count: int) -> list[int]:
        states: list[Tensor] = []

        def logits_after(token: int) -> Tensor:
            if states:  # its own state stands in for the model's
                offset = self._asked.length + len(states) - 1
                states.append(self._run(self._embedded(np.array([token])), states[-1], offset))
            else:
                states.append(self._read_until(self._asked.length, answer))
            logits = states[-1].new_empty(1, self._model.decoder.head.rows)
            self._model.decoder.logits(self._head.kernels, states[-1], logits)
            return logits

        drafted = self._sampler.draft(answer, count, logits_after)
        if len(states) > 1:
            self._cache.crop(1 - len(states))
        return drafted

    def _read_until(self, stop: int, answer: Tokens[int]) -> Tensor:
        start = max(self._trail.start_for(self._asked) or 0, self._read)
        if start > self._read:
            self._cache = DynamicCache()
        self._read, (_, states, features) = stop, self._trail.since(start)
        if start == stop:
            return states
        following = self._embedded(np.concatenate([self._asked.ids, answer])[start + 1 : stop + 1])
        for first, placed in features:
            if first + placed.shape[1] > start + 1:
                skipped = max(start + 1 - first, 0)
                following[first + skipped - start - 1 :][: placed.shape[1] - skipped] = placed[0, skipped:]
        return self._run(following, states[: stop - start], start)

    def _embedded(self, ids: np.ndarray) -> Tensor:
        return self._model.decoder.embed(upload(torch.from_numpy(ids), self._head.device))

    def _run(self, following: Tensor, states: Tensor, start: int) -> Tensor:
        """The last token's state."""
        model, positions = self._head.model, self._asked.positions_of(start, start + len(states))
        joined = torch.cat([model.pre_fc_norm_embedding(following), model.pre_fc_norm_hidden(states)], dim=1)
        # The cache goes by its place, since transformers renamed its keyword.
        given = None, None, upload(torch.from_numpy(positions[:, None]), self._head.device), self._cache
        return model.get_decoder()(*given, inputs_embeds=model.fc(joined)[None]).last_hidden_state[0, -1:]
