"""Gemma 3 as GGUF and as ComfyUI's text encoder."""

from collections.abc import Callable
from typing import Any

import transformers

from .blueprint import Blueprint, Config, Contents, content_macro, decoder_sizes, rope, with_vision
from .gguf_names import DECODER, SIGLIP, layer_names, siglip_config

SANDWICH = DECODER | layer_names(
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_PROJECTOR = {
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
}
_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_TEMPLATE = content_macro({"image": "<start_of_image>"}, trimmed=True) + (
    "{{ bos_token }}{% for turn in messages | rejectattr('role', 'eq', 'system') %}"
    "<start_of_turn>{{ turn.role | replace('assistant', 'model') }}\n"
    "{% if loop.first and messages[0].role == 'system' %}{{ say(messages[0].content) }}\n\n{% endif %}"
    "{{ say(turn.content) }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_WIDTH_OF_1B, _WIDTH_OF_27B = 1152, 5376


def _config(contents: Contents, token: Callable[[str], int]) -> Config:
    stated, head_dim = contents.stated, contents.rows("layers.0.self_attn.q_norm")
    text = decoder_sizes(contents, head_dim)
    width, full = text["hidden_size"], rope(contents, 1e6)
    small = width in (640, _WIDTH_OF_1B)
    if not stated and not small:
        full |= {"rope_type": "linear", "factor": 8.0}
    kinds = ("sliding" if (layer + 1) % 6 else "full" for layer in range(text["num_hidden_layers"]))
    text |= {
        "model_type": "gemma3_text",
        "head_dim": head_dim,
        "query_pre_attn_scalar": width // text["num_attention_heads"] if width == _WIDTH_OF_27B else head_dim,
        "sliding_window": stated.get("attention.sliding_window", 512 if small else 1024),
        "layer_types": [f"{kind}_attention" for kind in kinds],
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding_rope(contents)},
        "final_logit_softcapping": stated.get("final_logit_softcapping"),
    }
    if not contents.numbers("vision_tower.encoder.layers"):
        return text
    vision = siglip_config(contents) | {"vision_use_head": False}
    across = vision["image_size"] // vision["patch_size"] // stated.get("clip.vision.projector.scale_factor", 4)
    ids = {f"{name}_index": token(mark) for name, mark in _TOKENS.items()}
    return with_vision("gemma3", text, vision, mm_tokens_per_image=across**2, **ids)


def sliding_rope(contents: Contents) -> Config:
    return {"rope_type": "default", "rope_theta": contents.stated.get("rope.freq_base_swa", 1e4)}


def _processor(config: Any, tokenizer: Any, template: str | None) -> Any:
    side = config.vision_config.image_size
    images = transformers.Gemma3ImageProcessor(
        size={"height": side, "width": side}, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    return transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=config.mm_tokens_per_image)


def _is_gemma3(contents: Contents) -> bool:
    sandwich = "layers.0.post_feedforward_layernorm.weight" in contents
    return sandwich and "layers.0.self_attn.q_norm.weight" in contents and "layers.0.layer_scalar" not in contents


GEMMA3_FILES = Blueprint(
    architectures=("gemma3",),
    gguf_names=SANDWICH | SIGLIP | _PROJECTOR,
    config=_config,
    undo_conversion=lambda contents: contents.change(r"^(?!vision_tower).*norm\.weight$", undo=lambda gain: gain - 1),
    projectors=("gemma3",),
    projection=("mm.input_projection.weight", -1),
    image_mark="<start_of_image>",
    processor=_processor,
    named_tokens=_TOKENS,
    stops=("<eos>", "<end_of_turn>"),
    sampling={"temperature": 1.0, "top_p": 0.95, "top_k": 64},
    template=lambda _: _TEMPLATE,
    recognises=_is_gemma3,
    depths={_WIDTH_OF_1B: 26, 2560: 34, 3840: 48, _WIDTH_OF_27B: 62},
)
