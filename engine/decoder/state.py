"""The device's side of a batch: its KV cache and buffers, and the one step that advances it, with its graphs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from ...kernels.dispatch import Kernels, Operation
from ...kernels.profiles.gpu import is_out_of_memory
from ...kernels.transfer import upload
from . import graph
from .compression import Compression
from .expert_cache import ExpertCache
from .kv_cache import KvCache
from .layers import Decoder
from .step import AttendPrompt, Buffers, HeadShape, Segment, Step
from .token_list import IDS, LAST, LIVE, POSITIONS, ROWS, WINDOWS, AnswerToken, Chunk, lay_out

_TOKEN_BLOCK = 64
_OUTRUNS_THE_HOST = 12e9  # tokens times width squared: such a layer takes an H100 twice as long as its launches
_PATIENT_STEPS = 16  # a capture takes as long as ten steps, and a smaller graph saves only a part of each


def token_bucket(tokens: int) -> int:
    """The size of the graph that serves so many tokens."""
    return -(-tokens // _TOKEN_BLOCK) * _TOKEN_BLOCK if tokens > _TOKEN_BLOCK // 2 else 16 if tokens <= 16 else 32


class DecodeState:
    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        attend: Mapping[HeadShape, Operation],
        rows: int,
        capacity: int,
        tokens: int,
        reach: int = 0,
        expert_cache: ExpertCache | None = None,
        compression: Compression | None = None,
    ) -> None:
        """Each of `rows` sequences may have `capacity` tokens, at positions up to `reach`. A step may have `tokens`."""
        self.decoder, self.kernels, self.attend, self.rows, self.capacity = decoder, kernels, attend, rows, capacity
        self.tokens, device, width = token_bucket(tokens), kernels.device, decoder.head.columns
        self.cache = KvCache(decoder, rows, capacity, device)
        self.expert_cache = expert_cache or ExpertCache(decoder.host_experts, kernels)
        self.compression = compression or Compression(decoder, kernels)
        self.buffers = Buffers(self.tokens, rows, decoder.dtype, device)
        self.logits = torch.zeros(rows, decoder.head.rows, dtype=decoder.dtype, device=device)
        self._inputs = self.logits.new_zeros(1 + decoder.deepstack_levels, self.tokens, width)
        ropes = {each.rope for each in decoder.attentions}
        self._tables = {name: decoder.rope_table(name, max(capacity, reach)) for name in ropes}
        self._windows = list(dict.fromkeys(each.window for each in decoder.attentions))
        self._table = torch.zeros(WINDOWS + 2 * len(self._windows), self.tokens, dtype=torch.int64, device=device)
        self._per_layer_inputs: Tensor | None = None
        self.captures = device.type == "cuda"
        # Plain torch allocates as it goes, and for each of so many graphs that memory would be set aside.
        self.captures_prompts = self.captures and not kernels.missing and not kernels.problems
        self.problem: str | None = None
        self.is_warm = False
        self.graphs: dict[tuple[int, bool], graph.Replay] = {}  # of answers alone, by rows and compression
        # By tokens, and whether they have results. None after the first use.
        self.prompt_graphs: dict[tuple[int, bool], Callable[[Step], None] | None] = {}
        self.restart()

    def restart(self) -> None:
        """Which graph serves a step sways its rounding, so that must not depend on earlier runs."""
        self._serving, self._oversized_steps = self.rows, 0

    @property
    def nbytes(self) -> int:
        scratch = self.logits, self._inputs, *self.buffers.made.values()
        return self.cache.nbytes + sum(tensor.nbytes for tensor in scratch)

    @property
    def normed(self) -> Tensor:
        """After a step that has results, each of its tokens' final hidden state."""
        return self.buffers.per_token("normed", self._inputs.shape[2])

    def row_bucket(self, rows: int) -> int:
        """Few rows are cheaper than many, so there is a step for each power of two."""
        return min(1 << (rows - 1).bit_length(), self.rows) if rows else 0

    def warm_up(self) -> None:
        """Make every buffer, check every kernel and capture the step of all rows."""
        self._prepare_graph(self.rows)
        self.is_warm = True

    def advance(
        self, drawn: Tensor | None, answers: Sequence[AnswerToken], chunks: Sequence[Chunk], attend_prompt: AttendPrompt
    ) -> None:
        """One step. `drawn` has a token for each row. Each answer, and each prompt that ends, gets its `logits`."""
        rows = self.row_bucket(max((answer.row + 1 for answer in answers), default=0))
        if not chunks:
            rows = self._rows_to_run(rows)
            self._prepare_graph(rows)
            self.fill(drawn, rows, rows, answers, ())
            self.graphs.get((rows, self.compression.is_on), lambda: self._answer(rows))()
            return
        self.compression.expand()
        wanted = self.row_bucket(max([rows, *(chunk.row + 1 for chunk in chunks if chunk.ends_prompt)]))
        step = self.begin_step(drawn, answers, chunks, attend_prompt)
        step.has_results = wanted > 0 and len(answers) + len(chunks) == 1  # a drafter may read all its tokens' states
        self._prompt_graph(step)(step)
        if wanted:
            last = self._table[LAST, :wanted]
            normed = step.normed.index_select(0, last) if step.has_results else self._finish(last)
            self.decoder.logits(self.kernels, normed, self.logits[:wanted])

    def _finish(self, last: Tensor) -> Tensor:
        """Take these tokens alone through the rest of the decoder, each as the newest of its row."""
        rows, update = len(last), self.buffers.per_token("update", self._inputs.shape[2])
        for values in (self._inputs.transpose(0, 1), update, self._table[POSITIONS].T, self._per_layer_inputs):
            if values is not None:
                values[:rows] = values[last]
        step = replace(self.step(rows, rows), deepstack=self._inputs[1:, :rows].unbind())
        self.decoder.finish(step, update[:rows])
        return step.normed

    def begin_step(
        self, drawn: Tensor | None, answers: Sequence[AnswerToken], chunks: Sequence[Chunk], attend_prompt: AttendPrompt
    ) -> Step:
        rows = max((answer.row + 1 for answer in answers), default=0)
        tokens = rows + sum(len(chunk.ids) for chunk in chunks)
        if chunks and self.captures_prompts and not self._outruns_the_host(tokens):
            tokens = token_bucket(tokens)
        segments = self.fill(drawn, tokens, rows, answers, chunks)
        deepstack = self._inputs[1:, :tokens].unbind() if chunks else ()
        return replace(self.step(tokens, rows), segments=segments, attend_prompt=attend_prompt, deepstack=deepstack)

    def move(self, source: int, target: int) -> None:
        self.cache.move(source, target)
        self.logits[target] = self.logits[source]

    def shrinks_within(self, steps: int) -> bool:
        """Whether answers that move now would get a smaller graph before so many steps are over."""
        return self._oversized_steps + steps > _PATIENT_STEPS

    def _rows_to_run(self, needed: int) -> int:
        """A batch that drains goes to a smaller graph once that would have done for a while."""
        self._oversized_steps = self._oversized_steps + 1 if needed < self._serving else 0
        if needed > self._serving:
            self._serving = self.rows
        elif self._oversized_steps > _PATIENT_STEPS:
            self._serving, self._oversized_steps = needed, 0
        return self._serving

    def fill(
        self, drawn: Tensor | None, tokens: int, rows: int, answers: Sequence[AnswerToken], chunks: Sequence[Chunk]
    ) -> list[Segment]:
        """Outside the graphs, so that an embedding table may live in host memory."""
        device, table = self.kernels.device, np.zeros((len(self._table), max(tokens, self.rows)), np.int64)
        segments = lay_out(table, self.cache, self._windows, rows, answers, chunks)
        self._table[:, : table.shape[1]] = upload(torch.from_numpy(table), device)
        ids, inputs = self._table[IDS, :tokens], self._inputs[:, :tokens]
        if drawn is not None and rows:
            ids[: min(rows, len(drawn))] = drawn[:rows]
        inputs[0] = self.decoder.embed(ids)
        if chunks and len(inputs) > 1:
            inputs[1:].zero_()
        for chunk, segment in zip(chunks, segments, strict=True):
            for start, features in chunk.features:
                first = segment.place.start + start - chunk.start
                inputs[: len(features), first : first + features.shape[1]] = features
        self._fill_per_layer_inputs(ids, inputs[0])
        return segments

    def embed(self, ids: Tensor) -> None:
        """The inputs of a step of text alone, whose table someone else lays out."""
        self._fill_per_layer_inputs(ids, self._inputs[0, : len(ids)].copy_(self.decoder.embed(ids)))

    def _fill_per_layer_inputs(self, ids: Tensor, embeddings: Tensor) -> None:
        if (own := self.decoder.per_layer_inputs(ids, embeddings)) is not None:
            self._per_layer_inputs = self.buffers.per_token("per-layer inputs", *own.shape[1:])
            self._per_layer_inputs[: len(ids)] = own

    def step(self, tokens: int, rows: int) -> Step:
        table = self._table[:, :tokens]
        return Step(
            tokens=tokens,
            rows=rows,
            run=self.kernels,
            attend=self.attend,
            buffers=self.buffers,
            expert_cache=self.expert_cache,
            tables=self._tables,
            caches=self.cache.layers,
            hidden=self._inputs[0, :tokens],
            normed=self.normed[:tokens],
            positions=table[POSITIONS].T,
            cache_rows=table[ROWS],
            slots=dict(zip(self._windows, table[WINDOWS::2], strict=True)),
            lengths=dict(zip(self._windows, self._table[WINDOWS + 1 :: 2].view(torch.int32)[:, :rows], strict=True)),
            live=table[LIVE, :rows],
            per_layer_inputs=None if self._per_layer_inputs is None else self._per_layer_inputs[:tokens],
        )

    def _answer(self, rows: int) -> None:
        step, decoder = self.step(rows, rows), self.compression.decoder
        decoder(step)
        decoder.logits(self.kernels, step.normed, self.logits[:rows])

    def _prepare_graph(self, rows: int) -> None:
        key = rows, self.compression.is_on
        if key in self.graphs or not self.captures:
            return
        # No row is live, so this changes no cache. The embeddings are real, as zeros would pass any self-check.
        reset = partial(self.fill, torch.arange(1, rows + 1, device=self.kernels.device), rows, rows, (), ())
        if not self.graphs:  # buffers must be made on the stream that will free them
            reset()
            self._answer(rows)
        if pieces := self.capture(lambda _: self._answer(rows), reset, self.logits[:rows]):
            self.graphs[key] = pieces[0]

    def _outruns_the_host(self, tokens: int) -> bool:
        """In a batch, the threads that read the next files take half of the host's time."""
        return tokens * self.decoder.head.columns**2 >= _OUTRUNS_THE_HOST * min(self.rows, 2)

    def _prompt_graph(self, step: Step) -> Callable[[Step], None]:
        """A size is captured when it comes a second time, since a capture takes longer than it saves."""
        if not (self.captures and self.captures_prompts and not self.kernels.problems):
            return self.decoder
        if self._outruns_the_host(step.tokens):
            return self.decoder
        key = step.tokens, step.has_results
        if key not in self.prompt_graphs:
            self.prompt_graphs[key] = None
        elif self.prompt_graphs[key] is None:
            self.prompt_graphs[key] = self._capture_prompt(step)
        return self.prompt_graphs[key] or self.decoder

    def _capture_prompt(self, step: Step) -> Callable[[Step], None] | None:
        """It is tried without its mixers, and with every write going to a spare slot."""
        mixers: list[Callable[[Step], None]] = []
        hidden, slots = step.hidden.clone(), self._table[WINDOWS::2].clone()
        for window, own in step.slots.items():
            own.fill_(self.cache.held(window))

        def reset() -> None:
            step.hidden.copy_(hidden)
            for key, buffer in self.buffers.made.items():
                if isinstance(key, tuple) and key[0] == "mixed":
                    buffer.fill_(0.125)

        def record(split: Callable[[], None]) -> None:
            def leave_out(work: Callable[[Step], None], _: Step) -> None:
                mixers.append(work)
                split()

            mixers.clear()
            self.decoder(replace(step, segments=(), beyond_graph=leave_out))

        def replay(step: Step) -> None:
            for piece, work in zip_longest(pieces, mixers):
                piece()
                if work:
                    work(step)

        pieces = self.capture(record, reset, step.normed if step.has_results else step.hidden)
        reset()
        self._table[WINDOWS::2] = slots
        return replay if pieces else None

    def capture(self, work: graph.Work, reset: Callable[[], object], result: Tensor) -> list[graph.Replay]:
        try:
            return graph.checked_pieces(work, reset, result)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self.captures = False
            self.problem = f"The decoder could not be captured as a CUDA graph ({error}), so it ran uncaptured."
            return []
