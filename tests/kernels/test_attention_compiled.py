"""What the attention and RoPE kernels compile to on GPUs that are not here."""

import re
from itertools import product
from unittest.mock import patch

import pytest
import torch

from fovea_vlm.kernels.profiles.attention_tiles import (
    HEAD_DIMS,
    TABLES,
    Profile,
    fmha_profile,
    unsupported,
    vision_profile,
)
from fovea_vlm.kernels.profiles.gpu import Gpu
from fovea_vlm.kernels.reference.attention import Mask
from workbench.attention_cases import SPAN_MASKS, Cases
from workbench.cross_compile import compile_for, cross_compiled, gpu_named

pytestmark = pytest.mark.xdist_group("cross_compile")

RELEASES = ["oldest", "installed"]


def matrix(default, *axes):
    """The listed cases always, and the rest of the axes' product with --full."""
    rest = [case for case in product(*axes) if case not in default]
    return [*default, *(pytest.param(*case, marks=pytest.mark.full) for case in rest)]


def flash_for(arch, dim, *, profile=fmha_profile, int8=False, dtype=torch.bfloat16):
    from fovea_vlm.kernels.triton import attention, attention_int8

    gpu = gpu_named(arch)
    cases = Cases(0, "cpu", dtype if gpu.bf16 else torch.float16)
    q, k, v = (cases.heads(1, heads, 9, dim, "fused") for heads in (2 if dim < 128 else 8, 2, 2))
    launcher = (attention_int8 if int8 else attention).attention
    binaries = compile_for(arch, launcher, q, k, v, 0.1, Mask(), None, profile(gpu))
    for binary in binaries:
        binary.check_limits()
    return binaries[-1]


@pytest.mark.parametrize(
    ("arch", "table", "descriptors"),
    [
        *((arch, "gfx12", False) for arch in ("gfx1200", "gfx1201")),
        *(("gfx1151", "gfx11", False), ("gfx90a", "gfx9", False), ("sm_75", "sm_75", False)),
        *(("sm_80", "sm_80", False), ("sm_86", "sm_86", False), ("sm_89", "sm_86", False), ("sm_90", "sm_90", True)),
        *(
            ("sm_100", "sm_100", True),
            ("sm_103", "sm_100", True),
            ("sm_120", "sm_120", True),
            ("sm_121", "sm_120", True),
        ),
    ],
)
def test_each_gpu_gets_its_own_table(arch, table, descriptors):
    assert fmha_profile(gpu_named(arch)) == Profile(table, descriptors)
    assert vision_profile(gpu_named(arch)) == Profile(table, False)
    assert tuple(TABLES[table]) == HEAD_DIMS
    assert unsupported(gpu_named(arch), torch.float16, 72) is None


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((gpu_named("gfx1030"), torch.float16, 72), "gfx1030"),
        ((gpu_named("sm_70"), torch.float16, 72), "sm_70"),
        ((Gpu("apple", "", "Apple GPU"), torch.float16, 72), "Apple GPU"),
        ((gpu_named("sm_75"), torch.bfloat16, 72), "no bf16"),
        ((gpu_named("sm_75"), torch.float16, 72, True), "INT8"),
        ((gpu_named("sm_90"), torch.float32, 72), "float32"),
        ((gpu_named("sm_90"), torch.float16, 48), "48"),
    ],
)
def test_what_is_not_served_says_why(arguments, reason):
    assert reason in unsupported(*arguments)


