"""The node that times the attention backends."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from comfy_api.latest import io

from ..engine.request import Request
from ..patches.attention.names import CHOICES
from .display import as_json, panel
from .inputs import vlm_input
from .live import Live
from .media import LazyImages, batch_of, frames_of
from .residency import claim_gpu

if TYPE_CHECKING:
    from ..engine.vlm import Vlm


class FoveaCompareBackends(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FoveaCompareBackends",
            display_name="Fovea Compare Backends",
            category="Fovea",
            description="Times every attention backend on your GPU, model and image, and measures its error.",
            search_aliases=["benchmark", "attention"],
            is_output_node=True,
            inputs=[vlm_input(), io.Image.Input("images", tooltip="An image like yours. Of a batch, the first.")],
            outputs=[
                io.Image.Output("chart", tooltip="A bar chart of the report."),
                io.String.Output(
                    "report", tooltip="JSON with the GPU, the versions and the figures, for a bug report."
                ),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, vlm: Vlm, images: torch.Tensor) -> io.NodeOutput:
        from ..engine.diagnostics.chart import bar_chart
        from ..engine.diagnostics.compare import compare_backends
        from ..engine.diagnostics.standings import table

        image = LazyImages(frames_of(images))[0]
        live = Live(cls.hidden.unique_id)

        def watch(backend: int, _: object) -> None:
            if live.due():
                live.show(f"Timing {CHOICES[backend]}", backend, len(CHOICES))

        claim_gpu(vlm, Request("Describe this picture.", [image]))
        report = compare_backends(vlm, image, watch)
        results = report["backends"]
        warnings = [
            f"{name} was not run: {result['not_run']}" for name, result in results.items() if "not_run" in result
        ]
        summary = f"{len(results) - len(warnings)} of {len(results)} backends ran"
        if len(images) > 1:
            warnings.append(f"Only the first of the {len(images)} images was used.")
        text = as_json(report)
        shown = {**panel([text], summary, warnings), "table": table(results)}  # Copy gives the text
        return io.NodeOutput(batch_of([bar_chart(report)]), text, ui=shown)
