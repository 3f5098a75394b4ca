"""One of several parts of a folder, for processes that know nothing of each other."""

import hashlib
import re
from typing import NamedTuple

from ...errors import FoveaError
from .dataset_files import folded


class Shard(NamedTuple):
    number: int
    total: int

    def holds(self, file: str) -> bool:
        """By the path in the dataset, without extension or case, so that files which share a caption stay together."""
        stem = folded(file[: file.rfind(".")]).encode("utf-8", "surrogatepass")
        return int.from_bytes(hashlib.sha256(stem).digest()[:8], "big") % self.total == self.number


def shard_named(typed: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", typed.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise FoveaError(f"--shard takes I/N with I from 0 to N - 1, such as 0/2 and 1/2, not {typed!r}.")
    return Shard(int(found[1]), int(found[2]))
