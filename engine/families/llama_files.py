"""Llama, SmolVLM and JoyCaption as GGUF, which calls all three `llama`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers

from .blueprint import Blueprint, Config, Contents, Entry, NotAsReleased, decoder_sizes, rope, with_vision
from .gguf_names import DECODER, SIGLIP, siglip_config

_DIVISORS = "rope_freqs.weight"
_JOY_IMAGE = "<|reserved_special_token_69|>"
_JOY_LAYERS = 26  # it reads the last but one of SigLIP's 27


def _head_dim(contents: Contents) -> int:
    return int(contents.rows("layers.0.self_attn.q_proj") // contents.stated["attention.head_count"])


def _undo(contents: Contents) -> None:
    """llama.cpp rotates neighbouring rows, where transformers rotates the two halves of a head."""
    pairs = _head_dim(contents) // 2
    for name in contents.named(r"^layers\.\d+\.self_attn\.[qk]_proj\."):
        entry = contents.entries[name]
        contents.entries[name] = replace(entry, rows=torch.arange(entry.shape[0]).view(-1, pairs, 2).mT.flatten())


def _text(contents: Contents, token: Callable[[str], int]) -> Config:
    if contents.stated.get("expert_count"):
        raise NotAsReleased("it is a Mixtral, a Llama with experts")
    head_dim, parameters = _head_dim(contents), rope(contents, 1e4)
    if _DIVISORS in contents:
        del contents.entries[_DIVISORS]
        parameters |= _llama3_bands(contents.read(_DIVISORS), parameters["rope_theta"])
    sizes = decoder_sizes(contents, head_dim, 1e-5)
    return sizes | {"model_type": "llama", "head_dim": head_dim, "rope_parameters": parameters}


def _llama3_bands(divisors: torch.Tensor, theta: float) -> Config:
    """The file keeps only what each frequency is divided by, so the releases' bands are checked against that."""
    factor, context = float(divisors.max()), 8192
    turns = context / (2 * math.pi * theta ** (torch.arange(len(divisors)) / len(divisors)))
    kept = ((turns - 1) / 3).clamp(0, 1)
    if not torch.allclose(divisors, 1 / ((1 - kept) / factor + kept), rtol=1e-3):
        raise NotAsReleased("its RoPE is not scaled as Llama 3's is")
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": context}
    return {"rope_type": "llama3", "factor": factor, **bands}


def _smolvlm(contents: Contents, token: Callable[[str], int]) -> Config:
    text, vision = _text(contents, token), siglip_config(contents)
    shuffled = contents.columns("connector.modality_projection.proj") // vision["hidden_size"]
    ids = {
        "image_token_id": token("<image>"),
        "pad_token_id": contents.stated.get("tokenizer.ggml.padding_token_id", 0),
    }
    return with_vision("idefics3", text, vision, scale_factor=math.isqrt(shuffled), **ids)


def _smolvlm_processor(config: Any, tokenizer: Any, template: str | None) -> Any:
    side, patch = config.vision_config.image_size, config.vision_config.patch_size
    tiles = transformers.Idefics3ImageProcessor(size={"longest_edge": 4 * side}, max_image_size={"longest_edge": side})
    tokens = (side // patch // config.scale_factor) ** 2
    return transformers.Idefics3Processor(tiles, tokenizer, image_seq_len=tokens, chat_template=template)


def _joycaption(contents: Contents, token: Callable[[str], int]) -> Config:
    if "v.class_embd" in contents:
        raise NotAsReleased("its vision encoder is CLIP's, and of the LLaVA models only JoyCaption is read from GGUF")
    contents.drop(rf"^vision_tower\.(encoder\.layers\.{_JOY_LAYERS}\.|post_layernorm)")
    vision: Config = siglip_config(contents) | {"model_type": "siglip_vision_model", "vision_use_head": False}
    for part in ("weight", "bias"):  # transformers has this norm, whose output LLaVA never reads
        contents.entries[f"vision_tower.post_layernorm.{part}"] = Entry((), (vision["hidden_size"],))
    features = {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"}
    return with_vision("llava", _text(contents, token), vision, image_token_index=token(_JOY_IMAGE), **features)


def _joycaption_processor(config: Any, tokenizer: Any, template: str | None) -> Any:
    side, patch = config.vision_config.image_size, config.vision_config.patch_size
    return transformers.LlavaProcessor(
        transformers.SiglipImageProcessor(size={"height": side, "width": side}),
        tokenizer,
        patch_size=patch,
        vision_feature_select_strategy="full",
        image_token=_JOY_IMAGE,
        chat_template=template,
    )


LLAMA_FILES = Blueprint(("llama",), DECODER, _text, _undo, stops=("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"))
SMOLVLM_FILES = replace(
    LLAMA_FILES,
    gguf_names=DECODER | SIGLIP | {"mm.model.fc": "connector.modality_projection.proj"},
    config=_smolvlm,
    projectors=("idefics3",),
    projection=("mm.model.fc.weight", 0),
    image_mark="<image>",
    processor=_smolvlm_processor,
)
JOYCAPTION_FILES = replace(
    LLAMA_FILES,
    gguf_names=DECODER | SIGLIP | {"mm.0": "multi_modal_projector.linear_1", "mm.2": "multi_modal_projector.linear_2"},
    config=_joycaption,
    projectors=("mlp",),
    image_mark=_JOY_IMAGE,
    processor=_joycaption_processor,
    sampling={"temperature": 0.6, "top_p": 0.9, "top_k": 0},
)
