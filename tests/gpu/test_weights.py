"""The matmuls at real widths, moves between host and GPU, and the memory that loading takes."""

import gc
import shutil

import pytest
import torch

from fovea_vlm.engine.decoder.graph import captured
from fovea_vlm.engine.loading.load import load_weights
from fovea_vlm.engine.loading.precision import plan
from fovea_vlm.engine.request import Request
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.kernels.formats import torch_matmuls
from fovea_vlm.kernels.formats.packing import pack
from fovea_vlm.kernels.profiles.gpu import describe
from fovea_vlm.kernels.reference.linear import linear
from workbench.checkpoints import full_size_checkpoint, tiny_checkpoint
from workbench.hidden import triton_hidden
from workbench.load_peak import load_peak_gib
from workbench.matmul_cases import check_experts, check_linear, check_routing_of_nan
from workbench.parity import noise

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
FORMATS = pytest.mark.parametrize("bits", [None, 8, 4])
# Long enough for prefill to unpack the matrices for cuBLAS.
REQUEST = Request("Describe it. " * 40, [noise(96, 64)], sampling="greedy", max_tokens=12)


def answer(weights):
    run = Vlm(weights).run([REQUEST])
    (reply,) = run.in_order()
    report = run.report()
    assert (report["decoder"], report["graph"]) == ("fast", True), report["notes"]
    return reply.text, set(report["kernels"].values())


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


@FORMATS
@pytest.mark.parametrize(("rows", "columns"), [(4096, 12288), (4224, 2816), (1, 333)])
def test_linear_layers_equal_float64(bits, rows, columns):
    for tokens in (1, 3, 70, 200):
        check_linear("triton", GPU, torch.bfloat16, bits, tokens=tokens, rows=rows, columns=columns)


def test_a_matrix_too_large_to_unpack_whole_equals_float64():
    check_linear("triton", GPU, torch.bfloat16, 4, tokens=200, rows=43008, columns=5376)


@FORMATS
def test_experts_equal_float64(bits):
    for tokens in (1, 4, 64):
        check_experts("triton", GPU, torch.bfloat16, bits, tokens=tokens, count=128, top_k=8, width=2816, inner=704)
    check_routing_of_nan("triton", GPU)


def test_a_new_number_of_tokens_compiles_nothing(monkeypatch):
    import triton

    for tokens in (1, 2):
        check_linear("triton", GPU, torch.bfloat16, 4, tokens=tokens, rows=256, columns=512)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    for tokens in (3, 16, 33, 64, 128, 1000):
        check_linear("triton", GPU, torch.bfloat16, 4, tokens=tokens, rows=256, columns=512)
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


@pytest.mark.parametrize(("family", "precision"), [("qwen3_vl", "int4"), ("gemma4_26b", "int8"), ("qwen3_vl", "bf16")])
def test_offloading_frees_the_gpu_and_returning_reads_no_file(tmp_path, family, precision):
    folder = shutil.copytree(tiny_checkpoint(family), tmp_path / "model")
    asked = []
    with torch.inference_mode():
        weights = load_weights(folder, name=family, precision=precision, device=GPU, make_room=asked.append)
    shutil.rmtree(folder)
    assert asked[0] > weights.nbytes
    first = answer(weights)
    assert first[1] == {"triton"}
    weights.resident.clear()
    loaded = allocated()
    with torch.inference_mode():
        weights.offload()
    empty = allocated()
    assert loaded - empty == pytest.approx(weights.nbytes, rel=0.02)
    for _ in range(2):
        weights.to_device()
        assert allocated() - empty == pytest.approx(weights.nbytes, rel=0.02)
        assert answer(weights) == first
        weights.offload()
        assert allocated() == empty


def test_int4_without_triton_survives_offloading(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("qwen3_vl"), tmp_path / "model")
    with triton_hidden():
        weights = load_weights(folder, name="tiny", precision="int4", device=GPU)
        stored = weights.model.get_decoder().layers[0].mlp.up_proj.weight.format
        assert (stored == "int4_tiled") == torch_matmuls.works(GPU, 4)
        first = answer(weights)
        weights.offload()
        assert answer(weights) == first and first[1] == {"torch"}


@pytest.mark.parametrize(("family", "precision"), [("gemma4_e2b", "bf16"), ("qwen3_vl", "int4")])
def test_embeddings_on_the_host_give_the_same_answer(tmp_path, family, precision):
    folder = tiny_checkpoint(family)
    roomy = load_weights(folder, name="roomy", precision=precision, device=GPU)
    capacity = plan(folder, precision, GPU).needs - 1
    folder = shutil.copytree(folder, tmp_path / "model")
    short = load_weights(folder, name="short", precision=precision, device=GPU, capacity=capacity)
    assert short.nbytes < roomy.nbytes and "host memory" in short.notes[0]
    assert answer(short) == answer(roomy)


@pytest.mark.xdist_group("full size")
@pytest.mark.parametrize(("release", "most"), [("Qwen3-VL-8B", 7.5), ("Qwen3-VL-4B", 4.5)])
def test_int4_peak_with_loading(release, most):
    peak = load_peak_gib(full_size_checkpoint(release), "int4")
    print(f"{release} peaks at {peak:.2f} GiB")
    assert peak <= most
