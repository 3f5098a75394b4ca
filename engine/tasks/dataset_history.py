"""The only way that a caption changes: its old text is logged first. Resuming and restoring read that log.

A line of .fovea/history.jsonl has the `run` that it belongs to, and is one of:
    caption, old, new, time   `old` is the text, or null for no file; `new` is a version
    ended                     the run did all its files, or with `shard`, those of that shard
    undone                    the run's lines above this one were taken back
"""

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from typing import NamedTuple

from ...errors import FoveaError
from .dataset_files import CAPTION_ENDINGS, EXPORT, MAX_CAPTION_BYTES, Dataset, version_of
from .dataset_shard import Shard
from .dataset_store import DISK_ERRORS, Record, Store

HISTORY = "history.jsonl"
ADDING = "append", "prepend"
_REPLACING = "skip", "overwrite"
Made = Callable[[str], None]  # is told of each caption straight after its change, while the store is locked
_CHANGES_AT_ONCE = 64  # between two chances for another writer
_KINDS = {"edit": "an edit", "replace": "a find and replace"}


class Change(NamedTuple):
    caption: str
    expected: str  # the version that it replaces
    content: bytes | None  # None deletes the caption


class ChangedMeanwhile(FoveaError):
    """A person or another run got there first."""


@dataclass
class Run:
    """Processes that were given the same settings arrive at the same `name`, and so share one run."""

    name: str
    before: dict[str, str | None] = field(default_factory=dict)  # the versions it replaced; None if by the same text

    def did(self, caption: str, version: str) -> bool:
        """A change is logged before it is made, so only the caption itself can tell whether it was."""
        return bool(version) and self.before.get(caption, version) != version


@dataclass
class Undo:
    run: str
    time: str = ""
    old: dict[str, bytes | None] = field(default_factory=dict)
    written: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def __str__(self) -> str:
        kind = _kind(self.run)
        what = _KINDS.get(kind, f"a captioning run ({kind})")
        which = next(iter(self.old)) if len(self.old) == 1 else f"{len(self.old):,} captions"
        return f"{what} of {self.time[:16].replace('T', ' ')}, which wrote {which}"


@dataclass
class Restored:
    restored: int = 0
    removed: int = 0
    changed_since: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)  # the reasons
    outdates_export: bool = False

    def __str__(self) -> str:
        return (
            f"{self.restored} restored, {self.removed} removed, {len(self.changed_since)} left as edited since, "
            f"{len(self.failed)} failed"
        ) + f". {EXPORT} is out of date until you export again" * self.outdates_export


