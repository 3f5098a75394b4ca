"""Tells a whole model folder from a partial one, and which of its files hold the weights. Imports nothing heavy."""

import json
import os
import re
from collections.abc import Collection, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import FoveaError
from .gguf_header import parts_of

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
UNFINISHED = Path(".download", "revision")  # exists from before the first file of a download until after the last

_TOKENIZERS = ("tokenizer.json", "vocab.json", "*.model", "*.tiktoken")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_SHARD = re.compile(r"model-\d+-of-(\d+)\.safetensors")
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def flaw(folder: Path) -> str | None:
    """Why this folder is not a whole model, or None if it is."""
    if (folder / UNFINISHED).exists():
        return "its download is unfinished"
    try:
        names = os.listdir(folder)
        if WEIGHTS not in names and INDEX not in names:
            return no_safetensors(names)
        config = json.loads((folder / "config.json").read_bytes())
        if short := [name for name in weight_files(folder, names) if not is_whole(folder / name)]:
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


def stamp(path: Path) -> Hashable:
    """Changes when a model's files do, as when a fine-tune is saved over an older one."""
    files = [path.with_name(name) for name in parts_of(path.name)] if path.is_file() else []
    files += sorted(file for kind in ("json", "jinja", "safetensors") for file in path.glob(f"*.{kind}"))
    return tuple((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file())


def weight_files(folder: Path, present: Collection[str]) -> list[str]:
    """Which of the files `present` hold the weights, or should. Before a download, `folder` has only the index."""
    if INDEX not in present:
        return [WEIGHTS]
    places = _weight_map(folder)
    named = sorted(set(places.values()))
    if found := [name for name in named if name in present]:
        return found if found != named and _hold_all(folder, found, places) else named
    # Tools that save a model again in fewer files leave the old index behind, or copy it from the original.
    others = sorted(name for name in present if _SHARD.fullmatch(name))
    if {int(_SHARD.sub(r"\1", name)) for name in others} == {len(others)}:
        return others
    return [WEIGHTS] if WEIGHTS in present else named


def _hold_all(folder: Path, names: list[str], keys: Collection[str]) -> bool:
    with suppress(FoveaError, OSError):
        return {key for name in names for key in safetensors_header(folder / name)}.issuperset(keys)
    return False


def _weight_map(folder: Path) -> dict[str, str]:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        places: dict[str, str] = json.loads((folder / INDEX).read_bytes())["weight_map"]
        if places and all(name.endswith(".safetensors") for name in places.values()):
            return places
    raise FoveaError(f"{INDEX} is not an index of safetensors files")


def no_safetensors(names: list[str]) -> str:
    """Words for a folder or a repository that has neither WEIGHTS nor INDEX."""
    if any(name.startswith("model-") and name.endswith(".safetensors") for name in names):
        return f"{INDEX} is missing"
    if ADAPTER in names:
        return "it is a LoRA adapter, which goes in `lora`, with its base model as `model`"
    if any(name.endswith(".gguf") for name in names):
        return "its weights are GGUF, of which one file must be named"
    if any(name.startswith("pytorch_model") for name in names):
        return "its weights are pickle files, which can run code, and Fovea reads only safetensors and GGUF"
    return f"{WEIGHTS} is missing"


def safetensors_header(file: Path) -> dict[str, Any]:
    """Each tensor's `dtype` and `shape`, and any `__metadata__`, once the file is as long as they say."""
    with open(file, "rb") as opened, suppress(ValueError, KeyError, TypeError, AttributeError, IndexError):
        length = int.from_bytes(opened.read(8), "little")
        header: dict[str, Any] = json.loads(opened.read(length) if length < _MAX_HEADER_BYTES else b"")
        ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
        if file.stat().st_size == 8 + length + max(ends, default=0):
            return header
    raise FoveaError(f"{file} is truncated or damaged. Delete it and download it again.")


def is_whole(weights: Path) -> bool:
    with suppress(FoveaError):
        return safetensors_header(weights) is not None
    return False
