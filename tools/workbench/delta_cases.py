"""The chunked delta rule, held against its one-token form."""

from importlib import import_module

import torch

from fovea_vlm.kernels.reference.delta import conv_step, delta_step
from fovea_vlm.kernels.reference.norm import Norm
from fovea_vlm.kernels.samples import makers


def chunk_error(kind: str, device: str, dtype: torch.dtype, repeated: bool, dim: int = 16, tokens: int = 75) -> float:
    """`repeated` tokens that are written at full strength and never decay are the hardest for a block's solution."""
    operations, (random, blank) = (
        import_module(f"fovea_vlm.kernels.{kind}.delta_chunk"),
        makers(torch.device(device), dtype),
    )
    x, gate, rates, taps = random(tokens, 4 * dim), random(tokens, 2 * dim), random(tokens, 4), random(4 * dim, 4)
    if repeated:
        x[:, : 2 * dim], rates[:, :2], rates[:, 2:] = x[0, : 2 * dim].clone(), 6, -9
    weights = random(2), random(2), Norm(random(dim), 1e-6, "round_first")
    recent, state = random(1, 4 * dim, 4), random(1, 2, dim, dim).float()
    own_recent, own_state, qkv, out = recent[0].clone(), state[0].clone(), blank(*x.shape), blank(*gate.shape)
    for part in (slice(2), slice(2, None)):
        operations.conv_chunk(x[part], taps, own_recent, qkv[part])
        operations.delta_chunk(qkv[part], gate[part], rates[part], *weights, own_state, out[part])
    expected, live = blank(*gate.shape), torch.ones(1, device=device)
    for token in (slice(index, index + 1) for index in range(tokens)):
        conv_step(x[token], taps, recent, live, convolved := blank(1, 4 * dim))
        delta_step(convolved, gate[token], rates[token], *weights, state, live, expected[token])
    pairs = (out, expected), (own_state, state[0]), (own_recent, recent[0])
    return float(torch.stack([(got - want).float().norm() / want.float().norm() for got, want in pairs]).max())
