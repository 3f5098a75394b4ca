"""Who runs next: each step advances every answer by a token, and some prompts by a chunk."""

from collections import Counter, deque
from collections.abc import Iterator
from functools import partial

from ...errors import FoveaError
from ...kernels.profiles.gpu import is_out_of_memory
from ..decoder.compression import BREAK_EVEN_TOKENS
from . import sizing
from .context import ActiveRequest, Context, Outcome
from .request_queue import Job, RequestQueue
from .runner import Runner
from .sequence import MOST_CHUNK_TOKENS, Sequence
from .speculation import Speculation

# A step this full is at the speed of the arithmetic. More steps give the answers more tokens on the way.
STEP_TOKENS = 1280
# A large GPU ends such a step before the host has launched the next, so a large batch with room to spare takes more.
_LARGE_STEP_TOKENS = 8704, 4352
_LARGE_BATCH = 16
_FIRST_STEP_TOKENS = 2560  # the GPU is idle until that step's files have been read
_SMALL_IN_A_ROW = 8  # after so many, the room that a large request took is shared out again


class Scheduler:
    def __init__(
        self,
        context: Context,
        runner: Runner,
        queue: RequestQueue,
        count: int,
        batch_size: int,
        speculation: Speculation | None,
    ) -> None:
        self._speculation = speculation
        self._context, self._runner, self._queue, self._count, self._asked = context, runner, queue, count, batch_size
        self._most_rows = self._wanted_rows = sizing.most_rows(context.weights.device, min(count, batch_size or count))
        self._running: dict[Sequence, ActiveRequest] = {}  # oldest first
        self._drawn: list[Sequence] = []  # those whose newest token the host has yet to read
        self._taken: dict[int, Job] = {}  # out of the queue and not yet answered
        self._done: deque[Outcome] = deque()
        self._neighbours: deque[Sequence] = deque(maxlen=2)  # the last to be admitted
        self._capacity = self._small = self.rows = 0
        self._step_tokens = STEP_TOKENS

    def __iter__(self) -> Iterator[Outcome]:
        while self._running or self._context.peek(self._queue):
            exhausted = False
            try:
                self._step()
            except (RuntimeError, MemoryError) as error:
                if not (exhausted := is_out_of_memory(error)):
                    raise
            if exhausted:  # outside the handler, whose traceback holds on to the memory
                self._shrink()
            if self._done:
                self._runner.stopwatch.switch(None)
            while self._done:
                yield self._done.popleft()
        self._runner.close(keep=True)

    def _step(self) -> None:
        context, runner = self._context, self._runner
        answers = [each for each in self._drawn if self._has_room_for_more(self._running[each])]
        prompts = self._next_prompts()
        alone = len(self._running) == len(answers) == 1 and answers[0].row == 0  # a batch already shares each read
        if alone and self.rows == 1 and self._turns_out_long(self._running[answers[0]]):
            runner.compress()
        if alone and self._speculation and self._speculation.is_promising(answers[0], self._running[answers[0]]):
            return self._speculate(self._speculation, answers[0])
        for sequence in prompts:
            context.watch(self._running[sequence].job.index, None)
        # The device starts on the next token before the host has seen this one, and so never waits for Python.
        if answers or prompts:
            shared = self._shared(prompts)
            self._join_chunks(prompts, shared)
            runner.step(answers, prompts, shared)
            self._queue.read_ahead()
        self._hand_out()
        started = [each for each in prompts if not each.has_prompt_left]
        for sequence in started:
            runner.start_answer(sequence)
        self._drawn = [each for each in (*answers, *started) if each in self._running]
        if not self._drawn:
            return
        if not prompts:
            self._close_ranks()
        self._draw()

    def _speculate(self, speculation: Speculation, sequence: Sequence) -> None:
        """Each token is drawn as in a plain step. A draft only spares the step, where it had guessed that token."""
        runner, work = self._runner, self._running[sequence]
        if not self._goes_on(sequence):
            return
        draft = speculation.draft(work)
        allowed = work.answer.allowed() if draft else None
        logits = runner.check(sequence, work.answer.tokens, draft, allowed) if draft else None
        if logits is None:
            if draft:
                speculation.give_up("a draft gave NaN or infinity")
            runner.step([sequence], (), ())
            return self._draw()
        for accepted in range(len(draft) + 1):
            if self._context.inspect:
                self._context.inspect(work.job.index, logits[accepted])
            token = runner.draw_checked(accepted, work.answer.allowed() if accepted else allowed)
            if accepted == len(draft) or token != draft[accepted] or not self._goes_on(sequence):
                break
        runner.keep(sequence, accepted + 1)
        speculation.settle(accepted + (sequence not in self._running), len(work.answer.tokens))

    def _goes_on(self, sequence: Sequence) -> bool:
        self._hand_out()
        self._drawn = [sequence] if sequence in self._running else []
        return bool(self._drawn)

    def _draw(self) -> None:
        context, runner = self._context, self._runner
        works = {each.row: self._running[each] for each in self._drawn}
        if context.inspect:
            for row, work in works.items():
                context.inspect(work.job.index, runner.state.logits[row])
        runner.draw({row: (len(work.answer.tokens), work.answer.allowed()) for row, work in works.items()})

    @staticmethod
    def _turns_out_long(work: ActiveRequest) -> bool:
        """True once for an answer at most."""
        written = len(work.answer.tokens)
        if work.is_long or min(written, work.prompt.max_tokens - written - 1) < BREAK_EVEN_TOKENS:
            return False
        work.is_long = True
        return True

    @staticmethod
    def _has_room_for_more(work: ActiveRequest) -> bool:
        return len(work.answer.tokens) + 1 < work.prompt.max_tokens

    @property
    def _most_tokens(self) -> int:
        return self._step_tokens if self._drawn else min(self._step_tokens, _FIRST_STEP_TOKENS)

    def _next_prompts(self) -> list[Sequence]:
        """Those with a chunk in this step: the ones under way, and then new ones."""
        chosen: list[Sequence] = []
        waiting, tokens = deque(each for each in self._running if each.has_prompt_left), 0
        while sequence := waiting.popleft() if waiting else self._admit(tokens):
            tokens += sequence.next_stop - sequence.length
            if chosen and tokens > self._most_tokens:
                break
            chosen.append(sequence)
        return chosen

    def _join_chunks(self, prompts: list[Sequence], shared: set[object]) -> None:
        """In a batch, a split that no neighbour will reuse only costs a launch of attention in every layer."""
        spare = self._most_tokens - sum(each.next_stop - each.length for each in prompts)
        for sequence in prompts if self.rows > 1 else ():
            spare -= sequence.join_rest(spare, shared)

    def _admit(self, tokens: int) -> Sequence | None:
        # Waiting for prompts, rather than taking those that happen to be ready, keeps batches repeatable.
        if len(self._running) == self.rows > 0 or tokens >= self._most_tokens or not (ahead := self._peek()):
            return None
        job, sequence = ahead
        if isinstance(sequence, FoveaError):
            self._queue.pop()
            self._done.append((job.index, sequence))
            return None  # so that a long row of bad files streams out too
        fits = self._fits(sequence)
        if (self._running and not fits) or self._awaits_prefix(sequence):
            return None
        self._queue.pop()
        self._taken[job.index] = job
        if not fits:
            self._make_room(sequence, self._count - job.index)
        self._small = self._small + 1 if 2 * sequence.reach <= self._capacity else 0
        sequence.row = min(set(range(self.rows)) - {each.row for each in self._running})
        self._running[sequence] = self._context.begin(job, sequence.prompt)
        self._runner.admit(sequence)
        self._neighbours.append(sequence)
        return sequence

    def _peek(self) -> tuple[Job, Sequence | FoveaError] | None:
        return self._context.peek(self._queue)

    def _fits(self, sequence: Sequence) -> bool:
        if not self._capacity or sequence.reach > self._capacity:
            return False
        cramped = self._small >= _SMALL_IN_A_ROW and 2 * self.rows <= self._wanted_rows
        return not cramped and sequence.longest_chunk + self.rows <= self._runner.state.tokens

    def _awaits_prefix(self, sequence: Sequence) -> bool:
        """Whether a running prompt is still computing a beginning that this one shares."""
        return any(
            stop > each.length and sequence.prefixes.get(stop) == name
            for each in self._running
            for stop, name in each.prefixes.items()
        )

    def _shared(self, prompts: list[Sequence]) -> set[object]:
        """The prefixes and media of these prompts that their neighbours in the queue have too."""
        if not prompts or self._count == 1:
            return set()
        near = {*prompts, *self._neighbours}
        if (ahead := self._peek()) and isinstance(ahead[1], Sequence):
            near.add(ahead[1])
        counts = Counter(key for each in near for key in (*each.prefixes.values(), *each.media_keys))
        return {key for key, count in counts.items() if count > 1}

    def _make_room(self, sequence: Sequence, remaining: int) -> None:
        """Growing means waiting for every row to end, so a state that has been outgrown gets room to spare."""
        outgrown = 0 < self._capacity < sequence.reach
        if self._small >= _SMALL_IN_A_ROW:
            self._most_rows = self._wanted_rows
        self._capacity, self._small = sizing.capacity_for(sequence.reach * 5 // 4 if outgrown else sequence.reach), 0
        wanted = max(1, min(self._most_rows, remaining))
        tokens = sequence.longest_chunk
        self._runner.close()
        fit = partial(self._runner.rows_that_fit, wanted, self._capacity)
        roomy = (each for each in _LARGE_STEP_TOKENS if _LARGE_BATCH <= wanted == fit(each))
        self._step_tokens = next(roomy, STEP_TOKENS)
        if wanted > 1:
            tokens = max(self._step_tokens, tokens, min(tokens * 5 // 4, MOST_CHUNK_TOKENS))
        self.rows = self._runner.rows_that_fit(wanted, self._capacity, tokens)  # what is halved if memory runs out
        with self._context.timed("setup"):
            self.rows = self._runner.open(wanted, self._capacity, tokens, self._step_tokens > STEP_TOKENS)
        if self._asked and self.rows < min(self._asked, remaining) and self._most_rows == self._wanted_rows:
            self._context.journal.note(f"batch_size {self._asked} is more than fits here, so {self.rows} ran at once.")

    def _hand_out(self) -> None:
        context, runner = self._context, self._runner
        tokens = runner.fetch() if self._drawn else []
        for sequence in self._drawn:
            work, token = self._running[sequence], tokens[sequence.row]
            if token is None:
                outcome: Outcome = work.job.index, context.broken_logits(work, runner.features_are_finite(sequence))
            else:
                work.push(token)
                context.watch(work.job.index, work.answer)
                if work.answer.finish_reason is None:
                    continue
                outcome = context.finish(work)
            del self._running[sequence], self._taken[work.job.index]
            self._done.append(outcome)
            runner.release(sequence.row, poisoned=token is None)

    def _close_ranks(self) -> None:
        """Move the last answers of a draining batch to the first rows, where a smaller graph serves them."""
        state, taken = self._runner.state, {each.row for each in self._running}
        needed = state.row_bucket(len(taken))
        left = (work.prompt.max_tokens - len(work.answer.tokens) for work in self._running.values())
        if max(taken) >= needed and state.shrinks_within(max(left)) and not self._peek():
            free = (row for row in range(needed) if row not in taken)
            for sequence in [each for each in self._running if each.row >= needed]:
                self._runner.move(sequence, next(free))

    def _shrink(self) -> None:
        """Start the unfinished answers again in half the rows. Their seeds give them the same random numbers."""
        jobs, self._taken, self._running, self._drawn = list(self._taken.values()), {}, {}, []
        self._capacity = self._small = 0
        self._neighbours.clear()
        self._runner.close()
        self._runner.forget_prefixes()
        has_more_room = self._runner.give_up_expert_room()
        sizing.release_memory(self._context.weights.device)
        if has_more_room:
            self._context.journal.note("Memory ran out, so the run went on with fewer experts kept on the GPU.")
            return self._queue.put_back(jobs)
        if self.rows == 1:
            self._done.extend(map(self._context.out_of_memory, jobs))
            self._most_rows = self._wanted_rows  # the one that did not fit is gone
            return
        self._most_rows = self.rows // 2
        self._context.journal.note(f"Memory ran out at batch {self.rows}, so the run went on at {self._most_rows}.")
        self._queue.put_back(jobs)
