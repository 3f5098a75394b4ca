"""The VRAM through which experts in host memory run. It holds the most used of all layers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.dispatch import Kernels
from ...kernels.formats.matrix import Matrix
from ...kernels.reference.expert_cache import assign_slots, fetch_experts

Stacks = tuple[Matrix, Matrix]  # a layer's gate-and-up and down projections


def _parts(stacks: Stacks) -> list[Tensor]:
    return [part for stack in stacks for part in (stack.values, stack.scales) if part is not None]


def _as_bytes(parts: Sequence[Tensor]) -> list[Tensor]:
    return [part.flatten(1).view(torch.uint8) for part in parts]


def _by_size(layers: Sequence[Stacks]) -> list[list[Stacks]]:
    """A GGUF's layers may differ in format, and only those of one size can share slots."""
    alike = defaultdict(list)
    for stacks in layers:
        alike[tuple((part.dtype, part.shape) for part in _parts(stacks))].append(stacks)
    return list(alike.values())


def least_bytes(layers: Sequence[Stacks]) -> int:
    """A prompt may choose all of a layer's experts."""
    return sum(part.nbytes for first, *_ in _by_size(layers) for part in _parts(first))


class _Pool:
    def __init__(self, layers: Sequence[Stacks], kernels: Kernels, share: float) -> None:
        """It has room for one layer, and for that share of the others."""
        device, experts = kernels.device, layers[0][0].experts
        count = experts + int(share * experts * (len(layers) - 1))
        held = [part.new_empty(count, *part.shape[1:], device=device) for part in _parts(layers[0])]
        self.held, self.host = _as_bytes(held), [_as_bytes(_parts(stacks)) for stacks in layers]
        for first, host in zip(range(0, count, experts), self.host, strict=False):
            for target, source in zip(self.held, host, strict=True):
                target[first : first + experts].copy_(source[: count - first], non_blocking=True)
        every = torch.arange(len(layers) * experts, dtype=torch.int32, device=device).view(-1, experts)
        self.slots, self.uses = every.where(every < count, -1), torch.zeros_like(every)
        self.moves = every.new_zeros(2, 1 + experts)
        self.stacks = [
            [
                replace(stack, values=values, scales=scales, slots=slots, on_host=False)
                for stack, values, scales in zip(stacks, held[::2], held[1::2], strict=True)
            ]
            for stacks, slots in zip(layers, self.slots, strict=True)
        ]
        # Checked on two experts, since a check copies its arguments.
        sample = every.new_tensor([[1, 1], [0, 0]]), *(part[:2] for part in (*self.host[0], *self.held))
        self.fetch = kernels.choose(fetch_experts, *sample)


class ExpertCache:
    """What it holds sways only the speed: every expert is multiplied as it would be in a model that fits."""

    def __init__(self, layers: Sequence[Stacks], kernels: Kernels, room: int = 0) -> None:
        least, whole = least_bytes(layers), sum(part.nbytes for stacks in layers for part in _parts(stacks))
        self.share = min(max((room - least) / (whole - least), 0), 1) if whole > least else 1
        self._kernels, self._pools = kernels, list[_Pool]()
        self._places: dict[Matrix, tuple[_Pool, int]] = {}
        for alike in _by_size(layers):
            self._pools.append(_Pool(alike, kernels, self.share))
            self._places |= {gate_up: (self._pools[-1], layer) for layer, (gate_up, _) in enumerate(alike)}
        self.nbytes = sum(part.nbytes for pool in self._pools for part in pool.held)

    @property
    def waits_for_host(self) -> bool:
        """The reference implementations do, so no graph can hold them."""
        return bool(self._pools) and "torch" in map(self._kernels.used.get, ("assign_slots", "fetch_experts"))

    def fetched_bytes(self) -> int:
        """Since it was first filled."""
        return sum(int(pool.moves[1, 0]) * sum(part.shape[1] for part in pool.held) for pool in self._pools)

    def fetch(self, gate_up: Matrix, chosen: Tensor) -> list[Matrix]:
        """That layer's two stacks on the device, with all that were chosen."""
        pool, layer = self._places[gate_up]
        self._kernels(assign_slots, chosen, pool.slots, pool.uses, layer, pool.moves)
        pool.fetch(pool.moves, *pool.host[layer], *pool.held)
        return pool.stacks[layer]
