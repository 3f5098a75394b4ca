"""Checkpoints that were quantised elsewhere: FP8, bitsandbytes, compressed-tensors, AWQ and GPTQ."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from fovea_vlm.engine.loading.load import load_weights
from fovea_vlm.engine.loading.precision import plan
from fovea_vlm.engine.request import Request
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import tiny_checkpoint
from workbench.edited import edited_copy
from workbench.environment import lacking, overlay, with_path
from workbench.pack import ROOT
from workbench.parity import noise

CPU = torch.device("cpu")
TOKENS = torch.arange(20, 44)[None]
ASK = Request("Hello", [noise(96, 64)], max_tokens=3)


def load(folder, precision="fp32"):
    return load_weights(folder, name="tiny", precision=precision, device=CPU)


def logits(weights):
    return weights.model(input_ids=TOKENS).logits


def as_fp8(state, keep_codes):
    """Qwen's layout: a scale for each block of 128 x 128, with fused experts stored as (experts, inputs, outputs)."""
    for key in [key for key in state if "layers." in key and "_proj" in key and state[key].ndim >= 2]:
        weight = state[key].float()
        if weight.ndim == 3 and weight.shape[1] != weight.shape[2]:
            weight = weight.mT.contiguous()
        peaks = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
        scales = peaks / 448 * torch.linspace(1, 3, peaks.numel()).view_as(peaks)
        spread = torch.kron(scales, torch.ones(128, 128))[..., : weight.shape[-2], : weight.shape[-1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        state.update({key: codes, f"{key}_scale_inv": scales} if keep_codes else {key: codes.float() * spread})


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_fp8_checkpoints_load_exactly_and_run_on_the_fast_decoder(tmp_path, family):
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    fp8 = edited_copy(family, tmp_path / "fp8", lambda state: as_fp8(state, True), quantization_config=settings)
    dense = edited_copy(family, tmp_path / "dense", lambda state: as_fp8(state, False))
    assert torch.equal(logits(load(fp8)), logits(load(dense)))
    run = Vlm(load(fp8, "int8")).run([Request("Hello", max_tokens=3)])
    report = run.report(list(run.in_order()))
    assert report["decoder"] == "fast" and any("FP8 weights were converted to int8" in note for note in report["notes"])


def test_fp8_weights_without_their_scales_are_refused(tmp_path):
    with pytest.raises(FoveaError, match="without scales"):
        load(edited_copy("qwen3", tmp_path, lambda state: as_fp8(state, True)))


def test_a_bitsandbytes_folder_runs_through_transformers(tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    saved = AutoModelForCausalLM.from_pretrained(
        tiny_checkpoint("qwen3"), quantization_config=settings, device_map="cpu", dtype=torch.float32, use_kernels=False
    )
    saved.save_pretrained(edited_copy("qwen3", tmp_path))
    weights = load(tmp_path, "auto")
    with torch.no_grad():  # with gradients, bitsandbytes takes another kernel on a CPU that has bf16
        torch.testing.assert_close(logits(weights), saved(input_ids=TOKENS).logits)
    run = Vlm(weights).run([Request("Hello", max_tokens=3)])
    report = run.report(list(run.in_order()))
    assert (report["precision"], report["decoder"]) == ("bitsandbytes", "stock")
    assert any("bitsandbytes" in note for note in report["notes"])
    with pytest.raises(FoveaError, match="already quantised"):
        load(tmp_path, "int8")


def as_four_bits(state, layout):
    """The language model's layers in groups of 128, packed as each library does, or just rounded."""

    def words(codes, order=range(8)):
        return (codes.unflatten(-1, (-1, 8))[..., list(order)].long() << torch.arange(0, 32, 4)).sum(-1).int()

    for key in [key for key in state if "visual" not in key and key.endswith("_proj.weight")]:
        groups = state.pop(key).float().unflatten(1, (-1, 128))
        scales = (groups.abs().amax(-1) / 7).half()
        steps = (groups / scales[..., None]).round()
        codes = steps.flatten(1) + 8
        if layout == "dense":
            parts = {"weight": (steps * scales[..., None]).flatten(1)}
        elif layout == "compressed-tensors":
            parts = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
        elif layout == "awq":
            zeros, order = torch.full_like(scales.T, 8), (0, 2, 4, 6, 1, 3, 5, 7)
            parts = {"qweight": words(codes.T, order), "qzeros": words(zeros, order), "scales": scales.T}
        else:
            parts = {"qweight": words(codes).T, "qzeros": words(torch.full_like(scales.T, 7)), "scales": scales.T}
            parts["g_idx"] = torch.arange(codes.shape[1], dtype=torch.int32) // 128
        state.update({key.removesuffix("weight") + name: part.contiguous() for name, part in parts.items()})


def four_bit_copy(tmp_path, layout, **settings):
    config = {"quantization_config": {"quant_method": layout, **settings}} if settings else {}
    return edited_copy("qwen2_5_vl", tmp_path / layout, partial(as_four_bits, layout=layout), **config)


def assert_logits_of_the_rounded_weights(tmp_path, found):
    expected = Vlm(load(four_bit_copy(tmp_path, "dense"))).prompt_logits(ASK)
    assert (found - expected).norm() < 0.02 * expected.norm()  # the rounding itself moves them by over 0.1


def test_compressed_tensors_runs_and_is_counted_at_its_unpacked_size(tmp_path):
    pytest.importorskip("compressed_tensors")
    scheme = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
    folder = four_bit_copy(
        tmp_path,
        "compressed-tensors",
        format="pack-quantized",
        quantization_status="compressed",
        config_groups={"group_0": {"targets": ["Linear"], "weights": scheme}},
        ignore=["lm_head", "re:.*visual.*"],
    )
    vlm = Vlm(load(folder, "auto"))
    run = vlm.run([ASK])
    assert any("save no memory" in note for note in run.report(list(run.in_order()))["notes"])
    assert_logits_of_the_rounded_weights(tmp_path, vlm.prompt_logits(ASK))
    assert vlm.weights.dtype == torch.float32
    held = sum(weight.nbytes for weight in vlm.weights.model.parameters())
    assert [plan(folder, "auto", CPU).nbytes, vlm.weights.nbytes] == pytest.approx([held, held], rel=0.02)


ANSWER_IN_ANOTHER_PROCESS = """
import sys, torch
from workbench.pack import load_pack
load_pack()
from fovea_vlm import Request, load
from workbench.parity import noise
vlm, ask = load(sys.argv[1], device="cpu"), Request("Hello", [noise(96, 64)], max_tokens=3)
run = vlm.run([ask])
torch.save((run.report(list(run.in_order())), vlm.prompt_logits(ask)), "found.pt")
"""


@pytest.mark.full
@pytest.mark.xdist_group("install")
@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("awq", {"version": "gemm", "zero_point": True, "modules_to_not_convert": ["visual"]}),
        ("gptq", {"sym": True, "desc_act": False}),
    ],
)
def test_awq_and_gptq_run_through_gptqmodel(tmp_path, layout, settings):
    """Importing gptqmodel changes the process's allocator settings, so it gets a process of its own."""
    pytest.importorskip("transformers", minversion="5.21")  # as gptqmodel asks
    packages = overlay(sys.executable, "gptqmodel", lacking(Path(sys.executable), ["gptqmodel", "optimum"]))
    folder = four_bit_copy(tmp_path, layout, bits=4, group_size=128, **settings)
    environment = with_path(packages, ROOT / "tools") | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", ANSWER_IN_ANOTHER_PROCESS, folder], cwd=tmp_path, env=environment, check=True)
    report, found = torch.load(tmp_path / "found.pt")
    assert (report["precision"], report["decoder"], report["replies"][0]["tokens"]) == (layout, "stock", 3)
    assert_logits_of_the_rounded_weights(tmp_path, found)
