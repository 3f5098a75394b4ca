"""Hopper's kernel for vision encoders: what it compiles to, its roles, and the rows that it gives up."""

import re
from unittest.mock import patch

import pytest
import torch

from fovea_vlm.kernels.gluon.fmha.shape import VISION_HEAD_DIMS
from fovea_vlm.kernels.profiles.attention_tiles import Profile
from fovea_vlm.kernels.reference.attention import Mask
from workbench.attention_cases import Cases, error, exact
from workbench.cross_compile import compile_for, cross_compiled, gpu_named
from workbench.deleted_waits import handovers, unnoticed
from workbench.interpreter import interpreted

BF16 = torch.bfloat16
compiling = pytest.mark.xdist_group("cross_compile")


def simulated(seed, *call, skipped=None):
    from fovea_vlm.kernels.gluon.fmha import vision, vision_kernel
    from workbench.gluon_model import simulate

    launcher = simulate(vision_kernel.vision_fmha._kernel, seed, skipped)
    with patch.multiple(vision, vision_fmha=launcher, describe=lambda _: gpu_named("sm_90")):
        return vision.first_pass(*(each.contiguous() for each in call[:3]), *call[3:])


@compiling
@pytest.mark.parametrize(("dim", "release"), [(72, "oldest"), pytest.param(80, "installed", marks=pytest.mark.full)])
@cross_compiled
def test_it_fits_and_waits_once_for_each_product(dim, release):
    from fovea_vlm.kernels.gluon.fmha.vision import attention

    q = torch.zeros(1, 2, 9, dim, dtype=BF16)
    first, second = compile_for("sm_90", attention, q, q, q, 1.0, Mask(), None, None)
    first.check_limits()
    second.check_limits()
    letters = {"HGMMA": "M", "WARPGROUP.DEPBAR": "W", "MUFU.EX2": "e", "LDL": "s"}
    order = "".join(letters[name] for name in re.findall("|".join(letters), first.sass))
    assert len(re.findall("M{5}Ws*e{32}M{8}W", order)) == 4, order  # each consumer spills only to mask a tile


@compiling
@pytest.mark.parametrize("kind", ["none", "packed"])
@cross_compiled
def test_random_schedules_match_float64(kind):
    for seed in range(12):
        call = Cases(seed, "cpu", BF16).attention(kind, 1 + seed % 2, 1, VISION_HEAD_DIMS[seed // 6], 40 + 50 * seed)
        assert error(simulated(seed, *call), exact(*call)) < 3e-3, seed


@compiling
@cross_compiled
def test_every_deleted_wait_or_arrival_is_caught():
    cases, places = Cases(0, "cpu", BF16), handovers("vision_kernel")
    q, k, v = (cases.heads(1, 1, tokens, 72) for tokens in (256, 900, 900))
    assert len(places) > 5 and not unnoticed(places, simulated, (q, k, v, 0.1, Mask()))


@compiling
@pytest.mark.parametrize(("gap", "gives_up"), [(120, False), (160, True), (-40, False), (-70, True)])
@cross_compiled
def test_a_row_far_from_its_reference_is_nan(gap, gives_up):
    *call, _ = Cases(0, "cpu", BF16).far_scores(72, 200, gap)
    mask = Mask(spans=torch.tensor([[(0, 64)] * 64 + [(64, 200)] * 136], dtype=torch.int32))
    actual, far = simulated(0, *call, mask), torch.zeros(200, dtype=torch.bool)
    far[65::2] = gives_up
    assert actual[0, far].isnan().all() and error(actual[0, ~far], exact(*call, mask)[0, ~far]) < 3e-3


@pytest.mark.xdist_group("interpreter")
@interpreted
def test_the_second_pass_takes_only_blocks_with_nan():
    from fovea_vlm.kernels.triton.attention import launch

    q, k, v, scale, mask = Cases(0, "cpu", BF16).far_scores(72, 200, 160)
    out = torch.ones(1, 200, 2, 72, dtype=BF16)
    out[0, 131, 1] = torch.nan
    launch(q, k, None, v, scale, mask, None, Profile("sm_90"), out, only_nan=True)
    assert error(out[0, 128:, 1], exact(q, k, v, scale, mask)[0, 128:, 1]) < 5e-3
    assert (out[0, :128] == 1).all() and (out[0, :, 0] == 1).all()
