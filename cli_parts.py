"""What the parts of the `fovea` command share: how a flag is declared, and the status line."""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import Any


def flag(group: argparse._ActionsContainer, name: str, default: Any, text: str, **options: Any) -> None:
    text += f" (default: {default})" if default != "" else ""
    group.add_argument("--" + name.replace("_", "-"), type=type(default), default=default, help=text, **options)


def choice(group: argparse._ActionsContainer, name: str, choices: Sequence[str], text: str) -> None:
    flag(group, name, choices[0], text, choices=choices)


class Status:
    """One line that is rewritten on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._due = 0.0
        self._text = ""

    def show(self, text: str, last: bool) -> None:
        live = sys.stderr.isatty()
        if text != self._text and (last or time.monotonic() >= self._due):
            print(text.ljust(len(self._text)), end="\r" if live and not last else "\n", file=sys.stderr, flush=True)
            self._due, self._text = time.monotonic() + (0.2 if live else 10), text
