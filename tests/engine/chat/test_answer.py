"""Stop tokens, and reasoning in each family's markup."""

from dataclasses import replace
from itertools import pairwise
from random import Random

import numpy as np
import pytest
import torch
from transformers import GenerationConfig, NoBadWordsLogitsProcessor

from fovea_vlm.errors import FoveaError
from workbench.checkpoints.templates import chat_template
from workbench.parity import noise

ALWAYS_THINKS = chat_template("Qwen3-VL").replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
QWEN, GEMMA = ("<think>", "</think>"), ("<|channel>", "<channel|>")
THINKERS = {"qwen3": QWEN, "qwen3_5": QWEN, "Qwen3.5-0.8B": QWEN, "gemma4_e2b": GEMMA, "gemma-4-31B-it": GEMMA}


def permitted(answer):
    mask = answer.allowed()
    return None if mask is None else set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")))


def said(model, answer, text):
    for token in model.ids(text):
        assert answer.finish_reason is None
        assert token in (permitted(answer) or {token})
        answer.push(token)
    return answer


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("qwen3_5", "<|im_end|>"),
        ("qwen3_5", "<|endoftext|>"),
        ("gemma3", "<end_of_turn>"),
        ("gemma4_12b", "<turn|>"),
        ("smolvlm", "<end_of_utterance>"),
    ],
)
def test_the_end_of_turn_stops_even_without_a_generation_config(kit, name, end):
    model = replace(kit(name), generation_config=GenerationConfig())
    answer = said(model, model.answer("Hi", thinking="off"), f" A cat.\n{end}")
    assert (answer.text, answer.finish_reason) == ("A cat.", "stop")


def test_the_generation_config_adds_stop_tokens(kit):
    model = replace(kit("qwen2"), generation_config=GenerationConfig(eos_token_id=kit("qwen2").ids("!")))
    assert said(model, model.answer("Hi"), "Yes!").text == "Yes"


@pytest.mark.parametrize("name", ["qwen2", "gemma3_text"])
def test_half_a_character_is_never_shown(kit, name):
    answer, shown = kit(name).answer("Hi", max_tokens=6), []
    for token in kit(name).ids("猫,🐈")[:6]:
        answer.push(token)
        shown.append(answer.text)
    assert set(shown) <= {"", "猫", "猫,"}
    assert (answer.text, answer.finish_reason) == ("猫,", "length")


def test_a_logit_that_has_no_token_writes_nothing(kit):
    answer = said(kit("qwen2"), kit("qwen2").answer("Hi"), "a")
    answer.push(kit("qwen2").config.vocab_size - 1)
    assert answer.text == "a"


@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_has_its_own_output(kit, name):
    model, (start, end) = kit(name), THINKERS[name]
    prompt = model.build("Hi", thinking="on")
    assert model.shown(prompt).removesuffix("\n").removesuffix("thought").endswith(start)
    assert ("<|think|>" in model.shown(prompt)) == (start == GEMMA[0])
    answer = said(model, model.prompter.answer(prompt), f"thought\nof cats\n{end}\n\nA cat.{model.tokenizer.eos_token}")
    assert (answer.reasoning, answer.text, answer.notes) == ("thought\nof cats", "A cat.", [])


@pytest.mark.parametrize(
    ("name", "thinks"),
    [("qwen3", True), ("qwen3_5", True), ("Qwen3.5-0.8B", False), ("gemma4_e2b", False), ("qwen3_vl", False)],
)
def test_auto_follows_the_template(kit, name, thinks):
    assert kit(name).build("Hi").thinks == thinks


@pytest.mark.parametrize("name", THINKERS)
def test_a_limit_inside_the_reasoning_leaves_no_answer_and_says_so(kit, name):
    answer = said(kit(name), kit(name).answer("Hi", thinking="on", max_tokens=64), " cat" * 64)
    assert (answer.text, answer.reasoning.split(), answer.finish_reason) == ("", ["cat"] * 64, "length")
    assert "during the reasoning" in answer.notes[0]


@pytest.mark.parametrize("name", THINKERS)
def test_the_budget_closes_the_reasoning(kit, name):
    model, (_, end) = kit(name), THINKERS[name]
    answer = said(model, model.answer("Hi", thinking="on", thinking_budget=3), " a red cat")
    while forced := permitted(answer):
        (token,) = forced
        answer.push(token)
    assert model.tokenizer.decode(answer.tokens[3:]).strip() == end
    assert (said(model, answer, "Yes").text, answer.reasoning) == ("Yes", "a red cat")
    assert "budget of 3" in answer.notes[0]


@pytest.mark.parametrize("images", [[], [noise(64, 64)]])
@pytest.mark.parametrize("name", [name for name in THINKERS if name != "qwen3"])
def test_thinking_off_leaves_no_way_into_the_reasoning(kit, name, images):
    model, (start, end) = kit(name), THINKERS[name]
    prompt = model.build("Hi", images, thinking="off")
    assert model.count(prompt, start) == model.count(prompt, end)
    answer = model.prompter.answer(prompt)
    assert set(range(1024)) - permitted(answer) == set(model.ids(start))
    assert (said(model, answer, "A cat.").text, answer.reasoning, permitted(answer)) == ("A cat.", "", None)


def test_a_thinking_release_is_known_by_its_template(kit):
    model = kit("qwen3_vl", ALWAYS_THINKS)
    assert model.build("Hi").thinks
    prompt = model.build("Hi", thinking="off")
    assert model.shown(prompt).endswith("assistant\n<think>\n\n</think>\n\n")
    assert "trained to think" in prompt.notes[0]


