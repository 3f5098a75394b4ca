"""Inputs for the small kernels of the one-token step."""

import torch

from ..reference.activation import gated
from ..reference.delta import conv_step, delta_step
from ..reference.norm import Norm, add_norm, rms_norm
from ..reference.rope_cache import rope_cache
from ..reference.sample import MOST_CANDIDATES, sample, scratch_for
from . import Samples, makers


def samples(device: torch.device, dtype: torch.dtype) -> Samples:
    random, blank = makers(device, dtype)

    yield rms_norm, (random(11, 72), Norm(random(72), 1e-6, "round_first"), blank(11, 72))
    sandwich = Norm(random(1152), 1e-6, "one_plus"), random(1), Norm(random(1152), 1e-5, "round_last")
    yield add_norm, (random(2, 1152), random(2, 1152), *sandwich, blank(2, 1152))
    for activation in ("silu", "gelu_tanh", "sigmoid"):
        yield gated, (*random(2, 2 * 1040).chunk(2, dim=1), activation, blank(2, 1040))

    positions, lengths = torch.tensor([[3, 9], [2, 7]], dtype=torch.int32, device=device).unbind()
    for dim, rotated, writes in ((128, 128, True), (256, 64, True), (64, 64, False)):
        q, k, v = random(2, 4, dim).split([2, 1, 1], dim=1)
        norms = (
            Norm(random(dim), 1e-6, "round_first"),
            Norm(random(dim), 1e-6, "one_plus"),
            Norm(None, 1e-6, "round_last"),
        )
        tables = random(10, rotated), random(10, rotated), positions.clone(), lengths.clone()
        caches = random(2, 1, 4, dim), random(2, 1, 4, dim)
        yield rope_cache, (q, *((k, v) if writes else (None, None)), *norms, *tables, *caches, blank(2, 2, dim))

    yield conv_step, (random(2, 208)[:, :192], random(192, 4), random(2, 192, 4), blank(2, 192))
    memory, norm = random(2, 4, 16, 32).float(), Norm(random(32), 1e-6, "round_first")
    yield (
        delta_step,
        (random(2, 192), random(2, 144)[:, :128], random(2, 8), random(4), random(4), norm, memory, blank(2, 128)),
    )

    settings = torch.tensor(
        [[1, 1, 1, 0, 1.5, 0.5, 0, 0], [0.7, 12, 0.8, 0, 1, 0.93, 1, 0], [2, 9, 1, 0.6, 1.2, 0.71, 0, 0]], device=device
    )
    allowed = random(3, 35 * 4 // dtype.itemsize).view(torch.int32)  # any bits will do
    seen, picked = (random(3, 1100) > 0).to(torch.uint8), torch.full((3, 2), -1, device=device)
    yield sample, (random(3, 1100), settings, allowed, seen, MOST_CANDIDATES, scratch_for(3, 1100, device), picked)
