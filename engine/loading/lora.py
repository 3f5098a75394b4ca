"""A PEFT LoRA adapter, merged into each weight as it is loaded."""

import json
import math
import re
from collections.abc import Callable, Hashable, Iterator, Set
from contextlib import AbstractContextManager, closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import FoveaError
from ..families.key_names import bare_name
from ..hub.model_folders import ADAPTER, ADAPTER_WEIGHTS, stamp
from .shards import Shards
from .source import Architecture, ModelSource, Tensors, places_in

_FACTOR = re.compile(r"(.*?)(?:\.base_layer)*\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_WHOLE = re.compile(r"\.(base_layer|modules_to_save)(?=\.)")
_HEAD, _EMBEDDINGS = "lm_head.weight", "embed_tokens.weight"
# These change the model's structure, or were trained against a base that they had altered.
_REFUSED = "layer_replication", "alora_invocation_tokens", "trainable_token_indices", "use_qalora", "lora_bias"
_ALTERING = "pissa", "olora", "corda", "loftq", "lora_ga"


@dataclass
class _Change:
    whole: str | None = None  # the key of a tensor that takes the weight's place
    factors: Callable[[], tuple[Tensor, Tensor]] | None = None  # whose product is added
    lengths: str | None = None  # DoRA's, which the rows are then scaled to


class Lora:
    def __init__(self, folder: Path, strength: float, places: dict[str, tuple[str, torch.Size]]) -> None:
        self.folder, self.strength, self._places = folder, strength, places
        self._settings = _read_settings(folder)
        self.files = Shards([folder / ADAPTER_WEIGHTS])
        self._changes: dict[str, _Change] = {}
        for key in self.files.keys:
            if not (found := _FACTOR.fullmatch(key)):
                self._change(_WHOLE.sub("", key), self.files.shape(key)).whole = key
            elif found[2] == "magnitude_vector":
                self._change(f"{found[1]}.weight").lengths = key
            elif found[2].endswith("A"):
                self._add_factors(found[1], key, key[: found.end(2) - 1] + "B" + key[found.end(2) :])
        if not self._changes:
            raise self._misfit("it holds no weights")

    @property
    def changes(self) -> Set[str]:
        return self._changes.keys()

    def merged(self, name: str, weight: Tensor) -> Tensor:
        change, read = self._changes[name], self.files.read
        target = read(change.whole) if change.whole else weight
        if change.factors is None:
            return torch.lerp(weight.float(), target.float(), self.strength).to(weight.dtype)
        left, right = change.factors()
        lengths = read(change.lengths).float().view(-1, 1) if change.lengths else None
        out = torch.empty(weight.shape, dtype=weight.dtype)
        step = max((1 << 20) // weight[0].numel(), 1)  # so that a large weight is never whole in float32
        for start in range(0, len(weight), step):
            rows = slice(start, start + step)
            added = left[rows] @ (right[rows] if right.ndim == 3 else right)
            added += target[rows].reshape(added.shape)
            if lengths is not None:
                added *= lengths[rows] / added.norm(dim=1, keepdim=True)
            out[rows] = torch.lerp(weight[rows].float(), added.view(out[rows].shape), self.strength)
        return out

    def _add_factors(self, module: str, first: str, second: str) -> None:
        if second not in self.files.keys:
            raise self._misfit(f"it lacks {second}")
        (rank, *inputs), (outputs, *_) = self.files.shape(first), self.files.shape(second)
        name, shape, turned, experts = f"{module}.weight", (outputs, *inputs), "embedding_A" in first, 1
        if stack := self._stack_of(module, outputs, inputs[0]):
            name, experts, turned = stack
            shape = experts, *shape
        if turned:
            shape = *shape[:-2], shape[-1], shape[-2]
        change = self._change(name, shape)
        if turned and self._settings.get("use_dora"):
            raise FoveaError(f"The adapter in {self.folder} uses DoRA on an embedding. Merge it with peft first.")
        scale = self._scale(name.removesuffix(".weight"), rank // experts)
        change.factors = partial(self._factors, first, second, scale, experts if stack else 0, turned)

    def _stack_of(self, module: str, outputs: int, inputs: int) -> tuple[str, int, bool] | None:
        """An adapter on experts names only their module. Which stack it means, and which way up, is in its shape."""
        for stack in (f"{module}.gate_up_proj", f"{module}.down_proj"):
            shape = self._places.get(bare_name(stack), ("", ()))[1]
            if len(shape) == 3 and sorted(shape[1:]) == sorted((outputs, inputs)):
                return stack, shape[0], shape[1] != outputs
        return None

    def _factors(self, first: str, second: str, scale: float, experts: int, turned: bool) -> tuple[Tensor, Tensor]:
        right, left = self.files.read(first).float().flatten(1), self.files.read(second).float().flatten(1) * scale
        if experts:
            right, left = right.unflatten(0, (experts, -1)), left.unflatten(1, (-1, experts)).permute(2, 0, 1)
        return (right.mT, left.mT) if turned else (left, right)

    def _scale(self, module: str, rank: int) -> float:
        path, patterns = module.removeprefix("base_model.model."), self._settings.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
        alpha = next(own, self._settings.get("lora_alpha", 8))
        return float(alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank))

    def _change(self, key: str, shape: tuple[int, ...] | None = None) -> _Change:
        if (bare := bare_name(key)) not in self._places:
            raise self._misfit(f"it changes {bare}, which the model does not have")
        name, own = self._places[bare]
        if shape is not None and shape != tuple(own):
            raise self._misfit(f"its {bare} is {shape}, and the model's is {tuple(own)}")
        return self._changes.setdefault(name, _Change())

    def _misfit(self, reason: str) -> FoveaError:
        base = self._settings.get("base_model_name_or_path") or "the model that it was trained on"
        return FoveaError(f"The adapter in {self.folder} does not fit this model: {reason}. Load it with {base}.")


def _read_settings(folder: Path) -> dict[str, Any]:
    try:
        settings = dict(json.loads((folder / ADAPTER).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise FoveaError(f"{folder} has no usable {ADAPTER} ({error}). Choose a folder that PEFT saved.") from error
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise FoveaError(f"{folder} has no {ADAPTER_WEIGHTS}, and Fovea reads no pickles. Save it as safetensors.")
    kind, start = settings.get("peft_type"), str(settings.get("init_lora_weights"))
    others = [name for name in _REFUSED if settings.get(name)] + [name for name in _ALTERING if start.startswith(name)]
    if kind != "LORA" or others:
        raise FoveaError(
            f"The adapter in {folder} uses {others[0] if others else kind}, and Fovea merges only LoRA, rsLoRA and "
            "DoRA. Merge it with peft, and load the result."
        )
    return settings


@dataclass
class WithLora:
    base: ModelSource
    folder: Path
    strength: float = 1.0
    note: str = ""

    @property
    def path(self) -> Path:
        return self.base.path

    @cached_property
    def architecture(self) -> Architecture:
        base = self.base.architecture
        if base.library_format:
            raise FoveaError(f"A LoRA cannot be merged into this {base.library_format} model. Choose the original.")
        config = deepcopy(base.config)
        if self._unties:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        notes = (*base.notes, *filter(None, [self.note]))
        return replace(base, config=config, adapters=(*base.adapters, self._lora), notes=notes)

    def stamp(self) -> Hashable:
        return self.base.stamp(), self.folder.resolve(), stamp(self.folder), self.strength

    def processor(self) -> Any:
        return self.base.processor()

    def generation_config(self) -> Any:
        return self.base.generation_config()

    @contextmanager
    def tensors(self) -> Iterator[Tensors]:
        with self.base.tensors() as tensors, closing(self._lora.files):
            keys = {bare_name(key): key for key in tensors}
            untied = self._unties and _HEAD not in keys and _EMBEDDINGS in keys
            yield tensors | ({_HEAD: tensors[keys[_EMBEDDINGS]]} if untied else {})

    def head(self) -> AbstractContextManager[Tensors]:
        return self.base.head()

    @cached_property
    def _lora(self) -> Lora:
        return Lora(self.folder, self.strength, places_in(self.base.architecture.skeleton()))

    @property
    def _unties(self) -> bool:
        """An adapter on a tied head was trained with embeddings that it did not change."""
        return _HEAD in self._lora.changes
