"""What a folder's config.json says the model is. No code in the folder is ever run."""

import json
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from ...errors import FoveaError

TEXT_ONLY = ("qwen2", "qwen3", "gemma3_text")

# The formats that transformers runs without fetching kernels, and the packages that each needs.
_PACKAGES = {
    "bitsandbytes": ("bitsandbytes", "accelerate"),
    "awq": ("gptqmodel", "accelerate"),
    "gptq": ("gptqmodel", "optimum", "accelerate"),
    "compressed-tensors": ("compressed-tensors", "accelerate"),
}


@dataclass(frozen=True)
class Architecture:
    config: Any
    model_class: Any
    fp8_block: tuple[int, int] | None = None  # the weights that share a scale in an FP8 checkpoint
    library_format: str | None = None  # another library's quantisation, which transformers runs
    library_bits: int | None = None  # None where the weights are unpacked as they load

    @property
    def text_only(self) -> bool:
        return self.config.model_type in TEXT_ONLY

    def skeleton(self) -> Any:
        """The model's modules and shapes, without memory."""
        with torch.device("meta"):
            return self.model_class._from_config(type(self.config).from_dict(self.config.to_dict()))


def read_architecture(folder: Path) -> Architecture:
    try:
        settings = json.loads((folder / "config.json").read_bytes())
        kind = settings["model_type"]
        known = kind in transformers.CONFIG_MAPPING
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FoveaError(
            f"{folder} has no usable config.json ({type(error).__name__}: {error}). "
            "Choose a model in transformers' format, or download it again."
        ) from error
    if not known:
        raise FoveaError(
            f"transformers {transformers.__version__} does not know the model type {kind!r}, and Fovea runs no code "
            "from a model's folder. Update transformers, or choose a Qwen-VL, Gemma or SmolVLM model."
        )
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:
        raise FoveaError(f"{folder / 'config.json'} is not valid ({error}). Download the model again.") from error
    classes: Any = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if kind in TEXT_ONLY
        else transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    if type(config) not in classes:
        raise FoveaError(
            f"This is a {kind!r} model, which Fovea does not run. "
            "Choose an image-text model, or a text-only Qwen2, Qwen3 or Gemma 3."
        )
    return _with_format(config, classes[type(config)], settings)


def _with_format(config: Any, model_class: Any, settings: dict[str, Any]) -> Architecture:
    stored = settings.get("quantization_config") or (settings.get("text_config") or {}).get("quantization_config")
    if not stored:
        return Architecture(config, model_class)
    method = "bitsandbytes" if "load_in_4bit" in stored or "load_in_8bit" in stored else stored.get("quant_method")
    if method == "fp8" and stored.get("weight_block_size"):
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)  # transformers would fetch kernels for it
        rows, columns = stored["weight_block_size"]
        return Architecture(config, model_class, fp8_block=(rows, columns))
    if method not in _PACKAGES:
        raise FoveaError(
            f"This checkpoint is quantised as {method or 'an unnamed format'!r}, which Fovea does not read. "
            "Choose the original model, and set precision to int8 or int4."
        )
    if absent := [package for package in _PACKAGES[method] if find_spec(package.replace("-", "_")) is None]:
        raise FoveaError(
            f"This {method} checkpoint needs a package that is not installed (pip install {' '.join(absent)}). "
            "Or choose the original model and set precision to int8 or int4, which needs none."
        )
    if method == "compressed-tensors":
        # Its package would unpack them in the first forward pass, after their memory has been counted.
        config.quantization_config = {**stored, "dequantize": True}
        return Architecture(config, model_class, library_format=method)
    if method == "awq" and (dense := stored.get("modules_to_not_convert")):
        # AWQ means any part of a name, such as "visual", and transformers matches from a name's start.
        config.quantization_config = {**stored, "modules_to_not_convert": [f".*{re.escape(name)}" for name in dense]}
    bits = stored.get("bits", 8 if stored.get("load_in_8bit") else 4)
    return Architecture(config, model_class, library_format=method, library_bits=bits)
