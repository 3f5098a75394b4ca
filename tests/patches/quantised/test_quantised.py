"""Quantised models against the same models with their rounded weights written out in full."""

import shutil
import weakref

import pytest
import torch

from fovea_vlm.engine.loading.load import load_weights
from fovea_vlm.engine.loading.precision import plan
from fovea_vlm.engine.request import Request
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.errors import FoveaError
from fovea_vlm.kernels.dispatch import Kernels
from fovea_vlm.patches.quantised.matrices import UnknownWeights, matrix_of
from fovea_vlm.patches.quantised.weights import QuantisedWeight
from workbench.checkpoints import FAMILIES, TEXT_ONLY, tiny_checkpoint
from workbench.in_memory import quantise_model
from workbench.parity import noise

CPU = torch.device("cpu")
SAMPLE = [("qwen2_5_vl", "int4"), ("qwen3_5_moe", "int4"), ("gemma4_e2b", "int8"), ("gemma4_26b", "int8")]
REST = [
    (family, precision) for family in FAMILIES for precision in ("int8", "int4") if (family, precision) not in SAMPLE
]


def load(family, precision):
    return load_weights(tiny_checkpoint(family), name=family, precision=precision, device=CPU)


def unpatched(family, like):
    return type(like.model).from_pretrained(tiny_checkpoint(family), dtype=torch.float32, use_kernels=False)


def quantised_weights(model):
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, QuantisedWeight)}


@pytest.mark.parametrize(
    ("family", "precision"), [*SAMPLE, *(pytest.param(*case, marks=pytest.mark.full) for case in REST)]
)
@torch.no_grad()
def test_prefill_and_both_decoders_compute_with_the_rounded_weights(family, precision):
    weights = load(family, precision)
    reference = unpatched(family, weights)
    rounded = {name: weight.matrix.dense(torch.float32) for name, weight in quantised_weights(weights.model).items()}
    for name, weight in rounded.items():
        original = reference.get_parameter(name)
        assert (weight - original).norm() < {"int8": 0.012, "int4": 0.1}[precision] * original.norm()
        original.copy_(weight)
    request = Request("What is it?", [] if family in TEXT_ONLY else [noise(96, 64)], sampling="greedy", max_tokens=5)
    inputs = Vlm(weights).prompter.build(request).inputs
    torch.testing.assert_close(weights.model(**inputs).logits, reference(**inputs).logits, rtol=1e-3, atol=1e-3)
    runs = [Vlm(weights, decoder=decoder).run([request]) for decoder in ("auto", "stock")]
    fast, slow = (next(run.in_order()).text for run in runs)
    assert fast == slow and runs[0].report()["decoder"] == ("stock" if family == "paligemma2" else "fast")
    assert plan(tiny_checkpoint(family), precision, CPU).nbytes == pytest.approx(weights.nbytes, rel=0.005)


def test_int4_leaves_encoders_and_routers_dense_and_keeps_eight_bits_where_they_matter():
    bits = {name: weight.matrix.bits for name, weight in quantised_weights(load("qwen3_5_moe", "int4").model).items()}
    by_kind = {(name.removesuffix(".weight").rpartition(".")[2], width) for name, width in bits.items()}
    eight = "embed_tokens lm_head q_proj k_proj v_proj"
    four = "o_proj in_proj_qkv in_proj_z out_proj gate_proj up_proj down_proj gate_up_proj"
    assert by_kind == {(kind, width) for kinds, width in ((eight, 8), (four, 4)) for kind in kinds.split()}
    assert not any("visual" in name for name in bits)


def test_quantising_in_memory_gives_what_the_loader_gives():
    loaded = load("gemma4_e2b", "int4")
    model = unpatched("gemma4_e2b", loaded)
    quantise_model(model, "int4", Kernels(CPU))
    torch.testing.assert_close(model.state_dict(), loaded.model.state_dict(), rtol=0, atol=0)
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_other_arithmetic_on_a_quantised_weight_raises():
    weight = load("qwen3", "int8").model.lm_head.weight
    with pytest.raises(FoveaError, match="matmul"):
        torch.matmul(torch.ones(1, weight.shape[0]), weight)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_joined_projections_are_in_memory_once(tmp_path, monkeypatch, precision):
    monkeypatch.setattr("fovea_vlm.engine.loading.streaming._JOINED", ())  # as in a model that was loaded elsewhere
    folder = shutil.copytree(tiny_checkpoint("qwen2"), tmp_path / "unshared")
    attention = load_weights(folder, name="tiny", precision=precision, device=CPU).model.model.layers[0].self_attn
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    x = torch.linspace(-1, 1, attention.q_proj.in_features, dtype=attention.q_proj.weight.dtype)[None]
    expected = torch.cat([projection(x) for projection in projections], dim=1)
    apart = [weakref.ref(tensor.untyped_storage()) for module in projections for tensor in module.state_dict().values()]
    with torch.inference_mode():
        matrix = matrix_of(*projections)
    assert not any(storage() is not None for storage in apart)
    torch.testing.assert_close(torch.nn.functional.linear(x, matrix.dense(x.dtype), matrix.bias), expected)
    assert torch.equal(torch.cat([projection(x) for projection in projections], dim=1), expected)
    storages = [tensor.untyped_storage() for module in projections for tensor in module.state_dict().values()]
    assert sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) == matrix.nbytes
    assert matrix_of(*projections).values.data_ptr() == matrix.values.data_ptr()


def test_layers_that_do_more_than_multiply_are_not_taken_for_matrices():
    class Adapted(torch.nn.Linear):
        pass

    wrapped = torch.nn.Linear(4, 4)
    wrapped.forward = torch.relu
    for layer in (Adapted(4, 4), wrapped):
        with pytest.raises(UnknownWeights):
            matrix_of(layer)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma4_e2b", "gemma4_26b"])
def test_fusing_norms_into_fp8_products_changes_no_logit(family, monkeypatch):
    vlm = Vlm(weights := load(family, "fp8"))
    for weight in quantised_weights(weights.model).values():
        weight.rounds_inputs = True
    request = Request("What is it, and why? " * 20, [noise(320, 320)])
    fused = vlm.prompt_logits(request)
    assert "add_norm_linear" in weights.kernels.used
    assert ("add_norm_mlp" in weights.kernels.used) == (family != "gemma4_26b")
    monkeypatch.setattr("fovea_vlm.engine.decoder.step.fuses", lambda *_: False)
    weights.resident.clear()
    assert torch.equal(vlm.prompt_logits(request), fused)
