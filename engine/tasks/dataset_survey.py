"""Decides, without a model, which files a run will caption and what it will ask about each."""

import json
import os
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from ...errors import FoveaError
from ..limits import check_characters, typed, validate, without_editor_marks
from ..request import Request
from .dataset_files import EXPORT, Dataset, Entry, LeftOut, about_file, caption_text, folded, version_of
from .dataset_history import ADDING, History
from .dataset_marks import Marks
from .dataset_shard import Shard
from .dataset_text import filled_request, keeps_lines, uses_old_caption

CHOICES = {
    "existing": ("skip", "overwrite", *ADDING),
    "line_breaks": ("auto", "keep", "join"),
    "export": ("none", EXPORT),
}


@dataclass(frozen=True)
class Options:
    """Named after the inputs of the folder node."""

    prefix: str = ""
    suffix: str = ""
    existing: str = "skip"
    recursive: bool = False
    extension: str = ".txt"
    pattern: str = ""
    limit: int = 0
    redo_if: str = ""
    line_breaks: str = "auto"
    export: str = "none"
    batch_size: int = 0

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise FoveaError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
        for name, zero in (("limit", "all files"), ("batch_size", "automatic")):
            if (value := getattr(self, name)) < 0:
                raise FoveaError(f"{name} is {value}. Give 0 for {zero}, or a number of files.")
        check_characters(self.prefix + self.suffix)


class Job(NamedTuple):
    file: str
    caption: str
    version: str  # of the caption at the survey. Only that one is replaced, so no file is ever done twice
    old_caption: str = ""  # only if a placeholder needs it
    marks: tuple[str, ...] = ()


