"""Makes Triton look uninstalled, as it is on most Windows machines."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fovea_vlm.kernels.profiles.gpu import triton_problem


@contextmanager
def triton_hidden() -> Iterator[None]:
    """Holds for models loaded inside the block. Any import of the pack's Triton kernels then fails."""
    ours = [name for name in sys.modules if name.startswith("fovea_vlm.kernels.triton.")]
    taken = {name: sys.modules.pop(name) for name in ("triton", *ours) if name in sys.modules}
    sys.modules["triton"] = None  # type: ignore[assignment]
    triton_problem.cache_clear()
    try:
        yield
    finally:
        del sys.modules["triton"]
        sys.modules.update(taken)
        triton_problem.cache_clear()
