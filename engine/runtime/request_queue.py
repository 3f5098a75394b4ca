"""Prepares requests a little ahead of the GPU, on other threads."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from threading import Event
from time import perf_counter
from typing import Any

from ...errors import FoveaError
from ..cancellation import cancelled_by
from ..request import Request

_AHEAD, _THREADS = 12, 4
_READERS = ThreadPoolExecutor(_THREADS, "fovea")


@dataclass
class Job:
    index: int
    request: Request
    future: Future[Any] | None = None
    started: float = 0.0  # when the GPU's thread first turned to it
    is_retry: bool = False  # of an answer that looped


class RequestQueue:
    def __init__(
        self, requests: Iterable[Request], prepare: Callable[[Request], Any], waiting: Callable[[int], None]
    ) -> None:
        """`waiting` is called with a request's index while it is not ready, and may raise."""
        self._source = enumerate(requests)
        self._prepare, self._waiting = prepare, waiting
        self._queue: deque[Job] = deque()
        self._cancelled = Event()

    def peek(self) -> tuple[Job, Any] | None:
        """The next job, with what was prepared of it or the FoveaError that says why nothing was."""
        self.read_ahead(_THREADS)
        if not self._queue:
            return None
        first = self._queue[0]
        first.started = first.started or perf_counter()
        assert first.future is not None
        while not wait([first.future], timeout=0.1).done:
            self._waiting(first.index)
        return first, first.future.result()

    def read_ahead(self, count: int = _AHEAD) -> None:
        """The readers hold up the launches, so the most are best asked for when the device has work."""
        while len(self._queue) < count and (numbered := next(self._source, None)):
            self._queue.append(Job(*numbered))
        for job in islice(self._queue, count):
            job.future = job.future or _READERS.submit(self._prepared, job.request, self._cancelled)

    def pop(self) -> None:
        self._queue.popleft().future = None  # the job outlives its pixels

    def put_back(self, jobs: Iterable[Job]) -> None:
        self._queue.extendleft(sorted(jobs, key=lambda job: job.index, reverse=True))

    def prepare_with(self, prepare: Callable[[Request], Any]) -> None:
        self._prepare = prepare
        self.cancel()

    def cancel(self) -> None:
        self._cancelled.set()
        self._cancelled = Event()
        for job in self._queue:
            if job.future:
                job.future.cancel()
            job.future = None

    def _prepared(self, request: Request, cancelled: Event) -> Any:
        try:
            with cancelled_by(cancelled):
                return self._prepare(request)
        except FoveaError as error:
            return error
        except Exception as error:  # one odd file must not end a folder's run
            failure = FoveaError(
                f"This request could not be prepared ({type(error).__name__}: {error}). Please report it."
            )
            failure.__cause__ = error
            return failure
