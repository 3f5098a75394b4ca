"""The parity check passes right decoders and catches wrong ones, in bf16."""

import gc
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from fovea_vlm import Request, load
from fovea_vlm.engine.decoder.attention import Attention
from fovea_vlm.engine.families import qwen2, registry
from fovea_vlm.engine.families.reader import Reader
from fovea_vlm.engine.loading.weights import tokenizer_of
from fovea_vlm.engine.runtime import parity
from fovea_vlm.patches.attention.masks import OPEN
from workbench.checkpoints import FAMILIES, smollm_in_qwen, tiny_checkpoint
from workbench.edited import edited_copy


def report_of(model, precision="bf16", change=lambda vlm: None):
    gc.collect()  # a verdict is kept with the weights
    vlm = load(model, precision=precision, device="cpu")
    vlm.weights.resident.clear()
    vlm.weights.verdicts.clear()
    change(vlm)
    run = vlm.run([Request("Hello", max_tokens=2)])
    return run.report(list(run.in_order()))


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "paligemma2"])
def test_right_decoders_pass(family):
    assert (report := report_of(tiny_checkpoint(family)))["decoder"] == "fast", report["notes"]


@pytest.mark.hub
@pytest.mark.parametrize("precision", ["bf16", "int8", pytest.param("int4", marks=pytest.mark.full)])
def test_trained_weights_pass(precision):
    assert (report := report_of(smollm_in_qwen(), precision))["decoder"] == "fast", report["notes"]


def wrong_scale(monkeypatch):
    call = Attention.__call__
    monkeypatch.setattr(Attention, "__call__", lambda self, step: call(replace(self, scale=self.scale * 1.2), step))


def wrong_activation(monkeypatch):
    monkeypatch.setattr(Reader, "activation", "gelu_tanh")


def wrong_norm(monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", [replace(qwen2.QWEN2_5, norm_style="one_plus")])


def wrong_in_prompts_alone(monkeypatch):
    monkeypatch.setattr(Attention, "_sight", lambda *_: OPEN)


def wrong_position(monkeypatch):
    table = Reader.rope_table
    monkeypatch.setattr(Reader, "rope_table", lambda *given: (found := table(*given))._replace(sin=-found.sin))


@pytest.mark.hub
@pytest.mark.parametrize("plant", [wrong_scale, wrong_activation, wrong_norm, wrong_position, wrong_in_prompts_alone])
def test_a_wrong_formula_sends_trained_weights_to_the_stock_decoder(monkeypatch, plant):
    plant(monkeypatch)
    report = report_of(smollm_in_qwen())
    assert report["decoder"] == "stock"
    assert any("differs from transformers'" in note for note in report["notes"])


@pytest.mark.parametrize("window", [None, 1023, 4096])
def test_a_wrong_sliding_window_is_caught_though_no_text_reaches_it(monkeypatch, tmp_path, window):
    folder = shutil.copytree(tiny_checkpoint("gemma3_text"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"sliding_window": 1024}))
    assert report_of(folder)["decoder"] == "fast"
    read = Reader.attention

    def misread(*given, **traits):
        return replace(found, window=window) if (found := read(*given, **traits)).window else found

    monkeypatch.setattr(Reader, "attention", misread)
    report = report_of(folder)
    assert report["decoder"] == "stock" and any("transformers' of 1024" in note for note in report["notes"])


def slow_dims_unscaled(table):
    """As if Llama 3.1's or YaRN's scaling were left out: only the slowly turning dims differ."""
    angles, dims = torch.atan2(table.sin[1], table.cos[1]).float(), table.cos.shape[1]
    turned = torch.arange(len(table.cos))[:, None] * torch.where(angles < 2 * torch.pi / 8192, 8 * angles, angles)
    slow = (angles < 2 * torch.pi / 8192).expand(len(turned), dims)
    return table._replace(
        cos=turned.cos().where(slow, table.cos).to(table.cos), sin=turned.sin().where(slow, table.sin).to(table.sin)
    )


@pytest.mark.parametrize("plant", [slow_dims_unscaled, lambda table: table._replace(axes=0 * table.axes)])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_rope_that_is_wrong_only_far_apart_or_inside_images_is_caught(monkeypatch, family, plant):
    table = Reader.rope_table
    monkeypatch.setattr(Reader, "rope_table", lambda *given: plant(table(*given)))
    report = report_of(tiny_checkpoint(family))
    assert report["decoder"] == "stock" and any("differs from transformers'" in note for note in report["notes"])


def test_biases_as_large_as_qwen2s_trained_ones_pass(tmp_path):
    def enlarge(state):
        for name in (name for name in state if name.endswith(("q_proj.bias", "k_proj.bias"))):
            state[name][::61] = torch.linspace(50, 150, len(state[name][::61]))

    report = report_of(edited_copy("qwen2_5_vl", tmp_path, enlarge))
    assert report["decoder"] == "fast", report["notes"]


def test_the_check_runs_once_however_often_the_weights_move(monkeypatch):
    vlm = load(tiny_checkpoint("qwen3"), precision="fp32", device="cpu")
    list(vlm.generate(Request("Hello", max_tokens=1)))
    monkeypatch.setattr(parity, "errors", lambda *_: [1.0])
    vlm.weights.resident.clear()
    run = vlm.run([Request("Hello", max_tokens=1)])
    assert run.report(list(run.in_order()))["decoder"] == "fast"


def test_a_decoder_that_raises_is_declined(monkeypatch):
    monkeypatch.setattr(Attention, "_mix", lambda *_: [][0])
    report = report_of(tiny_checkpoint("qwen2"))
    assert report["decoder"] == "stock"
    assert any("IndexError" in note for note in report["notes"])


def test_a_weight_that_the_decoder_would_ignore():
    def add_weight(vlm):
        vlm.weights.model.get_decoder().layers[1].mlp.register_buffer("boost", torch.ones(1))

    report = report_of(tiny_checkpoint("qwen3"), change=add_weight)
    assert report["decoder"] == "stock"
    assert any("layers.1.mlp.boost" in note for note in report["notes"])


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["SmolLM2", pytest.param("HuggingFaceTB/SmolVLM-256M-Instruct", marks=pytest.mark.full)]
)
@torch.inference_mode()
def test_the_tolerance_is_a_few_times_transformers_own_bf16_error(name):
    name = smollm_in_qwen() if name == "SmolLM2" else name
    vlm = load(name, precision="bf16", device="cpu")
    tokenizer = tokenizer_of(vlm.weights.processor)
    ids = torch.tensor(
        [tokenizer.encode("The tide went out slowly and left the boats lying on the mud of the harbour")]
    )
    rough, _ = parity.reference_streams(vlm.weights.model, ids, np.tile(np.arange(ids.shape[1]), (3, 1)))
    exact_model, exact = load(name, precision="fp32", device="cpu").weights.model, []
    hooks = []
    for index, layer in enumerate(exact_model.get_decoder().layers):
        hooks.append(layer.register_forward_pre_hook(lambda _, __, index=index: (rough[index][None].float(),)))
        hooks.append(layer.register_forward_hook(lambda _, __, out: exact.append(out[0])))
    exact_model(input_ids=ids)
    for hook in hooks:
        hook.remove()
    exact = torch.stack(exact)
    own_error = ((rough[1:] - exact).norm(dim=-1) / (exact - rough[:-1]).norm(dim=-1))[:, -4:].amin(dim=1).max()
    print(f"transformers' bf16 against fp32, worst layer: {own_error:.2%}")
    assert own_error < parity.TOLERANCE[torch.bfloat16] < 5 * own_error
