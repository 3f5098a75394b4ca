"""Chooses the files that a model needs from the hub, and fetches them."""

import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from json import JSONDecodeError
from pathlib import Path

import huggingface_hub as hub
from filelock import FileLock, Timeout
from huggingface_hub import errors

from ...errors import FoveaError
from .fetch import NOT_THE_HUB, Progress, RemoteFile, awaited, fetch_all, fetch_start, size_of
from .gguf_file_names import best_mmproj, quantisation_in
from .gguf_header import architecture_of, parts_of
from .hub_internals import constants, httpx
from .model_files import refuse_foreign_gguf
from .model_folders import ADAPTER_WEIGHTS, INDEX, UNFINISHED, WEIGHTS, flaw, is_whole, no_safetensors, weight_files

_PLAIN_NAME = re.compile(r"\w[\w.-]*", re.ASCII)  # no folders, so no ONNX copies and no way out of the target
_GGUF_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*\.gguf", re.ASCII)
_SETTINGS = (".json", ".jinja", ".txt", ".model", ".tiktoken")
_LISTING_SECONDS = 30


def download(hub_id: str, folder: Path | None, check: Callable[[Path], object], progress: Progress) -> Path:
    """Completes `folder`, or without one a snapshot in the hub's cache."""
    with _explained(hub_id, folder):
        # A resumed download keeps to its revision, so that shards of two revisions are never mixed.
        begun = (folder / UNFINISHED).read_text("ascii") if folder and (folder / UNFINISHED).exists() else None
        repository = _Repository(hub_id, begun or None, progress)
        files = _folder_files(repository, check)
        if folder:
            _refuse_to_replace(files, folder)
        with repository.target(folder, files) as target:
            if wanted := [file for file in files if not _is_there(file, target)]:
                (target / UNFINISHED).write_text(repository.revision, "ascii")
                fetch_all(wanted, target, _total(files), progress)
            (target / UNFINISHED).unlink(missing_ok=True)
    return target


def download_gguf(hub_id: str, quantisation: str, folder: Path | None, progress: Progress) -> Path:
    """One GGUF and its mmproj. The file that is returned comes last, so once it is there all are."""
    with _explained(hub_id, folder):
        repository = _Repository(hub_id, None, progress)
        paths = {path.rpartition("/")[2]: path for path in repository.entries if _GGUF_NAME.fullmatch(path)}
        if len(matches := ggufs_named(quantisation, paths)) != 1:
            offered = ", ".join(matches or ggufs_named("", paths)) or "no GGUF files"
            raise FoveaError(
                f"{hub_id} has {len(matches)} files for {quantisation}. It offers {offered}. "
                f"Name one by its quantisation or in full, as in {hub_id}:Q4_K_M."
            )
        (name,) = matches
        mmprojs = [other for other in paths if "mmproj" in other.lower()]
        # Where their names do not tell, the loader chooses by what they hold.
        seeing = [best] if (best := best_mmproj(name, mmprojs)) else mmprojs
        files = [repository.file(paths.get(part, part)) for part in (*seeing, *reversed(parts_of(name)))]
        with tempfile.TemporaryDirectory() as preview:
            fetch_start(files[-1], Path(preview, name), repository.tick)
            refuse_foreign_gguf(f"{hub_id}'s {name}", architecture_of(Path(preview, name)))
        with repository.target(folder, files) as target:
            fetch_all([file for file in files if not (target / file.name).exists()], target, _total(files), progress)
    return target / name


def ggufs_named(quantisation: str, names: Iterable[str]) -> list[str]:
    """The models among the files that have this quantisation or this very name. For "", all of them."""
    models = [name for name in names if "mmproj" not in name.lower() and parts_of(name)[0] == name]
    return sorted(name for name in models if quantisation.lower() in ("", name.lower(), quantisation_in(name)))


class _Repository:
    def __init__(self, hub_id: str, revision: str | None, progress: Progress) -> None:
        self.hub_id, self._progress, self.tick = hub_id, progress, partial(progress, 0, 1)
        ask = partial(hub.HfApi().model_info, hub_id, files_metadata=True, timeout=_LISTING_SECONDS)
        listing = awaited(ask, self.tick)
        if revision not in (None, listing.sha):  # asked for only then, since some mirrors list no revision but main
            listing = awaited(partial(ask, revision=revision), self.tick)
        if not listing.sha or not listing.sha.isalnum():
            raise FoveaError(f"The hub named no revision of {hub_id}. Check HF_ENDPOINT.")
        self.revision: str = listing.sha
        self.entries = {entry.rfilename: entry for entry in listing.siblings or ()}

    def file(self, path: str) -> RemoteFile:
        if path not in self.entries:
            raise FoveaError(f"{self.hub_id} cannot be used: it lacks {path}. Choose another release.")
        entry, url = self.entries[path], hub.hf_hub_url(self.hub_id, path, revision=self.revision)
        size = entry.size
        if size is None:  # mirrors list no sizes
            size = awaited(partial(hub.get_hf_file_metadata, url), self.tick).size
        return RemoteFile(path.rpartition("/")[2], url, size or 0, entry.lfs.sha256 if entry.lfs else None)

    @contextmanager
    def target(self, folder: Path | None, files: list[RemoteFile]) -> Iterator[Path]:
        target, total = folder or _cached(self.hub_id) / "snapshots" / self.revision, _total(files)
        (target / UNFINISHED).parent.mkdir(parents=True, exist_ok=True)
        with _locked(target, lambda: self._progress(0, total)):
            yield target
            if not folder:
                (_cached(self.hub_id) / "refs").mkdir(exist_ok=True)
                (_cached(self.hub_id) / "refs" / "main").write_text(self.revision, "ascii")
        self._progress(total, total)


