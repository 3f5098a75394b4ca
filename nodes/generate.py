"""The node that asks a question."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from comfy_api.latest import Input, io

from ..engine.chat.presets import prompt_for
from ..engine.request import Reply, Request, Turn
from ..errors import FoveaError
from .comfy_internals import preset_folder
from .display import as_json, panel, summary_of
from .inputs import HistoryWire, ask_inputs, report_output, request_from, tune_inputs, vlm_input
from .live import LiveAnswers
from .media import LazyImages, audio_of, clip_of, frames_of, video_of
from .residency import claim_gpu

if TYPE_CHECKING:
    from ..engine.vlm import Vlm


class FoveaGenerate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        reference = io.Image.Input("reference", tooltip="More images, of any size, for every question.")
        return io.Schema(
            node_id="FoveaGenerate",
            display_name="Fovea Generate",
            category="Fovea",
            description="Asks a model about images, a video or audio, or about text alone.",
            search_aliases=["caption", "describe", "image to text", "ocr", "vqa", "rewrite prompt"],
            is_output_node=True,
            inputs=[
                vlm_input(),
                io.Image.Input("images", optional=True, tooltip="Images. `batch_mode` says how a batch is read."),
                io.Video.Input("video", optional=True, tooltip="A video, without its audio. Its trim is honoured."),
                io.Audio.Input("audio", optional=True, tooltip="audio, for the models that hear (Gemma 4)."),
                io.Autogrow.Input(
                    "references",
                    template=io.Autogrow.TemplatePrefix(reference, prefix="reference", min=0, max=16),
                    optional=True,
                    tooltip=reference.tooltip,
                ),
                HistoryWire.Input("history", optional=True, tooltip="The conversation so far, from another Generate."),
                *ask_inputs(),
                io.Combo.Input(
                    "batch_mode",
                    options=["each", "together", "video"],
                    advanced=True,
                    tooltip="each: one answer an image. together: one answer about all. video: they are frames.",
                ),
                io.Float.Input(
                    "fps",
                    default=24.0,
                    min=0.01,
                    max=1000.0,
                    step=0.01,
                    advanced=True,
                    tooltip="The frame rate of `images` when `batch_mode` is video.",
                ),
                *tune_inputs(),
            ],
            outputs=[
                io.String.Output("text", is_output_list=True, tooltip="The answers, in the order of the images."),
                io.String.Output("reasoning", is_output_list=True, tooltip="What a thinking model thought first."),
                report_output(),
                HistoryWire.Output("history", is_output_list=True, tooltip="Each conversation, for a next question."),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, preset: str | None, prompt: str | None, **_: Any) -> str:
        """Run again when the preset's file was edited. An input that is wired in is None here."""
        return prompt_for(preset, "(wired)" if prompt is None else prompt, preset_folder()) if preset else ""

    @classmethod
    def execute(
        cls,
        vlm: Vlm,
        batch_mode: str,
        fps: float,
        images: torch.Tensor | None = None,
        video: Input.Video | None = None,
        audio: Input.Audio | None = None,
        references: dict[str, torch.Tensor] | None = None,
        history: tuple[Turn, ...] | None = None,
        **widgets: Any,
    ) -> io.NodeOutput:
        frames = frames_of(images)
        shared = [frame for batch in (references or {}).values() for frame in frames_of(batch)]
        if not (frames or shared or history or widgets["prompt"].strip()) and video is None and audio is None:
            raise FoveaError("There is nothing to ask about. Connect an image, a video or audio, or type a prompt.")
        question = replace(
            request_from(**widgets),
            video=None if video is None else video_of(video),
            audio=None if audio is None else audio_of(audio),
            history=history or (),
        )
        requests = _requests(question, frames, shared, batch_mode, fps)

        claim_gpu(vlm, requests[0], len(requests))
        live = LiveAnswers(cls.hidden.unique_id, len(requests), question.max_tokens)
        with closing(vlm.run(requests, watch=live.watch)) as run:
            replies = list(run.in_order())
        report = run.report(replies)

        texts = [reply.text for reply in replies]
        conversations = [
            (*question.history, Turn(replace(request, history=()), text))
            for request, text in zip(requests, texts, strict=True)
        ]
        ui = panel(texts, summary_of(report), [*_cut_warnings(replies), *report["notes"]])
        return io.NodeOutput(texts, [reply.reasoning for reply in replies], as_json(report), conversations, ui=ui)


def _requests(
    question: Request, frames: list[torch.Tensor], shared: list[torch.Tensor], batch_mode: str, fps: float
) -> list[Request]:
    if batch_mode == "together" or not frames:
        return [replace(question, images=LazyImages(frames + shared))]
    if batch_mode == "each":
        return [replace(question, images=LazyImages([frame, *shared])) for frame in frames]
    if question.video is not None:
        raise FoveaError("`video` is connected, and `batch_mode` makes a second video of `images`. Keep one of them.")
    return [replace(question, images=LazyImages(shared), video=clip_of(frames, fps))]


def _cut_warnings(replies: list[Reply]) -> list[str]:
    cut = sum(reply.finish_reason == "length" for reply in replies)
    which = "The answer was" if len(replies) == 1 else f"{cut} of {len(replies)} answers were"
    return [f"{which} truncated at the token limit. Raise max_tokens."] if cut else []
