"""Tiny models as ComfyUI's text encoders: one file, in core's key names, quantised by comfy-kitchen."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from .checkpoints import tiny_checkpoint

_GEMMA = {
    r"^(model\.language_model|language_model\.model)\.": "model.",
    r"^(model\.)?(vision_tower(\.vision_model)?|vision_embedder)\.": "vision_model.",
    r"^model\.embed_vision\.": "multi_modal_projector.",
    r"^model\.audio_tower\.": "audio_model.",
    r"^model\.embed_audio\.": "audio_projector.",
}
_LAYOUTS = {
    "float8_e4m3fn": "TensorCoreFP8Layout",
    "mxfp8": "TensorCoreMXFP8Layout",
    "nvfp4": "TensorCoreNVFP4Layout",
    "int8_tensorwise": "TensorWiseINT8Layout",
    "convrot_w4a4": "TensorCoreConvRotW4A4Layout",
}


def encoder_tensors(folder: Path) -> dict[str, Tensor]:
    state = load_file(folder / "model.safetensors")
    kind = json.loads((folder / "config.json").read_bytes())["model_type"]
    if kind.startswith("gemma"):
        for pattern, prefix in _GEMMA.items():
            state = {re.sub(pattern, prefix, key): tensor for key, tensor in state.items()}
        key, file = ("spiece_model", "tokenizer.model") if "3" in kind else ("tokenizer_json", "tokenizer.json")
        state[key] = _as_tensor((folder / file).read_bytes())
    return state


def save_encoder(folder: Path, comfyui: Path, state: dict[str, Tensor], metadata: dict[str, str] | None = None) -> Path:
    """Into a stand-in for ComfyUI's folder, which gets the model's vocabulary in the place of Qwen's."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    for name in ("qwen25_tokenizer", "qwen35_tokenizer"):
        (home := comfyui / "comfy" / "text_encoders" / name).mkdir(parents=True, exist_ok=True)
        added = {"added_tokens_decoder": {token["id"]: token for token in tokenizer["added_tokens"]}}
        (home / "tokenizer_config.json").write_text(json.dumps(added))
        (home / "vocab.json").write_text(json.dumps(tokenizer["model"]["vocab"]))
        (home / "merges.txt").write_text("\n".join(map(" ".join, tokenizer["model"]["merges"])), "utf-8")
    (file := comfyui / "models" / "text_encoders" / "encoder.safetensors").parent.mkdir(parents=True, exist_ok=True)
    save_file(state, file, metadata)
    return file


def add_encoder(home: Path, name: str) -> None:
    """A tiny Qwen3 with room for Qwen's vocabulary, which core's Load CLIP accepts.

    Core builds only released sizes. It goes by two tensors, and ignores the keys under which checkpoints keep theirs.
    """
    state = encoder_tensors(tiny_checkpoint("qwen3"))
    table = state["model.embed_tokens.weight"]
    state["model.embed_tokens.weight"] = torch.cat((table, table.new_zeros(151936 - len(table), table.shape[1])))
    state = {f"text_encoders.qwen3_06b.transformer.{key}": tensor for key, tensor in state.items()}
    state["model.layers.0.post_attention_layernorm.weight"] = torch.ones(1024)
    state["model.layers.0.self_attn.q_norm.weight"] = torch.ones(128)
    (home / "models" / "text_encoders").mkdir(parents=True, exist_ok=True)
    save_file(state, home / "models" / "text_encoders" / name)


def quantise_with_kitchen(state: dict[str, Tensor], key: str, format: str, **settings: Any) -> Tensor:
    """Stores one weight as core does, and returns what comfy-kitchen unpacks it to."""
    from comfy_kitchen import tensor as kitchen

    layout = getattr(kitchen, _LAYOUTS[format])
    codes, parameters = layout.quantize(state[key].float(), **settings)
    for suffix, tensor in layout.state_dict_tensors(codes, parameters).items():
        state[key + suffix] = tensor.view(torch.uint8) if tensor.dtype == torch.float8_e8m0fnu else tensor.contiguous()
    stated = {name: value for name, value in settings.items() if name.startswith("convrot")}
    state[key.removesuffix("weight") + "comfy_quant"] = _as_tensor(json.dumps({"format": format, **stated}).encode())
    unpacked: Tensor = layout.dequantize(codes, parameters)
    return unpacked


def _as_tensor(stored: bytes) -> Tensor:
    return torch.frombuffer(bytearray(stored), dtype=torch.uint8)
