"""The node that captions a dataset."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from comfy_api.latest import io

from ..engine.runtime.sizing import MOST_ROWS
from ..engine.tasks.dataset import Captioning
from ..engine.tasks.dataset_export import captioned
from ..engine.tasks.dataset_survey import CHOICES, Options, Survey
from ..printable import printable
from .comfy_internals import dataset_roots
from .display import as_json, panel, summary_of
from .folders import dataset_folder, extension_input, folder_input
from .inputs import ask_inputs, report_output, request_from, text_of, tune_inputs, vlm_input, wording_input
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
                folder_input(),
                io.String.Input("prefix", default="", tooltip="Put before every caption, such as a trigger word."),
                io.Combo.Input(
                    "existing",
                    options=list(CHOICES["existing"]),
                    tooltip="For files that have a caption. The old text is kept, and Undo brings it back.",
                ),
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
                wording_input(),
                *_choosing_inputs(),
            ],
            outputs=[
                report_output(),
                io.String.Output("files", is_output_list=True, tooltip="The path of each file that has a caption."),
                io.String.Output("captions", is_output_list=True, tooltip="Their captions, new and old, in order."),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> float:
        return float("nan")  # never cached: the folder may have new files

    @classmethod
    def execute(cls, vlm: Vlm, folder: object, **widgets: Any) -> io.NodeOutput:
        options, model = _options(widgets), vlm.weights.name + vlm.weights.lora
        survey = Survey(dataset_folder(folder), request_from(**widgets), options, model, dataset_roots())
        captioning, live = Captioning(survey), Live(cls.hidden.unique_id)

        def show() -> None:
            live.show(captioning.status(" · "), captioning.tally.done, len(survey.pending), folder=_latest(captioning))

        def watch(*_: object) -> None:
            if live.due():
                show()

        show()
        if survey.pending:
            claim_gpu(vlm, replace(survey.template, images=[survey.dataset.root]), options.batch_size or MOST_ROWS)
        try:
            report = captioning.run(vlm, watch=watch)
        finally:
            show()  # what was written since the last refresh, after Cancel too

        unread: list[str] = []
        captions = dict(captioned(survey.dataset, survey.wanted, unread))
        warnings = [printable(f"{failure['file']}: {failure['reason']}", "") for failure in report["failed"]]
        if unread:
            warnings.append(printable(f"Not in the outputs, as the caption cannot be read: {', '.join(unread)}.", ""))
        tally = f"{report['written']} written, {report['skipped']} skipped, {len(report['failed'])} failed"
        shown = panel([tally], summary_of(report), report["notes"] + warnings) | {"folder": [_latest(captioning)]}
        files = [str(survey.dataset.root / file) for file in captions]
        return io.NodeOutput(as_json(report), files, list(captions.values()), ui=shown)


def _choosing_inputs() -> list[io.Input]:
    def choice(name: str, tooltip: str) -> io.Input:
        return io.Combo.Input(name, options=list(CHOICES[name]), optional=True, advanced=True, tooltip=tooltip)

    pattern = "Only the files that match, such as *.png or cats/*. Empty takes all."
    limit = "Stop after this many files, to try your settings. 0 does all."
    redo_if = "Phrases, one a line. Of the files that have a caption, only those with such a phrase are done again."
    return [
        extension_input(optional=True, advanced=True),
        io.String.Input("pattern", default="", optional=True, advanced=True, tooltip=pattern),
        io.Int.Input("limit", default=0, min=0, max=2**31 - 1, optional=True, tooltip=limit),
        io.String.Input("redo_if", default="", multiline=True, optional=True, advanced=True, tooltip=redo_if),
        choice("line_breaks", "auto joins an answer's lines, as trainers expect, except for OCR and JSON."),
        choice("export", "Also list all captions in one file, for Hugging Face datasets."),
    ]


def _options(widgets: dict[str, Any]) -> Options:
    """Takes them out of `widgets`, which leaves the question."""
    given: dict[str, Any] = {
        field.name: text_of(field.name, widgets.pop(field.name)) if field.type is str else widgets.pop(field.name)
        for field in fields(Options)
        if field.name in widgets
    }
    return Options(**given)


def _latest(captioning: Captioning) -> dict[str, Any]:
    """For web/folder.js, which fetches the thumbnails itself, so that they cost the run no time."""
    dataset = captioning.survey.dataset
    return {
        "dataset": {"folder": str(dataset.root), "extension": dataset.extension, "recursive": dataset.recursive},
        "latest": [
            {"file": each.job.file, "text": each.text, "state": "truncated" if each.truncated else each.state}
            for each in captioning.latest
        ],
    }
