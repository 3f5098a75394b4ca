"""The graphed decoder on its Triton kernels, and on the reference implementations."""

import numpy as np
import pytest
import torch
from PIL import Image

from fovea_vlm import Request, load
from fovea_vlm.engine.decoder.layers import Decoder
from fovea_vlm.engine.decoder.sampler import Sampler, Sampling
from fovea_vlm.engine.media.pixels import encoder_inputs
from fovea_vlm.engine.runtime.features import FeatureCache
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.errors import FoveaError
from fovea_vlm.kernels.dispatch import Kernels
from workbench.checkpoints import FAMILIES, TEXT_ONLY, tiny_checkpoint
from workbench.compressing import PLAIN_TOKENS, compressing_any_size, weight_bytes
from workbench.delta_cases import chunk_error
from workbench.drafting import Scripted, always_drafting, drafting_with, tokens_of
from workbench.hidden import triton_hidden
from workbench.one_step import errors_after_a_reused_prefix, errors_in_chunks_and_mixed_steps, errors_of_like_prompts
from workbench.parity import logit_errors, noise, uneven_requests

pytestmark = pytest.mark.gpu
FAST = [family for family in FAMILIES if family != "paligemma2"]


def checked_report(vlm, family):
    errors, report = errors_in_chunks_and_mixed_steps(vlm, family not in TEXT_ONLY)
    assert (report["decoder"], report["graph"]) == ("fast", True), report["notes"]
    assert not [note for note in report["notes"] if "captured" in note]
    if not vlm.weights.kernels.missing:
        (resident,) = vlm.weights.resident.values()
        assert any(resident.kept.state.prompt_graphs.values())
    others = errors_after_a_reused_prefix, errors_of_like_prompts
    errors = torch.cat([errors, *(check(vlm, family not in TEXT_ONLY) for check in others)])
    if vlm.weights.dtype == torch.float32:
        assert errors.max() < 2e-3
    else:  # a near tie may send a token to another expert
        assert errors.median() < 0.04 and errors.quantile(0.8) < 0.1
    return report


def test_features_come_back_from_the_host_unchanged():
    cache, features = FeatureCache(), torch.randn(4, 300, 64, device="cuda", dtype=torch.bfloat16)
    cache.put("image", features)
    cache.settle()
    again = cache.get("image", features.device)
    assert again is not features and torch.equal(again, features)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", FAST)
def test_graphed_logits_equal_transformers(family, precision, monkeypatch):
    if precision == "fp32":  # the GPU rounds a few pixels the other way, which would hide errors a thousand times ours
        monkeypatch.setattr("fovea_vlm.engine.media.pixels._suits_gpu", lambda _: False)
    report = checked_report(load(tiny_checkpoint(family), precision=precision), family)
    assert set(report["kernels"].values()) == {"triton"}, report["notes"]


@pytest.mark.parametrize(
    ("family", "precision", "attention"),
    [
        ("qwen3_vl", "int8", "sage"),
        ("qwen3_5_moe", "int4", "blackwell_fmha"),
        ("gemma4_26b", "int8", "rdna4_h72"),
        ("gemma4_e4b", "int4", "sdpa"),
        ("qwen2_5_vl", "fp16", "eager"),
    ],
)
def test_precisions_with_backends(family, precision, attention):
    report = checked_report(load(tiny_checkpoint(family), precision=precision, attention=attention), family)
    assert set(report["kernels"].values()) == {"triton"}, report["notes"]


@pytest.mark.parametrize(
    ("family", "precision"),
    [("qwen3_vl", "bf16"), ("qwen3_5_moe", "int8"), ("gemma4_26b", "bf16"), ("gemma4_e4b", "int4")],
)
def test_still_graphed_without_triton(family, precision):
    with triton_hidden():
        report = checked_report(load(tiny_checkpoint(family), precision=precision), family)
    assert set(report["kernels"].values()) == {"torch"}
    assert set(report["attention"]["decode"]) == {"torch_matmul"}
    assert any("pip install triton" in note for note in report["notes"])


