"""Holds Python's garbage collector off for a while."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_FROZEN_BY_PYTHON = 10_000  # at most: 3.12 freezes a few hundred objects of its own


@contextmanager
def collector_paused() -> Iterator[None]:
    """In ComfyUI a full collection takes a third of a second, and making many objects sets off several."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """They go straight to the oldest generation, uncounted. A pause alone would only put their full collection off."""
    with collector_paused():
        gc.collect(1)  # others' young garbage may hold VRAM, and must not grow old with them
        yield
        if gc.get_freeze_count() <= _FROZEN_BY_PYTHON:  # what the host program froze must stay so
            gc.freeze()
            gc.unfreeze()