class History:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.store = dataset, Store(dataset.root)

    def change(self, run: str, changes: Sequence[Change], made: Made = lambda _: None) -> dict[str, FoveaError]:
        """Makes each change whose caption is still as expected, and returns the errors of the others."""
        errors: dict[str, FoveaError] = {}
        for start in range(0, len(changes), _CHANGES_AT_ONCE):
            with self.store.locked():
                self._change(run, changes[start : start + _CHANGES_AT_ONCE], made, errors)
        return errors

    def resume(self, existing: str, settings: str, selection: str) -> Run:
        """The unfinished run with these settings, or a new one. Text that they added is never added again."""
        family = f"{existing}-{settings}-"
        ended: set[str] = set()
        shards: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
        before: defaultdict[str, dict[str, str | None]] = defaultdict(dict)
        for record in self._standing():
            run = record["run"]
            if "ended" in record:
                number, total = record.get("shard", (0, 1))
                shards[run, total].add(number)
                if len(shards[run, total]) == total:
                    ended.add(run)
                    if existing not in ADDING:
                        before.pop(run, None)
                continue
            if _kind(run) in _REPLACING:  # and with the old text went the work of earlier runs
                for versions in before.values():
                    versions.pop(record["caption"], None)
            if run.startswith(family):
                old = version_of(_content(record["old"]))
                before[run][record["caption"]] = None if old == record["new"] else old
        name = next(name for number in count(1) if (name := f"{family}{selection}-{number}") not in ended)
        if existing in ADDING:
            return Run(name, {caption: old for versions in before.values() for caption, old in versions.items()})
        return Run(name, before[name])

    def end(self, run: str, shard: Shard | None = None) -> None:
        with self.store.locked():
            self.store.append(HISTORY, [{"run": run, "ended": True} | ({"shard": shard} if shard else {})])

    def last(self) -> Undo:
        """What `restore` would take back."""
        run = None
        for record in self._standing():
            run = record["run"] if "caption" in record else run
        if run is None:
            raise FoveaError(
                f"There is nothing to undo in {self.dataset.root}. Name the folder that the run was given."
            )
        undo = Undo(run)
        for record in self._standing(run):
            if record["run"] == run and "caption" in record:
                undo.old.setdefault(record["caption"], _content(record["old"]))
                undo.written[record["caption"]].add(record["new"])
                undo.time = record["time"]
        return undo

    def restore(self, undo: Undo) -> Restored:
        """A caption that was edited after the run stays. Called again, `last` gives the run before."""
        result, changes = Restored(), []
        for caption, old in undo.old.items():
            try:
                self.dataset.path(caption, CAPTION_ENDINGS)
                version = version_of(self.dataset.read(caption))
            except FoveaError as error:
                result.failed.append(str(error))
                continue
            if version != version_of(old):
                if version in undo.written[caption] or not version:
                    changes.append(Change(caption, version, old))
                else:
                    result.changed_since.append(caption)
        errors = self.change(new_run("restore"), changes)
        for change in changes:
            if change.caption in errors:
                result.failed.append(str(errors[change.caption]))
            elif change.content is None:
                result.removed += 1
            else:
                result.restored += 1
        result.outdates_export = bool(changes) and (self.dataset.root / EXPORT).exists()
        if not errors:  # else another try goes on with the same run
            with self.store.locked():
                self.store.append(HISTORY, [{"run": undo.run, "undone": True}], durable=True)
        return result

    def _change(self, run: str, changes: Sequence[Change], made: Made, errors: dict[str, FoveaError]) -> None:
        time = datetime.now().astimezone().isoformat(timespec="seconds")
        records, ready = [], []
        for caption, expected, content in changes:
            try:
                path, old = self.dataset.path(caption, CAPTION_ENDINGS), self._as_expected(caption, expected)
                if len(content or b"") > MAX_CAPTION_BYTES:
                    raise FoveaError(f"{caption} would be larger than 1 MiB. Shorten it.")
            except FoveaError as error:
                errors[caption] = error
                continue
            text = None if old is None else old.decode("utf-8", "surrogateescape")
            records.append({"run": run, "caption": caption, "old": text, "new": version_of(content), "time": time})
            ready.append((caption, expected, path, content))
        if records:
            self.store.append(HISTORY, records, durable=True)
        for caption, expected, path, content in ready:
            try:
                self._as_expected(caption, expected)  # an editor takes no lock, and the disk may have taken a while
                if content is None:
                    path.unlink(missing_ok=True)
                else:
                    self.store.write_whole(path, content)
            except OSError as error:
                if error.errno in DISK_ERRORS:
                    raise
                errors[caption] = FoveaError(f"{path.name} cannot be written: {error.strerror}.")
            except FoveaError as error:
                errors[caption] = error
            else:
                made(caption)

    def _as_expected(self, caption: str, version: str) -> bytes | None:
        if version_of(content := self.dataset.read(caption)) != version:
            raise ChangedMeanwhile(f"{caption} was changed meanwhile, and is left as it is.")
        return content

    def _standing(self, containing: str = "") -> Iterator[Record]:
        """The lines of the runs that were not undone."""
        undone = {record["run"]: line for line, record in self.store.records(HISTORY, b'"undone": true')}
        for line, record in self.store.records(HISTORY, containing.encode()):
            if line > undone.get(record["run"], -1) and _kind(record["run"]) != "restore":
                yield record


def new_run(kind: str) -> str:
    return f"{kind}-{uuid.uuid4().hex[:12]}"


def _kind(run: str) -> str:
    return run.partition("-")[0]


def _content(old: str | None) -> bytes | None:
    return None if old is None else old.encode("utf-8", "surrogateescape")
