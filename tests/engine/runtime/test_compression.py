"""A long answer runs on compressed weights. Its logits stay right, and however it ends, every bit comes back."""

import gc
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from fovea_vlm import Request, load
from fovea_vlm.engine.decoder.compression import Compression
from fovea_vlm.engine.decoder.state import DecodeState
from fovea_vlm.engine.vlm import Vlm
from workbench.checkpoints import FAMILIES, TEXT_ONLY, tiny_checkpoint
from workbench.compressing import PLAIN_TOKENS, compressing_any_size, weight_bytes
from workbench.drafting import Scripted, always_drafting, drafting_only, drafting_with, saying, tokens_of
from workbench.parity import logit_errors, noise
from workbench.replay import imitated_graphs
from workbench.tiny_drafters import with_head

LONG = Request("Hi", max_tokens=2 * PLAIN_TOKENS + 2, sampling="custom", max_megapixels=0.05)
SAID = list(range(40, 40 + LONG.max_tokens))
ALWAYS = "qwen3_vl", "qwen3_5", "gemma4_e2b"
FAST = [
    pytest.param(each, marks=[] if each in ALWAYS else [pytest.mark.full]) for each in FAMILIES if each != "paligemma2"
]


@pytest.fixture(autouse=True)
def any_size():
    with compressing_any_size():
        yield


def loaded(folder, speculation="off"):
    gc.collect()
    vlm = load(folder, precision="bf16", device="cpu", speculation=speculation)
    vlm.weights.resident.clear()
    list(vlm.generate(replace(LONG, max_tokens=1)))  # which joins some matrices
    return vlm


@pytest.fixture
def vlm():
    vlm = loaded(tiny_checkpoint("qwen3"))
    yield vlm
    vlm.weights.resident.clear()


def watched(vlm, requests, at_token=lambda _: None):
    """For each token of a fixed answer, whether the weights' bytes were changed and its logits. And the report."""
    before, changed, logits = weight_bytes(vlm), [], []

    def inspect(_, row):
        changed.append(not torch.equal(weight_bytes(vlm), before))
        logits.append(row.float().clone())
        at_token(len(changed))

    with saying(SAID):
        run = vlm.run(requests, inspect=inspect, reuse_features=False)
        report = run.report(list(run.in_order()))
    assert torch.equal(weight_bytes(vlm), before)
    return changed, torch.stack(logits), report


