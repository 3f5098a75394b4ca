"""Turns what transformers says about who sees whom into what each backend needs, once for all layers."""

from functools import cached_property
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from ...kernels.reference.attention import Mask
from ...kernels.transfer import upload

MaskKind = Literal[
    "none",
    "causal",  # the last query sees the last key
    "packed",  # images or windows end to end, each seeing only itself
    "spans",  # each query sees one run of keys
    "holes",  # the same, less some keys that nobody sees
    "dense",  # any other boolean mask, or one that was not examined
    "additive",
]

_LONGEST_GATHERED = 256  # longer segments are worth a call each, and cost too much memory together


class Sight:
    """What the queries of one forward pass see. It never holds the model's own mask, and so dies with it."""

    def __init__(self, kind: MaskKind, mask: Mask | None = None) -> None:
        self.kind, self.segments = kind, 1
        self._mask = mask or Mask(causal="bottom_right" if kind == "causal" else "none")

    @property
    def mask(self) -> Mask:
        """For the kernels, which decline the kinds that it cannot describe: dense and additive."""
        return self._mask

    def dense(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """The same as a boolean (B or 1, 1, Q, K) mask, for torch."""
        if self.kind != "spans":
            return causal_mask(queries, keys, device)
        derived = self.mask.derived
        if "dense" not in derived:
            derived["dense"] = self.mask.visible(torch.arange(queries, device=device), queries, keys)[:, None]
        return derived["dense"]


class PackedSight(Sight):
    def __init__(self, bounds: Tensor, tokens: int, device: torch.device) -> None:
        """`bounds` holds the start of every segment, and then `tokens`."""
        super().__init__("packed")
        self._bounds, self._tokens, self._device, self.segments = bounds, tokens, device, len(bounds) - 1

    @cached_property
    def mask(self) -> Mask:
        bounds = upload(self._bounds.int(), self._device)
        after = torch.searchsorted(
            bounds, torch.arange(self._tokens, dtype=torch.int32, device=self._device), right=True
        )
        return Mask(spans=torch.stack([bounds[after - 1], bounds[after]], -1)[None])

    @cached_property
    def batches(self) -> list[slice | Tensor]:
        """For torch: each long segment as a slice, and the short ones of each length as (count, length) indices."""
        long: list[slice | Tensor] = []
        starts: dict[int, list[int]] = {}
        for start, stop in pairwise(self._bounds.tolist()):
            if stop - start > _LONGEST_GATHERED:
                long.append(slice(start, stop))
            else:
                starts.setdefault(stop - start, []).append(start)
        return long + [
            upload(torch.tensor(firsts)[:, None] + torch.arange(length), self._device)
            for length, firsts in starts.items()
        ]


OPEN, CAUSAL, DENSE, ADDITIVE = Sight("none"), Sight("causal"), Sight("dense"), Sight("additive")


def examine(seen: Tensor, batch: int, queries: int, keys: int) -> Sight:
    """The simplest description that gives back a boolean (B, 1, Q, K) mask exactly. It waits for the device."""
    if seen.dim() != 4 or seen.shape[1] != 1 or seen.shape[3] != keys:
        return DENSE
    # Key padding arrives as one row, expanded over the queries.
    rows = seen[:, 0, :1] if seen.stride(2) == 0 else seen[:, 0]
    ones = rows.view(torch.uint8)
    anything, first = ones.max(-1)
    stop = (keys - ones.flip(-1).argmax(-1)) * anything
    columns = torch.arange(keys, device=seen.device)
    filled = (columns >= first[..., None]) & (columns < stop[..., None])
    causal_stop = torch.arange(keys - queries + 1, keys + 1, device=seen.device)
    exact, from_start, to_end, to_self = torch.stack(
        [(filled == rows).all(), (first == 0).all(), (stop == keys).all(), (stop == causal_stop).all()]
    ).tolist()
    if exact and from_start and (to_end or to_self):
        return OPEN if to_end else CAUSAL
    spans = torch.stack([first, stop], -1).int().expand(batch, queries, 2).contiguous()
    if exact:
        return Sight("spans", Mask(spans=spans))
    present = rows.any(1)
    if torch.equal(filled & present[:, None], rows):
        return Sight("holes", Mask(spans=spans, keys=present.expand(batch, keys).contiguous()))
    return DENSE


def causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
