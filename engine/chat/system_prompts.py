"""Tokenises a long system prompt once, however many questions follow it."""

from functools import lru_cache
from typing import Any

import numpy as np

from .literals import Literals

_LONG = 200  # characters


class SystemPrompts:
    """Each `text` is a rendered conversation, with `system` in it."""

    def __init__(self, tokenizer: Any, literals: Literals) -> None:
        self._tokenizer, self._literals = tokenizer, literals
        self._remembered = lru_cache(8)(self._tokens)

    def end(self, text: str, system: str) -> int:
        """About how many tokens lead up to a long one's end, or 0."""
        return len(self._remembered(_through(text, system), False)) - 1 if len(system) > _LONG else 0

    def encode(self, text: str, system: str, adds_start: bool) -> np.ndarray:
        """A tokenizer first cuts its text at the control tokens, so the next one is where two parts can be joined."""
        if len(system) > _LONG and (seam := self._literals.next_control(text, len(_through(text, system)))):
            head, tail = self._remembered(text[: seam.end()], adds_start), self._tokens(text[seam.start() :], False)
            if head[-1] == tail[0] == self._tokenizer.convert_tokens_to_ids(seam[0]):
                return np.concatenate([head, tail[1:]])
        return self._tokens(text, adds_start)

    def _tokens(self, text: str, adds_start: bool) -> np.ndarray:
        return np.array(self._tokenizer.encode(text, add_special_tokens=adds_start), np.int64)


def _through(text: str, system: str) -> str:
    return text.partition(system)[0] + system
