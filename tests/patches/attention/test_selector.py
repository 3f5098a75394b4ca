"""The choice of a backend, its self-check and its fallbacks, on single calls."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fovea_vlm.errors import FoveaError
from fovea_vlm.journal import Journal
from fovea_vlm.kernels.dispatch import Kernels
from fovea_vlm.kernels.profiles.gpu import Gpu
from fovea_vlm.kernels.reference import attention as plain
from fovea_vlm.kernels.reference.decode_attention import decode_attention
from fovea_vlm.patches.attention import patch as patch_module
from fovea_vlm.patches.attention import sdpa
from fovea_vlm.patches.attention.names import CHOICES
from fovea_vlm.patches.attention.sage import ENTRIES
from workbench.backend_trials import attention_patch, references_for_kernels, relative_error
from workbench.checkpoints import tiny_checkpoint

CPU = torch.device("cpu")
H100 = Gpu("nvidia", "sm_90")
SIZES = dict(vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4)


@pytest.fixture(scope="module")
def model():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, num_key_value_heads=2, head_dim=64)).eval()


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setitem(sys.modules, "sageattention.core", None)
    with references_for_kernels(H100):
        yield


@contextmanager
def layer(model, choice, strict=False):
    """The attention function as the model's first layer would call it, and the journal."""
    journal = Journal()
    with attention_patch(model, Kernels(CPU), choice, "same", strict).applied(journal):
        function = ALL_ATTENTION_FUNCTIONS[model.config._attn_implementation]

        def attend(q, k, v, mask=None, **keywords):
            return function(model.model.layers[0].self_attn, q, k, v, mask, scaling=0.2, **keywords)[0]

        yield attend, journal


def qkv(queries, keys, dim=64, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = ((2, 4, queries, dim), (2, 2, keys, dim), (2, 2, keys, dim))
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def reference(q, k, v, mask=None):
    if mask is None:
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    out = scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, scale=0.2, enable_gqa=True)
    return out.transpose(1, 2)


def ran(journal):
    return set().union(*journal.calls.values())


def replace_kernel(module, **functions):
    """The `h100` fixture puts the real one back."""
    sys.modules[f"fovea_vlm.kernels.triton.{module}"] = SimpleNamespace(**functions)


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("queries", [1, 7, 300])
def test_causal_queries_over_300_keys(model, h100, choice, queries):
    tensors = qkv(queries, 300)
    with layer(model, choice, strict=True) as (attend, journal):
        assert relative_error(attend(*tensors), reference(*tensors)) < 1e-5
    assert queries > 1 or not any(name.startswith("sage") for name in ran(journal))


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("kind", ["padded", "image block", "holes", "scattered", "additive"])
def test_every_mask_is_honoured(model, h100, choice, kind):
    noise = torch.rand(2, 1, 40, 40, generator=torch.Generator().manual_seed(1))
    mask = torch.ones(2, 1, 40, 40, dtype=torch.bool).tril()
    if kind == "padded":
        mask[1, :, :, :9] = False
    elif kind == "image block":
        mask[0, :, 5:25, 5:25] = True
    elif kind == "holes":
        mask[..., 3::4] = False
    else:
        mask = noise > 0.5 if kind == "scattered" else 4 * noise
    tensors = qkv(40, 40)
    with layer(model, choice, strict=True) as (attend, journal):
        assert relative_error(attend(*tensors, mask)[:, 9:], reference(*tensors, mask)[:, 9:]) < 1e-5
    if choice == "blackwell_fmha":
        declined = kind in ("scattered", "additive")
        assert ran(journal) == {"sdpa" if declined else choice}
        assert ["mask" in note for note in journal.notes] == [True] * declined


def test_a_mask_is_examined_once_for_all_layers(model, h100, monkeypatch):
    examined, examine = [], patch_module.examine
    monkeypatch.setattr(patch_module, "examine", lambda *arguments: examined.append(1) or examine(*arguments))
    with layer(model, "blackwell_fmha") as (_, journal), torch.no_grad():
        model(torch.tensor([[0, 1, 2], [3, 4, 5]]), attention_mask=torch.tensor([[0, 1, 1], [1, 1, 1]]))
    assert (len(examined), journal.calls["prefill"]) == (1, {"blackwell_fmha": 2})


