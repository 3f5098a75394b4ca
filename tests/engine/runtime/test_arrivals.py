"""`generate` on an iterator that waits."""

from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import pytest

from fovea_vlm import Request, load
from fovea_vlm.engine.runtime import arrivals
from workbench.checkpoints import tiny_checkpoint


@pytest.fixture
def vlm():
    return load(tiny_checkpoint("qwen3"), precision="fp32", device="cpu")


def ask(text):
    return Request(text, max_tokens=3, sampling="greedy")


@pytest.mark.parametrize("at_once", [1, 3, 14])
def test_a_queue_that_waits_for_the_replies_gets_them(vlm, at_once):
    queue, asked = Queue(), [ask(f"Number {number}") for number in range(at_once)]

    def converse():
        texts = []
        for request in asked:
            queue.put(request)
        for reply in vlm.generate(iter(queue.get, None)):
            texts.append(reply.text)
            if len(texts) == len(asked):  # only now does the next one come
                asked.append(ask(f"And {reply.text}") if len(texts) < at_once + 2 else None)
                queue.put(asked[-1])
        return texts

    with ThreadPoolExecutor() as pool:
        try:
            texts = pool.submit(converse).result(timeout=120)
        finally:
            queue.put(None)
    assert texts == [reply.text for reply in vlm.generate(asked[:-1])] and len(texts) == at_once + 2


def test_an_iterators_error_comes_after_the_replies_before_it(vlm):
    def requests():
        yield ask("One")
        raise LookupError

    replies = vlm.generate(requests())
    assert next(replies).tokens == 3
    with pytest.raises(LookupError):
        next(replies)


def test_an_iterator_that_does_not_wait_is_one_batch(monkeypatch):
    monkeypatch.setattr(arrivals, "_PATIENCE_SECONDS", 60)
    assert [list(burst) for burst in arrivals.bursts(iter(range(50)))] == [list(range(50))]
