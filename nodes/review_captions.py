"""The node that holds the gallery. web/gallery.js does the work, through review_routes.py."""

from typing import Any

from comfy_api.latest import io

from .folders import extension_input, folder_input
from .inputs import text_of


class FoveaReviewCaptions(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FoveaReviewCaptions",
            display_name="Fovea Review Captions",
            category="Fovea",
            description="A gallery to read, search and edit a folder's captions. It needs no model, and no run.",
            search_aliases=["gallery", "edit captions", "tag editor", "dataset", "find and replace"],
            is_output_node=True,
            inputs=[
                folder_input(),
                extension_input(),
                io.Boolean.Input("recursive", default=False, tooltip="Show the subfolders too."),
            ],
            outputs=[],
        )

    @classmethod
    def execute(cls, folder: Any, extension: Any, recursive: bool) -> io.NodeOutput:
        """Tells the page the values that were wired in. A wrong folder shows there, and stops no other node."""
        dataset = {"folder": text_of("folder", folder), "extension": text_of("extension", extension)}
        return io.NodeOutput(ui={"dataset": [dataset | {"recursive": bool(recursive)}]})
