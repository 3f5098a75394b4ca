"""Compresses bfloat16 weights in place, expands them, and loads them for a product. See `formats/compressed.py`."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from ..formats import compressed
from .launcher import Launcher
from .tiles import INTERPRETED, ONCE

BLOCK_RUNS, _FLAG_RUNS = tl.constexpr(compressed.BLOCK_RUNS), tl.constexpr(compressed.FLAG_RUNS)
_HIGH_BYTES, _CODE_BITS = tl.constexpr(compressed.HIGH_BYTES), tl.constexpr(compressed.CODE_BITS)
_EACH_BYTE = tl.constexpr(compressed.EACH_BYTE)


@triton.jit
def _turned(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    word = word.to(tl.uint32, bitcast=True)
    return (word << BITS | word >> 32 - BITS).to(tl.int32, bitcast=True)


@triton.jit
def _dealt(one: tl.tensor, other: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr) -> tl.tuple:
    other = _turned(other, 32 - BITS)
    return _chosen(one, other, MASK), _chosen(other, one, MASK)


@triton.jit
def _gathered(masked: tl.tensor, others: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr) -> tl.tuple:
    return _chosen(masked, others, MASK), _turned(_chosen(others, masked, MASK), BITS)


@triton.jit
def _chosen(inside: tl.tensor, outside: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    if is_cuda() and not INTERPRETED:  # the compiler takes two instructions for it
        operands = inside, outside, tl.full((), MASK, tl.int32)
        return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xE4;", "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        return inside & MASK | outside & ~MASK


@triton.jit
def _is_flagged(header: tl.tensor, run: tl.tensor) -> tl.tensor:
    return header >> 8 + run // _FLAG_RUNS & 1 != 0


@triton.jit
def weight_pairs(
    words: tl.tensor, header: tl.tensor, block: tl.tensor, runs: tl.tensor, run: tl.tensor, word: tl.tensor
) -> tl.tuple:
    """Of a row of `runs` that starts at `words`: in part j, columns 8 * j + 2 * word and the next of a block's run.

    Past the row's end it repeats the last run.
    """
    width = tl.minimum(runs - block * BLOCK_RUNS, BLOCK_RUNS)
    run = tl.minimum(run, width - 1)
    places = words + block * (BLOCK_RUNS * 16) + (run * 4 + word)
    low, next_low = tl.load(places, eviction_policy=ONCE), tl.load(places + 4 * width, eviction_policy=ONCE)
    codes = tl.load(places + 8 * width, eviction_policy=ONCE)
    rest = tl.load(places + 12 * width, mask=_is_flagged(header, run), other=0, eviction_policy=ONCE)
    tops = (header & 255) * _EACH_BYTE
    below, next_below = _gathered(codes, rest, _CODE_BITS, 4)
    return _gathered(tops - below, low, _HIGH_BYTES, 8) + _gathered(tops - next_below, next_low, _HIGH_BYTES, 8)


@triton.jit
def _own_block(words: tl.tensor, runs: tl.tensor) -> tl.tuple:
    """The start of this program's block, and how many runs it has."""
    blocks = tl.cdiv(runs, BLOCK_RUNS)
    row, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK_RUNS
    return words + (row.to(tl.int64) * runs + first) * 16, tl.minimum(runs - first, BLOCK_RUNS)


@Launcher
@triton.jit(do_not_specialize=["runs"], do_not_specialize_on_alignment=["headers"])
def _compress(words: tl.tensor, headers: tl.tensor, runs: tl.tensor) -> None:
    start, width = _own_block(words, runs)
    place = tl.arange(0, BLOCK_RUNS * 16)
    is_plain = tl.load(headers + tl.program_id(0)) == 0
    block = tl.load(start + place, mask=place < width * 16, other=0)
    top = tl.max(tl.maximum(block >> 8 & 127, block >> 24 & 127)) + 128
    even, odd = tl.split(tl.permute(tl.reshape(block, (BLOCK_RUNS, 2, 2, 4)), (0, 3, 1, 2)))
    highs, lows = _dealt(even, odd, _HIGH_BYTES, 8)
    below, next_below = tl.split(top * _EACH_BYTE - highs)
    low, next_low = tl.split(lows)
    codes, rest = _dealt(below, next_below, _CODE_BITS, 4)
    run, word = tl.arange(0, BLOCK_RUNS)[:, None], tl.arange(0, 4)[None, :]
    flags = tl.where((rest != 0) & (run < width), 256 << run // _FLAG_RUNS, 0)
    header = top | tl.sum(tl.max(tl.reshape(flags, (BLOCK_RUNS // _FLAG_RUNS, _FLAG_RUNS * 4)), axis=1))
    tl.debug_barrier()  # threads write where others have read
    places, inside = start + (run * 4 + word), (run < width) & is_plain
    tl.store(places, low, mask=inside)
    tl.store(places + 4 * width, next_low, mask=inside)
    tl.store(places + 8 * width, codes, mask=inside)
    tl.store(places + 12 * width, rest, mask=inside & _is_flagged(header, run))
    tl.store(headers + tl.program_id(0), header, mask=is_plain)


@Launcher
@triton.jit(do_not_specialize=["runs"], do_not_specialize_on_alignment=["headers"])
def _expand(words: tl.tensor, headers: tl.tensor, runs: tl.tensor) -> None:
    start, width = _own_block(words, runs)
    header = tl.load(headers + tl.program_id(0))
    parts = weight_pairs(start, header, 0, width, tl.arange(0, BLOCK_RUNS)[:, None], tl.arange(0, 4)[None, :])
    block = tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))
    block, place = tl.reshape(tl.permute(block, (0, 2, 3, 1)), (BLOCK_RUNS * 16,)), tl.arange(0, BLOCK_RUNS * 16)
    tl.debug_barrier()  # threads write where others have read
    tl.store(start + place, block, mask=(place < width * 16) & (header != 0))
    tl.store(headers + tl.program_id(0), 0)


def compress(words: Tensor, headers: Tensor) -> None:
    _compress((headers.numel(), 1, 1), (words, headers), (words.shape[1] // 16,), ())


def expand(words: Tensor, headers: Tensor) -> None:
    _expand((headers.numel(), 1, 1), (words, headers), (words.shape[1] // 16,), ())
