"""llama.cpp's names for the parts that the families share, and the way from them to bare names."""

import math
import re
from collections.abc import Mapping

from .blueprint import Config, Contents, Entry

_NUMBERED = re.compile(r"^((?:[va]\.)?(?:blk|deepstack|conv1d)\.)(\d+)")


def within(stored: str, bare: str, names: Mapping[str, str]) -> dict[str, str]:
    return {stored + key: bare + name for key, name in names.items()}


def layer_names(**names: str) -> dict[str, str]:
    return within("blk.#.", "layers.#.", names)


DECODER = {"token_embd": "embed_tokens", "output": "lm_head", "output_norm": "norm"} | layer_names(
    attn_norm="input_layernorm",
    attn_q="self_attn.q_proj",
    attn_k="self_attn.k_proj",
    attn_v="self_attn.v_proj",
    attn_output="self_attn.o_proj",
    attn_q_norm="self_attn.q_norm",
    attn_k_norm="self_attn.k_norm",
    ffn_norm="post_attention_layernorm",
    ffn_gate="mlp.gate_proj",
    ffn_up="mlp.up_proj",
    ffn_down="mlp.down_proj",
)
SIGLIP = within(
    "v.",
    "vision_tower.",
    {
        "patch_embd": "embeddings.patch_embedding",
        "position_embd": "embeddings.position_embedding",
        "post_ln": "post_layernorm",
        **within("blk.#.", "encoder.layers.#.", {"ln1": "layer_norm1", "ln2": "layer_norm2"}),
        **within("blk.#.ffn_", "encoder.layers.#.mlp.", {"up": "fc1", "down": "fc2"}),
        **{f"blk.#.attn_{part}": f"encoder.layers.#.self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
    },
)


def expert_names(module: str) -> dict[str, str]:
    stacks = {"gate": "gate_up_proj", "up": "gate_up_proj", "gate_up": "gate_up_proj", "down": "down_proj"}
    return {f"blk.#.ffn_{stack}_exps.weight": f"layers.#.{module}.{name}" for stack, name in stacks.items()}


def renamed(shapes: Mapping[str, tuple[int, ...]], names: Mapping[str, str]) -> dict[str, Entry]:
    """Tensors that get one name are joined, in the table's order. One that the table lacks keeps its own."""
    order = {pattern: index for index, pattern in enumerate(names)}
    found: dict[str, list[tuple[int, str]]] = {}
    for key, meant in _with_mlps_in_order(shapes).items():
        number = layer[2] if (layer := _NUMBERED.match(meant)) else ""
        pattern = _NUMBERED.sub(r"\1#", meant)
        stem, _, ending = pattern.rpartition(".")
        name = names.get(pattern) or (f"{names[stem]}.{ending}" if stem in names else key)
        found.setdefault(name.replace("#", number), []).append((order.get(pattern, order.get(stem, 0)), key))
    entries = {}
    for name, parts in found.items():
        keys = tuple(key for _, key in sorted(parts))
        shape = list(shapes[keys[0]])
        if len(keys) > 1:
            shape[max(len(shape) - 2, 0)] *= len(keys)
        entries[name] = Entry(keys, tuple(shape))
    return entries


def _with_mlps_in_order(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """Old mmproj files have ffn_up and ffn_down the wrong way round. The first takes the encoder's width."""
    up, norm = shapes.get("v.blk.0.ffn_up.weight"), shapes.get("v.blk.0.ln1.weight")
    if not up or not norm or up[-1] == norm[0]:
        return {key: key for key in shapes}
    other = {"up": "down", "down": "up"}
    return {key: re.sub(r"^(v\.blk\.\d+\.ffn_)(up|down)", lambda at: at[1] + other[at[2]], key) for key in shapes}


def siglip_config(contents: Contents) -> Config:
    width, _, patch, _ = contents.shape("vision_tower.embeddings.patch_embedding")
    return {
        "hidden_size": width,
        "intermediate_size": contents.rows("vision_tower.encoder.layers.0.mlp.fc1"),
        "num_hidden_layers": len(contents.numbers("vision_tower.encoder.layers")),
        "num_attention_heads": contents.stated.get("clip.vision.attention.head_count", width // 72),
        "patch_size": patch,
        "image_size": _image_size(contents, patch),
    }


def _image_size(contents: Contents, patch: int) -> int:
    across = math.isqrt(contents.rows("vision_tower.embeddings.position_embedding"))
    stated: int = contents.stated.get("clip.vision.image_size", 0)
    return stated if stated // patch == across else across * patch  # 384 is no multiple of 14