def test_reasoning_that_nobody_asked_for_stays_out_of_the_answer(kit):
    model = kit("gemma4_e2b")
    answer = said(model, model.answer("Hi"), "<|channel>thought\nHm.<channel|>A cat.")
    assert (answer.reasoning, answer.text) == ("Hm.", "A cat.")


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "Qwen3-VL-4B-Instruct"])
def test_a_model_that_cannot_think_says_so(kit, name):
    with pytest.raises(FoveaError, match="does not think"):
        kit(name).build("Hi", thinking="on")
    assert kit(name).answer("Hi", thinking="off").allowed() is None


def in_pieces(model, text, random):
    """The text's tokens, with more boundaries at random places, inside marks too."""
    cuts = sorted({0, len(text), *random.sample(range(len(text)), random.randrange(len(text) // 2))})
    return [token for start, end in pairwise(cuts) for token in model.ids(text[start:end])]


@pytest.mark.parametrize("name", ["qwen2", "qwen3_5", "gemma4_e2b"])  # the first has no tokens for the marks
def test_reasoning_stays_out_of_the_answer_wherever_its_marks_are_split(kit, name):
    model, random = kit(name), Random(0)
    start, end = THINKERS.get(name, QWEN)
    opening = start + "thought\n" * (start == GEMMA[0])
    for before in ("", opening, f"\n\n{opening}", f" {opening}\n") * 25:
        answer = model.answer("Hi", thinking="on" if name == "qwen3_5" and random.random() < 0.5 else "off")
        for token in in_pieces(model, f"{before}Is 1 > 0, 猫?\n{end}\n\nA <b> cat.", random):
            answer.push(token)
        answer.push(model.tokenizer.eos_token_id)
        assert (answer.reasoning, answer.text, answer.notes) == ("Is 1 > 0, 猫?", "A <b> cat.", [])


def test_a_schema_begins_after_a_closing_mark_that_is_spelt_out(kit):
    model = kit("qwen3_5")
    answer = model.answer("Hi", json_schema={"const": 7})
    for piece in ("Hm", "</", "think", ">", "\n\n"):
        said(model, answer, piece)
    assert permitted(answer) == set(model.ids("7"))
    assert (said(model, answer, "7").text, answer.reasoning, answer.finish_reason) == ("7", "Hm", "stop")


@pytest.mark.parametrize(
    ("written", "text"),
    [("Use <think> and </think> tags.", "Use <think> and </think> tags."), ("A cat.</think>", "A cat.")],
)
def test_marks_that_hold_no_reasoning_cost_no_answer(kit, written, text):
    answer = said(kit("qwen3_vl"), kit("qwen3_vl").answer("Hi"), f"{written}<|im_end|>")
    assert (answer.text, answer.reasoning) == (text, "")


def write(answer, tokens):
    """Push the tokens, and before each of them whatever is forced."""
    for token in tokens:
        while len(forced := permitted(answer) or ()) == 1:
            answer.push(*forced)
        if answer.finish_reason:
            break
        answer.push(token)
    return answer


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_e2b"])
@pytest.mark.parametrize("budget", [0, 512, 9999])
def test_reasoning_is_closed_in_time_for_an_answer_at_the_default_limit(kit, name, budget):
    answer = write(kit(name).answer("Hi", thinking="on", thinking_budget=budget), kit(name).ids(" cat") * 512)
    assert len(answer.reasoning.split()) == 256 and len(answer.text.split()) > 250
    assert "to leave room for the answer" in answer.notes[0]


def test_qwen2_vls_box_marks_are_kept(kit):
    text = "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(1,2),(3,4)<|box_end|>"
    assert said(kit("qwen2_vl"), kit("qwen2_vl").answer("Hi"), f"{text}<|image_pad|><|im_end|>").text == text


def test_a_checkpoints_bad_words_are_barred_as_transformers_bars_them(kit):
    stop = kit("qwen2").tokenizer.eos_token_id
    words = [[5], [6, 7], [6, 8], [9, 6, 10], [stop], [7, stop]]
    model = replace(kit("qwen2"), generation_config=GenerationConfig(bad_words_ids=words))
    theirs, answer = NoBadWordsLogitsProcessor(words, stop), model.answer("Hi")
    for token in (6, 9, 6, 4, 7, 6):
        scores = theirs(torch.tensor([[0, 0, 0, *answer.tokens]]), torch.zeros(1, 1024))[0]
        assert permitted(answer) == set(scores.isfinite().nonzero().flatten().tolist())
        answer.push(token)


@pytest.mark.parametrize(
    ("unit", "repeats", "loops"),
    [
        (" red,", 250, True),
        (" There is a red cat in the picture, and a dog.", 30, True),
        ("\n.", 250, True),
        (" red,", 40, False),
        (".", 300, False),  # as in a table of contents
    ],
)
def test_an_answer_that_loops_is_stopped_early(kit, unit, repeats, loops):
    model = replace(kit("qwen2"), generation_config=GenerationConfig())
    answer = write(model.answer("Hi"), model.ids(f"It is{unit * repeats}"))
    assert (answer.looped, answer.finish_reason) == (loops, "length" if loops else None)
    assert len(answer.tokens) <= 400
    assert not write(kit("qwen2").answer("Hi"), answer.tokens).looped  # its generation config says stop_loops: false


def test_reasoning_that_loops_is_closed(kit):
    model = replace(kit("qwen3_5"), generation_config=GenerationConfig())
    answer = write(model.answer("Hi", max_tokens=4096), model.ids(" red," * 64 + " A cat."))
    assert (answer.text, answer.looped) == ("A cat.", False) and "repeated itself" in answer.notes[0]
