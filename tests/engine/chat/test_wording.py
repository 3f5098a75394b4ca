"""Instructions, first words, banned phrases and trimming."""

import json
import re
import shutil
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from fovea_vlm import Request, Turn, load
from fovea_vlm.engine.chat.trimming import trimmed
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import tiny_checkpoint


def permits(answer):
    mask = answer.allowed()
    return np.ones(1024, bool) if mask is None else np.unpackbits(mask.view(np.uint8), bitorder="little").astype(bool)


def can_say(answer, tokens):
    for token in tokens:
        if not permits(answer)[token]:
            return False
        answer.push(token)
    return True


def forced(answer):
    while not answer.finish_reason and (only := np.flatnonzero(permits(answer))).size == 1:
        answer.push(int(only[0]))
    return answer


def holds(text, phrases):
    """The rule, written apart from the code under test."""
    text = " ".join(text.casefold().replace("\u2019", "'").split())
    letter = "[a-z0-9é\u0430-\u044f]"

    def pattern(phrase):
        before, after = (bool(re.match(letter, end)) for end in (phrase[0], phrase[-1]))
        return f"(?<!{letter})" * before + re.escape(phrase) + f"(?!{letter})" * after

    return any(re.search(pattern(phrase.casefold()), text) for phrase in phrases)


PHRASES = ["cat", "This Image", "a a b", "it's", "Été", "кот", "猫猫", "red,", "ab"]
FILLERS = [" ", "  ", "\n", ",", "s", "a", " a", "猫", "é", "-", " this", "\u2019", " cat"]


@pytest.mark.parametrize("name", ["qwen2", "gemma3_text"])
def test_a_token_is_barred_exactly_when_it_would_complete_a_phrase(kit, name):
    model, random, verdicts = kit(name), Random(0), []
    prompt = model.build("Hi", banned_phrases="\r\n".join([*PHRASES, " "]))
    for _ in range(400):
        text = "".join(random.choice(random.choice([PHRASES, FILLERS, FILLERS])) for _ in range(6))
        text = "".join(random.choice([letter, letter, letter.upper()]) for letter in text)
        text = text.replace(" ", random.choice([" ", " ", "\n", " \t "])).replace("'", random.choice("'\u2019"))
        pieces = re.findall(rf".{{1,{random.randint(1, 9)}}}", text, re.DOTALL)
        answer = model.prompter.answer(prompt)
        for token in (token for piece in pieces for token in model.ids(piece)):
            allowed = permits(answer)[token]
            written = model.tokenizer.decode([*answer.tokens, token])
            if not written.endswith("\ufffd"):
                assert allowed != holds(written, PHRASES), written
            verdicts.append(allowed)
            if not allowed:
                break
            answer.push(token)
    assert verdicts.count(False) > 150 and verdicts.count(True) > 2000


def test_every_token_of_the_vocabulary_is_judged_by_the_same_rule(kit):
    model = kit("qwen2")
    phrases = ["a", "ab", "this im", "is a", '":']
    for start in ("", "x", "this", "this ", "Th", "is\n"):
        answer = model.answer("Hi", banned_phrases=phrases)
        assert can_say(answer, model.ids(start))
        texts = model.tokenizer.batch_decode([[token] for token in range(900)])
        plain = [token for token, text in enumerate(texts) if text.isascii()]
        assert [not permits(answer)[token] for token in plain] == [
            holds(start + texts[token], phrases) for token in plain
        ]


def test_masks_are_made_once_and_shared_between_answers(kit):
    answers = [kit("qwen2").answer("Hi", banned_phrases="this image") for _ in range(2)]
    assert all(
        can_say(answer, kit("qwen2").ids(text)) for answer, text in zip(answers, ["A this", "This"], strict=True)
    )
    assert answers[0].allowed() is answers[1].allowed()


def test_bans_spare_the_reasoning_and_go_on_from_the_first_words(kit):
    model = kit("qwen3_5")
    answer = model.answer("Hi", banned_phrases="cat\nthis image", start_with="A cat, this")
    assert not permits(answer)[model.tokenizer.eos_token_id]
    assert can_say(answer, model.ids("a cat</think>"))
    assert (forced(answer).reasoning, answer.text) == ("a cat", "A cat, this")
    assert not can_say(answer, model.ids(" image")) and can_say(answer, model.ids(" photo"))


def test_a_schema_wins_over_a_ban_only_where_it_must(kit):
    model = kit("qwen2")
    free = model.answer("Hi", json_schema={"type": "string"}, banned_phrases="cat")
    assert not can_say(free, model.ids('"a cat')) and not free.notes
    bound = model.answer("Hi", json_schema={"const": "a"}, banned_phrases="a")
    assert forced(bound).text == '"a"' and "banned phrase" in bound.notes[0]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_e2b", "smolvlm"])
