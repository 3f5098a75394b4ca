"""What trainers, quantisers and editors leave in a folder does not change its answers."""

import json
from codecs import BOM_UTF8

import pytest
import torch
from safetensors.torch import load_file, save_file

from fovea_vlm import Request, load
from fovea_vlm.engine.loading.precision import plan
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import tiny_checkpoint
from workbench.edited import edited_copy
from workbench.parity import noise

ASK = Request("Describe the cat. " * 30, [noise(100, 75)], sampling="greedy", max_tokens=3)
INDEX = "model.safetensors.index.json"


def assert_answers_as(family, folder):
    vlm, clean = load(folder, device="cpu"), load(tiny_checkpoint(family), device="cpu")
    assert torch.equal(vlm.prompt_logits(ASK), clean.prompt_logits(ASK))
    assert next(vlm.generate(ASK)).text == next(clean.generate(ASK)).text
    return vlm.weights.notes


def edit(file, part=None, **changes):
    settings = json.loads(file.read_bytes())
    (settings[part] if part else settings).update(changes)
    file.write_text(json.dumps(settings))


def without_resizing(folder):
    edit(folder / "processor_config.json", "image_processor", do_resize=False)


def with_retired_names(folder):
    edit(folder / "processor_config.json", "image_processor", image_processor_type="Qwen2_5_VLImageProcessor")
    edit(folder / "processor_config.json", processor_class="QwenVLProcessorOfOld")


def with_null_cache(folder):
    for file, part in (("config.json", None), ("config.json", "text_config"), ("generation_config.json", None)):
        edit(folder / file, part, use_cache=None)


def with_boms(folder):
    for file in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        file.write_bytes(BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))


def in_utf_16(folder):
    for file in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        file.write_bytes(file.read_text("utf-8").encode("utf-16"))


def with_truncation(folder):
    truncation = {"direction": "Right", "max_length": 64, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 512}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    edit(folder / "tokenizer.json", truncation=truncation, padding=padding)


@pytest.mark.parametrize(
    "untidy", [without_resizing, with_retired_names, with_null_cache, with_boms, in_utf_16, with_truncation]
)
def test_left_over_settings(tmp_path, untidy):
    untidy(edited_copy("qwen3_vl", tmp_path))
    assert not assert_answers_as("qwen3_vl", tmp_path)


def test_qwen3_5_as_transformers_5_4_saved_it(tmp_path):
    def misname(state):
        for key in list(state):
            nested = key.replace("model.language_model.", "model.language_model.language_model.language_model.")
            state[nested.replace("model.visual.", "model.language_model.visual.")] = state.pop(key)

    assert not assert_answers_as("qwen3_5", edited_copy("qwen3_5", tmp_path, misname))


def test_a_vision_encoder_with_huge_activations_runs_beside_an_fp16_model(tmp_path):
    """In the releases of Qwen2.5-VL, the encoder's last block puts out values beyond fp16's 65,504."""

    def enlarge(state):
        for part in ("up", "down"):
            state[f"visual.blocks.1.mlp.{part}_proj.weight"] *= 1024

    edited_copy("qwen2_5_vl", tmp_path, enlarge)
    ask, half = Request("Hello", ASK.images, max_tokens=2), load(tmp_path, device="cpu", precision="fp16")
    found, expected = half.prompt_logits(ask), load(tmp_path, device="cpu").prompt_logits(ask)
    assert (found - expected).norm() < 0.03 * expected.norm()
    assert any("overflows in fp16" in note for note in half.weights.notes)
    assert plan(tmp_path, "fp16", half.weights.device).nbytes == pytest.approx(half.weights.nbytes, rel=0.01)
    half.weights.model.model.visual.half()
    with pytest.raises(FoveaError, match="vision encoder"):
        next(half.generate(ask))


def shard(folder, named):
    """Two shards, with an index that speaks of `named`."""
    state = load_file(folder / "model.safetensors")
    for number in (0, 1):
        save_file(dict(list(state.items())[number::2]), folder / f"model-0000{number + 1}-of-00002.safetensors")
    places = {key: f"model-0000{index % named + 1}-of-0000{named}.safetensors" for index, key in enumerate(state)}
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    (folder / "model.safetensors").unlink()


def test_an_index_of_four_shards_beside_two(tmp_path):
    shard(edited_copy("qwen3_vl", tmp_path), 4)
    assert not assert_answers_as("qwen3_vl", tmp_path)


def test_two_of_the_four_shards_that_an_index_names_hold_every_tensor(tmp_path):
    shard(edited_copy("qwen3_vl", tmp_path), 4)
    for file in tmp_path.glob("*-of-00002.safetensors"):
        file.rename(file.with_name(file.name.replace("of-00002", "of-00004")))
    assert not assert_answers_as("qwen3_vl", tmp_path)
    (tmp_path / "model-00002-of-00004.safetensors").unlink()
    with pytest.raises(FoveaError, match=r"model-00002-of-00004\.safetensors is missing"):
        load(tmp_path, device="cpu")


def test_the_index_wins_over_an_old_single_file_and_says_so(tmp_path):
    shard(edited_copy("qwen3_vl", tmp_path), 2)
    edited_copy("qwen3_vl", tmp_path, lambda state: state["lm_head.weight"].neg_())
    (note,) = assert_answers_as("qwen3_vl", tmp_path)
    assert "not the model.safetensors" in note
