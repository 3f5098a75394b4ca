"""Top-k sampling without a sort: find each block's best token, then draw the k best from the blocks."""

import triton
import triton.language as tl
from torch import Tensor

from ..reference import sample as reference

TEMPERATURE, TOP_K, TOP_P, MIN_P, PENALTY, UNIFORM, MASKED, PRESENCE = map(tl.constexpr, range(reference.COLUMNS))
IN_ANSWER = tl.constexpr(reference.IN_ANSWER)
COLUMNS, CANDIDATES, BLOCK = map(tl.constexpr, (reference.COLUMNS, reference.MOST_CANDIDATES, reference.BLOCK))
LOWEST = tl.constexpr(-(2**63) + 1)
LAST = tl.constexpr(0x7FFFFFFF)


@triton.jit
def _ranks(given: tl.tuple, row: tl.tensor, block: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """A block's tokens as integers that sort by score, then by lower token."""
    logits, settings, allowed, seen = given
    token = block * BLOCK + tl.arange(0, BLOCK)
    inside = token < VOCABULARY
    raw = tl.load(logits + row * VOCABULARY + token, mask=inside, other=0.0).to(tl.float32)
    met = tl.load(seen + row * VOCABULARY + token, mask=inside, other=0)
    words = tl.load(allowed + row * ((VOCABULARY + 31) // 32) + (token >> 5), mask=inside, other=0)
    penalty = tl.load(settings + row * COLUMNS + PENALTY)
    score = tl.where(met != 0, tl.where(raw < 0, raw * penalty, raw / penalty), raw)
    score = tl.where(met == IN_ANSWER, score - tl.load(settings + row * COLUMNS + PRESENCE), score)
    words |= tl.load(settings + row * COLUMNS + MASKED).to(tl.int32) - 1  # all ones in a row without a mask
    barred = (words >> (token & 31)) & 1 == 0
    score = tl.where(raw != raw, float("inf"), tl.where(barred, float("-inf"), score))
    bits = score.to(tl.int32, bitcast=True)
    rank = (tl.where(bits < 0, bits ^ LAST, bits).to(tl.int64) << 32) | (token ^ LAST).to(tl.int64)
    return tl.where(inside, rank, LOWEST)


@triton.jit
def _score(rank: tl.tensor) -> tl.tensor:
    bits = (rank >> 32).to(tl.int32)
    return tl.where(bits < 0, bits ^ LAST, bits).to(tl.float32, bitcast=True)


@triton.jit
def _best_of_blocks(given: tl.tuple, bests: tl.tensor, VOCABULARY: tl.constexpr) -> None:
    row, block = tl.program_id(0), tl.program_id(1)
    ranks = _ranks(given, row, block, VOCABULARY)
    tl.store(bests + row * tl.num_programs(1) + block, tl.max(ranks))


@triton.jit
def _draw(given: tl.tuple, bests: tl.tensor, picked: tl.tensor, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr) -> None:
    PADDED_BLOCKS: tl.constexpr = triton.next_power_of_2(BLOCKS)
    settings, seen = given[1], given[3]
    row = tl.program_id(0)
    own = settings + row * COLUMNS
    blocks, place = tl.arange(0, PADDED_BLOCKS), tl.arange(0, CANDIDATES)
    remaining = tl.load(bests + row * BLOCKS + blocks, mask=blocks < BLOCKS, other=LOWEST)
    first = tl.max(remaining)
    top = first
    ranked = tl.zeros((CANDIDATES,), tl.int64) + first
    top_k = tl.load(own + TOP_K).to(tl.int32)
    for turn in range(1, top_k):
        block = ((top & LAST) ^ LAST).to(tl.int32) // BLOCK
        ranks = _ranks(given, row, block, VOCABULARY)
        remaining = tl.where(blocks == block, tl.max(tl.where(ranks < top, ranks, LOWEST)), remaining)
        top = tl.max(remaining)
        ranked = tl.where(place == turn, top, ranked)

    mass = tl.where(place < top_k, tl.exp((_score(ranked) - _score(first)) / tl.load(own + TEMPERATURE)), 0.0)
    kept = (tl.cumsum(mass) - mass < tl.load(own + TOP_P) * tl.sum(mass)) & (mass >= tl.load(own + MIN_P))
    mass = tl.where(kept, mass, 0.0)
    passed = (tl.cumsum(mass) <= tl.load(own + UNIFORM) * tl.sum(mass)) & (mass > 0)
    choice = tl.maximum(tl.minimum(tl.sum(passed.to(tl.int32)), tl.sum((mass > 0).to(tl.int32)) - 1), 0)
    token = tl.sum(tl.where(place == choice, ranked & LAST, 0)) ^ LAST
    tl.store(seen + row * VOCABULARY + token, IN_ANSWER)
    tl.store(picked + 2 * row, token)
    tl.store(picked + 2 * row + 1, (tl.abs(_score(first)) == float("inf")).to(tl.int64))


def sample(
    logits: Tensor, settings: Tensor, allowed: Tensor, seen: Tensor, candidates: int, scratch: Tensor, picked: Tensor
) -> None:
    assert candidates <= reference.MOST_CANDIDATES
    rows, vocabulary = logits.shape
    blocks, given = scratch.shape[1], (logits, settings, allowed, seen)
    _best_of_blocks[(rows, blocks)](given, scratch, vocabulary, num_warps=2)
    _draw[(rows,)](given, scratch, picked, vocabulary, blocks, num_warps=2)
