"""What the layers see of one step: the rows' buffers, at addresses that never change."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.dispatch import Kernels, Operation
from ...kernels.formats.matrix import Matrix
from ...kernels.reference.linear import linear
from ...kernels.reference.norm import Norm, add_norm, rms_norm

HeadShape = tuple[int, int, int]  # query heads, KV heads, head dim
LayerCache = tuple[
    Tensor, Tensor
]  # what a layer keeps per row: keys and values, or recent inputs and a recurrent state


class Buffers:
    """Scratch tensors, made on first use by the warm-up step and shared by all layers."""

    def __init__(self, rows: int, dtype: torch.dtype, device: torch.device) -> None:
        self.rows, self.dtype, self.device = rows, dtype, device
        self._made: dict[Hashable, Tensor] = {}

    def get(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if key not in self._made:
            # Under ComfyUI's allocator, handing Triton such a tensor aborts the whole server.
            assert self.device.type != "cuda" or not torch.cuda.is_current_stream_capturing(), key
            self._made[key] = make()
        return self._made[key]

    def per_row(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.get(
            (name, shape), lambda: torch.zeros(self.rows, *shape, dtype=dtype or self.dtype, device=self.device)
        )


@dataclass(frozen=True)
class Step:
    """The first `rows` rows of a DecodeState."""

    rows: int
    run: Kernels
    attend: Mapping[HeadShape, Operation]
    buffers: Buffers
    hidden: Tensor  # the residual stream
    normed: Tensor  # the stream through the norm of whatever reads it next
    lengths: Tensor
    positions: Tensor
    tables: Mapping[str, tuple[Tensor, Tensor]]
    caches: Mapping[int, LayerCache]
    per_layer_inputs: Tensor | None

    def buffer(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.buffers.per_row(name, *shape, dtype=dtype)[: self.rows]

    def project(self, x: Tensor, matrix: Matrix, name: str) -> Tensor:
        out = self.buffer(name, matrix.rows)
        self.run(linear, x, matrix, out)
        return out

    def normalise(self, x: Tensor, norm: Norm, name: str) -> Tensor:
        out = self.buffer(name, x.shape[1])
        self.run(rms_norm, x, norm, out)
        return out

    def add(
        self, update: Tensor, next_norm: Norm, update_norm: Norm | None = None, scale: Tensor | None = None
    ) -> None:
        """Add to the residual stream, and normalise it for its next reader."""
        self.run(add_norm, self.hidden, update, update_norm, scale, next_norm, self.normed)
