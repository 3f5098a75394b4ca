"""The RDNA4 attention kernel, compiled for gfx12 and simulated."""

import re
import sys
from itertools import accumulate, pairwise, product
from unittest.mock import patch

import pytest
import torch

from fovea_vlm.kernels.gluon import rdna4_support
from fovea_vlm.kernels.profiles.attention_tiles import Profile
from fovea_vlm.kernels.profiles.gpu import Gpu
from fovea_vlm.kernels.reference.attention import Mask
from workbench.attention_cases import LAYOUTS, SPAN_MASKS, Cases, error, exact
from workbench.cross_compile import compile_for, cross_compiled, gpu_named
from workbench.rdna4_memory import Fault
from workbench.rdna4_simulator import simulate

pytestmark = pytest.mark.xdist_group("cross_compile")

RELEASES = ["oldest", "installed"]
BF16, FP16 = torch.bfloat16, torch.float16
# About twice the error of rounding the weights and the answer to the type.
LIMITS = {BF16: 5e-3, FP16: 6e-4}
# Each is compiled once, whichever tests use it.
DEFAULT = [(72, BF16, "oldest"), (72, BF16, "installed"), (80, FP16, "installed"), (64, BF16, "oldest")]
VARIANTS = [
    case if case in DEFAULT else pytest.param(*case, marks=pytest.mark.full)
    for case in product(rdna4_support.HEAD_DIMS, [BF16, FP16], RELEASES)
]


def compiled(q, k, v, scale, mask, sinks=None, arch="gfx1201"):
    """The one launch, and the answer that it has yet to write."""
    from fovea_vlm.kernels.gluon.rdna4 import attention

    answers = []
    (binary,) = compile_for(arch, lambda: answers.append(attention(q, k, v, scale, mask, sinks, Profile("gfx12"))))
    return binary, answers[0].fill_(torch.nan)


def simulated(*call, edit=lambda ir: ir):
    binary, answer = compiled(*call)
    simulate(binary, edit(binary.kernel.asm["llir"]))
    return answer


def check(*call):
    actual, expected = simulated(*call), exact(*call)
    assert error(actual, expected) < LIMITS[actual.dtype], error(actual, expected)
    assert not actual[expected.abs().sum(-1) == 0].any()


def packed(sizes, dim=72, dtype=BF16, heads=1):
    """Images or windows end to end, as Qwen's encoders pass them."""
    bounds = list(accumulate(sizes, initial=0))
    spans = [(first, stop) for first, stop in pairwise(bounds) for _ in range(first, stop)]
    cases = Cases(sizes, "cpu", dtype)
    q, k, v = (cases.heads(1, heads, bounds[-1], dim, "fused") for _ in range(3))
    return q, k, v, dim**-0.5, Mask(spans=torch.tensor([spans], dtype=torch.int32))


@pytest.mark.parametrize(("dim", "dtype", "release"), VARIANTS)
@cross_compiled
def test_a_tile_of_32_keys_stays_within_its_budget(dim, dtype, release):
    binary, _ = compiled(*packed([9], dim, dtype))
    binary.check_limits()
    assert binary.in_loop("v_wmma") == (16 if dim == 64 else 20)
    assert len(binary.loop) <= (370 if dim == 80 else 350), len(binary.loop)  # at 80 it sums the weights itself
    assert binary.in_loop("s_barrier_signal") == binary.in_loop("s_barrier_wait") == 2
    assert binary.in_loop("ds_") <= 30, binary.in_loop("ds_")
    # One read for each product: K and V, and never the weights.
    assert binary.in_loop("ds_load") == binary.in_loop("ds_load_b128") == binary.in_loop("v_wmma")
    assert not re.search(r"\b(ds|buffer|global)_(load|store)_\w*(16|[biu]8)", binary.assembly)
    assert binary.vgprs <= 192, binary.vgprs
    assert binary.spilled_bytes == 0


@pytest.mark.parametrize(("dim", "dtype", "release"), VARIANTS)
@cross_compiled
def test_the_next_tile_is_fetched_while_this_one_is_multiplied(dim, dtype, release):
    binary, _ = compiled(*packed([9], dim, dtype))
    letters = {"buffer_load": "F", "v_wmma": "M", "s_wait_loadcnt": "W", "s_barrier_wait": "B"}
    order = "".join(letter for line in binary.loop for name, letter in letters.items() if line.startswith(name))
    assert re.fullmatch(r"[WB]*BF+M+W*", order), order


@pytest.mark.parametrize("release", ["installed", pytest.param("oldest", marks=pytest.mark.full)])
@cross_compiled
def test_the_smaller_chip_gets_the_same_loop(release):
    small, large = (compiled(*packed([9]), arch=arch)[0] for arch in ("gfx1200", "gfx1201"))
    assert "gfx1200" in small.assembly and small.loop == large.loop


@pytest.mark.parametrize(("dim", "dtype", "release"), VARIANTS)
@cross_compiled
def test_ragged_packed_images_match_float64(dim, dtype, release):
    check(*packed([9, 149, 1, 64, 64, 16, 33], dim, dtype, heads=2))


@pytest.mark.parametrize(("dim", "dtype", "release"), VARIANTS)
@cross_compiled
def test_padded_images_match_float64_and_their_padding_is_not_read(dim, dtype, release):
    cases = Cases(0, "cpu", dtype)
    q, k, v = (cases.heads(3, 1, 140, dim, "transposed") for _ in range(3))
    spans = torch.zeros(3, 140, 2, dtype=torch.int32)
    spans[0, :, 1], spans[1, :45, 1] = 131, 45  # in the second image a whole block sees nothing, in the third none does
    expected = exact(q, k, v, 1.0, Mask(spans=spans))  # Gemma 4 does not scale its scores
    for x in (k, v):
        x[0, :, 131:] = x[1, :, 45:] = x[2] = torch.nan
    actual = simulated(q, k, v, 1.0, Mask(spans=spans))
    assert error(actual, expected) < LIMITS[dtype], error(actual, expected)
    assert not actual[1, 45:].any() and not actual[2].any()


