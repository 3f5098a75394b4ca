"""Gives the cache of experts whatever VRAM a run leaves free, and keeps it filled from one run to the next."""

from ..decoder.expert_cache import ExpertCache, least_bytes
from ..decoder.layers import Decoder
from ..loading.weights import Weights
from . import sizing
from .prefixes import CACHE_BYTES

_WORTH_REFILLING = 2**30


class ExpertRoom:
    def __init__(self) -> None:
        self._cache: ExpertCache | None = None

    def yielded_bytes(self, decoder: Decoder) -> int:
        """What the smallest cache would free. Negative before there is any."""
        return (self._cache.nbytes if self._cache else 0) - least_bytes(decoder.host_experts)

    def cache(self, weights: Weights, decoder: Decoder, beside: int | None) -> ExpertCache:
        """One that leaves so many bytes free, or with None the smallest."""
        if beside is None or not decoder.host_experts:
            return ExpertCache(decoder.host_experts, weights.kernels)
        if self._cache:
            spare, share = sizing.spare_bytes(weights, beside), self._cache.share
            if (spare >= 0 or share == 0) and (spare <= CACHE_BYTES + _WORTH_REFILLING or share == 1):
                return self._cache
            self.clear()
            sizing.release_memory(weights.device)
        room = sizing.spare_bytes(weights, beside + CACHE_BYTES)
        self._cache = ExpertCache(decoder.host_experts, weights.kernels, room)
        return self._cache

    def clear(self) -> None:
        self._cache = None
