"""The kernels on a real GPU, against float64."""

import shutil
import subprocess
import sys
from itertools import product

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fovea_vlm.kernels.custom_ops import register
from fovea_vlm.kernels.profiles.attention_tiles import HEAD_DIMS, Profile, fmha_profile, vision_profile
from fovea_vlm.kernels.profiles.gpu import describe
from fovea_vlm.kernels.reference import rope as rope_reference
from fovea_vlm.kernels.reference.attention import Mask
from workbench.attention_cases import SPAN_MASKS, Cases, error, exact, exact_step, same_bits
from workbench.environment import with_path
from workbench.kernel_samples import MODULES, mismatches
from workbench.pack import ROOT, WORK

pytestmark = pytest.mark.gpu

HEADS = {64: (9, 3), 72: (4, 4), 80: (2, 2), 128: (14, 2), 256: (8, 2), 512: (16, 1)}
CAPTURED = WORK / "captured" / "smolvlm_qkv.safetensors"


def profile_for(table):
    gpu = describe(torch.device("cuda"))
    if table in ("own", "pointers"):
        return (fmha_profile if table == "own" else vision_profile)(gpu)
    if gpu.sm not in (90, 100):
        pytest.skip("other GPUs' tiles need a GPU with as much shared memory")
    return Profile(table, descriptors=table == "sm_120")


