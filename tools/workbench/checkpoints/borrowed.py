"""Checkpoints made from other people's files, which are read where they lie and never kept in the project."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
)

from .architectures import RELEASES
from .build import SMALL_VOCABULARY, assemble
from .processors import processor_for
from .shrink import smaller
from .templates import chat_template
from .vocabulary import stand_in_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROCESSOR_FILES = ("*processor_config.json", "chat_template.*")


def save_from_real_config(source: Path, folder: Path) -> None:
    """The release's config, processor settings, template and sampling, with a stand-in vocabulary."""
    config = smaller(json.loads((source / "config.json").read_text(encoding="utf-8")))
    tokenizer = stand_in_tokenizer(config["model_type"], SMALL_VOCABULARY)
    model = assemble(config, tokenizer, SMALL_VOCABULARY)
    if (source / "generation_config.json").exists():
        ids = {key: getattr(model.generation_config, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        model.generation_config = GenerationConfig.from_pretrained(source, **ids)
    model.save_pretrained(folder)
    files = [file for pattern in _PROCESSOR_FILES for file in source.glob(pattern)]
    (tokenizer if files else processor_for(config, tokenizer, chat_template(source.name))).save_pretrained(folder)
    for file in files:
        shutil.copyfile(file, folder / file.name)


def save_smollm_in_qwen(folder: Path) -> None:
    """Llama's layers are Qwen2's without biases, and in text the three axes of M-RoPE are plain RoPE."""
    donor: Any = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16)
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.add_tokens(marks, special_tokens=True)
    config = smaller(RELEASES["Qwen2.5-VL-3B"], encoder_heads=4)
    sizes = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    config["text_config"] |= {key: getattr(donor.config, key) for key in (*sizes, "rms_norm_eps")}
    config["text_config"]["rope_parameters"] = donor.config.rope_parameters | {"mrope_section": [8, 12, 12]}
    config["vision_config"]["out_hidden_size"] = donor.config.hidden_size
    words = donor.config.vocab_size
    model = assemble(config, tokenizer, words + 128)
    state = donor.model.state_dict()
    for name, tensor in model.get_decoder().state_dict().items():
        tensor.zero_()
        if name in state:
            tensor[: len(state[name])] = state[name]
    embedding = model.get_input_embeddings().weight.data
    embedding[words:] = embedding[:words].float().mean(0)  # an average token never has the highest logit
    model.generation_config = donor.generation_config
    model.save_pretrained(folder)
    processor_for(config, tokenizer, chat_template("SmolLM2")).save_pretrained(folder)
