"""Drafts, right or wrong, leave every token and every logit as they are without them."""

import gc
import itertools
import random
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from fovea_vlm import Request, load
from fovea_vlm.engine.decoder.lookahead import Lookahead
from fovea_vlm.engine.runtime import speculation
from fovea_vlm.engine.runtime.draft_model import DraftModel
from fovea_vlm.engine.runtime.runner import Runner
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import FAMILIES, TEXT_ONLY, tiny_checkpoint
from workbench.checkpoints.shrink import WINDOW
from workbench.drafting import Scripted, always_drafting, drafting_only, drafting_with, tokens_of
from workbench.parity import logit_errors, noise, uneven_requests
from workbench.replay import imitated_graphs

DRAFTED = [family for family in FAMILIES if family != "paligemma2"]  # which is left to transformers' generate
ALWAYS = "qwen3_vl", "qwen3_5", "gemma4_e2b"
SAMPLE = [pytest.param(family, marks=[] if family in ALWAYS else [pytest.mark.full]) for family in DRAFTED]
# Rounding can swap two logits within 1e-4 of each other, as seed 5 does in Qwen2.5-VL.
TEXT = Request("Hi", max_tokens=3 * WINDOW, sampling="custom", temperature=1.5, seed=6, max_megapixels=0.05)
NOTHING = {"method": None, "drafted": 0, "accepted": 0}
WRONG = {"right": lambda _: False, "wrong": lambda _: True, "partly right": lambda place: place % 5 == 0 or place == 18}


def loaded(family, **options):
    gc.collect()
    return load(tiny_checkpoint(family), **{"precision": "fp32", "device": "cpu", **options})


def asked(family):
    return TEXT if family in TEXT_ONLY else replace(TEXT, images=[noise(96, 64)])


def plain(vlm, request, inspect=None):
    tokens, report = tokens_of(Vlm(vlm.weights, speculation="off"), request, inspect)
    assert report["speculation"] == NOTHING and report["decoder"] == "fast"
    return tokens


def is_plain(tokens, vlm, request):
    """One pair of logits may be swapped, if only rounding tells them apart. Which seeds meet one depends on the CPU."""
    expected = plain(vlm, request)
    differences = ((place, list(pair)) for place, pair in enumerate(zip(tokens, expected, strict=False)))
    place, pair = next(((place, pair) for place, pair in differences if pair[0] != pair[1]), (None, []))
    places = itertools.count()

    def break_the_tie(_, logits):
        if next(places) == place and logits[pair].diff().abs() < 1e-4:
            logits[pair] = logits[pair[::-1]]

    return tokens == (plain(vlm, request, break_the_tie) if pair else expected)


@pytest.mark.parametrize("family", SAMPLE)
def test_right_wrong_and_partly_right_drafts_change_no_token_and_no_logit(family):
    vlm, request = loaded(family), replace(asked(family), seed=0)  # as `logit_errors` sets it
    expected = plain(vlm, request)
    assert len(expected) > 2 * WINDOW
    shares = {}
    for kind, is_wrong in WRONG.items():
        with drafting_with(Scripted(expected, is_wrong)), always_drafting(7, 2, 0, 4, 1):
            tokens, report = tokens_of(vlm, request)
            (errors,), _ = logit_errors(vlm, [request])
        assert tokens == expected and len(errors) == len(expected) and errors.max() < 1e-3, kind
        shares[kind] = report["speculation"]["accepted"] / report["speculation"]["drafted"]
    assert shares["wrong"] == 0 < shares["partly right"] < shares["right"] == 1


def test_a_ring_that_fills_up_in_the_middle_of_a_draft():
    vlm, request = loaded("gemma3"), replace(TEXT, prompt="a", max_tokens=WINDOW + 4)
    assert vlm.prompter.build(request).tokens + 3 < WINDOW
    expected = plain(vlm, request)
    for is_wrong in WRONG.values():
        with drafting_with(Scripted(expected, is_wrong)), always_drafting(7):
            assert tokens_of(vlm, request)[0] == expected


