"""Drafts with a smaller model of the same vocabulary, which reads the request in its own way, images and all."""

from collections.abc import Sequence as Tokens
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from ...errors import FoveaError
from ..decoder.lookahead import MOST_TOKENS
from ..request import Request
from . import sizing
from .context import Context
from .draft_sampler import DraftSampler
from .runner import Runner
from .sequence import Sequence, sequence_of


class DraftModel:
    method = "draft_model"

    def __init__(self, context: Context, runner: Runner, asked: Sequence, sampler: DraftSampler) -> None:
        """The context and the runner are the draft model's; the rest is of the model that answers."""
        self._context, self._runner, self._sampler = context, runner, sampler
        self._request, self._prompt_tokens = asked.prompt.request, len(asked.ids)
        self._max_tokens = asked.prompt.max_tokens
        self._read: int | None = None  # the answer's tokens in its cache
        self._pending: list[int] = []

    def backlog(self, answer: Tokens[int]) -> int:
        return self._prompt_tokens + len(answer) if self._read is None else len(answer) - self._read

    def catch_up(self, answer: Tokens[int]) -> None:
        """All but the last token, whose logits `draft` needs."""
        runner, sequence = self._runner, self._sequence
        pairs = list(zip(self._pending, answer[self._read : -1], strict=False))
        kept = next((count for count, (own, true) in enumerate(pairs) if own != true), len(pairs))
        if self._pending:
            runner.keep(sequence, kept)
        unread, self._pending = self._sampler.known(answer[(self._read or 0) + kept : -1]), []
        for first in range(0, len(unread), MOST_TOKENS):
            runner.keep(sequence, len(runner.look_ahead(sequence, unread[first : first + MOST_TOKENS])))
        self._read = len(answer) - 1

    def draft(self, answer: Tokens[int], count: int) -> list[int]:
        def logits_after(token: int) -> Tensor:
            self._pending.append(token)
            return self._runner.look_ahead(self._sequence, [token])

        return self._sampler.draft(answer, count, logits_after)

    @cached_property
    def _sequence(self) -> Sequence:
        """Read at the first draft, so that the first token does not wait for it."""
        context, runner = self._context, self._runner
        try:
            prompt = context.prompter.build(self._request, compact=True)
        except FoveaError:
            prompt = context.prompter.build(_text_alone(self._request), compact=True)
            context.journal.note("It cannot take the request's media, so it drafted from the text alone.")
        prompt = replace(prompt, max_tokens=self._max_tokens)
        sequence = sequence_of(prompt, context.weights.model, context.prompter.stops, context.reuses_media)
        runner.open(1, sizing.capacity_for(sequence.reach), sequence.longest_chunk)
        sequence.row = 0
        runner.admit(sequence)
        while sequence.has_prompt_left:
            runner.step((), [sequence], ())
        return sequence


def _text_alone(request: Request) -> Request:
    history = [replace(turn, request=_text_alone(turn.request)) for turn in request.history]
    return replace(request, prompt=request.prompt or "Describe it.", images=(), video=None, audio=None, history=history)
