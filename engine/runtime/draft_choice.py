"""Which draft model could serve."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import FoveaError
from ..families.gemma4 import GEMMA4
from ..loading.weights import Weights, tokenizer_of


def wants_draft(draft_model: str | Path | None, speculation: str) -> bool:
    return speculation != "off" and str(draft_model or "").strip() not in ("", "none")


@contextmanager
def loading_draft() -> Iterator[None]:
    """Its errors would otherwise seem to be about the model."""
    try:
        yield
    except FoveaError as error:
        raise FoveaError(f"draft_model cannot be loaded. {error}") from error


def check_draft(weights: Weights, draft: Weights) -> None:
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
