"""transformers' own `generate`, one request at a time: the fallback, and the oracle of the tests.

Tokens are chosen by the same sampler as on the fast path, so seeds, schemas and thinking behave alike, and the
global generator is left alone.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ...errors import FoveaError
from ...kernels.profiles.gpu import is_out_of_memory
from ...patches.override import overridden
from ..chat.prompt import Prompt
from ..decoder.sampler import Sampler
from .context import ActiveRequest, Context, Outcome
from .request_queue import Job, RequestQueue

_ENCODERS = "get_image_features", "get_video_features"
# Whatever is left out here would be filled in from the model's own config, and applied a second time.
_NEUTRAL: dict[str, Any] = {"do_sample": False, "num_beams": 1, "temperature": 1.0, "top_k": 50, "top_p": 1.0}
_NEUTRAL |= {"repetition_penalty": 1.0, "cache_implementation": "dynamic", "disable_compile": True}


def answer_each(context: Context, queue: RequestQueue) -> Iterator[Outcome]:
    if context.weights.host_weights:
        context.weights.resident.clear()  # the fast decoder's cache of experts takes all the VRAM that is free
    while ahead := context.peek(queue):
        job, prompt = ahead
        queue.pop()
        try:
            outcome = (job.index, prompt) if isinstance(prompt, FoveaError) else _answer(context, job, prompt)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            outcome = context.out_of_memory(job)
        yield outcome


def _answer(context: Context, job: Job, prompt: Prompt) -> Outcome:
    weights = context.weights
    context.watch(job.index, None)
    inputs = {name: value.to(weights.device) for name, value in prompt.inputs.items()}
    inputs |= {name: value.to(weights.dtype) for name, value in inputs.items() if name.startswith("pixel_values")}
    work = context.begin(job, prompt)
    chooser = _Chooser(context, work, prompt)
    config = GenerationConfig(max_new_tokens=prompt.max_tokens, **_NEUTRAL)
    started = perf_counter()
    inner, before = weights.model.base_model, context.journal.seconds["vision"]
    encoders = [
        (inner, name, _watched(context, chooser, getattr(inner, name))) for name in _ENCODERS if hasattr(inner, name)
    ]
    with context.patch.applied(context.journal), overridden(encoders):
        weights.model.generate(
            **inputs, generation_config=config, logits_processor=[chooser], stopping_criteria=[chooser.has_ended]
        )
    if chooser.failure:
        return job.index, chooser.failure
    context.journal.seconds["prefill"] += work.first_token_at - started - (context.journal.seconds["vision"] - before)
    context.decoded_tokens += len(work.answer.tokens) - 1
    context.journal.seconds["decode"] += perf_counter() - work.first_token_at
    return context.finish(work)


def _watched(context: Context, chooser: "_Chooser", method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)  # `generate` picks its arguments by its signature
    def encode(*arguments: Any, **keywords: Any) -> Any:
        with context.timed("vision"):
            output = method(*arguments, **keywords)
            features = getattr(output, "pooler_output", None)
            parts = [features] if isinstance(features, Tensor) else features or ()
            chooser.features_are_finite &= all(part.isfinite().all() for part in parts)
        return output

    return encode


class _Chooser:
    """A logits processor that leaves `generate` one token to pick."""

    def __init__(self, context: Context, work: ActiveRequest, prompt: Prompt) -> None:
        self._context, self._work, self._prompt = context, work, prompt
        self._sampler: Sampler | None = None
        self.failure: FoveaError | None = None
        self.features_are_finite = True

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        context, work = self._context, self._work
        if self._ended:
            return scores
        if self._sampler is None:
            self._sampler = Sampler(context.weights.kernels, 1, scores.shape[1])
            self._sampler.configure(0, context.sampling(self._prompt), self._prompt.inputs["input_ids"])
        if context.inspect:
            context.inspect(work.job.index, scores[0])
        chosen = self._sampler.draw(scores, {0: (len(work.answer.tokens), work.answer.allowed())})
        (token,) = self._sampler.fetch()
        if token is None:
            self.failure = context.broken_logits(work, self.features_are_finite)
        else:
            work.push(token)
            context.watch(work.job.index, work.answer)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0)

    def has_ended(self, input_ids: Tensor, scores: Tensor, **_: object) -> Tensor:
        return torch.full((1,), self._ended, device=input_ids.device)

    @property
    def _ended(self) -> bool:
        return self.failure is not None or self._work.answer.finish_reason is not None
