"""The node that finds things."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from comfy_api.latest import io

from ..engine.request import Request
from .display import as_json, panel, summary_of
from .inputs import max_megapixels_input, max_tokens_input, report_output, text_of, vlm_input
from .live import LiveAnswers
from .media import LazyImages, batch_of, frames_of
from .residency import claim_gpu

if TYPE_CHECKING:
    from ..engine.vlm import Vlm


class FoveaDetect(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FoveaDetect",
            display_name="Fovea Detect",
            category="Fovea",
            description="Finds what you name in each image, and gives its boxes and a mask.",
            search_aliases=["bbox", "grounding", "object detection"],
            is_output_node=True,
            inputs=[
                vlm_input(),
                io.Image.Input("images", tooltip="The images to search."),
                io.String.Input("target", default="", tooltip="What to find, such as: the red cars"),
                max_megapixels_input(),
                max_tokens_input(default=1024, advanced=True),
            ],
            outputs=[
                io.BoundingBox.Output(
                    "boxes", tooltip="Each image's boxes, in pixels. To crop, use Crop By Bounding Boxes."
                ),
                io.Mask.Output("masks", tooltip="For each image, the union of its boxes."),
                io.Image.Output("preview", tooltip="The images with labelled boxes."),
                io.String.Output("json", tooltip="The boxes as JSON: x, y, width, height and label."),
                report_output(),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls, vlm: Vlm, images: torch.Tensor, target: object, max_megapixels: float, max_tokens: int
    ) -> io.NodeOutput:
        from ..engine.tasks.box_drawing import mask, preview
        from ..engine.tasks.detection import detect

        target = text_of("target", target)
        frames = LazyImages(frames_of(images))
        claim_gpu(vlm, Request(target, frames[:1], max_megapixels=max_megapixels, max_tokens=max_tokens), len(frames))
        live = LiveAnswers(cls.hidden.unique_id, len(frames), max_tokens)
        boxes, report = detect(
            vlm, frames, target, max_megapixels=max_megapixels, max_tokens=max_tokens, watch=live.watch
        )

        height, width = images.shape[1:3]
        masks = batch_of(mask((width, height), found) for found in boxes)
        previews = batch_of(map(preview, frames, boxes))
        labels = [", ".join(box["label"] for box in found) if found else "Nothing found" for found in boxes]
        shown = panel(labels, summary_of(report), report["notes"])
        return io.NodeOutput(boxes, masks, previews, as_json(boxes), as_json(report), ui=shown)
