"""What the loader's dropdowns offer. Only headers are read, each once, and nothing heavy is imported."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from time import monotonic

from ...errors import FoveaError
from ..families.key_names import bare_name
from ..families.signatures import GGUF_ARCHITECTURES, is_our_encoder
from .gguf_header import MMPROJ, architecture_of, parts_of
from .model_folders import ADAPTER, INDEX, UNFINISHED, WEIGHTS, safetensors_header

Names = tuple[str, ...]

ENCODERS = "text_encoders/"  # begins the name of a file under one of ComfyUI's roots for those
SUFFIXES = ".gguf", ".safetensors"
_MANY_FOLDERS, _KEPT_SECONDS = 1000, 2
_DIFFUSION = {
    "flux",
    "sd1",
    "sdxl",
    "sd3",
    "aura",
    "hidream",
    "cosmos",
    "ltxv",
    "hyvid",
    "wan",
    "lumina2",
    "qwen_image",
}


@dataclass(frozen=True)
class Listing:
    models: list[str]
    mmprojs: list[str]
    loras: list[str]


_kept: dict[tuple[tuple[str, Path], ...], tuple[float, Listing]] = {}


def local_files(roots: Iterable[Path], encoder_roots: Iterable[Path] = ()) -> Listing:
    """Each by its path under its root. ComfyUI asks several times a prompt, so a large tree's is kept for a moment."""
    places = (*(("", Path(root)) for root in roots), *((ENCODERS, Path(root)) for root in encoder_roots))
    if places in _kept and monotonic() < _kept[places][0]:
        return _kept[places][1]
    found: dict[str, set[str]] = {"model": set(), "mmproj": set(), "lora": set()}
    folders = 0
    for lead, root in places:
        for inner, files in _folders(str(root)):
            folders += 1
            for kind, name in _offers(root, inner, files, bool(lead)):
                found[kind].add(lead + ("/".join((*inner, *name)) or "."))
    listing = Listing(*(sorted(names, key=str.casefold) for names in found.values()))
    if folders >= _MANY_FOLDERS:
        _kept[places] = monotonic() + _KEPT_SECONDS, listing
    return listing


def _folders(folder: str, inner: Names = ()) -> Iterator[tuple[Names, list[str]]]:
    """ComfyUI asks for this at every queued prompt, so a plain folder costs one listing and makes no `Path`."""
    files, children = [], []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in (entry for entry in entries if entry.name[0] != "."):
            linked = _is_link(entry)
            if not (os.path.isdir(entry) if linked else entry.is_dir()):
                files.append(entry.name)
            elif not linked or os.path.realpath(entry) not in map(os.path.realpath, Path(entry).parents):  # no loop
                children.append(entry)
    yield inner, files
    for child in children:
        yield from _folders(child.path, (*inner, child.name))


def _is_link(entry: os.DirEntry[str]) -> bool:
    if sys.platform == "win32":  # junctions too
        return bool(entry.stat(follow_symlinks=False).st_reparse_tag)
    return entry.is_symlink()


def _offers(root: Path, inner: Names, files: list[str], only_files: bool) -> Iterator[tuple[str, Names]]:
    is_model, is_adapter = "config.json" in files, ADAPTER in files
    if is_adapter and not only_files and WEIGHTS not in files and INDEX not in files:
        yield "lora", ()
    elif is_model and not only_files and not os.path.exists(os.path.join(root, *inner, UNFINISHED)):
        suffixes = {os.path.splitext(name)[1] for name in files}
        if ".gguf" not in suffixes or ".safetensors" in suffixes:
            yield "model", ()
    for name in files:
        # The shards of a folder are no models of their own.
        single = name.lower().endswith(".safetensors") and not (is_model or is_adapter)
        if (single or name.lower().endswith(".gguf")) and (kind := kind_of(Path(root, *inner, name))):
            yield kind, (name,)


def kind_of(file: Path) -> str | None:
    """Either "model" or "mmproj", or None for a file that is not ours."""
    with suppress(OSError):
        status = file.stat()
        return _kind(file, status.st_size, status.st_mtime_ns)
    return None


@lru_cache(maxsize=1 << 14)
def _kind(file: Path, *_: int) -> str | None:
    if parts_of(file.name)[0] != file.name:
        return None
    try:
        if file.suffix.lower() == ".safetensors":
            return "model" if is_our_encoder(map(bare_name, safetensors_header(file))) else None
        architecture = architecture_of(file)
    except FoveaError:
        return None
    return "model" if architecture in GGUF_ARCHITECTURES else "mmproj" if architecture == MMPROJ else None


def refuse_foreign_gguf(name: str, architecture: str) -> None:
    if architecture in GGUF_ARCHITECTURES:
        return
    if architecture == MMPROJ:
        raise FoveaError(f"{name} is an mmproj, which holds only a vision encoder. Choose its model's GGUF as model.")
    # The GGUFs that stable-diffusion.cpp writes name no architecture.
    if not architecture or architecture in _DIFFUSION:
        raise FoveaError(f"{name} is a diffusion model, or part of one. Choose the GGUF of a language model.")
    raise FoveaError(
        f"{name} has the architecture {architecture!r}, which Fovea does not read from GGUF. "
        f"Choose one of: {', '.join(sorted(GGUF_ARCHITECTURES))}."
    )
