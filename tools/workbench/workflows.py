"""Saved workflows, turned into what the page would send to the server."""

from collections.abc import Iterator
from typing import Any

from .server import Prompt

_WIDGET_TYPES = ("BOOLEAN", "COMBO", "FLOAT", "INT", "STRING")


def widget_names(node_info: dict[str, Any]) -> Iterator[str | None]:
    """The input that each saved widget value belongs to, or None for a widget that only the page has."""
    for group in ("required", "optional"):
        for name in node_info["input_order"].get(group, ()):
            kind, *rest = node_info["input"][group][name]
            if (isinstance(kind, list) or kind in _WIDGET_TYPES) and not (rest and rest[0].get("forceInput")):
                yield name
                if rest and rest[0].get("control_after_generate"):
                    yield None


def _optional_defaults(node_info: dict[str, Any]) -> dict[str, Any]:
    """The values of widgets that were added after a workflow was saved."""
    optional = node_info["input"].get("optional", {})
    specs = {name: optional[name] for name in widget_names(node_info) if name and name in optional}
    return {name: _default(*spec) for name, spec in specs.items()}


def _default(kind: str | list[str], options: dict[str, Any]) -> Any:
    if "default" in options:
        return options["default"]
    return (kind if isinstance(kind, list) else options["options"])[0]


def as_prompt(workflow: dict[str, Any], object_info: dict[str, Any]) -> Prompt:
    sources = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    prompt = {}
    for node in workflow["nodes"]:
        if node["type"] == "Note":
            continue
        values = zip(widget_names(object_info[node["type"]]), node.get("widgets_values", ()), strict=False)
        inputs = _optional_defaults(object_info[node["type"]]) | {name: value for name, value in values if name}
        inputs |= {slot["name"]: sources[slot["link"]] for slot in node["inputs"] if slot["link"] is not None}
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return prompt
