"""The INT8 form of Q and K, which the kernel that writes it and the kernel that reads it share."""

import triton
import triton.language as tl


@triton.jit
def quantise_rows(main: tl.tensor, tail: tl.tensor | None) -> tuple[tl.tensor, tl.tensor | None, tl.tensor]:
    """Float32 rows, in one or two parts, as INT8 with a positive step for each row."""
    size = tl.max(tl.abs(main), 1)
    spoilt = tl.sum(main * 0, 1)  # a maximum ignores NaN, and a NaN must reach the answer
    if tail is not None:
        size = tl.maximum(size, tl.max(tl.abs(tail), 1))
        spoilt += tl.sum(tail * 0, 1)
    step = tl.maximum(size, 1e-12) / 127
    inverse = (1 / step)[:, None]
    main = tl.floor(main * inverse + 0.5).to(tl.int8)
    tail = main if tail is None else tl.floor(tail * inverse + 0.5).to(tl.int8)
    return main, tail, step + spoilt


@triton.jit
def steps_length(key_count: tl.tensor) -> tl.tensor:
    """The room for one head's key steps: aligned, and long enough for the widest tile to run over the end."""
    return key_count // 16 * 16 + 144
