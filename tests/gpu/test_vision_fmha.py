"""Hopper's kernel for vision encoders."""

from itertools import product

import pytest
import torch

from fovea_vlm import Request, load
from fovea_vlm.kernels.gluon.fmha.shape import HOPPER, VISION_HEAD_DIMS
from fovea_vlm.kernels.profiles.gpu import describe
from fovea_vlm.kernels.reference.attention import Mask
from workbench.attention_cases import Cases, error, exact
from workbench.checkpoints import tiny_checkpoint
from workbench.parity import logit_errors, noise

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


@pytest.fixture
def vision():
    if describe(torch.device("cuda", 0)).sm not in HOPPER:
        pytest.skip("needs Hopper")
    from fovea_vlm.kernels.gluon.fmha import vision

    return vision


@pytest.mark.parametrize("dim", VISION_HEAD_DIMS)
def test_the_first_pass_alone_matches_float64(vision, dim):
    cases = Cases(dim, "cuda", BF16)
    for kind, longest in product(["none", "packed"], [40, 300, 1500, 5000]):
        *tensors, scale, mask = cases.attention(kind, 16, 16, dim, longest)
        call = *map(vision.aligned, tensors), scale, mask
        assert error(vision.first_pass(*call), exact(*call)) < 4e-3, (kind, longest)


@pytest.mark.parametrize(("gap", "gives_up"), [(120, False), (160, True), (5000, True), (-40, False), (-70, True)])
def test_rows_far_from_their_reference_are_right_all_the_same(vision, gap, gives_up):
    *call, _ = Cases(0, "cuda", BF16).far_scores(72, 700, gap)
    mask = Mask(spans=torch.tensor([[(0, 64)] * 64 + [(64, 700)] * 636], dtype=torch.int32, device="cuda"))
    assert vision.first_pass(*call, mask).isnan().any() == gives_up
    assert error(vision.attention(*call, mask, None, None), exact(*call, mask)) < 4e-3


def test_long_calls_repeat_exactly(vision):
    q, k, v = (Cases(seed, "cuda", BF16).heads(2, 16, 4096, 72, "fused") for seed in range(3))
    first = vision.first_pass(q, k, v, 72**-0.5, Mask())
    assert sum((vision.first_pass(q, k, v, 72**-0.5, Mask()) != first).any() for _ in range(2000)) == 0


def test_a_large_image_runs_on_it_and_a_small_one_does_not(vision):
    vlm = load(tiny_checkpoint("qwen3_vl"), precision="bf16")
    for side, design in ((1024, "generic"), (1344, "hopper")):
        (errors,), report = logit_errors(
            vlm, [Request("Describe it.", [noise(side, side)], max_tokens=4, max_megapixels=2)]
        )
        assert errors.median() < 0.04 and report["notes"] == []
        assert set(report["attention"]["designs"]["vision"]) == {design}
