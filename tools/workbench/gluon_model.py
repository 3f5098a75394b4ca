"""A numpy stand-in for the parts of Gluon that the warp-specialised kernels use. See `warp_schedule.py`."""

import operator
import traceback
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from triton.language import constexpr
from triton.runtime.jit import JITFunction

from .deleted_waits import Place
from .warp_schedule import Barrier, Hazard, Schedule


class Tile(np.ndarray[Any, Any]):
    """A value in registers. Floats of every width are float64, so that a wrong sum stands out from rounding."""

    type = SimpleNamespace(layout=SimpleNamespace(parent=None))

    def to(self, dtype: Any) -> "Tile":
        return self

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __array_wrap__(self, array: Any, *_: Any) -> "Tile":
        return tile(array)  # numpy's own scalars have no `to`


def tile(value: Any) -> Tile:
    return np.asarray(value).view(Tile)


class Pointer:
    dtype = SimpleNamespace(element_ty=float)
    __array_ufunc__ = None

    def __init__(self, memory: Any, offsets: Any) -> None:
        self.memory, self.offsets = memory, np.asarray(offsets)

    def __add__(self, offsets: Any) -> "Pointer":
        return Pointer(self.memory, self.offsets + offsets)

    def __getitem__(self, axes: Any) -> "Pointer":
        return Pointer(self.memory, self.offsets[axes])

    def _reach(self, mask: Any) -> tuple[Any, Any]:
        offsets, mask = np.broadcast_arrays(self.offsets, mask)
        if ((offsets[mask] < 0) | (offsets[mask] >= len(self.memory))).any():
            raise Hazard("an address outside the tensor")
        return offsets, mask

    def load(self, mask: Any = True, other: Any = 0) -> Tile:
        offsets, mask = self._reach(mask)
        result = np.full(offsets.shape, other, self.memory.dtype)
        result[mask] = self.memory[offsets[mask]]
        return tile(result)

    def store(self, value: Any, mask: Any) -> None:
        offsets, mask = self._reach(mask)
        self.memory[offsets[mask]] = value[mask]


def pointer_to(tensor: torch.Tensor) -> Pointer:
    """Into a copy of the whole storage."""
    whole = tensor.new_empty(0).set_(tensor.untyped_storage())
    return Pointer((whole.double() if whole.is_floating_point() else whole).numpy(), tensor.storage_offset())


class Memory:
    """A view of shared or tensor memory."""

    def __init__(self, schedule: Schedule, data: Any) -> None:
        self._schedule, self.data, self.shape = schedule, data, data.shape

    def index(self, index: Any) -> "Memory":
        if not 0 <= index < len(self.data):
            raise Hazard("a slot outside its ring")
        return Memory(self._schedule, self.data[int(index)])

    def reshape(self, shape: list[int]) -> "Memory":
        return Memory(self._schedule, self.data.reshape(shape))

    def slice(self, start: int, length: int, dim: int = -1) -> "Memory":
        return Memory(self._schedule, self.data.swapaxes(dim, -1)[..., start : start + length].swapaxes(dim, -1))

    def permute(self, order: list[int]) -> "Memory":
        return Memory(self._schedule, self.data.transpose(order))

    def load(self, layout: Any) -> Tile:
        self._schedule.pause()
        return tile(self.data.copy())

    def store(self, value: Any) -> None:
        self._schedule.pause()
        self.data[...] = value


class _Layout:
    def __init__(self, *_: Any) -> None:
        """The model has no use for it."""

    @staticmethod
    def get_default_for(*_: Any) -> None:
        return None


