"""Lets calls from several threads share one batch, so that the GPU does not drain at the end of each."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import count
from typing import TYPE_CHECKING, Any

from ...errors import FoveaError
from ..request import Reply, Request
from .dataset import check_question
from .reports import merged

if TYPE_CHECKING:
    from ..vlm import Vlm

Promise = Future[Reply | FoveaError]


class SharedRun:
    def __init__(self, load: Callable[[], Vlm], template: Request, batch_size: int) -> None:
        self.report: dict[str, Any] = {}  # of everything that was answered so far
        self._batch_size = batch_size
        self._waiting: deque[tuple[Request, Promise]] = deque()
        self._engine = ThreadPoolExecutor(1, "fovea-engine")
        # Each thread that uses torch keeps its own OpenMP threads, and with more of them than cores all run slower.
        self._vlm = self._engine.submit(load).result()
        self._engine.submit(check_question, self._vlm, template).result()

    def answer(self, requests: Iterable[Request]) -> list[Reply | FoveaError]:
        asked = [(request, Promise()) for request in requests]
        try:
            self._waiting.extend(asked)
            self._engine.submit(self._answer_waiting)
            return [promise.result() for _, promise in asked]
        finally:
            for _, promise in asked:  # after Ctrl+C, only the answers under way are finished
                promise.cancel()

    def _answer_waiting(self) -> None:
        if not self._waiting:  # they joined the run before
            return
        arrivals, earlier = _Arrivals(self._waiting), [self.report] if self.report else []
        try:
            with closing(self._vlm.run(arrivals, batch_size=self._batch_size, reuse_features=False)) as run:
                for index, outcome in run:
                    self.report = merged([*earlier, run.report()])
                    arrivals.taken.pop(index).set_result(outcome)
        except BaseException as error:  # or the callers would wait for ever
            deque(arrivals, maxlen=0)
            for promise in arrivals.taken.values():
                promise.set_exception(error)


class _Arrivals(Iterator[Request]):
    """Goes on after it has run dry, which a generator cannot. The engine asks again whenever it has room."""

    def __init__(self, waiting: deque[tuple[Request, Promise]]) -> None:
        self.taken: dict[int, Promise] = {}
        self._waiting, self._indexes = waiting, count()

    def __next__(self) -> Request:
        while self._waiting:
            request, promise = self._waiting.popleft()
            if promise.set_running_or_notify_cancel():
                self.taken[next(self._indexes)] = promise
                return request
        raise StopIteration
