"""Inputs for attention over the KV cache, and for RoPE."""

import torch

from ..reference.decode_attention import decode_attention, scratch_for
from ..reference.lookahead_attention import lookahead_attention
from ..reference.rope import qk_rope
from . import Samples, makers


def samples(device: torch.device, dtype: torch.dtype) -> Samples:
    random, blank = makers(device, dtype)

    lengths = torch.tensor([67, 200], dtype=torch.int32, device=device)
    for heads, dim, sinks in ((4, 128, None), (3, 512, random(3))):
        caches = random(2, 1, 70, dim), random(2, 1, 70, dim)
        scratch = scratch_for(2, heads, dim, device)
        yield (
            decode_attention,
            (random(2, heads, dim), *caches, lengths, dim**-0.5, sinks, scratch, blank(2, heads, dim)),
        )

    for heads, dim, cached, first, stop in ((10, 128, 130, 0, 8), (2, 512, 9, 3, 4)):
        places = torch.tensor([cached], device=device), torch.arange(first, stop, device=device)
        q, scratch = random(stop - first, heads, dim), scratch_for(stop - first, heads, dim, device)
        yield lookahead_attention, (q, *random(2, 2, 78, dim), *places, dim**-0.5, scratch, blank(*q.shape))

    for dim, width, pairing, rounding in (
        (72, 72, "half", "once"),
        (256, 64, "half", "each"),
        (128, 128, "interleaved", "once"),
    ):
        q, k, _ = random(3, 5, dim).split([3, 1, 1], dim=1)
        tables = [random(3, width).to(torch.float32 if rounding == "once" else dtype) for _ in range(2)]
        yield qk_rope, (q, k, *tables, pairing, rounding, blank(3, 3, dim), blank(3, 1, dim))
