"""Reads a transformers language model into the decoder's parts, and keeps count of what it has read.

Weights come from the modules and scalars from the config: those have stayed put across transformers' releases.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.formats.matrix import Matrix
from ...kernels.reference.activation import Activation
from ...kernels.reference.norm import Norm, Style
from ...patches.quantised.matrices import expert_matrices, matrix_of, table_matrix
from ..decoder.attention import Attention
from ..decoder.feed_forward import Experts, Mlp
from ..decoder.step import RopeTable

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


class Declined(Exception):
    """The fast decoder does not fit this model, for the reason given."""


class Reader:
    def __init__(self, model: Any, style: Style) -> None:
        self.text = model.get_decoder()
        self.config = self.text.config
        self.model_config, self.style = model.config, style
        self._read: set[tuple[nn.Module, str]] = set()
        self.use(self.text.embed_tokens, self.text.rotary_emb)

    def use(self, *modules: nn.Module) -> None:
        for module in modules:
            self._read.update((inner, name) for inner in module.modules() for name in _own_weights(inner))

    def tensor(self, module: nn.Module, name: str) -> Tensor:
        self._read.add((module, name))
        return getattr(module, name).detach()

    def unread(self) -> list[str]:
        return [
            f"{path}.{name}"
            for path, module in self.text.named_modules()
            for name in _own_weights(module)
            if (module, name) not in self._read
        ]

    def matrix(self, *linears: nn.Module) -> Matrix:
        self.use(*linears)
        return matrix_of(*linears)

    def norm(self, module: nn.Module) -> Norm:
        weight = self.tensor(module, "weight") if hasattr(module, "weight") else None
        return Norm(weight, self.config.rms_norm_eps, self.style)

    @property
    def activation(self) -> Activation:
        name = getattr(self.config, "hidden_activation", None) or self.config.hidden_act
        if name not in _ACTIVATIONS:
            raise Declined(f"it has no kernel for the activation {name}")
        return _ACTIVATIONS[name]

    def mlp(self, module: Any) -> Mlp:
        gate_up, down = self.matrix(module.gate_proj, module.up_proj), self.matrix(module.down_proj)
        return Mlp(gate_up, down, self.activation)

    def experts(self, module: nn.Module, router: Matrix, top_k: int, expert_scale: Tensor | None = None) -> Experts:
        self.use(module)
        return Experts(router, *expert_matrices(module), top_k, self.activation, expert_scale)

    def attention(self, index: int, *, source: int | None = None, **traits: Any) -> Attention:
        """Layer `index`'s attention, reading the keys and values of layer `source` if they are shared."""
        module = self.text.layers[index].self_attn
        owner = module if source is None else self.text.layers[source].self_attn
        if not module.is_causal:
            raise Declined("its attention is not causal")
        names = "qkv" if source is None else "q"
        projections = [found for name in names if (found := getattr(module, f"{name}_proj")) is not None]
        norms: dict[str, Any] = {
            f"{name}_norm": self.norm(getattr(module, f"{name}_norm"))
            for name in names
            if hasattr(module, f"{name}_norm")
        }
        return Attention(
            cache=index if source is None else source,
            qkv=self.matrix(*projections),
            output=self.matrix(module.o_proj),
            shape=(self.config.num_attention_heads, owner.k_proj.out_features // module.head_dim, module.head_dim),
            scale=module.scaling,
            window=getattr(module, "sliding_window", None),
            **traits,
            **norms,
        )

    def per_layer_inputs(self, tokens: Tensor, embeddings: Tensor) -> Tensor | None:
        if not getattr(self.config, "hidden_size_per_layer_input", 0):
            return None
        own = self.text.embed_tokens_per_layer(tokens).view(len(tokens), len(self.text.layers), -1)
        return self.text.project_per_layer_inputs(embeddings, own)

    def plain_table(self) -> Matrix | None:
        module = self.text.embed_tokens
        if type(module) is not nn.Embedding or getattr(self.config, "hidden_size_per_layer_input", None):
            return None
        return table_matrix(module.weight)

    def rope_table(self, name: str, positions: int) -> RopeTable:
        like, rotary, kind = self.text.norm.weight, self.text.rotary_emb, [name] if name else []
        steps = torch.arange(positions, device=like.device)[None]
        has_axes = hasattr(rotary, "mrope_section")
        cos, sin = (
            table[0].contiguous() for table in rotary(like, steps.expand(3, 1, -1) if has_axes else steps, *kind)
        )
        axes = torch.zeros(cos.shape[1], dtype=torch.int32, device=like.device)
        if has_axes:  # one step along each axis in turn shows which dims follow it
            probe = torch.eye(3, dtype=torch.int64, device=like.device)[:, None]
            axes = rotary(like.float(), probe, *kind)[1][0].abs().argmax(dim=0).int()
        return RopeTable(cos, sin, axes)


def _own_weights(module: nn.Module) -> list[str]:
    return [name for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))]
