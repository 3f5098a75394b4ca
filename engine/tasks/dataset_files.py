"""Decides which files of a dataset need a caption, and where each caption goes. Imports nothing heavy."""

import os
import unicodedata
from codecs import BOM_UTF8
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...errors import FoveaError
from ..hub.walk import walk
from ..request import Request

IMAGES = frozenset(
    (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff")
) | {".heic", ".heif", ".jxl", ".jp2", ".psd", ".tga", ".ppm", ".pgm"}
VIDEOS = frozenset(
    (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".3gp")
)


_KNOWN = IMAGES | VIDEOS | {".txt"}


@dataclass
class Survey:
    root: Path
    pending: list[tuple[Path, str]] = field(default_factory=list)  # a file and the name of its caption
    skipped: int = 0
    failed: list[dict[str, str]] = field(default_factory=list)
    ignored: Counter[str] = field(default_factory=Counter)  # other files, by extension
    empty: list[str] = field(default_factory=list)  # captions
    links: list[str] = field(default_factory=list)  # to folders

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def fail(self, path: Path, reason: str) -> None:
        self.failed.append({"file": self.name(path), "reason": reason})


def about_file(template: Request, file: Path) -> Request:
    return replace(template, video=file) if file.suffix.lower() in VIDEOS else replace(template, images=(file,))


def survey(root: Path, existing: str, recursive: bool) -> Survey:
    if existing not in ("skip", "overwrite"):
        raise FoveaError(f"existing must be skip or overwrite, not {existing!r}.")
    if not os.path.isdir(root):
        raise FoveaError(f"There is no folder {root}. Check the path.")
    found, overwrite = Survey(root), existing == "overwrite"
    for folder, names in _listings(found, recursive):
        files = [folder / name for name in names]
        captions = {file.stem: file.name for file in files if file.suffix.lower() == ".txt"}
        found.ignored.update(kind for file in files if (kind := file.suffix.lower()) not in _KNOWN)
        writable = os.access(folder, os.W_OK)
        for first, *others in _by_caption(files):
            caption = folder / captions.get(first.stem, f"{first.stem}.txt")
            exists = os.path.lexists(caption)
            if others and exists and overwrite:  # nothing says whose caption it is
                others.insert(0, first)
            elif exists and not overwrite:
                found.skipped += 1
                if _is_blank(caption):
                    found.empty.append(found.name(caption))
            elif writable:
                found.pending.append((first, caption.name))
            else:
                found.fail(first, "Its folder is read-only. Copy the folder, or allow writing to it.")
            for file in others:
                rival = others[1] if file is first else first
                found.fail(file, f"It would share {caption.name} with {rival.name}. Rename one of them.")
    if not (found.pending or found.skipped or found.failed):
        cure = "Links to other folders are not followed." if recursive else "Turn on recursive for its subfolders."
        raise FoveaError(f"There are no images or videos in {root}. {cure}")
    return found


def _is_blank(caption: Path) -> bool:
    with suppress(OSError):  # only short files are opened, since a large dataset has many
        small = caption.is_file() and caption.stat().st_size < 16
        return small and not caption.read_bytes().removeprefix(BOM_UTF8).strip()
    return False


def _listings(found: Survey, recursive: bool) -> Iterator[tuple[Path, list[str]]]:
    def enter(folder: Path) -> bool:
        # Through a link, captions would land outside the folder that was named.
        if recursive and Path(os.path.realpath(folder)) != Path(os.path.realpath(folder.parent), folder.name):
            found.links.append(found.name(folder))
            return False
        return recursive

    def report(error: OSError) -> None:
        found.fail(Path(error.filename), f"The folder cannot be listed: {error.strerror}.")

    return walk(found.root, enter, report)


def _by_caption(files: list[Path]) -> Iterator[list[Path]]:
    """The images and videos, grouped where their captions would be one file; an image leads its group."""
    alike: defaultdict[str, list[list[Path]]] = defaultdict(list)
    for file in (file for kinds in (IMAGES, VIDEOS) for file in files if file.suffix.lower() in kinds):
        groups = alike[unicodedata.normalize("NFC", file.stem).casefold()]
        if group := next((group for group in groups if _same_stem(file, group[0].stem)), None):
            group.append(file)
        else:
            groups.append([file])
    return (group for groups in alike.values() for group in groups)


def _same_stem(file: Path, stem: str) -> bool:
    """Asks the disk, since only some tell A from a."""
    other = file.with_stem(stem)
    return other.name == file.name or (other.exists() and file.exists() and other.samefile(file))
