"""One run's decode state serves the next, since capturing its graphs again takes as long as twenty tokens."""

from typing import NamedTuple

from ...patches.attention.priority import SPLIT_KV
from ..decoder.kv_cache import row_bytes
from ..decoder.layers import Decoder
from ..decoder.lookahead import Lookahead
from ..decoder.sampler import Sampler
from ..decoder.state import DecodeState
from ..loading.weights import Weights
from . import prefixes, sizing

KEPT_BYTES = 768 * 2**20  # a larger state is given back after its run
_ROOMY_CACHE_BYTES = 512 * 2**20  # with a step's buffers, a larger one would not be kept
_MOST_ROOMY_SLOTS = 3072  # the next size has a variant of the kernel that is slower on few tokens


class Demand(NamedTuple):
    """What a run needs of its state."""

    backends: tuple[str, ...]  # of the answers' attention
    rows: int
    capacity: int
    tokens: int  # of prompts in one step

    def allows(self, capacity: int, weights: Weights) -> bool:
        """A seed must not depend on earlier runs, and only the split-KV kernel sums alike in a cache of any size."""
        sums_alike = set(self.backends) == {SPLIT_KV} and not weights.kernels.problems
        may_exceed = sums_alike and self.rows == 1 and not weights.host_weights  # experts have more use for the room
        return capacity == self.capacity or (may_exceed and self.capacity < capacity <= _MOST_ROOMY_SLOTS)

    @property
    def roomy_capacity(self) -> int:
        """A power of two, or halfway to the next, so that a growing conversation seldom needs a new state."""
        stride = 1 << (self.capacity - 1).bit_length() - 2
        return -(-self.capacity // stride) * stride

    def capacity_to_make(self, weights: Weights, decoder: Decoder) -> int:
        if self.roomy_capacity == self.capacity or not self.allows(self.roomy_capacity, weights):
            return self.capacity
        cache = row_bytes(decoder, self.roomy_capacity)
        beside = cache + sizing.step_bytes(weights, self.tokens) + prefixes.CACHE_BYTES
        has_room = cache <= _ROOMY_CACHE_BYTES and sizing.spare_bytes(weights, beside) > 0
        return self.roomy_capacity if has_room else self.capacity


class KeptState(NamedTuple):
    backends: tuple[str, ...]
    state: DecodeState
    sampler: Sampler
    lookahead: Lookahead | None

    def meets(self, demand: Demand, weights: Weights) -> bool:
        state = self.state
        if (self.backends, state.rows) != (demand.backends, demand.rows) or state.tokens < demand.tokens + demand.rows:
            return False
        if not demand.allows(state.capacity, weights):
            return False
        is_near = state.capacity <= demand.roomy_capacity
        return is_near or sizing.spare_bytes(weights, sizing.step_bytes(weights, demand.tokens)) > 0
