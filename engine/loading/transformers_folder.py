"""A folder in transformers' format. Only safetensors are read, and no code in it is ever run."""

import os
import re
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from ...errors import FoveaError
from ...patches.quantised.quantise import bits_by_weight
from ..families.key_names import bare_name
from ..families.registry import model_class_of
from ..hub.model_folders import ADAPTER, ADAPTER_WEIGHTS, INDEX, WEIGHTS, stamp, weight_files
from .folder_settings import added_tokens, mended_folder, read_settings
from .quantised_folder import QuantisedFolder, bits_of, method_of
from .shards import Shards
from .source import Architecture, Quantisation, Quantised, Stored, Tensors, places_in
from .weights import tokenizer_of

# transformers 5.4 and 5.5 saved Qwen3.5 with its prefix put before every name, some of them twice.
_MISNAMED = re.compile(r"language_model\.(model\.)?(language_model|visual)\.")
# A tokenizer that was saved in training keeps these, and the processor would truncate or pad every prompt by them.
_TRAINING_SETTINGS = "max_length", "truncation", "truncation_strategy", "stride", "padding", "pad_to_multiple_of"
# For the variants that our kernels cannot read: the packages with which transformers runs them.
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
        architecture = replace(_read_architecture(self.path, self._settings), notes=tuple(self._notes()))
        if not (stored := self._quantisation_config):
            return architecture
        text, method = architecture.config.get_text_config(), method_of(stored)
        known = architecture.family.read_layer is not None or method == "fp8"
        if not known or bits_of(stored, bool(getattr(text, "num_experts", None))) is None:
            return _through_library(architecture, stored)
        for part in (architecture.config, text):
            vars(part).pop("quantization_config", None)  # transformers would look for its packages or kernels
        return replace(architecture, quantisation=Quantisation(str(method), self._quantised_bytes, method == "fp8"))

    def stamp(self) -> Hashable:
        return stamp(self.path)

    def processor(self) -> Any:
        _ = self._files  # raises if one is missing
        return _load_processor(self.path, self.architecture)

    def generation_config(self) -> Any:
        if not (file := self.path / "generation_config.json").is_file():
            return transformers.GenerationConfig.from_model_config(self.architecture.config)
        try:
            return transformers.GenerationConfig.from_dict(read_settings(file))
        except (OSError, ValueError, TypeError) as error:
            raise FoveaError(
                f"generation_config.json in {self.path} is not valid ({error}). Download it again."
            ) from error

    @contextmanager
    def tensors(self) -> Iterator[Tensors]:
        with closing(self._files):
            yield self._tensors

    @contextmanager
    def head(self) -> Iterator[Tensors]:
        with self.tensors() as tensors:
            named = ((bare_name(key), each) for key, each in tensors.items())
            yield {name.removeprefix("mtp."): each for name, each in named if name.startswith("mtp.")}

    @cached_property
    def _tensors(self) -> Tensors:
        keys, quantisation = list(self._files.keys), self.architecture.quantisation
        if not (quantisation or any(map(_MISNAMED.search, keys))):
            return {key: Stored(self._read, key) for key in keys}
        places, quantised = places_in(self.architecture.skeleton()), dict[str, Quantised]()
        if quantisation:
            shapes = {bare: shape for bare, (_, shape) in places.items()}
            folder = QuantisedFolder(self._files, self._quantisation_config, shapes)
            keys, quantised = folder.dense, folder.weights

        def name_of(key: str) -> str:
            return places.get(bare_name(key), (key,))[0]

        dense: Tensors = {name_of(key) if _MISNAMED.search(key) else key: Stored(self._read, key) for key in keys}
        return dense | {name_of(key): weight for key, weight in quantised.items()}

    def _read(self, key: str) -> Tensor:
        if len(self._files.shape(key)) >= 2 and self._files.dtype(key).startswith(("F8", "I8", "U8")):
            raise FoveaError(
                f"{key} in {self.path} is stored as {self._files.dtype(key)} without scales that Fovea can read. "
                "Choose the original model, and set precision to int8 or int4."
            )
        return self._files.read(key)

    def _quantised_bytes(self, skeleton: Any) -> dict[str, int]:
        if any(self.path.glob("*.safetensors")):
            return {name: item.nbytes for name, item in self._tensors.items() if isinstance(item, Quantised)}
        # Before the download. Quantisers leave the embeddings and the head dense.
        bits = (bits_of(self._quantisation_config, False) or 8) + 0.25
        layers = (name for name in bits_by_weight(skeleton, "int8") if ".layers." in name)
        return {name: int(skeleton.get_parameter(name).numel() * bits / 8) for name in layers}

    def _notes(self) -> Iterator[str]:
        if (self.path / WEIGHTS).is_file():
            with suppress(FoveaError):  # said when the weights are read
                if WEIGHTS not in weight_files(self.path, os.listdir(self.path)):
                    yield f"The shards that {INDEX} names were loaded, and not the {WEIGHTS} that lies beside them."
        if (self.path / ADAPTER).is_file() and not (self.path / ADAPTER_WEIGHTS).is_file():
            yield f"The folder has an {ADAPTER} but no {ADAPTER_WEIGHTS}, so no adapter was merged."

    @cached_property
    def _settings(self) -> dict[str, Any]:
        try:
            settings = dict(read_settings(self.path / "config.json"))
            return settings | {"model_type": str(settings["model_type"])}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FoveaError(
                f"{self.path} has no usable config.json ({type(error).__name__}: {error}). "
                "Choose a model in transformers' format, or download it again."
            ) from error

    @property
    def _quantisation_config(self) -> dict[str, Any]:
        parts = self._settings, self._settings.get("text_config") or {}
        return next(filter(None, (part.get("quantization_config") for part in parts)), {})

    @cached_property
    def _files(self) -> Shards:
        present = os.listdir(self.path)
        if WEIGHTS not in present and INDEX not in present:
            raise FoveaError(
                f"{self.path} has no model.safetensors, and Fovea loads no other format from a folder. "
                "Finish its download, or choose a safetensors release or a GGUF file."
            )
        names = weight_files(self.path, present)
        if absent := [name for name in names if not (self.path / name).is_file()]:
            raise FoveaError(f"{self.path} lacks {', '.join(absent)}. Finish its download.")
        return Shards(self.path / name for name in names)


