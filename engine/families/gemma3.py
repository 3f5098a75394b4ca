"""Sandwich-norm layers, sliding and full, each kind with its own RoPE table."""

from ...kernels.reference.norm import Style
from ..decoder.layers import Layer
from .reader import Reader

MODEL_TYPES = ("gemma3", "gemma3_text")
NORM_STYLE: Style = "one_plus"


def read_layer(read: Reader, index: int, source: int | None = None) -> Layer:
    layer = read.text.layers[index]
    return Layer(
        mixer_norm=read.norm(layer.input_layernorm),
        mixer=read.attention(index, rope=read.config.layer_types[index], source=source),
        mixer_output_norm=read.norm(layer.post_attention_layernorm),
        feed_forward_norm=read.norm(layer.pre_feedforward_layernorm),
        feed_forward=read.mlp(layer.mlp),
        feed_forward_output_norm=read.norm(layer.post_feedforward_layernorm),
    )
