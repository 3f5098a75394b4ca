"""Random weights that behave: activations near 1, soft attention, and no value that hides a wrong formula."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.initialization import no_init_weights

LOGIT_SPREAD = 2.5
_NORMS_THAT_ADD_ONE = ("Gemma2RMSNorm", "Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")
_BRANCH_ENDS = ("o_proj", "out_proj", "down_proj", "proj", "fc2", "linear_fc2")


def adds_one(norm: nn.Module) -> bool:
    return type(norm).__name__ in _NORMS_THAT_ADD_ONE


@torch.no_grad()
def random_model(config: Any, device: torch.device, dtype: torch.dtype, words: Iterable[int]) -> Any:
    """Only `words` are ever likely, so a greedy or top-k answer holds no control token and runs to its limit."""
    auto: Any = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device, no_init_weights():
        model = auto.from_config(config, dtype=dtype)
    model.tie_weights()
    if device.type != "meta":
        _Filler(model, device).fill(words)
    return model.eval()


class _Filler:
    def __init__(self, model: Any, device: torch.device) -> None:
        self.model = model
        self.generator = torch.Generator(device).manual_seed(0)
        # Each layer adds little to a deep model's stream, or rounding errors would grow until nothing compares.
        self.branch = min(1.0, 2 / math.sqrt(model.config.get_text_config().num_hidden_layers))
        # A shallow model needs sharper attention, or its greedy answer soon repeats itself.
        self.focus = max(1.0, 2 * self.branch)

    def fill(self, words: Iterable[int]) -> None:
        for path, tensor in self.model.state_dict().items():
            owner, _, name = path.rpartition(".")
            if owner != "lm_head":
                self._fill(tensor, self.model.get_submodule(owner), owner, name)
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings().weight
        spread = 1 / float(getattr(embedding, "embed_scale", 1))
        if head is not embedding.weight:
            head.normal_(0, spread, generator=self.generator)
        likelihood = torch.full((len(head), 1), 0.1, dtype=head.dtype)
        likelihood[list(words)] = 1
        head.mul_(likelihood.to(head.device))
        # Mixed signs stop a tied head from always choosing the token that it was just given.
        norm = self.model.get_decoder().norm
        signs = torch.empty_like(norm.weight).normal_(generator=self.generator).sign()
        self._gain(norm.weight, norm, signs * LOGIT_SPREAD / (spread * math.sqrt(head.shape[1])))

    def _fill(self, tensor: Tensor, module: nn.Module, owner: str, name: str) -> None:
        role = owner.removesuffix(".linear").rpartition(".")[2]
        if name.endswith(("_min", "_max")):
            tensor.fill_(-3.5 if name.endswith("_min") else 3.5)
        elif name == "A_log":
            tensor.uniform_(-4, 0, generator=self.generator)
        elif name == "layer_scalar":
            tensor.uniform_(1 - 0.25 * self.branch, 1 + 0.15 * self.branch, generator=self.generator)
        elif name.endswith("bias") or name == "per_dim_scale":
            tensor.normal_(0, 0.1, generator=self.generator)
        elif tensor.ndim == 1:
            self._gain(tensor, module, self._mean_gain(tensor, owner, role))
        elif (role if name == "weight" else name).startswith(("pos_", "position_")):
            tensor.normal_(0, 0.2, generator=self.generator)
        elif isinstance(module, nn.Embedding):
            tensor.normal_(0, 1 / float(getattr(module, "embed_scale", 1)), generator=self.generator)
        else:
            fan_in = tensor.shape[-1] if role == "experts" else tensor[0].numel()
            gain = 1.0
            if role == "gate" or owner.endswith("router.proj"):
                gain = 2.0  # a decisive router: the experts that nearly tie carry little weight
            elif role == "q_proj":
                gain = self.focus
            elif (role in _BRANCH_ENDS or name in _BRANCH_ENDS) and (".layers." in owner or ".blocks." in owner):
                gain = self.branch
            tensor.normal_(0, gain / math.sqrt(fan_in), generator=self.generator)

    def _mean_gain(self, tensor: Tensor, owner: str, role: str) -> float:
        model_type = self.model.config.model_type
        if role in ("q_norm", "k_norm"):  # Gemma 4 does not scale its attention scores
            return math.sqrt(self.focus) * (float(len(tensor) ** -0.25) if model_type.startswith("gemma4") else 1)
        if role == "router" and len(tensor) == self.model.config.get_text_config().hidden_size:
            return math.sqrt(len(tensor))
        if role == "post_feedforward_layernorm_2":  # Gemma's experts, whose routing magnifies every error
            return 0.7 * self.branch**2.5
        if "gemma" in model_type and role.startswith("post_") and ".layers." in owner:
            return 0.7 * self.branch
        return 1.0

    def _gain(self, tensor: Tensor, module: nn.Module, mean: float | Tensor) -> None:
        tensor.uniform_(0.7, 1.3, generator=self.generator).mul_(mean)
        if adds_one(module):
            tensor.sub_(1)
