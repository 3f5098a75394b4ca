"""Hybrid layers: three gated delta-rule layers to each gated attention layer."""

from dataclasses import replace
from typing import Any

from ...kernels.reference.norm import Norm
from ..decoder.delta_rule import DeltaRule
from ..decoder.feed_forward import ExpertsWithSharedMlp, Mlp
from ..decoder.layers import Layer
from ..decoder.sampler import Sampling
from .llama import read_experts
from .qwen3 import GUIDE, QWEN3, advice
from .qwen3_5_files import QWEN3_5_FILES
from .reader import Reader


def read_layer(read: Reader, index: int) -> Layer:
    layer = read.text.layers[index]
    return Layer(
        mixer_norm=read.norm(layer.input_layernorm),
        mixer=read.attention(index, output_gate=True) if hasattr(layer, "self_attn") else _delta_rule(read, index),
        feed_forward_norm=read.norm(layer.post_attention_layernorm),
        feed_forward=_feed_forward(read, layer.mlp),
    )


def _delta_rule(read: Reader, index: int) -> DeltaRule:
    module, config = read.text.layers[index].linear_attn, read.config
    return DeltaRule(
        cache=index,
        inputs=read.matrix(module.in_proj_qkv, module.in_proj_z),
        rates=read.matrix(module.in_proj_b, module.in_proj_a),
        output=read.matrix(module.out_proj),
        convolution=read.tensor(module.conv1d, "weight").squeeze(1),
        decay_log=read.tensor(module, "A_log"),
        decay_bias=read.tensor(module, "dt_bias"),
        norm=Norm(read.tensor(module.norm, "weight"), config.rms_norm_eps, "round_first"),
        shape=(config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim),
    )


def _feed_forward(read: Reader, block: Any) -> Mlp | ExpertsWithSharedMlp:
    if not hasattr(block, "experts"):
        return read.mlp(block)
    return ExpertsWithSharedMlp(
        read_experts(read, block), read.mlp(block.shared_expert), read.matrix(block.shared_expert_gate)
    )


def _advice(own: Sampling, samples: bool, thinks: bool) -> tuple[Sampling, str] | None:
    unset = GUIDE[thinks], "The model's folder has no sampling settings, so those of Qwen's guide were used"
    return advice(own, samples, thinks) if samples else unset  # greedy thinking loops


_TYPES = "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"
QWEN3_5 = replace(
    QWEN3,
    model_types=_TYPES,
    text_only=("qwen3_5_text", "qwen3_5_moe_text"),
    blueprint=QWEN3_5_FILES,
    read_layer=read_layer,
    norm_style="one_plus",
    sampling_advice=_advice,
    has_head=True,
)
