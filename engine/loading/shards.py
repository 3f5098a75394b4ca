"""The tensors of some safetensors files as one collection. A file is open only between a first read and `close`."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from ..hub.model_folders import safetensors_header
from .safetensors_file import SafetensorsFile


class Shards:
    def __init__(self, files: Iterable[Path]) -> None:
        self.metadata: dict[str, str] = {}
        self._entries: dict[str, tuple[Path, dict[str, Any]]] = {}
        self._opened: dict[Path, SafetensorsFile] = {}
        for file in files:
            header = safetensors_header(file)
            self.metadata |= header.pop("__metadata__", None) or {}
            self._entries |= {key: (file, entry) for key, entry in header.items()}
        self.keys = self._entries.keys()

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._entries[key][1]["shape"])

    def count(self, key: str) -> int:
        return math.prod(self.shape(key))

    def dtype(self, key: str) -> str:
        """In safetensors' spelling, such as BF16 or F8_E4M3."""
        return str(self._entries[key][1]["dtype"])

    def read(self, key: str) -> Tensor:
        file = self._entries[key][0]
        if file not in self._opened:
            self._opened[file] = SafetensorsFile(file)
        return self._opened[file].get_tensor(key)

    def close(self) -> None:
        while self._opened:
            self._opened.popitem()[1].close()
