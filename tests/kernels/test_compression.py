"""Compressed bfloat16 weights come back to the bit, and multiply as the plain ones do."""

import pytest
import torch

from fovea_vlm.kernels.formats.compressed import FLAG_RUNS
from fovea_vlm.kernels.formats.layouts import RUN
from fovea_vlm.kernels.samples import makers
from fovea_vlm.kernels.samples.matmul import random_matrix
from workbench.compression_cases import check_products, check_round_trip
from workbench.cross_compile import compile_for, cross_compiled
from workbench.interpreter import interpreted

CPU = torch.device("cpu")


@pytest.mark.parametrize("columns", [32, 2560, 4096, 9728])
def test_every_bit_comes_back(columns):
    check_round_trip("reference", CPU, rows=40, columns=columns)


def test_the_last_plane_is_read_only_near_an_unusual_exponent():
    weight = torch.full((3, 4096), 0.02)
    weight[0, ::2], weight[1, 5 * FLAG_RUNS * RUN], weight[2, 0] = -0.02 / 2**14, 0, 1e6
    assert (random_matrix("compressed", weight).scales.flatten() >> 8).tolist() == [0, 1 << 5, 2**16 - 1]


@pytest.mark.xdist_group("interpreter")
@interpreted
def test_the_kernels():
    check_round_trip("triton", CPU, rows=6, columns=4096 + 352)
    check_products(CPU, rows=6, columns=4096 + 352)


@pytest.mark.xdist_group("cross_compile")
@pytest.mark.parametrize(("arch", "release"), [("sm_86", "oldest"), ("sm_120", "installed")])
@cross_compiled
def test_products_load_whole_vectors_and_spill_nothing(arch, release):
    from fovea_vlm.kernels.triton.linear import linear

    random, blank = makers(CPU, torch.bfloat16)
    matrix = random_matrix("compressed", random(32, 2560))
    for tokens in (1, 4):
        (binary,) = compile_for(arch, linear, random(tokens, 2560), matrix, blank(tokens, 32))
        weight_loads = [line for line in binary.assembly.splitlines() if "evict_first" in line and "ld.global" in line]
        assert weight_loads and all(".v4.b32" in line for line in weight_loads)
        assert binary.spilled_bytes == 0
