"""The matmuls at real widths, against float64 and inside CUDA graphs."""

from dataclasses import replace

import pytest
import torch

from fovea_vlm.engine.decoder.graph import captured
from fovea_vlm.kernels.dispatch import Kernels, triton_namesake
from fovea_vlm.kernels.formats import torch_matmuls
from fovea_vlm.kernels.formats.layouts import LAYOUTS
from fovea_vlm.kernels.formats.packing import pack
from fovea_vlm.kernels.profiles.gpu import describe
from fovea_vlm.kernels.profiles.matmul_tiles import has_units_for
from fovea_vlm.kernels.reference.experts import experts, route, scratch_for
from fovea_vlm.kernels.reference.linear import gated_linear, linear
from fovea_vlm.kernels.samples import makers
from fovea_vlm.kernels.samples.matmul import random_matrix
from workbench.compression_cases import check_products, check_round_trip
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

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
OWN = ["dense", "int8", "int4"]


@pytest.mark.parametrize("format", OWN)
@pytest.mark.parametrize(("rows", "columns"), [(4096, 12288), (4224, 2816), (1, 333)])
def test_linear_layers_equal_float64(format, rows, columns):
    for tokens in (1, 3, 12, 70, 200):
        check_linear("triton", GPU, torch.bfloat16, format, tokens=tokens, rows=rows, columns=columns)


@pytest.mark.parametrize(("rows", "columns"), [(4096, 12288), (4110, 2560), (1022, 9728), (6144, 4096)])
def test_compressed_weights_come_back_and_equal_float64(rows, columns):
    check_round_trip("triton", GPU, rows=rows, columns=columns)
    check_products(GPU, rows=rows, columns=columns)


def test_a_large_compressed_matrix_passes_its_self_checks():
    (random, blank), kernels = makers(GPU, torch.bfloat16), Kernels(GPU)
    matrix = random_matrix("compressed", random(9000, 256))
    for tokens in (1, 4):
        kernels(linear, random(tokens, 256), matrix, blank(tokens, 9000))
        kernels(gated_linear, random(tokens, 256), matrix, "silu", blank(tokens, 9000), blank(tokens, 4500))
    assert not kernels.problems and kernels.used == {"linear": "triton", "gated_linear": "triton"}


@pytest.mark.parametrize(
    "format", sorted(LAYOUTS.keys() - {*OWN, "compressed", "int4_tiled", "affine4_64", "affine8_64"})
)
def test_every_format_equals_float64(format):
    dtype = torch.float16 if format in ("Q4_0", "Q5_K") else torch.bfloat16
    for tokens in (1, 3, 70):
        check_linear("triton", GPU, dtype, format, tokens=tokens, rows=201, columns=1280)


@pytest.mark.parametrize("format", ["Q8_0", "nf4", "int4", "Q6_K"])
def test_a_few_tokens_equal_float64_and_stay_apart(format):
    for dtype, tokens in ((torch.bfloat16, 8), (torch.float16, 2)):
        check_thin(GPU, dtype, format, tokens=tokens, rows=4110, columns=2816 if format == "Q6_K" else 2848)


def test_a_matrix_too_large_to_unpack_whole_equals_float64():
    check_linear("triton", GPU, torch.bfloat16, "int4", tokens=200, rows=43008, columns=5376)


def test_rows_in_several_formats_equal_float64():
    for tokens in (1, 3, 200):
        check_joined("triton", GPU, torch.bfloat16, tokens=tokens, columns=1280)


@pytest.mark.parametrize("format", ["fp8", "fp8_block", "int8"])
def test_rounded_inputs_equal_float64(format):
    if not has_units_for("fp8", describe(GPU)):
        pytest.skip("this GPU has no FP8 units")
    check_rounded_inputs("triton", GPU, format, tokens=1100, rows=4080, columns=2832)


@pytest.mark.parametrize(
    ("format", "tokens", "inner"),
    [("fp8", 4290, 4112), ("fp8", 100, 4112), ("fp8", 1100, 2100), ("fp8_block", 300, 2176)],
)
def test_fused_norms_and_mlps_equal_float64(format, tokens, inner):
    if not has_units_for("fp8", describe(GPU)):
        pytest.skip("this GPU has no FP8 units")
    check_fused_norm("triton", GPU, format, tokens=tokens, width=2832, inner=inner)


