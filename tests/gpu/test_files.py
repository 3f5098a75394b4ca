"""Weights that stay as their maker quantised them, on the graphed decoder, against the same file on the CPU."""

import pytest
import torch

from fovea_vlm import Request, load
from fovea_vlm.engine.loading.formats import Companions
from fovea_vlm.engine.loading.load import load_weights
from fovea_vlm.engine.loading.precision import plan
from fovea_vlm.engine.vlm import Vlm
from workbench.checkpoints import tiny_checkpoint
from workbench.gguf_files import rewritten, tiny_ggufs
from workbench.parity import logit_errors, noise
from workbench.text_encoders import encoder_tensors, save_encoder

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
FAMILIES = "qwen3_5", "qwen3_vl_moe"


def assert_right_and_graphed(vlm, on_cpu, images, tolerance=0.04):
    requests = [Request("What is it? " * words, images, max_tokens=8) for words in (2, 40)]
    errors, report = logit_errors(vlm, requests)
    assert (report["decoder"], report["graph"], set(report["kernels"].values())) == ("fast", True, {"triton"}), report
    assert torch.cat(errors).median() < tolerance
    found, expected = vlm.prompt_logits(requests[0]).cpu(), on_cpu.prompt_logits(requests[0])
    assert (found - expected).norm() < 0.15 * expected.norm()  # bf16 against fp32, where a near tie changes an expert


@pytest.mark.parametrize("family", FAMILIES)
def test_a_gguf_of_mixed_types(tmp_path, family):
    made = tiny_ggufs(FAMILIES)[family]
    file = rewritten(made.model, tmp_path / "mixed.gguf", ["Q4_0", "Q8_0", "Q5_1"])
    companions = Companions(mmproj=made.mmproj)
    capacity = plan(file, "auto", GPU, None, companions).needs - (family == "qwen3_vl_moe")  # its head is not tied
    weights = load_weights(file, name=family, device=GPU, companions=companions, capacity=capacity)
    assert any("host memory" in note for note in weights.notes) == (family == "qwen3_vl_moe")
    assert weights.nbytes == pytest.approx(plan(file, "auto", GPU, capacity, companions).nbytes, rel=0.02)
    weights.offload()
    assert_right_and_graphed(Vlm(weights), load(file, device="cpu", mmproj=made.mmproj), [noise(256, 256)])


def test_a_text_encoder_in_scaled_fp8(tmp_path):
    state = encoder_tensors(tiny_checkpoint("qwen3"))
    for key in [key for key in state if key.endswith("_proj.weight")]:
        scale = state[key].float().abs().max() / 448
        state[key], state[key.replace("weight", "scale_weight")] = (
            (state[key].float() / scale).to(torch.float8_e4m3fn),
            scale,
        )
    file = save_encoder(tiny_checkpoint("qwen3"), tmp_path, state)
    vlm = load(file)
    assert vlm.weights.precision == "fp8"
    assert_right_and_graphed(vlm, load(file, device="cpu"), [], 0.08)  # only our prompt steps round to fp8
