"""The kernel's entry: it finds the program's block, and starts the roles for the chip."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from ...triton.launcher import Launcher
from . import blackwell, hopper
from .rows import NOT_SPECIALISED, Call, find_block


@Launcher
@gluon.jit(do_not_specialize=NOT_SPECIALISED, do_not_specialize_on_alignment=["spans", "open_keys", "sinks"])
def fmha(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    out: gl.tensor,
    spans: gl.tensor,
    open_keys: gl.tensor | None,
    sinks: gl.tensor | None,
    q_batch: gl.tensor,
    q_head: gl.tensor,
    q_row: gl.tensor,
    query_count: gl.tensor,
    key_count: gl.tensor,
    band_first: gl.tensor,
    band_stop: gl.tensor,
    has_spans: gl.tensor,
    scale: gl.tensor,
    S: gl.constexpr,
) -> None:
    call = Call(
        q,
        out,
        spans,
        open_keys,
        sinks,
        q_batch,
        q_head,
        q_row,
        query_count,
        key_count,
        band_first,
        band_stop,
        has_spans,
        scale,
    )
    gdc_wait()  # it is launched while the kernel before it still runs
    block = find_block(call, S)
    if S.tensor_memory:
        blackwell.run_roles(call, block, k, v, S)
    else:
        hopper.run_roles(call, block, k, v, S)
