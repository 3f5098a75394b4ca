"""A full-size mixture of experts without its 60 GB of files: the experts are drawn at random as they are read.

The server's tests load this file beside the pack, so it imports nothing of either until it is asked for a checkpoint.
"""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest.mock import patch
from zlib import crc32

import torch
from torch import Tensor

_NARROW = 12  # the width of the experts in the files


def narrow_checkpoint(config: dict[str, Any], folder: Path, device: torch.device) -> Path:
    """All but the experts is as in `full_size`."""
    from .checkpoints.build import assemble
    from .checkpoints.processors import processor_for
    from .checkpoints.templates import chat_template
    from .checkpoints.vocabulary import stand_in_tokenizer

    narrow, text = deepcopy(config), config["text_config"]
    narrow["text_config"]["moe_intermediate_size"] = _NARROW
    tokenizer = stand_in_tokenizer(config["model_type"], text["vocab_size"])
    assemble(narrow, tokenizer, text["vocab_size"], device).save_pretrained(folder)
    processor_for(config, tokenizer, chat_template("Qwen3-VL-30B-A3B")).save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_bytes())
    saved["text_config"]["moe_intermediate_size"] = text["moe_intermediate_size"]
    (folder / "config.json").write_text(json.dumps(saved), encoding="utf-8")
    return folder


def drawing_experts(streaming: Any) -> Any:
    """Patches the loader's module of that name. Each stack has a seed of its own, so every load gives one model."""
    place = streaming._Placer._place

    def widened(placer: Any, name: str, tensor: Tensor) -> Tensor:
        if ".experts." in name:
            shape, generator = placer.shapes[name], torch.Generator(placer.device).manual_seed(crc32(name.encode()))
            spread = float(tensor[0].float().std()) * (_NARROW / shape[-1] if "down_proj" in name else 1) ** 0.5
            tensor = tensor.new_empty(shape, device=placer.device).normal_(0, spread, generator=generator)
        return place(placer, name, tensor)

    return patch.object(streaming._Placer, "_place", widened)
