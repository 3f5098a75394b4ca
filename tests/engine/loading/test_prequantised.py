"""Checkpoints that were quantised elsewhere: FP8, bitsandbytes, compressed-tensors, AWQ and GPTQ."""

from functools import partial

import pytest
import torch

from fovea_vlm.engine.loading import transformers_folder
from fovea_vlm.engine.loading.load import load_weights
from fovea_vlm.engine.loading.precision import plan
from fovea_vlm.engine.request import Request
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import tiny_checkpoint
from workbench.edited import edited_copy
from workbench.parity import noise

CPU = torch.device("cpu")
TOKENS = torch.arange(20, 44)[None]
ASK = Request("Hello", [noise(96, 64)], max_tokens=3)


def load(folder, precision="fp32"):
    return load_weights(folder, name="tiny", precision=precision, device=CPU)


def logits(weights):
    return weights.model(input_ids=TOKENS).logits


def reported(weights, ask=ASK):
    run = Vlm(weights).run([ask])
    return run.report(list(run.in_order()))


@pytest.fixture
def no_packages(monkeypatch):
    monkeypatch.setattr(transformers_folder, "find_spec", lambda name: None)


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
    kept = load(fp8, "fp8")
    torch.testing.assert_close(logits(kept), logits(load(dense)), rtol=0, atol=1e-3)
    assert kept.model.get_decoder().layers[0].mlp.experts.down_proj.format == "fp8_block"
    report = reported(kept)
    assert (report["precision"], report["decoder"], kept.notes) == ("fp8", "fast", ())
    assert plan(fp8, "fp8", CPU).nbytes == pytest.approx(kept.nbytes, rel=0.02)


def test_fp8_weights_without_their_scales_are_refused(tmp_path):
    with pytest.raises(FoveaError, match="without scales"):
        load(edited_copy("qwen3", tmp_path, lambda state: as_fp8(state, True)))


def saved_by_bitsandbytes(family, folder, **settings):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

    auto = AutoModelForCausalLM if family == "qwen3" else AutoModelForImageTextToText
    options = dict(device_map="cpu", dtype=torch.float32, use_kernels=False)
    saved = auto.from_pretrained(tiny_checkpoint(family), quantization_config=BitsAndBytesConfig(**settings), **options)
    saved.save_pretrained(edited_copy(family, folder))
    return saved


@pytest.mark.parametrize(
    ("family", "kind", "nested"),
    [("qwen3_vl", "nf4", True), pytest.param("qwen3", "fp4", False, marks=pytest.mark.full)],
)
def test_four_bit_bitsandbytes_stays_packed_on_the_fast_decoder(tmp_path, no_packages, family, kind, nested):
    settings = dict(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested)
    saved = saved_by_bitsandbytes(family, tmp_path, llm_int8_skip_modules=["lm_head", "k_proj"], **settings)
    from bitsandbytes.functional import dequantize_4bit

    weights, formats = load(tmp_path, "auto"), set()
    for name, weight in saved.named_parameters():
        if hasattr(weight, "quant_state"):
            found = weights.model.get_submodule(name.removesuffix(".weight")).weight
            formats.add(getattr(found, "format", "dense"))
            found = found.matrix.dense(torch.float32) if hasattr(found, "matrix") else found
            torch.testing.assert_close(found, dequantize_4bit(weight.data, weight.quant_state), rtol=1e-5, atol=1e-7)
    assert formats == ({kind, "dense"} if family == "qwen3_vl" else {kind})  # the vision encoder is unpacked
    report = reported(weights, Request("Hello", max_tokens=3))
    assert (report["precision"], report["decoder"]) == ("bitsandbytes", "fast")
    assert plan(tmp_path, "auto", CPU).nbytes == pytest.approx(weights.nbytes, rel=0.02)
    with pytest.raises(FoveaError, match="already quantised"):
        load(tmp_path, "int8")


