"""A fault that only a race checker can find: the right result, by luck of timing."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fovea_vlm.kernels.gluon.fmha.rings import Ring


@gluon.jit
def sleep_until_tile(ring: Ring, index: gl.tensor, S: gl.constexpr) -> None:
    """In place of `await_tile`. With no wait at all, a read may come before the copy and pass unseen."""
    for _ in range(50):
        gl.inline_asm_elementwise("nanosleep.u32 1000000; mov.u32 $0, 0;", "=r", [], gl.int32, False, 1)
