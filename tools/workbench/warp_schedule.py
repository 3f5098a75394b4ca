"""Runs a warp-specialised Gluon kernel's own Python on numpy, under a random schedule.

Each role is a thread, and only one runs at a time. Copies and matrix products finish late: they read their inputs at
the last moment, and what they write holds NaN until then. So a missing wait gives NaN, a wrong sum or a `Hazard`.
The model knows nothing of layouts or fences, and takes the warps of a role as one.
"""

import random
import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any


class Hazard(Exception):
    """A deadlock, or a use of a barrier or of memory that is wrong on the GPU."""


class _Stopped(BaseException):
    """Unwinds a role after another has failed."""


@dataclass
class _Role:
    baton: threading.Lock = field(default_factory=threading.Lock)
    ready: Callable[[], bool] = lambda: True


class Schedule:
    """Decides who goes next among the roles and the queues of work in flight."""

    def __init__(self, seed: int) -> None:
        self._dice = random.Random(seed)
        self._speeds: dict[Hashable, float] = {}
        self._roles: dict[int, _Role] = {}
        self._queues: dict[Hashable, deque[Callable[[], None]]] = {}
        self._failure: BaseException | None = None
        self.role = 0

    def later(self, queue: Hashable, work: Callable[[], None]) -> None:
        """The work of one queue is done in order."""
        self._queues.setdefault(queue, deque()).append(work)

    def in_flight(self, queue: Hashable) -> int:
        return len(self._queues.get(queue, ()))

    def pause(self, until: Callable[[], bool] = lambda: True) -> None:
        if not self._roles:  # the roles have not started, or have ended
            return
        me = self._roles[self.role]
        me.ready = until
        self._pass_baton()
        me.baton.acquire()
        if self._failure:
            raise _Stopped

    def run(self, roles: list[Callable[[], None]]) -> None:
        self._speeds.clear()
        self._roles = {number: _Role() for number in range(len(roles))}
        threads = []
        for number, body in enumerate(roles):
            self._roles[number].baton.acquire()
            threads.append(threading.Thread(target=self._play, args=(number, body), daemon=True))
            threads[-1].start()
        self._pass_baton()
        for thread in threads:
            thread.join()
        if self._failure:
            raise self._failure
        if any(self._queues.values()):
            raise Hazard("the program ended with work in flight")

    def _play(self, number: int, body: Callable[[], None]) -> None:
        self._roles[number].baton.acquire()
        try:
            if not self._failure:
                body()
        except BaseException as error:
            self._failure = self._failure or error
        del self._roles[number]
        self._pass_baton()

    def _pass_baton(self) -> None:
        if not self._roles:
            return
        try:
            self.role = next(iter(self._roles)) if self._failure else self._next_role()
        except Exception as error:
            self._failure, self.role = error, next(iter(self._roles))
        self._roles[self.role].baton.release()

    def _next_role(self) -> int:
        while True:
            able: list[Any] = [number for number, role in self._roles.items() if role.ready()]
            able += [queue for queue, work in self._queues.items() if work]
            if not able:
                raise Hazard(f"deadlock of roles {sorted(self._roles)}")
            (chosen,) = self._dice.choices(able, [self._speed(one) for one in able])
            if isinstance(chosen, int):
                return chosen
            self._queues[chosen].popleft()()

    def _speed(self, who: Hashable) -> float:
        """Very unequal, since most races need one party to fall a whole lap behind."""
        if who not in self._speeds or self._dice.random() < 0.01:
            self._speeds[who] = 30.0 ** self._dice.randint(-2, 2)
        return self._speeds[who]


class Barrier:
    """An mbarrier: it opens when its arrivals and its bytes are all in, and then starts again."""

    def __init__(self, arrivals: int) -> None:
        self._arrivals = self._missing = arrivals
        self._bytes = self._laps = 0

    def arrive(self, expected_bytes: int = 0) -> None:
        if not self._missing:
            raise Hazard("an arrival at a barrier that only waits for bytes")
        self._missing -= 1
        self.land(-expected_bytes)

    def land(self, count: int) -> None:
        self._bytes -= count
        if not self._missing and not self._bytes:
            self._missing, self._laps = self._arrivals, self._laps + 1

    def has_opened(self, parity: int) -> bool:
        return self._laps % 2 != parity
