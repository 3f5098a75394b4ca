"""The shapes of the released models, as the keywords of their transformers configs."""

from typing import Any

Config = dict[str, Any]

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _decoder(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, **more: Any) -> Config:
    sizes = dict(num_hidden_layers=layers, hidden_size=hidden, intermediate_size=mlp, rms_norm_eps=1e-6)
    return sizes | dict(num_attention_heads=heads, num_key_value_heads=kv_heads, max_position_embeddings=32768) | more


def _encoder(layers: int, hidden: int, mlp: int, heads: int, **more: Any) -> Config:
    return dict(num_hidden_layers=layers, hidden_size=hidden, intermediate_size=mlp, num_attention_heads=heads) | more


def _pattern(layers: int, period: int, other: str) -> list[str]:
    return [other if (layer + 1) % period else FULL for layer in range(layers)]


def _rope(theta: float, **more: Any) -> Config:
    return dict(rope_parameters=dict(rope_type="default", rope_theta=theta, **more))


def _model(model_type: str, text: Config, vision: Config, tied: bool = True, **more: Any) -> Config:
    text = text | dict(tie_word_embeddings=tied)
    return dict(model_type=model_type, text_config=text, vision_config=vision, tie_word_embeddings=tied) | more


def _qwen2_vl(model_type: str, text: Config, **encoder: Any) -> Config:
    text = text | _rope(1e6, mrope_section=[16, 24, 24]) | dict(vocab_size=151936)
    return _model(model_type, text, dict(depth=32, num_heads=16, patch_size=14, **encoder))


def _qwen3_encoder(text: Config, large: bool, deepstack: list[int]) -> Config:
    depth, hidden, mlp = (27, 1152, 4304) if large else (24, 1024, 4096)
    sizes = dict(depth=depth, hidden_size=hidden, intermediate_size=mlp, num_heads=16, patch_size=16)
    return sizes | dict(out_hidden_size=text["hidden_size"], deepstack_visual_indexes=deepstack)


def _qwen3_vl(model_type: str, text: Config, large: bool) -> Config:
    text = text | _rope(5e6, mrope_section=[24, 20, 20], mrope_interleaved=True) | dict(head_dim=128, vocab_size=151936)
    return _model(model_type, text, _qwen3_encoder(text, large, [8, 16, 24] if large else [5, 11, 17]), tied=not large)


def _qwen3_5(model_type: str, text: Config, large: bool) -> Config:
    text = text | _rope(1e7, mrope_section=[11, 11, 10], mrope_interleaved=True, partial_rotary_factor=0.25)
    text |= dict(head_dim=256, vocab_size=248320, layer_types=_pattern(text["num_hidden_layers"], 4, LINEAR))
    text |= dict(linear_num_key_heads=16, linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128)
    return _model(model_type, text, _qwen3_encoder(text, large, []), tied=not large)


def _gemma3_text(text: Config, window: int, stretch: Config) -> Config:
    rope = {SLIDING: dict(rope_type="default", rope_theta=1e4), FULL: dict(rope_theta=1e6) | stretch}
    layer_types = _pattern(text["num_hidden_layers"], 6, SLIDING)
    return text | dict(
        head_dim=256, vocab_size=262208, sliding_window=window, layer_types=layer_types, rope_parameters=rope
    )


def _gemma4_text(text: Config, period: int = 6) -> Config:
    layer_types = _pattern(text["num_hidden_layers"], period, SLIDING)
    return text | dict(
        head_dim=256, global_head_dim=512, vocab_size=262144, final_logit_softcapping=30.0, layer_types=layer_types
    )


def _gemma4_edge(text: Config, period: int) -> Config:
    text = _gemma4_text(text, period) | dict(sliding_window=512, hidden_size_per_layer_input=256)
    encoder = _encoder(16, 768, 3072, 12, num_key_value_heads=12, head_dim=64, use_clipped_linears=True)
    return _model("gemma4", text, encoder, audio_config=dict(num_hidden_layers=12, hidden_size=1024))


def _gemma4_large(model_type: str, text: Config, encoder: Config, **more: Any) -> Config:
    text = _gemma4_text(text) | dict(sliding_window=1024, attention_k_eq_v=True, use_bidirectional_attention="vision")
    return _model(model_type, text | dict(hidden_size_per_layer_input=0), encoder, **more)


_SIGLIP = _encoder(27, 1152, 4304, 16, model_type="siglip_vision_model", patch_size=14, vision_use_head=False)
_GEMMA4_ENCODER = _encoder(27, 1152, 4304, 16, num_key_value_heads=16, head_dim=72, standardize=True)
_QWEN3_EXPERTS = dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
_QWEN3_5_EXPERTS = dict(
    num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512
)
_GEMMA4_EXPERTS = dict(enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704)

