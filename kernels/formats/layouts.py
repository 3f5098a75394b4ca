"""Every weight format, by name. `unpacking.py` and `triton/tiles.py` read what these records state.

A plain format holds one value for each weight: dense, int8 or fp8 (e4m3, as uint8), with float32 scales.

A coded format holds unsigned codes in one or two bit planes (see `planes.py`), and a weight is code * step + zero.
Each row's scales give the step and the zero of every `group` columns:

centred     bfloat16 step, and the weight of code 8
step        float16 step. The middle code is zero
step_zero   float16 step and zero
affine      a float32 step whose lowest byte holds the code that is zero
float       float32 step. The middle code is zero
k_signed    a word with a float16 factor for every 256 columns, then an int8 multiple of it for each group
k_bytes     two such factors, for step and minus zero; then a byte with the multiple of each
k_nibbles   the same, with both multiples in one byte
"""

from typing import NamedTuple

Format = str  # a key of LAYOUTS
RUN = 32  # columns whose codes lie together
GROUP = 64  # of int4
TILE_ROWS = 8  # of int4_tiled
AFFINE_GROUPS = 32, 64, 128


class Layout(NamedTuple):
    bits: int = 0  # of a weight, without its scales; 0 for dense
    scales: str = "none"
    group: int = 0  # 0 where a row has one scale, or none
    low: int = 0  # bits in the first plane; 0 for a plain format
    table: str = ""  # the key in TABLES of what the codes stand for, if they do not stand for themselves


LAYOUTS: dict[Format, Layout] = {
    "dense": Layout(),
    "compressed": Layout(16, "headers"),  # see compressed.py. Only for steps of a few tokens
    "int8": Layout(8, "row"),
    "fp8": Layout(8, "row"),
    "fp8_block": Layout(8, "float", 128),
    "int4": Layout(4, "centred", GROUP, 4),
    "int4_tiled": Layout(4, "centred", GROUP),  # int4 in the order of torch's own kernel; Triton never reads it
    **{f"affine{bits}_{group}": Layout(bits, "affine", group, 4) for bits in (4, 8) for group in AFFINE_GROUPS},
    "nf4": Layout(4, "float", 64, 4, "nf4"),
    "fp4": Layout(4, "float", 64, 4, "fp4"),
    "Q4_0": Layout(4, "step", 32, 4),
    "Q5_0": Layout(5, "step", 32, 4),
    "Q8_0": Layout(8, "step", 32, 4),
    "Q4_1": Layout(4, "step_zero", 32, 4),
    "Q5_1": Layout(5, "step_zero", 32, 4),
    "Q2_K": Layout(2, "k_nibbles", 16, 2),
    "Q3_K": Layout(3, "k_signed", 16, 2),
    "Q4_K": Layout(4, "k_bytes", 32, 4),
    "Q5_K": Layout(5, "k_bytes", 32, 4),
    "Q6_K": Layout(6, "k_signed", 16, 4),
    "IQ4_NL": Layout(4, "step", 32, 4, "iq4"),
    "IQ4_XS": Layout(4, "k_signed", 32, 4, "iq4"),
}

# fmt: off
TABLES: dict[str, tuple[float, ...]] = {
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)),
}
# fmt: on
