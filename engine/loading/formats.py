"""Which source reads which files."""

from pathlib import Path

from .source import ModelSource
from .transformers_folder import TransformersFolder


def open_source(path: Path) -> ModelSource:
    return TransformersFolder(path)
