"""GGUF files, text encoders and adapters through the real server."""

import os
import shutil

import pytest
import skimage.data
import torch

from workbench.checkpoints import tiny_checkpoint
from workbench.gguf_files import quantised, tiny_ggufs, trained_smolvlm
from workbench.hosting import Flow

pytestmark = [pytest.mark.server, pytest.mark.xdist_group("server")]


def offered(server, name):
    inputs = server.ask("/object_info/FoveaLoadModel")["FoveaLoadModel"]["input"]
    return (inputs["required"] | inputs["optional"])[name][1]["options"]


@pytest.mark.full
@pytest.mark.hub
@pytest.mark.parametrize(
    ("photo", "question", "word"),
    [
        ("chelsea", "What animal is this?", "cat"),
        ("coffee", "What is the drink served in?", "cup"),
        ("astronaut", "Is this a man, a dog or a woman?", "woman"),
    ],
)
def test_smolvlm_as_a_quantised_gguf_names_real_photos(server, flow, photo, question, word):
    file = quantised(trained_smolvlm().model, "Q4_K_M")
    if not (link := server.home / "models" / "LLM" / "smol").exists():
        link.symlink_to(file.parent)
    assert f"smol/{file.name}" in offered(server, "model")
    assert "smol/mmproj-SmolVLM-F16.gguf" in set(offered(server, "mmproj")) - set(offered(server, "model"))
    shutil.copy(os.path.join(skimage.data.__path__[0], f"{photo}.png"), server.home / "input")
    vlm, image = flow.add("FoveaLoadModel", model=f"smol/{file.name}"), flow.add("LoadImage", image=f"{photo}.png")
    asked = flow.ask(vlm, images=image, prompt=f"{question} Answer in one word.", max_tokens=6, max_megapixels=0.25)
    flow.run()
    assert word in flow.shown(asked)[0].lower()
    assert [flow.report(asked)[key] for key in ("precision", "decoder")] == ["Q4_K_M", "fast"]


def test_an_mmproj_that_arrives_later_is_picked_up(server):
    made, folder = tiny_ggufs(["qwen3_vl"])["qwen3_vl"], server.home / "models" / "LLM" / "late"
    folder.mkdir()
    shutil.copy(made.model, folder)
    flow = Flow(server)
    asked = flow.ask(flow.add("FoveaLoadModel", model=f"late/{made.model.name}"), images=flow.add("NeighbourImages"))
    assert "reads only text" in flow.failure()[1]
    shutil.copy(made.mmproj, folder)
    flow.run()
    assert flow.report(asked)["replies"][0]["tokens"] == 6


def test_a_wired_clip_is_read_from_its_file(server, flow):
    tiny_encoder = "qwen_3_4b.safetensors"
    assert f"text_encoders/{tiny_encoder}" in offered(server, "model")
    clip = flow.add("CLIPLoader", clip_name=tiny_encoder, type="lumina2")
    loaders = (
        flow.add("FoveaLoadModel", clip=clip, model="not here"),
        flow.add("FoveaLoadModel", model=f"text_encoders/{tiny_encoder}"),
    )
    wired, chosen = (flow.ask(vlm, prompt="Hello", thinking="off") for vlm in loaders)
    flow.run()
    assert flow.shown(wired)[0] and flow.shown(wired) == flow.shown(chosen)
    assert flow.report(wired)["decoder"] == "fast"


def test_an_adapter_is_listed_merged_and_reloaded_when_it_is_saved_again(server):
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForImageTextToText

    def save(seed):
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_pretrained(tiny_checkpoint("qwen3_vl"))
        settings = peft.LoraConfig(target_modules=["down_proj"], lora_alpha=64, init_lora_weights=False)
        peft.get_peft_model(model, settings).save_pretrained(server.home / "models" / "LLM" / "my lora")

    def answer(**loader):
        flow = Flow(server)
        asked = flow.ask(flow.add("FoveaLoadModel", **loader), prompt="Hello")
        flow.run()
        return flow.shown(asked)[0]

    save(0)
    assert offered(server, "lora") == ["none", "my lora"] and "my lora" not in offered(server, "model")
    first = answer(lora="my lora")
    save(1)
    assert len({first, answer(lora="my lora"), answer()}) == 3
    assert answer(lora="my lora", lora_strength=0) == answer()
