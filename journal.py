"""What really happened during one run: the raw material of the report."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["vision", "prefill", "decode"]


@dataclass
class Journal:
    notes: list[str] = field(default_factory=list)
    calls: dict[Phase, Counter[str]] = field(
        default_factory=lambda: {"vision": Counter(), "prefill": Counter(), "decode": Counter()}
    )
    designs: defaultdict[Phase, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    drafts: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # by method

    def note(self, *texts: str) -> None:
        """Record fallbacks with their reasons, each once."""
        self.notes.extend(text for text in dict.fromkeys(texts) if text not in self.notes)

    def count(self, phase: Phase, kernel: str, calls: int = 1) -> None:
        self.calls[phase][kernel] += calls
