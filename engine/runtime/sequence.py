"""A prompt as the fast decoder takes it: tokens with positions, cut into chunks at points that only it decides.

A chunk's sums are rounded according to its size. So for a seed to give one text, whether or not the beginning of its
prompt was in the prefix cache, a prompt is always split at every point from which it might be reused.
"""

from collections import deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from ..chat.prompt import Prompt
from .media_items import MediaItem, media_items, runs_of

MOST_CHUNK_TOKENS = 2048  # bounds the activations
_LONGEST_WHOLE_IMAGE = 1120  # Gemma's largest
# Each split costs one more pass over the weights, so it must have this many tokens before it.
LEAST_REUSED = 64  # up to the end of a question's images, or of the system prompt
LEAST_TURNS = 192  # up to the end of a turn
_POSITIONS: WeakKeyDictionary[Any, tuple[object, np.ndarray]] = WeakKeyDictionary()  # each model's latest


@dataclass(eq=False)
class Sequence:
    prompt: Prompt
    ids: np.ndarray  # with padding tokens in place of the media's
    positions: np.ndarray  # (3, tokens)
    images: list[tuple[int, int]]  # the runs of image and video tokens
    media: deque[MediaItem]  # in the order of their tokens; each is let go once the decoder has read it
    splits: list[int]  # from 0 to the length
    media_keys: Collection[Hashable] = ()  # empty where nothing is to be reused, as a key takes time
    row: int = -1
    length: int = 0  # the tokens in its row
    features: dict[MediaItem, Tensor] = field(default_factory=dict)
    prefixes: dict[int, Hashable] = field(default_factory=dict)

    @cached_property
    def reach(self) -> int:
        """The cache slots and RoPE positions that it may use. A long clip's times can outrun its length."""
        return max(len(self.ids), int(self.positions.max()) + 1) + self.prompt.max_tokens

    @cached_property
    def next_position(self) -> int:
        return int(self.positions[:, -1].max()) + 1

    @property
    def position(self) -> int:
        """Of the answer's token that enters the row next."""
        return self.next_position + self.length - len(self.ids)

    def positions_of(self, start: int, stop: int) -> np.ndarray:
        """(3, tokens), in the prompt or past it."""
        beyond = np.arange(max(start, len(self.ids)), stop) + self.next_position - len(self.ids)
        return np.concatenate([self.positions[:, start:stop], np.tile(beyond, (3, 1))], axis=1)

    @property
    def longest_chunk(self) -> int:
        return int(np.diff(self.splits).max())

    @property
    def next_stop(self) -> int:
        return next(split for split in self.splits if split > self.length)

    @property
    def has_prompt_left(self) -> bool:
        return self.length < len(self.ids)

    def join_rest(self, most: int, wanted: Collection[object]) -> int:
        """Let the next chunk run to the end, unless a prefix on the way is `wanted`. Gives the tokens added."""
        added = len(self.ids) - self.next_stop
        ahead = (name for stop, name in self.prefixes.items() if stop > self.length)
        if added > most or len(self.ids) - self.length > MOST_CHUNK_TOKENS or any(name in wanted for name in ahead):
            return 0
        self.splits = [*(split for split in self.splits if split <= self.length), len(self.ids)]
        return added

    def name_prefixes(self, with_media: bool) -> None:
        """A name for each split but the last, equal only where all before it is, the splits included."""
        chain, start, keys = sha256(), 0, list[Hashable]()
        for stop in self.splits[1:-1]:
            inside = [item for item in self.media if start <= item.places[0] < stop]
            if inside and not with_media:
                return
            keys += (item.key for item in inside)
            chain.update(repr((stop, len(inside))).encode())
            chain.update(self.ids[start:stop].tobytes() + self.positions[:, start:stop].tobytes())
            self.prefixes[stop], start = (chain.digest(), *keys), stop


def sequence_of(prompt: Prompt, model: Any, ends_of_turn: Collection[int], reuses_media: bool) -> Sequence:
    ids = prompt.inputs["input_ids"][0].numpy().copy()
    media = sorted(media_items(prompt, model.config), key=lambda item: item.places[0])
    turns = np.flatnonzero(np.isin(ids, list(ends_of_turn))) + 1
    seen = [item.places for item in media if item.kind != "audio"]
    images = runs_of(np.sort(np.concatenate(seen))) if seen else []
    for item in media:
        ids[item.places] = model.config.get_text_config().pad_token_id or 0
    splits = _splits(
        len(ids), prompt.system_tokens, turns.tolist(), [int(item.places[-1]) + 1 for item in media], images
    )
    sequence = Sequence(prompt, ids, _positions(model, prompt), images, deque(media), splits)
    if reuses_media:
        sequence.media_keys = {item.key for item in media}
    sequence.name_prefixes(reuses_media)
    return sequence


def _splits(length: int, system: int, turns: list[int], media: list[int], images: list[tuple[int, int]]) -> list[int]:
    last_of_turn = {np.searchsorted(turns, end): end for end in media}
    wanted = dict.fromkeys(turns, LEAST_TURNS) | dict.fromkeys([system, *last_of_turn.values()], LEAST_REUSED)
    splits = [0]
    for point, least in sorted((wanted | {length: 1}).items()):
        while point - splits[-1] > MOST_CHUNK_TOKENS:
            forced = splits[-1] + MOST_CHUNK_TOKENS
            # In Gemma an image's tokens see each other, so it is kept whole.
            whole = [(a, b) for a, b in images if a < forced < b and b - a <= _LONGEST_WHOLE_IMAGE]
            splits.append(next((a if a > splits[-1] else b for a, b in whole), forced))
        if point - splits[-1] >= least and not any(first < point < stop for first, stop in images):
            splits.append(point)
    return splits


def _positions(model: Any, prompt: Prompt) -> np.ndarray:
    """Under M-RoPE, an image's tokens have a time, a height and a width."""
    inputs = prompt.inputs
    if not (hasattr(model.model, "get_rope_index") and prompt.frames):
        return np.tile(np.arange(prompt.tokens), (3, 1))
    # They depend on the layout alone, which most images share, and after the last image they simply count on.
    end = int(inputs["mm_token_type_ids"][0].numpy().nonzero()[0][-1]) + 2
    layout = {name: inputs[name] for name in inputs if name.endswith(("grid_thw", "grid_ts"))}
    layout["mm_token_type_ids"] = inputs["mm_token_type_ids"][:, :end]
    key = tuple((name, values.numpy().tobytes()) for name, values in layout.items())
    known = _POSITIONS.get(model)
    if known is None or known[0] != key:
        found = model.model.get_rope_index(input_ids=inputs["input_ids"][:, :end], **layout)[0][:, 0]
        known = _POSITIONS[model] = key, found.long().numpy()
    return np.concatenate([known[1], known[1][:, -1:] + np.arange(1, prompt.tokens - end + 1)], axis=1)
