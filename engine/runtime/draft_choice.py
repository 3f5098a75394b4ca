"""Where drafting is allowed, and which draft model could serve."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ...errors import FoveaError
from ..families.gemma4 import GEMMA4
from ..loading.precision import DTYPES
from ..loading.weights import Weights, tokenizer_of


def obstacle(device: torch.device, dtype: torch.dtype | None) -> str | None:
    """Why nothing is drafted for such a model."""
    if device.type != "cpu":
        return "speculation has not been tested on a GPU yet, and so runs only on the CPU"
    # The clock decides where drafts fall, and a step of several tokens rounds otherwise than a step of one.
    if dtype not in (None, torch.float32):
        return "in 16 bits, drafting would change the text that a seed gives"
    return None


def wants_draft(draft_model: str | Path | None, speculation: str, device: torch.device, precision: str) -> bool:
    """Asked before anything is downloaded."""
    if speculation == "off" or str(draft_model or "").strip() in ("", "none"):
        return False
    _refuse_obstacle(device, DTYPES.get(precision))
    return True


def _refuse_obstacle(device: torch.device, dtype: torch.dtype | None) -> None:
    if reason := obstacle(device, dtype):
        cure = "precision to fp32" if device.type == "cpu" else "device to cpu"
        raise FoveaError(f"draft_model cannot be used: {reason}. Set draft_model to none, or {cure}.")


@contextmanager
def loading_draft() -> Iterator[None]:
    """Its errors would otherwise seem to be about the model."""
    try:
        yield
    except FoveaError as error:
        raise FoveaError(f"draft_model cannot be loaded. {error}") from error


def check_draft(weights: Weights, draft: Weights) -> None:
    _refuse_obstacle(weights.device, weights.dtype)  # precision auto may have chosen 16 bits
    if draft.family.is_assistant:
        _check_assistant(weights, draft)
    elif _words(weights.processor) != _words(draft.processor):
        raise FoveaError(
            f"The draft model {draft.name} has another vocabulary than {weights.name}, so its drafts would be wrong. "
            "Choose a smaller model of the same family, or set draft_model to none."
        )


def _check_assistant(weights: Weights, assistant: Weights) -> None:
    own, text = assistant.model.config, weights.model.config.get_text_config()
    if not (
        weights.family is GEMMA4
        and (own.backbone_hidden_size, own.text_config.vocab_size) == (text.hidden_size, text.vocab_size)
        and _cache_shapes(assistant) == _cache_shapes(weights)
    ):
        raise FoveaError(
            f"{assistant.name} is the assistant of another model than {weights.name}. "
            "Choose the one that is named after the model, or set draft_model to none."
        )


def _cache_shapes(weights: Weights) -> dict[str, tuple[int, int]]:
    """The KV heads and their dim, for each kind of layer."""
    text = weights.model.get_decoder()
    attentions = zip(text.config.layer_types, (layer.self_attn for layer in text.layers), strict=True)
    heads = text.config.num_attention_heads
    return {kind: (heads // each.num_key_value_groups, each.head_dim) for kind, each in attentions}


def _words(processor: Any) -> dict[str, int]:
    """Without the special tokens, of which each release adds a few."""
    tokenizer = tokenizer_of(processor)
    added = tokenizer.get_added_vocab()
    return {word: number for word, number in tokenizer.get_vocab().items() if word not in added}
