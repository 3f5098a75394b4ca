"""The node that takes one value out of a JSON answer."""

from comfy_api.latest import io

from ..engine.tasks.json_field import as_boolean, as_number, as_text, field, parsed
from .display import panel
from .inputs import text_of


class FoveaJsonField(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FoveaJsonField",
            display_name="Fovea JSON Field",
            category="Fovea",
            description="Takes one value out of a JSON answer, as text, a number or a boolean.",
            search_aliases=["parse json", "json path", "extract value"],
            inputs=[
                io.String.Input("json", force_input=True, tooltip="JSON, such as Generate's text under a json_schema."),
                io.String.Input("path", default="", tooltip="Such as people[0].age. Empty takes the whole."),
            ],
            outputs=[
                io.String.Output("text", tooltip="The value as text. A list of texts is joined with commas."),
                io.Int.Output("int", tooltip="The number, rounded, or a list's length. 0 for anything else."),
                io.Float.Output("float", tooltip="The number, or a list's length. 0 for anything else."),
                io.Boolean.Output("boolean", tooltip='False for false, "no", 0, null and anything empty.'),
            ],
        )

    @classmethod
    def execute(cls, json: object, path: object) -> io.NodeOutput:
        document = json if isinstance(json, dict | list) else parsed(text_of("json", json))
        value = field(document, text_of("path", path))
        text, number, boolean = as_text(value), as_number(value), as_boolean(value)
        numbers = "not a number, so int and float are 0" if number is None else f"int {round(number)} · float {number}"
        shown = panel([text], f"{str(boolean).lower()} · {numbers}", [])
        return io.NodeOutput(text, round(number or 0), float(number or 0), boolean, ui=shown)
