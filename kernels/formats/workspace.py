"""The memory in which one model's quantised matmuls work."""

import torch
from torch import Tensor


class Workspace:
    """Buffers that are made on first use and then stay where they are, as CUDA graphs hold their addresses."""

    def __init__(self) -> None:
        self._buffers: dict[str, list[Tensor]] = {}
        self.staging = 0  # bytes for the largest matrix that is fetched from host memory

    def take(self, name: str, count: int, dtype: torch.dtype, device: torch.device, room: int = 0) -> Tensor:
        """`count` values. A new buffer is zeroed, and has at least `room` bytes so that later calls fit in it."""
        made, size = self._buffers.setdefault(name, []), count * dtype.itemsize
        if not made or len(made[-1]) < size or made[-1].device != device:
            # Under ComfyUI's allocator, handing Triton such a tensor aborts the whole server.
            assert device.type != "cuda" or not torch.cuda.is_current_stream_capturing(), name
            with torch.inference_mode(False):
                length = room if size <= room else 1 << (size - 1).bit_length()
                made.append(torch.zeros(length, dtype=torch.uint8, device=device))
        return made[-1][:size].view(dtype)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for made in self._buffers.values() for buffer in made)

    def release(self) -> None:
        """Only once the graphs that used it are gone."""
        self._buffers.clear()
