import json

import pytest
import torch

from fovea_vlm.engine.diagnostics.chart import bar_chart
from fovea_vlm.engine.diagnostics.compare import compare_backends
from fovea_vlm.engine.diagnostics.standings import table
from fovea_vlm.engine.vlm import load
from fovea_vlm.errors import FoveaError
from fovea_vlm.patches.attention.eager import Eager
from fovea_vlm.patches.attention.names import CHOICES
from workbench.checkpoints import tiny_checkpoint
from workbench.parity import noise

IMAGE = noise(96, 64)
BEST = (0x1F, 0x6F, 0xD0)


@pytest.fixture(scope="module")
def vlm():
    return load(tiny_checkpoint("qwen3_vl"), device="cpu", precision="fp32")


def test_every_backend_is_measured_or_says_why_not(vlm):
    watched = []
    report = json.loads(json.dumps(compare_backends(vlm, IMAGE, lambda number, _: watched.append(number))))
    results = report["backends"]
    assert tuple(results) == CHOICES and report["reference"] == "sdpa"
    assert [CHOICES[number] for number in dict.fromkeys(watched)] == ["auto", "sdpa", "eager"]
    for name in ("sdpa", "eager"):
        assert results[name]["attention"]["vision"] == {name: 2}  # so no cached features stood in
        assert results[name]["vision_ms"] > 0 and results[name]["prefill_ms"] > 0
    assert results["sdpa"]["error"] == 0 < results["eager"]["error"] < 1e-4
    assert "Triton" in results["sage"]["not_run"]
    assert bar_chart(report).mode == "RGB"


def test_a_backend_that_does_not_fit_says_so(vlm, monkeypatch):
    run = Eager.run

    def too_big(self, call, operands):
        if call.phase == "vision":
            raise torch.OutOfMemoryError
        return run(self, call, operands)

    monkeypatch.setattr(Eager, "run", too_big)
    report = compare_backends(vlm, IMAGE)
    assert report["reference"] == "sdpa" and "memory" in report["backends"]["eager"]["not_run"]


def test_a_model_that_cannot_see_is_an_error():
    with pytest.raises(FoveaError, match="image"):
        compare_backends(load(tiny_checkpoint("qwen3"), device="cpu"), IMAGE)


def test_the_charts_bars_are_in_proportion_and_mark_the_best():
    def best_bar(ours):
        backends = {"sdpa": {"vision_ms": 100.0}, "rdna4_h72": {"vision_ms": ours}, "sage": {"not_run": "why\n" * 999}}
        facts = dict(model="模型 " * 99, precision="bf16", picture=[8, 8], reference="eager", card={"name": "GPU"})
        chart = bar_chart(facts | {"backends": backends})
        return next(count for count, colour in chart.getcolors(2**16) if colour == BEST)

    assert best_bar(50.0) / best_bar(25.0) == pytest.approx(2, rel=0.05)


def timed(*runs, kernel):
    return {"vision_ms": runs[1], "ranges": {"vision_ms": [runs[0], runs[2]]}, "attention": {"vision": {kernel: 2}}}


@pytest.mark.parametrize(
    ("rival", "expected"),
    [
        (timed(119, 120, 121, kernel="b"), ["100.0 best", "120.0"]),
        (timed(102, 102, 102, kernel="b"), ["100.0 tie", "102.0 tie"]),  # too close to matter
        (timed(100, 120, 130, kernel="b"), ["100.0 tie", "120.0 tie"]),  # its runs overlap
        (timed(119, 120, 121, kernel="a"), ["100.0 tie", "120.0 tie"]),  # the same kernel ran
    ],
)
def test_no_winner_is_marked_inside_the_noise(rival, expected):
    backends = {"sdpa": timed(99, 100, 101, kernel="a"), "eager": rival, "sage": {"not_run": "why"}}
    assert table(backends) == [["Backend", "Vision, ms"], ["sdpa", expected[0]], ["eager", expected[1]]]
    facts = dict(model="m", precision="bf16", picture=[8, 8], reference="eager", card={"name": "GPU"})
    colours = {colour for _, colour in bar_chart(facts | {"backends": backends}).getcolors(2**16)}
    assert (BEST in colours) == ("best" in expected[0])
