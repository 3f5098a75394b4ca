"""What the dropdown needs to tell our models' files from the rest, importable without transformers."""

from collections.abc import Iterable

GGUF_ARCHITECTURES = frozenset(
    (
        "llama",
        "qwen2",
        "qwen2vl",
        "qwen3",
        "qwen3moe",
        "qwen3vl",
        "qwen3vlmoe",
        "qwen35",
        "qwen35moe",
        "gemma3",
        "gemma4",
    )
)
# T5, CLIP, Mistral and Gemma 2 have none of these.
_ENCODER_MARKS = ("layers.0.self_attn.q_norm.weight", "layers.0.self_attn.k_proj.bias", "layers.0.linear_attn.A_log")


def is_our_encoder(bare_names: Iterable[str]) -> bool:
    return not set(bare_names).isdisjoint(_ENCODER_MARKS)
