"""Turns requests into prompts a little ahead of the GPU, on other threads."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from time import perf_counter

from ...errors import FoveaError
from ..chat.prompt import Prompt
from ..request import Request

_AHEAD = 12  # each prepared megapixel holds up to 25 MB
_READERS = ThreadPoolExecutor(4, "fovea")


@dataclass
class Job:
    index: int
    request: Request
    future: Future[Prompt] | None = None
    started: float = 0.0  # when the GPU's thread first turned to it


class RequestQueue:
    def __init__(
        self, requests: Iterable[Request], build: Callable[[Request], Prompt], waiting: Callable[[int], None]
    ) -> None:
        """`waiting` is called with a request's index while its prompt is not ready, and may raise."""
        self._source = enumerate(requests)
        self._build, self._waiting = build, waiting
        self._queue: deque[Job] = deque()

    def peek(self) -> tuple[Job, Prompt | FoveaError] | None:
        while len(self._queue) < _AHEAD and (numbered := next(self._source, None)):
            self._queue.append(Job(*numbered))
        if not self._queue:
            return None
        first = self._queue[0]
        first.started = first.started or perf_counter()
        for job, _ in zip(self._queue, range(_AHEAD), strict=False):
            job.future = job.future or _READERS.submit(self._build, job.request)
        assert first.future is not None
        while not wait([first.future], timeout=0.1).done:
            self._waiting(first.index)
        try:
            return first, first.future.result()
        except FoveaError as error:
            return first, error

    def pop(self) -> None:
        self._queue.popleft().future = None  # the job outlives its pixels

    def put_back(self, jobs: Iterable[Job]) -> None:
        self._queue.extendleft(sorted(jobs, key=lambda job: job.index, reverse=True))

    def close(self) -> None:
        while self._queue:
            if future := self._queue.pop().future:
                future.cancel()
