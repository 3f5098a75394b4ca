"""One forward pass of transformers' own model over a batch of prompts."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache

from ..decoder.state import Prefilled
from ..decoder.step import LayerCache
from .features import ENCODER_METHODS

Inputs = Mapping[str, Tensor]

_PER_TOKEN = "mm_token_type_ids", "token_type_ids"
AUDIO_INPUTS = "input_features", "input_features_mask"


def prefill(model: Any, batch: Sequence[Inputs], device: torch.device) -> list[Prefilled]:
    """Images must be served as features meanwhile, and a prompt with audio must come alone."""
    lengths = [inputs["input_ids"].shape[1] for inputs in batch]
    positions = [_positions(model, inputs) for inputs in batch]

    def stacked(rows: Sequence[Tensor], filler: int = 0) -> Tensor:
        # Padding goes in front, so that sliding and recurrent caches end at each row's last token.
        padded = [functional.pad(row, (max(lengths) - row.shape[-1], 0), value=filler) for row in rows]
        return torch.cat(padded, dim=-2).to(device)

    ids = [inputs["input_ids"] for inputs in batch]
    # A prompt's last token is sure to be no image's placeholder.
    arguments = {"input_ids": stacked(ids, int(ids[0][0, -1])), "position_ids": stacked(positions)}
    if min(lengths) < max(lengths):
        arguments["attention_mask"] = stacked([torch.ones_like(row) for row in ids])
    for key in _PER_TOKEN:
        if any(key in inputs for inputs in batch):
            arguments[key] = stacked([inputs.get(key, torch.zeros_like(inputs["input_ids"])) for inputs in batch])
    for inputs in batch:
        arguments |= {key: inputs[key] for key in ENCODER_METHODS if key in inputs}  # never read: they ask for features
        arguments |= {key: inputs[key].to(device) for key in AUDIO_INPUTS if key in inputs}

    cache = DynamicCache(config=model.config)
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    logits = model(**arguments, **{cache_name: cache}, use_cache=True, logits_to_keep=1).logits
    caches = {index: kept for index, layer in enumerate(cache.layers) if (kept := _memory(layer))}
    return [
        Prefilled(
            logits[row, -1],
            {index: (first[row], second[row]) for index, (first, second) in caches.items()},
            lengths[row],
            int(positions[row][..., -1].max()) + 1,
        )
        for row in range(len(batch))
    ]


def reach(model: Any, inputs: Inputs) -> int:
    """The cache slots and RoPE positions that a prompt uses up. A long clip's times can outrun its length."""
    length = inputs["input_ids"].shape[1]
    return max(length, int(_positions(model, inputs)[..., -1].max()) + 1) if "video_grid_thw" in inputs else length


def _positions(model: Any, inputs: Inputs) -> Tensor:
    """(1, tokens), or (3, 1, tokens) under M-RoPE. Worked out on the host, where its loops cause no sync."""
    plain = torch.arange(inputs["input_ids"].shape[1])[None]
    if not hasattr(model.model, "get_rope_index"):
        return plain
    if not any(key in inputs for key in ENCODER_METHODS):
        return plain.expand(3, 1, -1)
    positions: Tensor = model.model.get_rope_index(**{**inputs, "attention_mask": None})[0]
    return positions


def _memory(layer: Any) -> LayerCache | None:
    if hasattr(layer, "recurrent_states"):
        return layer.conv_states[0], layer.recurrent_states[0]
    return None if layer.keys is None else (layer.keys, layer.values)  # None where another layer's are shared
