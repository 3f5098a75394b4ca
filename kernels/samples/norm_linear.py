"""Inputs for the fused fp8 products, on a GPU that has the units or for Triton's interpreter."""

from dataclasses import replace

import torch

from ..profiles.gpu import describe
from ..profiles.matmul_tiles import has_e4m3
from ..reference.norm import Norm
from ..reference.norm_linear import add_norm_linear, add_norm_mlp
from . import Samples, makers
from .matmul import random_matrix

_TOKENS, _WIDTH, _INNER = 70, 128, 256


def samples(device: torch.device, dtype: torch.dtype) -> Samples:
    if device.type != "cpu" and not has_e4m3(describe(device)):
        return
    random, blank = makers(device, torch.bfloat16)  # every such GPU has it
    gate_up, down = (
        replace(random_matrix("fp8", random(rows, columns) * columns**-0.5), rounds_inputs=True)
        for rows, columns in ((2 * _INNER, _WIDTH), (_WIDTH, _INNER))
    )
    norm = Norm(random(_WIDTH), 1e-6, "round_last")
    first = random(_TOKENS, _WIDTH), gate_up, random(_TOKENS, _WIDTH), None, None, norm
    wide = blank(_TOKENS, 2 * _INNER)
    yield add_norm_linear, (*first, wide)
    yield add_norm_mlp, (*first, "silu", down, wide, blank(_TOKENS, _INNER), blank(_TOKENS, _WIDTH))
