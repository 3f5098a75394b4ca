"""Captions a column of a table, as a step of Ray Data's `map_batches` or of Hugging Face's `datasets.map`."""

import os
from collections.abc import Mapping
from copy import copy
from dataclasses import fields, replace
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import numpy as np
from PIL import Image

from ...errors import FoveaError
from ..chat.presets import presets, prompt_for
from ..limits import validate
from ..note_log import NoteLog
from ..request import Reply, Request
from .dataset_commit import answer_of
from .dataset_files import about_file, is_video
from .dataset_survey import Options
from .dataset_text import compose, keeps_lines
from .shared_run import SharedRun

_ADDED = "caption", "finish_reason", "error"
_QUESTION = {field.name for field in fields(Request)} - {"images", "video", "audio"}
_OPTIONS = {"prefix", "suffix", "line_breaks", "batch_size"}
_STORED = "fovea-row-"


class Captioner:
    """Adds the columns caption, finish_reason and error to a batch. The first call loads the model.

    `settings` are the keywords of `load`, the fields of `Request`, and prefix, suffix, line_breaks and batch_size.
    """

    def __init__(
        self, model: str | Path, *, column: str = "image", column_prefix: str = "", preset: str = "", **settings: Any
    ) -> None:
        from ..vlm import load  # here, so that a Ray driver, which only names the class, needs no PyTorch

        loading = signature(load).parameters.keys() - {"model"}
        if unknown := settings.keys() - (known := loading | _QUESTION | _OPTIONS):
            raise FoveaError(f"Captioner has no setting {min(unknown)}. Choose among {', '.join(sorted(known))}.")
        question = Request(**{name: value for name, value in settings.items() if name in _QUESTION})
        validate(replace(question, images=("image",)))
        self._template = replace(question, prompt=prompt_for(preset or presets(None)[0], question.prompt, None))
        self._options = Options(**{name: value for name, value in settings.items() if name in _OPTIONS})
        self._loading: dict[str, Any] = {name: settings[name] for name in settings if name in loading}
        self._loading["model"] = model
        self._column, self._added = column, [column_prefix + name for name in _ADDED]
        self._lock, self._log = Lock(), NoteLog()
        self._run: SharedRun | None = None

    def __call__(self, batch: Mapping[str, Any]) -> Any:
        values = self._values(batch)
        # Bytes go through files, so that they are decoded exactly as in a folder run, and only when their turn comes.
        with TemporaryDirectory(prefix="fovea-") as folder:
            asked = [self._request(value, Path(folder, f"{_STORED}{row}")) for row, value in enumerate(values)]
            run = self._loaded()
            replies = iter(run.answer(each for each in asked if isinstance(each, Request)))
        self._log.tell(run.report.get("notes", ()))
        rows = [self._row(next(replies) if isinstance(each, Request) else each, row) for row, each in enumerate(asked)]
        # With |, the other columns of a lazy batch of `datasets` are not decoded and encoded again.
        return batch | {name: [row[place] for row in rows] for place, name in enumerate(self._added)}  # type: ignore[operator]

    def __getstate__(self) -> dict[str, Any]:
        """Without the model: `datasets` hashes this for its cache, and sends it to its processes."""
        return self.__dict__ | {"_lock": None, "_log": None, "_run": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_lock": Lock(), "_log": NoteLog()}

    def _loaded(self) -> SharedRun:
        from ..vlm import load

        with self._lock:
            if self._run is None:
                self._run = SharedRun(lambda: load(**self._loading), self._template, self._options.batch_size)
            return self._run

    def _values(self, batch: Mapping[str, Any]) -> Any:
        if not isinstance(batch, Mapping):
            raise FoveaError(f"Captioner takes a dict of columns, not {type(batch).__name__}. Use the default format.")
        if self._column not in batch:
            raise FoveaError(f"There is no column {self._column!r}. Set column to one of: {', '.join(batch)}.")
        if taken := [name for name in self._added if name in batch]:
            raise FoveaError(f'There is a column {taken[0]!r} already. To keep both, set column_prefix="new_".')
        values = copy(batch)[self._column]  # `datasets` would encode again what was read from the batch itself
        if not isinstance(values, list | tuple | np.ndarray):
            raise FoveaError("Captioner takes batches, not rows. Use map_batches, or map with batched=True.")
        return values

    def _request(self, value: Any, store: Path) -> Request | FoveaError:
        if isinstance(value, Mapping):  # an undecoded image or video of `datasets`
            path = value.get("path")
            store = store.with_suffix(Path(path).suffix) if path and is_video(path) else store
            value = value.get("bytes") or path
        if isinstance(value, bytes | bytearray | memoryview):
            store.write_bytes(value)
            value = store
        if isinstance(value, str | os.PathLike):
            return about_file(self._template, Path(value))
        if isinstance(value, np.ndarray):
            if value.dtype != np.uint8 or not (value.ndim == 2 or (value.ndim == 3 and value.shape[2] in (3, 4))):
                return FoveaError(
                    f"An array must be uint8 of (height, width) or (height, width, 3 or 4), not {value.dtype} of "
                    f"{value.shape}. Convert it, or give the file's bytes."
                )
            value = Image.fromarray(value)
        if not isinstance(value, Image.Image):
            return FoveaError(
                f"The column {self._column} holds {type(value).__name__}. Give a path, bytes or an image."
            )
        return replace(self._template, images=(value,))

    def _row(self, reply: Reply | FoveaError, row: int) -> tuple[str, str, str]:
        """Empty texts and not None, so that every batch gives its columns the same type."""
        if isinstance(reply, FoveaError):
            return "", "", str(reply).replace(f"image {_STORED}{row}", "image")
        try:
            answer = answer_of(reply)
        except FoveaError as error:
            return "", reply.finish_reason, str(error)
        options = self._options
        keep = keeps_lines(options.line_breaks, self._template)
        text = compose(answer, "", existing="skip", prefix=options.prefix, suffix=options.suffix, keep_lines=keep)
        return text, reply.finish_reason, ""
