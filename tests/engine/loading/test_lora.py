"""Adapters that peft wrote, against peft's own merge."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from fovea_vlm import Request, load
from fovea_vlm.engine.loading.formats import Companions
from fovea_vlm.engine.loading.load import load_weights
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import TEXT_ONLY, tiny_checkpoint
from workbench.edited import edited_copy
from workbench.gguf_files import quantised, tiny_ggufs
from workbench.parity import noise

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ASK = Request("What is it?", [noise(96, 64)], sampling="greedy", max_tokens=3)
WEIGHTS = "adapter_model.safetensors"


def trained(family, folder, base=None, **settings):
    """Saves an adapter with random weights, and returns the model that peft wraps."""
    auto = AutoModelForCausalLM if family in TEXT_ONLY else AutoModelForImageTextToText
    model = auto.from_pretrained(base or tiny_checkpoint(family), dtype=torch.float32, use_kernels=False)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.03 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


def logits(model, inputs):
    with torch.no_grad():
        return model(**inputs).logits[0, -1]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, trained("qwen2_5_vl", folder, target_modules="all-linear").merge_and_unload().state_dict()


def full(*case):
    return pytest.param(*case, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_vl", dict(target_modules=["proj", "qkv", "q_proj"], use_rslora=True, modules_to_save=["merger"])),
        (
            "gemma3",
            dict(target_modules=["q_proj", "fc1"], use_dora=True, alpha_pattern={"fc1": 20}, rank_pattern={"fc1": 2}),
        ),
        ("qwen3_vl_moe", dict(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])),
        full("qwen3_vl", dict(target_modules=["embed_tokens", "lm_head"])),
        full("qwen2_5_vl", dict(target_modules=["v_proj"], bias="all", modules_to_save=["embed_tokens", "lm_head"])),
        full("qwen3_5", dict(target_modules="all-linear")),
        full("gemma4_e2b", dict(target_modules=r".*(language_model.*q_proj|vision_tower.*up_proj\.linear)")),
        full("smolvlm", dict(target_modules="all-linear")),
    ],
)
def test_an_adapter_gives_the_logits_of_pefts_own_merge(tmp_path, family, settings):
    merged = trained(family, tmp_path, **settings).merge_and_unload()
    vlm = load(tiny_checkpoint(family), device="cpu", lora=tmp_path)
    found = vlm.prompt_logits(ASK)
    torch.testing.assert_close(found, logits(merged, vlm.prompter.build(ASK).inputs), rtol=0, atol=5e-4)
    assert (found - load(tiny_checkpoint(family), device="cpu").prompt_logits(ASK)).abs().max() > 0.02
    run = vlm.run([ASK])
    assert run.report(list(run.in_order()))["decoder"] == "fast"


def test_an_adapter_on_a_tied_head_leaves_the_embeddings_as_in_training(tmp_path):
    model = trained("qwen3", tmp_path, target_modules=["lm_head"])
    vlm, ask = load(tiny_checkpoint("qwen3"), device="cpu", lora=tmp_path), Request("Hello")
    torch.testing.assert_close(vlm.prompt_logits(ask), logits(model, vlm.prompter.build(ask).inputs), rtol=0, atol=5e-4)


def test_strength_scales_the_change_and_each_has_weights_of_its_own(adapter):
    folder, merged = adapter
    base = tiny_checkpoint("qwen2_5_vl")
    none, half = (load(base, device="cpu", lora=folder, lora_strength=strength) for strength in (0, 0.5))
    assert none.weights is load(base, device="cpu").weights is not half.weights
    assert [vlm.run([]).report()["lora"] for vlm in (none, half)] == [None, f"{folder} x 0.5"]
    for name, weight in half.weights.model.named_parameters():
        torch.testing.assert_close(weight, (none.weights.model.get_parameter(name) + merged[name]) / 2)
    with pytest.raises(FoveaError, match="lora_strength is nan"):
        load(base, device="cpu", lora=folder, lora_strength=float("nan"))


def test_it_is_merged_before_quantising(adapter):
    folder, merged = adapter
    model = load(tiny_checkpoint("qwen2_5_vl"), device="cpu", lora=folder, precision="int8").weights.model
    name = "model.language_model.layers.0.mlp.up_proj.weight"
    matrix = model.get_submodule(name).matrix
    assert ((matrix.dense(torch.float32) - merged[name]).abs() <= 0.501 * matrix.scales[:, None]).all()


def test_names_from_before_transformers_4_52_are_understood(adapter, tmp_path):
    folder, merged = adapter
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    old = {
        key.replace("model.language_model.", "model.").replace("model.model.visual", "model.visual"): tensor
        for key, tensor in load_file(folder / WEIGHTS).items()
    }
    assert "base_model.model.visual.blocks.0.attn.qkv.lora_A.weight" in old
    save_file(old, tmp_path / WEIGHTS)
    model = load(tiny_checkpoint("qwen2_5_vl"), device="cpu", lora=tmp_path).weights.model
    torch.testing.assert_close(model.state_dict(), merged)


def test_an_adapter_beside_the_weights_is_applied_once_with_a_note(adapter, tmp_path):
    folder, merged = adapter
    shutil.copytree(folder, edited_copy("qwen2_5_vl", tmp_path), dirs_exist_ok=True)
    weights = load(tmp_path, device="cpu").weights
    assert any("adapter that lies in the model's folder was merged" in note for note in weights.notes)
    torch.testing.assert_close(weights.model.state_dict(), merged)
    torch.testing.assert_close(load(tmp_path, device="cpu", lora=tmp_path).weights.model.state_dict(), merged)
    (tmp_path / WEIGHTS).unlink()
    assert any("no adapter was merged" in note for note in load(tmp_path, device="cpu").weights.notes)


@pytest.mark.xdist_group("gguf")
def test_on_a_quantised_gguf_only_what_it_changes_is_rounded_again(tmp_path):
    made = tiny_ggufs(["qwen3_vl"])["qwen3_vl"]
    model = trained("qwen3_vl", tmp_path, made.folder, target_modules=["q_proj"])
    change = model.base_model.model.model.language_model.layers[0].self_attn.q_proj.get_delta_weight("default")
    plain, adapted = (load(quantised(made.model, "Q4_K_M"), device="cpu", lora=lora) for lora in ("none", tmp_path))
    before, after = (vlm.weights.model.get_decoder().layers[0].self_attn for vlm in (plain, adapted))
    assert (after.q_proj.weight.format, after.k_proj.weight.format) == ("int8", "Q4_K")
    expected = before.q_proj.weight.matrix.dense(torch.float32) + change
    matrix = after.q_proj.weight.matrix
    assert ((matrix.dense(torch.float32) - expected).abs() <= 0.501 * matrix.scales[:, None]).all()
    assert adapted.weights.notes == ("The 3 quantised matrices that the LoRA changes were rounded again, to int8.",)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen2_vl", {}, "does not fit this model: its .* and the model's is"),
        ("qwen2", {}, "does not fit this model"),
        ("qwen2_5_vl", {"peft_type": "IA3"}, "uses IA3"),
        ("qwen2_5_vl", {"init_lora_weights": "pissa_niter_4"}, "uses pissa"),
        ("qwen2_5_vl", {"layer_replication": [[0, 2]]}, "uses layer_replication"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_before_any_weight_is_read(
    adapter, tmp_path, family, settings, message
):
    shutil.copytree(adapter[0], tmp_path, dirs_exist_ok=True)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | settings))
    with pytest.raises(FoveaError, match=message):
        load_weights(
            tiny_checkpoint(family),
            name="tiny",
            device=torch.device("cpu"),
            companions=Companions(lora=tmp_path),
            watch=lambda: pytest.fail("a weight was read"),
        )


def test_a_pickle_or_a_truncated_adapter_is_refused(adapter, tmp_path):
    shutil.copytree(adapter[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / WEIGHTS).write_bytes((tmp_path / WEIGHTS).read_bytes()[:-1])
    with pytest.raises(FoveaError, match="truncated"):
        load(tiny_checkpoint("qwen2_5_vl"), device="cpu", lora=tmp_path)
    (tmp_path / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FoveaError, match="no pickles"):
        load(tiny_checkpoint("qwen2_5_vl"), device="cpu", lora=tmp_path)
