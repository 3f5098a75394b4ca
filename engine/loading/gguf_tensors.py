"""The tensors of a GGUF model and its mmproj. Quantised blocks go to the kernels as they are."""

import math
import mmap
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import gguf
import torch
from torch import Tensor

from ...errors import FoveaError
from ...kernels.formats.gguf_blocks import GGUF_TYPES, from_gguf
from ...kernels.formats.matrix import Matrix
from ...kernels.formats.packing import pack, packed_bytes
from ..families.blueprint import Entry
from ..hub.gguf_header import Header, Place, parts_of, read_header
from .source import Quantised, Stored

DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_BLOCKS = {int(kind): (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
_UNPACKED_AT_ONCE = 1 << 22


def read_whole(path: Path) -> Header:
    """The header of a file with the tensors of all its parts, once each is known to lie within its part."""
    files = [path.with_name(name) for name in parts_of(path.name)]
    if absent := [file.name for file in files if not file.is_file()]:
        raise FoveaError(
            f"{path} is one of {len(files)} parts, and {absent[0]} is missing. Put them all in one folder."
        )
    headers = [read_header(file) for file in files]
    if (count := headers[0].metadata.get("split.count") or 1) != len(files):
        raise FoveaError(
            f"{path} is one of {count} parts. Give each its original name, ending in -0000N-of-0000M.gguf."
        )
    tensors = {key: place for header in headers for key, place in header.tensors.items()}
    lengths = {file: file.stat().st_size for file in files}
    for key, place in tensors.items():
        if place.type not in _BLOCKS:
            raise FoveaError(
                f"{key} in {path} is quantised as type {place.type}, which is not one of llama.cpp's that the gguf "
                "package knows. Choose another quantisation, such as Q4_K_M."
            )
        whole_blocks = min(place.shape, default=0) > 0 and place.shape[-1] % _BLOCKS[place.type][1] == 0
        if not whole_blocks or place.start + stored_bytes(place) > lengths[place.file]:
            raise FoveaError(f"{place.file} is truncated or damaged at {key}. Delete it and download it again.")
    return Header(headers[0].metadata, tensors)


def type_name(place: Place) -> str:
    return _BLOCKS[place.type][0]


def stored_bytes(place: Place) -> int:
    _, weights, size = _BLOCKS[place.type]
    return math.prod(place.shape) // weights * size


class GgufTensors:
    def __init__(self, places: dict[str, Place]) -> None:
        self._places = places

    def read(self, key: str) -> Tensor:
        """In its own type if that is a float's, and otherwise in float32."""
        place = self._places[key]
        blocks = _blocks(place)
        if dtype := DENSE.get(type_name(place)):
            return blocks.view(dtype)
        rows = blocks.view(-1, blocks.shape[-1])
        out = torch.empty(len(rows), place.shape[-1])
        step = max(_UNPACKED_AT_ONCE // place.shape[-1], 1)
        try:
            for start in range(0, len(rows), step):
                values = gguf.dequantize(rows[start : start + step].numpy(), gguf.GGMLQuantizationType(place.type))
                out[start : start + step] = torch.from_numpy(values)
        except NotImplementedError as error:
            raise FoveaError(
                f"{key} in {place.file} is quantised as {type_name(place)}, which the gguf package cannot unpack. "
                "Choose another quantisation, such as Q4_K_M."
            ) from error
        return out.view(place.shape)

    def lazy(self, entry: Entry, shape: torch.Size) -> Stored | Quantised:
        if not self._is_quantised(entry):
            return Stored(lambda _: self._dense(entry).reshape(shape), "")
        if bits := self.converted_to(entry):
            exact = partial(self._dense, entry)
            return Quantised(lambda device: pack(exact(), bits, device), packed_bytes(shape, bits), exact)
        row_bytes = _row_bytes(type_name(self._places[entry.keys[0]]), shape[-1])
        return Quantised(partial(self._matrix, entry), shape[:-1].numel() * row_bytes)

    def types(self, entry: Entry) -> set[str]:
        return {type_name(self._places[key]) for key in entry.keys}

    def converted_to(self, entry: Entry) -> int | None:
        """The bits of the integers that it is rounded to, if the kernels cannot read it as it is."""
        types = self.types(entry)
        if not self._is_quantised(entry) or (len(types) == 1 and types <= GGUF_TYPES.keys()):
            return None
        bits = 8 * sum(stored_bytes(self._places[key]) for key in entry.keys) / math.prod(entry.shape)
        return 4 if bits < 4 else 8

    def _is_quantised(self, entry: Entry) -> bool:
        return len(entry.shape) in (2, 3) and entry.undo is None and not self.types(entry) <= DENSE.keys()

    def _dense(self, entry: Entry) -> Tensor:
        if not entry.keys:
            return torch.zeros(entry.shape)
        tensor = _arranged(entry, self.read)
        if entry.columns is not None:
            tensor = tensor[:, entry.columns]
        return entry.undo(tensor.float()).contiguous() if entry.undo else tensor

    def _matrix(self, entry: Entry, device: torch.device) -> Matrix:
        (kind,) = self.types(entry)
        matrix = from_gguf(_arranged(entry, lambda key: _blocks(self._places[key])), kind, device)
        return matrix if entry.columns is None else matrix.with_columns(entry.columns)


def _arranged(entry: Entry, read: Callable[[str], Tensor]) -> Tensor:
    """No block spans two rows, so rows are joined and moved in the same way, packed or not."""
    first, *others = map(read, entry.keys)
    joined = torch.cat((first, *others), dim=max(first.ndim - 2, 0)) if others else first
    return joined if entry.rows is None else joined[entry.rows]


def _blocks(place: Place) -> Tensor:
    """(..., rows, bytes of a row), mapped from the file for as long as the tensor lives."""
    lead, size = place.start % mmap.ALLOCATIONGRANULARITY, stored_bytes(place)
    with open(place.file, "rb") as file:
        pages = mmap.mmap(file.fileno(), lead + size, offset=place.start - lead, access=mmap.ACCESS_COPY)
    blocks = torch.frombuffer(pages, dtype=torch.uint8, offset=lead).view(*place.shape[:-1], -1)
    return blocks if size > 1 << 20 else blocks.clone()  # each mapping holds a file descriptor


@cache
def _row_bytes(kind: str, columns: int) -> int:
    weights, size, _ = GGUF_TYPES[kind]
    return from_gguf(torch.zeros(1, columns // weights * size, dtype=torch.uint8), kind, torch.device("cpu")).nbytes