@pytest.mark.parametrize("choice", ["auto", "sdpa", "sage", "blackwell_fmha"])
def test_an_unknown_keyword_goes_to_the_models_own_attention(model, h100, choice):
    with layer(model, choice) as (attend, journal):
        attend(*qkv(8, 8), position_ids=torch.arange(8), softcap=None)
        assert "eager" not in ran(journal)
        attend(*qkv(8, 8), novelty=3)
    assert journal.calls["prefill"]["eager"] == 1
    assert "novelty" in journal.notes[-1] and journal.notes[-1].endswith("They ran on eager.")


def test_gemma4s_two_head_dims_are_chosen_for_by_layer_and_reported():
    gemma, journal = hf.AutoModelForImageTextToText.from_pretrained(tiny_checkpoint("gemma4_e4b")), Journal()
    dims = [each.self_attn.head_dim for each in gemma.get_decoder().layers]
    assert 0 < dims.count(512) < dims.count(256)
    with (
        references_for_kernels(Gpu("nvidia", "sm_89")),
        attention_patch(gemma, Kernels(CPU), "auto", "same", False).applied(journal),
    ):
        gemma(input_ids=torch.arange(20, 28)[None])
    assert journal.calls["prefill"] == {"sdpa": dims.count(256), "blackwell_fmha": dims.count(512)}
    assert journal.notes == []


def drops_the_mask(q, k, v, scale, mask, *rest):
    return plain.attention(q, k, v, scale, plain.Mask(), *rest)


def cannot_compile(*arguments):
    raise RuntimeError("out of shared memory")


def fails_on_the_real_call(q, *arguments):
    return cannot_compile() if q.shape[2] == 8 else plain.attention(q, *arguments)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (drops_the_mask, "away from plain torch"),
        (lambda *arguments: plain.attention(*arguments) * torch.nan, "self-check"),
        (cannot_compile, "out of shared memory"),
        (fails_on_the_real_call, "failed when called"),
    ],
)
def test_a_faulty_kernel_is_not_used(model, h100, kernel, reason):
    replace_kernel("attention", attention=kernel)
    tensors = qkv(8, 8)
    with layer(model, "blackwell_fmha") as (attend, journal):
        assert relative_error(attend(*tensors), reference(*tensors)) < 1e-5
    assert ran(journal) == {"sdpa"} and reason in journal.notes[0]
    with pytest.raises(FoveaError, match=reason), layer(model, "blackwell_fmha", strict=True) as (attend, _):
        attend(*tensors)


def test_a_faulty_sdpa_is_not_used(model, monkeypatch):
    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", lambda q, *_, **__: q)
    tensors = qkv(8, 8)
    with layer(model, "auto") as (attend, journal):
        assert relative_error(attend(*tensors), reference(*tensors)) < 1e-5
    assert ran(journal) == {"eager"} and "sdpa failed its self-check" in journal.notes[0]


def test_the_self_check_runs_once_with_the_strides_of_the_real_call(model, h100):
    strides = []

    def recording(q, k, v, *arguments):
        strides.append((q.stride()[1:], v.stride()[1:]))
        return plain.attention(q, k, v, *arguments)

    replace_kernel("attention", attention=recording)
    q, k, v = torch.randn(1, 30, 3, 4, 72).permute(2, 0, 3, 1, 4)
    with layer(model, "blackwell_fmha") as (attend, _):
        attend(q.transpose(1, 2).contiguous().transpose(1, 2), k, v)
        attend(q.transpose(1, 2).contiguous().transpose(1, 2), k, v)
    assert strides == [((72, 288, 1), (72, 864, 1))] * 3


