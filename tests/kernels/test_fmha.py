"""The warp-specialised kernel: what it compiles to, and its roles under random schedules."""

import re
from functools import partial
from itertools import product
from unittest.mock import patch

import pytest
import torch

from fovea_vlm.kernels.gluon.fmha import shape
from fovea_vlm.kernels.reference.attention import Mask
from workbench.attention_cases import LAYOUTS, MASKS, Cases, error, exact
from workbench.cross_compile import compile_for, cross_compiled, gpu_named
from workbench.deleted_waits import handovers, unnoticed

pytestmark = pytest.mark.xdist_group("cross_compile")

ARCHES, RELEASES = ["sm_90", "sm_100"], ["oldest", "installed"]
BF16 = torch.bfloat16
DEFAULT = [(128, "oldest"), (256, "installed")]
VARIANTS = [
    case if case in DEFAULT else pytest.param(*case, marks=pytest.mark.full)
    for case in product(shape.HEAD_DIMS, RELEASES)
]


def compiled(arch, q, k, v, scale, mask, sinks=None):
    from fovea_vlm.kernels.gluon.fmha.attention import attention

    (binary,) = compile_for(arch, attention, q, k, v, scale, mask, sinks, None)
    binary.check_limits()
    return binary


def causal(dim, queries=9, keys=9):
    cases = Cases(0, "cpu", BF16)
    q, k, v = (cases.heads(1, *sizes, dim, "transposed") for sizes in ((4, queries), (1, keys), (1, keys)))
    return q, k, v, dim**-0.5, Mask("bottom_right")


def simulated(arch, seed, q, k, v, scale, mask, sinks=None, skipped=None):
    from fovea_vlm.kernels.gluon.fmha import attention, kernel
    from workbench.gluon_model import simulate

    launcher = simulate(kernel.fmha._kernel, seed, skipped)
    with patch.multiple(attention, fmha=launcher, describe=lambda _: gpu_named(arch)):
        return attention.attention(q, k, v, scale, mask, sinks, None)


@pytest.mark.parametrize(("dim", "release"), VARIANTS)
@cross_compiled
def test_sm_100_multiplies_in_tensor_memory_and_spills_nothing(dim, release):
    binary = compiled("sm_100", *causal(dim))
    assert {"UTCHMMA", "LDTM", "STTM", "UTMALDG", "USETMAXREG"} <= set(re.findall(r"[A-Z]+", binary.sass))
    assert 0 < binary.kernel.metadata.tmem_size <= 512
    assert binary.spilled_bytes == 0


@pytest.mark.parametrize(("dim", "release"), VARIANTS)
@cross_compiled
def test_hopper_does_the_softmax_while_a_product_runs(dim, release):
    binary = compiled("sm_90", *causal(dim))
    letters = {"HGMMA": "M", "WARPGROUP.DEPBAR": "W", "MUFU.EX2": "e"}
    order = "".join(letters[name] for name in re.findall("|".join(letters), binary.sass))
    assert re.fullmatch(r"(M+We+M+We+WM+W){2}", order), order  # each consumer's first tile, loop and last tile
    assert "UTMALDG" in binary.sass and "USETMAXREG" in binary.sass


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("sm_100", marks=pytest.mark.full)])
@pytest.mark.parametrize("release", ["oldest", pytest.param("installed", marks=pytest.mark.full)])
@cross_compiled
def test_key_masks_and_sinks_compile(arch, release):
    *call, _ = causal(128)
    binary = compiled(arch, *call, Mask(keys=torch.ones(1, 9, dtype=torch.bool)), torch.zeros(4))
    assert "LDG.E.U8" in binary.sass
    assert arch == "sm_90" or binary.spilled_bytes == 0


@cross_compiled
def test_new_lengths_batches_and_spans_compile_nothing():
    cases, variants = Cases(0, "cpu", BF16), set()
    for batch, length, kind in product([1, 2, 16], [16, 37, 1024], ["none", "window", "packed"]):
        q = cases.heads(batch, 4, length, 256, cases.dice.choice(LAYOUTS))
        variants.add(compiled("sm_90", q, q[:, :1], q[:, :1], 1.0, cases.mask(kind, batch, length, length)).kernel.hash)
    assert len(variants) == 1


@cross_compiled
def test_a_gpu_that_would_abort_the_compiler_is_refused():
    with pytest.raises(ValueError, match="sm_120"):
        compiled("sm_120", *causal(128))


@pytest.mark.parametrize("arch", ARCHES)
@cross_compiled
def test_every_mask_matches_float64(arch):
    for seed, kind in enumerate((*MASKS, "holes")):  # a key mask changes the tile, so it meets both head sizes
        cases = Cases((kind, arch), "cpu", BF16)
        heads, kv_heads = cases.dice.choice([(1, 1), (3, 1), (4, 2)])
        call = *cases.attention(kind, heads, kv_heads, shape.HEAD_DIMS[seed % 2], 330), cases.normal(heads) + 3
        call = call if seed % 3 == 0 else call[:-1]
        actual, expected = simulated(arch, seed, *call), exact(*call)
        assert error(actual, expected) < 3e-3, kind  # only the answer is rounded
        assert not actual[expected.abs().sum(-1) == 0].any()


@pytest.mark.parametrize(
    ("arch", "schedules"), [("sm_90", 100), ("sm_100", 1000), pytest.param("sm_90", 1000, marks=pytest.mark.full)]
)
@cross_compiled
def test_random_schedules_give_the_right_result(arch, schedules):
    calls = [causal(128, keys=keys) for keys in (9, 129, 300, 640)]  # one tile, two, three and five
    expected = [exact(*call) for call in calls]
    for seed in range(schedules):
        assert error(simulated(arch, seed, *calls[seed % 4]), expected[seed % 4]) < 3e-3, seed


@pytest.mark.parametrize(("arch", "roles"), [("sm_90", "hopper"), ("sm_100", "blackwell")])
@cross_compiled
def test_every_deleted_wait_or_arrival_is_caught(arch, roles):
    places = handovers("rings", roles)
    assert len(places) > 10 and not unnoticed(places, partial(simulated, arch), causal(128, 32, 640))