@pytest.mark.parametrize("format", [*OWN, "Q4_K"])
def test_experts_equal_float64(format):
    sizes = {"count": 128, "top_k": 8, "width": 2816, "inner": 768 if format == "Q4_K" else 704}
    for tokens in (1, 4, 64, 1000):
        check_experts("triton", GPU, torch.bfloat16, format, tokens=tokens, **sizes)
    check_routing_of_nan("triton", GPU)


@pytest.mark.parametrize("tokens", [3, 300])
def test_the_reference_experts_equal_float64(tokens):
    check_experts("reference", GPU, torch.bfloat16, "int4", tokens=tokens, count=32, top_k=4, width=512, inner=256)


@pytest.mark.parametrize("format", ["int4", "fp8"])
@pytest.mark.parametrize("tokens", [1, 5, 12, 100, 700])
def test_a_graph_allocates_nothing_and_repeats_exactly(format, tokens):
    """Each product feeds the next, so a kernel that read its input too early would show."""
    random, blank = makers(GPU, torch.bfloat16)
    matrix, stack = (random_matrix(format, random(*shape) / 32) for shape in ((1024, 1024), (8, 1024, 1024)))
    matrix = replace(matrix, rounds_inputs=has_units_for(format, describe(GPU)))
    reordered, down = matrix.with_columns(random(1024).argsort()), random_matrix(format, random(8, 1024, 512) / 32)
    x, (first, second, out) = random(tokens, 1024), (blank(tokens, 1024) for _ in range(3))
    chosen, weights = blank(tokens, 2).int(), blank(tokens, 2).float()
    logits, scratch = random(tokens, 8), scratch_for(tokens, 2, stack, x.dtype, GPU)
    steps = [
        (linear, x, reordered, first),
        (linear, first, matrix, second),
        (linear, second, matrix, first),
        (route, logits, None, chosen, weights),
        (experts, first, stack, down, chosen, weights, "silu", scratch, out),
    ]

    def work(between=lambda: None):
        for operation, *arguments in steps:
            triton_namesake(operation)(*arguments)
            between()

    work()
    replay = captured(work)
    for _ in range(5):
        x.copy_(random(tokens, 1024))
        logits.copy_(random(tokens, 8))
        replay()
        replayed = out.clone()
        work(torch.cuda.synchronize)
        assert torch.equal(replayed, out)


def test_a_new_number_of_tokens_compiles_nothing(monkeypatch):
    import triton

    for tokens in (1, 2, 9):  # one for each kernel
        check_linear("triton", GPU, torch.bfloat16, "int4", tokens=tokens, rows=256, columns=512)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    for tokens in (3, 16, 33, 64, 128, 1000):
        check_linear("triton", GPU, torch.bfloat16, "int4", tokens=tokens, rows=256, columns=512)
    assert compiled == []


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("tokens", [1, 9, 32, 65])
def test_without_triton_torchs_kernels_replay(bits, tokens):
    if describe(GPU).sm < 80:
        pytest.skip("torch's kernels are used on NVIDIA GPUs from Ampere on")
    assert torch_matmuls.works(GPU, bits)
    generator = torch.Generator(GPU).manual_seed(0)
    matrix = pack(torch.randn(272, 592, generator=generator, device=GPU), bits, GPU)
    stored = torch_matmuls.tile(matrix) if bits == 4 else matrix
    x = torch.zeros(tokens, 592, device=GPU, dtype=torch.bfloat16)
    out = x.new_empty(tokens, 272)
    replay = captured(lambda: linear(x, stored, out))
    expected = x.normal_(generator=generator).double() @ matrix.dense(torch.float64).T
    replay()
    assert (out - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(("dtype", "rows", "columns"), [(torch.bfloat16, 24576, 4096), (torch.float16, 2064, 1160)])
def test_a_batch_gates_inside_its_product_on_hopper(dtype, rows, columns):
    gpu = torch.device("cuda", 0)
    assert check_batch_gated(gpu, dtype, tokens=4231, rows=rows, columns=columns) == (describe(gpu).sm == 90)
