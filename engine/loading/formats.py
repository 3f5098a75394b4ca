"""Which source reads which files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import FoveaError
from ..hub.model_folders import ADAPTER, ADAPTER_WEIGHTS
from ..hub.resolve import find
from .gguf_file import GgufFile
from .lora import WithLora
from .source import ModelSource
from .text_encoder import TextEncoderFile
from .transformers_folder import TransformersFolder


@dataclass(frozen=True)
class Companions:
    """The files that are loaded together with a model."""

    mmproj: Path | None = None  # None looks for one beside a GGUF
    lora: Path | None = None
    lora_strength: float = 1.0
    comfyui: Path | None = None  # its folder, for the vocabulary that a text encoder lacks


ALONE = Companions()


def companions_named(
    mmproj: str | Path,
    lora: str | Path,
    lora_strength: float,
    roots: Sequence[Path] = (),
    encoders: Sequence[Path] = (),
) -> Companions:
    """From the loader's inputs. With `roots`, only what lies under them is found."""
    return Companions(
        None if mmproj in ("auto", "", None) else find("mmproj", mmproj, roots, encoders),
        None if lora in ("none", "", None) else find("LoRA", lora, roots),
        lora_strength,
    )


def open_source(path: Path, companions: Companions = ALONE) -> ModelSource:
    source, lora = _base(path, companions), companions.lora
    if lora and not math.isfinite(companions.lora_strength):
        raise FoveaError(f"lora_strength is {companions.lora_strength}. Give a number, such as 1.")
    if lora and lora.is_file() and lora.name in (ADAPTER, ADAPTER_WEIGHTS):
        lora = lora.parent
    if (path / ADAPTER).is_file() and (path / ADAPTER_WEIGHTS).is_file() and not (lora and lora.samefile(path)):
        source = WithLora(source, path, note="The LoRA adapter that lies in the model's folder was merged into it.")
    return WithLora(source, lora, companions.lora_strength) if lora and companions.lora_strength else source


def _base(path: Path, companions: Companions) -> ModelSource:
    if path.is_file() and path.suffix.lower() == ".gguf":
        return GgufFile(path, companions.mmproj)
    if companions.mmproj:
        raise FoveaError(f"An mmproj goes with a GGUF model, and {path.name} is none. Set mmproj to auto.")
    return TextEncoderFile(path, companions.comfyui) if path.is_file() else TransformersFolder(path)
