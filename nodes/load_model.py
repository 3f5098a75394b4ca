"""The loader node."""

from functools import partial
from typing import Any

import torch
from comfy_api.latest import io

from ..engine.hub.catalogue import CATALOGUE, DEFAULT_MODEL
from ..engine.hub.model_folders import local_models
from ..engine.loading.precision_names import PRECISIONS
from ..errors import FoveaError
from ..patches.attention.names import CHOICES
from .comfy_internals import capacity, default_device, make_room, model_roots, watch_for_cancel
from .display import panel
from .inputs import VlmWire
from .live import Live
from .residency import manage
from .revisions import remember, revision
from .versions import library_problem


class FoveaLoadModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        models = [*local_models(model_roots()), *(release.hub_id for release in CATALOGUE)]
        return io.Schema(
            node_id="FoveaLoadModel",
            display_name="Fovea Load Model",
            category="Fovea",
            description=library_problem() or "Loads a vision-language model, and downloads it the first time.",
            search_aliases=["qwen", "gemma", "vlm", "llm"],
            has_intermediate_output=True,  # so that its warnings come back when it is cached
            inputs=[
                io.Combo.Input(
                    "model",
                    options=list(dict.fromkeys(models)),
                    default=DEFAULT_MODEL,
                    tooltip="Your folders under models/LLM, then releases to download. The help page has their sizes.",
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
                    tooltip="auto takes the best that fits the GPU. int8 and int4 need less VRAM and decode faster.",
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
                    tooltip="Any other model on Hugging Face, as owner/name. It replaces `model`.",
                ),
            ],
            outputs=[VlmWire.Output("vlm", tooltip="The model, for the other Fovea nodes.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def validate_inputs(cls, model: str, device: str) -> bool:
        # These lists differ between machines. Loading says what is missing far better than "value not in list".
        return True

    @classmethod
    def fingerprint_inputs(cls, model: str | None, hub_id: str | None, **_: Any) -> int:
        """An input that is wired in is None here."""
        return revision((hub_id or "").strip() or model or "")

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
    ) -> io.NodeOutput:
        if problem := library_problem():
            raise FoveaError(problem)
        from ..engine.hub import resolve as hub
        from ..engine.loading.devices import resolve_device
        from ..engine.loading.load import load_weights
        from ..engine.loading.precision import plan
        from ..engine.vlm import Vlm

        name = hub_id.strip() or model
        place = default_device() if device == "auto" else resolve_device(device)
        live = Live(cls.hidden.unique_id)

        def show_download(done: int, total: int) -> None:
            if live.due():
                live.show(f"Downloading {name}: {done / 1e9:.2f} of {total / 1e9:.2f} GB", done, total)

        room = capacity(place)
        folder = hub.resolve(
            name, model_roots(), check=lambda config: plan(config, precision, place, room), progress=show_download
        )
        remember(name, folder)
        live.show(f"Loading {name}", 0, 1)
        weights = load_weights(
            folder,
            name=name,
            precision=precision,
            device=place,
            capacity=room,
            make_room=partial(make_room, place),
            watch=watch_for_cancel,
        )
        vlm = Vlm(weights, attention=attention, vision_attention=vision_attention, decoder=decoder, strict=strict)
        manage(vlm, place)
        summary = f"{weights.precision} · {weights.nbytes / 2**30:.1f} GiB · {place}"
        return io.NodeOutput(vlm, ui=panel([], summary, weights.notes))