class Survey:
    def __init__(
        self,
        folder: Path,
        template: Request,
        options: Options,
        model: str,
        allowed: Sequence[Path] | None = None,
        shard: Shard | None = None,
    ) -> None:
        """Writes nothing. `model` is a name: with another one, a stopped run starts afresh."""
        validate(replace(template, images=(folder,)))
        prefix, suffix = without_editor_marks(options.prefix), without_editor_marks(options.suffix)
        self.template, self.options = template, replace(options, prefix=prefix, suffix=suffix)
        self.dataset = Dataset(folder, options.extension, options.recursive, allowed)
        self.keep_lines = keeps_lines(options.line_breaks, template)
        self.wanted, self.shard = _matcher(options.pattern), shard
        self.pending: list[Job] = []
        self.skipped = 0
        self.failed: dict[str, str] = {}
        self.empty: list[str] = []  # captions
        self.left_out = LeftOut()
        self._phrases = [folded(line.strip()) for line in typed(options.redo_if).splitlines() if line.strip()]
        self._needs_old = uses_old_caption(template, prefix, suffix)
        self._marks, self._writable = Marks(self.dataset), dict[str, bool]()
        self._look_around()

        # Read after the captions: whatever another process writes from here on fails the check of Job.version.
        self.run = History(self.dataset).resume(options.existing, self._settings(model), self._selection())
        due = [job for job in self.pending if "redo" in job.marks or not self.run.did(job.caption, job.version)]
        self.resumed = len(self.pending) - len(due)
        self.skipped += self.resumed
        self.pending = due[: options.limit or None]
        self.beyond_limit = len(due) - len(self.pending)
        if self.pending and not os.access(self.dataset.root, os.W_OK):
            raise self._read_only()

    def request(self, job: Job) -> Request:
        return request_about(self.dataset.root, self.template, job.file, job.old_caption)

    def _look_around(self) -> None:
        seen = matched = 0
        for entry in self.dataset.entries(self.left_out):
            seen += 1
            matched += any(map(self.wanted, (entry.file, *entry.rivals)))
            if self.shard and not self.shard.holds(entry.file):
                continue
            if entry.rivals:
                clashes = entry.clashes()
                if not entry.captioned or self.options.existing == "skip":  # else nothing says whose caption it is
                    del clashes[entry.file]
                self.failed |= {file: reason for file, reason in clashes.items() if self.wanted(file)}
            if self.wanted(entry.file) and entry.file not in self.failed:
                try:
                    self._consider(entry)
                except FoveaError as error:
                    self.failed[entry.file] = str(error)
        self.failed |= self.left_out.unlisted
        root = self.dataset.root
        if seen and not matched:
            raise FoveaError(
                f"No image or video in {root} matches the pattern {self.options.pattern}. "
                "Empty it, or give one such as *.png."
            )
        if not (seen or self.failed):
            linked = self.options.recursive
            cure = "Links to other folders are not followed." if linked else "Turn on recursive for its subfolders."
            raise FoveaError(f"There are no images or videos in {root}. {cure}")
        if self._writable and not any(self._writable.values()):
            raise self._read_only()

    def _consider(self, entry: Entry) -> None:
        file, caption, existing = entry.file, entry.caption, self.options.existing
        if entry.captioned and existing == "skip" and not (self._phrases or self._marks.has(file, "redo")):
            return self._skip(caption)
        content = self.dataset.read(caption) if entry.captioned else None
        version = version_of(content)
        marks = tuple(self._marks.on(file, version))
        if content is not None and "redo" not in marks and (self._phrases or existing == "skip"):
            text = folded(caption_text(caption, content))
            if not any(phrase in text for phrase in self._phrases):
                return self._skip(caption)
        old = typed(caption_text(caption, content)) if self._needs_old or existing in ADDING else ""
        self.dataset.check_link(file)
        folder = os.path.dirname(file)
        if folder not in self._writable:
            self._writable[folder] = os.access(self.dataset.root / folder, os.W_OK)
        if not self._writable[folder]:
            raise FoveaError("Its folder is read-only. Copy the folder, or allow writing to it.")
        self.pending.append(Job(file, caption, version, old if self._needs_old else "", marks))

    def _skip(self, caption: str) -> None:
        self.skipped += 1
        with suppress(OSError, FoveaError):  # only short files are opened, since a large dataset has many
            small = os.stat(os.path.join(self.dataset.root, caption)).st_size < 16
            if small and not (self.dataset.read(caption) or b"").removeprefix(BOM_UTF8).strip():
                self.empty.append(caption)

    def _read_only(self) -> FoveaError:
        return FoveaError(f"{self.dataset.root} is read-only. Copy the folder, or allow writing to it.")

    def _settings(self, model: str) -> str:
        """What decides a caption's text. Defaults are left out, so that a later Fovea's new fields change nothing."""
        question = {
            field.name: float(value) if type(field.default) is float else value
            for field in fields(Request)
            if (value := getattr(self.template, field.name)) != field.default
        }
        options = self.options
        return _digest(model, question, options.prefix, options.suffix, self.keep_lines, self.dataset.extension)

    def _selection(self) -> str:
        """Without `limit` or the shard, so that a trial on five files, or each shard, is part of the whole run."""
        return _digest(self.options.pattern.strip(), self.options.recursive, self._phrases)[:6]


def placeholders(root: Path, file: str, old_caption: str) -> dict[str, str]:
    path = root / file
    return {"file_name": path.stem, "folder_name": path.parent.name, "old_caption": old_caption}


def request_about(root: Path, template: Request, file: str, old_caption: str) -> Request:
    return about_file(filled_request(template, placeholders(root, file, old_caption)), root / file)


def _digest(*values: object) -> str:
    return version_of(json.dumps(values, sort_keys=True, default=str).encode())[:12]


def _matcher(pattern: str) -> Callable[[str], bool]:
    """A pattern with a slash is held against the path in the dataset, any other against the file's name."""
    glob = folded(pattern.strip().strip('"').replace("\\", "/")).removeprefix("./")
    if not glob:
        return lambda _: True
    glob = re.sub(r"\*\*/", "*", glob + "*" if glob.endswith("/") else glob)

    def matches(file: str) -> bool:
        name = folded(file if "/" in glob else os.path.basename(file))
        return name == glob or fnmatchcase(name, glob)  # a name such as "a [1].png" is no pattern for itself

    return matches
