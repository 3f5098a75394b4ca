"""Captions a folder: name.txt beside each image or video, written as soon as it is done."""

from __future__ import annotations

import logging
import os
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from ...errors import FoveaError
from ..limits import check_characters, without_editor_marks
from ..request import Reply, Request
from .dataset_files import Survey, about_file, survey

if TYPE_CHECKING:
    from ..runtime.context import Watch
    from ..vlm import Vlm

_PUNCTUATION = ",.;:!?，。、；：！？"  # noqa: RUF001


def caption_folder(
    vlm: Vlm,
    folder: Path,
    template: Request,
    *,
    prefix: str = "",
    suffix: str = "",
    existing: str = "skip",
    recursive: bool = False,
    batch_size: int = 0,
    progress: Callable[[int, int, float], None] | None = None,
    watch: Watch | None = None,
) -> dict[str, Any]:
    """Asks `template` about every file, and returns the report. `progress` gets done, total and seconds left."""
    found = survey(folder, existing, recursive)
    check_characters(prefix + suffix)
    prefix, suffix = without_editor_marks(prefix), without_editor_marks(suffix)
    # A bad schema or a model that cannot see is said once, not blamed on every file.
    vlm.prompter.build(replace(template, images=(Image.new("RGB", (64, 64)),)))
    total, written, cut = len(found.pending), 0, []
    requests = (about_file(template, file) for file, _ in found.pending)
    started = time.monotonic()
    with closing(vlm.run(requests, count=total, batch_size=batch_size, watch=watch, reuse_features=False)) as run:
        for done, (index, reply) in enumerate(run, 1):
            file, caption_name = found.pending[index]
            caption = file.with_name(caption_name)
            if isinstance(reply, FoveaError):
                found.fail(file, str(reply))
            elif not reply.text.strip():
                found.fail(file, _why_empty(reply))
            elif existing == "skip" and os.path.lexists(caption):  # the user or another run wrote it meanwhile
                found.skipped += 1
            elif problem := _write(caption, _joined(prefix, reply.text, suffix)):
                found.fail(file, problem)
            else:
                written += 1
                if reply.finish_reason == "length":
                    cut.append(found.name(file))
                    # Logged at once, because a run that is stopped leaves no report.
                    logging.getLogger("fovea").warning("Fovea: max_tokens truncated the caption of %s", file)
            if progress:
                progress(done, total, (time.monotonic() - started) / done * (total - done))
        report = run.report()
    return report | {
        "notes": [*report["notes"], *_notes(found, cut)],
        "written": written,
        "skipped": found.skipped,
        "cut": sorted(cut),
        "failed": sorted(found.failed, key=lambda failure: failure["file"]),
        "ignored": dict(found.ignored),
    }


def _why_empty(reply: Reply) -> str:
    if reply.finish_reason == "length":
        return "max_tokens ran out before the answer began. Raise it, or set a thinking_budget."
    return "The model gave an empty answer. Try another prompt or seed."


def _joined(prefix: str, text: str, suffix: str) -> str:
    """A trigger word never runs into the caption, whether or not it was typed with a space."""
    before = " " if prefix and not prefix[-1].isspace() else ""
    after = " " if suffix and not suffix[0].isspace() and suffix[0] not in _PUNCTUATION else ""
    return f"{prefix}{before}{text.strip()}{after}{suffix}".strip()


def _write(caption: Path, text: str) -> str | None:
    """Writes all of the caption or none of it, and returns what went wrong."""
    draft = caption.with_name(f".{uuid.uuid4().hex[:12]}.tmp")
    try:
        try:
            draft.write_bytes(text.encode())
            draft.replace(caption)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        return f"{caption.name} cannot be written: {error.strerror}."
    return None


def _notes(found: Survey, cut: list[str]) -> list[str]:
    remarks = {
        "Not captioned, for the reasons in the report": [failure["file"] for failure in found.failed],
        "Truncated by max_tokens (raise it, delete these captions and run again)": cut,
        "Empty captions, left as they are (delete them to have them written)": found.empty,
        "Links to other folders, not followed": found.links,
    }
    return [
        f"{remark}: {', '.join(sorted(names)[:3])}{f' and {len(names) - 3} more' if len(names) > 3 else ''}."
        for remark, names in remarks.items()
        if names
    ]
