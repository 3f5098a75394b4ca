"""Fetches the files that a model needs from the hub.

The bytes of a model are copied here, because hf_hub_download starts an interrupted file again from nothing, and
checks no digest. tests/engine/hub/test_hub_internals.py shows both.
"""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from filelock import FileLock, Timeout
from huggingface_hub import errors

from ...errors import FoveaError
from .hub_internals import build_hf_headers, constants, httpx
from .model_folders import INDEX, UNFINISHED, WEIGHTS, flaw, is_whole, no_safetensors, shards

Progress = Callable[[int, int], None]

_PLAIN_NAME = re.compile(r"\w[\w.-]*", re.ASCII)  # no folders, so no ONNX copies and no way out of the target
_SETTINGS = (".json", ".jinja", ".txt", ".model", ".tiktoken")
_CHUNK_BYTES = 256 * 1024
_ATTEMPTS = 3  # in a row that bring nothing new
_LISTING_SECONDS = 30


class _File(NamedTuple):
    name: str
    url: str
    size: int
    sha256: str | None  # the hub gives it for large files only


def download(hub_id: str, folder: Path | None, check: Callable[[Path], object], progress: Progress) -> Path:
    """Completes `folder`, or without one a snapshot in the hub's cache."""
    repository = Path(constants.HF_HUB_CACHE, "models--" + hub_id.replace("/", "--"))
    try:
        # A resumed download keeps to its revision, so that shards of two revisions are never mixed.
        begun = (folder / UNFINISHED).read_text("ascii") if folder and (folder / UNFINISHED).exists() else None
        revision, files = _needed_files(hub_id, begun or None, check)
        if folder:
            _refuse_to_replace(files, folder)
        target = folder or repository / "snapshots" / revision
        (target / UNFINISHED).parent.mkdir(parents=True, exist_ok=True)
        total = sum(file.size for file in files)
        with _locked(target, lambda: progress(0, total)):
            if wanted := [file for file in files if not _is_there(file, target)]:
                (target / UNFINISHED).write_text(revision, "ascii")
                _fetch_all(wanted, target, total, progress)
            if not folder:
                (repository / "refs").mkdir(exist_ok=True)
                (repository / "refs" / "main").write_text(revision, "ascii")
            (target / UNFINISHED).unlink(missing_ok=True)
    except (httpx.HTTPError, OSError) as error:
        raise FoveaError(_explanation(error, hub_id, folder or repository)) from error
    progress(total, total)
    return target


def _needed_files(hub_id: str, revision: str | None, check: Callable[[Path], object]) -> tuple[str, list[_File]]:
    listing = hub.HfApi().model_info(hub_id, revision=revision, files_metadata=True, timeout=_LISTING_SECONDS)
    entries = {entry.rfilename: entry for entry in listing.siblings or () if _PLAIN_NAME.fullmatch(entry.rfilename)}
    if not listing.sha or not listing.sha.isalnum():
        raise FoveaError(f"The hub named no revision of {hub_id}. Check HF_ENDPOINT.")
    if WEIGHTS not in entries and INDEX not in entries:
        raise FoveaError(f"{hub_id} cannot be used: {no_safetensors(list(entries))}. Choose a safetensors release.")

    def described(name: str) -> _File:
        if name not in entries:
            raise FoveaError(f"{hub_id} cannot be used: it lacks {name}. Choose a release in transformers' format.")
        entry, url = entries[name], hub.hf_hub_url(hub_id, name, revision=listing.sha)
        size = hub.get_hf_file_metadata(url).size if entry.size is None else entry.size  # mirrors list no sizes
        return _File(name, url, size or 0, entry.lfs.sha256 if entry.lfs else None)

    with tempfile.TemporaryDirectory() as preview:  # so that a refused model leaves nothing behind
        hub.hf_hub_download(hub_id, described("config.json").name, revision=listing.sha, local_dir=preview)
        check(Path(preview))
        if WEIGHTS not in entries:
            hub.hf_hub_download(hub_id, INDEX, revision=listing.sha, local_dir=preview)
        weights = [WEIGHTS] if WEIGHTS in entries else shards(Path(preview))
    return listing.sha, [described(name) for name in (*(n for n in entries if n.endswith(_SETTINGS)), *weights)]


def _is_there(file: _File, folder: Path) -> bool:
    return (folder / file.name).exists() and _size(folder / file.name) == file.size


