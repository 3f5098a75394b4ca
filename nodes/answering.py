"""Runs a node's questions as one batch, and shows them on the node as they are answered."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Any

from ..engine.limits import MAX_COUNT, validate
from ..engine.request import Reply, Request
from ..errors import FoveaError
from .live import LiveAnswers
from .residency import claim_gpu

if TYPE_CHECKING:
    from ..engine.vlm import Vlm


def variations(request: Request, count: int) -> list[Request]:
    validate(request)
    if not isinstance(count, int) or not 1 <= count <= MAX_COUNT:  # ComfyUI does not check a value that is wired in
        raise FoveaError(f"count must be a whole number from 1 to {MAX_COUNT}, not {count!r}.")
    return request.variations(count)


def answer_all(vlm: Vlm, requests: list[Request], node_id: str) -> tuple[list[Reply], dict[str, Any]]:
    claim_gpu(vlm, max(requests, key=_bulk), len(requests))
    live = LiveAnswers(node_id, len(requests), max(request.max_tokens for request in requests))
    with closing(vlm.run(requests, watch=live.watch)) as run:
        replies = list(run.in_order())
    return replies, run.report(replies)


def _bulk(request: Request) -> tuple[bool, int, int]:
    return request.video is not None, len(request.images), len(request.prompt)