@pytest.mark.parametrize("start", ["A photo of", "猫 <|im_end|><turn|></think> {x}", "Tags:\n-"])
def test_the_first_words_are_written_as_typed(kit, name, start):
    answer = forced(kit(name).answer("Hi", start_with=f"\ufeff{start}"))
    assert (answer.text, answer.reasoning, answer.finish_reason) == (start, "", None)
    assert kit(name).tokenizer.decode(answer.tokens).startswith(" ") == (name == "smolvlm")  # "Assistant: A photo"


def test_a_space_after_the_first_words_is_left_to_the_next_token(kit):
    model = kit("qwen2")
    answer = forced(model.answer("Hi", start_with="A red "))
    assert answer.tokens == model.ids("A red")
    assert not can_say(answer, model.ids("d")) and can_say(answer, model.ids(" cat.")) and answer.allowed() is None


def test_the_first_words_have_to_fit_the_schema(kit):
    schema = {"enum": ["a cat", "a dog", "no"]}
    answer = forced(kit("qwen2").answer("Hi", json_schema=schema, start_with='"a d'))
    assert (answer.text, answer.finish_reason) == ('"a dog"', "stop")
    with pytest.raises(FoveaError, match="Empty start_with"):
        kit("qwen2").build("Hi", json_schema=schema, start_with="A")


def test_instructions_follow_each_question_of_a_conversation(kit):
    history = [Turn(Request("Who?", instructions="Be brief."), "Me.")]
    shown = kit("qwen2").shown(kit("qwen2").build("Why?", history=history, instructions="\ufeffIn French.\r\n"))
    assert "Who?\n\nBe brief.<|im_end|>" in shown and "Why?\n\nIn French.<|im_end|>" in shown


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("A cat sits. It is", "A cat sits."),
        ('A sign says "Stop!" Behind', 'A sign says "Stop!"'),
        ("A cat. It looks at Dr. Lee, e.g. at J. Doe and", "A cat."),
        ("It is big. It weighs 2.", "It is big."),
        ("It was 1999. It weighs 2.5 kg and", "It was 1999."),
        ("Things:\n1. a cat\n2. a do", "Things:\n1. a cat"),
        ("一只猫。它在", "一只猫。"),
        ("cat, red fur, 1,000 bl", "cat, red fur"),
        ("A cat on the", "A cat on the"),
        ("A cat.", "A cat."),
    ],
)
def test_trimming_keeps_what_is_whole(text, kept):
    assert trimmed(text) == kept


def test_only_a_truncated_answer_is_trimmed(kit):
    model = kit("qwen2")
    tokens = [*model.ids("A cat. It is"), model.tokenizer.eos_token_id]
    for limit, text in ((len(tokens), "A cat. It is"), (len(tokens) - 1, "A cat.")):
        answer = model.answer("Hi", trim=True, max_tokens=limit)
        assert can_say(answer, tokens[:limit]) and answer.text == text
        assert bool(answer.notes) == (answer.finish_reason == "length")


def test_both_decoders_obey_wording_and_bad_words_alike(tmp_path):
    plain = Request("Hi", max_tokens=24, sampling="greedy")
    tokens = {}
    vlm = load(tiny_checkpoint("qwen2"), precision="fp32", device="cpu")
    (free,) = vlm.run([plain], watch=lambda _, answer: answer and tokens.update(free=answer.tokens)).in_order()
    folder = shutil.copytree(tiny_checkpoint("qwen2"), tmp_path / "model")
    config = folder / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"bad_words_ids": [tokens["free"][-2:]]}))
    word = next(word for word in free.text.split()[1:] if word.isascii() and word.isalpha())
    changes = {}, {"banned_phrases": word.upper()}, {"start_with": "A cat"}, {"presence_penalty": 10, "max_tokens": 48}
    results = []
    for decoder in ("auto", "stock"):
        vlm = load(folder, precision="fp32", device="cpu", decoder=decoder)
        requests = [replace(plain, **change) for change in changes]
        run = vlm.run(requests, watch=lambda index, answer: answer and tokens.update({index: answer.tokens}))
        results.append([reply.text for reply in run.in_order()])
        assert tokens[0][:-1] == tokens["free"][:-1] and tokens[0] != tokens["free"]
        assert word not in results[-1][1].split() and results[-1][2].startswith("A cat")
        assert len(set(tokens[3])) == 48
    assert results[0] == results[1]