def sdpa_error(q, k, v, scale, seen, expected):
    """Of SDPA's fused kernel, on the rows that see something."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        result = sdpa(*(x.clone(memory_format=torch.contiguous_format) for x in (q, k, v)), seen[:, None], scale=scale)
    return error(result.transpose(1, 2).where(seen.any(-1)[..., None, None], 0), expected)


@pytest.mark.parametrize(
    ("table", "dim", "dtype"),
    [
        *product(["own", "gfx12", "sm_120"], HEAD_DIMS, [torch.bfloat16]),
        *product(["pointers"], [64, 72, 80], [torch.bfloat16]),
        *product(["own", "gfx12"], [72, 128], [torch.float16]),
    ],
    ids=str,
)
def test_exact_attention_has_at_most_twice_sdpas_error(table, dim, dtype, record_property):
    from fovea_vlm.kernels.triton.attention import attention

    cases, profile, ratios = Cases((table, dim), "cuda", dtype), profile_for(table), []
    for kind, longest in product(SPAN_MASKS, [40, 700]):
        q, k, v, scale, mask = cases.attention(kind, *HEADS[dim], dim, longest)
        scale = cases.dice.choice([scale, scale, 1.0])
        actual, expected = attention(q, k, v, scale, mask, None, profile), exact(q, k, v, scale, mask)
        seen = mask.visible(torch.arange(q.shape[2], device="cuda"), q.shape[2], k.shape[2])
        ratios.append(error(actual, expected) / max(sdpa_error(q, k, v, scale, seen, expected), 1e-6))
        assert ratios[-1] <= 2, (kind, q.shape, k.shape)
        assert torch.equal(actual, attention(q, k, v, scale, mask, None, profile))
    record_property("worst_error_over_sdpas", max(ratios))


@pytest.mark.parametrize(("table", "dim"), [("own", 72), ("own", 512), ("gfx12", 128)])
def test_key_masks_sinks_and_broadcast_keys(table, dim):
    from fovea_vlm.kernels.triton.attention import attention

    cases = Cases(dim, "cuda", torch.bfloat16)
    for longest in (30, 300, 900):
        q, k, v, scale, mask = cases.attention("holes", *HEADS[dim], dim, longest)
        call = q, k[:1].expand_as(k), v, scale, mask, cases.normal(q.shape[1]) + 3
        assert error(attention(*call, profile_for(table)), exact(*call)) < 4e-3


@pytest.mark.parametrize(("table", "dim"), [*product(["own"], HEAD_DIMS), ("gfx12", 72), ("sm_120", 128)])
def test_int8_attention_is_within_two_percent(table, dim, record_property):
    from fovea_vlm.kernels.triton.attention_int8 import attention

    cases, profile, errors = Cases((table, dim), "cuda", torch.bfloat16), profile_for(table), []
    for kind in SPAN_MASKS:
        q, k, v, scale, mask = cases.attention(kind, *HEADS[dim], dim, 700)
        k += 8 * cases.normal(dim)  # real keys have an offset
        errors.append(error(attention(q, k, v, scale, mask, None, profile), exact(q, k, v, scale, mask)))
        assert errors[-1] <= 0.02, kind
    # Gemma 4 does not scale its scores. Unit Gaussians then give scores, and errors in them, sqrt(dim) times larger.
    call = *cases.attention("top_left", *HEADS[dim], dim, 700)[:3], 1.0, Mask(), None
    unscaled = error(attention(*call, profile), exact(*call))
    record_property("worst_error", max(errors))
    record_property("error_at_scale_1", unscaled)
    assert unscaled < 0.1


@pytest.mark.skipif(not CAPTURED.exists(), reason="run tools/capture_qkv.py first")
def test_int8_error_on_smolvlms_own_tensors(record_property):
    from safetensors.torch import load_file

    from fovea_vlm.kernels.triton.attention_int8 import attention

    tensors, errors = load_file(CAPTURED, device="cuda"), {}
    for layer in sorted({name.rpartition(".")[0] for name in tensors}):
        mask = Mask("none" if layer.startswith("encoder") else "top_left")
        call = *(tensors[f"{layer}.{name}"] for name in "qkv"), 64**-0.5, mask, None
        errors[layer] = error(attention(*call, profile_for("own")), exact(*call))
        record_property(layer, errors[layer])
    # The 2% that holds for Gaussians holds for the vision encoder. Some text layers lose more than twice that.
    assert errors and all(found < (0.02 if "encoder" in layer else 0.06) for layer, found in errors.items()), errors


@pytest.mark.parametrize(
    ("dim", "dtype"), [*product(HEAD_DIMS, [torch.bfloat16]), (128, torch.float16), (512, torch.float32)], ids=str
)
def test_one_token_attention(dim, dtype):
    from fovea_vlm.kernels.triton.decode_attention import decode_attention

    cases = Cases(dim, "cuda", dtype)
    for slots, lengths in ((1536, [1201]), (9000, [8999]), (512, [0, 1, 64, 700, 511]), (300, list(range(5, 300, 4)))):
        call = cases.step(*HEADS[dim], dim, slots, lengths)
        decode_attention(*call)
        q, k, v, counts, scale, *_, out = call
        expected, seen = exact_step(call), torch.arange(slots, device="cuda") < counts[:, None, None]
        assert error(out, expected) <= max(2 * sdpa_error(q[:, :, None], k, v, scale, seen, expected[:, None]), 2e-6)


def test_one_token_attention_follows_its_inputs_in_a_graph():
    from fovea_vlm.kernels.triton.decode_attention import decode_attention

    cases = Cases(0, "cuda", torch.bfloat16)
    first, second = (cases.step(32, 8, 128, 1536, [3], sinks=True) for _ in range(2))
    # As in the decoder: one scratch buffer and one length for all layers, and each feeds the next.
    second[0], second[3], second[6] = first[7], first[3], first[6]
    decode_attention(*first)
    decode_attention(*second)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decode_attention(*first)
        decode_attention(*second)
    for length in range(1, 1700, 17):
        first[0].copy_(cases.normal(*first[0].shape))
        first[3].fill_(length)
        graph.replay()
        assert all(error(call[7], exact_step(call)) < 4e-3 for call in (first, second)), length


@pytest.mark.parametrize(("pairing", "rounding"), list(product(["half", "interleaved"], ["once", "each"])))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_rope_is_bit_exact(pairing, rounding, dtype):
    from fovea_vlm.kernels.triton.rope import qk_rope

    cases = Cases((pairing, rounding, dtype), "cuda", dtype)
    for dim, width in ((72, 72), (128, 128), cases.dice.choice([(256, 64), (80, 80), (512, 512), (64, 64)])):
        inputs = cases.rope(333, *HEADS[dim], dim, width, rounding)
        actual, expected = ([x.new_full(x.shape, torch.nan) for x in inputs[:2]] for _ in range(2))
        qk_rope(*inputs, pairing, rounding, *actual)
        rope_reference.qk_rope(*inputs, pairing, rounding, *expected)
        assert all(map(same_bits, actual, expected)), (dim, width)


@pytest.mark.filterwarnings("error:A Fovea op ran on plain torch")
def test_custom_ops_run_the_kernels():
    register()
    cases = Cases(0, "cuda", torch.bfloat16)
    q, k, v, scale, mask = cases.attention("window", *HEADS[72], 72, 300)
    actual = torch.ops.fovea.attention(q, k, v, causal=mask.causal, window=mask.window)
    assert error(actual, exact(q, k, v, scale, mask)) < 4e-3
    inputs = cases.rope(50, 4, 4, 72, 72, "once")
    on_cpu = torch.ops.fovea.qk_rope(*(x.cpu() for x in inputs))
    assert all(torch.equal(got.cpu(), want) for got, want in zip(torch.ops.fovea.qk_rope(*inputs), on_cpu, strict=True))


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_samples_match_their_references(module, dtype):
    assert not mismatches(module, "cuda", dtype)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("work", ["exact", "int8", *MODULES, "overrun"])
def test_compute_sanitizer_finds_only_a_planted_fault(work):
    # Without torch's pools every tensor is an allocation of its own, with ends that the sanitizer knows.
    environment = {**with_path(ROOT / "tools"), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTORCH_CUDA_ALLOC_CONF": ""}
    script = ROOT / "tools" / "launch_kernels.py"
    command = ["compute-sanitizer", "--target-processes", "application-only", "--print-limit", "3", sys.executable]
    done = subprocess.run([*command, script, work], env=environment, capture_output=True, text=True)
    if work == "overrun":
        assert "Invalid __global__ read" in done.stdout, done.stdout + done.stderr
    else:
        assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout + done.stderr