@pytest.mark.parametrize(("family", "precision"), [("qwen3_vl", "bf16"), ("qwen3_vl", "fp8"), ("gemma3", "int4")])
def test_a_full_batch_in_large_steps_that_drains(family, precision):
    requests = [Request("Describe it.", [noise(96, 64, row)], max_tokens=2 + row // 2) for row in range(130)]
    errors, report = logit_errors(load(tiny_checkpoint(family), precision=precision), requests)
    assert (report["batch_size"], report["graph"], set(report["kernels"].values())) == (128, True, {"triton"})
    assert max(each.median() for each in errors) < (0.2 if precision == "fp8" else 0.08)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe", "gemma4_e4b"])
def test_a_long_answer_on_compressed_weights(family):
    vlm = load(tiny_checkpoint(family), precision="bf16")
    list(vlm.generate(Request("Hi", max_tokens=1)))
    before, request = weight_bytes(vlm), Request("Describe it.", [noise(96, 64)], max_tokens=40)
    vlm.weights.resident.clear()
    with compressing_any_size(), drafting_with(Scripted([0] * 48, lambda _: True)), always_drafting(0, 0, 3):
        (errors,), report = logit_errors(vlm, [request])
    vlm.weights.resident.clear()
    assert report["graph"] and report["kernels"]["compress"] == "triton" and not vlm.weights.kernels.problems
    assert errors[PLAIN_TOKENS + 1 :].median() < 0.04 and torch.equal(weight_bytes(vlm), before)


@pytest.mark.parametrize(
    ("family", "attention"),
    [("qwen3_vl", "auto"), ("qwen3_vl", "sage"), ("qwen3_5_moe", "auto"), ("gemma4_e4b", "auto"), ("gemma3", "auto")],
)
def test_a_larger_state_of_an_earlier_run_changes_no_bit(family, attention):
    vlm = load(tiny_checkpoint(family), precision="bf16", attention=attention)
    request, found = Request("Describe it. " * 20, [noise(96, 64)], max_tokens=24, sampling="custom"), []
    for earlier in (None, Request("7" * 1100, max_tokens=1)):
        vlm.weights.resident.clear()
        list(vlm.generate([earlier] if earlier else []))
        logits = []
        with drafting_with(Scripted([0] * 32, lambda _: True)), always_drafting(0, 0, 3):
            tokens_of(vlm, request, lambda _, row, logits=logits: logits.append(row.clone()))
        (resident,) = vlm.weights.resident.values()
        found.append((resident.kept.state.capacity, torch.stack(logits)))
    assert found[0][0] < 1100 < found[1][0] and torch.equal(found[0][1], found[1][1])


def test_new_sizes_and_lengths_compile_nothing(monkeypatch):
    import triton

    vlm = load(tiny_checkpoint("qwen3_vl"), precision="bf16")
    list(vlm.generate([Request("Describe it.", [noise(640, 640)], max_tokens=4)]))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    for words, size in enumerate([(1024, 1024), (96, 64), (333, 777), (512, 512), (32, 32)]):
        list(vlm.generate([Request("word " * (1 + 7 * words), [noise(*size)], max_tokens=3 + words)]))
    assert compiled == []


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4_e4b"])
@pytest.mark.parametrize("size", [(1999, 1333), (37, 51), (5000, 40)])
def test_the_gpu_prepares_the_pixels_that_the_processor_does(family, size):
    prompter = load(tiny_checkpoint(family), precision="bf16").prompter
    edges = np.random.default_rng(0).integers(0, 2, (size[1] // 3, size[0] // 3, 3), dtype=np.uint8) * 255
    request = Request("What?", [Image.fromarray(edges).resize(size, Image.Resampling.NEAREST)])
    expected = prompter.build(request).inputs["pixel_values"]
    found = encoder_inputs(prompter.build(request, compact=True).images, torch.device("cuda", 0))["pixel_values"]
    assert (found.cpu() - expected).abs().max() <= 2.01 * (expected.max() - expected.min()) / 255


def test_cancel_leaves_the_next_run_right_and_no_memory_behind():
    vlm = load(tiny_checkpoint("qwen3_vl"), precision="bf16")
    requests = uneven_requests(True)
    expected = [reply.text for reply in vlm.generate(requests)]
    before = torch.cuda.memory_allocated()

    def cancel(index, answer):
        if answer and len(answer.tokens) == 5:
            raise KeyboardInterrupt

    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            list(Vlm(vlm.weights).run(requests, watch=cancel))
        assert [reply.text for reply in vlm.generate(requests)] == expected
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("fault", [RuntimeError, torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_fault_during_capture_leaves_the_next_run_right(monkeypatch, fault):
    vlm = load(tiny_checkpoint("qwen3_vl"), precision="bf16")
    requests = [Request("Hello", max_tokens=8, sampling="greedy")]
    expected = [reply.text for reply in vlm.generate(requests)]
    vlm.weights.resident.clear()
    logits = Decoder.logits

    def failing(*arguments):
        if torch.cuda.is_current_stream_capturing():
            raise fault("planted")
        return logits(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "logits", failing)
        run = vlm.run(requests)
        if fault is RuntimeError:
            assert [reply.text for reply in run.in_order()] == expected
            assert not run.report()["graph"] and "planted" in run.report()["notes"][0]
        else:
            with pytest.raises(fault if fault is KeyboardInterrupt else FoveaError):
                list(run.in_order())
    run = vlm.run(requests)
    assert [reply.text for reply in run.in_order()] == expected
    assert run.report()["graph"]


def test_the_sampling_kernel_draws_what_its_reference_draws():
    device = torch.device("cuda", 0)
    plain = Kernels(device)
    plain.missing = "hidden"
    logits = torch.randn(4, 151936, generator=torch.Generator().manual_seed(0)).mul(2).to(device, torch.bfloat16)
    settings = [
        Sampling(),
        Sampling(0.7, 20, 0.8, seed=1),
        Sampling(1.0, 128, 0.95, 0.05, 1.3, 2),
        Sampling(2, 64, seed=3),
    ]
    drawn = []
    for kernels in (Kernels(device), plain):
        sampler = Sampler(kernels, 4, logits.shape[1])
        for row, sampling in enumerate(settings):
            sampler.configure(row, sampling, torch.arange(0, 9000, 3))
        drawn.append([sampler.draw(logits, dict.fromkeys(range(4), (turn, None))).tolist() for turn in range(50)])
        assert kernels.used == {"sample": "torch" if kernels is plain else "triton"}
    assert drawn[0] == drawn[1]


@pytest.mark.parametrize("repeated", [False, True])
def test_the_chunked_delta_rule_equals_the_recurrence(repeated):
    assert chunk_error("triton", "cuda", torch.bfloat16, repeated, dim=128, tokens=1100) < 0.02
