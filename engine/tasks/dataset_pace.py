"""Estimates the time that a run has left."""

from collections.abc import Callable
from time import monotonic

_SECONDS_TO_MEASURE = 1.0


class Pace:
    """Counts tokens, not files: when the first file of a batch ends, the other 63 are nearly done too."""

    def __init__(self, files: int, max_tokens: int, clock: Callable[[], float] = monotonic) -> None:
        self._files, self._max_tokens, self._clock = files, max_tokens, clock
        self._begun = clock()
        self._last: float | None = None
        self._lengths: dict[int, int] = {}  # of the answers that are being written
        self._ended = self._answers = self._answer_tokens = 0
        self._starts = self._steps = 0
        self._start_seconds = self._step_seconds = 0.0

    @property
    def is_upper_bound(self) -> bool:
        """Until an answer has ended, each is taken to run to max_tokens."""
        return not self._answers

    def token(self, index: int, length: int) -> None:
        now = self._clock()
        if self._last is not None:  # what came before the first token, such as compiling, does not come again
            if length == 1:
                self._starts, self._start_seconds = self._starts + 1, self._start_seconds + now - self._last
            else:
                self._steps, self._step_seconds = self._steps + 1, self._step_seconds + now - self._last
        self._last, self._lengths[index] = now, length

    def end(self, index: int) -> None:
        self._ended += 1
        if length := self._lengths.pop(index, 0):
            self._answers, self._answer_tokens = self._answers + 1, self._answer_tokens + length

    @property
    def is_measured(self) -> bool:
        return bool(self._answers) or self._step_seconds >= _SECONDS_TO_MEASURE

    def seconds_left(self) -> float:
        if not self._steps:
            return (self._clock() - self._begun) / max(self._ended, 1) * (self._files - self._ended)
        running = self._lengths.values()
        usual = self._max_tokens if self.is_upper_bound else self._answer_tokens / self._answers
        usual = max(usual, sum(running) / max(len(running), 1))  # the short answers end first
        waiting = self._files - self._ended - len(running)
        steps = waiting * (usual - 1) + sum(max(usual - length, 1) for length in running)
        return waiting * self._start_seconds / max(self._starts, 1) + steps * self._step_seconds / self._steps
