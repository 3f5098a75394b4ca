"""The node that steers how answers are worded."""

from comfy_api.latest import io

from ..engine import limits
from .inputs import WordingWire, text_of


class FoveaWording(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FoveaWording",
            display_name="Fovea Wording",
            category="Fovea",
            description="Adds instructions to any preset, sets the answer's first words, and bans phrases.",
            search_aliases=["banned words", "bad words", "prefill", "extra instructions", "presence penalty"],
            inputs=[
                io.String.Input(
                    "instructions",
                    default="",
                    multiline=True,
                    tooltip="Added after the preset or prompt, such as: Call the woman Mara. Leave out the lighting.",
                ),
                io.String.Input(
                    "start_with", default="", tooltip="The answer's first words. The model goes on from them."
                ),
                io.String.Input(
                    "banned_phrases",
                    default="",
                    multiline=True,
                    tooltip="Words or phrases that the answer never holds, one a line, in any capitals.",
                ),
                io.Float.Input(
                    "presence_penalty",
                    default=0.0,
                    min=0.0,
                    max=limits.MAX_PRESENCE_PENALTY,
                    step=0.05,
                    tooltip="Discourages words that the answer already has; try 0.5 to 1.5. "
                    "At 0, sampling `model` uses the value of the model's maker.",
                ),
                io.Boolean.Input(
                    "trim", default=False, tooltip="End a truncated answer at its last whole sentence or tag."
                ),
            ],
            outputs=[WordingWire.Output("wording", tooltip="For Generate, Caption Folder or Enhance Prompt.")],
        )

    @classmethod
    def execute(cls, presence_penalty: float, trim: bool, **texts: object) -> io.NodeOutput:
        wording = {name: text_of(name, value) for name, value in texts.items()}
        return io.NodeOutput({**wording, "presence_penalty": presence_penalty, "trim": trim})
