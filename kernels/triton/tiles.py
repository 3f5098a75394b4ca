"""The tile loaders: the only Triton code that knows how a format is stored. See `formats/layouts.py`.

`row` is (ROWS,) and int64. Past a row's end the loaders give finite weights, which the caller meets with zeros.
`TILED` is for a tile on its way to the tensor cores. Triton takes such a tile there packed only if nothing but loads
and constants goes into it, so a shared word is loaded once and copied. Otherwise each thread loads what it needs.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from ..formats.layouts import TABLES

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
ONCE = tl.constexpr("evict_first")  # weights are read once a token, and should not push activations out of the cache


def _table_bytes(name: str, unit: float, bias: int, byte: int) -> tl.constexpr:
    """One byte of each entry, as a whole number of units above `-bias`, in four words."""
    entries = bytes(round(entry / unit) + bias >> 8 * byte & 255 for entry in TABLES[name])
    return tl.constexpr(tuple(int.from_bytes(entries[at : at + 4], "little", signed=True) for at in (0, 4, 8, 12)))


_UNIT = tl.constexpr(1 / 32640)  # FP4's entries are whole multiples of it, and NF4's are within 2e-5
_IQ4 = _table_bytes("iq4", 1, 128, 0)
_NF4_LOW, _NF4_HIGH, _FP4_LOW, _FP4_HIGH = (
    _table_bytes(name, _UNIT.value, 32768, byte) for name in ("nf4", "fp4") for byte in (0, 1)
)


@triton.jit
def small_float(integer: tl.tensor) -> tl.tensor:
    """Two additions, which are several times quicker than the conversion instruction."""
    return (integer.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Starts to bring these lines into an NVIDIA GPU's L2 cache."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", (pointers,), tl.int32, False, 1)


@triton.jit
def _words(
    stored: tl.tensor,
    starts: tl.tensor,
    first: tl.tensor,
    runs: tl.tensor,
    RUNS: tl.constexpr,
    TILED: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARED: tl.constexpr,
    SHIFT: tl.constexpr,
) -> tl.tensor:
    """(ROWS, RUNS, WIDTH) words of the rows at `starts`. `SHARED` runs have theirs in common, `SHIFT` bits apart.

    With one run, `first` has an entry for each row.
    """
    if RUNS == 1:
        return _own_words(stored.to(tl.pointer_type(tl.int32)) + starts, first, runs, WIDTH, SHARED, SHIFT)
    else:
        return _shared_words(stored, starts, first, runs, RUNS, TILED, WIDTH, SHARED, SHIFT)


@triton.jit
def _own_words(
    rows: tl.tensor, run: tl.tensor, runs: tl.tensor, WIDTH: tl.constexpr, SHARED: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    place = rows + tl.minimum(run, runs - 1) // SHARED * WIDTH
    if WIDTH > 1:
        words = tl.load(place[:, None] + tl.arange(0, WIDTH)[None, :], eviction_policy=ONCE)
    else:
        words = tl.load(place)[:, None]
    return tl.reshape(words >> (run % SHARED * SHIFT)[:, None], (rows.shape[0], 1, WIDTH))


@triton.jit
def _shared_words(
    stored: tl.tensor,
    starts: tl.tensor,
    first: tl.tensor,
    runs: tl.tensor,
    RUNS: tl.constexpr,
    TILED: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARED: tl.constexpr,
    SHIFT: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = starts.shape[0]
    COPIES: tl.constexpr = (SHARED if SHARED < RUNS else RUNS // 2) if TILED else 1  # see `tile_columns`
    tl.static_assert(not TILED or SHIFT == 0 or SHARED < RUNS)
    COUNT: tl.constexpr = RUNS // COPIES
    index = tl.arange(0, COUNT * WIDTH)
    run = first + index // WIDTH * COPIES
    place = tl.minimum(run // SHARED, (runs - 1) // SHARED) * WIDTH + index % WIDTH
    stored = stored.to(tl.pointer_type(tl.int32))
    if WIDTH > 1:
        place = tl.max_contiguous(tl.multiple_of(place, WIDTH), WIDTH)
        words = tl.load(stored + starts[:, None] + place[None, :], eviction_policy=None if TILED else ONCE)
    elif TILED:
        words = tl.load(stored + starts[:, None] + place[None, :])
    else:
        # Loaded flat, each word lands in the thread that holds its run's codes.
        words = tl.load(stored + tl.reshape(starts[:, None] + place[None, :], (ROWS * COUNT,)))
    words = tl.reshape(words, (ROWS, COUNT, WIDTH))
    if not TILED and SHARED > 1 and SHIFT > 0:
        words >>= ((first + tl.arange(0, RUNS)) % SHARED * SHIFT)[None, :, None]
    for level in tl.static_range(1, 4):
        if COPIES >> level > 0:
            both = tl.permute(tl.join(words, words >> SHIFT * (COPIES >> level)), (0, 1, 3, 2))
            words = tl.reshape(both, (ROWS, COUNT << level, WIDTH))
    return words


@triton.constexpr_function
def code_bits(bits: int, table: str) -> int:
    """The width of the unsigned codes that `code_pairs` gives: a table's entries come in place of their indices."""
    return bits if not table else 8 if table == "iq4" else 16


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """Four of eight bytes."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", (low, high, nibbles), tl.int32, True, 1)


@triton.jit
def _looked_up(word: tl.tensor, TABLE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The entries of each byte's low nibble, and of its high one. Registers hold the table: loading is slower."""
    a, b = tl.full((), TABLE[0], tl.int32), tl.full((), TABLE[1], tl.int32)
    c, d = tl.full((), TABLE[2], tl.int32), tl.full((), TABLE[3], tl.int32)
    if is_cuda() and not INTERPRETED:
        within, which = word & 0x77777777, word >> 1 & 0x44444444 | 0x32103210
        first = _permute(_permute(a, b, within), _permute(c, d, within), which)
        second = _permute(_permute(a, b, within >> 16), _permute(c, d, within >> 16), which >> 16)
        even = _permute(first, second, tl.full((), 0x6420, tl.int32))
        odd = _permute(first, second, tl.full((), 0x7531, tl.int32))
    else:
        even, odd = tl.zeros_like(word), tl.zeros_like(word)
        for nibble in tl.static_range(8):
            code = word >> 4 * nibble
            four = tl.where(code & 8 == 0, tl.where(code & 4 == 0, a, b), tl.where(code & 4 == 0, c, d))
            entry = (four >> (code & 3) * 8 & 255) << nibble // 2 * 8
            if nibble % 2 == 0:
                even |= entry
            else:
                odd |= entry
    return even, odd