@pytest.mark.parametrize("family", SAMPLE)
def test_lookup_and_a_draft_model_change_no_token(family):
    vlm, request = loaded(family), asked(family)
    coarse = Vlm(vlm.weights, draft=loaded(family, precision="int4").weights)
    with drafting_only("draft_model"), always_drafting(3, 7, 0, *[0] * 9, 1):
        tokens, report = tokens_of(coarse, request)
    assert is_plain(tokens, vlm, request)
    assert report["speculation"]["method"] == "draft_model" and report["speculation"]["drafted"] > 10

    start = "one two three four five " * 2 + "one two three four six"
    repeating = replace(request, start_with=start, thinking="off", max_tokens=80)
    with always_drafting(7):
        tokens, report = tokens_of(vlm, repeating)
    assert is_plain(tokens, vlm, repeating) and not is_plain([*tokens[:-1], tokens[-1] ^ 1], vlm, repeating)
    assert report["speculation"]["method"] == "lookup"
    assert 0 < report["speculation"]["accepted"] < report["speculation"]["drafted"]


@pytest.mark.parametrize("graphs", [pytest.param(False, marks=pytest.mark.full), True])
@pytest.mark.parametrize("family", ALWAYS)
def test_a_draft_model_keeps_its_place_through_wrong_drafts_and_pauses(family, graphs, monkeypatch):
    """The model drafts for itself, so each draft is right unless its cache or its penalties have gone astray."""
    vlm, request = loaded(family), replace(asked(family), repetition_penalty=1.3, presence_penalty=1.0, max_tokens=64)
    expected, draft, dice, seen = plain(vlm, request), DraftModel.draft, random.Random(0), []

    def misled(self, answer, count):
        seen.append(draft(self, answer, count) == expected[len(answer) : len(answer) + count])
        self._runner.keep(self._sequence, 0)  # and now one that it has followed down a wrong path
        self._pending, drafted = [], expected[len(answer) : len(answer) + count]
        drafted[dice.randrange(count)] ^= dice.random() < 0.7
        for token in [answer[-1], *drafted[:-1]]:
            self._pending.append(token)
            self._runner.look_ahead(self._sequence, [token])
        return drafted

    monkeypatch.setattr(DraftModel, "draft", misled)
    vlm.weights.resident.clear()
    with imitated_graphs() if graphs else nullcontext(), drafting_only("draft_model"):
        with always_drafting(7, 3, 5, *[0] * 11, 2):
            tokens, _ = tokens_of(Vlm(vlm.weights, draft=vlm.weights), request)
        vlm.weights.resident.clear()
    assert tokens == expected and len(seen) > 6 and all(seen)


@pytest.mark.parametrize("family", ALWAYS)
def test_a_check_runs_in_a_graph(family, monkeypatch):
    vlm, request = loaded(family), asked(family)
    expected, used, run = plain(vlm, request), set(), Lookahead.run
    monkeypatch.setattr(Lookahead, "run", lambda self, *given: used.add(self) or run(self, *given))
    vlm.weights.resident.clear()
    with imitated_graphs(), drafting_with(Scripted(expected, WRONG["partly right"])), always_drafting(7, 2, 0, 4, 1):
        tokens, report = tokens_of(vlm, request)
    vlm.weights.resident.clear()
    assert tokens == expected and not [note for note in report["notes"] if "graph" in note]
    (lookahead,) = used
    assert sorted(size for size, graph in lookahead.graphs.items() if graph) == [2, 3, 5, 8]
    assert any(lookahead.replay_graphs.values()) == (family == "qwen3_5")


