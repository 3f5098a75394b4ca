"""Moves between host and GPU, and the memory that loading takes."""

import gc
import shutil

import pytest
import torch

from fovea_vlm.engine.loading.load import load_weights
from fovea_vlm.engine.loading.precision import plan
from fovea_vlm.engine.request import Request
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.kernels.formats import torch_matmuls
from workbench.checkpoints import full_size_checkpoint, tiny_checkpoint
from workbench.hidden import triton_hidden
from workbench.load_peak import load_peak_gib
from workbench.parity import noise

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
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
    weights.kernels.workspace.release()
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
