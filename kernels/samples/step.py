"""Inputs for the small kernels of the step."""

import torch

from ..reference.activation import gated
from ..reference.delta import conv_step, delta_step
from ..reference.delta_chunk import conv_chunk, delta_chunk
from ..reference.norm import Norm, add_norm, rms_norm
from ..reference.rope_cache import rope_cache
from ..reference.sample import MOST_CANDIDATES, sample, scratch_for
from . import Samples, makers


def samples(device: torch.device, dtype: torch.dtype) -> Samples:
    random, blank = makers(device, dtype)

    yield rms_norm, (random(11, 72), Norm(random(72), 1e-6, "round_first"), blank(11, 72))
    sandwich = Norm(random(1152), 1e-6, "one_plus"), random(1), Norm(random(1152), 1e-5, "round_last")
    yield add_norm, (random(2, 1152), random(2, 1152), *sandwich, blank(2, 1152))
    layer_norm = Norm(random(1152), 1e-6, "layer", random(1152))
    yield add_norm, (random(3, 1152) + 2, random(3, 1152), None, None, layer_norm, blank(3, 1152))
    for activation in ("silu", "gelu_tanh", "sigmoid"):
        yield gated, (*random(2, 2 * 1040).chunk(2, dim=1), activation, blank(2, 1040))

    places = torch.tensor([[3, 9], [1, 0], [7, 2], [1, 0], [2, 3], [1, 0]], device=device)
    positions, (rows, slots), live = places[:3].T, places[3:5], places[5]
    for dim, rotated, writes in ((128, 128, True), (256, 64, True), (64, 64, False)):
        q, k, v = random(2, 5, dim).split([3, 1, 1], dim=1)
        norms = (
            Norm(random(dim), 1e-6, "round_first"),
            Norm(random(dim), 1e-6, "one_plus"),
            Norm(None, 1e-6, "one_plus"),
        )
        table = random(10, rotated), random(10, rotated), torch.arange(rotated, dtype=torch.int32, device=device) % 3
        outputs = *random(2, 2, 1, 4, dim), blank(2, 3, dim), blank(2, 2, 1, dim) if dim == 256 else None
        yield rope_cache, (q, *((k, v) if writes else (None, None)), *norms, *table, positions, rows, slots, *outputs)

    yield conv_step, (random(2, 208)[:, :192], random(192, 4), random(2, 192, 4), live, blank(2, 192))
    weights = random(4), random(4), Norm(random(32), 1e-6, "round_first")
    inputs = random(2, 192), random(2, 144)[:, :128], random(2, 8)
    yield delta_step, (*inputs, *weights, random(2, 4, 16, 32).float(), live, blank(2, 128))
    for tokens in (2, 45):
        yield conv_chunk, (random(tokens, 208)[:, :192], random(192, 4), random(192, 4), blank(tokens, 192))
        inputs = random(tokens, 192), random(tokens, 144)[:, :128], random(tokens, 8)
        yield delta_chunk, (*inputs, *weights, random(4, 16, 32).float(), blank(tokens, 128))

    settings = torch.tensor(
        [[1, 1, 1, 0, 1.5, 0.5, 0, 2], [0.7, 12, 0.8, 0, 1, 0.93, 1, 1.5], [2, 9, 1, 0.6, 1.2, 0.71, 0, 0]],
        device=device,
    )
    allowed = random(3, 35 * 4 // dtype.itemsize).view(torch.int32)  # any bits will do
    seen, picked = (2 * random(3, 1100)).clamp(0, 2).to(torch.uint8), torch.full((3, 2), -1, device=device)
    yield sample, (random(3, 1100), settings, allowed, seen, MOST_CANDIDATES, scratch_for(3, 1100, device), picked)
