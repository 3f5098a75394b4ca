"""Tells ComfyUI's cache when a loaded model's files have been replaced."""

from collections import Counter
from collections.abc import Hashable
from pathlib import Path

from ..engine.hub.model_folders import stamp

_loaded: dict[str, tuple[Path, Hashable]] = {}
_replacements: Counter[str] = Counter()


def remember(name: str, folder: Path) -> None:
    _loaded[name] = folder, stamp(folder)


def revision(name: str) -> int:
    """Stays as it is through a model's download, and while its files are away: a loaded model needs none."""
    if name in _loaded:
        folder, before = _loaded[name]
        if (now := stamp(folder)) and now != before:
            _loaded[name] = folder, now
            _replacements[name] += 1
    return _replacements[name]
