"""What an offline GPU machine lacks, as archives that tools/pack_offline.py makes and the tests unpack."""

import os
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path

from . import comfyui, llama_cpp
from .environment import with_path
from .pack import WORK

BUNDLE = WORK / "offline"


def packages_archive(python_version: str) -> Path:
    return BUNDLE / f"packages-{python_version}.tar.xz"


COMFYUI_ARCHIVE = BUNDLE / f"{comfyui.PINNED.name}.tar.xz"
CONVERTER_ARCHIVE = BUNDLE / f"{llama_cpp.PINNED.name}-converter.tar.xz"


def use_bundle() -> None:
    """Give this process and its children the bundle's packages, where it was brought along and ComfyUI's are absent."""
    archive = packages_archive("{}.{}".format(*sys.version_info))
    if not archive.exists() or find_spec("comfy_aimdo"):
        return
    packages = WORK / "offline-packages"
    _unpack(archive, packages)
    _unpack(COMFYUI_ARCHIVE, comfyui.PINNED)
    _unpack(CONVERTER_ARCHIVE, llama_cpp.PINNED)
    sys.path.insert(0, str(packages))
    os.environ.update(with_path(packages))


def _unpack(archive: Path, folder: Path) -> None:
    from filelock import FileLock

    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = Path(f"{folder}.partial")
            with tarfile.open(archive) as opened:
                opened.extractall(partial, filter="data")
            partial.rename(folder)
