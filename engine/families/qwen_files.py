"""Qwen2 to Qwen3-VL as GGUF and as ComfyUI's text encoders."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import transformers

from .blueprint import (
    Blueprint,
    Config,
    Contents,
    Entry,
    NotAsReleased,
    content_macro,
    decoder_sizes,
    rope,
    with_vision,
)
from .gguf_names import DECODER, expert_names, within

_PATCHES = "visual.patch_embed.proj.weight"
_HEADS = "clip.vision.attention.head_count"
_DEEPSTACK = "visual.deepstack_merger_list"
_DEEPSTACK_BY_DEPTH = {24: [5, 11, 17], 27: [8, 16, 24]}
_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
TURNS = content_macro({kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}) + (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ say(turn.content) }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NO_THOUGHT = "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n"
_HELPFUL = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
)


def _names(mlp: dict[str, str], merger: tuple[str, str, str]) -> dict[str, str]:
    block = {"ln1": "norm1", "ln2": "norm2", "attn_out": "attn.proj"} | within("ffn_", "mlp.", mlp)
    block |= {f"attn_{part}": "attn.qkv" for part in ("q", "k", "v", "qkv")}
    deepstack = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
    return {
        **DECODER,
        **expert_names("mlp.experts"),
        "blk.#.ffn_gate_inp": "layers.#.mlp.gate",
        "v.patch_embd": "visual.patch_embed.proj",
        "v.position_embd": "visual.pos_embed",
        **within("v.blk.#.", "visual.blocks.#.", block),
        **within("", "visual.merger.", dict(zip(("v.post_ln", "mm.0", "mm.2"), merger, strict=True))),
        **within("v.deepstack.#.", f"{_DEEPSTACK}.#.", deepstack),
    }


def undo_vision(contents: Contents) -> None:
    if second := contents.entries.pop("v.patch_embd.weight.1", None):  # one convolution for each of a patch's frames
        width, channels, height, breadth = second.shape
        keys, shape = contents.entries[_PATCHES].keys + second.keys, (width, channels, 2, height, breadth)
        contents.entries[_PATCHES] = Entry(keys, shape, undo=lambda both: both.view(shape))
    blocks = contents.numbers(_DEEPSTACK)
    contents.stated = {**contents.stated, "deepstack_blocks": blocks}
    for place, block in enumerate(blocks):  # stored under their blocks' numbers
        for name in contents.named(rf"^{_DEEPSTACK}\.{block}\."):
            contents.entries[name.replace(f".{block}.", f".{place}.")] = contents.entries.pop(name)


def sections(contents: Contents, released: list[int]) -> list[int]:
    return list(contents.stated.get("rope.dimension_sections", released)[:3])


def _tokens(token: Callable[[str], int]) -> Config:
    return {key: token(text) for key, text in _TOKENS.items()}


def _qwen2(contents: Contents, token: Callable[[str], int]) -> Config:
    heads = contents.stated.get("attention.head_count")
    head_dim = contents.rows("layers.0.self_attn.q_proj") // heads if heads else 128
    text = decoder_sizes(contents, head_dim) | {"rope_parameters": rope(contents, 1e6)}
    if _PATCHES not in contents:  # in text, the three axes of M-RoPE are plain RoPE
        return text | {"model_type": "qwen2", "head_dim": head_dim}
    text["rope_parameters"]["mrope_section"] = sections(contents, [16, 24, 24])
    width, depth = contents.rows(_PATCHES), len(contents.numbers("visual.blocks"))
    vision = {"depth": depth, "num_heads": contents.stated.get(_HEADS, width // 80), "patch_size": 14}
    if "visual.blocks.0.mlp.fc1.weight" in contents:
        ratio = contents.rows("visual.blocks.0.mlp.fc1") // width
        vision |= {"embed_dim": width, "hidden_size": text["hidden_size"], "mlp_ratio": ratio}
        return with_vision("qwen2_vl", text, vision, **_tokens(token))
    period = contents.stated.get("clip.vision.n_wa_pattern", min(depth, 8))
    vision |= {
        "hidden_size": width,
        "intermediate_size": contents.rows("visual.blocks.0.mlp.up_proj"),
        "out_hidden_size": text["hidden_size"],
        "fullatt_block_indexes": list(range(period - 1, depth, period)),
        "tokens_per_second": 2,
    }
    return with_vision("qwen2_5_vl", text, vision, **_tokens(token))


def experts(contents: Contents) -> Config:
    if "layers.0.mlp.experts.down_proj" not in contents:
        return {}
    count, _, width = contents.shape("layers.0.mlp.experts.down_proj")
    chosen = contents.stated.get("expert_used_count", 8)
    return {"num_experts": count, "moe_intermediate_size": width, "num_experts_per_tok": chosen}


def _is_from_vl(contents: Contents) -> bool:
    """Only its keys tell a Qwen3-VL that has lost its vision encoder from a Qwen3."""
    return _PATCHES in contents or "language_model." in contents.entries["embed_tokens.weight"].keys[0]


def _qwen3(contents: Contents, token: Callable[[str], int]) -> Config:
    head_dim, routed = contents.rows("layers.0.self_attn.q_norm"), experts(contents)
    text = decoder_sizes(contents, head_dim) | routed
    text |= {"head_dim": head_dim, "rope_parameters": rope(contents, 5e6 if _is_from_vl(contents) else 1e6)}
    if _PATCHES not in contents:
        return text | ({"model_type": "qwen3_moe", "norm_topk_prob": True} if routed else {"model_type": "qwen3"})
    text["rope_parameters"] |= {"mrope_section": sections(contents, [24, 20, 20]), "mrope_interleaved": True}
    return with_qwen3_vision("qwen3_vl_moe" if routed else "qwen3_vl", text, contents, token)


def with_qwen3_vision(model_type: str, text: Config, contents: Contents, token: Callable[[str], int]) -> Config:
    width, depth = contents.rows(_PATCHES), len(contents.numbers("visual.blocks"))
    mergers = contents.numbers(_DEEPSTACK)
    released = _DEEPSTACK_BY_DEPTH.get(depth) if 0 < len(mergers) < depth else mergers
    if (deepstack := contents.stated.get("deepstack_blocks", released)) is None:
        raise NotAsReleased(f"no release has a vision encoder of {depth} blocks")
    vision = {
        "depth": depth,
        "hidden_size": width,
        "intermediate_size": contents.rows("visual.blocks.0.mlp.linear_fc1"),
        "num_heads": contents.stated.get(_HEADS, width // (64 if width % 72 else 72)),
        "patch_size": contents.columns(_PATCHES),
        "num_position_embeddings": contents.rows("visual.pos_embed"),
        "out_hidden_size": text["hidden_size"],
        "deepstack_visual_indexes": deepstack,
    }
    return with_vision(model_type, text, vision, **_tokens(token))


def _qwen2_processor(config: Any, tokenizer: Any, template: str | None) -> Any:
    kind = transformers.Qwen2VLProcessor if config.model_type == "qwen2_vl" else transformers.Qwen2_5_VLProcessor
    images = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 12845056})
    return kind(images, tokenizer, transformers.Qwen2VLVideoProcessor(), chat_template=template)


def _qwen3_processor(config: Any, tokenizer: Any, template: str | None) -> Any:
    pixels: dict[str, Any] = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 256 * 256, "longest_edge": 4096**2}, **pixels)
    videos = transformers.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 25165824}, **pixels)
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=template)


def _is_qwen3(contents: Contents) -> bool:
    sandwich = "layers.0.post_feedforward_layernorm.weight" in contents
    return "layers.0.self_attn.q_norm.weight" in contents and not sandwich


_QWEN2_MERGER = "ln_q", "mlp.0", "mlp.2"
QWEN2_FILES = Blueprint(
    architectures=("qwen2", "qwen2vl"),
    gguf_names=_names({"up": "fc1", "down": "fc2"}, _QWEN2_MERGER),
    config=_qwen2,
    undo_conversion=undo_vision,
    blind=("qwen2", "qwen3", "qwen3moe"),
    projectors=("qwen2vl_merger",),
    image_mark="<|image_pad|>",
    processor=_qwen2_processor,
    stops=("<|im_end|>", "<|endoftext|>"),
    template=lambda _: _HELPFUL + TURNS,
    recognises=lambda contents: "layers.0.self_attn.k_proj.bias" in contents,
    ties_head=lambda contents: contents.columns("embed_tokens") <= 2048,
    depths={1536: 28, 2048: 36, 3584: 28, 5120: 48},
    core_tokenizer=("qwen25_tokenizer", "qwen2"),
)
QWEN2_5_FILES = replace(
    QWEN2_FILES,
    gguf_names=_names({part: f"{part}_proj" for part in ("gate", "up", "down")}, _QWEN2_MERGER),
    projectors=("qwen2.5vl_merger",),
    sampling={"repetition_penalty": 1.05},
)
QWEN3_FILES = replace(
    QWEN2_FILES,
    architectures=("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"),
    gguf_names=_names({"up": "linear_fc1", "down": "linear_fc2"}, ("norm", "linear_fc1", "linear_fc2")),
    config=_qwen3,
    projectors=("qwen3vl_merger",),
    processor=_qwen3_processor,
    sampling={"temperature": 0.7, "top_p": 0.8, "top_k": 20},
    # Qwen3 thinks unless it is told not to. The Instruct releases of Qwen3-VL know no such switch.
    template=lambda contents: TURNS if _is_from_vl(contents) else TURNS + NO_THOUGHT + "{% endif %}",
    recognises=_is_qwen3,
    ties_head=lambda contents: contents.columns("embed_tokens") <= 2560 and not experts(contents),
    depths={1024: 28, 2048: 28, 2560: 36, 4096: 36, 5120: 40},
)
