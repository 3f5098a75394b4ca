"""Runs kernels on the CPU in Triton's interpreter, mended so that bf16 and fp8 round as they do on a GPU."""

import os
from typing import Any

import numpy as np
import torch

from .worker import Test, in_worker


def interpreted(test: Test) -> Test:
    """Decorates a test whose body imports and launches kernels on CPU tensors."""
    return in_worker(start_interpreter, test)


def start_interpreter() -> None:
    """Call this before Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    np.seterr(all="ignore")  # masked lanes overflow and divide by zero
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, convert, dot, binary, patch_tensor = (
        builder.cast_impl,
        builder.create_fp_to_fp,
        builder.create_dot,
        builder.binary_op,
        interpreter._patch_lang_tensor,
    )

    # The interpreter holds bf16 as uint16, computes on those bits, and truncates instead of rounding.
    def widen(value: Any) -> Any:
        if value.dtype.scalar != tl.bfloat16:
            return value
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast_rounding(self: Any, value: Any, target: Any) -> Any:
        if target.scalar != tl.bfloat16:
            return cast(self, widen(value), target)
        rounded = torch.from_numpy(widen(value).data.astype(np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    # Its own rounding to fp8 loses the carry.
    def to_fp8_rounding(self: Any, value: Any, target: Any, rounding: Any) -> Any:
        if target.scalar != tl.float8e4nv:
            return convert(self, value, target, rounding)
        rounded = torch.from_numpy(widen(value).data.astype(np.float32)).clamp(-448, 448).to(torch.float8_e4m3fn)
        return handle(rounded.view(torch.uint8).numpy(), tl.float8e4nv)

    def binary_widened(self: Any, left: Any, right: Any, operation: Any) -> Any:
        result = binary(self, widen(left), widen(right), operation)
        is_bf16 = left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return cast_rounding(self, result, tl.bfloat16) if is_bf16 else result

    def patch_loop_bounds(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        # Triton 3.6 calls int() on a one-element array, which numpy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    builder.cast_impl, builder.create_fp_to_fp, builder.binary_op = cast_rounding, to_fp8_rounding, binary_widened
    builder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    builder.get_bf16 = lambda self, value: cast_rounding(self, self.get_fp32(value), tl.bfloat16)
    interpreter._patch_lang_tensor = patch_loop_bounds