def _folder_files(repository: _Repository, check: Callable[[Path], object]) -> list[RemoteFile]:
    hub_id, names = repository.hub_id, [name for name in repository.entries if _PLAIN_NAME.fullmatch(name)]
    if WEIGHTS not in names and INDEX not in names:
        ggufs = ggufs_named("", filter(_GGUF_NAME.fullmatch, repository.entries))
        offered = sorted({quantisation_in(path).upper() or path for path in ggufs})
        cure = f"Add one of :{', :'.join(offered)} to its id" if offered else "Choose another release"
        raise FoveaError(f"{hub_id} cannot be used: {no_safetensors(list(repository.entries))}. {cure}.")
    # A refused model leaves nothing behind. A cancelled request may still be writing here.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as preview:
        look_at = partial(hub.hf_hub_download, hub_id, revision=repository.revision, local_dir=preview)
        awaited(partial(look_at, repository.file("config.json").name), repository.tick)
        check(Path(preview))
        if INDEX in names:
            awaited(partial(look_at, INDEX), repository.tick)
        weights = weight_files(Path(preview), names)
    others = [name for name in names if name.endswith(_SETTINGS) or name == ADAPTER_WEIGHTS]
    if strays := [name for name in weights if name not in names]:
        raise FoveaError(f"{hub_id} cannot be used: it lacks {strays[0]}. Choose another release.")
    return [repository.file(name) for name in (*others, *weights)]


def _cached(hub_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "models--" + hub_id.replace("/", "--"))


def _total(files: list[RemoteFile]) -> int:
    return sum(file.size for file in files)


def _is_there(file: RemoteFile, folder: Path) -> bool:
    return (folder / file.name).exists() and size_of(folder / file.name) == file.size


def _refuse_to_replace(files: list[RemoteFile], folder: Path) -> None:
    """Only truncated weights are fetched again. Any other file that differs from the hub's is the user's work."""
    for file in files:
        path = folder / file.name
        if path.exists() and not _is_there(file, folder) and (path.suffix != ".safetensors" or is_whole(path)):
            raise FoveaError(
                f"The model in {folder} cannot be used: {flaw(folder)}. Its {file.name} is not the hub's, so nothing "
                "was downloaded over it. Mend the folder yourself, or rename it to get a fresh download."
            )


def _locked(folder: Path, tick: Callable[[], None]) -> AbstractContextManager[object]:
    """Waits for any other program that is downloading the same model."""
    while True:
        tick()
        with suppress(Timeout):
            return FileLock(folder / UNFINISHED.parent / "lock").acquire(timeout=0.5)


@contextmanager
def _explained(hub_id: str, folder: Path | None) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, OSError, JSONDecodeError) as error:
        raise FoveaError(_explanation(error, hub_id, folder or _cached(hub_id))) from error


def _explanation(error: BaseException, hub_id: str, folder: Path) -> str:
    log_in = "log in with `hf auth login`, or set HF_TOKEN to a token from https://huggingface.co/settings/tokens"
    replaced = f"{hub_id} was replaced during its download. Delete {folder} and run again."
    match error:
        case errors.LocalEntryNotFoundError() if error.__cause__:  # hf_hub_download's wrapping of a failed request
            return _explanation(error.__cause__, hub_id, folder)
        case JSONDecodeError() | errors.FileMetadataError():
            return f"The list of {hub_id}'s files did not arrive: {NOT_THE_HUB}"
        case errors.GatedRepoError():
            return f"{hub_id} is gated. Accept its licence at https://huggingface.co/{hub_id}, then {log_in}."
        case errors.RepositoryNotFoundError():
            return f"There is no model {hub_id} on disk or on the hub. Check its spelling. If it is private, {log_in}."
        case errors.RevisionNotFoundError():
            return replaced
        case errors.HfHubHTTPError(response=answer) if answer.status_code == 404 and "/revision/" in answer.url.path:
            return replaced  # a mirror's way of saying so
        case errors.OfflineModeIsEnabled():
            return (
                f"{hub_id} is not whole on disk, and HF_HUB_OFFLINE forbids a download. "
                "Unset it, or copy the model here."
            )
        case errors.HfHubHTTPError():
            status = error.response.status_code
            check = f"Check its spelling and that you may use it, and {log_in}"  # a mirror may deny what it lacks
            cure = check if status in (401, 403) else "Run again later to resume"
            return f"The hub refused {hub_id} with HTTP status {status}. {cure}."
        case httpx.HTTPError():
            return (
                f"{hub_id} is not whole on disk, and the hub cannot be reached ({error}). "
                "Check the connection, or set HF_ENDPOINT to a mirror. The next run resumes the download."
            )
    return f"{hub_id} cannot be saved in {folder}: {error}. Free or unlock that folder."
