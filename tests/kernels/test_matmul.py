"""The weight formats, and the matmuls against float64."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from fovea_vlm.kernels.formats import packing, torch_matmuls
from fovea_vlm.kernels.formats.layouts import LAYOUTS
from fovea_vlm.kernels.formats.packing import pack, packed_bytes
from fovea_vlm.kernels.profiles.matmul_tiles import GemmTile, rounded_tiles
from fovea_vlm.kernels.reference.experts import route
from fovea_vlm.kernels.reference.norm import Norm
from fovea_vlm.kernels.samples.matmul import random_matrix
from workbench.cross_compile import compile_for, cross_compiled, gpu_named
from workbench.interpreter import interpreted
from workbench.matmul_cases import (
    check_batch_gated,
    check_experts,
    check_fused_norm,
    check_joined,
    check_linear,
    check_rounded_inputs,
    check_routing_of_nan,
    check_thin,
)

CPU = torch.device("cpu")
FORMATS = pytest.mark.parametrize("format", ["dense", "int8", "int4"])
OTHER_FORMATS = sorted(LAYOUTS.keys() - {"dense", "compressed", "int8", "int4", "int4_tiled"})
CODED_FORMATS = [name for name, layout in LAYOUTS.items() if layout.low]


def gaussian(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def error(weight, bits):
    return float((pack(weight, bits, CPU).dense(torch.float32) - weight).norm() / weight.norm())


@pytest.mark.parametrize("shape", [(40, 256), (9, 100), (3, 16, 72)])
def test_rounding_error_and_size(shape):
    weight = gaussian(*shape)
    assert error(weight, 8) < 0.008
    assert error(weight, 4) < 0.088
    assert error(weight, "fp8") < 0.028
    for bits in (8, 4, "fp8"):
        assert pack(weight, bits, CPU).nbytes == packed_bytes(weight.shape, bits)


def test_refitting_beats_the_plain_range(monkeypatch):
    refitted = error(gaussian(64, 512), 4)
    monkeypatch.setattr(packing, "_REFITS", 0)
    assert refitted < 0.96 * error(gaussian(64, 512), 4)


@pytest.mark.parametrize("bits", [8, 4, "fp8"])
def test_constant_rows_survive_and_nan_is_not_hidden(bits):
    weight = torch.tensor([0.0, 0.25, -3.0, 1.0])[:, None].repeat(1, 128)
    weight[3, 5] = torch.nan
    dense = pack(weight, bits, CPU).dense(torch.float32)
    torch.testing.assert_close(dense[:3], weight[:3])
    assert dense[3].isnan().any()


def test_tiling_for_torchs_kernel_keeps_the_weights():
    matrix = pack(gaussian(32, 200), 4, CPU)
    tiled = torch_matmuls.tile(matrix)
    assert not torch.equal(tiled.values, matrix.values)
    assert torch.equal(
        torch.cat([slab.dense(torch.float32) for _, slab in tiled.slabs(2000)]), matrix.dense(torch.float32)
    )
    assert not torch.equal(replace(tiled, format="int4").dense(torch.float32), matrix.dense(torch.float32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_torchs_int8_kernel_loses_nothing_beside_an_outlier(dtype):
    weight, x = gaussian(16, 64), gaussian(4, 64).to(dtype)
    weight[:, 0], x[1, 0], x[2], x[3, 1] = 0, -3000, 0, torch.nan
    matrix = pack(weight, 8, CPU)
    expected = x.float() @ matrix.dense(torch.float32).T
    torch.testing.assert_close(torch_matmuls.product(x, matrix), expected, rtol=0, atol=2e-4, equal_nan=True)


def test_routing_breaks_ties_towards_the_lower_index():
    chosen, weights = torch.empty(1, 3, dtype=torch.int32), torch.empty(1, 3)
    route(torch.tensor([[1.0, 2, 1, 4, 2, 2]]).log(), torch.arange(6.0), chosen, weights)
    assert chosen.tolist() == [[3, 1, 4]]
    torch.testing.assert_close(weights, torch.tensor([[3 / 2, 1 / 4, 4 / 4]]))


@FORMATS
def test_references(format, monkeypatch):
    for module in ("linear", "experts"):
        monkeypatch.setattr(f"fovea_vlm.kernels.reference.{module}.slab_weights", lambda _: 8192)
    check_linear("reference", CPU, torch.float32, format, tokens=3, rows=54, columns=200)
    for tokens, width in ((5, 64), (90, 64), (5, 256)):
        check_experts("reference", CPU, torch.float32, format, tokens=tokens, count=6, top_k=3, width=width, inner=24)
    check_routing_of_nan("reference", CPU)


def test_references_of_joined_rows_and_rounded_inputs():
    check_joined("reference", CPU, torch.float32, tokens=3, columns=256)
    for format in ("fp8", "fp8_block", "int8"):
        check_rounded_inputs("reference", CPU, format, tokens=130, rows=24, columns=300)
    check_fused_norm("reference", CPU, "fp8", tokens=70, width=144, inner=176)


@FORMATS
@pytest.mark.xdist_group("interpreter")
@interpreted
def test_kernels_over_several_blocks_and_odd_widths(format):
    check_linear("triton", CPU, torch.bfloat16, format, tokens=1, rows=6, columns=4300)
    check_linear("triton", CPU, torch.float16, format, tokens=70, rows=6, columns=333)
    for tokens in (2, 5):
        check_experts("triton", CPU, torch.float32, format, tokens=tokens, count=8, top_k=2, width=24, inner=10)
    check_routing_of_nan("triton", CPU)


@pytest.mark.parametrize("format", OTHER_FORMATS)
@pytest.mark.xdist_group("interpreter")
@interpreted
def test_every_format_has_a_tile_loader(format):
    columns = 256 if LAYOUTS[format].scales.startswith("k_") else 160
    check_linear("triton", CPU, torch.float32, format, tokens=1, rows=3, columns=1024 + columns)
    check_linear("triton", CPU, torch.bfloat16, format, tokens=2, rows=3, columns=columns)


@pytest.mark.parametrize(
    "format",
    [
        pytest.param(format, marks=[] if format in ("int4", "Q4_K", "Q6_K", "Q8_0") else [pytest.mark.full])
        for format in CODED_FORMATS
    ],
)
@pytest.mark.xdist_group("interpreter")
@interpreted
def test_every_format_for_a_few_tokens(format):
    columns = 1280 if LAYOUTS[format].scales.startswith("k_") else 1184
    check_thin(CPU, torch.float16, format, tokens=5, rows=38, columns=columns)


@pytest.mark.xdist_group("interpreter")
@interpreted
def test_columns_are_split_among_programs():
    from fovea_vlm.kernels.triton import gemm

    with (
        patch.object(gemm, "describe", lambda _: gpu_named("gfx1201")),
        patch.object(gemm, "_launch", wraps=gemm._launch) as launch,
    ):
        check_linear("triton", CPU, torch.bfloat16, "int4", tokens=3, rows=6, columns=2200)
        check_linear("triton", CPU, torch.float16, "Q6_K", tokens=17, rows=3, columns=1280)
    assert min(call.args[-1] for call in launch.call_args_list) > 1


@pytest.mark.xdist_group("interpreter")
@interpreted
def test_experts_that_fill_several_blocks():
    from fovea_vlm.kernels.triton import experts

    with patch.object(experts, "_SORT_BLOCK", 128):
        for tokens in (24, 110):
            check_experts("triton", CPU, torch.float32, "dense", tokens=tokens, count=3, top_k=2, width=24, inner=10)


@pytest.mark.xdist_group("interpreter")
@interpreted
def test_kernels_for_joined_rows():
    for tokens in (1, 2):
        check_joined("triton", CPU, torch.float32, tokens=tokens, columns=256)


@contextmanager
def rounding_in_turns(tiles):
    """In so little room the tokens take turns. `tiles` are a large one for about half and a small one, or none."""
    from fovea_vlm.kernels.triton import linear, rounded_gemm

    def chosen(matrix, tokens, gpu):
        edge = tokens // 32 * 16
        return [(tiles[0], 0, edge), (tiles[1], edge, tokens)] if tiles else rounded_tiles(matrix, tokens, gpu)

    with patch.object(linear, "_ROOM", 16384), patch.object(rounded_gemm, "rounded_tiles", chosen):
        yield


@pytest.mark.parametrize(
    ("format", "persistent"), [("fp8", False), ("fp8", True), ("fp8_block", False), ("int8", False)]
)
@pytest.mark.xdist_group("interpreter")
@interpreted
def test_kernels_for_rounded_inputs(format, persistent):
    with rounding_in_turns(persistent and (GemmTile(16, 128, 64, 1, persistent=True), GemmTile(16, 64, 64, 1))):
        check_rounded_inputs("triton", CPU, format, tokens=130, rows=160 if persistent else 24, columns=144)
        if format != "int8":
            check_fused_norm("triton", CPU, format, tokens=130, width=144, inner=176)


@pytest.mark.parametrize(("columns", "fused"), [(144, True), (140, False)])
@pytest.mark.xdist_group("interpreter")
@interpreted
def test_a_batch_gates_inside_its_product_where_rows_are_aligned(columns, fused):
    from fovea_vlm.kernels.triton import linear

    with patch.object(linear, "gated_tile", lambda *_: GemmTile(16, 128, 64, 1, persistent=True)):
        assert check_batch_gated(CPU, torch.bfloat16, tokens=37, rows=176, columns=columns) == fused


@pytest.mark.xdist_group("cross_compile")
@pytest.mark.parametrize("release", ["oldest", pytest.param("installed", marks=pytest.mark.full)])
@cross_compiled
def test_hoppers_gated_product_fits_and_spills_nothing(release):
    from fovea_vlm.kernels.triton.linear import batch_gated_linear

    x, matrix = torch.zeros(4200, 256, dtype=torch.bfloat16), random_matrix("dense", gaussian(512, 256).bfloat16())
    (binary,) = compile_for("sm_90", batch_gated_linear, x, matrix, "silu", x.repeat(1, 2), x)
    binary.check_limits()
    assert (binary.kernel.name, binary.spilled_bytes) == ("_persistent_gemm", 0)


@pytest.mark.xdist_group("interpreter")
@interpreted
def test_prefill_unpacks_for_cublas_a_bounded_part_at_a_time():
    from fovea_vlm.kernels.triton import linear

    for most, parts in ((24 * 64, [24]), (16 * 64, [16, 8]), (8 * 64, [8, 8, 8])):
        with (
            patch.multiple(linear, _ROOM=4 * most, gemm=None),
            patch.object(linear, "unpack", wraps=linear.unpack) as unpack,
        ):
            check_linear("triton", CPU, torch.float32, "int4", tokens=129, rows=24, columns=64)
        *slabs, _ = (call.args[0] for call in unpack.call_args_list)  # the check itself unpacks last
        assert [len(slab) for slab in slabs] == parts * 2
        assert len({slab.data_ptr() for slab in slabs}) == 1


@pytest.mark.parametrize(("rows", "tokens", "edge"), [(4096, 1088, 1024), (4096, 200, 0), (24576, 1088, 1088)])
def test_small_tiles_take_a_last_wave_that_would_be_mostly_idle(rows, tokens, edge):
    matrix = random_matrix("fp8", gaussian(rows, 1))
    assert [span for _, *span in rounded_tiles(matrix, tokens, gpu_named("sm_90"))] == [[0, edge], [edge, tokens]]


def compiled(arch, format, tokens, dtype=torch.bfloat16):
    from fovea_vlm.kernels.triton.linear import linear

    matrix = replace(random_matrix(format, gaussian(64, 1024).to(dtype)), rounds_inputs=True)
    x, out = (torch.zeros(tokens, width, dtype=dtype) for width in (1024, 64))
    binaries = compile_for(arch, linear, x, matrix, out)
    for binary in binaries:
        binary.check_limits()
    return binaries


@pytest.mark.xdist_group("cross_compile")
@pytest.mark.parametrize(
    ("arch", "format", "release"),
    [("sm_86", "Q4_K", "oldest"), pytest.param("sm_120", "Q5_K", "installed", marks=pytest.mark.full)],
)
@cross_compiled
def test_codes_reach_the_tensor_cores_without_being_stored_unpacked(arch, format, release):
    few, _ = compiled(arch, format, 9)
    assert "HMMA" in few.sass and "HFMA2" in few.sass and not few.spilled_bytes
    assert few.sass.count(" STS") < 20  # those of the epilogue. Unpacked weights would add 64


@pytest.mark.xdist_group("cross_compile")
@pytest.mark.parametrize(
    ("arch", "format", "release"),
    [
        *[("sm_86", "Q4_K", "oldest"), ("sm_120", "Q8_0", "installed"), ("sm_89", "int4", "installed")],
        *(
            pytest.param(arch, format, release, marks=pytest.mark.full)
            for arch, release in (("sm_90", "oldest"), ("sm_86", "installed"))
            for format in CODED_FORMATS
        ),
    ],
)
@cross_compiled
def test_a_few_tokens_multiply_in_registers_alone(arch, format, release):
    (thin,) = compiled(arch, format, 5)
    # Here ptxas stops at 64 registers and reloads one value in the loop. Its cost has not been timed.
    allowed = 8 if (arch, format, release) == ("sm_90", "Q5_1", "oldest") else 0
    assert thin.in_loop("HMMA") and thin.spilled_bytes <= allowed
    assert not [line for line in thin.loop if line.startswith(("STS", "LDS", "BAR", "SHFL", "F2F.", "LDG.E.U"))]


@pytest.mark.xdist_group("cross_compile")
@pytest.mark.parametrize("release", ["oldest", pytest.param("installed", marks=pytest.mark.full)])
@cross_compiled
def test_rdna4_loads_a_batchs_inputs_as_vectors(release):
    for binary in compiled("gfx1201", "Q4_K", 2):
        assert binary.in_loop("v_wmma") and binary.in_loop("scratch_") < 4
        assert not [line for line in binary.loop if "load_u16" in line]


@pytest.mark.xdist_group("cross_compile")
@pytest.mark.parametrize(
    ("arch", "instruction", "release"),
    [("sm_89", "e4m3.e4m3", "oldest"), pytest.param("gfx1201", "_fp8_fp8", "oldest", marks=pytest.mark.full)],
)
@cross_compiled
def test_many_tokens_use_the_fp8_units(arch, instruction, release):
    _, product = compiled(arch, "fp8", 200)
    assert instruction in product.assembly and not product.spilled_bytes


@pytest.mark.xdist_group("cross_compile")
@pytest.mark.parametrize(
    ("arch", "release"),
    [
        *[("sm_89", "oldest"), ("sm_90", "oldest")],
        *(pytest.param(arch, "installed", marks=pytest.mark.full) for arch in ("sm_90", "sm_100", "sm_120", "gfx1201")),
    ],
)
@cross_compiled
def test_the_fused_mlp_fits_and_spills_nothing(arch, release):
    from fovea_vlm.kernels.triton.norm_linear import add_norm_mlp

    gate_up, down = (
        replace(random_matrix("fp8", gaussian(*each)), rounds_inputs=True) for each in ((8192, 1024), (1024, 4096))
    )
    x, norm = torch.zeros(4200, 1024, dtype=torch.bfloat16), Norm(torch.ones(1024), 1e-6, "round_first")
    binaries = compile_for(
        arch, add_norm_mlp, x, gate_up, x, None, None, norm, "silu", down, x.repeat(1, 8), x.repeat(1, 4), x
    )
    assert ("_persistent_gemm" in {binary.kernel.name for binary in binaries}) == (arch == "sm_90")
    for binary in binaries:
        binary.check_limits()
        assert not binary.spilled_bytes, binary.kernel.name


@pytest.mark.full
@pytest.mark.xdist_group("cross_compile")
@pytest.mark.parametrize(
    ("arch", "dtype", "release"), [("gfx1201", torch.bfloat16, "oldest"), ("sm_75", torch.float32, "installed")]
)
@cross_compiled
def test_the_widest_tiles_fit_in_64_kib(arch, dtype, release):
    assert len(compiled(arch, "Q5_K", 2, dtype)) == 2
