"""Makes a large GPU a small one, for every process, by really holding the rest of its memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_PIECE = 32 << 20  # what the allocator takes from the driver at a time


@contextmanager
def all_but(free_bytes: int) -> Iterator[None]:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    size = (torch.cuda.mem_get_info()[0] - free_bytes) // _PIECE * _PIECE
    ballast = torch.empty(size, dtype=torch.uint8, device="cuda")
    try:
        torch.cuda.synchronize()
        assert torch.cuda.mem_get_info()[0] <= free_bytes + 2 * _PIECE, "another process has let go of memory"
        yield
    finally:
        del ballast
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
