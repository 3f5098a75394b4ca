"""A loaded model with its choices of backend and decoder: the one object that nodes and programs hold."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from operator import length_hint
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..errors import FoveaError
from ..journal import Journal
from ..patches.attention.patch import AttentionPatch
from .chat.prompt import Prompter
from .hub.resolve import resolve
from .loading.devices import resolve_device
from .loading.formats import ALONE, Companions, companions_named
from .loading.load import load_weights
from .loading.precision import plan
from .loading.weights import Weights
from .media.images import with_own_images
from .note_log import NoteLog
from .request import Reply, Request
from .runtime import draft_choice, sizing
from .runtime.arrivals import bursts
from .runtime.context import Context, Inspect, Watch
from .runtime.generation import Generation
from .runtime.prefixes import CACHE_BYTES
from .runtime.sequence import MOST_CHUNK_TOKENS

DECODERS = "auto", "stock"
SPECULATIONS = "auto", "off"
_UNKNOWN_COUNT = 2**62
_ROWS_WORTH_EVICTING_FOR = 16
_PROMPTERS: WeakKeyDictionary[Weights, Prompter] = WeakKeyDictionary()


class Vlm:
    def __init__(
        self,
        weights: Weights,
        *,
        attention: str = "auto",
        vision_attention: str = "same",
        decoder: str = "auto",
        strict: bool = False,
        speculation: str = "auto",
        draft: Weights | None = None,
    ) -> None:
        if weights.family.is_assistant:
            raise FoveaError(
                f"{weights.name} only drafts for another model. Choose it as draft_model, and its Gemma 4 as model."
            )
        if speculation not in SPECULATIONS:
            raise FoveaError(f"There is no speculation {speculation!r}. Choose one of: {', '.join(SPECULATIONS)}.")
        if decoder not in DECODERS:
            raise FoveaError(f"There is no decoder {decoder!r}. Choose one of: {', '.join(DECODERS)}.")
        self.weights, self.decoder, self.strict = weights, decoder, strict
        self.attention, self.vision_attention = attention, vision_attention
        model = weights.model
        self._patch = AttentionPatch(
            model, weights.kernels, attention, vision_attention, strict, weights.family.adapters
        )
        if weights not in _PROMPTERS:
            _PROMPTERS[weights] = Prompter(weights.processor, model.config, model.generation_config)
        self.prompter = _PROMPTERS[weights]
        self.speculation = speculation
        self._log = NoteLog()
        self.draft: Vlm | None = None
        self._companion: Weights | None = None
        if draft is not None and speculation != "off":
            draft_choice.check_draft(weights, draft)
            if draft.family.is_assistant:
                self._companion = draft
            else:
                self.draft = Vlm(draft, attention=attention, vision_attention=vision_attention, speculation="off")
        elif speculation == "auto" and decoder == "auto":
            self._companion = weights.head

    @property
    def drafter(self) -> Weights | None:
        """The weights that draft for it, which have to be on the device together with its own."""
        return self.draft.weights if self.draft else self._companion

    def generate(self, requests: Request | Iterable[Request]) -> Iterator[Reply]:
        """Replies in the order of the requests, which are read as they are needed and answered in batches."""
        if isinstance(requests, Request | Sequence):
            return self._replies(self.run([requests] if isinstance(requests, Request) else requests))
        # Requests are read ahead, and meanwhile a generator may close its image or seek to the next frame.
        owned = map(with_own_images, requests)
        if count := length_hint(requests):
            return self._replies(self.run(owned, count=count))
        return (reply for burst in bursts(owned) for reply in self._replies(self.run(burst)))

    def _replies(self, run: Generation) -> Iterator[Reply]:
        """A note is logged before its reply, since a caller may never ask for another."""
        with closing(run):
            for reply in run.in_order():
                self._log.tell(run.notes())
                yield reply
        self._log.tell(run.notes())

    def run(
        self,
        requests: Iterable[Request],
        *,
        count: int | None = None,
        batch_size: int = 0,
        watch: Watch | None = None,
        reuse_features: bool = True,
        inspect: Inspect | None = None,
    ) -> Generation:
        """`count` is the number of requests, if they have no length. `watch` sees every token, and may raise."""
        if batch_size < 0:
            raise FoveaError(f"batch_size is {batch_size}. Give 0 for automatic, or a number of images.")
        context = self._context(watch, inspect, reuse_features)
        count = count or length_hint(requests) or _UNKNOWN_COUNT
        return Generation(context, requests, count, batch_size, self.decoder == "auto")

    def _context(self, watch: Watch | None, inspect: Inspect | None, reuse: bool) -> Context:
        return Context(
            *(self.weights, self.prompter, self._patch, Journal(), watch or (lambda *_: None), inspect, reuse),
            speculates=self.speculation == "auto",
            draft=self.draft._context(None, None, reuse) if self.draft else None,
            companion=self._companion,
        )

    def working_bytes(self, request: Request, count: int = 1) -> int:
        """The memory that answering takes beside the weights: KV cache, prefix cache, a step, drafts and experts."""
        tokens, rows = self.prompter.estimate_tokens(request), min(count, _ROWS_WORTH_EVICTING_FOR)
        per_token = self.weights.cache_bytes_per_token
        caches = rows * sizing.capacity_for(tokens + request.max_tokens) * per_token
        prefixes = min(tokens * per_token, CACHE_BYTES)
        step = sizing.step_bytes(self.weights, min(tokens * rows, MOST_CHUNK_TOKENS))
        drafts = 2 * (tokens + request.max_tokens) * self.drafter.cache_bytes_per_token if self.drafter else 0
        return caches + prefixes + step + drafts + (self.weights.spare_bytes if self.weights.host_weights else 0)

    def prompt_logits(self, request: Request) -> Tensor:
        """The first token's scores, for comparing backends."""
        found: list[Tensor] = []
        first = [replace(request, max_tokens=1)]
        list(self.run(first, reuse_features=False, inspect=lambda _, row: found.append(row.float().clone())).in_order())
        return found[0]


def load(
    model: str | Path,
    *,
    attention: str = "auto",
    precision: str = "auto",
    vision_attention: str = "same",
    decoder: str = "auto",
    device: str = "auto",
    strict: bool = False,
    mmproj: str | Path = "auto",
    lora: str | Path = "none",
    lora_strength: float = 1.0,
    speculation: str = "auto",
    draft_model: str | Path | None = "none",
) -> Vlm:
    """Load a model's folder or file, or a hub id, which is downloaded if it is not on disk."""
    place = resolve_device(device)
    companions = companions_named(mmproj, lora, lora_strength)
    drafts = draft_choice.wants_draft(draft_model, speculation)
    weights = _weights_of(str(model), precision, place, companions)
    with draft_choice.loading_draft():
        draft = _weights_of(str(draft_model), "auto", place, ALONE, weights) if drafts else None
    vlm = Vlm(
        weights,
        attention=attention,
        vision_attention=vision_attention,
        decoder=decoder,
        strict=strict,
        speculation=speculation,
        draft=draft,
    )
    weights.to_device()
    return vlm


def _weights_of(
    model: str, precision: str, device: torch.device, companions: Companions, beside: Weights | None = None
) -> Weights:
    room: dict[str, Any] = {"capacity": beside.spare_bytes, "whole": True} if beside else {}
    path = resolve(model, check=lambda config: plan(config, precision, device, companions=companions, **room))
    return load_weights(path, name=model, precision=precision, device=device, companions=companions, **room)