def test_running_out_of_memory_is_not_held_against_a_kernel(model, h100):
    shortages = [torch.OutOfMemoryError()]

    def short_once(*arguments):
        if shortages:
            raise shortages.pop()
        return plain.attention(*arguments)

    replace_kernel("attention", attention=short_once)
    with layer(model, "blackwell_fmha") as (attend, journal):
        with pytest.raises(torch.OutOfMemoryError):
            attend(*qkv(8, 8))
        attend(*qkv(8, 8))
    assert (ran(journal), journal.notes) == ({"blackwell_fmha"}, [])


@pytest.mark.parametrize("choice", ["sage", "rdna4_h72", "blackwell_fmha"])
def test_without_triton_a_choice_falls_back_with_the_reason_or_raises_under_strict(model, choice):
    with layer(model, choice) as (attend, journal):
        attend(*qkv(8, 8))
    assert ran(journal) == {"sdpa"} and f"{choice} attention cannot run: Triton needs" in journal.notes[0]
    with pytest.raises(FoveaError, match=r"Triton needs.*turn strict off"):
        attention_patch(model, Kernels(CPU), choice, "same", strict=True)


def test_the_encoder_kernel_says_when_there_is_no_encoder(model, h100):
    with layer(model, "rdna4_h72") as (_, journal):
        assert ["serves vision encoders" in note for note in journal.notes] == [True]


def test_an_unknown_choice_is_refused(model):
    with pytest.raises(FoveaError, match=r"'flash'.*auto, sdpa"):
        attention_patch(model, Kernels(CPU), "auto", "flash", strict=False)


def test_cudnn_serves_only_long_plain_calls_and_no_global_state_is_touched(model, monkeypatch):
    allowed, run = {}, sdpa._sdpa

    def recording(q, k, *arguments, cudnn, **keywords):
        allowed[k.shape[2]] = cudnn
        return run(q, k, *arguments, cudnn=cudnn, **keywords)

    monkeypatch.setattr(sdpa, "_sdpa", recording)
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", pytest.fail)  # other threads would see it
    monkeypatch.setattr(patch_module, "LONG_TEXT", 20)
    generator = torch.get_rng_state()
    with layer(model, "sdpa") as (attend, _):
        for queries, keys in ((1, 30), (10, 10), (20, 20)):
            attend(*qkv(queries, keys))
    assert (allowed[30], allowed[10], allowed[20]) == (False, False, True)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("choice", CHOICES)
def test_the_fast_decoders_step(model, h100, choice):
    name, step = attention_patch(model, Kernels(CPU), choice, "same", True).step_attention(
        torch.float32, 4, 2, 64, Journal()
    )
    assert name == (choice if choice in ("sdpa", "eager") else "blackwell_fmha_split_kv")
    q, k, v = qkv(1, 20)
    out = torch.empty(2, 4, 64)
    step(q[:, :, 0], k, v, torch.tensor([5, 50], dtype=torch.int32), 0.2, None, torch.empty(0), out)
    assert relative_error(out[0], reference(q, k[:, :, :5], v[:, :, :5])[0, 0]) < 1e-5
    assert relative_error(out[1], reference(q, k, v)[1, 0]) < 1e-5


def test_a_faulty_step_is_not_used_and_every_run_is_told(model, h100):
    replace_kernel(
        "decode_attention",
        decode_attention=lambda q, k, v, lengths, *rest: decode_attention(q, k, v, lengths + 9, *rest),
    )
    patch = attention_patch(model, Kernels(CPU), "blackwell_fmha", "same", strict=False)
    for journal in (Journal(), Journal()):
        assert patch.step_attention(torch.float32, 4, 2, 64, journal)[0] == "sdpa"
        assert "split_kv failed its self-check" in journal.notes[0]
    with pytest.raises(FoveaError, match="self-check"):
        attention_patch(model, Kernels(CPU), "blackwell_fmha", "same", True).step_attention(
            torch.float32, 4, 2, 64, Journal()
        )


def package_attention(q, k, v, *, tensor_layout, is_causal, sm_scale, **_):
    assert tensor_layout == "NHD"
    q, k, v = (tensor.transpose(1, 2).float() for tensor in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=sm_scale, enable_gqa=True)
    return out.transpose(1, 2).half()