RELEASES: dict[str, Config] = {
    "Qwen2-VL-2B": _qwen2_vl("qwen2_vl", _decoder(28, 1536, 8960, 12, 2), embed_dim=1280, hidden_size=1536),
    "Qwen2.5-VL-3B": _qwen2_vl(
        "qwen2_5_vl",
        _decoder(36, 2048, 11008, 16, 2),
        hidden_size=1280,
        intermediate_size=3420,
        out_hidden_size=2048,
        fullatt_block_indexes=[7, 15, 23, 31],
        tokens_per_second=2,
    ),
    "Qwen3-VL-4B": _qwen3_vl("qwen3_vl", _decoder(36, 2560, 9728, 32, 8), large=False),
    "Qwen3-VL-8B": _qwen3_vl("qwen3_vl", _decoder(36, 4096, 12288, 32, 8), large=True),
    "Qwen3-VL-30B-A3B": _qwen3_vl("qwen3_vl_moe", _decoder(48, 2048, 6144, 32, 4, **_QWEN3_EXPERTS), large=True),
    "Qwen3.5-4B": _qwen3_5("qwen3_5", _decoder(32, 2560, 9216, 16, 4), large=False),
    "Qwen3.5-35B-A3B": _qwen3_5("qwen3_5_moe", _decoder(40, 2048, 512, 16, 2, **_QWEN3_5_EXPERTS), large=True),
    "Qwen2.5-7B": _decoder(28, 3584, 18944, 28, 4, model_type="qwen2", head_dim=128, vocab_size=152064, **_rope(1e6)),
    "Qwen3-1.7B": _decoder(28, 2048, 6144, 16, 8, model_type="qwen3", head_dim=128, vocab_size=151936, **_rope(1e6))
    | dict(tie_word_embeddings=True),
    "gemma-3-1b": _gemma3_text(
        _decoder(26, 1152, 6912, 4, 1, model_type="gemma3_text"), 512, dict(rope_type="default")
    ),
    "gemma-3-4b": _model(
        "gemma3",
        _gemma3_text(_decoder(34, 2560, 10240, 8, 4), 1024, dict(rope_type="linear", factor=8.0)),
        _SIGLIP | dict(image_size=896),
        mm_tokens_per_image=256,
    ),
    "gemma-4-E2B": _gemma4_edge(_decoder(35, 1536, 6144, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True), 5),
    "gemma-4-E4B": _gemma4_edge(_decoder(42, 2560, 10240, 8, 2, num_kv_shared_layers=18), 6),
    "gemma-4-12B": _gemma4_large(
        "gemma4_unified",
        _decoder(48, 3840, 15360, 16, 8, num_global_key_value_heads=1),
        dict(mm_embed_dim=3840, output_proj_dims=3840),
        audio_config=dict(audio_embed_dim=640),
    ),
    "gemma-4-26B-A4B": _gemma4_large(
        "gemma4", _decoder(30, 2816, 2112, 16, 8, num_global_key_value_heads=2, **_GEMMA4_EXPERTS), _GEMMA4_ENCODER
    ),
    "gemma-4-31B": _gemma4_large(
        "gemma4", _decoder(60, 5376, 21504, 32, 16, num_global_key_value_heads=4), _GEMMA4_ENCODER
    ),
    "SmolVLM-256M": _model(
        "idefics3",
        _decoder(30, 576, 1536, 9, 3, model_type="llama", head_dim=64, vocab_size=49280, **_rope(1e5)),
        _encoder(12, 768, 3072, 12, image_size=512, patch_size=16),
        tied=False,
        scale_factor=4,
    ),
    "paligemma2-3b": _model(
        "paligemma",
        _decoder(26, 2304, 9216, 8, 4, model_type="gemma2", head_dim=256, vocab_size=257216, sliding_window=4096)
        | dict(layer_types=_pattern(26, 2, SLIDING), attn_logit_softcapping=50.0, final_logit_softcapping=30.0),
        _SIGLIP | dict(image_size=224),
        projection_dim=2304,
    ),
}

RELEASE_OF_FAMILY = {
    "qwen2_vl": "Qwen2-VL-2B",
    "qwen2_5_vl": "Qwen2.5-VL-3B",
    "qwen3_vl": "Qwen3-VL-8B",
    "qwen3_vl_moe": "Qwen3-VL-30B-A3B",
    "qwen3_5": "Qwen3.5-4B",
    "qwen3_5_moe": "Qwen3.5-35B-A3B",
    "gemma3": "gemma-3-4b",
    "gemma3_text": "gemma-3-1b",
    "gemma4_e2b": "gemma-4-E2B",
    "gemma4_e4b": "gemma-4-E4B",
    "gemma4_12b": "gemma-4-12B",
    "gemma4_26b": "gemma-4-26B-A4B",
    "gemma4_31b": "gemma-4-31B",
    "smolvlm": "SmolVLM-256M",
    "qwen2": "Qwen2.5-7B",
    "qwen3": "Qwen3-1.7B",
    "paligemma2": "paligemma2-3b",
}
