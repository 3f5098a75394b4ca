"""One pass over some requests, and its report."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from time import perf_counter
from typing import Any

import torch

from ...errors import FoveaError
from ...kernels.profiles.gpu import describe, is_out_of_memory
from ..families.reader import Declined
from ..loading.weights import Weights
from ..request import Reply, Request
from .context import Context, Looped, Outcome
from .fallback import answer_each
from .lookup import Lookup
from .request_queue import RequestQueue
from .runner import Runner
from .scheduler import Scheduler
from .sequence import Sequence, sequence_of
from .speculation import Speculation

_STAGES = "prepare", "vision", "prefill", "setup", "decode", "total"


@contextmanager
def computing_with(weights: Weights) -> Iterator[None]:
    with weights.turn, torch.inference_mode(), ExitStack() as stack:
        if weights.device.type == "cuda":
            stack.enter_context(torch.cuda.device(weights.device))  # Triton launches on the current device
        weights.expand()  # a callback may have started this run within another
        stack.callback(weights.expand)
        yield


def _with_retries(outcomes: Iterable[Outcome], queue: RequestQueue) -> Iterator[Outcome]:
    for index, outcome in outcomes:
        if isinstance(outcome, Looped) and outcome.retry:
            queue.put_back([outcome.retry])
        else:
            yield index, outcome


class Generation:
    """Yields each request's index with its reply, or with its error, as soon as it ends. Iterate once."""

    def __init__(self, context: Context, requests: Iterable[Request], count: int, batch_size: int, fast: bool) -> None:
        self._context, self.journal = context, context.journal
        self._ran: dict[str, Any] = {"decoder": None, "graph": False, "batch_size": 0}
        self._outcomes = self._answer(requests, count, batch_size, fast)

    def __iter__(self) -> Iterator[Outcome]:
        while True:
            started = perf_counter()
            # Entered anew for each outcome, so that the caller's own code is not left in inference mode.
            with self._computing():
                outcome = next(self._outcomes, None)
            self.journal.seconds["total"] += perf_counter() - started
            if outcome is None:
                return
            yield outcome

    def in_order(self) -> Iterator[Reply]:
        early: dict[int, Reply | FoveaError] = {}
        due = 0
        with closing(self):
            for index, outcome in self:
                early[index] = outcome
                while due in early:
                    reply = early.pop(due)
                    if isinstance(reply, FoveaError):
                        raise reply
                    yield reply
                    due += 1

    def close(self) -> None:
        with self._computing():
            self._outcomes.close()

    def notes(self) -> list[str]:
        context, journal = self._context, self.journal
        journal.note(*context.weights.notes, *context.weights.kernels.problems)
        if context.companion:
            journal.note(*(f"About the drafter: {note}" for note in context.companion.notes))
        if draft := context.draft:
            journal.note(*(f"About the draft model: {note}" for note in (*draft.weights.notes, *draft.journal.notes)))
            if draft.weights.nbytes >= context.weights.nbytes + context.weights.host_bytes:
                journal.note("The draft model is no smaller than the model, so it saves no time. Choose a smaller one.")
        chosen = context.draft or (context.companion and context.companion.family.is_assistant)
        if not (chosen and journal.drafts.keys() <= {Lookup.method} and journal.calls["decode"]):
            return list(journal.notes)
        if self._ran["decoder"] == "stock":
            reason = "the stock decoder ran"
        elif self._ran["batch_size"] > 1:
            reason = "the answers ran as a batch. To use it, ask one at a time, or set a folder's batch_size to 1"
        elif journal.drafts:
            reason = "lookup drafted wherever that paid"
        else:
            reason = "its drafts would have cost more time than they saved. Choose a smaller one, or none"
        return [*journal.notes, f"The draft model drafted nothing, as {reason}."]

    def report(self, replies: Iterable[Reply] | None = None) -> dict[str, Any]:
        context, journal = self._context, self.journal
        weights, decoding = context.weights, journal.seconds["decode"]
        calls: dict[str, Any] = {phase: dict(counts) for phase, counts in journal.calls.items()}
        calls["designs"] = {phase: dict(counts) for phase, counts in journal.designs.items()}
        report = {
            "model": weights.name,
            "lora": weights.lora.removeprefix(" + ") or None,
            "device": describe(weights.device).name,
            "precision": weights.precision,
            **self._ran,
            "attention": context.patch.requested | calls,
            "kernels": dict(weights.kernels.used),
            "host_weights_gib": round(weights.host_bytes / 2**30, 3),
            "reused_features": context.reused_features,
            "reused_tokens": context.reused_tokens,
            "speculation": {
                "method": ", ".join(journal.drafts) or None,
                **{key: sum(counts[key] for counts in journal.drafts.values()) for key in ("drafted", "accepted")},
            },
            "notes": self.notes(),
            "seconds": {stage: round(journal.seconds[stage], 4) for stage in _STAGES},
            "tokens_per_second": round(context.decoded_tokens / decoding, 1) if decoding else 0.0,
        }
        if replies is not None:
            keys = "prompt_tokens", "frames", "tokens", "finish_reason"
            report["replies"] = [{key: getattr(reply, key) for key in keys} for reply in replies]
        return report

    @contextmanager
    def _computing(self) -> Iterator[None]:
        both = [each.weights for each in (self._context, self._context.draft) if each]
        with ExitStack() as stack:
            for weights in sorted(both, key=id):  # in one order, or two threads could wait for each other
                stack.enter_context(computing_with(weights))
            yield

    def _answer(
        self, requests: Iterable[Request], count: int, batch_size: int, fast: bool
    ) -> Generator[Outcome, None, None]:
        context = self._context
        for weights in filter(None, (context.weights, context.draft.weights if context.draft else context.companion)):
            weights.to_device()
        compact = fast and context.weights.family.read_layer is not None
        prepare = self._sequence if compact else context.prompter.build
        queue = RequestQueue(requests, prepare, lambda index: context.watch(index, None))
        with ExitStack() as stack:
            stack.callback(queue.cancel)
            # A bad request is refused before any kernel is compiled for it.
            while (ahead := context.peek(queue)) and isinstance(ahead[1], FoveaError):
                queue.pop()
                yield ahead[0].index, ahead[1]
            if not ahead:
                return
            del ahead
            runner = self._runner(alone=count == 1) if fast else None
            self._ran |= {"decoder": "fast" if runner else "stock", "batch_size": 1}
            if runner is None:
                if compact:
                    queue.prepare_with(context.prompter.build)
                yield from _with_retries(answer_each(context, queue), queue)
                return
            stack.callback(runner.end)
            speculation = Speculation(context, runner) if context.speculates else None
            if speculation:
                stack.callback(speculation.end)
            scheduler = Scheduler(context, runner, queue, count, batch_size, speculation)
            for outcome in _with_retries(scheduler, queue):
                rows = max(scheduler.rows, self._ran["batch_size"])
                self._ran = {"decoder": "fast", "graph": runner.graphed, "batch_size": rows}
                yield outcome

    def _sequence(self, request: Request) -> Sequence:
        context, prompter = self._context, self._context.prompter
        prompt = prompter.build(request, compact=True)
        return sequence_of(prompt, context.weights.model, prompter.stops, context.reuses_media)

    def _runner(self, alone: bool) -> Runner | None:
        try:
            with self._context.timed("setup"):
                return Runner(self._context, alone)
        except Declined as reason:
            self.journal.note(f"The stock decoder ran instead of the fast one, as {reason}.")
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self.journal.note("The stock decoder ran, as memory ran out while the fast one was being set up.")
        return None
