"""Follows one reply token by token: what may come next, when it ends, and which part is reasoning."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..request import FinishReason, Request
from .grammar import Grammar
from .thinking import Thinking


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    logit_width: int
    stops: frozenset[int]
    thinking: Thinking
    suppressed: frozenset[int]  # by the model's maker: Gemma 4 12B would write its markers for images and audio

    @cached_property
    def sayable(self) -> np.ndarray | None:
        return ~self.only(self.suppressed) if self.suppressed else None

    def only(self, tokens: Iterable[int]) -> np.ndarray:
        mask = np.zeros(self.words, np.uint32)
        for token in tokens:
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask.view(np.int32)

    @property
    def words(self) -> int:
        return -(-self.logit_width // 32)

    def text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))


class Answer:
    def __init__(
        self, vocabulary: Vocabulary, request: Request, max_tokens: int, thinks: bool, grammar: Grammar | None
    ) -> None:
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.notes: list[str] = []
        self._vocabulary = vocabulary
        self._marks = vocabulary.thinking
        self._max_tokens = max_tokens
        self._budget = request.thinking_budget
        self._must_not_think = request.thinking == "off" and self._marks.possible
        self._thinks = thinks
        self._grammar = grammar
        self._said: list[int] = []
        self._thought: list[int] = []
        self._forced: deque[int] = deque()

    @property
    def text(self) -> str:
        return self._readable(self._said)

    @property
    def reasoning(self) -> str:
        label = self._marks.markup.label if self._marks.markup and self.tokens[:1] == [self._marks.start] else ""
        return (self._readable(self._thought) + "\n").removeprefix(label).strip()

    def allowed(self) -> np.ndarray | None:
        """A bit for each token that may come next, or None when any may."""
        if self._forced:
            return self._vocabulary.only([self._forced[0]])
        if self._grammar and self._thinks:  # stopping here would leave no document
            return ~self._vocabulary.only(self._vocabulary.stops | self._vocabulary.suppressed)
        if self._grammar:
            mask = self._grammar.allowed()[: self._vocabulary.words]
            return self._vocabulary.only(self._vocabulary.stops) if self._grammar.failure else mask
        if self._must_not_think and not self.tokens and self._marks.start is not None:
            return ~self._vocabulary.only([self._marks.start, *self._vocabulary.suppressed])
        return self._vocabulary.sayable

    def push(self, token: int) -> None:
        self.tokens.append(token)
        if self._forced:
            self._forced.popleft()
        elif token in self._vocabulary.stops:
            self.finish_reason = "stop"
        elif self._thinks:
            self._think(token)
        elif self._grammar:
            self._said.append(token)
            if self._grammar.push(token):
                self.finish_reason = "stop"
        elif token == self._marks.start and len(self.tokens) == 1:
            self._thinks = True
        else:
            self._said.append(token)
        if self._grammar and self._grammar.failure:  # like any truncated answer, and the rest of the batch goes on
            self.finish_reason = "length"
            self.notes.append(
                f"The answer was truncated, since json_schema is too hard to follow: {self._grammar.failure}."
            )
        if self.finish_reason is None and len(self.tokens) >= self._max_tokens:
            self.finish_reason = "length"
        if self.finish_reason and self._thinks:
            self._explain_missing_answer()

    def _think(self, token: int) -> None:
        marks = self._marks
        if token == marks.end:
            self._thinks = False
            if self._grammar:  # the model expects its blank line, which is no part of the document
                self._forced.extend(marks.after_end)
            return
        self._thought.append(token)
        if len(self._thought) == self._budget and marks.end is not None:
            self._thinks = False
            self._forced.extend([*marks.before_end, marks.end, *marks.after_end])
            self.notes.append(f"The reasoning was ended at its budget of {self._budget} tokens.")

    def _explain_missing_answer(self) -> None:
        cause = "The token limit came" if self.finish_reason == "length" else "The model stopped"
        self.notes.append(
            f"{cause} during the reasoning, so there is no answer. "
            "Raise max_tokens, set a thinking_budget below it, or turn thinking off."
        )

    def _readable(self, tokens: list[int]) -> str:
        text = self._vocabulary.text(tokens)
        # A character may take several tokens, and only some of them may be here.
        return (text if self.finish_reason == "stop" else text.rstrip("\ufffd")).strip()
