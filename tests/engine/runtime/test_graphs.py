"""A graph is trusted only after its first replay, and only where the host allows graphs."""

import pytest

from fovea_vlm import Request, load
from fovea_vlm.engine.decoder import graph
from workbench.checkpoints import tiny_checkpoint
from workbench.replay import imitated_graphs

ASK = Request("Hello there", max_tokens=4, sampling="greedy")


@pytest.fixture
def vlm():
    vlm = load(tiny_checkpoint("qwen3"), precision="fp32", device="cpu")
    yield vlm
    vlm.weights.resident.clear()
    vlm.weights.allows_graphs = True


def asked(vlm):
    run = vlm.run([ASK], reuse_features=False)
    return [reply.text for reply in run.in_order()], run.report()


@pytest.mark.parametrize("in_prompts", [False, True])
def test_a_graph_that_replays_wrongly_is_not_used(vlm, monkeypatch, in_prompts):
    expected, _ = asked(vlm)
    vlm.weights.resident.clear()
    with imitated_graphs(), monkeypatch.context() as patch:
        capture = graph.captured_pieces

        def losing_a_piece(*given):
            pieces = capture(*given)
            return [*pieces[:-1], lambda: None] if (len(pieces) > 1) == in_prompts else pieces

        patch.setattr(graph, "captured_pieces", losing_a_piece)
        runs = [asked(vlm) for _ in range(2)]  # a prompt is captured when its size comes again
    assert [texts for texts, _ in runs] == [expected] * 2
    assert any("first replay differed" in note for note in runs[1][1]["notes"])


def test_the_host_may_forbid_graphs(vlm):
    expected, _ = asked(vlm)
    vlm.weights.resident.clear()
    vlm.weights.allows_graphs = False
    with imitated_graphs() as states:
        texts, report = [asked(vlm) for _ in range(2)][-1]
    assert texts == expected and not report["graph"] and not states[-1].prompt_graphs
    assert any("--disable-cuda-graphs" in note for note in report["notes"])
