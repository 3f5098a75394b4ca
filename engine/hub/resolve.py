"""Turns a model's name into a file or a whole folder on disk, downloading only what is not there."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ...errors import FoveaError
from .catalogue import CATALOGUE
from .download import download, download_gguf, ggufs_named
from .fetch import Progress
from .hub_internals import constants
from .model_files import ENCODERS, SUFFIXES
from .model_folders import UNFINISHED, flaw
from .typed_path import typed_path

_HUB_ID = re.compile(r"(?!.*(\.\.|--))\w([\w.-]{0,94}\w)?/\w([\w.-]{0,94}\w)?", re.ASCII)
_HUB_FILE = re.compile(r"/(?:blob|resolve)/main/(?:.*/)?(?=[^/]+\.gguf$)")
_HUB_PAGE = re.compile(r"(?:https://)?(?:huggingface|hf)\.co/([^?#]+?)(?:/tree/main)?/?(?:[?#].*)?")


def resolve(
    model: str | Path,
    roots: Sequence[Path] = (),
    *,
    encoder_roots: Sequence[Path] = (),
    check: Callable[[Path], object] | None = None,
    progress: Progress | None = None,
) -> Path:
    """Where `model` is: a folder or a file (with `roots`, only under them), or a hub id, which may end in :Q4_K_M.

    A download goes to roots[0]/owner/name, or without roots to the hub's cache. Before it, `check` gets a folder that
    holds the model's config.json. `progress` gets the bytes done and in all, and may raise to cancel.
    """
    name = typed_path("model", model).removesuffix("/tree/main")
    if address := _HUB_PAGE.fullmatch(name):
        name = _HUB_FILE.sub(":", address[1])
    if not name:
        raise FoveaError("No model was named. Give a model's folder, or a hub id such as Qwen/Qwen3-VL-4B-Instruct.")
    hub_id, _, quantisation = name.rpartition(":")
    if quantisation and _HUB_ID.fullmatch(hub_id):
        return _gguf(hub_id, quantisation, roots, progress or (lambda *_: None))
    if name.lower().endswith(SUFFIXES) and not any(map(os.path.isdir, _places(name, roots))):
        return find("model", name, roots, encoder_roots)
    folders = [folder for folder in _places(name, roots) if os.path.isdir(folder)]
    if whole := next((folder for folder in folders if not flaw(folder)), None):
        return whole

    name = name.rstrip("/")
    listed = any(release.hub_id == name for release in CATALOGUE)
    resumable = [folder for folder in folders if roots and (listed or (folder / UNFINISHED).exists())]
    # Any other folder of this name is the user's own work: it is neither written to nor passed over.
    own = [folder for folder in folders if folder not in resumable and any(folder.glob("[!.]*"))]
    if own or not _HUB_ID.fullmatch(name):
        raise FoveaError(_not_found(name, own or folders, roots))

    copies = [Path(root, name.partition("/")[2]) for root in roots if listed]  # as `git clone` names it
    for folder in (*copies, *_snapshots(name, [*roots, Path(constants.HF_HUB_CACHE)])):
        if not flaw(folder):
            return folder

    target = (resumable[0] if resumable else Path(roots[0], name)) if roots else None
    folder = download(name, target, check or (lambda _: None), progress or (lambda *_: None))
    if reason := flaw(folder):
        raise FoveaError(f"{name} was downloaded to {folder}, but cannot be used: {reason}. Choose another model.")
    return folder


def find(role: str, name: str | Path, roots: Sequence[Path] = (), encoder_roots: Sequence[Path] = ()) -> Path:
    """A file or a folder that must be on disk already."""
    typed = typed_path(role, name)
    places = list(_places(typed, roots))
    if encoder_roots and (inner := typed.replace("\\", "/")).startswith(ENCODERS):
        places += _places(inner.removeprefix(ENCODERS), encoder_roots)
    if found := next(filter(os.path.exists, places), None):
        return found
    where = f" under {' or '.join(map(str, (*roots, *encoder_roots)))}" if roots else ""
    raise FoveaError(f"There is no {role} {typed}{where}. Check its path, or choose another.")


def _gguf(hub_id: str, quantisation: str, roots: Sequence[Path], progress: Progress) -> Path:
    folders = [Path(root, hub_id) for root in roots]
    for folder in (*folders, *_snapshots(hub_id, [*roots, Path(constants.HF_HUB_CACHE)])):
        if len(found := ggufs_named(quantisation, [file.name for file in folder.glob("*.gguf")])) == 1:
            return folder / found[0]
    return download_gguf(hub_id, quantisation, folders[0] if roots else None, progress)


def _places(name: str, roots: Sequence[Path]) -> Iterator[Path]:
    if not roots:
        yield Path(os.path.expanduser(name))
    for root in roots:
        # Links are left unresolved: a folder that the user linked into a root counts as under it.
        place = Path(os.path.abspath(Path(root, name.replace("\\", "/"))))
        if place.is_relative_to(os.path.abspath(root)):
            yield place


def _snapshots(hub_id: str, caches: Sequence[Path]) -> Iterator[Path]:
    for cache in caches:
        repository = Path(cache, "models--" + hub_id.replace("/", "--"))
        if (main := repository / "refs" / "main").is_file():
            yield repository / "snapshots" / main.read_text("ascii").strip()
        yield from sorted(repository.glob("snapshots/*"), key=os.path.getmtime, reverse=True)


def _not_found(name: str, folders: Sequence[Path], roots: Sequence[Path]) -> str:
    if folders:
        return (
            f"The model in {folders[0]} cannot be used: {flaw(folders[0])}. A model's folder needs config.json, "
            "all of its safetensors files, and the files of its tokenizer and processor."
        )
    where = f"a folder under {' or '.join(map(str, roots))}" if roots else "a folder"
    cure = "Put its folder there, or add its place to extra_model_paths.yaml as LLM" if roots else "Check the path"
    return f"The model {name} is neither {where} nor a hub id such as Qwen/Qwen3-VL-4B-Instruct. {cure}."