def test_eight_bit_bitsandbytes_runs_through_transformers(tmp_path):
    saved = saved_by_bitsandbytes("qwen3", tmp_path, load_in_8bit=True)
    weights = load(tmp_path, "auto")
    with torch.no_grad():
        torch.testing.assert_close(logits(weights), saved(input_ids=TOKENS).logits)
    report = reported(weights, Request("Hello", max_tokens=3))
    assert (report["precision"], report["decoder"]) == ("bitsandbytes", "stock")
    assert any("bitsandbytes" in note for note in report["notes"])


def as_integers(state, layout, bits=4, shuffled=False):
    """The language model's layers in groups of 128 with zero points, packed as each library does, or just rounded."""
    top = 2**bits - 1

    def words(codes, order=None):
        fields = codes.unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
        return (fields.long() << torch.arange(0, 32, bits)).sum(-1).int()

    for key in [key for key in state if key.endswith("experts.gate_up_proj") and layout != "dense"]:
        for number, pair in enumerate(zip(state.pop(key), state.pop(key.replace("gate_up", "down")), strict=True)):
            for name, weight in zip(("gate", "up", "down"), (*pair[0].chunk(2), pair[1]), strict=True):
                state[key.replace("gate_up_proj", f"{number}.{name}_proj.weight")] = weight
    for key in [key for key in state if "visual" not in key and key.endswith(("_proj.weight", "_proj"))]:
        weight = state.pop(key).float()
        columns = weight.shape[-1]
        order = torch.arange(columns) * (7 if shuffled else 1) % columns
        groups = weight[..., order].unflatten(-1, (-1, 128))
        scales = ((groups.amax(-1) - groups.amin(-1)) / top).half()
        zeros = (-groups.amin(-1) / scales).round()
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, top)
        rounded = ((codes - zeros[..., None]) * scales[..., None]).flatten(-2)[..., order.argsort()]
        codes, g_idx = codes.flatten(-2)[..., order.argsort()], (order.argsort() // 128).int()
        if layout == "dense":
            state[key] = rounded.contiguous()
            continue
        if layout == "compressed-tensors":
            from compressed_tensors.compressors import pack_to_int32

            signed = {"weight_packed": (codes, 1), "weight_zero_point": (zeros, 0)}
            parts = {name: pack_to_int32((x - 2 ** (bits - 1)).char(), bits, dim) for name, (x, dim) in signed.items()}
            parts |= {"weight_scale": scales, "weight_shape": torch.tensor(codes.shape), "weight_g_idx": g_idx}
        elif layout == "awq":
            nibbles = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {"qweight": words(codes.T, nibbles), "qzeros": words(zeros.T, nibbles), "scales": scales.T}
        else:
            parts = {"qweight": words(codes).T, "qzeros": words(zeros.T - 1), "scales": scales.T, "g_idx": g_idx}
        state.update({key.removesuffix("weight") + name: part.contiguous() for name, part in parts.items()})


def compressed(format, **scheme):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", **scheme}}}
    ignore = ["lm_head", "re:.*visual.*"]
    return {"format": format, "quantization_status": "compressed", "config_groups": groups, "ignore": ignore}


GROUPED = {"strategy": "group", "group_size": 128, "symmetric": False}
AWQ = {"bits": 4, "group_size": 128, "version": "gemm", "zero_point": True, "modules_to_not_convert": ["visual"]}


def full(*case):
    return pytest.param(*case, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("family", "layout", "packing", "settings"),
    [
        ("qwen3_vl_moe", "awq", {}, AWQ),
        ("qwen3_vl", "gptq", {"shuffled": True}, {"bits": 4, "group_size": 128, "desc_act": True}),
        ("qwen3_vl", "compressed-tensors", {}, compressed("pack-quantized", **GROUPED)),
        full("qwen2_5_vl", "awq", {}, AWQ),
        full("qwen2_5_vl", "gptq", {"bits": 8}, {"bits": 8, "group_size": 128}),
        full(
            "qwen3_vl",
            "compressed-tensors",
            {"bits": 8, "shuffled": True},
            compressed("pack-quantized", num_bits=8, **GROUPED),
        ),
    ],
)
def test_integer_formats_stay_packed_on_the_fast_decoder(tmp_path, no_packages, family, layout, packing, settings):
    config = {"quantization_config": {"quant_method": layout, **settings}}
    folder = edited_copy(family, tmp_path / layout, partial(as_integers, layout=layout, **packing), **config)
    dense = load(edited_copy(family, tmp_path / "dense", partial(as_integers, layout="dense", **packing)))
    weights = load(folder, "auto")
    torch.testing.assert_close(Vlm(weights).prompt_logits(ASK), Vlm(dense).prompt_logits(ASK), rtol=0, atol=1e-3)
    report = reported(weights)
    assert (report["precision"], report["decoder"], weights.notes) == (layout, "fast", ())
    assert weights.model.get_decoder().layers[0].self_attn.o_proj.weight.matrix.bits == packing.get("bits", 4)
    assert plan(folder, "auto", CPU).nbytes == pytest.approx(weights.nbytes, rel=0.02)
    (folder / "model.safetensors").unlink()  # as before a download
    assert plan(folder, "auto", CPU).nbytes == pytest.approx(weights.nbytes, rel=0.02)


@pytest.mark.parametrize(("kind", "strategy"), [("float", "channel"), full("float", "tensor"), full("int", "channel")])
def test_eight_bit_compressed_tensors_stay_packed(tmp_path, no_packages, kind, strategy):
    expected = {}

    def quantise(state):
        for key in [key for key in state if key.endswith("_proj.weight")]:
            weight = state[key].float()
            scale = (weight.abs().amax(1, keepdim=True) if strategy == "channel" else weight.abs().max()[None]) / 127
            codes = (weight / scale).round().to(torch.float8_e4m3fn if kind == "float" else torch.int8)
            state.update({key: codes, f"{key}_scale": scale, key.replace("weight", "input_scale"): torch.ones(1)})
            expected[key] = codes.float() * scale

    settings = {"quant_method": "compressed-tensors"} | compressed(
        f"{kind}-quantized", num_bits=8, type=kind, strategy=strategy
    )
    weights = load(edited_copy("qwen3", tmp_path, quantise, quantization_config=settings), "auto")
    assert expected and not weights.notes
    for key, weight in expected.items():
        assert torch.equal(weights.model.get_submodule(key).matrix.dense(torch.float32), weight)


def test_a_variant_without_a_kernel_is_left_to_its_package_and_counted_at_its_unpacked_size(tmp_path):
    pytest.importorskip("compressed_tensors")

    def quantise(state):
        for key in [key for key in state if key.endswith("_proj.weight")]:
            groups = state[key].float().unflatten(1, (-1, 128))
            state[f"{key}_scale"] = groups.abs().amax(-1) / 127
            state[key] = (groups / state[f"{key}_scale"][..., None]).round().flatten(1).to(torch.int8)

    scheme = compressed("int-quantized", num_bits=8, strategy="group", group_size=128)
    scheme["config_groups"]["group_0"]["format"] = scheme["format"]  # transformers 5.17 reads it only there
    folder = edited_copy(
        "qwen3", tmp_path, quantise, quantization_config={"quant_method": "compressed-tensors"} | scheme
    )
    weights, expected = load(folder, "auto"), logits(load(tiny_checkpoint("qwen3")))
    assert any("save no memory" in note for note in reported(weights, Request("Hello", max_tokens=3))["notes"])
    assert (logits(weights) - expected).norm() < 0.05 * expected.norm()
    held = sum(weight.nbytes for weight in weights.model.parameters())
    assert [plan(folder, "auto", CPU).nbytes, weights.nbytes] == pytest.approx([held, held], rel=0.02)
