"""Gemma 4 as GGUF and as ComfyUI's text encoder."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers

from .blueprint import Config, Contents, content_macro, decoder_sizes, with_vision
from .gemma3_files import GEMMA3_FILES, SANDWICH, sliding_rope
from .gguf_names import expert_names, layer_names, within

_TEXT = {
    **SANDWICH,
    **expert_names("experts"),
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "blk.#.layer_output_scale.weight": "layers.#.layer_scalar",
    "blk.#.ffn_gate_inp.scale": "layers.#.router.scale",
    "blk.#.ffn_down_exps.scale": "layers.#.router.per_expert_scale",
} | layer_names(
    inp_gate="per_layer_input_gate",
    proj="per_layer_projection",
    post_norm="post_per_layer_input_norm",
    ffn_gate_inp="router.proj",
    pre_ffw_norm_2="pre_feedforward_layernorm_2",
    post_ffw_norm_1="post_feedforward_layernorm_1",
    post_ffw_norm_2="post_feedforward_layernorm_2",
)
_VISION_LAYER = {
    "ln1": "input_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    "attn_out": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_AUDIO_MLP = {"up": "ffw_layer_1", "down": "ffw_layer_2", "norm": "pre_layer_norm", "post_norm": "post_layer_norm"}
_AUDIO_LAYER = {
    "ln2": "norm_out",
    "attn_pre_norm": "norm_pre_attn",
    "attn_post_norm": "norm_post_attn",
    "attn_out": "self_attn.post",
    "attn_k_rel": "self_attn.relative_k_proj",
    "per_dim_scale.weight": "self_attn.per_dim_scale",
    "conv_norm": "lconv1d.pre_layer_norm",
    "norm_conv": "lconv1d.conv_norm",
    "conv_dw": "lconv1d.depthwise_conv1d",
    "conv_pw1": "lconv1d.linear_start",
    "conv_pw2": "lconv1d.linear_end",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"feed_forward1.{name}" for part, name in _AUDIO_MLP.items()},
    **{f"ffn_{part}_1": f"feed_forward2.{name}" for part, name in _AUDIO_MLP.items()},
}
_SUBSAMPLING = {"input_projection": "input_proj_linear", "conv1d.#": "layer#.conv", "conv1d.#.norm": "layer#.norm"}
_PATCHES, _POSITIONS = "vision_tower.patch_embedder.input_proj", "vision_tower.patch_embedder.position_embedding_table"
_ENCODERS = {
    "v.patch_embd": _PATCHES,
    "v.position_embd.weight": _POSITIONS,
    "v.std_bias": "vision_tower.std_bias",
    "v.std_scale": "vision_tower.std_scale",
    **within("v.blk.#.", "vision_tower.encoder.layers.#.", _VISION_LAYER),
    **within("v.patch_norm.", "embed_vision.", {"1": "patch_ln1", "2": "patch_ln2", "3": "pos_norm"}),
    "mm.input_projection": "embed_vision.embedding_projection",
    "mm.a.input_projection": "embed_audio.embedding_projection",
    "a.pre_encode.out": "audio_tower.output_proj",
    **within("a.", "audio_tower.subsample_conv_projection.", _SUBSAMPLING),
    **within("a.blk.#.", "audio_tower.layers.#.", _AUDIO_LAYER),
}
_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>", "video_token": "<|video|>"}
_TOKENS |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
_TEMPLATE = content_macro({kind: f"<|{kind}|>" for kind in ("image", "video", "audio")}, trimmed=True) + (
    "{{ bos_token }}{% if enable_thinking and messages[0].role != 'system' %}<|turn>system\n<|think|>\n<turn|>\n"
    "{% endif %}{% for turn in messages %}<|turn>{{ turn.role | replace('assistant', 'model') }}\n"
    "{% if enable_thinking and turn.role == 'system' %}<|think|>\n{% endif %}{{ say(turn.content) }}<turn|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
_EMPTY_THOUGHT = "{% if add_generation_prompt and not enable_thinking %}<|channel>thought\n<channel|>{% endif %}"
_SHARED_BY_DEPTH = {35: 20, 42: 18}
_POOLING = 3


def _undo(contents: Contents) -> None:
    entries = contents.entries
    contents.drop("^rope_freqs")
    contents.change("per_dim_scale$", undo=lambda softplus: softplus.expm1().log())
    if (patches := entries.get(f"{_PATCHES}.weight")) is None:
        return
    # llama.cpp takes a patch colour by colour, and transformers pixel by pixel.
    shape = patches.shape[0], math.prod(patches.shape[1:])
    by_pixel = torch.arange(shape[1]).view(3, -1).T.flatten()
    entries[f"{_PATCHES}.weight"] = replace(patches, shape=shape, undo=lambda weight: weight.flatten(1)[:, by_pixel])
    if "embed_vision.patch_ln1.weight" in contents:  # the 12B, which has no vision encoder
        contents.change(r"^embed_vision\.patch_ln1", rows=by_pixel)
        for part in ("weight", "bias"):
            entries[f"embed_vision.patch_dense.{part}"] = entries.pop(f"{_PATCHES}.{part}")
        axes, places, width = (table := entries.pop(_POSITIONS)).shape
        swapped = replace(table, shape=(places, axes, width), undo=lambda stored: stored.transpose(0, 1))
        entries["embed_vision.pos_embedding"] = swapped


def _text(contents: Contents) -> Config:
    stated, layers = contents.stated, contents.numbers("layers")
    dims = [contents.rows(f"layers.{layer}.self_attn.q_norm") for layer in layers]
    full, edge = dims.index(max(dims)), "embed_tokens_per_layer.weight" in contents
    shared = len(layers) - len(contents.numbers("layers", "self_attn.k_proj"))
    shared = stated.get("attention.shared_kv_layers", shared or (_SHARED_BY_DEPTH.get(len(layers), 0) if edge else 0))
    for layer in layers[len(layers) - shared :]:
        contents.drop(rf"^layers\.{layer}\.self_attn\.[kv]_")
    full_rope = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    text = decoder_sizes(contents, dims[0])
    text |= {
        "head_dim": dims[0],
        "global_head_dim": dims[full],
        "num_global_key_value_heads": contents.rows(f"layers.{full}.self_attn.k_proj") // dims[full],
        "attention_k_eq_v": f"layers.{full}.self_attn.v_proj.weight" not in contents,
        "layer_types": ["full_attention" if dim == dims[full] else "sliding_attention" for dim in dims],
        "sliding_window": stated.get("attention.sliding_window", 512 if edge else 1024),
        "final_logit_softcapping": stated.get("final_logit_softcapping", 30.0),
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": contents.rows(f"layers.{layers[-1]}.mlp.up_proj") > text["intermediate_size"],
        "use_bidirectional_attention": None if edge else "vision",
        "hidden_size_per_layer_input": contents.rows("per_layer_projection_norm") if edge else 0,
        "vocab_size_per_layer_input": contents.rows("embed_tokens_per_layer" if edge else "embed_tokens"),
        "rope_parameters": {
            "sliding_attention": sliding_rope(contents),
            "full_attention": full_rope | {"rope_theta": stated.get("rope.freq_base", 1e6)},
        },
    }
    if "layers.0.experts.down_proj" in contents:
        count, _, width = contents.shape("layers.0.experts.down_proj")
        text |= {"enable_moe_block": True, "num_experts": count, "moe_intermediate_size": width}
        text["top_k_experts"] = stated.get("expert_used_count", 8)
    return text


def _vision(contents: Contents) -> Config:
    layer = "vision_tower.encoder.layers.0"
    (width, values), head_dim = contents.shape(_PATCHES), contents.rows(f"{layer}.self_attn.q_norm")
    return {
        "hidden_size": width,
        "intermediate_size": contents.rows(f"{layer}.mlp.up_proj"),
        "num_hidden_layers": len(contents.numbers("vision_tower.encoder.layers")),
        "num_attention_heads": contents.rows(f"{layer}.self_attn.q_proj") // head_dim,
        "num_key_value_heads": contents.rows(f"{layer}.self_attn.k_proj") // head_dim,
        "head_dim": head_dim,
        "patch_size": math.isqrt(values // 3),
        "position_embedding_size": contents.shape(_POSITIONS)[1],
        "standardize": "vision_tower.std_bias" in contents,
        "use_clipped_linears": f"{layer}.self_attn.q_proj.input_min" in contents,
    }


def _audio(contents: Contents) -> Config | None:
    if not (layers := contents.numbers("audio_tower.layers")):
        return None
    outputs, width = contents.shape("audio_tower.output_proj")
    heads = width // contents.rows("audio_tower.layers.0.self_attn.per_dim_scale")
    sizes = {"hidden_size": width, "num_hidden_layers": len(layers), "num_attention_heads": heads}
    return sizes | {"output_proj_dims": outputs}


def _config(contents: Contents, token: Callable[[str], int]) -> Config:
    text = _text(contents)
    if "embed_vision.embedding_projection.weight" not in contents:
        return text | {"model_type": "gemma4_text"}
    ids = {f"{name}_id": token(mark) for name, mark in _TOKENS.items()}
    ids["eoa_token_index"] = ids.pop("eoa_token_id")
    if "embed_vision.patch_dense.weight" not in contents:
        return with_vision("gemma4", text, _vision(contents), audio_config=_audio(contents), **ids)
    width, values = contents.shape("embed_vision.patch_dense")
    vision = {"mm_embed_dim": width, "output_proj_dims": width, "patch_size": math.isqrt(values // 3) // _POOLING}
    vision["mm_posemb_size"] = contents.rows("embed_vision.pos_embedding")
    audio = {"audio_embed_dim": contents.columns("embed_audio.embedding_projection")}
    return with_vision("gemma4_unified", text, vision, audio_config=audio, **ids)


def _processor(config: Any, tokenizer: Any, template: str | None) -> Any:
    def part(name: str) -> Any:
        return getattr(transformers, ("Gemma4" if config.model_type == "gemma4" else "Gemma4Unified") + name)

    patch = config.vision_config.patch_size
    return part("Processor")(
        feature_extractor=part("AudioFeatureExtractor")(),
        image_processor=part("ImageProcessor")(patch_size=patch),
        video_processor=part("VideoProcessor")(patch_size=patch),
        tokenizer=tokenizer,
        chat_template=template,
    )


GEMMA4_FILES = replace(
    GEMMA3_FILES,
    architectures=("gemma4",),
    gguf_names=_TEXT | _ENCODERS,
    config=_config,
    undo_conversion=_undo,
    projectors=("gemma4v", "gemma4uv"),
    projection=("mm.input_projection.weight", 0),
    image_mark="<|image|>",
    processor=_processor,
    named_tokens=_TOKENS,
    stops=("<eos>", "<turn|>", "<|tool_response>"),
    # The larger releases are told not to think by an empty thought.
    template=lambda contents: _TEMPLATE + ("" if "embed_tokens_per_layer.weight" in contents else _EMPTY_THOUGHT),
    recognises=lambda contents: "layers.0.layer_scalar" in contents,
    depths={1536: 35, 2560: 42, 2816: 30, 3840: 48, 5376: 60},
)
