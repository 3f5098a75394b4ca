"""Shares a run's time out among its stages without ever making the host wait for the GPU."""

from collections import deque
from time import perf_counter
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device, seconds: dict[str, float]) -> None:
        self._on_gpu, self._seconds = device.type == "cuda", seconds
        self._marks: deque[tuple[str | None, Any]] = deque()

    def switch(self, stage: str | None) -> None:
        """Whatever is launched from now on counts for this stage."""
        if self._marks and self._marks[-1][0] == stage:
            return
        if self._on_gpu:
            self._marks.append((stage, torch.cuda.Event(enable_timing=True)))
            self._marks[-1][1].record()
        else:
            self._marks.append((stage, perf_counter()))
        self._count()

    def stop(self) -> None:
        self.switch(None)
        if self._on_gpu:
            self._marks[-1][1].synchronize()
        self._count()

    def _count(self) -> None:
        while len(self._marks) > 1 and (not self._on_gpu or self._marks[1][1].query()):
            (stage, began), (_, ended) = self._marks.popleft(), self._marks[0]
            if stage:
                self._seconds[stage] += began.elapsed_time(ended) / 1000 if self._on_gpu else ended - began