@pytest.mark.parametrize(
    ("arch", "dim", "dtype", "release"),
    matrix(
        [
            *product(["gfx1201", "gfx1100", "gfx942"], [72], [torch.bfloat16], RELEASES),
            *(("gfx1200", 80, torch.float16, "oldest"), ("gfx1201", 64, torch.float16, "installed")),
        ],
        *(["gfx1201"], [64, 72, 80], [torch.bfloat16, torch.float16], RELEASES),
    ),
)
@cross_compiled
def test_amd_encoders_use_matrix_units_and_vector_loads_without_spills(arch, dim, dtype, release):
    binary = flash_for(arch, dim, profile=vision_profile, dtype=dtype)
    code = binary.assembly
    assert ("v_mfma_f32" if arch.startswith("gfx9") else "v_wmma_f32_16x16x16") in code
    assert re.search(r"(buffer|global)_load_(b128|dwordx4)", code)
    assert not re.search(r"(buffer|global)_load_(u16|d16|ushort|short)", code)
    assert binary.spilled_bytes == 0, binary.spilled_bytes
    if arch.startswith("gfx12"):
        # Two products, on 16 rows a wave. A head padded to 128 would take 16 for every 16 keys.
        assert code.count("v_wmma") == 2 * -(-dim // 16) * TABLES["gfx12"][dim].keys // 16


@pytest.mark.parametrize(
    ("arch", "dim", "release"),
    matrix(
        [
            *product(["sm_100", "sm_120"], [72, 512], RELEASES),
            *(("sm_100", 256, "oldest"), ("sm_103", 128, "installed"), ("sm_120", 256, "installed")),
            *(("sm_121", 128, "oldest"), ("sm_90", 512, "installed"), ("sm_90", 72, "oldest")),
            *(("sm_80", 512, "oldest"), ("sm_86", 256, "installed"), ("sm_89", 128, "oldest")),
        ],
        *(["sm_80", "sm_86", "sm_90", "sm_100", "sm_120"], [72, 128, 256, 512], RELEASES),
    ),
)
@cross_compiled
def test_nvidia_gpus_use_their_own_instructions_and_fit(arch, dim, release):
    binary, sm = flash_for(arch, dim), gpu_named(arch).sm
    code = binary.assembly
    assert ("tcgen05.mma" in code) == ("tcgen05" in code) == (sm in (100, 103))
    assert ("wgmma.mma_async" in code) == (sm == 90)
    assert ("mma.sync" in code) == (sm not in (90, 100, 103))
    assert ("cp.async.bulk.tensor" in code) == (sm >= 90)
    assert not re.search(r"ld\.global\.[bu]16", code)
    if sm == 90:
        # When ptxas doubts the pipelining, it silently waits after every matrix instruction.
        assert binary.sass.count("WARPGROUP.DEPBAR") < binary.sass.count("HGMMA") / 2


@pytest.mark.parametrize(
    ("arch", "dim", "release"),
    matrix(
        [("gfx1201", 128, "installed"), ("gfx1201", 512, "oldest"), ("sm_75", 72, "installed")],
        *(["gfx1201", "gfx1100", "gfx942", "sm_75"], [128, 256, 512], ["installed"]),
    ),
)
@cross_compiled
def test_text_heads_fit_in_64_kb(arch, dim, release):
    assert flash_for(arch, dim).kernel.metadata.shared <= 65_536


@pytest.mark.parametrize(
    ("arch", "dim", "release"),
    matrix(
        [
            *product(["gfx1201", "gfx1100", "sm_120"], [72], RELEASES),
            *(("gfx1201", 128, "installed"), ("sm_89", 128, "oldest"), ("sm_120", 128, "oldest")),
            ("sm_86", 64, "installed"),
        ],
        *(["gfx1201", "gfx1100", "sm_86", "sm_89", "sm_120"], [64, 72, 128], RELEASES),
    )
    + [pytest.param("gfx1201", 256, release, marks=pytest.mark.full) for release in RELEASES],
)
@cross_compiled
def test_on_desktop_gpus_a_warp_keeps_its_rows_and_their_weights(arch, dim, release):
    binary = flash_for(arch, dim)
    assert binary.warp_splits == {(binary.kernel.metadata.num_warps, 1)}, binary.warp_splits
    if arch.startswith("gfx"):
        barriers = binary.in_loop("s_barrier") - binary.in_loop("s_barrier_wait")
        assert binary.in_loop("v_wmma") and barriers <= 8, barriers
    else:
        # K and V are copied straight into shared memory, so nothing need be stored there.
        assert binary.in_loop("HMMA") and not binary.in_loop("STS"), binary.in_loop("STS")


@cross_compiled
def test_a_branch_round_the_mask_is_seen_to_split_the_rows():
    from fovea_vlm.kernels.triton import attention

    with patch.multiple(attention, always_masks=lambda *_: False, _shape=attention._shape.__wrapped__):
        binary = flash_for("gfx1201", 72)
    assert (4, 2) in binary.warp_splits and binary.in_loop("s_barrier_wait") > 8


INT8_PRODUCTS = {
    "gfx1201": "v_wmma_i32_16x16x16_iu8",
    "gfx1100": "v_wmma_i32_16x16x16_iu8",
    "gfx942": r"v_mfma_i32\w+i8",
    "sm_86": r"mma\.sync\S+s8\.s8",
    "sm_100": r"mma\.sync\S+s8\.s8|kind::i8",
    "sm_120": r"mma\.sync\S+s8\.s8",
}


@pytest.mark.parametrize(
    ("arch", "dim", "release"),
    matrix(
        [
            ("gfx1201", 72, "oldest"),
            ("gfx1201", 128, "installed"),
            ("sm_120", 72, "installed"),
            ("sm_86", 256, "oldest"),
        ],
        *(["gfx1201", "gfx1100", "gfx942", "sm_100", "sm_120"], [72, 512], ["oldest"]),
    ),
)
@cross_compiled
def test_int8_scores_reach_the_matrix_units(arch, dim, release):
    assert re.search(INT8_PRODUCTS[arch], flash_for(arch, dim, int8=True).assembly)


@pytest.mark.parametrize(("arch", "dtype"), list(product(["gfx1201", "sm_86"], [torch.bfloat16, torch.float32])))
@pytest.mark.parametrize("dim", [512, pytest.param(256, marks=pytest.mark.full)])
@cross_compiled
def test_one_token_attention_fits_small_gpus(arch, dtype, dim):
    from fovea_vlm.kernels.triton.decode_attention import decode_attention

    attend, _ = compile_for(arch, decode_attention, *Cases(0, "cpu", dtype).step(16, 1, dim, 40, [40]))
    attend.check_limits()


def contractions(binary):
    """Fused multiply-adds. One by 1, or onto -0, is only how a sum, a product or a move is written."""
    if binary.arch.startswith("gfx"):
        lines = re.findall(r"\bv_(?:pk_|dual_)?(?:fmac?|mac|mad|dot2)\w*_(?:b?f16|f32).*", binary.assembly)
        return [line for line in lines if not re.search(r", 1\.0,|neg\(0\)", line)]
    lines = re.findall(r"\b[FH]FMA.*;", binary.sass)
    return [line for line in lines if line.startswith("F") or not re.search(r"-RZ|, 1, 1,", line)]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("arch", ["sm_100", "sm_120", "gfx1201", pytest.param("gfx942", marks=pytest.mark.full)])
@cross_compiled
def test_rope_machine_code_has_no_contraction(arch, release):
    from fovea_vlm.kernels.triton.rope import qk_rope

    for dtype, pairing, rounding in [
        (torch.bfloat16, "half", "each"),
        (torch.bfloat16, "interleaved", "once"),
        (torch.float16, "half", "each"),
    ]:
        inputs = Cases(0, "cpu", dtype).rope(2, 4, 2, 128, 128, rounding)
        inputs = [x.contiguous() for x in inputs]
        (binary,) = compile_for(arch, qk_rope, *inputs, pairing, rounding, *inputs[:2])
        assert not contractions(binary), (dtype, rounding, contractions(binary)[:3])


@pytest.mark.parametrize("arch", ["sm_120", "gfx1201"])
@cross_compiled
def test_contraction_is_seen_where_it_is_allowed(arch):
    from fovea_vlm.kernels.triton.decode_attention import decode_attention

    assert contractions(compile_for(arch, decode_attention, *Cases(0, "cpu", torch.float16).step(2, 1, 64, 9, [9]))[0])


@cross_compiled
def test_new_lengths_batches_and_spans_compile_nothing():
    from fovea_vlm.kernels.triton import attention, attention_int8
    from fovea_vlm.kernels.triton.decode_attention import decode_attention
    from fovea_vlm.kernels.triton.rope import qk_rope

    cases, variants = Cases(0, "cpu", torch.bfloat16), set()
    for batch, length, kind in product([1, 2, 16], [1, 16, 37, 1024], SPAN_MASKS):
        layout = cases.dice.choice(["contiguous", "transposed", "fused"])
        q = cases.heads(batch, 2, length, 72, layout)
        mask = cases.mask(kind, batch, length, length) if length > 1 else Mask()
        flat = q[0].transpose(0, 1)
        calls = [
            *(
                (module.attention, q, q, q, 1.0, mask, None, Profile("sm_90", True))
                for module in (attention, attention_int8)
            ),
            (decode_attention, *cases.step(2, 1, 64, length, [length] * batch)),
            (qk_rope, flat, flat, *torch.ones(2, length, 72), "half", "once", flat, flat),
        ]
        variants |= {
            (binary.kernel.name, binary.kernel.hash) for call in calls for binary in compile_for("sm_90", *call)
        }
    assert len(variants) == 6, sorted(variants)
