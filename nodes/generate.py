"""The node that asks a question."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from comfy_api.latest import Input, io

from ..engine.chat.presets import prompt_for
from ..engine.request import Reply, Request, Turn
from ..errors import FoveaError
from .answering import answer_all, variations
from .comfy_internals import preset_folder
from .display import answers_panel, as_json
from .inputs import (
    HistoryWire,
    ask_inputs,
    count_input,
    report_output,
    request_from,
    text_of,
    tune_inputs,
    vlm_input,
    wording_input,
)
from .media import LazyImages, audio_of, clip_of, frames_of, video_of

Frames = list[torch.Tensor]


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
            is_input_list=True,  # so that a list of images can be one question, and a list of prompts one batch
            inputs=[
                vlm_input(),
                io.Image.Input("images", optional=True, tooltip="Images. `batch_mode` says how a batch is read."),
                io.Video.Input("video", optional=True, tooltip="A video, without its audio. Its trim is honoured."),
                io.Audio.Input("audio", optional=True, tooltip="Audio, for the models that hear (Gemma 4)."),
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
                wording_input(),
                count_input(),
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
    def fingerprint_inputs(cls, preset: list[str | None], prompt: list[object], **_: Any) -> str:
        """Run again when the preset's file was edited. An input that is wired in is None here."""
        typed = "(wired)" if prompt[0] is None else str(prompt[0])
        return prompt_for(preset[0], typed, preset_folder()) if preset[0] else ""

    @classmethod
    def execute(cls, references: dict[str, list[Any]] | None = None, **inputs: list[Any]) -> io.NodeOutput:
        asked = [(row.pop("vlm"), _requests(**row)) for row in _rows(inputs, references or {})]
        requests: list[Request] = []
        replies: list[Reply] = []
        reports = []
        for vlm, rows in groupby(asked, key=itemgetter(0)):
            batch = [request for _, own in rows for request in own]
            answers, report = answer_all(vlm, batch, cls.hidden.unique_id)
            requests += batch
            replies += answers
            reports.append(report)

        texts = [reply.text for reply in replies]
        conversations = [
            (*request.history, Turn(replace(request, history=()), text))
            for request, text in zip(requests, texts, strict=True)
        ]
        ui = answers_panel(replies, reports, *_sameness(texts, max(inputs.get("count", [1]))))
        report_text = as_json(reports if len(reports) > 1 else reports[0])
        return io.NodeOutput(texts, [reply.reasoning for reply in replies], report_text, conversations, ui=ui)


def _rows(inputs: dict[str, list[Any]], references: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """The inputs of each question. As on any node, lists go item by item, and a short one repeats its last."""
    for name, values in (inputs | references).items():
        if not values:
            raise FoveaError(f"An empty list came into `{name}`. Look at the node that made it.")
    images = {"images": inputs.get("images", [None]), **references}
    batches = {name: [frames_of(batch) for batch in listed] for name, listed in images.items()}
    if "each" not in inputs["batch_mode"]:
        batches = {name: _joined(listed) for name, listed in batches.items()}
    lists: dict[str, list[Any]] = inputs | batches
    count = max(map(len, lists.values()))
    rows = [{name: values[min(index, len(values) - 1)] for name, values in lists.items()} for index in range(count)]
    for row in rows:
        row["shared"] = [frame for name in references for frame in row.pop(name)]
    return rows


def _joined(batches: list[Frames]) -> list[Frames]:
    """A list of images is one group. A list of batches, such as of clips, is already in groups."""
    return batches if all(len(batch) > 1 for batch in batches) else [[frame for each in batches for frame in each]]


def _requests(
    images: Frames,
    shared: Frames,
    batch_mode: str,
    fps: float,
    count: int = 1,
    video: Input.Video | None = None,
    audio: Input.Audio | None = None,
    history: tuple[Turn, ...] | None = None,
    **widgets: Any,
) -> list[Request]:
    typed = text_of("prompt", widgets["prompt"]).strip()
    if not (images or shared or history or typed) and video is None and audio is None:
        raise FoveaError("There is nothing to ask about. Connect an image, a video or audio, or type a prompt.")
    question = replace(
        request_from(**widgets),
        video=None if video is None else video_of(video),
        audio=None if audio is None else audio_of(audio),
        history=history or (),
    )
    if batch_mode == "together" or not images:
        questions = [replace(question, images=LazyImages(images + shared))]
    elif batch_mode == "each":
        questions = [replace(question, images=LazyImages([frame, *shared])) for frame in images]
    elif video is None:
        questions = [replace(question, images=LazyImages(shared), video=clip_of(images, fps))]
    else:
        raise FoveaError("`video` is connected, and `batch_mode` makes a second video of `images`. Keep one of them.")
    return [request for each in questions for request in variations(each, count)]


def _sameness(texts: list[str], count: int) -> list[str]:
    if count == 1 or any(len(set(texts[start : start + count])) > 1 for start in range(0, len(texts), count)):
        return []
    return [f"All {count} answers to a question are the same. For variations, choose custom sampling."]
