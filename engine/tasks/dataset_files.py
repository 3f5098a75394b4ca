"""The files of a dataset, and where the caption of each lies. Imports nothing heavy."""

import hashlib
import os
import re
import stat
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ...errors import FoveaError
from ..hub.walk import walk
from ..request import Request

IMAGES = frozenset(
    (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff")
) | {".heic", ".heif", ".jxl", ".jp2", ".psd", ".tga", ".ppm", ".pgm"}
VIDEOS = frozenset(
    (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".3gp")
)
# A closed list, since a caption is text of anyone's choice and must never become a script or replace an image.
CAPTION_ENDINGS = ".txt", ".caption", ".captions", ".cap", ".tags", ".tag", ".text", ".md", ".json"
MASKS = "-masklabel.png", "-condlabel.png"  # OneTrainer keeps these beside the images
EXPORT = "metadata.jsonl"
MAX_CAPTION_BYTES = 2**20


class Entry(NamedTuple):
    """An image or a video. Names are relative to the dataset's folder, with forward slashes."""

    file: str
    caption: str
    captioned: bool
    rivals: tuple[str, ...] = ()  # later files whose caption would have the same name

    def clashes(self) -> dict[str, str]:
        """Of an entry with rivals: for each of the files, why it cannot simply be captioned."""
        others = {self.file: self.rivals[0]} | dict.fromkeys(self.rivals, self.file)
        caption = os.path.basename(self.caption)
        return {
            file: f"It would share {caption} with {os.path.basename(other)}. Rename one of them."
            for file, other in others.items()
        }


@dataclass
class LeftOut:
    ignored: Counter[str] = field(default_factory=Counter)  # other files, by extension
    subfolders: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)  # to folders
    unlisted: dict[str, str] = field(default_factory=dict)  # folders, with the reason


class Dataset:
    def __init__(
        self, root: Path, extension: str = ".txt", recursive: bool = False, allowed: Sequence[Path] | None = None
    ) -> None:
        """With `allowed`, a link to a file is followed only into those folders."""
        if not os.path.isdir(root):
            raise FoveaError(f"There is no folder {root}. Check the path.")
        self.root, self.extension, self.recursive = Path(os.path.realpath(root)), _extension(extension), recursive
        self._allowed = None if allowed is None else [os.path.realpath(folder) for folder in allowed]

    def entries(self, left_out: LeftOut | None = None) -> Iterator[Entry]:
        notice = left_out or LeftOut()

        def enter(folder: Path) -> bool:
            # Through a link, captions would land outside the folder that was named.
            linked = Path(os.path.realpath(folder)) != folder
            if linked or not self.recursive:
                (notice.links if self.recursive else notice.subfolders).append(self._name(folder))
            return self.recursive and not linked

        def report(error: OSError) -> None:
            notice.unlisted[self._name(Path(error.filename))] = f"The folder cannot be listed: {error.strerror}."

        for folder, names in walk(self.root, enter, report):
            yield from self._entries_among(folder, names, notice.ignored)

    def entry(self, file: str) -> Entry:
        """Of a name that came from outside."""
        path = self.path(file, IMAGES | VIDEOS)
        stem = folded(path.stem)
        for folder, names in walk(path.parent, lambda _: False):
            for entry in self._entries_among(folder, [name for name in names if stem in folded(name)], Counter()):
                if file in (entry.file, *entry.rivals):
                    return entry._replace(file=file)
        raise FoveaError(f"There is no file {file} in {self.root} any more.")

    def path(self, name: str, endings: Sequence[str] | frozenset[str]) -> Path:
        """Of a name that came from outside: from the page, or from a history that was downloaded with the dataset."""
        path = self.root / name
        plain = "\0" not in name and not any(part.startswith(".") for part in Path(name).parts)
        # The disk is asked last, so never about a place outside.
        if not (
            plain
            and not Path(name).anchor
            and name.lower().endswith(tuple(endings))
            and Path(os.path.realpath(path.parent)) == path.parent
        ):
            raise FoveaError(f"{name!r} is no file of the dataset {self.root}.")
        return path

    def check_link(self, name: str) -> None:
        if self._allowed is not None and os.path.islink(path := os.path.join(self.root, name)):
            target = Path(os.path.realpath(path))
            if not any(target.is_relative_to(folder) for folder in self._allowed):
                raise FoveaError(f"{name} is a link out of the folders that Fovea may read. Put a copy in its place.")

    def read(self, caption: str) -> bytes | None:
        """None if there is no such file."""
        self.check_link(caption)
        path = os.path.join(self.root, caption)
        try:
            about = os.stat(path)
            if not stat.S_ISREG(about.st_mode) or about.st_size > MAX_CAPTION_BYTES:
                raise FoveaError(f"{caption} is no caption: it is not a file, or larger than 1 MiB. Move it away.")
            with open(path, "rb", buffering=0) as file:
                return file.read()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise FoveaError(f"{caption} cannot be read: {error.strerror}.") from error

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _entries_among(self, folder: Path, names: list[str], ignored: Counter[str]) -> Iterator[Entry]:
        # Plain strings, since Path objects take seconds for a large folder.
        captions: dict[str, str] = {}
        firsts: dict[str, str] = {}  # by folded stem
        alike: defaultdict[str, list[str]] = defaultdict(list)  # the few that come after one of those
        for name in names:
            lower = name.lower()
            kind = lower[lower.rfind(".") :] if "." in lower else ""
            if lower.endswith(self.extension):
                stem = name[: -len(self.extension)]
                if stem not in captions or name.endswith(self.extension):
                    captions[stem] = name
            elif lower.endswith(MASKS):
                ignored[lower[lower.rfind("-") :]] += 1
            elif kind in IMAGES or kind in VIDEOS:
                if firsts.setdefault(key := folded(name[: -len(kind)]), name) != name:
                    alike[key].append(name)
            elif kind not in CAPTION_ENDINGS and name != EXPORT:
                ignored[kind] += 1
        inside = "" if folder == self.root else self._name(folder) + "/"
        look_alikes = set(map(folded, captions))
        for key, name in firsts.items():
            for first, *rivals in _by_caption(folder, [name, *alike[key]]) if key in alike else [[name]]:
                stem = first[: first.rfind(".")]
                caption = captions.get(stem, stem + self.extension)
                captioned = stem in captions or (key in look_alikes and os.path.lexists(folder / caption))
                others = tuple(inside + rival for rival in rivals) if rivals else ()
                yield Entry(inside + first, inside + caption, captioned, others)


