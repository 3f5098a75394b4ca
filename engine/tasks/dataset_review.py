"""What the gallery does with a dataset: search, edit, mark, replace and count. It needs no model."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...errors import FoveaError
from ..limits import check_characters, typed
from .dataset_files import Dataset, Entry, caption_text, folded, is_video, version_of
from .dataset_history import Change, History, new_run
from .dataset_marks import Mark, Marks, set_marks

FILTERS = "all", "missing", "truncated", "failed", "redo"
PAGE_SIZE = 24
_MOST_EXAMPLES = 50
_MOST_WORDS = 100
_FILLERS = frozenset(
    "a an and are as at be by for from has have in into is it its of on or that the their there they this to "  # noqa: SIM905
    "which while with".split()
)


@dataclass(frozen=True)
class Replacement:
    find: str
    by: str
    match_case: bool = False
    whole_words: bool = False

    def pattern(self) -> re.Pattern[str]:
        if not self.find:
            raise FoveaError("Type the text to find.")
        check_characters(self.by)
        found = rf"(?<!\w){re.escape(self.find)}(?!\w)" if self.whole_words else re.escape(self.find)
        if not self.by and self.find == self.find.strip(
            ", "
        ):  # a removed tag takes its comma along, and a word its space
            found = rf"^{found}, *|, *{found}(?=,|\s*$)|(?<!\S){found} +|{found}"
        return re.compile(found, 0 if self.match_case else re.IGNORECASE)


class Review:
    """Holds nothing between two requests, so it always shows what is on the disk."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._marks = dataset, Marks(dataset)
        self._clashes: dict[str, str] = {}  # files that can have no caption of their own, with the reason

    def page(self, number: int = 0, show: str = "all", search: str = "") -> dict[str, Any]:
        """Only a filter or a search reads more captions than those of the page."""
        files = self._files()
        matches = self._matching(files, show, search)
        pages = max(-(-len(matches) // PAGE_SIZE), 1)
        number = min(max(number, 0), pages - 1)
        return {
            "folder": str(self._dataset.root),
            "total": len(files),
            "missing": sum(not entry.captioned for entry in files),
            "matches": len(matches),
            "page": number,
            "pages": pages,
            "files": [self._card(entry) for entry in matches[number * PAGE_SIZE :][:PAGE_SIZE]],
        }

    def card(self, file: str) -> dict[str, Any]:
        return self._card(self._dataset.entry(file))

    def save(self, file: str, text: str, version: str) -> dict[str, Any]:
        """`version` is that of the caption that the user saw. An empty text deletes the caption."""
        check_characters(text)
        entry, content = self._dataset.entry(file), typed(text).encode() or None
        if version_of(content) != version:
            changes = [Change(entry.caption, version, content)]
            for error in History(self._dataset).change(new_run("edit"), changes).values():
                raise error
        return self._card(entry._replace(captioned=True))

    def mark(self, file: str, on: bool) -> dict[str, Any]:
        card = self.card(file)
        set_marks(self._dataset, [Mark(file, "redo", card["version"] if on else None)])
        return card | {"redo": on}

    def mark_matches(self, show: str, search: str, on: bool) -> dict[str, Any]:
        cards = [self._card(entry) for entry in self._matching(self._files(), show, search)]
        set_marks(self._dataset, (Mark(card["file"], "redo", card["version"] if on else None) for card in cards))
        return {"marked": len(cards)}

    def preview(self, replacement: Replacement) -> dict[str, Any]:
        edits, unread = self._edits(replacement)
        examples = [{"caption": edit.caption, "before": old, "after": new} for edit, old, new in edits[:_MOST_EXAMPLES]]
        return {"captions": len(edits), "unread": unread, "examples": examples, "token": _token(edits)}

    def replace(self, replacement: Replacement, token: str) -> dict[str, Any]:
        """Does what the preview with this token showed, or nothing."""
        edits, _ = self._edits(replacement)
        if _token(edits) != token:
            raise FoveaError("Captions have changed since the preview, so nothing was replaced. Preview again.")
        errors = History(self._dataset).change(new_run("replace"), [edit for edit, _, _ in edits])
        # A new word does not mend a truncated caption, or withdraw the wish to have it written again.
        files = {entry.caption: entry.file for entry in self._dataset.entries()}
        made = [edit for edit, _, _ in edits if edit.caption in files and edit.caption not in errors]
        set_marks(
            self._dataset,
            (
                Mark(files[edit.caption], kind, version_of(edit.content), reason)
                for edit in made
                for kind, reason in self._marks.on(files[edit.caption], edit.expected).items()
            ),
        )
        return {"replaced": len(edits) - len(errors), "failed": list(map(str, errors.values()))}

    def commonest(self, unit: str) -> dict[str, Any]:
        """Words or tags, each with the number of captions that have it."""
        counts, captions = Counter[str](), 0
        for _, _, text in self._texts([]):
            captions += 1
            if unit == "tags":
                counts.update({tag.strip(" .\t\r") for tag in re.split("[,，、\n]", text.lower())} - {""})  # noqa: RUF001
            else:
                counts.update(set(re.findall(r"\w+(?:['-]\w+)*", text.lower())) - _FILLERS)
        return {"captions": captions, "counts": sorted(counts.items(), key=lambda n: (-n[1], n[0]))[:_MOST_WORDS]}

    def _files(self) -> list[Entry]:
        files = []
        for entry in self._dataset.entries():
            files.append(entry)
            for rival in entry.rivals:
                files.append(entry._replace(file=rival))
                self._clashes[rival] = entry.clashes()[rival]
        return files

    def _matching(self, files: list[Entry], show: str, search: str) -> list[Entry]:
        if show not in FILTERS:
            raise FoveaError(f"The filter must be one of {', '.join(FILTERS)}, not {show!r}.")
        wanted = folded(search.strip())

        def matches(entry: Entry) -> bool:
            if show not in ("all", "missing") and not (
                entry.file in self._clashes or self._marks.has(entry.file, show)
            ):
                return False
            card = self._card(entry)
            shown = show == "all" or (not (card["text"] or card["problem"]) if show == "missing" else card[show])
            return bool(shown) and (wanted in folded(card["text"]) or wanted in folded(entry.file))

        return list(filter(matches, files)) if wanted or show != "all" else files

    def _card(self, entry: Entry) -> dict[str, Any]:
        content, text, problem = None, "", ""
        try:
            content = self._dataset.read(entry.caption) if entry.captioned else None
            text = typed(caption_text(entry.caption, content))
        except FoveaError as error:
            problem = str(error)
        marks = self._marks.on(entry.file, version := version_of(content))
        return {
            "file": entry.file,
            "video": is_video(entry.file),
            "text": text,
            "version": version,
            "problem": problem,
            "truncated": "truncated" in marks,
            "failed": self._clashes.get(entry.file) or marks.get("failed", ""),
            "redo": "redo" in marks,
        }

    def _texts(self, unread: list[str]) -> Iterator[tuple[str, bytes | None, str]]:
        for entry in self._dataset.entries():
            if entry.captioned:
                try:
                    content = self._dataset.read(entry.caption)
                    yield entry.caption, content, caption_text(entry.caption, content)
                except FoveaError as error:
                    unread.append(str(error))

    def _edits(self, replacement: Replacement) -> tuple[list[tuple[Change, str, str]], list[str]]:
        pattern, unread = replacement.pattern(), list[str]()
        edits = [
            (Change(caption, version_of(content), new.encode() if new.strip() else None), old, new)
            for caption, content, old in self._texts(unread)
            if (new := pattern.sub(lambda _: replacement.by, old)) != old
        ]
        return edits, unread


def _token(edits: list[tuple[Change, str, str]]) -> str:
    return version_of(ascii([edit for edit, _, _ in edits]).encode())
