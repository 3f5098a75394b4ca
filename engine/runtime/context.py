"""What both decoders need during one run: the patched model, the clock and the journal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import perf_counter
from weakref import WeakKeyDictionary

import torch

from ...errors import FoveaError
from ...journal import Journal
from ...patches.attention.patch import AttentionPatch
from ...patches.override import Override, overridden
from ..chat.answer import Answer
from ..chat.prompt import Prompt, Prompter
from ..chat.sampling import sampling_for
from ..decoder.sampler import Sampling
from ..loading.weights import Weights
from ..request import Reply
from .features import FeatureCache, Features, are_finite, encode_images, served
from .request_queue import Job, RequestQueue

Watch = Callable[[int, Answer | None], None]
Outcome = tuple[int, Reply | FoveaError]

_FEATURE_CACHES: WeakKeyDictionary[Weights, FeatureCache] = WeakKeyDictionary()


@dataclass
class ActiveRequest:
    """A job whose answer is being written."""

    job: Job
    answer: Answer
    prompt: Prompt  # without its inputs
    first_token_at: float = 0.0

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
    encoder_key: str | None  # what features depend on besides the pixels and the weights; None bypasses their cache
    decoded_tokens: int = 0  # all but the first of each answer, which the prefill gives
    reused_features: int = 0
    fused: Sequence[Override] = ()
    cache: FeatureCache = field(init=False)

    def __post_init__(self) -> None:
        self.cache = _FEATURE_CACHES.setdefault(self.weights, FeatureCache())

    @contextmanager
    def timed(self, stage: str, wait_for_gpu: bool = True) -> Iterator[None]:
        started = perf_counter()
        yield
        if wait_for_gpu and self.weights.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        self.journal.seconds[stage] += perf_counter() - started

    def peek(self, queue: RequestQueue) -> tuple[Job, Prompt | FoveaError] | None:
        with self.timed("prepare", wait_for_gpu=False):
            return queue.peek()

    def see(self, prompts: Sequence[Prompt]) -> list[Features | FoveaError]:
        """Each prompt's image features, from the cache or the vision encoder."""
        self.cache.settle()
        seen: list[Features | FoveaError] = []
        with self.timed("vision"), self.patch.applied(self.journal):
            for prompt in prompts:
                key = (prompt.media_key, self.encoder_key) if prompt.media_key and self.encoder_key else None
                features = self.cache.get(key, self.weights.device)
                self.reused_features += features is not None
                if features is None:
                    features = encode_images(self.weights.model, prompt, self.weights.device)
                    if not are_finite(features):
                        seen.append(self.not_finite("vision encoder's features"))
                        continue
                    if key:
                        self.cache.put(key, features)
                seen.append(features)
        return seen

    @contextmanager
    def patched(self, features: Sequence[Features]) -> Iterator[None]:
        with self.patch.applied(self.journal), overridden([*self.fused, *served(self.weights.model, features)]):
            yield

    def sampling(self, prompt: Prompt) -> Sampling:
        return sampling_for(prompt.request, prompt.thinks, self.weights.model, self.journal)

    def begin(self, job: Job, prompt: Prompt) -> ActiveRequest:
        self.journal.note(*prompt.notes)
        answer = self.prompter.answer(prompt)
        return ActiveRequest(job, answer, replace(prompt, inputs={}))

    def finish(self, work: ActiveRequest) -> Outcome:
        answer = work.answer
        assert answer.finish_reason is not None
        self.journal.note(*answer.notes)
        self.decoded_tokens += len(answer.tokens) - 1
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

    def not_finite(self, what: str) -> FoveaError:
        cure = "fp16 overflows in some models: choose bf16 or fp32. " if self.weights.dtype == torch.float16 else ""
        return FoveaError(
            f"The {what} hold NaN or infinity, so there is no answer. {cure}"
            "Try attention 'sdpa'; if it stays, the model's files are damaged and should be downloaded again."
        )

    def broken_logits(self, work: ActiveRequest) -> FoveaError:
        return self.not_finite("decoder's logits" if work.answer.tokens else "prefill's logits")

    def out_of_memory(self, job: Job) -> Outcome:
        return job.index, FoveaError(
            f"{self.weights.name} ran out of memory on a single request. "
            "Lower max_megapixels, max_frames or max_tokens, or choose a smaller precision."
        )