@triton.jit
def code_pairs(
    values: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    runs: tl.tensor,
    LAYOUT: tl.constexpr,
    RUNS: tl.constexpr,
    TILED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Four times (ROWS, RUNS, 4) words.

    Word w of part j has a run's columns 8 * j + 2 * w and the next in the lowest bits of its halves. Mask off the rest.
    """
    LOW: tl.constexpr = LAYOUT.low
    HIGH: tl.constexpr = LAYOUT.bits - LOW
    low_words = (runs * LOW + 3) // 4 * 4
    starts = row * (low_words + (runs * HIGH + 3) // 4 * 4)
    low = _words(values, starts, first, runs, RUNS, TILED, 4, 4 // LOW, LOW)
    if HIGH > 0:
        high = _words(values, starts + low_words, first, runs, RUNS, TILED, 4, 4 // HIGH, HIGH)
        if LOW == 2:
            low = low & 0x33333333 | high << 2 & 0x44444444
    if LAYOUT.table == "iq4":
        even, odd = _looked_up(low, _IQ4)
        parts = even, odd, even >> 8, odd >> 8
    elif LAYOUT.table != "":
        even, odd = _looked_up(low, _NF4_LOW if LAYOUT.table == "nf4" else _FP4_LOW)
        even_top, odd_top = _looked_up(low, _NF4_HIGH if LAYOUT.table == "nf4" else _FP4_HIGH)
        parts = (
            even & 0xFF00FF | even_top << 8 & ~0xFF00FF,
            odd & 0xFF00FF | odd_top << 8 & ~0xFF00FF,
            even >> 8 & 0xFF00FF | even_top & ~0xFF00FF,
            odd >> 8 & 0xFF00FF | odd_top & ~0xFF00FF,
        )
    elif LAYOUT.bits > 4:
        even, odd = low & 0x0F0F0F0F | high << 4 & ~0x0F0F0F0F, low >> 4 & 0x0F0F0F0F | high & ~0x0F0F0F0F
        parts = even, odd, even >> 8, odd >> 8
    else:
        parts = low, low >> 4, low >> 8, low >> 12
    return parts


@triton.jit
def _half(word: tl.tensor) -> tl.tensor:
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def step_and_zero(
    scales: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    runs: tl.tensor,
    LAYOUT: tl.constexpr,
    RUNS: tl.constexpr,
    TILED: tl.constexpr,
) -> tuple[tuple[tl.tensor, tl.tensor], tuple[tl.tensor, tl.tensor]]:
    """The steps and the zeros (ROWS, RUNS, 1) of each run's first and second 16 columns."""
    KIND: tl.constexpr = LAYOUT.scales
    MIDDLE: tl.constexpr = 1 << code_bits(LAYOUT.bits, LAYOUT.table) - 1
    if KIND == "k_signed" or KIND == "k_bytes" or KIND == "k_nibbles":
        BYTES: tl.constexpr = 2 if KIND == "k_bytes" else 32 // LAYOUT.group
        starts = row * (runs // 8 + runs * BYTES // 4)
        factors = _words(scales, starts, first, runs, RUNS, TILED, 1, 8, 0)
        word = _words(scales, starts + runs // 8, first, runs, RUNS, TILED, 1, 4 // BYTES, 8 * BYTES)
        of_step, of_zero = _half(factors), -_half(factors >> 16)
        if KIND == "k_signed":
            step = of_step * small_float(word.to(tl.int8))
            next_step = of_step * small_float((word >> 8 * (BYTES - 1)).to(tl.int8))
            steps, zeros = (step, next_step), (step * -MIDDLE, next_step * -MIDDLE)
        elif KIND == "k_bytes":
            step, zero = of_step * small_float(word & 255), of_zero * small_float(word >> 8 & 255)
            steps, zeros = (step, step), (zero, zero)
        else:
            steps = of_step * small_float(word & 15), of_step * small_float(word >> 8 & 15)
            zeros = of_zero * small_float(word >> 4 & 15), of_zero * small_float(word >> 12 & 15)
    else:
        SHARED: tl.constexpr = 2 if KIND == "step" else LAYOUT.group // 32
        starts = row * ((runs + SHARED - 1) // SHARED)
        word = _words(scales, starts, first, runs, RUNS, TILED, 1, SHARED, 16 if KIND == "step" else 0)
        if KIND == "centred":
            step = (word << 16).to(tl.float32, bitcast=True)
            zero = (word & -65536).to(tl.float32, bitcast=True) - 8 * step
        elif KIND == "step_zero":
            step, zero = _half(word), _half(word >> 16)
        elif KIND == "affine":
            step = (word & -256).to(tl.float32, bitcast=True)
            zero = -step * small_float(word & 255)
        else:
            step = _half(word) if KIND == "step" else word.to(tl.float32, bitcast=True) * _UNIT
            zero = step * -MIDDLE
        steps, zeros = (step, step), (zero, zero)
    return steps, zeros


@triton.constexpr_function
def _paired_assembly(bits: int, bfloat: bool) -> str:
    """Under a fixed exponent a code reads as 128 + code (1024 in float16), and an instruction decodes two weights."""
    kind, exponent, one = ("bf16x2", 0x4300, 0x3F80) if bfloat else ("f16x2", 0x6400, 0x3C00)
    mask, minus_middle = (1 << bits) - 1, 0x8000 | exponent | 1 << bits - 1
    return f"""{{
        .reg .b32 codes, one, shift, step, centre;
        lop3.b32 codes, $1, {mask * 0x10001}, {exponent * 0x10001}, 0xEA;
        mov.b32 one, {one * 0x10001};
        mov.b32 shift, {minus_middle * 0x10001};
        mov.b32 step, {{$2, $2}};
        mov.b32 centre, {{$3, $3}};
        fma.rn.{kind} codes, codes, one, shift;
        fma.rn.{kind} $0, codes, step, centre;
    }}"""


@triton.jit
def decoded(
    pairs: tl.tensor, step: tl.tensor, zero: tl.tensor, LAYOUT: tl.constexpr, DTYPE: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    """(ROWS, RUNS, 4, 2) weights."""
    BITS: tl.constexpr = code_bits(LAYOUT.bits, LAYOUT.table)
    if PAIRED and BITS <= 6:
        ASSEMBLY: tl.constexpr = _paired_assembly(BITS, DTYPE.is_bf16())
        operands = pairs, step.to(DTYPE), (zero + (1 << BITS - 1) * step).to(DTYPE)
        both = tl.inline_asm_elementwise(ASSEMBLY, "=r,r,h,h", operands, tl.int32, True, 1)
        weights = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    else:
        codes = small_float(tl.join(pairs, pairs >> 16) & (1 << BITS) - 1)
        weights = (codes * step[:, :, :, None] + zero[:, :, :, None]).to(DTYPE)
    return weights


@triton.jit
def plain_floats(values: tl.tensor) -> tl.tensor:
    """A plain format's values, without their scales."""
    if values.dtype == tl.int8:
        values = small_float(values)
    elif values.dtype == tl.uint8:  # fp8 on a GPU without the type: its fields move to a float32's places
        values = (values.to(tl.int8).to(tl.int32) << 20 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    elif values.dtype == tl.float8e4nv:
        values = values.to(tl.float16)
    return values


@triton.jit
def tile_columns(LAYOUT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The column at each place of a tile.

    Before Hopper, neighbouring threads take 16 places between them, and threads cannot share a word. So in a coded
    format eight columns of the tile's first half are followed by eight of its second. The places of two runs stay
    together, or the loads of the inputs would use half of each sector that they fetch.
    """
    column = tl.arange(0, BLOCK)
    if LAYOUT.low > 0:
        run, part, half = column // 64, column // 16 % 4, column // 8 % 2
        column = tl.max_contiguous(tl.multiple_of(half * (BLOCK // 2) + run * 32 + part * 8 + column % 8, 8), 8)
    return column


@triton.jit
def in_tile_order(x: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """`x[tile_columns]`, for (BLOCK, tokens)."""
    BLOCK: tl.constexpr = x.shape[0]
    TOKENS: tl.constexpr = x.shape[1]
    if LAYOUT.low > 0:
        x = tl.reshape(tl.permute(tl.reshape(x, (2, BLOCK // 64, 4, 8, TOKENS)), (1, 2, 0, 3, 4)), (BLOCK, TOKENS))
    return x


@triton.jit
def weight_tile(
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """(ROWS, BLOCK) weights at `start + tile_columns`, without the scale that a whole row shares.

    `PAIRED`, for NVIDIA only, decodes in a 16-bit `DTYPE`, which rounds a step that is finer than that type.
    """
    ROWS: tl.constexpr = row.shape[0]
    if LAYOUT.low > 0:
        first, runs = start // 32, (columns + 31) // 32
        pairs = code_pairs(values, row, first, runs, LAYOUT, BLOCK // 32, True)
        steps, zeros = step_and_zero(scales, row, first, runs, LAYOUT, BLOCK // 32, True)
        even = tl.join(
            decoded(pairs[0], steps[0], zeros[0], LAYOUT, DTYPE, PAIRED),
            decoded(pairs[2], steps[1], zeros[1], LAYOUT, DTYPE, PAIRED),
        )
        odd = tl.join(
            decoded(pairs[1], steps[0], zeros[0], LAYOUT, DTYPE, PAIRED),
            decoded(pairs[3], steps[1], zeros[1], LAYOUT, DTYPE, PAIRED),
        )
        weights = tl.reshape(tl.join(even, odd), (ROWS, 2, BLOCK // 64, 8, 4))
        weights = tl.reshape(tl.permute(weights, (0, 2, 4, 1, 3)), (ROWS, BLOCK))
    else:
        column = start + tl.arange(0, BLOCK)[None, :]
        weights = plain_floats(tl.load(values + row[:, None] * columns + column, mask=column < columns, other=0.0))
        if LAYOUT.group > 0:
            groups = (columns + LAYOUT.group - 1) // LAYOUT.group
            group = start // LAYOUT.group + tl.arange(0, BLOCK // LAYOUT.group)[None, :]
            step = tl.load(scales + row[:, None] * groups + tl.minimum(group, groups - 1))[:, :, None]
            weights = tl.reshape(tl.reshape(weights, (ROWS, BLOCK // LAYOUT.group, LAYOUT.group)) * step, (ROWS, BLOCK))
    return weights.to(DTYPE)
