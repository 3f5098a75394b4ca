"""Tells a Python program of the notes that a node or the command line would show."""

import logging
from collections.abc import Iterable

from ..printable import printable


class NoteLog:
    """Each note once. Not `warnings`, which a program may have turned into errors."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def tell(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._told:
                self._told.add(note)
                logging.getLogger("fovea").warning("Fovea: %s", printable(note))
