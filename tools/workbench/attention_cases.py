"""Seeded attention and RoPE cases, shared by the interpreter's tests and the GPU's."""

import math
import random
from typing import Any

import torch
from torch import Tensor

from fovea_vlm.kernels.profiles.attention_tiles import Profile
from fovea_vlm.kernels.reference import attention as reference
from fovea_vlm.kernels.reference.attention import Mask
from fovea_vlm.kernels.reference.decode_attention import decode_attention, scratch_for
from fovea_vlm.kernels.reference.lookahead_attention import SPARE_SLOTS

SPAN_MASKS = ("none", "top_left", "bottom_right", "window", "two_way", "packed", "left_padded", "blocks", "ragged")
MASKS = (*SPAN_MASKS, "holes")
LAYOUTS = ("contiguous", "transposed", "fused", "unaligned")


def error(actual: Tensor, expected: Tensor) -> float:
    """Relative to the expected norm. NaN gives NaN, which passes no comparison."""
    return float((actual.double() - expected).norm() / expected.norm().clamp(min=1e-30))


def exact(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask, sinks: Tensor | None = None) -> Tensor:
    return reference.attention(q.double(), k.double(), v.double(), scale, mask, sinks, Profile(""))


class Cases:
    def __init__(self, seed: Any, device: str, dtype: torch.dtype) -> None:
        self.dice = random.Random(str(seed))
        self.generator = torch.Generator(device).manual_seed(self.dice.getrandbits(32))
        self.device, self.dtype = device, dtype

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device).to(self.dtype)

    def heads(self, batch: int, heads: int, length: int, dim: int, layout: str | None = None) -> Tensor:
        """(B, H, S, D), with NaN in whatever the strides step over."""
        layout = layout or self.dice.choice(LAYOUTS)
        if layout == "contiguous":
            return self.normal(batch, heads, length, dim)
        gap = {"transposed": 0, "fused": 2 * heads * dim, "unaligned": 3}[layout]
        whole = torch.full((batch, length, gap + heads * dim), torch.nan, device=self.device, dtype=self.dtype)
        return (
            whole[..., gap:].unflatten(-1, (heads, dim)).copy_(self.normal(batch, length, heads, dim)).transpose(1, 2)
        )

    def attention(self, kind: str, heads: int, kv_heads: int, dim: int, longest: int) -> tuple[Any, ...]:
        """q, k, v, scale and mask."""
        batch = 1 if kind == "packed" else self.dice.randint(1, 2)
        keys = self.dice.randint(longest // 2, longest)
        square = kind in ("packed", "left_padded", "blocks")
        queries = keys if square else self.dice.choice([7, keys // 2, keys, keys + 5])
        k, v = (self.heads(batch, kv_heads, keys, dim) for _ in range(2))
        return self.heads(batch, heads, queries, dim), k, v, dim**-0.5, self.mask(kind, batch, queries, keys)

    def far_scores(self, dim: int, keys: int, gap: float) -> tuple[Any, ...]:
        """As `attention`. For the odd queries, every score after the first 64 keys lies `gap` higher, in base 2."""
        q, k, v = (self.heads(1, 2, keys, dim, "transposed") for _ in range(3))
        q[..., 0] = k[..., 0] = 0
        q[:, :, 1::2, 0], k[:, :, 64:, 0] = 16, gap * math.log(2) * dim**0.5 / 16
        return q, k, v, dim**-0.5, Mask()

    def mask(self, kind: str, batch: int, queries: int, keys: int) -> Mask:
        window = self.dice.randint(2, keys)
        simple = {
            "none": Mask(),
            "top_left": Mask("top_left"),
            "bottom_right": Mask("bottom_right"),
            "window": Mask("bottom_right", window),
            "two_way": Mask(window=window),
        }
        if kind in simple:
            return simple[kind]
        if kind == "holes":
            return Mask("bottom_right", keys=self.normal(batch, keys) > -0.5)
        rows = [self._spans(kind, queries, keys, window) for _ in range(batch)]
        return Mask(spans=torch.tensor(rows, dtype=torch.int32, device=self.device))

    def _spans(self, kind: str, queries: int, keys: int, window: int) -> list[tuple[int, int]]:
        a, b, c = sorted(self.dice.sample(range(1, keys), 3))
        if kind == "packed":
            return [(first, stop) for first, stop in ((0, a), (a, b), (b, c), (c, keys)) for _ in range(first, stop)]
        if kind == "left_padded":
            return [(b, query + 1) for query in range(queries)]
        if kind == "blocks":  # Gemma: causal in a window, and two-way inside an image
            return [(query + 1 - window, c if a <= query < c else query + 1) for query in range(queries)]
        return [(self.dice.randint(-9, keys), self.dice.randint(0, keys + 9)) for _ in range(queries)]

    def step(
        self, heads: int, kv_heads: int, dim: int, slots: int, lengths: list[int], sinks: bool = False
    ) -> list[Any]:
        """The arguments of `decode_attention`."""
        rows = len(lengths)
        q = self.normal(rows, heads + 2 * kv_heads, dim)[:, :heads]
        caches = [self.normal(rows, kv_heads, slots, dim) for _ in range(2)]
        counts = torch.tensor(lengths, dtype=torch.int32, device=self.device)
        scratch = scratch_for(rows, heads, dim, q.device).fill_(torch.nan)
        out = torch.full(q.shape, torch.nan, device=self.device, dtype=self.dtype)
        return [q, *caches, counts, dim**-0.5, self.normal(heads) + 3 if sinks else None, scratch, out]

    def lookahead(self, heads: int, kv_heads: int, dim: int, held: int, cached: int, places: range) -> tuple[Any, ...]:
        """The arguments of `lookahead_attention`, and its answer, from the same keys in their order and in no ring."""
        q, in_order = self.normal(len(places), heads, dim), self.normal(2, kv_heads, cached + places.stop, dim)
        caches = 50 * self.normal(2, kv_heads, held + SPARE_SLOTS, dim)
        for token in range(cached + places.stop):
            caches[:, :, token % held if token < cached else held + token - cached] = in_order[:, :, token]
        k, v = in_order[:, None]
        expected = exact(q.transpose(0, 1)[None], k, v, dim**-0.5, Mask("bottom_right", held))
        counts = (torch.tensor(list(each), device=self.device) for each in ([cached], places))
        scratch = scratch_for(SPARE_SLOTS, heads, dim, q.device).fill_(torch.nan)
        return (q, *caches, *counts, dim**-0.5, scratch, torch.full_like(q, torch.nan)), expected[0]

    def rope(self, tokens: int, heads: int, kv_heads: int, dim: int, width: int, rounding: str) -> list[Tensor]:
        """q, k, cos and sin, with zeros of both signs and the type's smallest numbers among the inputs."""
        q, k = (self.heads(1, count, tokens, dim)[0].transpose(0, 1) for count in (heads, kv_heads))
        q[0, 0] = self.normal(dim) * 0
        k[0, 0] = self.normal(dim) * torch.finfo(self.dtype).smallest_normal
        angles = self.normal(tokens, width).float() * 3
        return [
            q,
            k,
            *(table.to(self.dtype) if rounding == "each" else table for table in (angles.cos(), angles.sin())),
        ]


def exact_step(arguments: list[Any]) -> Tensor:
    q, k_cache, v_cache, *rest, out = arguments
    expected = out.double()
    lengths, scale, sinks, scratch = rest
    decode_attention(q.double(), k_cache.double(), v_cache.double(), lengths, scale, sinks, scratch, expected)
    return expected


def same_bits(actual: Tensor, expected: Tensor) -> bool:
    return torch.equal(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))
