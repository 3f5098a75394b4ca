"""The node that captions a dataset."""

from __future__ import annotations

from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from comfy_api.latest import io

from ..engine.runtime.sizing import MOST_ROWS
from .comfy_internals import watch_for_cancel
from .display import as_json, panel, summary_of
from .folders import dataset_folder
from .inputs import ask_inputs, report_output, request_from, tune_inputs, vlm_input
from .live import Live
from .residency import claim_gpu

if TYPE_CHECKING:
    from ..engine.vlm import Vlm


class FoveaCaptionFolder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FoveaCaptionFolder",
            display_name="Fovea Caption Folder",
            category="Fovea",
            description="Writes name.txt beside every image and video in a folder. A stopped run resumes.",
            search_aliases=["dataset", "lora captions", "batch caption"],
            is_output_node=True,
            inputs=[
                vlm_input(),
                io.String.Input(
                    "folder", default="", tooltip="A folder in ComfyUI's input, output or datasets folders."
                ),
                io.String.Input("prefix", default="", tooltip="Put before every caption, such as a trigger word."),
                io.Combo.Input("existing", options=["skip", "overwrite"], tooltip="For files that have a caption."),
                io.Boolean.Input("recursive", default=False, tooltip="Caption the subfolders too."),
                *ask_inputs(),
                io.String.Input("suffix", default="", advanced=True, tooltip="Put after every caption."),
                io.Int.Input(
                    "batch_size",
                    default=0,
                    min=0,
                    max=MOST_ROWS,
                    advanced=True,
                    tooltip="How many files are captioned at once. 0 follows the free VRAM.",
                ),
                *tune_inputs(),
            ],
            outputs=[report_output()],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> float:
        return float("nan")  # never cached: the folder may have new files

    @classmethod
    def execute(
        cls,
        vlm: Vlm,
        folder: str,
        prefix: str,
        existing: str,
        recursive: bool,
        suffix: str,
        batch_size: int,
        **widgets: Any,
    ) -> io.NodeOutput:
        from ..engine.tasks.dataset import caption_folder

        place = dataset_folder(folder)
        question = request_from(**widgets)
        live = Live(cls.hidden.unique_id)

        def show_progress(done: int, total: int, seconds_left: float) -> None:
            if live.due():
                live.show(f"{done} of {total} · {timedelta(seconds=round(seconds_left))} left", done, total)

        claim_gpu(vlm, replace(question, images=[place]), batch_size or MOST_ROWS)  # counts an image, reads none
        report = caption_folder(
            vlm,
            place,
            question,
            prefix=prefix,
            suffix=suffix,
            existing=existing,
            recursive=recursive,
            batch_size=batch_size,
            progress=show_progress,
            watch=watch_for_cancel,
        )
        tally = f"{report['written']} written, {report['skipped']} skipped, {len(report['failed'])} failed"
        reasons = [f"{failure['file']}: {failure['reason']}" for failure in report["failed"][:3]]
        return io.NodeOutput(as_json(report), ui=panel([tally], summary_of(report), report["notes"] + reasons))
