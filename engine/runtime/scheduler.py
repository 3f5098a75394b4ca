"""Who runs next: prefill prompts into free rows, advance all rows together, and hand answers over as they end."""

from collections import deque
from collections.abc import Iterator

import torch

from ...errors import FoveaError
from ..chat.prompt import Prompt
from ..decoder.sampler import Sampler, Sampling
from ..decoder.state import DecodeState
from . import sizing
from .context import ActiveRequest, Context, Outcome
from .prefill import AUDIO_INPUTS, prefill, reach
from .request_queue import Job, RequestQueue
from .runner import Runner


class Scheduler:
    def __init__(self, context: Context, runner: Runner, queue: RequestQueue, count: int, batch_size: int) -> None:
        self._context, self._runner, self._queue, self._count, self._asked = context, runner, queue, count, batch_size
        self._most_rows = min(count, batch_size or count)
        self._most_tokens = sizing.PREFILL_TOKENS
        self._rig: tuple[DecodeState, Sampler] | None = None
        self._active: dict[int, ActiveRequest] = {}
        self._taken: dict[int, Job] = {}  # out of the queue and not yet answered
        self._done: deque[Outcome] = deque()
        self._capacity = self._at_once = 0
        self.rows = 0

    def __iter__(self) -> Iterator[Outcome]:
        while self._active or self._context.peek(self._queue):
            exhausted = False
            try:
                while self._admit():
                    pass
                if self._active:
                    self._step()
            except torch.OutOfMemoryError:
                exhausted = True
            if exhausted:  # outside the handler, whose traceback holds on to the memory
                self._shrink()
            while self._done:
                yield self._done.popleft()
        if self._rig:
            self._runner.give_back(*self._rig)

    def close(self) -> None:
        self._rig = None

    def _admit(self) -> bool:
        """Prefill the next few prompts into free rows, and say whether there were any."""
        context, group = self._context, self._next_group()
        if not group:
            return False
        assert self._rig is not None
        state, sampler = self._rig
        context.watch(group[0][0].index, None)
        ready = []
        for (job, prompt), features in zip(group, context.see([prompt for _, prompt in group]), strict=True):
            if isinstance(features, FoveaError):
                self._settle((job.index, features))
            else:
                ready.append((job, prompt, features))
        if not ready:
            return True
        model = context.weights.model
        with context.timed("prefill"):
            with context.patched([features for _, _, features in ready]):
                results = prefill(model, [prompt.inputs for _, prompt, _ in ready], context.weights.device)
            free = [row for row in range(state.rows) if row not in self._active]
            for row, (job, prompt, _), prefilled in zip(free, ready, results, strict=False):
                state.admit(row, prefilled)
                sampler.configure(row, context.sampling(prompt), prompt.inputs["input_ids"])
                self._active[row] = context.begin(job, prompt)
        return True

    def _next_group(self) -> list[tuple[Job, Prompt]]:
        # Waiting for prompts, rather than taking those that happen to be ready, keeps batches repeatable.
        group: list[tuple[Job, Prompt]] = []
        while not (self._rig and len(self._active) + len(group) == self.rows):
            if not (ahead := self._context.peek(self._queue)):
                break
            job, prompt = ahead
            if isinstance(prompt, FoveaError):
                self._queue.pop()
                self._done.append((job.index, prompt))
                break  # so that a long row of bad files streams out too
            needed = reach(self._context.weights.model, prompt.inputs) + prompt.max_tokens
            fits = self._rig is not None and needed <= self._rig[0].capacity
            if (not fits and (self._active or group)) or not self._go_together([*(each for _, each in group), prompt]):
                break
            self._queue.pop()
            self._taken[job.index] = job
            if not fits:
                self._make_room(needed, prompt.tokens, self._count - job.index)
            group.append((job, prompt))
        return group

    def _go_together(self, prompts: list[Prompt]) -> bool:
        padded = len(prompts) * max(prompt.tokens for prompt in prompts)
        little_padding = padded <= 1.25 * sum(prompt.tokens for prompt in prompts) + 256
        silent = not any(AUDIO_INPUTS[0] in prompt.inputs for prompt in prompts)
        return len(prompts) == 1 or (padded <= self._at_once and little_padding and silent)

    def _make_room(self, needed: int, tokens: int, remaining: int) -> None:
        """Growing means waiting for every row to end, so a state that has been outgrown gets room to spare."""
        weights, self._rig = self._context.weights, None
        self._capacity = sizing.capacity_for(needed * 5 // 4 if self._capacity else needed)
        row_bytes = self._runner.decoder.row_bytes(self._capacity) + 8 * self._runner.decoder.head.rows
        wanted = max(1, min(self._most_rows, remaining))
        self.rows, at_once = sizing.plan_batch(
            weights.device, wanted, row_bytes, weights.prefill_bytes_per_token, tokens
        )
        self._at_once = min(at_once, self._most_tokens)
        if self._asked and self.rows < wanted:
            self._context.journal.note(f"batch_size {self._asked} is more than fits here, so {self.rows} ran at once.")
        with self._context.timed("setup"):
            self._rig = self._runner.take(self.rows, self._capacity)

    def _step(self) -> None:
        assert self._rig is not None
        context, (state, sampler) = self._context, self._rig
        with context.timed("decode", wait_for_gpu=False):
            rows = {row: (len(work.answer.tokens), work.answer.allowed()) for row, work in self._active.items()}
            tokens = sampler.draw(state.logits[: state.bucket(max(rows) + 1)], rows)
            # A GPU starts on the next token before the host has seen this one, and so never waits for Python.
            if any(len(work.answer.tokens) + 1 < work.prompt.max_tokens for work in self._active.values()):
                state.advance(tokens)
                self._runner.count_step()
            self._hand_out(sampler.fetch())

    def _hand_out(self, drawn: list[int | None]) -> None:
        assert self._rig is not None
        context, (state, sampler) = self._context, self._rig
        for row, work in list(self._active.items()):
            token = drawn[row]
            if token is None:
                self._settle((work.job.index, context.broken_logits(work)))
            else:
                work.push(token)
                context.watch(work.job.index, work.answer)
                if work.answer.finish_reason is None:
                    continue
                self._settle(context.finish(work))
            del self._active[row]
            state.release(row, poisoned=token is None)
            sampler.configure(row, Sampling())

    def _settle(self, outcome: Outcome) -> None:
        del self._taken[outcome[0]]
        self._done.append(outcome)

    def _shrink(self) -> None:
        """Start the unfinished answers again in half the rows. Their seeds give them the same random numbers."""
        jobs, self._taken, self._active, self._rig, self._capacity = list(self._taken.values()), {}, {}, None, 0
        if self._context.weights.device.type == "cuda":
            torch.cuda.empty_cache()
        if self.rows == 1:
            self._done.extend(map(self._context.out_of_memory, jobs))
            return
        self._most_rows, self._most_tokens = self.rows // 2, self._most_tokens // 2
        self._context.journal.note(f"Memory ran out at batch {self.rows}, so the run went on at {self._most_rows}.")
        self._queue.put_back(jobs)
