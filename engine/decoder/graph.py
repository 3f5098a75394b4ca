"""CUDA graph capture that is safe inside ComfyUI."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from ...garbage import collector_paused

Replay = Callable[[], None]
Work = Callable[[Callable[[], None]], None]  # it is given what splits its graph

_GRAPHS_BETWEEN_SWEEPS = 256
_unswept = 0


def _sweep(made: int) -> None:
    """torch keeps 47 KiB of host memory for each graph that is gone, until its store of pinned memory is emptied."""
    global _unswept
    _unswept += made
    if _unswept >= _GRAPHS_BETWEEN_SWEEPS:
        _unswept = 0
        torch._C._host_emptyCache()


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    # One for the process: cuBLAS keeps a workspace for every stream that it has seen.
    return torch.cuda.Stream(device)


@contextmanager
def _aside() -> Iterator[None]:
    stream = _side_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with collector_paused(), torch.cuda.stream(stream):  # destroying some older graph would break the capture
            yield
    finally:
        torch.cuda.current_stream().wait_stream(stream)


def captured_pieces(work: Work, rehearsal: Callable[[], None]) -> list[Replay]:
    """Record `work(split)` without running it. Each call of `split` ends one graph and begins the next.

    `rehearsal` does like work that changes nothing, so that libraries set themselves up on the capturing stream.
    `torch.cuda.graph` would collect garbage and empty the allocator first, which takes longer than a short answer.
    """
    graphs: list[torch.cuda.CUDAGraph] = []

    def begin() -> None:
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin(capture_error_mode="thread_local")  # other threads of the host keep using the GPU

    def split() -> None:
        graphs[-1].capture_end()
        begin()

    with _aside():
        rehearsal()
        begin()
        try:
            work(split)
        finally:
            graphs[-1].capture_end()
    _sweep(len(graphs))
    return [graph.replay for graph in graphs]


def checked_pieces(work: Work, reset: Callable[[], object], result: torch.Tensor) -> list[Replay]:
    """As `captured_pieces`, once a replay has left the same `result` as the plain work. `reset` restores its inputs."""
    expected = torch.empty_like(result)

    def rehearsal() -> None:
        work(lambda: None)
        expected.copy_(result)

    reset()
    pieces = captured_pieces(work, rehearsal)
    result.zero_()
    reset()
    for piece in pieces:
        piece()
    found, wanted = (each.nan_to_num(0, 0, 0) for each in (result, expected))
    error, size = (torch.linalg.vector_norm(each, dtype=torch.float32) for each in (found.sub_(wanted), wanted))
    if not error <= 0.01 * size:
        raise RuntimeError("its first replay differed from the plain step")
    return pieces


def captured(work: Callable[[], None]) -> Replay:
    """Run the work once, record it, and return what replays it."""
    (replay,) = captured_pieces(lambda _: work(), work)
    return replay
