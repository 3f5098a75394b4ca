"""The loader node."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from comfy_api.latest import io

from ..engine.hub.catalogue import CATALOGUE, DEFAULT_MODEL
from ..engine.hub.model_files import kind_of, local_files
from ..engine.loading.precision_names import PRECISIONS
from ..errors import FoveaError
from ..garbage import making_lasting_objects
from ..patches.attention.names import CHOICES
from .comfy_internals import (
    capacity,
    comfyui_folder,
    default_device,
    encoder_roots,
    files_of,
    is_patched,
    make_room,
    model_roots,
    watch_for_cancel,
)
from .display import panel
from .inputs import VlmWire, text_of
from .live import Live
from .residency import manage
from .revisions import remember, revision
from .versions import library_problem

_PATCHED = "The clip was read from its file, without the LoRAs that other nodes put on it."


class FoveaLoadModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        local = local_files(model_roots(), encoder_roots())
        models = [*local.models, *(release.hub_id for release in CATALOGUE)]
        return io.Schema(
            node_id="FoveaLoadModel",
            display_name="Fovea Load Model",
            category="Fovea",
            description=library_problem() or "Loads a vision-language model, and downloads it the first time.",
            search_aliases=["qwen", "gemma", "joycaption", "gguf", "vlm", "llm"],
            has_intermediate_output=True,  # so that its warnings come back when it is cached
            inputs=[
                io.Combo.Input(
                    "model",
                    options=list(dict.fromkeys(models)),
                    default=DEFAULT_MODEL,
                    tooltip="Your folders and GGUF files under models/LLM, ComfyUI's text encoders, then releases to "
                    "download. The help page has their sizes.",
                ),
                io.Combo.Input(
                    "attention",
                    options=list(CHOICES),
                    tooltip="auto takes the fastest exact kernel for each call. sage is approximate. "
                    "Changing this reloads nothing.",
                ),
                io.Combo.Input(
                    "precision",
                    options=list(PRECISIONS),
                    tooltip="auto takes the best that fits the GPU. int8, int4 and fp8 need less VRAM, and with "
                    "Triton they decode faster. Leave it at auto for a file that is already quantised.",
                ),
                io.Combo.Input(
                    "vision_attention",
                    options=["same", *CHOICES],
                    advanced=True,
                    tooltip="Another attention choice for the vision encoder alone.",
                ),
                io.Combo.Input(
                    "decoder",
                    options=["auto", "stock"],
                    advanced=True,
                    tooltip="auto takes the fast decoder where it knows the model. stock is transformers' generate.",
                ),
                io.Combo.Input(
                    "device",
                    options=["auto", "cpu", *(f"gpu:{index}" for index in range(max(torch.cuda.device_count(), 1)))],
                    advanced=True,
                    tooltip="auto is the device that ComfyUI uses.",
                ),
                io.Boolean.Input(
                    "strict",
                    default=False,
                    advanced=True,
                    tooltip="Stop with an error where the chosen attention cannot run, in place of falling back.",
                ),
                io.String.Input(
                    "hub_id",
                    default="",
                    advanced=True,
                    tooltip="Any other model on Hugging Face, as owner/name, or owner/name:Q4_K_M for a GGUF. "
                    "It replaces `model`.",
                ),
                io.Clip.Input(
                    "clip",
                    optional=True,
                    tooltip="A Qwen or Gemma text encoder from Load CLIP. Its file is loaded in place of `model`.",
                ),
                io.Combo.Input(
                    "mmproj",
                    options=["auto", *local.mmprojs],
                    optional=True,
                    advanced=True,
                    tooltip="The vision encoder of a GGUF model. auto takes the one that lies beside it.",
                ),
                io.Combo.Input(
                    "lora",
                    options=["none", *local.loras],
                    optional=True,
                    advanced=True,
                    tooltip="A PEFT adapter's folder under models/LLM. It is merged while the model loads.",
                ),
                io.Float.Input(
                    "lora_strength",
                    default=1.0,
                    min=-10.0,
                    max=10.0,
                    step=0.05,
                    optional=True,
                    advanced=True,
                    tooltip="1 is the adapter as it was trained. Changing this loads the model again.",
                ),
                io.Combo.Input(
                    "speculation",
                    options=["auto", "off"],
                    optional=True,
                    advanced=True,
                    tooltip="auto drafts several tokens and checks them in one step, while that saves time. "
                    "The model still chooses every token.",
                ),
                io.Combo.Input(
                    "draft_model",
                    options=list(dict.fromkeys(["none", *models])),
                    optional=True,
                    advanced=True,
                    tooltip="A much smaller model with the same vocabulary, or Gemma 4's assistant, to draft with. "
                    "It must fit beside the model, and is not loaded while speculation is off.",
                ),
            ],
            outputs=[VlmWire.Output("vlm", tooltip="The model, for the other Fovea nodes.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def validate_inputs(
        cls, model: str, device: str, mmproj: str = "auto", lora: str = "none", draft_model: str = "none"
    ) -> bool:
        # These lists differ between machines. Loading says what is missing far better than "value not in list".
        return True

    @classmethod
    def fingerprint_inputs(
        cls,
        model: str | None,
        hub_id: str | None,
        mmproj: str | None = "auto",
        lora: str | None = "none",
        draft_model: str | None = "none",
        **_: Any,
    ) -> int:
        """An input that is wired in is None here."""
        return revision(((hub_id or "").strip() or model, mmproj, lora, draft_model))

    @classmethod
    def execute(
        cls,
        model: str,
        attention: str,
        precision: str,
        vision_attention: str,
        decoder: str,
        device: str,
        strict: bool,
        hub_id: str,
        clip: Any = None,
        mmproj: str = "auto",
        lora: str = "none",
        lora_strength: float = 1.0,
        speculation: str = "auto",
        draft_model: str = "none",
    ) -> io.NodeOutput:
        if problem := library_problem():
            raise FoveaError(problem)
        with making_lasting_objects():
            from ..engine.hub import resolve as hub
            from ..engine.loading.devices import resolve_device
            from ..engine.loading.formats import ALONE, companions_named
            from ..engine.loading.load import load_weights
            from ..engine.loading.precision import plan
            from ..engine.runtime.draft_choice import loading_draft, wants_draft
            from ..engine.vlm import Vlm

        name = text_of("hub_id", hub_id).strip() or text_of("model", model)
        choice = name, mmproj, lora, draft_model
        place = default_device() if device == "auto" else resolve_device(device)
        drafts = wants_draft(text_of("draft_model", draft_model), speculation)
        live = Live(cls.hidden.unique_id)

        def show_download(name: str, done: int, total: int) -> None:
            if live.due():
                live.show(f"Downloading {name}: {done / 1e9:.2f} of {total / 1e9:.2f} GB", done, total)

        room, roots, encoders = capacity(place), model_roots(), encoder_roots()
        companions = replace(companions_named(mmproj, lora, lora_strength, roots, encoders), comfyui=comfyui_folder())

        def find(name: str, **settings: Any) -> Path:
            check = partial(plan, device=place, capacity=room, **settings)
            return hub.resolve(name, roots, encoder_roots=encoders, check=check, progress=partial(show_download, name))

        def read(path: Path, name: str, room: int | None, **settings: Any) -> Any:
            live.show(f"Loading {name}", 0, 1)
            host: dict[str, Any] = {"capacity": room, "make_room": partial(make_room, place), "watch": watch_for_cancel}
            return load_weights(path, name=name, device=place, **host, **settings)

        own = {"precision": precision, "companions": companions}
        drafts_own = {"precision": "auto", "companions": replace(ALONE, comfyui=comfyui_folder()), "whole": True}
        if clip is None:
            path = find(name, **own)
        else:
            path = _file_of(clip)
            name = path.name
        with loading_draft():
            draft_path = find(draft_model, **drafts_own) if drafts else None
        remember(choice, [path, *filter(None, (companions.mmproj, companions.lora, draft_path))])
        weights = read(path, name, room, **own)
        with loading_draft():
            draft = read(draft_path, draft_model, weights.spare_bytes, **drafts_own) if draft_path else None
        vlm = Vlm(
            weights,
            attention=attention,
            vision_attention=vision_attention,
            decoder=decoder,
            strict=strict,
            speculation=speculation,
            draft=draft,
        )
        manage(vlm, place)
        host = f" and {weights.host_bytes / 2**30:.1f} GiB in RAM" if weights.host_weights else ""
        summary = f"{weights.precision} · {weights.nbytes / 2**30:.1f} GiB{host} · {place}"
        notes = [*weights.notes, *([_PATCHED] if clip is not None and is_patched(clip) else [])]
        return io.NodeOutput(vlm, ui=panel([], summary, notes))


def _file_of(clip: Any) -> Path:
    if not (files := files_of(clip)):
        raise FoveaError(
            "The loader of this clip does not say which file it read. Unwire it, and choose that file as model: "
            "the files in models/text_encoders are listed there."
        )
    # LTX-2's loader reads two. If none is ours, loading the first says why.
    return next((file for file in files if kind_of(file) == "model"), files[0])
