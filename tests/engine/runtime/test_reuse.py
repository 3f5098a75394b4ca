"""What is computed once and used again: prefixes of prompts, and the features of images."""

import gc
from dataclasses import replace
from itertools import pairwise

import pytest

from fovea_vlm import Request, load
from fovea_vlm.engine.decoder.state import DecodeState
from fovea_vlm.engine.request import Clip, Turn
from fovea_vlm.engine.runtime import features, prefixes, runner
from fovea_vlm.engine.runtime.sequence import MOST_CHUNK_TOKENS, _splits
from fovea_vlm.engine.vlm import Vlm
from workbench.checkpoints import tiny_checkpoint
from workbench.parity import noise

ASK = Request("Describe it.", [noise(256, 256)], max_tokens=4, sampling="custom", temperature=2)
SYSTEM = "Answer in one short sentence. " * 12


@pytest.fixture
def vlm():
    gc.collect()
    return load(tiny_checkpoint("qwen3_vl"), precision="bf16", device="cpu")


@pytest.fixture
def encoded(monkeypatch):
    """The number of items in each call of the vision encoder."""
    calls = []
    monkeypatch.setattr(runner, "encode", lambda *given: calls.append(len(given[1])) or features.encode(*given))
    return calls


def answered(vlm, *requests, **options):
    run = vlm.run(requests, **options)
    return [reply.text for reply in run.in_order()], run.report()["reused_tokens"]


def test_a_reroll_and_a_second_question_start_after_the_image_with_the_same_text(vlm):
    others = replace(ASK, seed=1), replace(ASK, prompt="What colour is it?")
    missed = [answered(vlm, each, reuse_features=False) for each in others]
    assert answered(vlm, ASK)[1] == 0
    hit = [answered(vlm, each) for each in others]
    assert [text for text, _ in hit] == [text for text, _ in missed]
    assert [reused for _, reused in missed] == [0, 0] and hit[0][1] == hit[1][1] >= 64


def test_a_batch_splits_only_the_prompts_that_share_a_beginning(vlm, monkeypatch):
    chunks, advance = [], DecodeState.advance
    monkeypatch.setattr(DecodeState, "advance", lambda *given: chunks.extend(given[3]) or advance(*given))
    other = replace(ASK, images=[noise(256, 256, 1)])
    _, reused = answered(vlm, other, ASK, replace(ASK, prompt="Why?"))
    assert reused >= 64
    assert [(each.row, each.start, each.ends_prompt) for each in chunks] == [
        *[(0, 0, True), (1, 0, False), (1, reused, True), (2, reused, True)]
    ]


def test_nothing_is_reused_for_other_pixels_another_budget_or_another_backend(vlm):
    answered(vlm, ASK)
    for row in (0, 100, 150, 255):
        (retouched := ASK.images[0].copy()).putpixel((7, row), (1, 2, 3))
        assert answered(vlm, replace(ASK, images=[retouched]))[1] == 0
    assert answered(vlm, replace(ASK, system_prompt="Be brief."))[1] == 0
    assert answered(Vlm(vlm.weights, attention="eager"), ASK)[1] == 0
    assert answered(Vlm(vlm.weights, vision_attention="eager"), ASK)[1] == 0
    clips = [Clip([noise(256, 256, seed)] * 2, [0, 1]) for seed in (1, 1, 2)]
    assert [answered(vlm, replace(ASK, images=[], video=clip))[1] > 0 for clip in clips] == [False, True, False]


def test_a_long_system_prompt_and_earlier_turns_are_reused(vlm):
    first = Request("A cat", system_prompt=SYSTEM, max_tokens=2)
    answered(vlm, first)
    system = answered(vlm, replace(first, prompt="A dog"))[1]
    second = replace(first, history=[Turn(first, "The cat is red. " * 40)])
    answered(vlm, second)
    third = replace(first, history=[*second.history, Turn(first, "It is blue.")])
    assert 64 <= system < answered(vlm, third)[1] - 160


def test_a_batch_computes_a_shared_beginning_once_and_ignores_earlier_runs(vlm, encoded):
    variations = [replace(ASK, seed=seed) for seed in range(4)]
    texts, reused = answered(vlm, *variations)
    assert encoded == [1] and len(set(texts)) > 1
    assert answered(vlm, ASK)[1] == 0
    assert reused == 3 * answered(vlm, ASK)[1] and answered(vlm, *variations) == (texts, reused)


def test_images_share_a_call_but_a_reference_is_encoded_once(vlm, encoded):
    answered(vlm, *(replace(ASK, images=[noise(64, 64, seed), noise(96, 96, 9)]) for seed in range(4)))
    assert sorted(encoded) == [1, 4]


def test_the_prefix_cache_is_bounded_and_drops_the_least_recently_used(vlm, monkeypatch):
    monkeypatch.setattr(prefixes, "CACHE_BYTES", 160 * vlm.weights.cache_bytes_per_token)  # two of these images
    asks = [replace(ASK, images=[noise(256, 256, seed)]) for seed in range(3)]
    assert [answered(vlm, asks[index])[1] > 0 for index in (0, 1, 0, 2, 0, 1)] == [
        False,
        False,
        True,
        False,
        True,
        False,
    ]


def test_what_comfyui_is_asked_for_includes_the_prefix_cache(vlm, monkeypatch):
    asked = vlm.working_bytes(ASK)
    monkeypatch.setattr("fovea_vlm.engine.vlm.CACHE_BYTES", 0)
    assert asked - vlm.working_bytes(ASK) >= 64 * vlm.weights.cache_bytes_per_token


def test_no_chunk_is_too_long_and_none_ends_inside_an_image_that_sees_itself():
    images = [(start, start + 1120) for start in range(10, 6000, 1122)]
    splits = _splits(9000, 0, [8990], [stop for _, stop in images], images)
    assert all(0 < b - a <= MOST_CHUNK_TOKENS for a, b in pairwise(splits)) and splits[-1] == 9000
    assert not [point for point in splits for first, stop in images if first < point < stop]