class Model:
    """One launch."""

    def __init__(self, seed: int, grid: tuple[int, ...], skipped: Place | None = None) -> None:
        """A wait or an arrival that is called from `skipped`, at any depth, is left out."""
        self._schedule, self._grid, self._skipped = Schedule(seed), grid, skipped
        self._program: tuple[int, ...] = ()
        self._scopes: dict[str, dict[str, Any]] = {}
        self._names = self._stand_ins()

    def launch(self, kernel: JITFunction[Any], *arguments: Any) -> None:
        for program in np.ndindex(*self._grid):
            self._program = program
            self._translated(kernel)(*arguments)

    def _translated(self, value: Any) -> Any:
        if isinstance(value, JITFunction):
            return FunctionType(value.fn.__code__, self._scope(value.fn.__globals__))
        if isinstance(value, ModuleType) and value.__name__.startswith("fovea_vlm."):
            return SimpleNamespace(**self._scope(vars(value)))
        return value.value if isinstance(value, constexpr) else value

    def _scope(self, real: dict[str, Any]) -> dict[str, Any]:
        if real["__name__"] not in self._scopes:
            scope = self._scopes[real["__name__"]] = {}
            scope.update({name: self._names.get(name) or self._translated(value) for name, value in real.items()})
        return self._scopes[real["__name__"]]

    def _stand_ins(self) -> dict[str, Any]:
        def nothing(*_: Any, **__: Any) -> None:
            return None

        gl = SimpleNamespace(
            **{name: getattr(np, name) for name in ("maximum", "minimum", "exp2", "max", "min", "sum")},
            **dict.fromkeys(["SliceLayout", "BlockedLayout"], nothing),
            NVMMASharedLayout=_Layout,
            int64=object,
            float32=float,
            bfloat16=float,
            constexpr=lambda value: value,
            static_range=range,
            where=lambda *arguments: tile(np.where(*arguments)),
            arange=lambda start, stop, layout: tile(np.arange(start, stop)),
            full=lambda shape, value, dtype, layout: tile(np.full(shape, value, dtype)),
            convert_layout=lambda value, *_, **__: value,
            load=Pointer.load,
            store=Pointer.store,
            program_id=lambda axis: tile(self._program[axis]),
            num_programs=lambda axis: tile(self._grid[axis]),
            allocate_shared_memory=self._allocate,
            warp_specialize=lambda roles, *_: self._schedule.run([partial(role, *given) for role, given in roles]),
        )
        mbarrier = SimpleNamespace(
            MBarrierLayout=nothing,
            init=lambda barrier, count: operator.setitem(barrier.data, 0, Barrier(count)),
            wait=self._wait,
            arrive=self._arrive,
            expect=self._arrive,
        )
        return {
            **dict.fromkeys(["gdc_wait", "fence_async_shared", "sync_warps", "TensorMemoryLayout"], nothing),
            "gl": gl,
            "mbarrier": mbarrier,
            "tma": SimpleNamespace(async_copy_global_to_shared=self._copy),
            "warpgroup_mma": self._warpgroup_mma,
            "warpgroup_mma_wait": self._warpgroup_mma_wait,
            "allocate_tensor_memory": self._allocate,
            "tcgen05_mma": self._tcgen05_mma,
        }

    def _allocate(self, dtype: Any, shape: list[int], layout: Any) -> Memory:
        return Memory(self._schedule, np.full(shape, np.nan, dtype))

    def _is_skipped(self) -> bool:
        callers = traceback.walk_stack(None) if self._skipped else ()
        return any((frame.f_code.co_filename, line) == self._skipped for frame, line in callers)

    def _wait(self, barrier: Memory, parity: Any) -> None:
        if not self._is_skipped():
            self._schedule.pause(partial(barrier.data[0].has_opened, int(parity)))

    def _arrive(self, barrier: Memory, expected_bytes: int = 0) -> None:
        if not self._is_skipped():
            self._schedule.pause()
            barrier.data[0].arrive(expected_bytes)

    def _copy(self, source: Any, corner: list[Any], barrier: Memory, slot: Memory) -> None:
        def land() -> None:
            box = source.data[tuple(slice(at, at + size) for at, size in zip(corner, slot.shape, strict=True))]
            slot.data[...] = 0
            slot.data[tuple(map(slice, box.shape))] = box
            barrier.data[0].land(2 * slot.data.size)

        self._schedule.pause()
        slot.data[...] = np.nan
        self._schedule.later(("copy", slot.data.ctypes.data), land)

    def _product(self, a: Any, b: Memory, start: Any, result: Any) -> None:
        def left() -> Any:
            return a.data if isinstance(a, Memory) else a

        def finish() -> None:
            result[...] = left() @ b.data + start + 0 * at_issue

        at_issue = left().sum() + b.data.sum()
        self._schedule.later(("products", self._schedule.role), finish)

    def _warpgroup_mma(self, a: Any, b: Memory, sums: Tile, is_async: bool, use_acc: bool = True) -> Tile:
        result = tile(np.full(sums.shape, np.nan))
        self._product(a, b, sums if use_acc else 0, result)
        return result

    def _warpgroup_mma_wait(self, outstanding: int, deps: list[Tile]) -> Any:
        queue = "products", self._schedule.role
        if not self._is_skipped():
            self._schedule.pause(lambda: self._schedule.in_flight(queue) <= outstanding)
        return deps[0] if len(deps) == 1 else deps

    def _tcgen05_mma(self, a: Memory, b: Memory, sums: Memory, use_acc: Any, mbarriers: list[Memory]) -> None:
        self._schedule.pause()
        self._product(a, b, sums.data if use_acc else 0, sums.data)
        for barrier in mbarriers:
            self._schedule.later(("products", self._schedule.role), barrier.data[0].arrive)


def simulate(kernel: Any, seed: int, skipped: Place | None = None) -> Callable[..., None]:
    """Takes the place of a `Launcher`."""

    def launch(grid: tuple[int, ...], pointers: Any, numbers: Any, constants: Any, **_: Any) -> None:
        given = [_argument(pointer) for pointer in pointers]
        out = next(index for index, name in enumerate(kernel.arg_names) if name == "out")
        given[out].memory[:] = np.nan
        with np.errstate(all="ignore"):
            Model(seed, grid, skipped).launch(kernel, *given, *map(tile, numbers), *constants)
        pointers[out].view(-1).copy_(torch.from_numpy(given[out].memory))

    return launch


def _argument(pointer: Any) -> Any:
    if pointer is None or isinstance(pointer, torch.Tensor):
        return None if pointer is None else pointer_to(pointer)
    return SimpleNamespace(
        data=pointer.base.double().numpy(), block_shape=pointer.block_shape, dtype=float, layout=None
    )