def _load_processor(folder: Path, architecture: Architecture) -> Any:
    loader = getattr(transformers, "AutoTokenizer" if architecture.text_only else architecture.family.processor_class)
    try:
        with mended_folder(folder) as mended:
            processor = loader.from_pretrained(
                mended, trust_remote_code=False, local_files_only=True, **added_tokens(mended)
            )
    except ImportError as error:
        raise FoveaError(f"This model's processor needs a package that is not installed: {error}") from error
    except Exception as error:
        raise FoveaError(
            f"The tokenizer or processor in {folder} cannot be loaded ({type(error).__name__}: {error}). "
            "Copy its files from the original model, or download it again."
        ) from error
    # Without their files, transformers makes a tokenizer with no vocabulary, or leaves the images' part out.
    tokenizer = tokenizer_of(processor)
    for setting in _TRAINING_SETTINGS:
        tokenizer.init_kwargs.pop(setting, None)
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


def _read_architecture(folder: Path, settings: dict[str, Any]) -> Architecture:
    if (kind := settings["model_type"]) not in transformers.CONFIG_MAPPING:
        raise FoveaError(
            f"transformers {transformers.__version__} does not know the model type {kind!r}, and Fovea runs no code "
            "from a model's folder. Update transformers, or choose a Qwen-VL, Gemma or SmolVLM model."
        )
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(deepcopy(settings))
    except Exception as error:
        raise FoveaError(f"{folder / 'config.json'} is not valid ({error}). Download the model again.") from error
    if (model_class := model_class_of(config)) is None:
        raise FoveaError(
            f"This is a {kind!r} model, which Fovea does not run. "
            "Choose an image-text model, or a text-only Qwen, Gemma or Llama."
        )
    return Architecture(config, model_class)


def _through_library(architecture: Architecture, stored: dict[str, Any]) -> Architecture:
    config, method = architecture.config, method_of(stored)
    if method is None or method not in _PACKAGES:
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
        return replace(architecture, library_format=method)
    if method == "awq" and (dense := stored.get("modules_to_not_convert")):
        # AWQ means any part of a name, such as "visual", and transformers matches from a name's start.
        config.quantization_config = {**stored, "modules_to_not_convert": [f".*{re.escape(name)}" for name in dense]}
    bits = stored.get("bits", 8 if stored.get("load_in_8bit") else 4)
    return replace(architecture, library_format=method, library_bits=bits)
