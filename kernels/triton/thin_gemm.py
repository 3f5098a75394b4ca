"""Up to eight tokens times a coded or compressed matrix at nearly the speed of one, on NVIDIA's tensor cores.

As in the GEMV, weights go from memory straight to registers, and a program's warps share out the columns. `tl.dot` can
do neither, so every tensor here has one entry a thread, and the warps multiply through `mma.sync`. Of each 16 rows and
8 tokens, lane 4 * g + t holds rows g and g + 8, token g, and a quarter t of the columns.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..formats.matrix import Matrix
from ..profiles.gpu import describe
from ..profiles.matmul_tiles import thin_tile
from .activation import activate
from .gemv import stored_values
from .launcher import Launcher, take_turn
from .thread_tiles import thread_weights
from .tiles import INTERPRETED


@triton.constexpr_function
def _mma_assembly(bfloat: bool) -> str:
    kind = "bf16" if bfloat else "f16"
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"


@triton.jit
def _words(eight: tl.tensor) -> tl.tuple:
    """Each thread's eight 16-bit values as four words."""
    low, high = tl.split(tl.reshape(eight.to(tl.uint16, bitcast=True).to(tl.uint32), (eight.shape[0], 2, 2, 2)))
    even, odd = tl.split(low | high << 16)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _simulated(weights: tl.tensor, inputs: tl.tensor) -> tl.tuple:
    WARPS: tl.constexpr = weights.shape[0] // 32
    rows, tokens = tl.reshape(weights, (WARPS, 8, 1, 32)), tl.reshape(inputs, (WARPS, 1, 8, 32))
    return tl.split(tl.reshape(tl.sum(rows.to(tl.float32) * tokens.to(tl.float32), axis=3), (WARPS * 32, 2)))


@triton.jit
def _multiply(upper: tl.tensor, lower: tl.tensor, inputs: tl.tensor, sums: tl.tuple) -> tl.tuple:
    """Each is (THREADS, 8). A lane's four sums are of its upper row with tokens 2t and 2t + 1, then of its lower."""
    if INTERPRETED:
        a, b = _simulated(upper, inputs)
        c, d = _simulated(lower, inputs)
        sums = sums[0] + a, sums[1] + b, sums[2] + c, sums[3] + d
    else:
        ASSEMBLY: tl.constexpr = _mma_assembly(inputs.dtype.is_bf16())
        above, below, x = _words(upper), _words(lower), _words(inputs)
        for at in tl.static_range(0, 4, 2):
            sums = tl.inline_asm_elementwise(
                ASSEMBLY,
                "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
                (above[at], below[at], above[at + 1], below[at + 1], x[at], x[at + 1]) + sums,  # noqa: RUF005
                (tl.float32, tl.float32, tl.float32, tl.float32),
                False,
                1,
            )
    return sums


@triton.constexpr_function
def _sum_assembly(warps: int) -> str:
    """`tl.sum` would lay the warps' sums out so that all lanes meet in one bank, which doubles a product's time."""
    terms = (
        f"ld.shared.v4.f32 {{a, b, c, d}}, [place + {512 * warp}];"
        "add.f32 $0, $0, a; add.f32 $1, $1, b; add.f32 $2, $2, c; add.f32 $3, $3, d;"
        for warp in range(warps)
    )
    return f"""{{
        .shared .align 16 .f32 sums[{128 * warps}];
        .reg .u32 start, place, lane;
        .reg .f32 a, b, c, d;
        .reg .pred adds;
        mov.u32 start, sums;
        mad.lo.u32 place, $8, 16, start;
        st.shared.v4.f32 [place], {{$4, $5, $6, $7}};
        bar.sync 0;
        mov.f32 $0, 0.0; mov.f32 $1, 0.0; mov.f32 $2, 0.0; mov.f32 $3, 0.0;
        setp.ne.u32 adds, $9, 0;
        @!adds bra DONE;
        and.b32 lane, $8, 31;
        mad.lo.u32 place, lane, 16, start;
        {" ".join(terms)}
        DONE:
    }}"""


@triton.jit
def _sum_of_warps(sums: tl.tuple, thread: tl.tensor, adds: tl.tensor) -> tl.tuple:
    """In the one warp that `adds`. The others get zeros."""
    WARPS: tl.constexpr = thread.shape[0] // 32
    if INTERPRETED:
        totals: tl.tuple = ()
        for at in tl.static_range(4):
            total = tl.sum(tl.reshape(sums[at], (WARPS, 32)), axis=0, keep_dims=True)
            totals += (tl.where(adds, tl.reshape(tl.broadcast_to(total, (WARPS, 32)), thread.shape), 0.0),)
    else:
        ASSEMBLY: tl.constexpr = _sum_assembly(WARPS)
        operands = sums[0], sums[1], sums[2], sums[3], thread, adds.to(tl.int32)
        totals = tl.inline_asm_elementwise(
            ASSEMBLY,
            "=&f,=&f,=&f,=&f,f,f,f,f,r,r",
            operands,
            (tl.float32, tl.float32, tl.float32, tl.float32),
            False,
            1,
        )
    return totals


