"""Gemma 3's layers, with shared keys and values, per-layer inputs, experts and a scale."""

from dataclasses import replace
from typing import Any

from ...kernels.reference.norm import Norm, Style
from ..decoder.feed_forward import ExpertsBesideMlp
from ..decoder.layers import Layer, PerLayerInput
from . import gemma3
from .reader import Reader

MODEL_TYPES = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
NORM_STYLE: Style = "round_last"


def read_layer(read: Reader, index: int) -> Layer:
    module = read.text.layers[index]
    layer = replace(gemma3.read_layer(read, index, _source(read, index)), scale=read.tensor(module, "layer_scalar"))
    if hasattr(module, "experts"):
        layer = replace(layer, feed_forward=_experts(read, module), feed_forward_output_norm=None)
    if hasattr(module, "per_layer_input_gate"):
        text = read.text
        read.use(text.embed_tokens_per_layer, text.per_layer_model_projection, text.per_layer_projection_norm)
        gate, projection = read.matrix(module.per_layer_input_gate), read.matrix(module.per_layer_projection)
        norm = read.norm(module.post_per_layer_input_norm)
        layer = replace(layer, per_layer_input=PerLayerInput(index, gate, projection, read.activation, norm))
    return layer


def _source(read: Reader, index: int) -> int | None:
    """The last layers reuse the cache of the last layer of their kind that has one."""
    kinds = read.config.layer_types
    owners = len(kinds) - getattr(read.config, "num_kv_shared_layers", 0)
    return None if index < owners else max(other for other in range(owners) if kinds[other] == kinds[index])


def _experts(read: Reader, module: Any) -> ExpertsBesideMlp:
    router = module.router
    expert_scale = read.tensor(router, "per_expert_scale")
    return ExpertsBesideMlp(
        dense=read.mlp(module.mlp),
        dense_output_norm=read.norm(module.post_feedforward_layernorm_1),
        routed=read.experts(module.experts, read.matrix(router.proj), read.config.top_k_experts, expert_scale),
        router_norm=Norm(read.tensor(router, "scale"), read.config.rms_norm_eps, "round_first"),
        routed_norm=read.norm(module.pre_feedforward_layernorm_2),
        routed_output_norm=read.norm(module.post_feedforward_layernorm_2),
        output_norm=read.norm(module.post_feedforward_layernorm),
    )
