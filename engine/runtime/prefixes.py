"""The KV cache of prompts' beginnings, kept so that they need not be computed again."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from ..decoder.kv_cache import KvCache, Snapshot

CACHE_BYTES = 384 * 2**20  # on the model's device


class PrefixCache:
    """An entry is one chunk, and is of use only after all the chunks before it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Snapshot, int]] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(size for _, size in self._entries.values())

    def restore(self, chain: Sequence[Hashable], cache: KvCache, row: int) -> int:
        """Put the longest known beginning into a row, and say how many tokens it has."""
        known = self._known(chain)
        if known:
            cache.restore(row, [snapshot for snapshot, _ in known])
        return known[-1][0].stop if known else 0

    def keep(self, chain: Sequence[Hashable], cache: KvCache, row: int, start: int, stop: int, room: int) -> None:
        """The chunk that was just computed, which is the last of `chain`."""
        known, size, room = self._known(chain), cache.snapshot_bytes(stop - start), min(room, CACHE_BYTES)
        if len(known) != len(chain) - 1 or size + sum(each for _, each in known) > room:
            return
        while self.nbytes + size > room:
            self._entries.popitem(last=False)
        self._entries[chain[-1]] = cache.snapshot(row, start, stop), size
        self._known(chain)

    def clear(self) -> None:
        self._entries.clear()

    def _known(self, chain: Sequence[Hashable]) -> list[tuple[Snapshot, int]]:
        count = next((index for index, key in enumerate(chain) if key not in self._entries), len(chain))
        for key in reversed(chain[:count]):  # so that no chunk is dropped before those that follow it
            self._entries.move_to_end(key)
        return [self._entries[key] for key in chain[:count]]
