"""Plain pre-norm layers: Qwen2 to Qwen3-VL-MoE, and SmolVLM's Llama."""

from typing import Any

from ...kernels.reference.norm import Style
from ..decoder.feed_forward import Experts
from ..decoder.layers import Layer
from .reader import Declined, Reader

MODEL_TYPES = (
    *("qwen2", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"),
    *("llama", "idefics3", "smolvlm"),
)
NORM_STYLE: Style = "round_first"


def read_layer(read: Reader, index: int) -> Layer:
    layer = read.text.layers[index]
    return Layer(
        mixer_norm=read.norm(layer.input_layernorm),
        mixer=read.attention(index),
        feed_forward_norm=read.norm(layer.post_attention_layernorm),
        feed_forward=read_experts(read, layer.mlp) if hasattr(layer.mlp, "experts") else read.mlp(layer.mlp),
    )


def read_experts(read: Reader, block: Any) -> Experts:
    if not getattr(block.gate, "norm_topk_prob", True):
        raise Declined("its router does not renormalise the chosen experts")
    return read.experts(block.experts, read.matrix(block.gate), read.config.num_experts_per_tok)
