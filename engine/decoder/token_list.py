"""Lays the tokens of one step out on the host, as a table that reaches the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .kv_cache import KvCache
from .step import Segment, Window

# The table's lines. After them each window has two: every token's slot, and the slots that each answer sees (as int32).
IDS, POSITIONS, ROWS, LIVE, LAST, WINDOWS = 0, slice(1, 4), 4, 5, 6, 7


class AnswerToken(NamedTuple):
    """The newest token of an answer. Its id is still on the device."""

    row: int
    offset: int  # how many came before it in its sequence
    position: int  # differs from that under M-RoPE


@dataclass(frozen=True)
class Chunk:
    """Tokens of one prompt that follow each other."""

    row: int
    start: int
    ids: np.ndarray
    positions: np.ndarray  # (3, tokens)
    images: Sequence[tuple[int, int]] = ()  # runs of image tokens, counted like `start`
    # From which token on, counted likewise; and (1 + deepstack levels, tokens, width) in place of the embeddings.
    features: Sequence[tuple[int, Tensor]] = ()
    ends_prompt: bool = False


def lay_out(
    table: np.ndarray,
    cache: KvCache,
    windows: Sequence[Window],
    rows: int,
    answers: Sequence[AnswerToken],
    chunks: Sequence[Chunk],
) -> list[Segment]:
    """Fills a table of zeros. LAST names, for each row, the token whose logits it wants."""
    slots, lengths = table[WINDOWS::2], table[WINDOWS + 1 :: 2].view(np.int32)
    held = np.array([[cache.held(window)] for window in windows], np.int64).reshape(-1, 1)
    slots[:], lengths[:] = held, 1
    table[ROWS, :rows] = table[LAST, :rows] = np.arange(rows)
    if answers:
        own, offsets, positions = np.array(answers).T
        table[POSITIONS, own], table[LIVE, own] = positions, 1
        slots[:, own], lengths[:, own] = offsets % held, np.minimum(offsets + 1, held)
    segments, first = [], rows
    for chunk in chunks:
        place, stop = slice(first, first + len(chunk.ids)), chunk.start + len(chunk.ids)
        table[IDS, place], table[POSITIONS, place], table[ROWS, place] = chunk.ids, chunk.positions, chunk.row
        slots[:, place] = np.where(stop <= held, np.arange(chunk.start, stop), held)  # see Attention for the others
        if chunk.ends_prompt:
            table[LAST, chunk.row], lengths[:, chunk.row] = place.stop - 1, np.minimum(stop, held[:, 0])
        segments.append(Segment(chunk.row, place, chunk.start, stop, chunk.images))
        first = place.stop
    return segments
