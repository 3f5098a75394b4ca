"""The rings of K and V tiles in shared memory, and the warp that fills them by TMA.

Tile i lies in slot i % stages. A slot's `full` barrier opens when its bytes have landed, and its `free` barrier when
every reader is done with it. Each opens once a lap, so a wait names the lap's parity.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


class Ring(NamedTuple):
    slots: gl.shared_memory_descriptor  # (stages, 1, 1, keys, dim)
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def new_ring(source: tma.tensor_descriptor, READERS: gl.constexpr, S: gl.constexpr) -> Ring:
    slots = gl.allocate_shared_memory(source.dtype, [S.stages, 1, 1, S.keys, S.dim], source.layout)
    return Ring(slots, new_barriers(S.stages, 1), new_barriers(S.stages, READERS))


@gluon.jit
def await_tile(ring: Ring, index: gl.tensor, S: gl.constexpr) -> None:
    mbarrier.wait(ring.full.index(index % S.stages), index // S.stages & 1)


@gluon.jit
def tile(ring: Ring, index: gl.tensor, S: gl.constexpr) -> gl.shared_memory_descriptor:
    return ring.slots.index(index % S.stages).reshape([S.keys, S.dim])


@gluon.jit
def free_barrier(ring: Ring, index: gl.tensor, S: gl.constexpr) -> gl.shared_memory_descriptor:
    return ring.free.index(index % S.stages)


@gluon.jit
def _fill(ring: Ring, source: tma.tensor_descriptor, block: gl.tuple, index: gl.tensor, S: gl.constexpr) -> None:
    slot = index % S.stages
    # A new barrier counts as having opened for lap -1, so the first lap does not wait.
    mbarrier.wait(ring.free.index(slot), (index // S.stages & 1) ^ 1)
    mbarrier.expect(ring.full.index(slot), 2 * S.keys * S.dim)
    corner = [block.batch, block.kv_head, block.begin + index * S.keys, 0]
    tma.async_copy_global_to_shared(source, corner, ring.full.index(slot), ring.slots.index(slot))


@gluon.jit
def load(
    k: tma.tensor_descriptor, v: tma.tensor_descriptor, keys: Ring, values: Ring, block: gl.tuple, S: gl.constexpr
) -> None:
    """The loader's role."""
    for index in range(block.tiles):
        _fill(keys, k, block, index, S)
        _fill(values, v, block, index, S)