@pytest.mark.parametrize(
    "rule",
    [
        {"json_schema": {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 4, "maxItems": 5}},
        {"banned_phrases": "some words of the free answer"},
        {"repetition_penalty": 1.8, "presence_penalty": 2.0, "sampling": "custom", "top_k": 1},
        {"thinking": "on", "thinking_budget": 9},
        {"start_with": "Once upon a time"},
    ],
    ids=lambda rule: next(iter(rule)),
)
def test_a_rule_holds_against_drafts_that_break_it(rule):
    vlm, free = loaded("qwen3_5"), replace(TEXT, sampling="greedy", thinking="off", max_tokens=40)
    if "banned_phrases" in rule:
        rule = {"banned_phrases": vlm.prompter.answer(vlm.prompter.build(free))._vocabulary.text(plain(vlm, free)[5:9])}
    request = replace(free, **rule)
    unruled, expected = plain(vlm, free), plain(vlm, request)
    assert unruled != expected
    for script in (unruled, expected):
        with drafting_with(Scripted([*script, *[0] * 40], WRONG["right"])), always_drafting(7):
            assert tokens_of(vlm, request)[0] == expected


@pytest.mark.parametrize("limit", range(1, 13))
def test_an_answer_ends_at_its_limit(limit):
    vlm = loaded("qwen3")
    expected = plain(vlm, TEXT)
    with drafting_with(Scripted(expected, WRONG["right"])), always_drafting(7):
        assert tokens_of(vlm, replace(TEXT, max_tokens=limit))[0] == expected[:limit]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_answers_that_follow_each_other_or_end_a_batch_are_drafted(batch_size):
    vlm, requests = loaded("qwen3_5"), uneven_requests(True)
    expected = [(each.reasoning, each.text) for each in Vlm(vlm.weights, speculation="off").generate(requests)]
    with always_drafting(3):
        run = Vlm(vlm.weights, draft=vlm.weights).run(requests, batch_size=batch_size)
        assert [(each.reasoning, each.text) for each in run.in_order()] == expected
    assert run.report()["speculation"]["accepted"] > 5


def test_a_batch_is_not_drafted_and_the_report_says_that_the_draft_model_was_idle():
    vlm = loaded("qwen3")
    with always_drafting(3):
        run = Vlm(vlm.weights, draft=vlm.weights).run(TEXT.variations(2))
        report = run.report(list(run.in_order()))
    assert report["speculation"] == NOTHING and any(
        "nothing, as the answers ran as a batch" in n for n in report["notes"]
    )


def test_a_draft_model_that_is_no_smaller_gets_a_note():
    large, small = loaded("qwen3").weights, loaded("qwen3", precision="int8").weights
    for model, draft, noted in ((large, small, False), (large, large, True), (small, large, True)):
        notes = tokens_of(Vlm(model, draft=draft), replace(TEXT, max_tokens=2))[1]["notes"]
        assert any("no smaller" in note for note in notes) == noted


def test_a_draft_model_that_cannot_pay_says_so():
    weights = loaded("qwen3", precision="bf16").weights
    report = tokens_of(Vlm(weights, draft=weights), replace(TEXT, max_tokens=5))[1]
    assert report["speculation"] == NOTHING and any("cost more time than they saved" in n for n in report["notes"])


@pytest.mark.parametrize("given", [lambda request: request, lambda request: (each for each in [request])])
def test_a_program_is_told_each_note_once_and_before_its_reply(caplog, given):
    vlm = loaded("qwen3", decoder="stock", draft_model=tiny_checkpoint("qwen3"))
    for _ in range(2):
        replies = vlm.generate(given(TEXT))
        assert next(replies).tokens
        assert caplog.messages.count("Fovea: The draft model drafted nothing, as the stock decoder ran.") == 1
        replies.close()


def test_a_draft_model_that_cannot_see_drafts_from_the_text():
    vlm, request = loaded("qwen3_vl"), asked("qwen3_vl")
    with always_drafting(3):
        tokens, report = tokens_of(Vlm(vlm.weights, draft=loaded("qwen3").weights), request)
    assert tokens == plain(vlm, request) and "draft_model" in report["speculation"]["method"]
    assert any("from the text alone" in note for note in report["notes"])


