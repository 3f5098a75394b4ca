"""Cuts a config in depth and width. Head dims and the decoder's head counts stay as released."""

from copy import deepcopy

from .architectures import FULL, LINEAR, SLIDING, Config

HIDDEN, MLP, WINDOW = 256, 384, 16


def decoder_of(config: Config) -> Config:
    return config.get("text_config", config)


def shallower(config: Config, layers: int) -> Config:
    """At most `layers` layers in the decoder and in each vision encoder, with every kind of layer that fits."""
    config = deepcopy(config)
    text, vision = decoder_of(config), config.get("vision_config", {})
    text["num_hidden_layers"] = layers
    if "layer_types" in text:
        other = LINEAR if LINEAR in text["layer_types"] else SLIDING
        text["layer_types"] = [other] * (layers - 1) + [FULL]
    if text.get("num_kv_shared_layers"):  # each kind of shared layer needs an unshared one before it
        text["num_kv_shared_layers"] = 2 if layers >= 4 else 0
        if layers >= 4:
            text["layer_types"][-3] = FULL
    depth = min(layers, 2)
    for encoder in (vision, config.get("audio_config") or {}):
        _replace(encoder, depth=depth, num_hidden_layers=depth, fullatt_block_indexes=[depth - 1])
    if vision.get("deepstack_visual_indexes"):
        vision["deepstack_visual_indexes"] = list(range(depth))
    return config


def smaller(config: Config, encoder_heads: int | None = None) -> Config:
    config = shallower(config, 5 if decoder_of(config).get("num_kv_shared_layers") else 3)
    text = decoder_of(config)
    if config["model_type"] in ("qwen2_vl", "qwen2_5_vl"):  # their head dim is the width over the heads
        text["num_hidden_layers"] = 2
    elif config["model_type"] == "idefics3":  # Llama's width must divide by its nine heads
        text["hidden_size"] = 9 * 128
    else:
        text["hidden_size"] = HIDDEN
    _replace(text, intermediate_size=MLP, moe_intermediate_size=128, shared_expert_intermediate_size=256)
    _replace(text, num_experts=8, num_experts_per_tok=3, top_k_experts=3, hidden_size_per_layer_input=128)
    _replace(text, final_logit_softcapping=10.0, attn_logit_softcapping=1.5)  # low enough to matter
    if "gemma" in config["model_type"]:
        text.setdefault("layer_types", [SLIDING, SLIDING, FULL])
        text["sliding_window"] = WINDOW
    _replace(config, projection_dim=HIDDEN)
    if "num_hidden_layers" in (audio := config.get("audio_config") or {}):
        audio.update(num_hidden_layers=1, hidden_size=128, num_attention_heads=2, output_proj_dims=128)
    if vision := config.get("vision_config"):
        _narrow_encoder(vision, text["hidden_size"], encoder_heads)
    return config


def with_cheap_images(config: Config) -> Config:
    """Fewer patches and tokens an image, for the families that enlarge a small one."""
    config = deepcopy(config)
    match config["model_type"]:
        case "gemma3":
            config["vision_config"]["image_size"], config["mm_tokens_per_image"] = 140, 25  # more than a window
        case "paligemma":
            config["vision_config"]["image_size"] = 42
        case "idefics3":
            config["vision_config"]["patch_size"], config["scale_factor"] = 64, 2
        case "gemma4" | "gemma4_unified":
            config["vision_config"]["patch_size"] = 32
    return config


def _narrow_encoder(vision: Config, out: int, heads: int | None) -> None:
    _replace(vision, intermediate_size=256, out_hidden_size=out, mm_embed_dim=out, output_proj_dims=out, mlp_ratio=1)
    width = "embed_dim" if "embed_dim" in vision else "hidden_size"
    if heads and width in vision:
        vision[width] = vision[width] // (vision.get("num_heads") or vision["num_attention_heads"]) * heads
        _replace(vision, num_heads=heads, num_attention_heads=heads, num_key_value_heads=heads)
    if "head_dim" in vision:
        vision["position_embedding_size"] = 3360  # the longest row of patches at the largest budget


def _replace(config: Config, **values: object) -> None:
    """Change only the settings that this config uses."""
    config.update({key: value for key, value in values.items() if config.get(key)})
