"""The attention and RoPE kernels in Triton's interpreter, on seeded shapes, strides and masks."""

from dataclasses import replace
from itertools import product
from unittest.mock import patch

import pytest
import torch

from fovea_vlm.kernels.profiles.attention_tiles import HEAD_DIMS, TABLES, Profile
from fovea_vlm.kernels.reference import rope as rope_reference
from fovea_vlm.kernels.reference.attention import Mask
from workbench.attention_cases import MASKS, Cases, error, exact, exact_step, same_bits
from workbench.cross_compile import gpu_named
from workbench.interpreter import interpreted

pytestmark = pytest.mark.xdist_group("interpreter")

# About twice the error of rounding the weights and the answer to the type.
LIMITS = {torch.bfloat16: 5e-3, torch.float16: 6e-4, torch.float32: 2e-6}
HALVES = [torch.bfloat16, torch.float16]
GROUPS = [(2, 2), (4, 2), (3, 1), (4, 1), (6, 1), (7, 1), (8, 1), (16, 1)]


def seeds(default, full):
    return [*range(default), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(default, full))]


def attention_case(seed):
    cases = Cases(seed, "cpu", HALVES[seed // len(MASKS) % 2])
    dim = HEAD_DIMS[(seed + seed // 30) % len(HEAD_DIMS)]
    heads, kv_heads = cases.dice.choice(GROUPS[:3] if dim > 128 else GROUPS)
    table = cases.dice.choice(list(TABLES))
    tile = TABLES[table][dim]
    longest = 2 * tile.keys + 11 if heads * tile.value_parts > 4 else 3 * tile.keys + 11
    sinks = cases.normal(heads) + 3 if seed % 3 == 0 else None
    profile = Profile(table, descriptors=cases.dice.random() < 0.5)
    return *cases.attention(MASKS[seed % len(MASKS)], heads, kv_heads, dim, longest), sinks, profile


@pytest.mark.parametrize("seed", seeds(20, 50))
@interpreted
def test_exact_attention_matches_float64(seed):
    from fovea_vlm.kernels.triton.attention import attention

    *call, profile = attention_case(seed)
    actual, expected = attention(*call, profile), exact(*call)
    assert error(actual, expected) < LIMITS[actual.dtype], error(actual, expected)
    assert not actual[expected.abs().sum(-1) == 0].any()


@pytest.mark.parametrize("seed", seeds(10, 24))
@interpreted
def test_int8_attention_is_within_two_percent_and_leaves_k_alone(seed):
    from fovea_vlm.kernels.triton.attention_int8 import attention

    *call, profile = attention_case(seed + 100)
    before = call[1].clone()
    assert (found := error(attention(*call, profile), exact(*call))) < 0.02, found
    assert torch.equal(call[1], before)


@pytest.mark.parametrize("kind", ["packed", "holes", "left_padded"])
@interpreted
def test_hoppers_head_72_which_works_a_tile_ahead(kind):
    from fovea_vlm.kernels.triton.attention import attention

    call = *Cases(kind, "cpu", torch.float16).attention(kind, 2, 2, 72, 300), None
    assert (found := error(attention(*call, Profile("sm_90", descriptors=True)), exact(*call))) < 6e-4, found


@interpreted
def test_int8_centres_and_scales_each_packed_image_on_its_own():
    from fovea_vlm.kernels.triton.attention_int8 import attention

    cases = Cases(0, "cpu", torch.float16)
    q, k, v = (cases.heads(1, 1, 150, 72) for _ in range(3))
    spans = torch.zeros(1, 150, 2, dtype=torch.int32)
    k[:, :, 140:] = 3000  # padding that no one sees
    for first, stop in ((0, 37), (37, 42), (42, 140)):
        spans[0, first:stop] = torch.tensor([first, stop])
        k[:, :, first:stop] += 40 * cases.normal(72)
    call = q, k, v, 72**-0.5, Mask(spans=spans), None
    assert (found := error(attention(*call, Profile("gfx12")), exact(*call))) < 0.02, found


@pytest.mark.parametrize("spoilt", range(3))
@interpreted
def test_nan_in_an_input_reaches_the_answer(spoilt):
    from fovea_vlm.kernels.triton import attention, attention_int8

    inputs = [Cases(index, "cpu", torch.float16).heads(1, 1, 100, 72) for index in range(3)]
    inputs[spoilt][0, 0, 4, 70] = torch.nan
    for module in (attention, attention_int8):
        assert module.attention(*inputs, 0.1, Mask(), None, Profile("sm_90"))[0, 4].isnan().any(), module


@pytest.mark.parametrize("seed", seeds(9, 24))
@interpreted
def test_one_token_attention_matches_float64(seed):
    from fovea_vlm.kernels.triton import decode_attention as module

    cases = Cases(seed, "cpu", list(LIMITS)[seed % 3])
    slots = cases.dice.randint(70, 200)
    lengths = [cases.dice.randint(2, slots), cases.dice.choice([0, 1, slots, slots + 40])]
    call = cases.step(*GROUPS[seed % len(GROUPS)], cases.dice.choice(HEAD_DIMS), slots, lengths, sinks=seed % 2)
    # A GPU of many processors gives each tile a program, and one of few makes each program loop.
    gpu = gpu_named("gfx1201") if seed % 4 < 2 else module.describe(torch.device("cpu"))
    with patch.object(module, "describe", lambda _: gpu):
        module.decode_attention(*call)
    assert (found := error(call[-1], exact_step(call))) < LIMITS[cases.dtype], found


@pytest.mark.parametrize("processors", [2, 132])
@interpreted
def test_a_larger_cache_changes_no_bit_of_an_answers_attention(processors):
    from fovea_vlm.kernels.triton import decode_attention, lookahead_attention

    cases, gpu = Cases(0, "cpu", torch.float32), replace(gpu_named("gfx1201"), processors=processors)
    step, (ahead, _) = cases.step(4, 2, 64, 136, [130]), cases.lookahead(4, 2, 64, 128, 125, range(3))
    for module, call, held in ((decode_attention, step, 136), (lookahead_attention, ahead, 128)):
        larger = [torch.cat([own[..., :held, :], torch.ones_like(own), own[..., held:, :]], -2) for own in call[1:3]]
        other = [call[0], *larger, *call[3:-1], torch.empty_like(call[-1])]
        with patch.object(module, "describe", lambda _: gpu):
            for each in (call, other):
                getattr(module, module.__name__.rpartition(".")[2])(*each)
        assert call[-1].isfinite().all() and same_bits(call[-1], other[-1]), module


@pytest.mark.parametrize("seed", seeds(12, 36))
@interpreted
def test_attention_of_drafted_tokens_matches_float64(seed):
    from fovea_vlm.kernels.reference.lookahead_attention import lookahead_attention as reference
    from fovea_vlm.kernels.triton import lookahead_attention as module

    cases = Cases(seed, "cpu", list(LIMITS)[seed % 3])
    held = cases.dice.choice([3, 8, 61, 150])
    cached = [1, held - 2, held, held + 1, 2 * held + 5][seed % 5]
    places = cases.dice.choice([range(8), range(3), range(2), range(1), range(5, 6)])
    call, expected = cases.lookahead(*GROUPS[seed % len(GROUPS)], cases.dice.choice(HEAD_DIMS), held, cached, places)
    gpu = gpu_named("gfx1201") if seed % 4 < 2 else module.describe(torch.device("cpu"))
    for attend in (reference, module.lookahead_attention):
        call[-1].fill_(torch.nan)
        with patch.object(module, "describe", lambda _: gpu):
            attend(*call)
        assert (found := error(call[-1], expected)) < LIMITS[cases.dtype], (attend, found)


@pytest.mark.parametrize(
    ("pairing", "rounding", "dtype"), list(product(["half", "interleaved"], ["once", "each"], LIMITS))
)
@interpreted
def test_rope_is_bit_exact(pairing, rounding, dtype):
    from fovea_vlm.kernels.triton.rope import qk_rope

    cases = Cases((pairing, rounding, dtype), "cpu", dtype)
    for dim, width in [*((dim, dim) for dim in HEAD_DIMS), (256, 64), (72, 36)]:
        inputs = cases.rope(2, *cases.dice.choice([(9, 3), (2, 2), (3, 10)]), dim, width, rounding)
        actual, expected = ([torch.full(x.shape, torch.nan, dtype=dtype) for x in inputs[:2]] for _ in range(2))
        qk_rope(*inputs, pairing, rounding, *actual)
        rope_reference.qk_rope(*inputs, pairing, rounding, *expected)
        assert all(map(same_bits, actual, expected)), (dim, width)
