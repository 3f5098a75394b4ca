"""What the parts of the `fovea` command share: how a flag is declared, and the status line."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .printable import printable


def flag(group: argparse._ActionsContainer, name: str, default: Any, text: str, **options: Any) -> None:
    text += f" (default: {default})" if default != "" else ""
    group.add_argument("--" + name.replace("_", "-"), type=type(default), default=default, help=text, **options)


def choice(group: argparse._ActionsContainer, name: str, choices: Sequence[str], text: str) -> None:
    flag(group, name, choices[0], text, choices=choices)


def lines_flag(group: argparse._ActionsContainer, name: str, text: str) -> None:
    """For an input that takes one phrase a line, which a shell makes hard to type."""
    text += "; repeat the flag for more"
    group.add_argument("--" + name.replace("_", "-"), action=_Lines, default="", metavar="PHRASE", help=text)


class _Lines(argparse.Action):
    def __call__(self, _: argparse.ArgumentParser, flags: argparse.Namespace, typed: Any, __: Any = None) -> None:
        setattr(flags, self.dest, f"{getattr(flags, self.dest)}\n{typed}".removeprefix("\n"))


def say(text: str) -> None:
    print(f"fovea: {printable(text)}", file=sys.stderr)


class Status:
    """One line that is rewritten on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._due = 0.0
        self._text = ""
        self._open = False  # the line has no end yet

    def due(self) -> bool:
        return time.monotonic() >= self._due

    @contextmanager
    def following(self, text: Callable[[], str]) -> Iterator[Callable[..., None]]:
        """Gives a function that may be called as often as there is news. The last state is always shown."""
        try:
            yield lambda *_: self.show(text(), last=False) if self.due() else None
        finally:
            self.show(text(), last=True)

    def show(self, text: str, last: bool) -> None:
        live, text = sys.stderr.isatty(), printable(text, "")
        if (text != self._text and (last or self.due())) or (last and self._open):
            line = text.ljust(len(self._text)) if live else text
            print(line, end="\r" if live and not last else "\n", file=sys.stderr, flush=True)
            self._due, self._text = time.monotonic() + (0.2 if live else 10), text
            self._open = live and not last
