"""The node that writes prompts for image and video models."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from comfy_api.latest import io

from ..engine.tasks.enhancement import TARGETS, enhancement
from .answering import answer_all, variations
from .display import answers_panel, as_json
from .inputs import Wording, count_input, report_output, seed_input, text_of, vlm_input, wording_input
from .media import LazyImages, frames_of

if TYPE_CHECKING:
    from ..engine.vlm import Vlm


class FoveaEnhancePrompt(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FoveaEnhancePrompt",
            display_name="Fovea Enhance Prompt",
            category="Fovea",
            description="Turns a short idea into a prompt, written the way your image or video model likes it.",
            search_aliases=["prompt enhancer", "rewrite prompt", "expand prompt", "prompt extend", "upsample prompt"],
            inputs=[
                vlm_input(),
                io.Image.Input(
                    "images", optional=True, tooltip="The images to edit, a video's first frame, or a reference."
                ),
                wording_input(),
                io.String.Input("prompt", default="", multiline=True, tooltip="Your idea, in a few words or many."),
                io.Combo.Input("target", options=list(TARGETS), tooltip="The model that will read the prompt."),
                seed_input("Change it for another prompt."),
                count_input(),
            ],
            outputs=[
                io.String.Output("text", is_output_list=True, tooltip="The prompts, for a text encoder."),
                report_output(),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls,
        vlm: Vlm,
        prompt: object,
        target: str,
        seed: int,
        count: int = 1,
        images: torch.Tensor | None = None,
        wording: Wording | None = None,
    ) -> io.NodeOutput:
        question = enhancement(text_of("prompt", prompt), target, LazyImages(frames_of(images)), seed)
        requests = variations(replace(question, **(wording or {})), count)
        replies, report = answer_all(vlm, requests, cls.hidden.unique_id)
        shown = answers_panel(replies, [report], cure="Ask for a shorter prompt, or turn on trim, in Fovea Wording.")
        return io.NodeOutput([reply.text for reply in replies], as_json(report), ui=shown)
