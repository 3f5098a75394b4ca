"""Shows that the simulator would notice a missing wait or arrival, by leaving out each in turn."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from fovea_vlm.kernels.gluon.fmha import shape

from .attention_cases import error, exact
from .warp_schedule import Hazard

Place = tuple[str, int]  # a file, and a line in it


def handovers(*modules: str) -> list[Place]:
    """Every line that waits or signals, but for those that are there for speed alone."""
    places = []
    for file in (Path(shape.__file__).with_name(f"{name}.py") for name in modules):
        for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
            waits = re.search(r"(mbarrier\.(wait|arrive|expect)|await_tile|warpgroup_mma_wait)\(", line)
            if waits and not line.startswith("def ") and "for speed" not in line:
                places.append((str(file), number))
    return places


def unnoticed(places: Sequence[Place], simulated: Callable[..., Tensor], call: Sequence[Any]) -> list[Place]:
    expected = exact(*call)

    def is_caught(seed: int, place: Place) -> bool:
        try:
            return not error(simulated(seed, *call, skipped=place), expected) < 3e-3
        except Hazard:
            return True

    return [place for place in places if not any(is_caught(seed, place) for seed in range(100))]
