"""Finds model folders on disk, and tells a whole one from a partial one. Imports nothing heavy."""

import json
import os
from collections.abc import Hashable, Iterable
from contextlib import suppress
from pathlib import Path

from ...errors import FoveaError
from .walk import walk

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
UNFINISHED = Path(".download", "revision")  # exists from before the first file of a download until after the last

_TOKENIZERS = ("tokenizer.json", "vocab.json", "*.model", "*.tiktoken")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def local_models(roots: Iterable[Path]) -> list[str]:
    """Every folder with a config.json, as its path under its root."""
    names = {
        folder.relative_to(root).as_posix()
        for root in map(Path, roots)
        for folder, files in walk(root, _is_no_loop)
        if "config.json" in files and not os.path.exists(folder / UNFINISHED)
    }
    return sorted(names, key=str.casefold)


def _is_no_loop(folder: Path) -> bool:
    return os.path.realpath(folder) not in map(os.path.realpath, folder.parents)


def flaw(folder: Path) -> str | None:
    """Why this folder is not a whole model, or None if it is."""
    if (folder / UNFINISHED).exists():
        return "its download is unfinished"
    try:
        names = os.listdir(folder)
        if WEIGHTS not in names and INDEX not in names:
            return no_safetensors(names)
        config = json.loads((folder / "config.json").read_bytes())
        weights = [WEIGHTS] if WEIGHTS in names else shards(folder)
        if short := [name for name in weights if not is_whole(folder / name)]:
            return f"{short[0]} is truncated or damaged"
        if not any(any(folder.glob(pattern)) for pattern in _TOKENIZERS):
            return "tokenizer.json is missing"
        if "vision_config" in config and not any((folder / name).exists() for name in _PROCESSORS):
            return "preprocessor_config.json is missing"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except FoveaError as error:
        return str(error)
    except (OSError, ValueError, KeyError, TypeError) as error:
        return f"its config.json or its weights cannot be read ({error})"
    return None


def stamp(folder: Path) -> Hashable:
    """Changes when the model's files do, as when a fine-tune is saved over an older one."""
    files = sorted(file for kind in ("json", "jinja", "safetensors") for file in folder.glob(f"*.{kind}"))
    return tuple((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file())


def shards(folder: Path) -> list[str]:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
        if names and all(name.endswith(".safetensors") for name in names):
            return names
    raise FoveaError(f"{INDEX} is not an index of safetensors files")


def no_safetensors(names: list[str]) -> str:
    """Words for a folder or a repository that has neither WEIGHTS nor INDEX."""
    if any(name.startswith("model-") and name.endswith(".safetensors") for name in names):
        return f"{INDEX} is missing"
    if "adapter_config.json" in names:
        return "it is a LoRA adapter, which must first be merged into its base model"
    if any(name.endswith(".gguf") for name in names):
        return "its weights are GGUF, and Fovea reads only safetensors"
    if any(name.startswith("pytorch_model") for name in names):
        return "its weights are pickle files, which can run code, and Fovea reads only safetensors"
    return f"{WEIGHTS} is missing"


def is_whole(weights: Path) -> bool:
    """Whether a safetensors file is as long as its header says."""
    with open(weights, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(length) if length < _MAX_HEADER_BYTES else b"")
        except ValueError:
            return False
    ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
    return weights.stat().st_size == 8 + length + max(ends, default=0)
