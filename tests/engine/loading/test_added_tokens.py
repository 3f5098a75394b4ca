"""The added tokens that Fovea reads for transformers give the processor that transformers would make alone."""

import json

import pytest
import transformers

from fovea_vlm.engine.loading import folder_settings
from fovea_vlm.engine.loading.transformers_folder import TransformersFolder
from fovea_vlm.engine.loading.weights import tokenizer_of
from workbench.checkpoints import FAMILIES, tiny_checkpoint
from workbench.edited import edited_copy


def described(processor):
    tokenizer = tokenizer_of(processor)
    settings = processor.to_dict() if processor is not tokenizer else None
    return tokenizer.backend_tokenizer.to_str(), tokenizer.added_tokens_decoder, tokenizer.special_tokens_map, settings


def assert_as_transformers_reads(folder):
    assert described(TransformersFolder(folder).processor()) == described(
        transformers.AutoProcessor.from_pretrained(folder)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family):
    folder = tiny_checkpoint(family)
    assert folder_settings.added_tokens(folder)
    assert_as_transformers_reads(folder)


def test_the_vocabulary_is_parsed_once(monkeypatch):
    folder, parsed, load = tiny_checkpoint("qwen3_vl"), [], json.load
    monkeypatch.setattr(json, "load", lambda file, **given: parsed.append(file.name) or load(file, **given))
    TransformersFolder(folder).processor()
    assert parsed.count(str(folder / "tokenizer.json")) == 1


def edit(file, change, **layout):
    file.write_text(json.dumps(change(json.loads(file.read_bytes())), **layout), encoding="utf-8")


def with_a_token_that_looks_like_the_list(folder):
    def add(whole):
        last = whole["added_tokens"][-1]
        mimic = last | {"id": last["id"] + 1, "content": '"added_tokens": [] 猫', "special": False, "lstrip": True}
        whole["added_tokens"].append(mimic)
        return whole

    edit(folder / "tokenizer.json", add, ensure_ascii=False, separators=(",", " : "))


def with_tokens_in_the_settings(folder):
    tokens = folder_settings.added_tokens(folder)["added_tokens_decoder"]
    stripping = {index: token | {"rstrip": True} for index, token in tokens.items()}
    edit(folder / "tokenizer_config.json", lambda settings: settings | {"added_tokens_decoder": stripping})


def with_a_map_of_special_tokens(folder):
    (folder / "special_tokens_map.json").write_text('{"bos_token": "<|im_start|>"}')


def with_an_older_list(folder):
    last = max(folder_settings.added_tokens(folder)["added_tokens_decoder"])
    (folder / "added_tokens.json").write_text(json.dumps({"<trained>": last + 1}))


@pytest.mark.parametrize(
    "change",
    [
        with_a_token_that_looks_like_the_list,
        with_tokens_in_the_settings,
        with_a_map_of_special_tokens,
        with_an_older_list,
    ],
)
def test_other_lists_and_layouts(tmp_path, change):
    change(edited_copy("qwen3_vl", tmp_path))
    assert_as_transformers_reads(tmp_path)
    assert described(TransformersFolder(tmp_path).processor()) != described(
        TransformersFolder(tiny_checkpoint("qwen3_vl")).processor()
    )


@pytest.mark.parametrize("characters", [20, 500])
def test_a_list_that_ends_beyond_what_is_read(monkeypatch, characters):
    monkeypatch.setattr(folder_settings, "_BEFORE_VOCABULARY", characters)
    folder = tiny_checkpoint("qwen3_vl")
    assert not folder_settings.added_tokens(folder)
    assert_as_transformers_reads(folder)
