"""Qwen3.5 as GGUF and as ComfyUI's text encoder."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .blueprint import Config, Contents, Entry, decoder_sizes, rope
from .gguf_names import layer_names, within
from .qwen_files import NO_THOUGHT, QWEN3_FILES, TURNS, experts, sections, undo_vision, with_qwen3_vision

_MIXER = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "attn_qkv_gate": "in_proj_qkv+z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_beta_alpha": "in_proj_b+a",
    "ssm_a": "A_log",
    "ssm_dt.bias": "dt_bias",
    "ssm_conv1d": "conv1d",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_NAMES = within("blk.#.", "layers.#.linear_attn.", _MIXER) | layer_names(
    post_attention_norm="post_attention_layernorm",
    ffn_gate_inp_shexp="mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
)
_HEAD_NAMES = {
    "nextn.eh_proj.weight": "fc.weight",
    "nextn.enorm.weight": "pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "norm.weight",
}


def _delta_sizes(contents: Contents) -> tuple[int, int, int, int]:
    """Key heads and their dim, then value heads and theirs."""
    mixer = "layers.0.linear_attn"
    values, value_dim = contents.rows(f"{mixer}.A_log"), contents.rows(f"{mixer}.norm")
    key_dim = contents.stated.get("ssm.state_size", value_dim)
    return (contents.rows(f"{mixer}.conv1d") - values * value_dim) // (2 * key_dim), key_dim, values, value_dim


def _set_head_aside(contents: Contents) -> None:
    """llama.cpp stores it as further layers."""
    blocks = contents.stated["block_count"]
    for number, layer in enumerate(range(blocks - contents.stated.get("nextn_predict_layers", 0), blocks)):
        for name in contents.named(rf"^(layers|blk)\.{layer}\."):
            inner = name.split(".", 2)[2]
            contents.head[_HEAD_NAMES.get(inner, f"layers.{number}.{inner}")] = contents.entries.pop(name)


def _undo(contents: Contents) -> None:
    undo_vision(contents)
    contents.change(r"^((layers|blk)\.(?!.*linear_attn).*)?norm\.weight$", undo=lambda weight: weight - 1)
    _set_head_aside(contents)
    contents.change(r"A_log$", undo=lambda decay: (-decay).log())
    keys, key_dim, values, value_dim = _delta_sizes(contents)

    def regrouped(dim: int) -> Tensor:
        """llama.cpp deals the value heads out over the key heads, and transformers keeps each group together."""
        return torch.arange(values * dim).view(-1, keys, dim).transpose(0, 1).flatten()

    qkv = torch.cat((torch.arange(2 * keys * key_dim), 2 * keys * key_dim + regrouped(value_dim)))
    rows = {"qkv": qkv, "z": regrouped(value_dim), "b": regrouped(1), "a": regrouped(1)}
    for name in contents.named(r"in_proj_"):
        entry, start = contents.entries.pop(name), 0
        module, _, parts = name.removesuffix(".weight").rpartition("_")
        for part in parts.split("+"):
            shape = len(rows[part]), entry.shape[1]
            contents.entries[f"{module}_{part}.weight"] = Entry(entry.keys, shape, start + rows[part])
            start += len(rows[part])
    contents.change(r"linear_attn\.conv1d", rows=qkv)
    contents.change(r"(A_log|dt_bias)$", rows=regrouped(1))
    if values != keys:
        contents.change(r"linear_attn\.out_proj", columns=regrouped(value_dim))


def _config(contents: Contents, token: Callable[[str], int]) -> Config:
    attending = contents.numbers("layers", "self_attn")
    head_dim, routed = contents.rows(f"layers.{attending[0]}.self_attn.q_norm"), experts(contents)
    text = decoder_sizes(contents, head_dim) | routed | {"head_dim": head_dim}
    names = "linear_num_key_heads", "linear_key_head_dim", "linear_num_value_heads", "linear_value_head_dim"
    text |= dict(zip(names, _delta_sizes(contents), strict=True))
    text["linear_conv_kernel_dim"] = contents.columns("layers.0.linear_attn.conv1d")
    kinds = ("full" if layer in attending else "linear" for layer in range(text["num_hidden_layers"]))
    text["layer_types"] = [f"{kind}_attention" for kind in kinds]
    text["rope_parameters"] = rope(contents, 1e7) | {
        "mrope_section": sections(contents, [11, 11, 10]),
        "mrope_interleaved": True,
        "partial_rotary_factor": contents.stated.get("rope.dimension_count", head_dim // 4) / head_dim,
    }
    if routed:
        text["shared_expert_intermediate_size"] = contents.rows("layers.0.mlp.shared_expert.up_proj")
    model_type = "qwen3_5_moe" if routed else "qwen3_5"
    contents.head |= {name.removeprefix("mtp."): contents.entries.pop(name) for name in contents.named(r"^mtp\.")}
    if not contents.numbers("visual.blocks"):
        return text | {"model_type": f"{model_type}_text"}
    return with_qwen3_vision(model_type, text, contents, token)


QWEN3_5_FILES = replace(
    QWEN3_FILES,
    architectures=("qwen35", "qwen35moe"),
    gguf_names={**QWEN3_FILES.gguf_names, **_NAMES},
    config=_config,
    undo_conversion=_undo,
    sampling={},  # its releases have none, and the family advises
    template=lambda _: TURNS + NO_THOUGHT + "{% elif add_generation_prompt %}<think>\n{% endif %}",
    recognises=lambda contents: "layers.0.linear_attn.A_log" in contents,
    depths={1024: 24, 2048: 24, 2560: 32, 4096: 32, 5120: 64},
    core_tokenizer=("qwen35_tokenizer", "qwen35"),
)
