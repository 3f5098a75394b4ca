"""What guesses the next tokens of one answer. A wrong guess costs time, and never enters the text."""

from collections.abc import Sequence
from typing import Protocol


class Drafter(Protocol):
    """`answer` holds the answer's tokens so far, and only ever grows."""

    method: str  # in the report

    def backlog(self, answer: Sequence[int]) -> int | None:
        """The tokens to read before it can draft after one more, or None if it will have nothing to offer."""

    def catch_up(self, answer: Sequence[int]) -> None:
        """Read the backlog. Unlike `draft`, this does not count as the price of a drafted token."""

    def draft(self, answer: Sequence[int], count: int) -> list[int]:
        """Up to `count` tokens that may follow."""
