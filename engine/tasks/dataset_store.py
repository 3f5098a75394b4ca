"""The .fovea folder of a dataset: logs of JSON lines, the lock that writers share, and writes that are whole."""

import errno
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...errors import FoveaError

Record = dict[str, Any]
FORMAT = 1
_HEADER = {"format": FORMAT}
_LOCK_SECONDS = 120
DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EROFS  # which no other file would escape


class DiskError(FoveaError):
    """Nothing more can be written in this dataset."""


class Store:
    def __init__(self, root: Path) -> None:
        self.root, self.folder = root, root / ".fovea"

    def path(self, name: str) -> Path:
        path = self.folder / name
        if Path(os.path.realpath(path)) != path:
            raise DiskError(f"{path} is behind a link, which could lead out of the dataset. Remove the link.")
        return path

    @contextmanager
    def locked(self, name: str = "lock", patient: bool = False) -> Iterator[None]:
        """Held around every write, by all threads and processes. The system releases it when its holder is killed."""
        from filelock import FileLock, Timeout  # `fovea --help` needs no library

        try:
            self.path(name).parent.mkdir(exist_ok=True)
            with FileLock(self.path(name), timeout=-1 if patient else _LOCK_SECONDS):
                yield
        except Timeout:
            raise DiskError(f"Another program has kept {self.root} locked for {_LOCK_SECONDS} s. Stop it.") from None
        except OSError as error:
            raise DiskError(
                f"Nothing more can be written in {self.root}: {error.strerror}. Make room on its disk, or allow "
                "writing to it, and run again. No caption was damaged."
            ) from error

    def append(self, name: str, records: Iterable[Record], durable: bool = False) -> None:
        with open(self.path(name), "a+b") as log:
            if log.seek(0, os.SEEK_END):
                log.seek(-1, os.SEEK_END)
                start = b"" if log.read(1) == b"\n" else b"\n"  # after a line that a crash tore
            else:
                start = as_lines([_HEADER])
            log.write(start + as_lines(records))
            log.flush()
            if durable:
                os.fsync(log.fileno())

    def rewrite(self, name: str, records: Iterable[Record]) -> None:
        self.write_whole(self.path(name), as_lines([_HEADER, *records]))

    def records(self, name: str, containing: bytes = b"") -> Iterator[tuple[int, Record]]:
        """With their line numbers. A torn line is passed over: what it announced never happened."""
        path = self.path(name)
        try:
            with suppress(FileNotFoundError), open(path, "rb") as log:
                for number, line in enumerate(log):
                    if number and containing not in line:
                        continue
                    try:
                        record = json.loads(line.decode("utf-8-sig" if not number else "utf-8"))
                    except ValueError:
                        continue
                    if record.get("format", FORMAT) != FORMAT:
                        raise FoveaError(f"{path} was written by a newer Fovea. Update Fovea.")
                    if "format" not in record and containing in line:
                        yield number, record
        except OSError as error:
            raise FoveaError(f"{path} cannot be read: {error.strerror}.") from error

    def write_whole(self, path: Path, content: bytes) -> None:
        """After a crash or a power cut, the file is as it was or complete."""
        # A fixed name, so that the next write clears what a kill left. The depth parts nested datasets' drafts.
        draft = path.with_name(f".fovea-{len(path.parts) - len(self.root.parts)}.tmp")
        draft.unlink(missing_ok=True)
        try:
            with open(draft, "xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)


def as_lines(records: Iterable[Record]) -> bytes:
    # A byte that is not UTF-8 is a lone surrogate here, and backslashreplace spells that as JSON does.
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    return "".join(lines).encode("utf-8", "backslashreplace")
