"""The flags that choose a model, and loading it."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from .cli_parts import Status, choice, flag
from .engine.hub.catalogue import DEFAULT_MODEL
from .engine.loading.precision_names import PRECISIONS
from .patches.attention.names import CHOICES

if TYPE_CHECKING:
    from .engine.vlm import Vlm


_KEYWORDS = (
    "attention",
    "precision",
    "vision_attention",
    "decoder",
    "device",
    "strict",
    "mmproj",
    "lora",
    "lora_strength",
    "speculation",
    "draft_model",
)


def add_model_flags(group: argparse._ActionsContainer) -> None:
    add_weight_flags(group, DEFAULT_MODEL)
    choice(group, "attention", CHOICES, "the attention backend")
    choice(group, "vision_attention", ("same", *CHOICES), "another backend for the vision encoder")
    choice(group, "decoder", ("auto", "stock"), "stock is transformers' generate")
    group.add_argument("--strict", action="store_true", help="stop where the chosen attention cannot run")
    choice(group, "speculation", ("auto", "off"), "draft several tokens and check them in one step")
    flag(group, "draft_model", "none", "a smaller model with the same vocabulary, to draft with")


def add_weight_flags(group: argparse._ActionsContainer, model: str) -> None:
    """Those that decide what is loaded, and not how it runs."""
    flag(group, "model", model, "a folder, a .gguf or .safetensors file, or a hub id (owner/name[:Q4_K_M])")
    choice(group, "precision", PRECISIONS, "of the weights")
    flag(group, "device", "auto", "auto, cpu or gpu:N")
    flag(group, "mmproj", "auto", "the vision encoder of a GGUF model; auto takes the one beside it")
    flag(group, "lora", "none", "a PEFT adapter's folder")
    flag(group, "lora_strength", 1.0, "1 is the adapter as it was trained")


def load_model(flags: argparse.Namespace) -> Vlm:
    from .engine.hub.resolve import resolve
    from .engine.loading.devices import resolve_device
    from .engine.loading.formats import ALONE, Companions, companions_named
    from .engine.loading.precision import plan
    from .engine.runtime.draft_choice import loading_draft, wants_draft
    from .engine.vlm import load

    device, status = resolve_device(flags.device), Status()

    def download(model: str, precision: str, companions: Companions, whole: bool = False) -> None:
        def show(done: int, total: int) -> None:
            status.show(f"Downloading {model}: {done / 1e9:.2f} of {total / 1e9:.2f} GB", done == total)

        resolve(model, check=lambda config: plan(config, precision, device, None, companions, whole), progress=show)

    drafts = "draft_model" in flags and wants_draft(flags.draft_model, flags.speculation)
    download(flags.model, flags.precision, companions_named(flags.mmproj, flags.lora, flags.lora_strength))
    if drafts:
        with loading_draft():
            download(flags.draft_model, "auto", ALONE, whole=True)
    return load(flags.model, **{name: getattr(flags, name) for name in _KEYWORDS if name in flags})