def _refuse_to_replace(files: list[_File], folder: Path) -> None:
    """Only truncated weights are fetched again. Any other file that differs from the hub's is the user's work."""
    for file in files:
        path = folder / file.name
        if path.exists() and not _is_there(file, folder) and (path.suffix != ".safetensors" or is_whole(path)):
            raise FoveaError(
                f"The model in {folder} cannot be used: {flaw(folder)}. Its {file.name} is not the hub's, so nothing "
                "was downloaded over it. Mend the folder yourself, or rename it to get a fresh download."
            )


def _fetch_all(wanted: list[_File], folder: Path, total: int, progress: Progress) -> None:
    done = total - sum(file.size for file in wanted)
    needed = total - done - sum(_size(_part(file, folder)) for file in wanted)
    if needed > (free := shutil.disk_usage(folder).free):
        raise FoveaError(f"The model needs {needed / 1e9:.1f} GB more in {folder}, and {free / 1e9:.1f} GB are free.")
    for file in wanted:
        _fetch(file, folder, lambda position: progress(done + position, total))  # noqa: B023 (not kept)
        done += file.size


def _fetch(file: _File, folder: Path, advance: Callable[[int], None]) -> None:
    part = _part(file, folder)
    part.touch()
    failures, furthest = 0, _size(part)
    while (had := _size(part)) < file.size:
        try:
            _append(file, part, advance)
            if _size(part) < file.size:
                raise httpx.ReadError(f"it sent only a part of {file.name}")
        except httpx.TransportError:
            failures = 0 if _size(part) > furthest else failures + 1
            furthest = max(furthest, _size(part))
            if failures == _ATTEMPTS:
                raise
    if had != file.size or (file.sha256 and _sha256(part, lambda: advance(had)) != file.sha256):
        part.unlink()
        raise FoveaError(f"{file.name} arrived damaged and was discarded. Run again to fetch it anew.")
    part.replace(folder / file.name)


def _append(file: _File, part: Path, advance: Callable[[int], None]) -> None:
    headers = build_hf_headers() | {"Accept-Encoding": "identity", "Range": f"bytes={_size(part)}-"}
    with hub.get_session().stream("GET", file.url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
        hub.hf_raise_for_status(reply)
        with open(part, "ab" if reply.status_code == 206 else "wb") as output:  # a proxy may ignore the range
            for chunk in reply.iter_bytes(_CHUNK_BYTES):
                output.write(chunk)
                advance(output.tell())


def _sha256(path: Path, tick: Callable[[], None]) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(64 * _CHUNK_BYTES):
            digest.update(chunk)
            tick()
    return digest.hexdigest()


def _part(file: _File, folder: Path) -> Path:
    return folder / UNFINISHED.parent / f"{file.name}.part"


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _locked(folder: Path, tick: Callable[[], None]) -> AbstractContextManager[object]:
    """Waits for any other program that is downloading the same model."""
    while True:
        tick()
        with suppress(Timeout):
            return FileLock(folder / UNFINISHED.parent / "lock").acquire(timeout=0.5)


def _explanation(error: BaseException, hub_id: str, folder: Path) -> str:
    log_in = "log in with `hf auth login`, or set HF_TOKEN to a token from https://huggingface.co/settings/tokens"
    match error:
        case errors.LocalEntryNotFoundError() if error.__cause__:  # hf_hub_download's wrapping of a failed request
            return _explanation(error.__cause__, hub_id, folder)
        case errors.GatedRepoError():
            return f"{hub_id} is gated. Accept its licence at https://huggingface.co/{hub_id}, then {log_in}."
        case errors.RepositoryNotFoundError():
            return f"There is no model {hub_id} on disk or on the hub. Check its spelling. If it is private, {log_in}."
        case errors.RevisionNotFoundError():
            return f"{hub_id} was replaced during its download. Delete {folder} and run again."
        case errors.OfflineModeIsEnabled():
            return (
                f"{hub_id} is not whole on disk, and HF_HUB_OFFLINE forbids a download. "
                "Unset it, or copy the model here."
            )
        case errors.HfHubHTTPError():
            status = error.response.status_code
            cure = f"Check that you may use it, and {log_in}" if status in (401, 403) else "Run again later to resume"
            return f"The hub refused {hub_id} with HTTP status {status}. {cure}."
        case httpx.HTTPError():
            return (
                f"{hub_id} is not whole on disk, and the hub cannot be reached ({error}). "
                "Check the connection, or set HF_ENDPOINT to a mirror. The next run resumes the download."
            )
    return f"{hub_id} cannot be saved in {folder}: {error}. Free or unlock that folder."
