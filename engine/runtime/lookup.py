"""Drafts by finding the answer's last tokens earlier in the prompt or the answer, and taking what followed there."""

from collections.abc import Sequence

import numpy as np

_SHORTEST_MATCH = 4  # in free text, the token after a match of two or three is mostly another
_LONGEST_MATCH = 12  # enough to tell two places apart


class Lookup:
    method = "lookup"

    def __init__(self, prompt: np.ndarray, max_tokens: int) -> None:
        self._text = np.concatenate([prompt, np.zeros(max_tokens, prompt.dtype)])
        self._start = self._length = len(prompt)

    def backlog(self, answer: Sequence[int]) -> int | None:
        return 0 if len(self._continuation(answer, _SHORTEST_MATCH - 1)) else None

    def catch_up(self, answer: Sequence[int]) -> None:
        known, self._length = self._length, self._start + len(answer)
        self._text[known : self._length] = answer[known - self._start :]

    def draft(self, answer: Sequence[int], count: int) -> list[int]:
        following = self._continuation(answer, _SHORTEST_MATCH)[:count]
        # One that reaches the end goes round again, as the text then repeats itself.
        return list(map(int, np.resize(following, count))) if len(following) else []

    def _continuation(self, answer: Sequence[int], shortest: int) -> np.ndarray:
        """What followed the longest match; of equals, the latest."""
        self.catch_up(answer)
        text = self._text[: self._length]
        ends, matched = np.flatnonzero(text[:-1] == text[-1]), 1
        while len(ends) and matched < _LONGEST_MATCH:
            ends_inside = ends[ends >= matched]
            longer = ends_inside[text[ends_inside - matched] == text[-1 - matched]]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        return text[ends[-1] + 1 :] if matched >= shortest else text[:0]
