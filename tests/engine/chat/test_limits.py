"""Bad requests are refused by name, before any file is read."""

import math
from copy import deepcopy
from dataclasses import fields, replace

import pytest
from PIL import Image

from fovea_vlm.engine import limits
from fovea_vlm.engine.media import video
from fovea_vlm.engine.request import Audio, Clip, Request, Turn
from fovea_vlm.errors import FoveaError
from workbench.films import film, numbered

MISSING = "no such image.png"
BAD = {
    "instructions": [None, 1],
    "start_with": [None, ["A"]],
    "banned_phrases": [None, [1], ["x"] * 2001, "x" * 201],
    "presence_penalty": [-1, 11, float("nan"), "1"],
    "trim": ["no", None],
    "prompt": [None, b"bytes"],
    "system_prompt": [3],
    "images": [MISSING, Image.new("RGB", (1, 1)), None],
    "audio": ["audio.wav", Audio([0.0], 16000)],
    "history": ["Hello", [("question", "answer")], [Turn(Request("Hi"), None)]],
    "max_tokens": [0, 1.5, True, limits.MAX_TOKENS + 1],
    "sampling": ["Greedy"],
    "seed": [-1, 2**64, "1"],
    "max_megapixels": [0, math.nan, math.inf],
    "max_frames": [0, limits.MAX_FRAMES + 1],
    "thinking": [True],
    "thinking_budget": [-1],
    "json_schema": [None, ["type"], " " + "1" * (limits.MAX_SCHEMA_CHARACTERS + 1)],
    "temperature": [-0.1, math.nan],
    "top_p": [1.1],
    "top_k": [-1, 0.5],
    "min_p": [2],
    "repetition_penalty": [0],
}


@pytest.mark.parametrize("field", [field.name for field in fields(Request) if field.name != "video"])
def test_a_bad_value_is_refused_by_name(kit, field):
    for value in BAD[field]:
        with pytest.raises(FoveaError, match=field):
            kit("gemma4_e2b").prompter.build(replace(Request("Hello", [MISSING]), **{field: value}))


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ("Hello", "must be a Request"),
        (Request(), "empty"),
        (Request(" \r\n", system_prompt="Be brief."), "empty"),
        (Request("a" * (limits.MAX_TEXT_CHARACTERS + 1)), "Shorten"),
        (Request("cut \ud83d"), "half of a character"),
        (Request("Hi", [MISSING] * (limits.MAX_IMAGES + 1)), "1024 images"),
        (Request("Hi", video=MISSING, max_frames=1024, max_megapixels=4), "Lower max_frames"),
        (Request("Hi", video=7), "A video must be"),
        (Request("Hi", [7]), "An image must be"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_request_is_explained(kit, request_, message):
    with pytest.raises(FoveaError, match=message):
        kit("qwen3_vl").prompter.build(request_)


@pytest.fixture
def cramped(kit):
    config = deepcopy(kit("qwen3_vl").config)
    config.text_config.max_position_embeddings = 100
    return replace(kit("qwen3_vl"), config=config)


def test_a_prompt_past_the_context_is_refused(cramped):
    with pytest.raises(FoveaError, match="the context holds 100"):
        cramped.build("the cat " * 60)


def test_too_many_images_are_refused_before_the_rest_are_read(cramped):
    with pytest.raises(FoveaError, match="the context holds 100"):
        cramped.build("Hi", [Image.new("RGB", (512, 512)), MISSING])


def test_an_answer_ends_with_the_context(cramped):
    prompt = cramped.build("the cat " * 40)
    answer = cramped.prompter.answer(prompt)
    while not answer.finish_reason:
        answer.push(65)
    assert (answer.finish_reason, prompt.tokens + len(answer.tokens)) == ("length", 100)
    assert f"lowered to {len(answer.tokens)}" in prompt.notes[0]


def test_a_video_too_long_for_the_context_is_refused_before_it_is_decoded(cramped, tmp_path, monkeypatch):
    path = film(tmp_path / "a.mp4", range(64))
    assert cramped.build("Hi", video=path, max_frames=2).frames == 2
    monkeypatch.setattr(video, "FrameReader", lambda *_: pytest.fail("it was decoded"))
    for given in (path, Clip([numbered(0), *[MISSING] * 63], range(64))):
        with pytest.raises(FoveaError, match="the context holds 100"):
            cramped.build("Hi", video=given, max_frames=64)
    long = "the cat " * 60
    schema = {"type": "string", "description": long}
    for text in ({"prompt": long}, {"prompt": "Hi", "system_prompt": long}, {"prompt": "Hi", "json_schema": schema}):
        with pytest.raises(FoveaError, match="the context holds 100"):
            cramped.prompter.build(Request(video=path, max_frames=2, **text))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4_e2b", "gemma4_12b"])
@pytest.mark.parametrize(
    "words",
    [
        {"prompt": "Hi"},
        {"prompt": ""},
        {"prompt": " Why?\n", "system_prompt": "Be brief.\n", "history": [Turn(Request("Hi"), "A cat. ")] * 3},
    ],
    ids=["question", "bare", "conversation"],
)
def test_a_video_one_token_too_long_is_refused_early_and_one_that_fits_is_taken(kit, name, words):
    def within(context):
        config = deepcopy(kit(name).config)
        config.text_config.max_position_embeddings = context
        return replace(kit(name), config=config)

    times = [number * 7.3 for number in range(33)]
    fields = {"max_frames": 33, "max_megapixels": 0.01, **words}
    clip = Clip([numbered(0)] * 33, times)
    tokens = within(10**5).build(video=clip, **fields).tokens
    assert within(tokens + 1).build(video=clip, **fields).tokens == tokens
    with pytest.raises(FoveaError, match="the context holds"):  # and not that the second frame is missing
        within(tokens).build(video=Clip([numbered(0), *[MISSING] * 32], times), **fields)
