"""Puts a config, a stand-in tokenizer and random weights together."""

from copy import deepcopy
from typing import Any

import torch
from transformers import AutoConfig

from .architectures import RELEASE_OF_FAMILY, RELEASES, Config
from .processors import generation_config_for, media_token_ids, processor_for
from .random_weights import random_model
from .shrink import decoder_of, shallower, smaller, with_cheap_images
from .templates import chat_template
from .trained_traits import add_trained_traits
from .vocabulary import stand_in_tokenizer

SMALL_VOCABULARY = 1024
CPU = torch.device("cpu")


def tiny(family: str) -> tuple[Any, Any]:
    release = RELEASE_OF_FAMILY[family]
    config = with_cheap_images(smaller(RELEASES[release], encoder_heads=4))
    tokenizer = stand_in_tokenizer(config["model_type"], SMALL_VOCABULARY)
    processor = processor_for(config, tokenizer, chat_template(release))
    model = assemble(config, tokenizer, -(-len(tokenizer) // 128) * 128)
    add_trained_traits(model, tokenizer.encode(",", add_special_tokens=False)[-1])
    return model, processor


def released(release: str, device: torch.device, dtype: torch.dtype, layers: int | None) -> tuple[Any, Any]:
    config = RELEASES[release] if layers is None else shallower(RELEASES[release], layers)
    width = decoder_of(config)["vocab_size"]
    tokenizer = stand_in_tokenizer(config["model_type"], width)
    processor = processor_for(config, tokenizer, chat_template(release))
    return assemble(config, tokenizer, width, device, dtype), processor


def assemble(
    config: Config, tokenizer: Any, logit_width: int, device: torch.device = CPU, dtype: torch.dtype = torch.bfloat16
) -> Any:
    config = deepcopy(config)
    model_type, text = config.pop("model_type"), decoder_of(config)
    ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    text.update(ids, vocab_size=logit_width)
    if text.get("hidden_size_per_layer_input"):
        text["vocab_size_per_layer_input"] = logit_width
    if "vision_config" in config:
        config.update(media_token_ids(model_type, tokenizer))
        config.update({key: value for key, value in ids.items() if key in config or model_type == "idefics3"})
    words = set(range(len(tokenizer))) - set(tokenizer.added_tokens_decoder)
    model = random_model(AutoConfig.for_model(model_type, **config), device, dtype, words)
    model.generation_config = generation_config_for(model_type, tokenizer)
    return model
