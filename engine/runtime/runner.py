"""Runs the steps that the scheduler decides on: encoders, prefix cache, decoder and sampler."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ...kernels.profiles.gpu import is_out_of_memory
from ..decoder.compression import Compression
from ..decoder.head_start import compiling_products
from ..decoder.kv_cache import row_bytes
from ..decoder.layers import Decoder
from ..decoder.lookahead import Lookahead
from ..decoder.sampler import Sampler, Sampling
from ..decoder.state import DecodeState
from ..decoder.step import HeadShape
from ..decoder.token_list import AnswerToken, Chunk
from ..families.reader import Declined
from ..families.registry import read_decoder
from ..loading.weights import Weights
from . import sizing
from .context import Context
from .expert_room import ExpertRoom
from .features import FeatureCache, encode, groups_of
from .kept_state import KEPT_BYTES, Demand, KeptState
from .media_items import MediaItem, runs_of
from .parity import mismatch
from .prefixes import PrefixCache
from .sequence import Sequence
from .stopwatch import Stopwatch
from .trail import Trail

_FEATURE_CACHES: WeakKeyDictionary[Weights, FeatureCache] = WeakKeyDictionary()


@dataclass
class _Resident:
    """Valid until the weights move."""

    decoder: Decoder
    compression: Compression
    experts: ExpertRoom = field(default_factory=ExpertRoom)
    prefixes: PrefixCache = field(default_factory=PrefixCache)
    kept: KeptState | None = None


class Runner:
    """Raises Declined, with the reason, for a model that the fast decoder must not serve."""

    state: DecodeState
    _sampler: Sampler

    def __init__(self, context: Context, alone: bool) -> None:
        """Neighbours in a batch sway the rounding, so only a request `alone` meets other runs' prefixes."""
        self._context, weights, journal = context, context.weights, context.journal
        if _Resident not in weights.resident:
            decoder = read_decoder(weights.model, weights.dtype)
            weights.resident[_Resident] = _Resident(decoder, Compression(decoder, weights.kernels))
        self._resident: _Resident = weights.resident[_Resident]
        self.decoder, self.compression = self._resident.decoder, self._resident.compression
        shapes = Counter[HeadShape](attention.shape for attention in self.decoder.attentions)
        chosen = {shape: context.patch.step_attention(weights.dtype, *shape, journal) for shape in shapes}
        self._names = tuple(name for name, _ in chosen.values())
        self._attend = {shape: operation for shape, (_, operation) in chosen.items()}
        self._calls = [(chosen[shape][0], layers) for shape, layers in shapes.items()]
        self._last_calls = [(chosen[each.shape][0], 1) for each in self.decoder.borrowing_attentions]
        if self._names not in weights.verdicts:
            with compiling_products(self.decoder, self.compression if alone else None, weights.kernels):
                weights.verdicts[self._names] = mismatch(weights, self.decoder, self._attend)
        if reason := weights.verdicts[self._names]:
            raise Declined(reason)
        journal.note(*context.patch.notes)
        if weights.kernels.missing and weights.device.type == "cuda":
            journal.note(f"The decoder ran on plain torch, which is slower: {weights.kernels.missing}.")
        if not weights.allows_graphs:
            journal.note("The decoder ran without CUDA graphs, which is slower, as --disable-cuda-graphs asks.")

        self._alone, self._prefixes = alone, self._resident.prefixes if alone else PrefixCache()
        self._features = _FEATURE_CACHES.setdefault(weights, FeatureCache())
        self._backends = tuple(context.patch.requested.values())
        self.stopwatch = Stopwatch(weights.device, journal.seconds)
        self.graphed = self._is_frugal = False
        self.trail: Trail | None = None  # kept only for a drafter that wants it
        self._drawn: Tensor | None = None
        self._lookahead: Lookahead | None = None
        self._finite: WeakKeyDictionary[Sequence, list[Tensor]] = WeakKeyDictionary()

    def rows_that_fit(self, wanted: int, capacity: int, tokens: int) -> int:
        """Rows come before the cache of experts, since they share each read from the host."""
        if wanted == 1:
            return 1
        weights = self._context.weights
        beside = sizing.step_bytes(weights, tokens) - self._resident.experts.yielded_bytes(self.decoder)
        return sizing.rows_for(weights, wanted, self._row_bytes(capacity), beside)

    def _row_bytes(self, capacity: int) -> int:
        return row_bytes(self.decoder, capacity) + 8 * self.decoder.head.rows

    def open(self, wanted: int, capacity: int, tokens: int, is_roomy: bool = False) -> int:
        """Make room for up to `wanted` rows and for chunks of `tokens`, and say how many rows fit."""
        weights, (kept, self._resident.kept) = self._context.weights, (self._resident.kept, None)
        self.close()
        self.stopwatch.switch(None)
        demand = Demand(self._names, wanted, capacity, tokens)
        if kept and kept.meets(demand, weights):
            _, self.state, self._sampler, self._lookahead = kept
            self.state.restart()
        else:
            del kept  # before its successor is allocated
            capacity = demand.capacity_to_make(weights, self.decoder)
            rows = self.rows_that_fit(wanted, capacity, tokens)
            beside = rows * self._row_bytes(capacity) + sizing.step_bytes(weights, tokens)
            experts = self._resident.experts.cache(weights, self.decoder, None if self._is_frugal else beside)
            given = weights.kernels, self._attend, rows, capacity, tokens + rows
            self.state = DecodeState(self.decoder, *given, expert_cache=experts, compression=self.compression)
            if experts.waits_for_host and self.state.captures:
                self.state.problem = "The decoder ran without CUDA graphs, as only Triton can fetch experts in one."
            if not weights.allows_graphs or experts.waits_for_host:
                self.state.captures = self.state.captures_prompts = False
            if not is_roomy:  # else memory will last, and the host can capture while the device reads prompts
                self.state.warm_up()
            self._sampler = Sampler(weights.kernels, rows, self.decoder.head.rows)
        return self.state.rows

    def close(self, keep: bool = False) -> None:
        """Only a state whose rows are all free may be kept."""
        state, sampler, self._drawn = vars(self).pop("state", None), vars(self).pop("_sampler", None), None
        lookahead, self._lookahead = self._lookahead, None
        # One that failed to capture is tried again, so that each run reports the reason.
        is_fit = state and state.is_warm and not (state.problem or self._is_frugal)
        if keep and state and sampler and is_fit and state.nbytes <= KEPT_BYTES:
            self._resident.kept = KeptState(self._names, state, sampler, lookahead)

    def end(self) -> None:
        self.close()
        self.stopwatch.stop()
        self._features.settle()

    def give_up_expert_room(self) -> bool:
        """For the rest of this run, after `close`. False if there was none to give."""
        had_some = self._resident.experts.yielded_bytes(self.decoder) > 0
        self._resident.experts.clear()
        self._is_frugal |= had_some
        return had_some

    def forget_prefixes(self) -> None:
        self._prefixes.clear()
        self._resident.prefixes.clear()

    def admit(self, sequence: Sequence) -> None:
        """Start its row, from the longest beginning that is known."""
        self.stopwatch.switch("prefill")
        sequence.length = self._prefixes.restore(self._chain(sequence), self.state.cache, sequence.row)
        if not sequence.length:
            self.state.cache.begin(sequence.row)
        self._context.reused_tokens += sequence.length
        self._context.reused_features += self._drop_read_media(sequence) and not sequence.media

    def step(self, answers: Collection[Sequence], prompts: Collection[Sequence], shared: Collection[object]) -> None:
        """Launch the answers' drawn tokens and each prompt's next chunk. Other requests want what is `shared` too."""
        context = self._context
        self._encode(prompts, shared)
        if not (prompts or self.state.is_warm):
            self.stopwatch.switch("setup")
            self.state.warm_up()
        self.stopwatch.switch("prefill" if prompts else "decode")
        tokens = [AnswerToken(each.row, each.length, each.position) for each in answers]
        chunks = [self._chunk(sequence) for sequence in prompts]
        self.state.advance(self._drawn, tokens, chunks, partial(context.patch.attend_prompt, context.journal))
        if self.trail and len(answers) + len(prompts) == 1:
            for sequence in answers:
                self.trail.extend(sequence, self.state.normed[sequence.row][None])
            for sequence, chunk in zip(prompts, chunks, strict=True):
                if chunk.ends_prompt:  # an earlier one might have been reused, and drafts must not depend on that
                    self.trail.extend(sequence, self.state.normed[: len(chunk.ids)], chunk.features)
        for sequence in answers:
            sequence.length += 1
        for sequence in prompts:
            start, stop = sequence.length, sequence.next_stop
            sequence.length = stop
            self._drop_read_media(sequence)
            if stop in sequence.prefixes and (self._alone or sequence.prefixes[stop] in shared):
                chain = self._chain(sequence)[: sequence.splits.index(stop)]
                room = sizing.prefix_room(context.weights, self._prefixes.nbytes)
                self._prefixes.keep(chain, self.state.cache, sequence.row, start, stop, room)
        ends_in_a_batch = len(chunks) > 1 and any(chunk.ends_prompt for chunk in chunks)
        for name, layers in self._calls if answers else self._last_calls if ends_in_a_batch else ():
            context.journal.count("decode", name, layers)
        context.decoded_tokens += 0 if prompts else len(answers)
        self.graphed = bool(self.state.graphs)
        if self.state.problem:
            context.journal.note(self.state.problem)

    def compress(self) -> None:
        """For the rest of a long answer, in a state of one row."""
        weights = self._context.weights
        weights.compression = self.compression
        try:
            self._features.settle()  # at the run's end, this would wait for the weights to be expanded
            self.compression.compress()
            self.state.warm_up()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            weights.expand()
            self._context.journal.note("An answer read its weights uncompressed, which is slower, as memory ran out.")
        self._expand_after_a_failed_check()

    def _expand_after_a_failed_check(self) -> None:
        """Plain torch would unpack the weights for every token."""
        if self._context.weights.kernels.problems:
            self._context.weights.expand()

    def look_ahead(self, sequence: Sequence, ids: list[int]) -> Tensor:
        """The logits after each of these tokens of the answer in row 0, which wait until `keep`."""
        self.stopwatch.switch("decode")
        if not self.state.is_warm:
            self.state.warm_up()
        self._lookahead = self._lookahead or Lookahead(self.state)
        return self._lookahead.run(sequence.length, sequence.position, ids)

    def check(
        self, sequence: Sequence, answer: list[int], draft: list[int], allowed: np.ndarray | None
    ) -> Tensor | None:
        """Look ahead over a draft, and start to draw from all its logits at once. None if some were not finite."""
        logits = self.look_ahead(sequence, [answer[-1], *draft])
        assert self._lookahead is not None
        self._lookahead.write_early(sequence.length, len(logits))
        if self._sampler.draw_ahead(logits, len(answer), allowed, draft):
            return logits
        self.keep(sequence, 0)  # a wrong token's NaN spoils the right ones too
        return None

    def draw_checked(self, place: int, allowed: np.ndarray | None) -> int | None:
        """The answer's next token, from the logits at that place of the last `check`."""
        inspected = bool(self._context.inspect)  # and so perhaps changed since
        self._drawn = self._sampler.draw_at(place, allowed, anew=inspected)
        return self._sampler.fetch()[0]

    def keep(self, sequence: Sequence, count: int) -> None:
        assert self._lookahead is not None
        self._lookahead.keep(sequence.length, count)
        if self.trail and count:
            self.trail.extend(sequence, self.state.normed[:count])
        sequence.length += count
        self._context.decoded_tokens += count
        self._expand_after_a_failed_check()

    def start_answer(self, sequence: Sequence) -> None:
        prompt = sequence.prompt
        self._sampler.configure(sequence.row, self._context.sampling(prompt), prompt.inputs["input_ids"])
        prompt.inputs.clear()
        prompt.images.clear()

    def draw(self, rows: Mapping[int, tuple[int, np.ndarray | None]]) -> None:
        self._drawn = self._sampler.draw(self.state.logits[: self.state.row_bucket(max(rows) + 1)], rows)

    def fetch(self) -> list[int | None]:
        return self._sampler.fetch()

    def features_are_finite(self, sequence: Sequence) -> bool:
        return all(self._finite.get(sequence, ()))

    def release(self, row: int, poisoned: bool) -> None:
        self._sampler.configure(row, Sampling())
        if poisoned:
            self.state.cache.scrub(row)
            self.forget_prefixes()

    def move(self, sequence: Sequence, row: int) -> None:
        self.state.move(sequence.row, row)
        self._sampler.move(sequence.row, row)
        sequence.row = row

    def _chain(self, sequence: Sequence) -> list[object]:
        return [(self._backends, name) for name in sequence.prefixes.values()]

    def _encode(self, prompts: Collection[Sequence], shared: Collection[object]) -> None:
        context, device = self._context, self._context.weights.device
        owners = {
            item: each
            for each in prompts
            for item in each.media
            if item.places[0] < each.next_stop and item not in each.features
        }

        def alone(item: MediaItem) -> bool:
            """One that spans two chunks may be wanted again without its neighbours, after a reused prefix."""
            owner = owners[item]
            spans_chunks = item.places[0] < owner.length or item.places[-1] >= owner.next_stop
            return spans_chunks or (context.reuses_media and item.key in shared)

        reused: set[Sequence] = set()
        for group in groups_of(owners, alone):
            self.stopwatch.switch("vision")
            key = (self._backends, *(item.key for item in group)) if context.reuses_media else None
            if key and (features := self._features.get(key, device)) is not None:
                reused.update(owners[item] for item in group)
            else:
                with context.patch.applied(context.journal):
                    features = encode(context.weights.model, group, device)
                if key:
                    self._features.put(key, features)
            for item, own in zip(group, features.split([len(item.places) for item in group], dim=1), strict=True):
                owners[item].features[item] = own
                # Read only if the logits turn out not to be finite, so that nothing waits for it.
                self._finite.setdefault(owners[item], []).append(
                    own[0].sum(dim=1, dtype=torch.float32).isfinite().all()
                )
        context.reused_features += len(reused)

    def _chunk(self, sequence: Sequence) -> Chunk:
        start, stop = sequence.length, sequence.next_stop
        placed = []
        for item, features in sequence.features.items():
            first, last = item.places.searchsorted([start, stop])
            for begin, end in runs_of(item.places[first:last]):
                placed.append((begin, features[:, first : first + end - begin]))
                first += end - begin
        images = [(max(a, start), min(b, stop)) for a, b in sequence.images if a < stop and b > start]
        ids, positions = sequence.ids[start:stop], sequence.positions[:, start:stop]
        return Chunk(sequence.row, start, ids, positions, images, placed, stop == len(sequence.ids))

    def _drop_read_media(self, sequence: Sequence) -> bool:
        read = [item for item in sequence.media if item.places[-1] < sequence.length]
        for item in read:
            sequence.media.remove(item)
            sequence.features.pop(item, None)
        return bool(read)
