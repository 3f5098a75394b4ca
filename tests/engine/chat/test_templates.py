"""Checkpoints whose template or tokenizer was not saved as a vision model's should be."""

import json
import shutil
from dataclasses import replace

import pytest
from transformers import AutoProcessor

from fovea_vlm import Request, Turn
from fovea_vlm.engine.request import Clip
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import tiny_checkpoint
from workbench.parity import noise

IMAGE = noise(64, 64)
MARK = "<|vision_start|><|image_pad|><|vision_end|>"


def template(content):
    turns = f"{{% for turn in messages %}}<|im_start|>{{{{ turn.role }}}}\n{content}<|im_end|>\n{{% endfor %}}"
    return turns + "<|im_start|>assistant\n\n"  # Jinja drops one


TEXT_ONLY = {
    "fails on a list": "{{ '' + turn.content }}",
    "calls a string's method": "{{ turn.content.strip() }}",
    "prints a list": "{{ turn.content }}",
    "drops a list": "{{ turn.content if turn.content is string else '' }}",
    "drops images": "{% for part in turn.content if part.type == 'text' %}{{ part.text }}{% endfor %}",
}


@pytest.mark.parametrize("content", TEXT_ONLY)
def test_a_template_for_text_alone_gives_the_vision_templates_prompt(kit, content):
    asked = {"images": [IMAGE, IMAGE], "video": Clip([IMAGE] * 2, [0, 1]), "system_prompt": "Be brief."}
    expected = kit("qwen3_vl").build("Hi", **asked)
    prompt = kit("qwen3_vl", template(TEXT_ONLY[content])).build("Hi", **asked)
    assert prompt.inputs["input_ids"].tolist() == expected.inputs["input_ids"].tolist()
    assert "chat_template.jinja" in prompt.notes[0] and not expected.notes


@pytest.mark.parametrize("name", ["gemma3", "gemma4_e2b", "smolvlm"])
def test_other_families_place_their_images_in_such_a_template(kit, name):
    model, own = kit(name, template(TEXT_ONLY["fails on a list"])), kit(name)
    token = own.tokenizer.convert_ids_to_tokens(own.config.image_token_id)
    assert model.count(model.build("Hi", [IMAGE]), token) == own.count(own.build("Hi", [IMAGE]), token) > 0


def test_a_template_that_writes_its_own_image_mark_takes_one_image(kit):
    model = kit("qwen3_vl", template(f"{{% if turn.role == 'user' %}}{MARK}{{% endif %}}{{{{ '' + turn.content }}}}"))
    one = model.build("Hi", [IMAGE])
    assert one.inputs["input_ids"].tolist() == kit("qwen3_vl").build("Hi", [IMAGE]).inputs["input_ids"].tolist()
    later = model.build("And?", history=[Turn(one.request, "A.")])
    assert model.count(later, "<|image_pad|>") == model.count(one, "<|image_pad|>") and not one.notes
    for count in (0, 2):
        with pytest.raises(FoveaError, match="takes one image"):
            model.build("Hi", [IMAGE] * count)


def test_a_bare_tokenizer_with_a_template_that_wants_parts_keeps_the_question(kit):
    tokenizer = AutoProcessor.from_pretrained(tiny_checkpoint("qwen3_vl")).tokenizer
    tokenizer.chat_template = template(TEXT_ONLY["drops images"])
    model = replace(kit("qwen3_vl"), processor=tokenizer)
    assert "user\nHi<|im_end|>" in model.shown(model.build("Hi"))


def test_a_template_that_refuses_everything_is_named_with_the_cure(kit):
    with pytest.raises(FoveaError, match=r"copy chat_template\.jinja"):
        kit("qwen2_vl", "{{ raise_exception('no') }}").build("Hi", [IMAGE])


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "smolvlm", "qwen3"])
def test_saved_truncation_and_padding_are_ignored(kit, name, tmp_path):
    folder = shutil.copytree(tiny_checkpoint(name), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    truncation = {"direction": "Right", "max_length": 64, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 900}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    saved = {
        "tokenizer.json": {"truncation": truncation, "padding": padding | {"pad_to_multiple_of": None}},
        "tokenizer_config.json": {"max_length": 64, "truncation_strategy": "longest_first", "pad_to_multiple_of": 8},
    }
    for file, settings in saved.items():
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_bytes()) | settings))
    request = Request("a red cat, " * 60, [] if name == "qwen3" else [IMAGE])
    prompt = replace(kit(name), processor=AutoProcessor.from_pretrained(folder)).prompter.build(request)
    assert prompt.inputs["input_ids"].tolist() == kit(name).prompter.build(request).inputs["input_ids"].tolist()
