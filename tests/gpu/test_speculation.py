"""Drafts, checked in graphs on the Triton kernels."""

from dataclasses import replace

import pytest

from fovea_vlm import Request, load
from fovea_vlm.engine.runtime import speculation
from fovea_vlm.engine.vlm import Vlm
from workbench.checkpoints import FAMILIES, tiny_checkpoint
from workbench.checkpoints.shrink import WINDOW
from workbench.drafting import Scripted, always_drafting, drafting_only, drafting_with, tokens_of
from workbench.hidden import triton_hidden
from workbench.parity import logit_errors, noise
from workbench.tiny_drafters import assistant_of, with_head

pytestmark = pytest.mark.gpu
TEXT = Request("Hi", max_tokens=3 * WINDOW, sampling="custom", temperature=1.5, seed=6, max_megapixels=0.05)
WRONG = lambda _: False, lambda _: True, lambda place: place % 5 == 0


def plain(vlm, request):
    return tokens_of(Vlm(vlm.weights, speculation="off"), request)[0]


def assert_graphed(report, kernels="triton"):
    assert report["graph"] and set(report["kernels"].values()) == {kernels}, report
    assert not [note for note in report["notes"] if "captured" in note or "went on without" in note]


@pytest.fixture(autouse=True)
def patient_clock(monkeypatch):
    """These tests share the GPU, and draft whatever it costs."""
    monkeypatch.setattr(speculation, "_MOST_LOST", 10**9)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "paligemma2"])
def test_right_wrong_and_partly_right_drafts_change_no_token(family):
    vlm, request = load(tiny_checkpoint(family), precision="fp32"), replace(TEXT, presence_penalty=1.0)
    expected = plain(vlm, request)
    for is_wrong in WRONG:
        with drafting_with(Scripted(expected, is_wrong)), always_drafting(7, 2, 0, 4, 1):
            tokens, report = tokens_of(vlm, request)
        assert tokens == expected and report["speculation"]["drafted"] > WINDOW
        assert_graphed(report)


@pytest.mark.parametrize(
    ("family", "precision"), [("qwen3_vl", "bf16"), ("qwen3_5_moe", "int4"), ("gemma4_e4b", "int4")]
)
def test_checks_in_16_bits_have_transformers_logits(family, precision):
    vlm, request = load(tiny_checkpoint(family), precision=precision), replace(TEXT, seed=0)
    with drafting_with(Scripted(plain(vlm, request), WRONG[2])), always_drafting(7, 3, 0, 1):
        (errors,), report = logit_errors(vlm, [request])
    assert 0 < report["speculation"]["accepted"] < report["speculation"]["drafted"] and errors.median() < 0.04
    assert_graphed(report)


def test_checks_are_graphed_without_triton():
    with triton_hidden():
        vlm = load(tiny_checkpoint("qwen3_5"), precision="int4")
        with drafting_with(Scripted(plain(vlm, TEXT), WRONG[2])), always_drafting(7, 3, 0, 1):
            (errors,), report = logit_errors(vlm, [TEXT])
    assert report["speculation"]["drafted"] and errors.median() < 0.04
    assert_graphed(report, "torch")


def drafting_vlm(method, precision, folder):
    if method == "multi_token_head":
        return load(with_head(tiny_checkpoint("qwen3_5"), folder / "model"), precision=precision)
    if method == "assistant":
        return load(tiny_checkpoint("gemma4_e2b"), precision=precision, draft_model=assistant_of("gemma4_e2b", folder))
    weights = load(tiny_checkpoint("qwen3_vl"), precision=precision).weights
    return Vlm(weights, draft=load(tiny_checkpoint("qwen3_vl"), precision="int8").weights)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("method", ["draft_model", "multi_token_head", "assistant"])
def test_each_drafter_gives_one_text_for_a_seed_with_and_without_a_reused_prefix(method, precision, tmp_path):
    vlm = drafting_vlm(method, precision, tmp_path)
    request, runs = replace(TEXT, images=[noise(96, 64)], system_prompt="Be brief. " * 40), []
    vlm.weights.resident.clear()
    for _ in range(2):
        with drafting_only(method), always_drafting(3, 7, 0, 1):
            runs.append(tokens_of(vlm, request))
        assert_graphed(runs[-1][1])
    (first, cold), (second, warm) = runs
    assert first == second and cold["speculation"] == warm["speculation"] and warm["speculation"]["method"] == method
    assert warm["reused_tokens"] > cold["reused_tokens"]
    assert precision == "bf16" or first == plain(vlm, request)


def test_auto_drafts_a_text_that_repeats_and_does_so_alike_each_time():
    vlm = load(tiny_checkpoint("qwen3"), precision="bf16")
    request = replace(TEXT, start_with="one two three four five " * 8, thinking="off", max_tokens=200)
    (first, cold), (second, warm) = (tokens_of(vlm, request) for _ in range(2))
    assert first == second and cold["speculation"] == warm["speculation"] and warm["speculation"]["accepted"] > 10