@triton.jit
def _output_of(tile: tl.tensor, half: tl.tensor, g: tl.tensor, TILES: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """With an activation, a lane's upper row is a gate's, and its lower the matching up projection's."""
    return (tl.program_id(0) * TILES + tile) * (8 if GATED else 16) + half * (0 if GATED else 8) + g


@triton.jit
def _row_of(
    tile: tl.tensor, half: tl.tensor, g: tl.tensor, outputs: tl.tensor, TILES: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    row = tl.minimum(_output_of(tile, half, g, TILES, GATED), outputs - 1)
    return (row + half * outputs if GATED else row).to(tl.int64)


@Launcher
@triton.jit(
    do_not_specialize=["tokens", "outputs", "columns", "out_stride"],
    do_not_specialize_on_alignment=["scales", "bias", "out"],
)
def _thin_gemm(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    out_stride: tl.tensor,
    LAYOUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILES: tl.constexpr,
    WARPS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    GATED: tl.constexpr = ACTIVATION is not None
    columns = columns // 32 * 32  # tells the compiler that rows are aligned
    thread = tl.arange(0, WARPS * 32)
    warp, g, t, zero = thread // 32, thread % 32 // 4, thread % 4, tl.zeros((WARPS * 32,), tl.float32)
    biases: tl.tuple = ()
    for half in tl.static_range(2):  # warp w will finish tile w
        row = _row_of(tl.minimum(warp, TILES - 1), half, g, outputs, TILES, GATED)
        biases += (zero if bias is None else tl.load(bias + row).to(tl.float32),)
    take_turn(EARLY)

    sums = ((zero, zero, zero, zero),) * TILES
    for start in range(0, columns, WARPS * 128):
        first = start + warp * 128
        inputs: tl.tuple = ()
        grown: tl.tuple = ()
        for part in tl.static_range(4):
            column = (first + t * 32 + part * 8)[:, None] + tl.arange(0, 8)[None, :]
            wanted = (g < tokens)[:, None] & (column < columns)
            inputs += (tl.load(x + g[:, None] * columns + column, mask=wanted, other=0.0),)
        for tile in tl.static_range(TILES):
            upper_row = _row_of(tile, 0, g, outputs, TILES, GATED)
            lower_row = _row_of(tile, 1, g, outputs, TILES, GATED)
            upper = thread_weights(values, scales, upper_row, first, t, columns, LAYOUT, DTYPE)
            lower = thread_weights(values, scales, lower_row, first, t, columns, LAYOUT, DTYPE)
            own_sums = sums[tile]
            for part in tl.static_range(4):
                own_sums = _multiply(upper[part], lower[part], inputs[part], own_sums)
            grown += (own_sums,)
        sums = grown

    totals = zero, zero, zero, zero
    for tile in tl.static_range(TILES):
        a, b, c, d = _sum_of_warps(sums[tile], thread, warp == tile)
        totals = totals[0] + a, totals[1] + b, totals[2] + c, totals[3] + d
    for odd in tl.static_range(2):
        results = totals[odd] + biases[0], totals[2 + odd] + biases[1]
        if GATED:  # rounded where separate modules would round
            opened = activate(results[0].to(DTYPE).to(tl.float32), ACTIVATION).to(DTYPE).to(tl.float32)
            results = opened * results[1].to(DTYPE).to(tl.float32), zero
        for half in tl.static_range(1 if GATED else 2):
            token, output = 2 * t + odd, _output_of(warp, half, g, TILES, GATED)
            inside = (warp < TILES) & (token < tokens) & (output < outputs)
            tl.store(out + token * out_stride + output, results[half].to(DTYPE), mask=inside)


def thin_gemm(x: Tensor, matrix: Matrix, activation: str | None, out: Tensor) -> None:
    gpu = describe(x.device)
    tile = thin_tile(matrix, gpu)
    pointers = x, stored_values(matrix, gpu), matrix.scales, matrix.bias, out
    numbers = len(x), out.shape[1], matrix.columns, out.stride(0)
    grid = -(-matrix.rows // (16 * tile.tiles)), 1, 1
    _thin_gemm.early(grid, pointers, numbers, (matrix.layout, activation, *tile), num_warps=tile.warps, num_stages=1)