def test_the_answer_outlives_a_draft_model_that_runs_out_of_memory(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("out of memory")

    vlm = loaded("qwen3")
    monkeypatch.setattr(DraftModel, "catch_up", exhausted)
    with always_drafting(3):
        tokens, report = tokens_of(Vlm(vlm.weights, draft=vlm.weights), TEXT)
    assert tokens == plain(vlm, TEXT) and any("memory ran out" in note for note in report["notes"])


def test_a_wrong_draft_that_overflows_does_not_spoil_the_answer():
    vlm = loaded("qwen3_5")
    expected, table = plain(vlm, TEXT), vlm.weights.model.get_input_embeddings()
    hook = table.register_forward_hook(lambda _, ids, out: out.masked_fill(ids[0][..., None] == bad, torch.nan))
    bad = expected[6] ^ 1
    assert bad not in expected
    try:
        with drafting_with(Scripted(expected, lambda place: place == 6)), always_drafting(7):
            tokens, report = tokens_of(vlm, TEXT)
    finally:
        hook.remove()
    assert tokens == expected and any("NaN" in note for note in report["notes"])


def test_what_cannot_draft_is_refused_with_its_cure():
    with pytest.raises(FoveaError, match=r"another vocabulary.*same family"):
        loaded("qwen3", draft_model=tiny_checkpoint("gemma3"))
    with pytest.raises(FoveaError, match="auto, off"):
        loaded("qwen3", speculation="on")
    assert loaded("qwen3", speculation="off", draft_model="no such model").draft is None
    assert loaded("qwen3", draft_model=None).draft is None
    with pytest.raises(FoveaError, match=r"draft_model cannot be loaded.*no such model"):
        loaded("qwen3", draft_model="no such model")


def test_a_draft_model_has_to_fit_beside_the_model():
    weights = loaded("qwen3").weights
    with patch.object(weights, "spare_bytes", 2**20), pytest.raises(FoveaError, match=r"room for 0.*main model leaves"):
        loaded("qwen3", draft_model=tiny_checkpoint("qwen2"))


def test_the_draft_models_own_notes_are_reported():
    draft = loaded("qwen3", precision="int8").weights
    with patch.object(draft, "notes", ("Precision auto chose int8.",)):
        notes = tokens_of(Vlm(loaded("qwen3").weights, draft=draft), replace(TEXT, max_tokens=2))[1]["notes"]
    assert "About the draft model: Precision auto chose int8." in notes


def drafts_by_clock(vlm, request, script, seconds_of_a_check, monkeypatch):
    """A plain step takes a second, and nothing else but a check takes any time."""
    now = [0.0]

    def taking(seconds, work):
        def timed(*given):
            now[0] += seconds
            return work(*given)

        return timed

    with monkeypatch.context() as patched, drafting_with(script):
        patched.setattr(speculation, "perf_counter", lambda: now[0])
        patched.setattr(speculation, "_TIMINGS", {})
        patched.setattr(Runner, "step", taking(1, Runner.step))
        patched.setattr(Lookahead, "run", taking(seconds_of_a_check, Lookahead.run))
        return tokens_of(vlm, request)[1]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_only_in_fp32_does_the_clock_decide_where_drafts_fall(precision, monkeypatch):
    vlm, request = loaded("qwen3", precision=precision), replace(TEXT, max_tokens=48)
    script = Scripted(plain(vlm, request), WRONG["right"])
    monkeypatch.setattr(speculation, "_MOST_LOST", 10**6)
    quick, slow = (drafts_by_clock(vlm, request, script, each, monkeypatch)["speculation"] for each in (1, 50))
    assert quick["drafted"] and (quick == slow) == (precision == "bf16")


def test_in_16_bits_a_drafter_that_loses_much_time_is_stopped_with_a_note(monkeypatch):
    vlm, request = loaded("qwen3", precision="bf16"), replace(TEXT, max_tokens=48)
    script = Scripted(plain(vlm, request), WRONG["right"])
    with always_drafting(3):
        quick, slow = (drafts_by_clock(vlm, request, script, each, monkeypatch) for each in (1, 50))
    assert [any("made it slower" in note for note in each["notes"]) for each in (quick, slow)] == [False, True]
    assert slow["speculation"]["drafted"] == 9 < quick["speculation"]["drafted"]
