"""Follows one reply token by token: what may come next, when it ends, and which part is reasoning."""

from collections import deque

import numpy as np

from ..request import FinishReason, Request
from .bans import Place
from .grammar import Grammar
from .loops import is_looping
from .trimming import trimmed
from .vocabulary import Vocabulary, both
from .wording import Wording

_LEAST_ROOM, _MOST_ROOM = 64, 1024  # tokens that reasoning without a budget leaves to the answer


class Answer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        request: Request,
        max_tokens: int,
        thinks: bool,
        grammar: Grammar | None,
        wording: Wording,
        stops_loops: bool,
    ) -> None:
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.looped = False  # and so was ended early, as "length"
        self.notes: list[str] = list(grammar.notes) if grammar else []
        self._vocabulary, self._marks = vocabulary, vocabulary.thinking
        self._request, self._max_tokens = request, max_tokens
        self._grammar, self._wording, self._stops_loops = grammar, wording, stops_loops
        self._place = Place()
        self._began_thinking = self._thinks = thinks
        self._dictated = bool(grammar or wording.opening)  # so all that follows the reasoning is answer, marks too
        self._may_open = not (thinks or self._dictated)
        self._answer_from = 0  # in tokens, once the reasoning has ended
        self._forced = deque(() if thinks else wording.opening)

    @property
    def text(self) -> str:
        text = self._parts()[1]
        trims = self._request.trim and self.finish_reason == "length" and not self._grammar
        return trimmed(text) if trims else text

    @property
    def reasoning(self) -> str:
        return self._parts()[0]

    def allowed(self) -> np.ndarray | None:
        """A bit for each token that may come next, or None when any may. Masks are shared: never change one."""
        vocabulary, wording = self._vocabulary, self._wording
        if self._forced:
            return vocabulary.only([self._forced[0]])
        mask = vocabulary.sayable_after(self.tokens)
        if self._thinks:  # stopping here would leave no document, or no first words
            return both(mask, vocabulary.all_but_stops) if self._dictated else mask
        if wording.bans:
            mask = both(mask, wording.bans.allowed(self._place))
        if self._grammar:
            return self._within_schema(self._grammar, mask)
        if wording.opening and len(self.tokens) == self._answer_from + len(wording.opening):
            return both(mask, wording.after_opening)
        if self._may_open and self._request.thinking == "off" and self._marks.possible:
            return both(mask, self._marks_barred())
        return mask

    def push(self, token: int) -> None:
        self.tokens.append(token)
        if self._wording.bans:
            self._place = self._wording.bans.after(self._place, token)
        if self._forced:
            self._forced.popleft()
            if self._grammar and len(self.tokens) > self._answer_from:
                self._follow_schema(self._grammar, token)
        elif token in self._vocabulary.stops:
            self.finish_reason = "stop"
        elif self._thinks:
            self._think(token)
        elif self._grammar:
            self._follow_schema(self._grammar, token)
        else:
            self._say()
        if self._grammar and self._grammar.failure:  # like any truncated answer, and the rest of the batch goes on
            self.finish_reason = "length"
            self.notes.append(
                f"The answer was truncated, since json_schema is too hard to follow: {self._grammar.failure}."
            )
        if self.finish_reason is None and len(self.tokens) >= self._max_tokens:
            self.finish_reason = "length"
        if self.finish_reason:
            self._explain_ending()

    def _marks_barred(self) -> np.ndarray | None:
        return None if self._marks.start is None else ~self._vocabulary.only([self._marks.start])

    def _within_schema(self, grammar: Grammar, mask: np.ndarray | None) -> np.ndarray:
        valid = grammar.allowed()[: self._vocabulary.words]
        if grammar.failure:
            return self._vocabulary.only(self._vocabulary.stops)
        if mask is None:
            return valid
        if (common := valid & mask).any():
            return common
        self.notes.append("json_schema left no way round a banned phrase, so the answer holds it.")
        return valid

    def _follow_schema(self, grammar: Grammar, token: int) -> None:
        if grammar.push(token):
            self.finish_reason = "stop"

    def _say(self) -> None:
        if self._may_open:  # the mark may come after blank lines, and in pieces
            start, said = self._marks.written.start, self._vocabulary.text(self.tokens).lstrip()
            self._thinks = said.startswith(start)
            self._may_open = start.startswith(said) and not self._thinks
        if self._is_looping():
            self.looped, self.finish_reason = True, "length"

    def _think(self, token: int) -> None:
        marks, vocabulary = self._marks, self._vocabulary
        end = marks.written.end
        if end[-1] in vocabulary.piece(token) and end in vocabulary.text(self.tokens[-len(end) :]):
            # The model expects its blank line, which is no part of a dictated answer.
            self._end_reasoning(marks.after_end if self._dictated else [])
        elif reason := self._why_reasoning_must_end():
            self._end_reasoning(marks.closing)
            self.notes.append(f"The reasoning was ended {reason}.")

    def _why_reasoning_must_end(self) -> str:
        count, budget = len(self.tokens), self._request.thinking_budget
        room = min(self._max_tokens // 2, _MOST_ROOM)
        if 0 < budget < self._max_tokens - len(self._marks.closing):
            if count >= budget:
                return f"at its budget of {budget} tokens"
        elif room >= _LEAST_ROOM and count >= self._max_tokens - room:
            return f"after {count} tokens, to leave room for the answer. Raise max_tokens to let the model think longer"
        return "early, as it repeated itself" if self._is_looping() else ""

    def _end_reasoning(self, closing: list[int]) -> None:
        self._thinks = False
        self._answer_from = len(self.tokens) + len(closing)
        self._forced.extend([*closing, *self._wording.opening])

    def _is_looping(self) -> bool:
        return self._stops_loops and is_looping(self.tokens, self._vocabulary)

    def _explain_ending(self) -> None:
        if self._thinks:
            cause = "The token limit came" if self.finish_reason == "length" else "The model stopped"
            self.notes.append(
                f"{cause} during the reasoning, so there is no answer. "
                "Raise max_tokens, set a thinking_budget below it, or turn thinking off."
            )
        elif self._request.trim and self.text != self._parts()[1]:
            self.notes.append("A truncated answer was trimmed to its last whole sentence or tag.")

    def _parts(self) -> tuple[str, str]:
        """The reasoning and the answer."""
        if not self._dictated:
            ended = self.finish_reason == "stop"
            return self._marks.split(self._readable(self.tokens), self._began_thinking, ended)
        cut = len(self.tokens) if self._thinks else self._answer_from
        reasoning = self._marks.split(self._readable(self.tokens[:cut]), True, False)[0]
        return reasoning, self._readable(self.tokens[cut:]).strip()

    def _readable(self, tokens: list[int]) -> str:
        if self.finish_reason == "stop":
            return self._vocabulary.text(tokens[:-1] if tokens and tokens[-1] in self._vocabulary.stops else tokens)
        return self._vocabulary.text(tokens).rstrip("\ufffd")  # only some of a character's tokens may be here
