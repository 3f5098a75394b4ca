"""Makes speculation do what a test or a benchmark needs, whatever the clock says."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any
from unittest.mock import patch

from torch import Tensor

from fovea_vlm.engine.chat.answer import Answer
from fovea_vlm.engine.decoder.sampler import Sampler
from fovea_vlm.engine.request import Request
from fovea_vlm.engine.runtime.context import Inspect
from fovea_vlm.engine.runtime.draft_length import DraftLength
from fovea_vlm.engine.runtime.speculation import Speculation
from fovea_vlm.engine.vlm import Vlm


@dataclass(eq=False)
class Scripted:
    """A drafter that knows the answer, and gets its token wrong wherever `is_wrong` of the token's place says."""

    tokens: Sequence[int]
    is_wrong: Callable[[int], bool]
    method = "scripted"

    def backlog(self, answer: Sequence[int]) -> int:
        return 0

    def catch_up(self, answer: Sequence[int]) -> None:
        """It has nothing to read."""

    def draft(self, answer: Sequence[int], count: int) -> list[int]:
        known = [*self.tokens, *[0] * count]
        return [known[place] ^ self.is_wrong(place) for place in range(len(answer), len(answer) + count)]


def drafting_with(drafter: Scripted) -> Any:
    return patch.object(Speculation, "drafters_for", lambda *_: [drafter])


@contextmanager
def drafting_only(method: str) -> Iterator[None]:
    usual = Speculation.drafters_for
    with patch.object(Speculation, "drafters_for", lambda *given: [d for d in usual(*given) if d.method == method]):
        yield


def saying(tokens: Sequence[int]) -> Any:
    """Every draw gives the token at its place, however a step has rounded. The sampler does its usual work."""
    draw = Sampler.draw

    def forced(sampler: Sampler, logits: Tensor, rows: Any) -> Tensor:
        for row, (position, _) in rows.items():
            logits[row, tokens[position]].fill_(1e3)
        return draw(sampler, logits, rows)

    return patch.object(Sampler, "draw", forced)


def always_drafting(*lengths: int) -> Any:
    """These lengths in turn, where 0 is a plain step."""
    turns = cycle(lengths)
    return patch.object(DraftLength, "choose", lambda *_: next(turns))


def tokens_of(vlm: Vlm, request: Request, inspect: Inspect | None = None) -> tuple[list[int], dict[str, Any]]:
    """And the run's report."""
    answers: dict[int, Answer | None] = {}
    run = vlm.run([request], watch=answers.__setitem__, inspect=inspect)
    report = run.report(list(run.in_order()))
    assert answers[0] is not None
    return answers[0].tokens, report
