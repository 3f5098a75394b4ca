"""Requests from an iterator that may wait, even for the replies to its earlier requests."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import copy_context
from itertools import chain, islice
from queue import Empty, Queue
from threading import Event, Thread

from ..request import Request

_AHEAD = 12
_PATIENCE_SECONDS = 0.1  # an iterator that is merely busy keeps its batch together


def bursts(requests: Iterable[Request]) -> Iterator[Iterable[Request]]:
    """The requests in order, in groups that end wherever the iterator keeps us waiting. Use up each before the next."""
    arrived: Queue[Request | BaseException] = Queue(_AHEAD)
    abandoned = Event()
    last: list[BaseException] = []

    def read() -> None:
        try:
            for request in requests:
                arrived.put(request)
                if abandoned.is_set():
                    return
            raise StopIteration
        except BaseException as ending:
            arrived.put(ending)

    def burst() -> Iterator[Request]:
        with suppress(Empty):
            while not isinstance(item := arrived.get(timeout=_PATIENCE_SECONDS), BaseException):
                yield item
            last.append(item)

    Thread(target=copy_context().run, args=(read,), name="fovea", daemon=True).start()
    try:
        while not last:
            first = list(islice(rest := burst(), _AHEAD))
            if first:  # as a list, a short burst tells its length, and gets no more rows than it needs
                yield first if len(first) < _AHEAD else chain(iter(first), rest)
            del first
    finally:
        abandoned.set()
        with suppress(Empty):
            while True:
                arrived.get_nowait()
    if not isinstance(last[0], StopIteration):
        raise last[0]