@pytest.mark.parametrize(
    ("kind", "dim", "dtype", "release"),
    [
        pytest.param(kind, *case, marks=[] if case == DEFAULT[index % len(DEFAULT)] else pytest.mark.full)
        for index, kind in enumerate(SPAN_MASKS)
        for case in DEFAULT
    ],
)
@cross_compiled
def test_every_kind_of_span_matches_float64(kind, dim, dtype, release):
    cases = Cases((kind, dim), "cpu", dtype)
    check(*cases.attention(kind, *cases.dice.choice([(2, 2), (3, 1), (4, 2)]), dim, 170))


@pytest.mark.parametrize("release", RELEASES)
@cross_compiled
def test_lengths_at_the_edges_of_tiles_match_float64(release):
    for length in (1, 31, 32, 33, 128, 129):
        check(*packed([length])[:4], Mask())


@cross_compiled
def test_its_rounding_of_the_weights_is_as_good_as_the_usual():
    q, k, v, scale, mask = packed([256])
    scores = q.float() @ k.float().mT * scale
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    usual = (weights.bfloat16().float() @ v.float() / weights.sum(-1, keepdim=True)).bfloat16().transpose(1, 2)
    expected = exact(q, k, v, scale, mask)
    assert error(simulated(q, k, v, scale, mask), expected) < 1.05 * error(usual, expected)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(("deleted", "fault"), [(0, "writes LDS that another has read"), (1, "another has written")])
@cross_compiled
def test_a_deleted_barrier_is_caught(deleted, fault, release):
    def without_barrier(ir):
        barriers = list(re.finditer(r".*call void @llvm\.amdgcn\.s\.barrier\(\).*\n", ir))
        assert len(barriers) == 2
        return ir[: barriers[deleted].start()] + ir[barriers[deleted].end() :]

    with pytest.raises(Fault, match=fault):
        simulated(*packed([70]), edit=without_barrier)


@cross_compiled
def test_reads_beyond_a_tensor_and_unwritten_lds_are_caught():
    q, k, v, scale, _ = packed([40])
    with pytest.raises(Fault, match="outside the tensors"):
        simulated(q, k, v[:, :, :39], scale, Mask())
    with pytest.raises(Fault, match="nothing has written"):
        simulated(q, k, v, scale, Mask(), edit=lambda ir: re.sub(r"  store .*addrspace\(3\).*\n", "", ir, count=1))


@pytest.mark.parametrize("release", RELEASES)
@cross_compiled
def test_new_lengths_batches_heads_and_spans_compile_nothing(release):
    cases, variants = Cases(0, "cpu", BF16), set()
    for batch, length, kind in product([1, 2, 16], [1, 16, 37, 1024], ["none", "window", "packed"]):
        q = cases.heads(batch, cases.dice.choice([1, 2]), length, 72, cases.dice.choice(LAYOUTS))
        mask = cases.mask(kind, batch, length, length) if length > 1 else Mask()
        variants.add(compiled(q, q[:, :1], q[:, :1], 1.0, mask)[0].kernel.hash)
    assert len(variants) == 1


@pytest.mark.parametrize(
    ("gpu", "dtype", "dim", "extras", "reason"),
    [
        *((gpu_named(arch), BF16, 72, {}, arch) for arch in ("gfx1100", "gfx1250", "sm_120")),
        (Gpu("apple", "", "Apple GPU"), FP16, 72, {}, "Apple GPU"),
        (gpu_named("gfx1201"), torch.float32, 72, {}, "float32"),
        (gpu_named("gfx1201"), BF16, 128, {}, "128"),
        (gpu_named("gfx1201"), BF16, 72, {"holes": True}, "one run of keys"),
        (gpu_named("gfx1201"), BF16, 72, {"sinks": True}, "sinks"),
    ],
)
def test_what_is_not_served_says_why(gpu, dtype, dim, extras, reason):
    assert reason in rdna4_support.declines(gpu, dtype, dim, **extras)


@cross_compiled
def test_a_triton_without_gluon_is_a_reason():
    with patch.dict(sys.modules), patch.object(rdna4_support, "gluon_problem", rdna4_support.gluon_problem.__wrapped__):
        sys.modules.pop("fovea_vlm.kernels.gluon.rdna4_kernel", None)
        sys.modules["triton.experimental"] = None
        assert "triton.experimental" in rdna4_support.declines(gpu_named("gfx1201"), BF16, 72)
    assert rdna4_support.declines(gpu_named("gfx1201"), BF16, 72) is None


@cross_compiled
def test_the_launcher_refuses_what_it_would_get_wrong():
    q, k, v, scale, mask = packed([9])
    for reason, call in [
        ("sinks", (q, k, v, scale, mask, torch.zeros(1))),
        ("one run of keys", (q, k, v, scale, Mask(keys=torch.ones(1, 9, dtype=torch.bool)))),
        ("at least one key", (q, k[:, :, :0], v[:, :, :0], scale, Mask())),
        ("sm_90", (q, k, v, scale, mask, None, "sm_90")),
    ]:
        with pytest.raises(ValueError, match=reason):
            compiled(*call)
