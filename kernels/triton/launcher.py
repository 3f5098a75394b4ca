"""Launches a kernel in less host time than Triton's own call, which works out the variant anew each time."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..profiles.gpu import Gpu, describe

_CURRENT_DEVICE = -1
_NO_HOOKS = None, None, None  # they serve only Triton's own profiler


@triton.jit
def take_turn(EARLY: tl.constexpr) -> None:
    """In a kernel that is launched early: wait for the one before, and let the next be launched."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def take_short_turn(EARLY: tl.constexpr) -> None:
    """For a kernel that is over before the next could start. That one fetches its weights while this one waits."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


def early_launch(gpu: Gpu) -> dict[str, bool]:
    """What `Launcher.early` adds to a launch. Until `take_turn`, the kernel may only read weights."""
    return {"EARLY": True, "launch_pdl": True} if gpu.sm >= 90 else {"EARLY": False}


class Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Triton's checks take longer than the launch. The caller sees to it that every row starts on 16 bytes."""

    @property
    def device(self) -> torch.device:
        return self.base.device


class Launcher:
    """For a kernel that takes its pointers, then numbers that it does not specialise on, then its constants."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._variants: dict[Hashable, Any] = {}

    def early(
        self,
        grid: tuple[int, int, int],
        pointers: Sequence[Any],
        numbers: Sequence[float],
        constants: tuple[Hashable, ...],
        **options: Hashable,
    ) -> None:
        """For a kernel whose last constant is `take_turn`'s. From Hopper on, this closes the gap between kernels."""
        if describe(pointers[0].device).sm >= 90:
            self(grid, pointers, numbers, (*constants, True), **options, launch_pdl=True)
        else:
            self(grid, pointers, numbers, (*constants, False), **options)

    def __call__(
        self,
        grid: tuple[int, int, int],
        pointers: Sequence[Any],
        numbers: Sequence[float],
        constants: tuple[Hashable, ...],
        **options: Hashable,
    ) -> None:
        """Each pointer is a tensor, None, or a descriptor whose block shape follows from the constants."""
        key: list[Hashable] = [constants, *options.values()]
        addresses = []
        for pointer in pointers:
            if isinstance(pointer, Tensor):
                address = pointer.data_ptr()
                key += pointer.dtype, pointer.get_device(), address % 16 == 0
                addresses.append(address)
            else:
                key.append(pointer and pointer.base.dtype)
                addresses.append(pointer)
        variant = self._variants.get(tuple(key))
        if variant is not None:
            place = *grid, torch._C._cuda_getCurrentRawStream(_CURRENT_DEVICE)
            variant.run(*place, variant.function, variant.packed_metadata, *_NO_HOOKS, *addresses, *numbers, *constants)
            return
        variant = self._kernel[grid](*pointers, *numbers, *constants, **options)
        # On AMD the variant also depends on the size of each tensor's storage.
        if not torch.version.hip:
            self._variants[tuple(key)] = variant
