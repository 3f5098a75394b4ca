"""Which captions were truncated, which files failed, and which are to be captioned again.

A mark holds for one version of a caption, so an edit lifts it and a restore brings it back.
"""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from typing import NamedTuple

from .dataset_files import Dataset
from .dataset_store import Record, Store

MARKS = "marks.jsonl"


class Mark(NamedTuple):
    file: str
    kind: str  # truncated, failed or redo
    version: str | None  # None lifts the mark
    reason: str = ""


class Marks:
    """As they were when it was made."""

    def __init__(self, dataset: Dataset) -> None:
        self._store, self._extension = Store(dataset.root), dataset.extension
        self._by_file: dict[str, list[Record]] = {}
        for record in _latest(self._store):
            if record["extension"] == dataset.extension:
                self._by_file.setdefault(record["file"], []).append(record)

    def has(self, file: str, kind: str) -> bool:
        """For any version: a quick test that spares reading the caption."""
        return any(record["kind"] == kind for record in self._by_file.get(file, ()))

    def on(self, file: str, version: str) -> dict[str, str]:
        """The kinds, each with its reason."""
        return {mark["kind"]: mark["reason"] for mark in self._by_file.get(file, ()) if mark["version"] == version}


def set_marks(dataset: Dataset, marks: Iterable[Mark], has_lock: bool = False) -> None:
    if records := [mark._asdict() | {"extension": dataset.extension} for mark in marks]:
        store = Store(dataset.root)
        with nullcontext() if has_lock else store.locked():
            store.append(MARKS, records)


def compact_marks(dataset: Dataset) -> None:
    """Drops the lines that later ones overrule, so that the gallery stays quick after many runs."""
    store = Store(dataset.root)
    if store.path(MARKS).exists():
        with store.locked(), suppress(PermissionError):  # Windows refuses while the gallery reads it
            store.rewrite(MARKS, _latest(store))


def _latest(store: Store) -> list[Record]:
    latest = {(mark["file"], mark["extension"], mark["kind"]): mark for _, mark in store.records(MARKS)}
    return [mark for mark in latest.values() if mark["version"] is not None]
