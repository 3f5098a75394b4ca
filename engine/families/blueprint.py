"""How a family's model is rebuilt from a file that comes with no config.json: a GGUF, or a text encoder."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

Config = dict[str, Any]


class NotAsReleased(Exception):
    """The file is of this family, and cannot be run. The message says why."""


@dataclass(frozen=True)
class Entry:
    """One of the model's tensors, and how it is made from the file's."""

    keys: tuple[str, ...]  # joined along their rows
    shape: tuple[int, ...]
    rows: Tensor | None = None  # the stored rows that it takes, in order
    columns: Tensor | None = None
    undo: Callable[[Tensor], Tensor] | None = None  # on float32 values, last


@dataclass
class Contents:
    entries: dict[str, Entry]  # by bare name
    read: Callable[[str], Tensor]  # by the file's key
    stated: Mapping[str, Any] = field(default_factory=dict)  # GGUF's metadata, less the architecture's prefix
    head: dict[str, Entry] = field(default_factory=dict)  # a multi-token head, by its names less `mtp.`

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def shape(self, name: str) -> tuple[int, ...]:
        if (entry := self.entries.get(name) or self.entries.get(f"{name}.weight")) is None:
            raise NotAsReleased(f"it lacks the tensor {name}")
        return entry.shape

    def rows(self, name: str) -> int:
        return self.shape(name)[0]

    def columns(self, name: str) -> int:
        return self.shape(name)[-1]

    def named(self, pattern: str) -> list[str]:
        return [name for name in self.entries if re.search(pattern, name)]

    def numbers(self, prefix: str, suffix: str = "") -> list[int]:
        """The layers of the list `prefix` that hold a tensor whose name goes on with `suffix`."""
        pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.{re.escape(suffix)}")
        return sorted({int(found[1]) for name in self.entries if (found := pattern.match(name))})

    def change(self, pattern: str, **changes: Any) -> None:
        for name in self.named(pattern):
            self.entries[name] = replace(self.entries[name], **changes)

    def drop(self, pattern: str) -> None:
        for name in self.named(pattern):
            del self.entries[name]


@dataclass(frozen=True)
class Blueprint:
    architectures: tuple[str, ...]  # GGUF's names for it
    gguf_names: Mapping[str, str]  # to bare names, with # for a layer's number
    # Its transformers config, given a way to find a token's id. Shapes come first, then what is stated, then releases.
    config: Callable[[Contents, Callable[[str], int]], Config]
    undo_conversion: Callable[[Contents], None] = lambda _: None
    blind: tuple[str, ...] = ()  # those of its architectures that no mmproj suits
    projectors: tuple[str, ...] = ()  # of the mmproj files that suit it
    projection: tuple[str, int] = ("mm.2.weight", 0)  # the mmproj's last matrix, and the axis of its outputs
    image_mark: str = ""  # what its chat template writes for an image
    processor: Callable[[Any, Any, str | None], Any] | None = None  # from a config, a tokenizer and a template
    named_tokens: Mapping[str, str] = field(
        default_factory=dict
    )  # attributes that its processor asks the tokenizer for
    stops: tuple[str, ...] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)  # of its releases, where the file has none
    template: Callable[[Contents], str] | None = None  # for a file that has none, or one that cannot show images
    # For ComfyUI's text encoders.
    recognises: Callable[[Contents], bool] = lambda _: False
    ties_head: Callable[[Contents], bool] = lambda _: True
    depths: Mapping[int, int] = field(default_factory=dict)  # the fewest layers that a release of each width has
    core_tokenizer: tuple[str, str] | None = None  # its folder in ComfyUI, and GGUF's name for its way to split words


def decoder_sizes(contents: Contents, head_dim: int, epsilon: float = 1e-6) -> Config:
    """What every family's text config has in common."""
    attending = f"layers.{next(iter(contents.numbers('layers', 'self_attn.k_proj')), 0)}.self_attn"
    vocabulary, width = contents.shape("embed_tokens")
    sizes: Config = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": len(contents.numbers("layers")),
        "num_attention_heads": contents.columns(f"{attending}.o_proj") // head_dim,
        "num_key_value_heads": contents.rows(f"{attending}.k_proj") // head_dim,
        "rms_norm_eps": float(f"{contents.stated.get('attention.layer_norm_rms_epsilon', epsilon):.6g}"),
        "max_position_embeddings": contents.stated.get("context_length", 32768),
        "tie_word_embeddings": "lm_head.weight" not in contents,
    }
    if "layers.0.mlp.up_proj.weight" in contents:
        sizes["intermediate_size"] = contents.rows("layers.0.mlp.up_proj")
    return sizes


def rope(contents: Contents, theta: float) -> Config:
    stated = contents.stated
    parameters = {"rope_type": "default", "rope_theta": stated.get("rope.freq_base", theta)}
    if (kind := stated.get("rope.scaling.type", "none")) != "none":
        if kind not in ("linear", "yarn"):
            raise NotAsReleased(f"its RoPE is scaled by {kind}")
        parameters |= {"rope_type": kind, "factor": stated["rope.scaling.factor"]}
    if kind == "yarn":
        parameters["original_max_position_embeddings"] = stated["rope.scaling.original_context_length"]
    return parameters


def with_vision(model_type: str, text: Config, vision: Config, **more: Any) -> Config:
    tied = text["tie_word_embeddings"]
    return {"model_type": model_type, "text_config": text, "vision_config": vision, "tie_word_embeddings": tied} | more


def content_macro(marks: dict[str, str], trimmed: bool = False) -> str:
    """Jinja's `say(content)`, for a string or a list of parts."""
    text = " | trim" if trimmed else ""
    return (
        f"{{% macro say(content) %}}{{% if content is string %}}{{{{ content{text} }}}}{{% else %}}"
        f"{{% for part in content %}}{{{{ {marks!r}.get(part.type) or part.text{text} }}}}{{% endfor %}}"
        "{% endif %}{% endmacro %}"
    )
