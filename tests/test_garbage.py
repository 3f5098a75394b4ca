"""Objects that are made to last set off no full collection, and are still collected by one."""

import gc
import weakref
from contextlib import nullcontext

import pytest

from fovea_vlm.garbage import collector_paused, making_lasting_objects


class Ring:
    def __init__(self):
        self.next = self


def full_collections():
    return gc.get_stats()[2]["collections"]


@pytest.mark.parametrize(
    ("manner", "is_collected"), [(nullcontext, True), (collector_paused, True), (making_lasting_objects, False)]
)
def test_many_new_objects_and_the_work_after_them(manner, is_collected):
    young, middle, old = gc.get_threshold()
    work = (young + 1) * (middle + 2) * (old + 2)  # enough for the collector to consider one
    kept = [[] for _ in range(5 * work)]  # it makes one only once the heap has grown by a quarter
    gc.collect()
    many, before = len(gc.get_objects()) // 2, full_collections()
    with manner():
        kept += [[] for _ in range(many)]
    kept += [[] for _ in range(work)]
    assert (full_collections() > before) == is_collected


def test_garbage_among_them_goes_with_the_next_full_collection():
    with making_lasting_objects():
        ring = weakref.ref(Ring())
    assert ring()
    gc.collect()
    assert not ring()


def test_young_garbage_from_before_is_collected():
    gc.collect()
    ring = weakref.ref(Ring())
    with making_lasting_objects():
        pass
    assert not ring()


def test_what_the_host_froze_stays_frozen():
    gc.freeze()
    try:
        frozen = gc.get_freeze_count()
        with making_lasting_objects():
            pass
        assert frozen / 2 < gc.get_freeze_count() <= frozen
    finally:
        gc.unfreeze()


def test_the_collector_runs_again_after_an_error():
    with pytest.raises(KeyError), making_lasting_objects():
        raise KeyError
    assert gc.isenabled()
