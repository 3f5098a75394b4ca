"""What both decoders need during one run: the model and its patch, the journal, and the making of replies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ...errors import FoveaError
from ...journal import Journal
from ...patches.attention.patch import AttentionPatch
from ..chat.answer import Answer
from ..chat.loops import RETRY_PENALTY, second_try
from ..chat.prompt import Prompt, Prompter
from ..chat.sampling import sampling_for
from ..decoder.sampler import Sampling
from ..loading.weights import Weights
from ..request import Reply
from .request_queue import Job, RequestQueue

Watch = Callable[[int, Answer | None], None]
Inspect = Callable[[int, Tensor], None]  # a request's index, and the logits of its next token, which it must copy
Outcome = tuple[int, Reply | FoveaError]


class Looped(FoveaError):
    """An answer was stopped as it repeated itself. `retry` is the job to run in its place, unless it was one."""

    def __init__(self, job: Job) -> None:
        super().__init__(
            "The answer repeated itself without end, also on a second try with a presence penalty. "
            "Try another seed or prompt, or custom sampling with a repetition_penalty of 1.1."
        )
        self.retry = None if job.is_retry else Job(job.index, second_try(job.request), is_retry=True)


_FEATURES = "vision encoder's features"


@dataclass
class ActiveRequest:
    """A job whose answer is being written."""

    job: Job
    answer: Answer
    prompt: Prompt  # without its inputs
    first_token_at: float = 0.0
    is_long: bool = False  # enough to pay for compressing the weights

    def push(self, token: int) -> None:
        self.first_token_at = self.first_token_at or perf_counter()
        self.answer.push(token)


@dataclass
class Context:
    weights: Weights
    prompter: Prompter
    patch: AttentionPatch
    journal: Journal
    watch: Watch
    inspect: Inspect | None
    reuses_media: bool
    speculates: bool = False
    draft: "Context | None" = None  # the draft model's
    companion: Weights | None = None  # a multi-token head or an assistant, which drafts from the model's own states
    decoded_tokens: int = 0  # those whose time counts as decoding
    reused_features: int = 0
    reused_tokens: int = 0

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """For the host's own work."""
        started = perf_counter()
        yield
        self.journal.seconds[stage] += perf_counter() - started

    def peek(self, queue: RequestQueue) -> tuple[Job, Any] | None:
        with self.timed("prepare"):
            return queue.peek()

    def sampling(self, prompt: Prompt) -> Sampling:
        return sampling_for(prompt.request, prompt.thinks, self.weights.model, self.journal)

    def begin(self, job: Job, prompt: Prompt) -> ActiveRequest:
        self.journal.note(*prompt.notes)
        return ActiveRequest(job, self.prompter.answer(prompt), replace(prompt, inputs={}, images=[]))

    def finish(self, work: ActiveRequest) -> Outcome:
        answer = work.answer
        assert answer.finish_reason is not None
        if answer.looped:
            self.journal.note(f"An answer looped, and was tried again with {RETRY_PENALTY:g} more presence penalty.")
            return work.job.index, Looped(work.job)
        self.journal.note(*answer.notes)
        return work.job.index, Reply(
            text=answer.text,
            reasoning=answer.reasoning,
            finish_reason=answer.finish_reason,
            prompt_tokens=work.prompt.tokens,
            frames=work.prompt.frames,
            tokens=len(answer.tokens),
            first_token_seconds=work.first_token_at - work.job.started,
            decode_seconds=perf_counter() - work.first_token_at,
            seen_sizes=work.prompt.seen_sizes,
        )

    def broken_logits(self, work: ActiveRequest, features_are_finite: bool) -> FoveaError:
        what = "decoder's logits" if work.answer.tokens else "prefill's logits"
        cure = "fp16 overflows in some models: choose bf16 or fp32. " if self.weights.dtype == torch.float16 else ""
        return FoveaError(
            f"The {what if features_are_finite else _FEATURES} hold NaN or infinity, so there is no answer. {cure}"
            "Try attention 'sdpa'; if it stays, the model's files are damaged and should be downloaded again."
        )

    def out_of_memory(self, job: Job) -> Outcome:
        return job.index, FoveaError(
            f"{self.weights.name} ran out of memory on a single request. "
            "Lower max_megapixels, max_frames or max_tokens, or choose a smaller precision."
        )
