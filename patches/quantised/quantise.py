"""Which of a model's weights are quantised, to how many bits, and how they are put in place."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.dispatch import Kernels
from ...kernels.formats import torch_matmuls
from ...kernels.formats.layouts import TILE_ROWS
from ...kernels.formats.packing import Bits, pack
from ..transformers_internals import has_plain_experts
from .weights import HostTable, QuantisedExperts, QuantisedWeight

BITS: dict[str, Bits] = {"int8": 8, "int4": 4, "fp8": "fp8"}
PER_LAYER_TABLE = "embed_tokens_per_layer.weight"

# Small, and an error in them switches experts or compounds in a recurrent state.
_KEPT_DENSE = re.compile(r"(^|\.)(router|gate|shared_expert_gate|in_proj_[ab]|per_layer_\w+)(\.|$)")
# About a seventh of a layer's weights, and on SmolLM2 over a third of the error that four bits would cause.
_KEPT_IN_EIGHT_BITS = ("q_proj", "k_proj", "v_proj")


def bits_by_weight(model: Any, precision: str) -> dict[str, Bits]:
    """The language model's weights that `precision` quantises, by name. Vision encoders stay dense."""
    if precision not in BITS:
        return {}
    language = set(model.get_decoder().modules())
    # Four bits in the head cost more quality than anywhere else, and it is often tied to the embeddings.
    vocabulary = {model.get_input_embeddings(), model.get_output_embeddings()}
    bits: dict[str, Bits] = {}
    for name, module in model.named_modules():
        if module in vocabulary or f"{name}.weight".endswith(PER_LAYER_TABLE):
            if isinstance(module, nn.Linear | nn.Embedding):
                bits[f"{name}.weight"] = 8
        elif module in language and not _KEPT_DENSE.search(name):
            if type(module) is nn.Linear:
                kept = precision == "int4" and name.endswith(_KEPT_IN_EIGHT_BITS)
                bits[f"{name}.weight"] = 8 if kept else BITS[precision]
            elif has_plain_experts(module):
                bits[f"{name}.gate_up_proj"] = bits[f"{name}.down_proj"] = BITS[precision]
    return bits


def quantise(weight: Tensor, bits: Bits, kernels: Kernels, *, on_host: bool = False) -> QuantisedWeight:
    matrix = pack(weight, bits, torch.device("cpu") if on_host else kernels.device)
    suits_torch = bits == 4 and weight.dtype == torch.bfloat16 and weight.ndim == 2 and len(weight) % TILE_ROWS == 0
    if suits_torch and kernels.missing is not None and torch_matmuls.works(kernels.device, 4):
        matrix = torch_matmuls.tile(matrix)
    return QuantisedWeight(matrix, weight.dtype, kernels)


def install(model: nn.Module, name: str, weight: QuantisedWeight | HostTable) -> None:
    path, _, attribute = name.rpartition(".")
    module: Any = model.get_submodule(path)
    delattr(module, attribute)
    setattr(module, attribute, weight)
    stacks = [getattr(module, stack, None) for stack in ("gate_up_proj", "down_proj")]
    if attribute != "weight" and any(isinstance(stack, QuantisedWeight) for stack in stacks):
        module.forward = QuantisedExperts(module)
