"""Asks a model where things are, in its family's convention, and gives the boxes in the image's own pixels."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, TypedDict

from ...errors import FoveaError
from ..families.family import BoxConvention
from ..families.registry import is_text_only
from ..request import Reply, Request

if TYPE_CHECKING:
    from PIL.Image import Image

    from ..runtime.context import Watch
    from ..vlm import Vlm

_GRID = 1000
_LONGEST_SIDE = 99_999
_LONGEST_LABEL = 80


class Box(TypedDict):
    x: int
    y: int
    width: int
    height: int
    label: str


def detect(
    vlm: Vlm,
    images: Sequence[Image],
    target: str,
    *,
    max_megapixels: float,
    max_tokens: int,
    watch: Watch | None = None,
) -> tuple[list[list[Box]], dict[str, Any]]:
    """The boxes of each image, and the report."""
    convention = None if is_text_only(vlm.weights.model.config) else vlm.weights.family.boxes
    if convention is None:
        raise FoveaError(
            f"Fovea knows no box convention for {vlm.weights.name}, so its numbers could mean anything. "
            "Use Qwen3-VL, Qwen3.5, Qwen2.5-VL or Gemma 4."
        )
    if not target.strip():
        raise FoveaError("Type what to find as the target, such as: face")
    requests = [
        Request(
            prompt=convention.prompt.format(target=target.strip()) + " If there is none, output [].",
            images=(image,),
            max_tokens=max_tokens,
            max_megapixels=max_megapixels,
            sampling="greedy",
            thinking="off",
            json_schema=_schema(convention),
        )
        for image in images
    ]
    with closing(vlm.run(requests, watch=watch)) as run:
        replies = list(run.in_order())
        report = run.report(replies)
    notes = [*report["notes"], *filter(None, [convention.caveat])]
    found = []
    for number, (image, reply) in enumerate(zip(images, replies, strict=True), 1):
        boxes = read_boxes(reply, convention, image.size)
        kept = [box for box in boxes if box["width"] and box["height"]]
        for box in kept:
            box["label"] = box["label"] if box["label"].strip() else target.strip()
        found.append(kept)
        if len(kept) < len(boxes):
            notes.append(f"Image {number}: boxes without an area inside the image were left out.")
        if reply.finish_reason == "length":
            notes.append(f"Image {number}: max_tokens truncated the answer, so boxes may be missing. Raise it.")
    return found, report | {"notes": notes}


def read_boxes(reply: Reply, convention: BoxConvention, size: tuple[int, int]) -> list[Box]:
    """Each box once, clipped to an image of this size."""
    extent = reply.seen_sizes[0] if convention.seen_pixels else (_GRID, _GRID)
    boxes: list[Box] = []
    for entry in _whole_entries(reply.text):
        corners = entry[convention.key]
        xs, ys = (corners[1::2], corners[::2]) if convention.y_first else (corners[::2], corners[1::2])
        left, right = sorted(min(size[0], round(x * size[0] / extent[0])) for x in xs)
        top, bottom = sorted(min(size[1], round(y * size[1] / extent[1])) for y in ys)
        box = Box(x=left, y=top, width=right - left, height=bottom - top, label=entry["label"])
        if box not in boxes:
            boxes.append(box)
    return boxes


def _schema(convention: BoxConvention) -> dict[str, Any]:
    number = {"type": "integer", "minimum": 0, "maximum": _LONGEST_SIDE if convention.seen_pixels else _GRID}
    properties = {
        convention.key: {"type": "array", "items": number, "minItems": 4, "maxItems": 4},
        "label": {"type": "string", "maxLength": _LONGEST_LABEL},
    }
    entry = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "array", "items": entry}


def _whole_entries(text: str) -> Iterator[dict[str, Any]]:
    """The objects of a JSON list, up to where the token limit truncated it."""
    opening, end = re.compile(r"\{"), 0
    while start := opening.search(text, end):
        try:
            entry, end = json.JSONDecoder().raw_decode(text, start.start())
        except json.JSONDecodeError:
            return
        yield entry
