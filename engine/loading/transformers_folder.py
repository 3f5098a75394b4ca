"""A folder in transformers' format. Only safetensors are read, and no code in it is ever run."""

import json
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ...errors import FoveaError
from ..families.registry import is_text_only
from ..hub.model_folders import INDEX, WEIGHTS, shards, stamp
from .safetensors_file import SafetensorsFile
from .source import Architecture, Stored
from .weights import tokenizer_of

_SCALE_SUFFIX = "_scale_inv"
# The formats that transformers runs without fetching kernels, and the packages that each needs.
_PACKAGES = {
    "bitsandbytes": ("bitsandbytes", "accelerate"),
    "awq": ("gptqmodel", "accelerate"),
    "gptq": ("gptqmodel", "optimum", "accelerate"),
    "compressed-tensors": ("compressed-tensors", "accelerate"),
}


@dataclass
class TransformersFolder:
    path: Path

    @cached_property
    def architecture(self) -> Architecture:
        return _read_architecture(self.path)

    def stamp(self) -> Hashable:
        return stamp(self.path)

    def processor(self) -> Any:
        _ = self._weight_files  # raises if one is missing
        return _load_processor(self.path, self.architecture)

    def generation_config(self) -> Any:
        if not (self.path / "generation_config.json").is_file():
            return transformers.GenerationConfig.from_model_config(self.architecture.config)
        try:
            return transformers.GenerationConfig.from_pretrained(self.path, local_files_only=True)
        except (OSError, ValueError, TypeError) as error:
            raise FoveaError(
                f"generation_config.json in {self.path} is not valid ({error}). Download it again."
            ) from error

    @contextmanager
    def tensors(self, dtype: torch.dtype, watch: Callable[[], None]) -> Iterator[dict[str, Stored]]:
        """Block-scaled FP8 weights come out in `dtype`, multiplied by their scales."""
        folder, fp8_block = self.path, self.architecture.fp8_block
        holders: dict[str, SafetensorsFile] = {}

        def read(key: str) -> Tensor:
            watch()
            tensor = holders[key].get_tensor(key)
            scale = key + _SCALE_SUFFIX
            if fp8_block and scale in holders:
                return _scaled(key, tensor, holders[scale].get_tensor(scale), fp8_block, dtype)
            if tensor.ndim >= 2 and tensor.element_size() == 1 and tensor.dtype != torch.bool:
                raise FoveaError(
                    f"{key} in {folder} is stored as {tensor.dtype} without scales that Fovea can read. "
                    "Choose the original model, and set precision to int8 or int4."
                )
            return tensor

        with ExitStack() as opened:
            for file in self._weight_files:
                holder = opened.enter_context(closing(SafetensorsFile(file)))
                holders.update(dict.fromkeys(holder.keys, holder))
            yield {key: Stored(read, key) for key in holders if not (fp8_block and key.endswith(_SCALE_SUFFIX))}

    @cached_property
    def _weight_files(self) -> list[Path]:
        if (self.path / WEIGHTS).is_file():
            return [self.path / WEIGHTS]
        if not (self.path / INDEX).is_file():
            raise FoveaError(
                f"{self.path} has no model.safetensors, and Fovea loads no other format. "
                "Finish its download, or choose a safetensors release."
            )
        files = [self.path / name for name in shards(self.path)]
        if absent := [file.name for file in files if not file.is_file()]:
            raise FoveaError(f"{self.path} lacks {', '.join(absent)}. Finish its download.")
        return files


def _load_processor(folder: Path, architecture: Architecture) -> Any:
    loader: Any = transformers.AutoTokenizer if architecture.text_only else transformers.AutoProcessor
    try:
        processor = loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except ImportError as error:
        raise FoveaError(f"This model's processor needs a package that is not installed: {error}") from error
    except Exception as error:
        raise FoveaError(
            f"The tokenizer or processor in {folder} cannot be loaded ({type(error).__name__}: {error}). "
            "Copy its files from the original model, or download it again."
        ) from error
    # Without their files, transformers makes a tokenizer with no vocabulary, or leaves the images' part out.
    tokenizer = tokenizer_of(processor)
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise FoveaError(
            f"{folder} lacks its tokenizer files. Copy them from the original model, or download it again."
        )
    if not (architecture.text_only or hasattr(processor, "image_processor")):
        raise FoveaError(
            f"transformers finds no processor for both images and text in {folder}. If its processor files are "
            "missing, copy them from the original model. Otherwise this model takes no prompt: choose another."
        )
    if not architecture.text_only and (stranger := architecture.family.foreign_files(processor, architecture.config)):
        raise FoveaError(
            f"The {stranger} files in {folder} belong to another model. Copy them from the one that it was made from."
        )
    return processor


def _read_architecture(folder: Path) -> Architecture:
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
        if is_text_only(config)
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


def _scaled(key: str, codes: Tensor, scales: Tensor, block: tuple[int, int], dtype: torch.dtype) -> Tensor:
    *stack, rows, columns = codes.shape
    if scales.shape != (*stack, -(-rows // block[0]), -(-columns // block[1])) or not scales.is_floating_point():
        raise FoveaError(f"The FP8 scales of {key} do not match its blocks. Choose the original model.")
    out = torch.empty(codes.shape, dtype=dtype)
    # One row of blocks at a time stays in the CPU's cache.
    for band, start in enumerate(range(0, rows, block[0])):
        factors = scales[..., band, None, :].float().repeat_interleave(block[1], dim=-1)[..., :columns]
        out[..., start : start + block[0], :] = codes[..., start : start + block[0], :].float().mul_(factors)
    return out
