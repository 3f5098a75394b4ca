"""Copies files from the hub: resumed, checked, and open to a cancel even while the network is silent.

hf_hub_download starts an interrupted file again from nothing, and checks no digest.
tests/engine/hub/test_hub_internals.py shows both.
"""

import hashlib
import shutil
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from pathlib import Path
from queue import Empty, Full, Queue
from threading import Event, Thread
from typing import Any, NamedTuple, TypeVar

import huggingface_hub as hub

from ...errors import FoveaError
from .hub_internals import build_hf_headers, constants, httpx
from .model_folders import UNFINISHED

Progress = Callable[[int, int], None]
Item = TypeVar("Item")

NOT_THE_HUB = (
    "something other than the hub answered, such as a proxy or a login page. "
    "Check the connection and HF_ENDPOINT, and run again."
)
_CHUNK_BYTES = 256 * 1024
_ATTEMPTS = 3  # in a row that bring nothing new
_TICK_SECONDS = 0.2


class RemoteFile(NamedTuple):
    name: str
    url: str
    size: int
    sha256: str | None  # the hub gives it for large files only


def fetch_all(wanted: list[RemoteFile], folder: Path, total: int, progress: Progress) -> None:
    done = total - sum(file.size for file in wanted)
    needed = total - done - sum(size_of(_part(file, folder)) for file in wanted)
    if needed > (free := shutil.disk_usage(folder).free):
        raise FoveaError(f"The model needs {needed / 1e9:.1f} GB more in {folder}, and {free / 1e9:.1f} GB are free.")
    for file in wanted:
        _fetch(file, folder, lambda position: progress(done + position, total))  # noqa: B023 (not kept)
        done += file.size


def fetch_start(file: RemoteFile, target: Path, tick: Callable[[], None]) -> None:
    """Enough of a file to see what it is."""
    with closing(_watched(_chunks(file, 0), tick)) as chunks:
        target.write_bytes(next(chunks, (0, b""))[1])


def awaited(call: Callable[[], Item], tick: Callable[[], None]) -> Item:
    (result,) = _watched((call() for _ in range(1)), tick)
    return result


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch(file: RemoteFile, folder: Path, advance: Callable[[int], None]) -> None:
    part = _part(file, folder)
    part.touch()
    failures, furthest = 0, size_of(part)
    while (had := size_of(part)) < file.size:
        try:
            _append(file, part, advance)
            if size_of(part) < file.size:
                raise httpx.ReadError(f"it sent only a part of {file.name}")
        except httpx.TransportError:
            failures = 0 if size_of(part) > furthest else failures + 1
            furthest = max(furthest, size_of(part))
            if failures == _ATTEMPTS:
                raise
    if had != file.size or (file.sha256 and _sha256(part, lambda: advance(had)) != file.sha256):
        part.unlink()
        raise FoveaError(f"{file.name} arrived damaged and was discarded. Run again to fetch it anew.")
    part.replace(folder / file.name)


def _append(file: RemoteFile, part: Path, advance: Callable[[int], None]) -> None:
    with open(part, "r+b") as output:
        start = output.seek(0, 2)
        with closing(_watched(_chunks(file, start), lambda: advance(output.tell()))) as chunks:
            for position, chunk in chunks:
                if position != output.tell():  # a proxy may ignore the range
                    output.truncate(output.seek(position))
                output.write(chunk)
                advance(output.tell())


def _chunks(file: RemoteFile, start: int) -> Generator[tuple[int, bytes], None, None]:
    """Each with its place in the file."""
    headers = build_hf_headers() | {"Accept-Encoding": "identity", "Range": f"bytes={start}-"}
    with hub.get_session().stream("GET", file.url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
        hub.hf_raise_for_status(reply)
        position = start if reply.status_code == 206 else 0
        expected = str(file.size - position)
        if "html" in reply.headers.get("Content-Type", "") or reply.headers.get("Content-Length", expected) != expected:
            raise FoveaError(f"{file.name} did not arrive: {NOT_THE_HUB}")
        for chunk in reply.iter_bytes(_CHUNK_BYTES):
            yield position, chunk
            position += len(chunk)


def _watched(items: Generator[Item, None, None], tick: Callable[[], None]) -> Generator[Item, None, None]:
    """A read from a socket cannot be interrupted, so another thread waits for the items, while `tick` may raise."""
    arrived: Queue[tuple[str, Any]] = Queue(16)
    abandoned = Event()

    def hand_over(kind: str, value: Any = None) -> bool:
        while not abandoned.is_set():
            with suppress(Full):
                arrived.put((kind, value), timeout=_TICK_SECONDS)
                return True
        return False

    def wait() -> None:
        try:
            with closing(items):
                if all(hand_over("item", item) for item in items):
                    hand_over("end")
        except BaseException as error:
            hand_over("error", error)

    Thread(target=wait, name="fovea-download", daemon=True).start()
    try:
        while True:
            try:
                kind, value = arrived.get(timeout=_TICK_SECONDS)
            except Empty:
                tick()
                continue
            if kind == "error":
                raise value
            if kind == "end":
                return
            yield value
    finally:
        abandoned.set()


def _sha256(path: Path, tick: Callable[[], None]) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(64 * _CHUNK_BYTES):
            digest.update(chunk)
            tick()
    return digest.hexdigest()


def _part(file: RemoteFile, folder: Path) -> Path:
    return folder / UNFINISHED.parent / f"{file.name}.part"
