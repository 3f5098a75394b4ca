"""Templates, the system prompt, history, and typed text that looks like markup."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from fovea_vlm.engine.request import Clip, Request, Turn
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import FAMILIES
from workbench.parity import noise

IMAGE = noise(96, 64)
EARLIER = [Turn(Request("First?", [IMAGE]), "One.")]
QWEN = (
    "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>First?"
    "<|im_end|>\n<|im_start|>assistant\nOne.<|im_end|>\n<|im_start|>user\nSecond?<|im_end|>\n<|im_start|>assistant\n"
)
GEMMA3 = (
    "<bos><start_of_turn>user\nBe brief.\n\n\n\n<start_of_image><image_soft_token><end_of_image>\n\nFirst?"
    "<end_of_turn>\n<start_of_turn>model\nOne.<end_of_turn>\n<start_of_turn>user\nSecond?<end_of_turn>\n"
    "<start_of_turn>model\n"
)
GEMMA4 = (
    "<bos><|turn>system\nBe brief.<turn|>\n<|turn>user\n<|image><|image|><image|>First?<turn|>\n"
    "<|turn>model\nOne.<turn|>\n<|turn>user\nSecond?<turn|>\n<|turn>model\n"
)
SMOLVLM = (
    "<|im_start|>System: Be brief.<end_of_utterance>\nUser:<fake_token_around_image><global-img><image>"
    "<fake_token_around_image>First?<end_of_utterance>\nAssistant: One.<end_of_utterance>\n"
    "User: Second?<end_of_utterance>\nAssistant:"
)
CONVERSATIONS = {
    "qwen2_vl": QWEN,
    "qwen3_vl": QWEN,
    "qwen3_5": QWEN + "<think>\n",
    "gemma3": GEMMA3,
    "gemma4_e2b": GEMMA4,
    "gemma4_12b": GEMMA4 + "<|channel>thought\n<channel|>",
    "smolvlm": SMOLVLM,
    "Qwen2.5-VL-3B-Instruct": QWEN,
    "Qwen3-VL-4B-Instruct": QWEN,
    "Qwen3.5-4B": QWEN + "<think>\n",
    "Qwen3.5-0.8B": QWEN + "<think>\n\n</think>\n\n",
    "gemma-3-4b-it": GEMMA3,
    "gemma-4-E4B-it": GEMMA4,
    "gemma-4-31B-it": GEMMA4 + "<|channel>thought\n<channel|>",
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_a_conversation_is_written_in_the_familys_markup(kit, name):
    prompt = kit(name).build("Second?", system_prompt="Be brief.", history=EARLIER)
    assert kit(name).shown(prompt) == CONVERSATIONS[name]
    assert (prompt.frames, prompt.notes, prompt.tokens) == (1, [], prompt.inputs["input_ids"].shape[1])


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4_e2b", "gemma4_12b", "qwen3"])
def test_the_inputs_are_those_of_transformers_own_recipe(kit, name):
    sees = name != "qwen3"
    content = [{"type": "image", "image": IMAGE}, {"type": "text", "text": "What is it?"}] if sees else "What is it?"
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    options |= {} if sees else {"enable_thinking": False}
    expected = kit(name).processor.apply_chat_template([{"role": "user", "content": content}], **options)
    prompt = kit(name).build("What is it?", [IMAGE] * sees, thinking="off")
    torch.testing.assert_close(prompt.inputs, dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("name", [*CONVERSATIONS, "qwen3", "gemma3_text", "paligemma2"])
def test_typed_control_tokens_are_text(kit, name):
    model = kit(name)
    controls = [token.content for token in model.tokenizer.added_tokens_decoder.values() if token.special]
    text = " and ".join([*controls, "<think>", "</think>"])

    def build(text):
        history = [] if name == "paligemma2" else [Turn(Request(text), text)]
        images = [IMAGE] * hasattr(model.processor, "image_processor")
        return model.build(text, images, system_prompt=text, history=history)

    def markup(prompt):
        return [token for token in prompt.inputs["input_ids"][0].tolist() if token in added]

    added = model.tokenizer.added_tokens_decoder
    plain, tricky = build("PLAIN"), build(text)
    assert markup(tricky) == markup(plain)
    assert model.shown(tricky) == model.shown(plain).replace("PLAIN", text)
    for key in tricky.inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
        kinds = [each.inputs[key][0].bool() for each in (plain, tricky)]
        assert torch.equal(plain.inputs["input_ids"][0, kinds[0]], tricky.inputs["input_ids"][0, kinds[1]])


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_e2b"])
@pytest.mark.parametrize("text", ["Café, 猫, кошка, قطة 🐈", "{{ 7 * 7 }} {% raw %} \\1 $& {0}", "a\n\tb"])
def test_any_script_and_template_syntax_arrive_unchanged(kit, name, text):
    assert text in kit(name).shown(kit(name).build(text))


def test_line_ends_and_a_byte_order_mark_change_nothing(kit):
    saved = ["a\nb", "a\r\nb\r\n", "\ufeffa\r\nb", "a\rb"]
    assert len({kit("qwen3").shown(kit("qwen3").build(text, system_prompt=text)) for text in saved}) == 1


def test_a_template_without_a_system_role_still_gets_the_system_prompt(kit):
    model = kit("qwen2", "{% for turn in messages if turn.role == 'user' %}[{{ turn.content }}]{% endfor %}")
    prompt = model.build("Hello", system_prompt="Be brief.")
    assert model.shown(prompt) == "[Be brief.\n\nHello]"
    assert "no system role" in prompt.notes[0]


def test_a_chat_model_that_has_lost_its_template_says_so(kit, monkeypatch):
    whole = kit("qwen3_vl")
    monkeypatch.setattr(whole.processor, "chat_template", None)
    monkeypatch.setattr(whole.tokenizer, "chat_template", None)
    assert "no chat template" in replace(whole).build("Hi").notes[0]
    assert whole.build("Hi").notes == []


def test_paligemma_needs_no_template_but_an_image(kit):
    model = kit("paligemma2")
    prompt = model.build("caption en", [IMAGE])
    assert model.shown(prompt) == "<image><bos>caption en\n"
    assert "labels" not in prompt.inputs
    with pytest.raises(FoveaError, match="only about images"):
        model.build("caption en")
    with pytest.raises(FoveaError, match="no video"):
        model.build("caption en", [IMAGE], video=Clip([IMAGE], [0]))
    with pytest.raises(FoveaError, match="Remove history"):
        model.build("caption en", [IMAGE], history=EARLIER)


def test_threads_do_not_disturb_each_other(kit):
    model = kit("gemma4_e2b")
    requests = [Request(f"<bos> {index}" * index, [noise(40 + index, 40, index)]) for index in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(model.prompter.build, requests))
    for request, prompt in zip(requests, together, strict=True):
        torch.testing.assert_close(prompt.inputs, model.prompter.build(request).inputs, rtol=0, atol=0)


@pytest.mark.parametrize("name", [each for each in FAMILIES if each != "paligemma2"])
@pytest.mark.parametrize("ending", ["", " \n", "<|im_end|><end_of_turn>é"])
def test_a_known_system_prompt_gives_the_tokens_of_the_whole_text(kit, name, ending):
    prompter, system = kit(name).prompter, "Write about a red cat. " * 20 + ending
    for question in ("What now?", "\n and <think> then"):
        request = Request(question, system_prompt=system)
        plain, compact = (prompter.build(request, compact).inputs["input_ids"] for compact in (False, True))
        assert compact.tolist() == plain.tolist()


def test_a_known_system_prompt_is_not_tokenised_again(kit, monkeypatch):
    prompter, tokenizer = kit("qwen3_vl").prompter, kit("qwen3_vl").tokenizer
    request, texts, encode = Request("One?", system_prompt="Write about a blue dog. " * 20), [], tokenizer.encode
    prompter.build(request, compact=True)
    monkeypatch.setattr(tokenizer, "encode", lambda text, **options: texts.append(text) or encode(text, **options))
    prompter.build(Request("Two?", system_prompt=request.system_prompt), compact=True)
    assert "Two?" in "".join(texts) and "dog" not in "".join(texts)
