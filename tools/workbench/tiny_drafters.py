"""A multi-token head and an assistant with random weights, laid out as their releases are."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from .checkpoints import tiny_checkpoint


def head_tensors(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """For a tiny Qwen3.5, whose third layer attends."""
    head = {f"layers.0.{key.partition('.layers.2.')[2]}": state[key].clone() for key in state if ".layers.2." in key}
    like, dice = head["layers.0.input_layernorm.weight"], torch.Generator().manual_seed(0)
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"{name}.weight"] = 0.3 * torch.randn(len(like), generator=dice)
    head["fc.weight"] = torch.randn(len(like), 2 * len(like), generator=dice) / len(like) ** 0.5
    return {f"mtp.{name}": tensor.to(like.dtype) for name, tensor in head.items()}


def with_head(source: Path, folder: Path) -> Path:
    shutil.copytree(source, folder)
    state = load_file(source / "model.safetensors")
    save_file(state | head_tensors(state), folder / "model.safetensors", {"format": "pt"})
    return folder


def assistant_of(family: str, folder: Path, ordered: bool = False) -> Path:
    """Like the model's last layers in all but their width."""
    source = tiny_checkpoint(family)
    whole = json.loads((source / "config.json").read_bytes())
    text = whole["text_config"]
    own = {"hidden_size": 64, "intermediate_size": 96, "num_kv_shared_layers": text["num_hidden_layers"]}
    own |= dict.fromkeys(text.keys() & {"hidden_size_per_layer_input", "vocab_size_per_layer_input"}, 0)
    own |= dict.fromkeys(text.keys() & {"enable_moe_block", "use_double_wide_mlp"}, False)
    config = AutoConfig.for_model(
        f"{whole['model_type']}_assistant",
        text_config=text | own | {"initializer_range": 0.1},
        backbone_hidden_size=text["hidden_size"],
        use_ordered_embeddings=ordered,
        num_centroids=32,
        centroid_intermediate_top_k=8,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        if ordered:
            model.masked_embedding.token_ordering.copy_(torch.randperm(text["vocab_size"]))
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):  # Gemma 4 does not scale its scores, and one key would get all the attention
            weight.data.mul_(len(weight) ** -0.25)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder
