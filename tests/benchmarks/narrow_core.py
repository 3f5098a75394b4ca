"""A node pack that gives core's Qwen3-VL-8B, whose sizes are built in, those of the checkpoint beside it."""

import json
from functools import partial
from pathlib import Path

import folder_paths
from comfy.text_encoders import qwen3vl

NODE_CLASS_MAPPINGS = {}


def narrow(released):
    config = json.loads(Path(folder_paths.models_dir, "LLM", "checkpoint", "config.json").read_bytes())
    vision_sizes = "hidden_size", "intermediate_size", "depth", "num_heads", "deepstack_visual_indexes"
    qwen3vl.QWEN3VL_VISION["qwen3vl_8b"] = {key: config["vision_config"][key] for key in vision_sizes}
    return released(
        **{key: config["text_config"][key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers")}
    )


qwen3vl.QWEN3VL_CONFIGS["qwen3vl_8b"] = partial(narrow, qwen3vl.QWEN3VL_CONFIGS["qwen3vl_8b"])
