"""Speculative decoding of an answer that runs alone: who drafts, how much, and what came of it."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from time import perf_counter
from weakref import WeakKeyDictionary

import torch

from ...errors import FoveaError
from ...kernels.profiles.gpu import describe, is_out_of_memory
from ..families.reader import Declined
from ..loading.weights import Weights
from .context import ActiveRequest, Context
from .draft_assistant import DraftAssistant
from .draft_costs import Estimates, Timings
from .draft_head import DraftHead
from .draft_length import LENGTHS, DraftLength, round_cost
from .draft_model import DraftModel
from .draft_sampler import DraftSampler
from .drafter import Drafter
from .lookup import Lookup
from .runner import Runner
from .sequence import Sequence
from .trail import Trail

_TIMINGS: WeakKeyDictionary[Weights, Timings] = WeakKeyDictionary()
_MOST_LOST, _MOST_LOST_SHARE = 16, 0.05  # steps, and a share of the answer, before the clock overrules an estimate


class Speculation:
    """For one run. A round is `is_promising`, `draft`, the scheduler's check, and `settle`."""

    def __init__(self, context: Context, runner: Runner) -> None:
        self._context, self._runner = context, runner
        self._timings = _TIMINGS.setdefault(context.weights, Timings())
        self._lost: dict[Drafter, float] = {}
        self._draft_runner: Runner | None = None
        runner.trail = Trail() if context.companion else None
        self._sequence: Sequence | None = None
        self._drafters: dict[Drafter, DraftLength] = {}
        self._offers: dict[Drafter, int] = {}
        self._step_seconds: deque[float] = deque(maxlen=3)
        self._step_began: float | None = None
        self._round: tuple[Drafter, int, float, float] | None = None  # its length, and when it and its check began

    @cached_property
    def _estimates(self) -> Estimates:
        """Made after the first token, which should not wait for it."""
        runner = self._runner
        return Estimates(runner.decoder, describe(self._context.weights.device), set(runner.compression.matrices))

    @property
    def _goes_by_clock(self) -> bool:
        return self._context.weights.dtype == torch.float32

    def is_promising(self, sequence: Sequence, work: ActiveRequest) -> bool:
        """Asked before each step. The newest token is still on the device, and waiting for it has to be worth it."""
        if sequence is not self._sequence:
            self._begin(sequence)
        now, answer = perf_counter(), work.answer.tokens
        if self._step_began is not None:
            self._step_seconds.append(now - self._step_began)
        self._step_began, self._offers = now, {}
        for drafter, length in self._drafters.items() if self._step_seconds else ():
            length.count_step()
            if (backlog := drafter.backlog(answer)) is not None and (count := length.choose(backlog)):
                self._offers[drafter] = count
        return bool(self._offers)

    def draft(self, work: ActiveRequest) -> list[int]:
        answer, room = work.answer.tokens, work.prompt.max_tokens - len(work.answer.tokens) - 1
        for drafter, count in self._offers.items() if room else ():
            began, drafted = perf_counter(), []
            with self._doing_without(drafter):
                drafter.catch_up(answer)
                ready = perf_counter()
                drafted = drafter.draft(answer, min(count, room))
            if drafted:
                self._round, self._step_began = (drafter, len(drafted), began, perf_counter()), None
                self._timings.record(self._name(drafter), self._steps_since(ready) / len(drafted))
                return drafted
        return []

    def settle(self, accepted: int, answered: int) -> None:
        assert self._round is not None
        drafter, drafted, began, check_began = self._round
        if drafted in LENGTHS:
            self._timings.record(drafted, self._steps_since(check_began))
        self._context.journal.drafts[drafter.method].update(drafted=drafted, accepted=accepted)
        if self._goes_by_clock:
            return self._drafters[drafter].record(drafted, accepted, self._steps_since(began))
        name = self._name(drafter)
        self._drafters[drafter].record(drafted, accepted, round_cost(self._estimates, name, drafted))
        if self._timings.is_settled(drafted):
            self._lost[drafter] += round_cost(self._timings, name, drafted) - accepted - 1
        if self._lost[drafter] > _MOST_LOST + _MOST_LOST_SHARE * answered:
            del self._drafters[drafter]
            self._context.journal.note(
                f"An answer went on without its drafter ({drafter.method}), which made it slower. Its seed may give "
                "another text next time. Set speculation to off to avoid both."
            )

    def give_up(self, reason: str) -> None:
        """For the rest of this answer."""
        self._drafters.clear()
        self._context.journal.note(f"An answer went on without speculation, as {reason}.")

    def end(self) -> None:
        if self._draft_runner:
            self._draft_runner.end()

    def _begin(self, sequence: Sequence) -> None:
        self._sequence, self._step_began = sequence, None
        self._step_seconds.clear()
        costs = self._timings if self._goes_by_clock else self._estimates
        self._drafters = {each: DraftLength(costs, self._name(each)) for each in self.drafters_for(sequence)}
        self._lost = dict.fromkeys(self._drafters, 0.0)

    def drafters_for(self, sequence: Sequence) -> list[Drafter]:
        """The first that has something to offer drafts."""
        drafters: list[Drafter] = [Lookup(sequence.ids, sequence.prompt.max_tokens)]
        context, runner, vocabulary = self._context, self._runner, self._runner.decoder.head.rows
        if context.draft:
            with self._doing_without(None):
                own = self._draft_runner = self._draft_runner or Runner(context.draft, alone=True)
                sampler = DraftSampler(context, sequence, min(vocabulary, own.decoder.head.rows))
                drafters.append(DraftModel(context.draft, own, sequence, sampler))
                self._estimates.add_draft_model(self._name(drafters[-1]), own.decoder)
        elif (companion := context.companion) and runner.trail:
            given = sequence, runner.trail, DraftSampler(context, sequence, vocabulary)
            if companion.family.is_assistant:
                drafters.append(DraftAssistant(companion, runner, *given))
            else:
                drafters.append(DraftHead(companion, runner.compression, *given))
            self._estimates.add_companion(self._name(drafters[-1]), companion)
        return drafters

    @contextmanager
    def _doing_without(self, drafter: Drafter | None) -> Iterator[None]:
        """The answer does not need a drafter that fails."""
        try:
            yield
        except (Declined, FoveaError, RuntimeError, MemoryError) as error:
            if not (isinstance(error, Declined | FoveaError) or is_out_of_memory(error)):
                raise
            reason = "memory ran out" if is_out_of_memory(error) else str(error).rstrip(".")
            self._context.journal.note(f"An answer went on without its drafter ({reason}).")
            if drafter:
                del self._drafters[drafter]

    def _name(self, drafter: Drafter) -> tuple[str, ...]:
        weights = self._context.draft.weights if self._context.draft else self._context.companion
        return (drafter.method, weights.name, weights.precision) if weights else (drafter.method,)

    def _steps_since(self, began: float) -> float:
        return (perf_counter() - began) / min(self._step_seconds)
