"""Qwen3.5's multi-token head. transformers leaves it out, so it is loaded as a language model of one layer."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ...errors import FoveaError
from ..families.registry import model_class_of
from .source import Architecture, ModelSource, Quantised, Stored, Tensors, places_in
from .streaming import owned

_STAND_IN_ROWS = 128  # it uses the model's embeddings and output head
_NORMS = "pre_fc_norm_embedding", "pre_fc_norm_hidden"


class HeadSource:
    def __init__(self, whole: ModelSource) -> None:
        self._whole, self.path = whole, whole.path

    @cached_property
    def architecture(self) -> Architecture:
        text = self._whole.architecture.config.get_text_config()
        own = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "vocab_size": _STAND_IN_ROWS}
        own |= {"tie_word_embeddings": True, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
        settings = {key: value for key, value in text.to_dict().items() if key != "quantization_config"}
        config = type(text).from_dict(settings | own)
        return Architecture(config, model_class_of(config))

    def stamp(self) -> Hashable:
        return self._whole.stamp()

    def processor(self) -> None:
        return None

    def generation_config(self) -> Any:
        return transformers.GenerationConfig()

    @contextmanager
    def tensors(self) -> Iterator[Tensors]:
        shapes = {bare: shape for bare, (_, shape) in places_in(self.architecture.skeleton()).items()}
        stand_in = Stored(lambda name: torch.zeros(shapes[name]), "embed_tokens.weight")

        def shaped(name: str, stored: Stored | Quantised) -> Stored | Quantised:
            """GGUF stores a matrix of one row as a vector."""
            is_row = isinstance(stored, Stored) and shapes.get(name, (0,))[0] == 1
            return Stored(lambda _: _dense(stored).reshape(shapes[name]), name) if is_row else stored

        with self._whole.head() as head:
            layer = {name: shaped(name, each) for name, each in head.items() if name.startswith(("layers.0.", "norm."))}
            yield {f"model.{name}": each for name, each in (layer | {stand_in.key: stand_in}).items()}

    @contextmanager
    def head(self) -> Iterator[Tensors]:
        yield {}

    @torch.inference_mode(False)
    def add_entrance(self, model: Any) -> None:
        """What joins an embedding and a hidden state in front of the layer."""
        norm, width = model.get_decoder().norm, model.config.hidden_size
        modules = {name: deepcopy(norm) for name in _NORMS} | {"fc": nn.Linear(2 * width, width, False, "meta")}
        with self._whole.head() as head:
            for name, module in modules.items():
                stored = head.get(f"{name}.weight")
                if stored is None or (weight := _dense(stored)).shape != module.weight.shape:
                    raise FoveaError(f"{self.path} lacks mtp.{name}.weight, or has it in another shape.")
                module.weight = nn.Parameter(owned(weight.to(norm.weight)))
                model.add_module(name, module)


def _dense(stored: Stored | Quantised) -> Tensor:
    return stored[...] if isinstance(stored, Stored) else stored.matrix(torch.device("cpu")).dense(torch.float32)
