"""Which quantised weights stay in host memory, for a model that is larger than VRAM."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

_STACKS = "gate_up_proj", "down_proj"
_SPREAD = 4  # more experts go than must, so that the GPU can keep the most used three quarters of them


@dataclass(frozen=True)
class Offload:
    weights: frozenset[str] = frozenset()
    expert_bytes: int = 0
    layer_bytes: int = 0
    cache_bytes: int = 0  # the least VRAM through which the experts can run
    staging_bytes: int = 0  # likewise for the other layers

    @property
    def nbytes(self) -> int:
        return self.expert_bytes + self.layer_bytes

    @property
    def saved_bytes(self) -> int:
        return self.nbytes - self.cache_bytes - self.staging_bytes


def offload_for(sizes: Mapping[str, int], excess: int, host_room: int) -> Offload | None:
    """`sizes` are of the quantised weights. It saves `excess` bytes of VRAM, and passes `host_room` only if it must."""
    modules = defaultdict[str, list[str]](list)  # whole ones go, as their projections may run as one matrix
    for name in sizes:
        if ".layers." in name:
            modules[name.removesuffix(".weight").rpartition(".")[0]].append(name)
    experts = [own for module, names in modules.items() if {*names} == {*(own := [f"{module}.{s}" for s in _STACKS])}]
    others = [names for names in modules.values() if all(name.endswith(".weight") for name in names)]

    def size(names: list[str]) -> int:
        return sum(sizes[name] for name in names)

    found, kinds = Offload(), set[tuple[int, ...]]()
    for names in experts:  # first, since a token reads few of them
        is_ample = found.nbytes >= _SPREAD * excess or found.nbytes + size(names) > host_room
        if found.saved_bytes >= excess and is_ample:
            break
        kinds.add(tuple(sizes[name] for name in names))
        found = Offload(found.weights.union(names), found.nbytes + size(names), 0, sum(map(sum, kinds)))
    for names in sorted(others, key=size, reverse=True):
        if found.saved_bytes >= excess:
            break
        grown = {"layer_bytes": found.layer_bytes + size(names), "staging_bytes": found.staging_bytes or size(names)}
        found = replace(found, weights=found.weights.union(names), **grown)
    return found if found.saved_bytes >= excess else None
