"""Draws a draft with the answer's own settings and random numbers, so that like distributions give like tokens."""

from collections.abc import Callable
from collections.abc import Sequence as Tokens

import torch
from torch import Tensor

from ..decoder.sampler import Sampler
from .context import Context
from .sequence import Sequence


class DraftSampler:
    def __init__(self, context: Context, asked: Sequence, vocabulary: int) -> None:
        """`vocabulary` is what both models know: two sizes of one family may pad theirs differently."""
        self._journal, self._sampling, self._vocabulary = context.journal, context.sampling(asked.prompt), vocabulary
        self._sampler, self._prompt = Sampler(context.weights.kernels, 1, vocabulary), torch.from_numpy(asked.ids)

    def draft(self, answer: Tokens[int], count: int, logits_after: Callable[[int], Tensor]) -> list[int]:
        """`logits_after` gets the answer's last token and then each drafted one, and gives one row."""
        known, drafted = self.known(answer), list[int]()
        self._sampler.configure(0, self._sampling, self._prompt, known)
        for place in range(len(answer), len(answer) + count):
            self._sampler.draw(logits_after((drafted or known)[-1])[:, : self._vocabulary], {0: (place, None)})
            if (drawn := self._sampler.fetch()[0]) is None:
                self._journal.note("A drafter's logits held NaN or infinity, so it drafted less.")
                break
            drafted.append(drawn)
        return drafted

    def known(self, tokens: Tokens[int]) -> list[int]:
        return [min(token, self._vocabulary - 1) for token in tokens]
