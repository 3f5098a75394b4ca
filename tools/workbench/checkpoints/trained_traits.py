"""What trained weights have and random ones lack, and what breaks code that was tested only on the latter."""

from typing import Any

import torch

from .random_weights import adds_one

BIAS, OUTLIER_GAIN = 50.0, 6.0
OUTLIERS, MASSIVE = [3, 100], 7  # channels of the residual stream


@torch.no_grad()
def add_trained_traits(model: Any, delimiter: int) -> None:
    text = model.get_decoder()
    for layer in text.layers:
        _outlier_channels(layer.input_layernorm)
        if hasattr(layer, "self_attn"):
            _large_biases(layer.self_attn)
    _massive_activation(text.layers[0].mlp, text.embed_tokens.weight[delimiter])


def _outlier_channels(norm: Any) -> None:
    offset = float(adds_one(norm))
    norm.weight[OUTLIERS] = (norm.weight[OUTLIERS] + offset) * OUTLIER_GAIN - offset


def _large_biases(attention: Any) -> None:
    """As in Qwen2: in the dim that RoPE turns slowest, which then carries little else."""
    if attention.q_proj.bias is not None:
        slowest = slice(attention.head_dim // 2 - 1, None, attention.head_dim)
        for projection in (attention.q_proj, attention.k_proj):
            projection.bias[slowest] = BIAS
            projection.weight[slowest] *= 0.02


def _massive_activation(mlp: Any, embedding: torch.Tensor) -> None:
    """One neuron fires on one token alone, and writes it to one channel."""
    direction = embedding / embedding.norm()
    if hasattr(mlp, "experts"):
        gate_up, down = mlp.experts.gate_up_proj, mlp.experts.down_proj
        gate_up[:, 0] = gate_up[:, down.shape[2]] = direction
    else:
        mlp.gate_proj.weight[0] = mlp.up_proj.weight[0] = direction
        down = mlp.down_proj.weight
    down[..., 0] = 0
    down[..., MASSIVE, 0] = 1
