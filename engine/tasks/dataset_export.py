"""A dataset's captions as a whole: for the node's outputs, and as the metadata.jsonl of Hugging Face `datasets`."""

import json
from collections.abc import Callable, Iterator

from ...errors import FoveaError
from ..limits import typed
from .dataset_files import EXPORT, Dataset, caption_text, is_video, version_of
from .dataset_store import Record, Store, as_lines


def captioned(dataset: Dataset, wanted: Callable[[str], bool], unread: list[str]) -> Iterator[tuple[str, str]]:
    """Each file that has a caption, with its text. `unread` collects those that cannot be read."""
    for entry in dataset.entries():
        if entry.captioned and wanted(entry.file):
            try:
                dataset.check_link(entry.file)
                text = typed(caption_text(entry.caption, dataset.read(entry.caption)))
            except FoveaError:
                unread.append(entry.file)
                continue
            if text:
                yield entry.file, text


def export(dataset: Dataset) -> dict[str, list[str]]:
    """Lists every captioned file, whatever the run chose. Returns the files that are left out, by the reason."""
    store = Store(dataset.root)
    # Shards export in turn, or the one that read first might write last. With a lock of its own, it stops no caption.
    with store.locked("export.lock", patient=True):
        return _export(dataset, store)


def _export(dataset: Dataset, store: Store) -> dict[str, list[str]]:
    path = dataset.root / EXPORT
    dataset.check_link(EXPORT)
    unread: list[str] = []
    captions = dict(captioned(dataset, lambda _: True, unread))
    # `datasets` reads a folder as images or as videos.
    videos = [] if all(map(is_video, captions)) else list(filter(is_video, captions))
    for video in videos:
        del captions[video]
    with store.locked():
        old = path.read_bytes() if path.exists() else None
        rows = _rows(old or b"")
        new = as_lines(rows.get(file, {}) | {"file_name": file, "text": text} for file, text in captions.items())
        if new != old:
            if old is not None:
                store.write_whole(store.path(f"metadata-{version_of(old)}.jsonl"), old)
            store.write_whole(path, new)
    return {
        f"Not in {EXPORT}, which cannot mix videos with images": videos,
        f"Not in {EXPORT}, as the caption is not UTF-8 text or cannot be read": unread,
    }


def _rows(content: bytes) -> dict[str, Record]:
    """The earlier export, for the columns that others have added."""
    try:
        return {row["file_name"]: row for row in map(json.loads, filter(bytes.strip, content.splitlines()))}
    except (ValueError, KeyError, TypeError):
        raise FoveaError(
            f"The captions are written, but the folder's {EXPORT} is of another kind: not every line is JSON with a "
            "file_name. Move it away, and run again."
        ) from None