def is_video(file: str | Path) -> bool:
    return os.path.splitext(file)[1].lower() in VIDEOS


def about_file(template: Request, file: Path) -> Request:
    return replace(template, video=file) if is_video(file) else replace(template, images=(file,))


def version_of(content: bytes | None) -> str:
    """Tells whether a caption has changed. Clocks cannot: some disks count in steps of two seconds."""
    return "" if content is None else hashlib.sha256(content).hexdigest()[:16]


def caption_text(caption: str, content: bytes | None) -> str:
    try:
        return (content or b"").decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FoveaError(f"{caption} is not UTF-8 text. Save it with the encoding UTF-8.") from None


def folded(text: str) -> str:
    """For comparing without regard to case, or to macOS storing accents apart from their letters."""
    return unicodedata.normalize("NFC", text).casefold()


def _extension(typed: str) -> str:
    extension = "." + (typed.strip().lstrip("*.").lower() or "txt")
    if not (re.fullmatch(r"(\.[\w-]+)+", extension) and extension.endswith(CAPTION_ENDINGS)):
        raise FoveaError(f"The extension of captions must end in one of {', '.join(CAPTION_ENDINGS)}, not {typed!r}.")
    return extension


def _by_caption(folder: Path, names: list[str]) -> list[list[str]]:
    """Grouped where their captions would be one file; an image leads its group."""
    groups: list[list[str]] = []
    for name in sorted(names, key=is_video):
        if group := next((group for group in groups if _same_stem(folder / name, Path(group[0]).stem)), None):
            group.append(name)
        else:
            groups.append([name])
    return groups


def _same_stem(file: Path, stem: str) -> bool:
    """Asks the disk, since only some tell A from a."""
    other = file.with_stem(stem)
    return other.name == file.name or (os.path.exists(other) and os.path.exists(file) and other.samefile(file))
