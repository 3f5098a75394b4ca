"""All that sets one family of models apart. The defaults suit a model that Fovea knows nothing about."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...kernels.reference.norm import Style
from ...patches.attention.patch import Adapters
from ..decoder.layers import Layer
from ..decoder.sampler import Sampling
from ..media.budget import Budget
from .blueprint import Blueprint
from .reader import Reader


@dataclass(frozen=True)
class ReasoningMarkup:
    start: str  # one token
    label: str  # follows the start, and is no part of the reasoning
    end: str  # one token
    before_end: str = ""
    after_end: str = ""


@dataclass(frozen=True)
class BoxConvention:
    prompt: str
    key: str
    y_first: bool = False
    seen_pixels: bool = False  # counts in pixels of the resized image, not on a grid of 1000
    caveat: str = ""


THINK_TAGS = ReasoningMarkup("<think>", "", "</think>", before_end="\n", after_end="\n\n")


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...] = ()
    text_only: tuple[str, ...] = ()  # those of its types that load as language models
    includes: Callable[[Any], bool] = lambda _: True  # given a config, where its types are also others'
    read_layer: Callable[[Reader, int], Layer] | None = None  # None leaves it to transformers' `generate`
    norm_style: Style = "round_first"
    adapters: Adapters = Adapters()  # noqa: RUF009
    budget: type[Budget] = Budget  # for images, and with it the rule for video
    processor_class: str = "AutoProcessor"  # of transformers, for a folder
    reasoning: tuple[ReasoningMarkup, ...] = (THINK_TAGS,)  # the first that its tokenizer knows is used
    boxes: BoxConvention | None = None
    unsafe_dtypes: tuple[torch.dtype, ...] = ()
    overflows_in_fp16: str = ""  # the path of a vision encoder that does, beside a language model that does not
    blueprint: Blueprint | None = None  # its GGUF files and ComfyUI's text encoders
    tuned_to_chat: bool = True  # so a missing template is worth a note
    places_images: bool = False  # its processor adds the image tokens to bare text
    needs_image: bool = False
    is_assistant: bool = False  # it drafts from another model's KV cache, and cannot answer
    has_head: bool = False  # its files may hold a multi-token head
    # Given its own settings, whether those sample, and whether it thinks: better ones, and why.
    sampling_advice: Callable[[Sampling, bool, bool], tuple[Sampling, str] | None] = lambda *_: None
    # What the guides of its vision releases add to these settings, though the releases' files lack it.
    presence_penalties: tuple[tuple[Sampling, float], ...] = ()
    # Given a processor and a config: "processor" or "tokenizer", if those files belong to another model.
    foreign_files: Callable[[Any, Any], str | None] = lambda *_: None
