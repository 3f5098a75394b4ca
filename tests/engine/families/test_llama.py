"""Text-only Llama 3.1, and JoyCaption on top of it."""

import shutil
from dataclasses import replace

import gguf
import pytest
import torch
from PIL.Image import Resampling
from safetensors.torch import load_file
from transformers import LlavaConfig

from fovea_vlm import Request, load
from fovea_vlm.engine.families.key_names import bare_name
from fovea_vlm.engine.families.registry import family_of
from workbench.gguf_files import finished, tiny_ggufs
from workbench.llama_checkpoints import tiny_llama
from workbench.parity import logit_errors, noise

ASK = Request("Describe it.", [noise(200, 90)], sampling="greedy", max_tokens=6)


@pytest.mark.parametrize(("name", "counts"), [("joycaption", (1, 1, 1)), ("llama", (0, 0))])
def test_the_fast_decoder_matches_transformers(name, counts):
    requests = [
        replace(ASK, prompt="What is it? " * (3 * index + 1), images=[noise(60, 80, seed) for seed in range(count)])
        for index, count in enumerate(counts)
    ]
    errors, report = logit_errors(load(tiny_llama(name), device="cpu"), requests)
    assert report["decoder"] == "fast", report["notes"]
    assert [len(row) for row in errors] == [6] * len(counts) and torch.cat(errors).max() < 2e-4


def test_joycaption_gets_one_start_and_one_squashed_image():
    vlm = load(tiny_llama("joycaption"), device="cpu")
    inputs, tokenizer = vlm.prompter.build(ASK).inputs, vlm.weights.processor.tokenizer
    text = tokenizer.decode(inputs["input_ids"][0])
    assert text.count("<|begin_of_text|>") == 1 and text.count("<|reserved_special_token_69|>") == 25
    assert "<|reserved_special_token_71|>Describe it." in text
    squashed = torch.tensor(list(ASK.images[0].resize((70, 70), Resampling.LANCZOS).tobytes())).view(70, 70, 3)
    torch.testing.assert_close(inputs["pixel_values"][0], squashed.permute(2, 0, 1) / 127.5 - 1)


def test_other_llavas_are_left_to_transformers():
    assert family_of(LlavaConfig()).read_layer is None


@pytest.mark.full
@pytest.mark.xdist_group("gguf")
def test_joycaption_as_gguf_with_an_mmproj_of_the_old_kind(tmp_path):
    """The converter writes none, so this one is written here: without the last layer, and with swapped MLP names."""
    made, names = tiny_ggufs(["joycaption"])["joycaption"], gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 3)
    writer = gguf.GGUFWriter(mmproj := tmp_path / "joy-llava-mmproj-model-f16.gguf", "clip")
    writer.add_clip_projector_type("mlp")
    writer.add_vision_head_count(2)
    for key, tensor in load_file(made.folder / "model.safetensors").items():
        name = bare_name(key).replace("vision_tower.", "vision_tower.vision_model.")
        if name.startswith("multi_modal"):
            writer.add_tensor(f"mm.{0 if '_1' in name else 2}.{name.rpartition('.')[2]}", tensor.float().numpy())
        elif name.startswith("vision") and not any(part in name for part in ("layers.2.", "post_", "head")):
            swapped = name.replace("fc1", "fc0").replace("fc2", "fc1").replace("fc0", "fc2")
            writer.add_tensor(names.get_name(swapped, (".weight", ".bias")), tensor.float().numpy())
    finished(writer, mmproj)
    file, folder = load(shutil.copy(made.model, tmp_path), device="cpu"), load(made.folder, device="cpu")
    torch.testing.assert_close(file.prompt_logits(ASK), folder.prompt_logits(ASK), rtol=0, atol=1e-4)
