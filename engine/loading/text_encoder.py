"""One of ComfyUI's text encoders: a whole model in a single safetensors file, with no config."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer

from ...errors import FoveaError
from ..families.blueprint import Blueprint, Contents, Entry, NotAsReleased
from ..families.key_names import bare_name
from ..families.registry import BLUEPRINTS
from ..hub.model_folders import stamp
from . import tokenizer
from .comfy_weights import COMPANIONS, ComfyWeights
from .rebuilt import Rebuilt, explained
from .shards import Shards
from .source import Architecture, Quantisation, Quantised, Stored, Tensors

_TOKENIZER = re.compile(r"(^|\.)(spiece_model|tokenizer_json)$")
_NOT_FOR_CHAT = re.compile(r"_(base|ace15)([_.]|$)")
_IN_CHECKPOINT = "text_encoders."


class _Model(NamedTuple):
    rebuilt: Rebuilt
    architecture: Architecture
    tensors: Tensors
    head: Tensors


@dataclass
class TextEncoderFile:
    path: Path
    comfyui: Path | None = None  # its folder, which has Qwen's vocabularies; None looks above the file and the pack

    @property
    def architecture(self) -> Architecture:
        return self._model.architecture

    def stamp(self) -> Hashable:
        return stamp(self.path)

    def processor(self) -> Any:
        with explained(self.path):
            return self._model.rebuilt.processor()

    def generation_config(self) -> Any:
        return self._model.rebuilt.generation_config()

    @contextmanager
    def tensors(self) -> Iterator[Tensors]:
        with closing(self._files):
            yield self._model.tensors

    @contextmanager
    def head(self) -> Iterator[Tensors]:
        with closing(self._files):
            yield self._model.head

    @cached_property
    def _files(self) -> Shards:
        return Shards([self.path])

    @cached_property
    def _model(self) -> _Model:
        with explained(self.path), closing(self._files):
            return self._rebuild()

    def _rebuild(self) -> _Model:
        files, weights = self._files, ComfyWeights(self._files)
        keys = [key for key in files.keys if key.startswith(_IN_CHECKPOINT)] or list(files.keys)
        own = [key for key in keys if not COMPANIONS.search(key) and not _TOKENIZER.search(key)]
        contents = Contents({bare_name(key): Entry((key,), weights.shape(key)) for key in own}, files.read)
        blueprint = next((each for each in BLUEPRINTS if each.recognises(contents)), None)
        if blueprint is None:
            raise NotAsReleased("it is not a Qwen2.5, Qwen3, Qwen3.5, Gemma 3 or Gemma 4 in one file")
        self._refuse_partial(blueprint, contents)
        backend = self._tokenizer(blueprint, keys)
        start = {"bos_token": "<bos>", "pad_token": "<pad>"} if backend.token_to_id("<bos>") is not None else {}
        rebuilt = Rebuilt(blueprint, contents, backend, roles={"eos_token": blueprint.stops[0], **start})

        tensors: Tensors = {}
        for name, entry in contents.entries.items():
            place, shape = rebuilt.places.get(name, (name, None))
            tensors[place] = Stored(files.read, entry.keys[0]) if shape is None else weights.lazy(entry.keys[0], shape)
        architecture = rebuilt.architecture
        if architecture.text_only:
            architecture = replace(architecture, notes=("This file has no vision encoder, so it answers text only.",))
        if sizes := {name: item.nbytes for name, item in tensors.items() if isinstance(item, Quantised)}:
            stored = [key for key in own if weights.format(key) and len(weights.shape(key)) == 2]
            ((name, _),) = Counter(weights.kept_as(key) or "int8" for key in stored).most_common(1)
            notes = tuple(
                f"Fovea has no kernel for {kind} as it is stored here, so {count} matrices were rounded again, to int8."
                for kind, count in Counter(weights.format(key) for key in stored if not weights.kept_as(key)).items()
            )
            architecture = replace(architecture, quantisation=Quantisation(name, lambda _: sizes, True, notes))
        head = {name: weights.lazy(entry.keys[0], torch.Size(entry.shape)) for name, entry in contents.head.items()}
        return _Model(rebuilt, architecture, tensors, head)

    def _refuse_partial(self, blueprint: Blueprint, contents: Contents) -> None:
        """A diffusion model reads only hidden states, so its encoder may lack what it takes to write."""
        layers, released = len(contents.numbers("layers")), blueprint.depths.get(contents.columns("embed_tokens"), 0)
        if layers < released or "norm.weight" not in contents:
            raise NotAsReleased(f"its last layers were cut off ({layers} are left), so it cannot write text")
        if "lm_head.weight" not in contents and not blueprint.ties_head(contents):
            raise NotAsReleased("it has no output head (lm_head), so it cannot write text")
        if _NOT_FOR_CHAT.search(self.path.name):
            raise NotAsReleased("by its name it is a base model or one for music, which follows no instructions")

    def _tokenizer(self, blueprint: Blueprint, keys: list[str]) -> Tokenizer:
        if blueprint.core_tokenizer:
            name, splitter = blueprint.core_tokenizer
            homes = [self.comfyui] if self.comfyui else [*self.path.absolute().parents, *Path(__file__).parents]
            if folder := next(
                filter(Path.is_dir, (Path(home, "comfy", "text_encoders", name) for home in homes)), None
            ):
                return tokenizer.build(tokenizer.from_folder(folder, splitter))
            raise FoveaError(
                f"{self.path} has no tokenizer, and ComfyUI's (comfy/text_encoders/{name}) was not found above it. "
                "Keep the file in ComfyUI's models folder, or choose the original model."
            )
        if (key := next(filter(_TOKENIZER.search, keys), None)) is None:
            raise NotAsReleased("it lacks its tokenizer (spiece_model or tokenizer_json)")
        stored = self._files.read(key).numpy().tobytes()
        if key.endswith("json"):
            return Tokenizer.from_buffer(stored)
        return tokenizer.build(tokenizer.from_sentencepiece(stored), blueprint.named_tokens.values())