def is_close(logits, expected):
    return bool(((logits - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.03)


@pytest.mark.parametrize("family", FAST)
def test_logits_equal_transformers_across_the_switch(family):
    vlm = loaded(tiny_checkpoint(family))
    request = LONG if family in TEXT_ONLY else replace(LONG, images=[noise(96, 64)])
    with imitated_graphs(), saying(SAID):
        vlm.weights.resident.clear()
        (errors,), report = logit_errors(vlm, [request])
        changed, _, _ = watched(vlm, [request])
    vlm.weights.resident.clear()
    assert changed == [False] * (PLAIN_TOKENS + 1) + [True] * (PLAIN_TOKENS + 1)
    assert report["graph"] and errors[PLAIN_TOKENS + 1 :].median() < 0.04


def test_short_answers_and_batches_leave_the_weights_alone(vlm):
    for requests in ([replace(LONG, max_tokens=2 * PLAIN_TOKENS)], [LONG, LONG]):
        assert not any(watched(vlm, requests)[0])


def test_each_answer_of_a_row_starts_on_plain_weights(vlm):
    alone, expected, _ = watched(vlm, [LONG])
    changed = []
    with saying(SAID):
        run = vlm.run([LONG, LONG], batch_size=1, inspect=lambda _, row: changed.append(row.float().clone()))
        list(run.in_order())
    assert any(alone) and is_close(torch.stack(changed), torch.cat([expected, expected]))


@pytest.mark.parametrize("where", ["between tokens", "while compressing", "while expanding"])
def test_an_interruption_loses_no_weight(vlm, where):
    before, (_, expected, _) = weight_bytes(vlm), watched(vlm, [LONG])
    (resident,) = vlm.weights.resident.values()
    operations, calls = resident.compression._operations, []

    def failing_once(operation):
        def run(*given):
            calls.append(None)
            if len(calls) == 3:
                raise KeyboardInterrupt
            operation(*given)

        return run

    def cancel(token):
        if where == "between tokens" and token == PLAIN_TOKENS + 3:
            raise KeyboardInterrupt

    if where != "between tokens":
        operations[where == "while expanding"] = failing_once(operations[where == "while expanding"])
    with pytest.raises(KeyboardInterrupt):
        watched(vlm, [LONG], cancel)
    assert torch.equal(weight_bytes(vlm), before) and torch.equal(watched(vlm, [LONG])[1], expected)


@pytest.mark.parametrize("meddling", ["another run", "a move"])
def test_whatever_a_callback_does_finds_plain_weights(vlm, meddling):
    before, first, (_, expected, _) = weight_bytes(vlm), vlm.prompt_logits(LONG), watched(vlm, [LONG])
    seen = []

    def meddle(token):
        if token == PLAIN_TOKENS + 3 and meddling == "another run":
            seen.append(is_close(Vlm(vlm.weights, decoder="stock").prompt_logits(LONG)[None], first[None]))
        elif token == PLAIN_TOKENS + 3:
            vlm.weights._place = None  # on the CPU there is nowhere else to go
            vlm.weights.offload()
            seen.append(torch.equal(weight_bytes(vlm), before))

    changed, logits, _ = watched(vlm, [LONG], meddle)
    assert seen == [True] and any(changed) and not changed[-1] and is_close(logits, expected)


def test_without_memory_for_it_the_answer_goes_on_plain(vlm):
    _, expected, _ = watched(vlm, [LONG])
    with patch.object(DecodeState, "warm_up", side_effect=torch.OutOfMemoryError("out of memory")):
        changed, logits, report = watched(vlm, [LONG])
    assert not any(changed) and is_close(logits, expected)
    assert any("uncompressed" in note for note in report["notes"])


def test_after_a_failed_self_check_the_weights_stay_plain(vlm):
    with patch.object(vlm.weights.kernels, "problems", ["A kernel failed."]):
        assert not any(watched(vlm, [LONG])[0])


@pytest.mark.parametrize("graphs", [nullcontext, imitated_graphs])
def test_drafts_are_checked_on_either_form(graphs):
    vlm = loaded(tiny_checkpoint("qwen3"), "auto")
    vlm.weights.resident.clear()
    with graphs(), drafting_with(Scripted(SAID, lambda _: True)), always_drafting(2):
        with patch.object(Compression, "compress"):
            _, expected, _ = watched(vlm, [LONG])
        changed, logits, report = watched(vlm, [LONG])
    assert changed[-1] and report["speculation"]["drafted"] > LONG.max_tokens and is_close(logits, expected)
    vlm.weights.resident.clear()


def test_the_multi_token_head_drafts_the_same_on_a_compressed_head(tmp_path):
    vlm = loaded(with_head(tiny_checkpoint("qwen3_5_moe"), tmp_path / "model"), "auto")
    (resident,) = vlm.weights.resident.values()
    assert resident.decoder.head in resident.compression.matrices
    drafts = []
    for compress in (Compression.compress, lambda _: None):
        drafts.append([])
        with (
            patch.object(Compression, "compress", compress),
            patch("fovea_vlm.engine.runtime.draft_sampler.DraftSampler.draft", _noting(drafts[-1])),
            drafting_only("multi_token_head"),
            always_drafting(1),
            saying(SAID),
        ):
            tokens_of(vlm, LONG)
    assert len(drafts[0]) > PLAIN_TOKENS + 1 and is_close(*map(torch.cat, drafts))


def _noting(logits):
    def draft(_, answer, count, logits_after):
        logits.append(logits_after(answer[-1]).float())
        return [0]

    return draft
