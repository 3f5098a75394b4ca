"""Reads what a GGUF file says of itself. `gguf.GGUFReader` takes half a minute over a vocabulary, and has no limits."""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ...errors import FoveaError

ARCHITECTURE = "general.architecture"
MMPROJ = "clip"  # the architecture of every mmproj
PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TEXT, _LIST = 8, 9
# Each is several times what any release has.
_MOST_BYTES, _MOST_KEYS, _MOST_TENSORS, _MOST_ITEMS, _MOST_AXES = 64 << 20, 1 << 12, 1 << 16, 1 << 21, 5
_OVERRUN = "its header runs past its end"


class Place(NamedTuple):
    file: Path
    start: int
    shape: tuple[int, ...]  # in torch's order
    type: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Place]


def read_header(path: Path) -> Header:
    with _opened(path) as read:
        metadata = dict(read.pairs())
        listed = [read.tensor() for _ in range(read.tensors)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError("its alignment is not a count of bytes")
        data = -(-read.file.tell() // alignment) * alignment
        return Header(metadata, {name: Place(path, data + start, shape, kind) for name, shape, kind, start in listed})


def architecture_of(path: Path) -> str:
    """From the first few bytes, where llama.cpp writes it."""
    with _opened(path) as read:
        return next((str(value) for key, value in read.pairs() if key == ARCHITECTURE), "")


def parts_of(name: str) -> list[str]:
    """The names of all the parts of a split file, or else the name itself."""
    if not (found := PART.search(name)):
        return [name]
    return [PART.sub(f"-{number:05}-of-{found[2]}", name) for number in range(1, max(int(found[2]), 1) + 1)]


@contextmanager
def _opened(path: Path) -> Iterator["_Reader"]:
    try:
        with open(path, "rb") as file:
            yield _Reader(file)
    except OSError as error:
        raise FoveaError(f"{path} cannot be read ({error.strerror}).") from error
    except ValueError as error:
        raise FoveaError(f"{path} is truncated or damaged: {error}. Delete it and download it again.") from error


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.left = min(os.fstat(file.fileno()).st_size, _MOST_BYTES)
        if self._take(4) != b"GGUF":
            raise ValueError("it does not begin as a GGUF file does")
        if (version := self._count(4)) not in (2, 3):
            raise ValueError(f"it claims version {version} of GGUF, and Fovea reads 2 and 3")
        self.tensors, self.keys = self._count(8, _MOST_TENSORS), self._count(8, _MOST_KEYS)

    def pairs(self) -> Iterator[tuple[str, Any]]:
        for _ in range(self.keys):
            key, kind = self._text(), self._count(4)
            if kind == _LIST:
                yield key, self._values(self._count(4), self._count(8, _MOST_ITEMS))
            else:
                yield key, self._values(kind, 1)[0]

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self._text()
        shape = [self._count(8, 1 << 31) for _ in range(self._count(4, _MOST_AXES))]
        return name, tuple(reversed(shape)), self._count(4), self._count(8)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _TEXT:
            return self._texts(count)
        if kind not in _NUMBERS:
            raise ValueError(f"its header has a value of the unknown type {kind}")
        layout = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def _text(self) -> str:
        return self._texts(1)[0]

    def _texts(self, count: int) -> list[str]:
        """A vocabulary and its merges are half a million texts, so the loop calls nothing of ours."""
        read, from_bytes, left, texts = self.file.read, int.from_bytes, self.left, []
        for _ in range(count):
            size = from_bytes(read(8), "little")
            left -= 8 + size
            if left < 0:
                raise ValueError(_OVERRUN)
            texts.append(read(size).decode("utf-8", "replace"))
        self.left = left
        return texts

    def _count(self, size: int, most: int = 1 << 64) -> int:
        count = int.from_bytes(self._take(size), "little")
        if count > most:
            raise ValueError(f"its header claims a count of {count:,}")
        return count

    def _take(self, size: int) -> bytes:
        self.left -= size
        if self.left < 0:
            raise ValueError(_OVERRUN)
        return self.file.read(size)
