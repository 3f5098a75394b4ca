"""Inputs for the linear layers and the experts, in each format."""

from dataclasses import replace

import torch

from ..formats.matrix import Matrix
from ..formats.packing import pack
from ..reference.experts import experts, route, scratch_for
from ..reference.linear import gated_linear, linear, unpack
from . import Samples, makers


def samples(device: torch.device, dtype: torch.dtype) -> Samples:
    random, blank = makers(device, dtype)

    def matrix(bits: int | None, *shape: int) -> Matrix:
        weight = random(*shape) * shape[-1] ** -0.5
        return Matrix(weight, shape[-1]) if bits is None else pack(weight, bits, device)

    for bits in (None, 8, 4):
        # Neither side is a whole number of tiles, and the last int4 group is cut short.
        biased = replace(matrix(bits, 22, 272), bias=random(22))
        yield linear, (random(1, 272), biased, blank(1, 22))
        yield gated_linear, (random(1, 272), biased, "gelu_tanh", blank(1, 22), blank(1, 11))
        if biased.scales is not None:
            yield linear, (random(3, 272), biased, blank(3, 22))
            yield unpack, (blank(22, 272), biased.values, biased.scales, biased.format)

    for bits, picks in ((None, [[2, 0]]), (4, [[2, 0], [0, 3], [3, 2]])):
        gate_up, down = matrix(bits, 4, 32, 32), matrix(bits, 4, 32, 16)
        chosen, tokens = torch.tensor(picks, dtype=torch.int32, device=device), len(picks)
        weights, scratch = random(tokens, 2).float().softmax(dim=1), scratch_for(tokens, 2, gate_up, dtype, device)
        yield experts, (random(tokens, 32), gate_up, down, chosen, weights, "silu", scratch, blank(tokens, 32))

    tied = random(3, 24).round()
    chosen = torch.full((3, 4), -1, dtype=torch.int32, device=device)
    yield route, (tied, random(24), chosen, blank(3, 4).float())
