"""The decoder's final hidden states for the newest tokens of a sequence that runs alone. Some drafters read them."""

from collections import deque
from collections.abc import Sequence as Items
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from .sequence import Sequence

_KEPT_TOKENS = 2048


class Stretch(NamedTuple):
    start: int
    states: Tensor  # (tokens, width)
    features: Items[tuple[int, Tensor]]  # as in a `Chunk`

    @property
    def stop(self) -> int:
        return self.start + len(self.states)


class Trail:
    """It has no gaps, and so begins with the prompt's last chunk, or after the last step shared with others."""

    def __init__(self) -> None:
        self._sequence: Sequence | None = None
        self._stretches: deque[Stretch] = deque()

    def extend(self, sequence: Sequence, states: Tensor, features: Items[tuple[int, Tensor]] = ()) -> None:
        """Before the sequence's length counts these tokens."""
        if self.start_for(sequence) is None:
            self._sequence, self._stretches = sequence, deque()
        self._stretches.append(Stretch(sequence.length, states.clone(), features))
        while self._stretches[-1].stop - self._stretches[0].stop >= _KEPT_TOKENS:
            self._stretches.popleft()

    def start_for(self, sequence: Sequence) -> int | None:
        """None unless it reaches that sequence's newest token."""
        is_current = sequence is self._sequence and self._stretches[-1].stop == sequence.length
        return self._stretches[0].start if is_current else None

    def since(self, start: int) -> Stretch:
        own = list(takewhile(lambda each: each.stop > start, reversed(self._stretches)))[::-1]
        states = torch.cat([each.states for each in own])[start - own[0].start :]
        return Stretch(start, states, [placed for each in own for placed in each.features])
