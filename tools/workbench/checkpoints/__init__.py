"""Models with random weights, in every family's real architecture, for tests and benchmarks."""

import gc
import hashlib
import os
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from ..pack import ROOT, WORK
from .architectures import RELEASE_OF_FAMILY, RELEASES

FAMILIES = tuple(RELEASE_OF_FAMILY)
TEXT_ONLY = tuple(family for family in FAMILIES if "vision_config" not in RELEASES[RELEASE_OF_FAMILY[family]])
REAL_CONFIGS = Path(os.environ.get("FOVEA_REAL_CONFIGS", ROOT.parent / "shared" / "models"))


def tiny_checkpoint(family: str) -> Path:
    """A few narrow layers with the release's head dims. Shared between tests: copy it before changing it."""

    def save(folder: Path) -> None:
        from .build import tiny

        for part in tiny(family):
            part.save_pretrained(folder)

    return _built_once(family, save)


def real_config_checkpoint(release: str) -> Path | None:
    """A release's own config, processor settings and template, cut in depth and width. None without a copy of them."""
    from .borrowed import save_from_real_config

    source = REAL_CONFIGS / release
    return _built_once(release, lambda folder: save_from_real_config(source, folder)) if source.is_dir() else None


def smollm_in_qwen() -> Path:
    """SmolLM2's trained weights as the decoder of a Qwen2.5-VL with a random vision encoder. Downloads SmolLM2."""
    from .borrowed import save_smollm_in_qwen

    return _built_once("smollm_in_qwen", save_smollm_in_qwen)


def full_size(
    release: str, device: torch.device | str, dtype: torch.dtype = torch.bfloat16, layers: int | None = None
) -> tuple[Any, Any]:
    """A model and its processor. Its stop tokens are never likely, so every answer runs to its token limit."""
    from .build import released

    return released(release.removesuffix("-Instruct").removesuffix("-it"), torch.device(device), dtype, layers)


def full_size_checkpoint(release: str) -> Path:
    """`full_size` on disk, in bf16. It is many gigabytes, so it goes in the system's temporary folder."""

    def save(folder: Path) -> None:
        model, processor = full_size(release, "cuda" if torch.cuda.is_available() else "cpu")
        model.save_pretrained(folder, max_shard_size="5GB")
        processor.save_pretrained(folder)
        del model
        gc.collect()
        torch.cuda.empty_cache()

    return _built_once(release, save, Path(tempfile.gettempdir()) / "fovea")


def _built_once(name: str, save: Callable[[Path], None], root: Path = WORK) -> Path:
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    folder = root / "checkpoints" / f"{version('transformers')}-{hashlib.sha256(source).hexdigest()[:8]}" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = folder.with_name(f"{name}.partial")
            save(partial)
            partial.rename(folder)
    return folder
