"""Reads the tensors of one safetensors file, the large ones without a copy."""

import json
import mmap
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...errors import FoveaError

_MAPPED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_LEAST_MAPPED = 1 << 20


class SafetensorsFile:
    """Newly allocated host memory is what makes loading slow, so a large matrix is mapped from the file instead.

    Each has a mapping of its own, which ends with the tensor: one mapping of the file would keep every page that was
    read in this process. Whoever keeps such a tensor must copy it, or the file stays in use.
    """

    def __init__(self, path: Path) -> None:
        try:
            self._checked: Any = safe_open(path, framework="pt", backend="pread")
        except (SafetensorError, OSError) as error:
            raise FoveaError(f"{path} is truncated or damaged ({error}). Delete it and download it again.") from error
        self._file = open(path, "rb")  # noqa: SIM115
        self._start = 8 + int.from_bytes(self._file.read(8), "little")
        self._header = json.loads(self._file.read(self._start - 8))
        self.keys: list[str] = self._checked.keys()

    def get_tensor(self, key: str) -> Tensor:
        entry = self._header[key]
        first, stop = (self._start + offset for offset in entry["data_offsets"])
        dtype = _MAPPED_TYPES.get(entry["dtype"])
        if dtype is None or len(entry["shape"]) < 2 or stop - first < _LEAST_MAPPED or first % dtype.itemsize:
            return self._checked.get_tensor(key)
        lead = first % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(self._file.fileno(), lead + stop - first, offset=first - lead, access=mmap.ACCESS_COPY)
        return torch.frombuffer(pages, dtype=dtype, offset=lead).view(entry["shape"])

    def close(self) -> None:
        self._file.close()
        self._checked.__exit__(None, None, None)