def version_1(q, k, v, *, smooth_k=True, **keywords):
    """With the faults of 1.0.6: it centres K in place, and a partial tile's missing keys stay in the softmax."""
    if smooth_k:
        k -= k.mean(1, keepdim=True)
    if not keywords["is_causal"]:
        k, v = (torch.nn.functional.pad(tensor, (0, 0, 0, 0, 0, -k.shape[1] % 64)) for tensor in (k, v))
    return package_attention(q, k, v, **keywords)


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "causal", "served"),
    [
        (70, 70, 128, True, True),
        (128, 128, 64, False, True),
        (65, 65, 64, False, False),
        (7, 128, 64, True, False),
        (128, 128, 72, False, False),
    ],
)
def test_sageattention_1_gets_only_what_it_gets_right(model, h100, monkeypatch, queries, keys, dim, causal, served):
    monkeypatch.setitem(sys.modules, "sageattention.core", SimpleNamespace(sageattn=version_1))
    q, k, v = qkv(queries, keys, dim, torch.float16)
    cache = k.clone()
    with layer(model, "sage") as (attend, journal):
        out = attend(q, k, v, is_causal=causal)
    assert relative_error(out, reference(q, k, v, None if causal else torch.zeros(1, 1))) < 5e-3
    assert torch.equal(k, cache)
    assert ran(journal) == {"sage_package" if served else "sage_int8"}
    assert ["sage_package declined" in note for note in journal.notes] == [True] * (not served)


@pytest.mark.parametrize(
    ("arch", "entry", "accumulator"),
    [
        ("sm_80", "sageattn_qk_int8_pv_fp16_cuda", "fp32"),
        ("sm_86", "sageattn_qk_int8_pv_fp16_triton", None),
        ("sm_89", "sageattn_qk_int8_pv_fp8_cuda", "fp32+fp32"),
        ("sm_90", "sageattn_qk_int8_pv_fp8_cuda_sm90", "fp32+fp32"),
        ("sm_120", "sageattn_qk_int8_pv_fp8_cuda", "fp32+fp16"),
        ("sm_100", None, None),
        ("gfx1201", None, None),
    ],
)
def test_sageattention_2_is_entered_by_architecture(model, monkeypatch, arch, entry, accumulator):
    entered = set()

    def recorder(name):
        return lambda *tensors, **keywords: (
            entered.add((name, keywords.get("pv_accum_dtype"))) or package_attention(*tensors, **keywords)
        )

    package = SimpleNamespace(**{name: recorder(name) for name, _ in ENTRIES.values()})
    monkeypatch.setitem(sys.modules, "sageattention.core", package)
    gpu = Gpu("amd" if arch.startswith("gfx") else "nvidia", arch)
    with references_for_kernels(gpu), layer(model, "sage") as (attend, journal):
        attend(*qkv(65, 65, dtype=torch.float16), is_causal=False)
    assert entered == ({(entry, accumulator)} if entry else set())
    assert ran(journal) == {"sage_package" if entry else "sage_int8"}


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "-m pip install sageattention"),
        ("raise OSError('DLL load failed')", "DLL load failed"),
        ("def sageattn(*_, **__): raise RuntimeError('no kernel image')", "no kernel image"),
        ("def sageattn(q, k, v, **_): v.zero_(); return q", "overwrote K or V"),
    ],
)
def test_sage_runs_without_a_working_package(model, h100, monkeypatch, tmp_path, source, reason):
    if source:
        (tmp_path / "core.py").write_text(source)
        package = SimpleNamespace(__path__=[str(tmp_path)], __spec__=SimpleNamespace(_uninitialized_submodules=[]))
        monkeypatch.setitem(sys.modules, "sageattention", package)
        del sys.modules["sageattention.core"]
    with layer(model, "sage", strict=True) as (attend, journal):
        attend(*qkv(128, 128, dtype=torch.float16))
    assert ran(journal) == {"sage_int8"} and reason in journal.notes[0]
    sys.modules.setdefault("sageattention.core", None)
