"""A model's tokens: their text, which of them its maker forbids, and sets of them as the sampler's bit masks."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...errors import FoveaError
from .thinking import Thinking

# Special tokens that are part of what a model says: Qwen2-VL's boxes mean nothing without them.
_SPOKEN_MARKS = (
    *("<|object_ref_start|>", "<|object_ref_end|>"),
    *("<|box_start|>", "<|box_end|>", "<|quad_start|>", "<|quad_end|>"),
)


class Vocabulary:
    def __init__(
        self, tokenizer: Any, logit_width: int, stops: Sequence[int], thinking: Thinking, generation_config: Any
    ) -> None:
        self.tokenizer, self.logit_width, self.thinking = tokenizer, logit_width, thinking
        self.stops = tuple(stops)
        self.words = -(-logit_width // 32)
        spoken = {*_SPOKEN_MARKS, thinking.written.start, thinking.written.end}
        added = tokenizer.added_tokens_decoder.items()
        self.silent = {number for number, token in added if token.special and token.content not in spoken}
        self._pieces: dict[int, str] = {}
        self._index: Any = None
        self._indexing = threading.Lock()

        # Gemma 4 12B would write its markers for images and audio. transformers, too, never bans a stop token alone.
        listed = [[token] for token in getattr(generation_config, "suppress_tokens", None) or ()]
        bad_words = getattr(generation_config, "bad_words_ids", None) or ()
        listed += [word for word in bad_words if word and (len(word) > 1 or word[0] not in self.stops)]
        self._forbidden_after: dict[tuple[int, ...], list[int]] = {}
        for *before, last in listed:
            if last < logit_width:
                self._forbidden_after.setdefault(tuple(before), []).append(last)
        self._lengths = sorted({len(before) for before in self._forbidden_after} - {0})
        self._sayable = ~self.only(self._forbidden_after[()]) if () in self._forbidden_after else None
        self.all_but_stops = ~self.only(self.stops)

    def sayable_after(self, tokens: list[int]) -> np.ndarray | None:
        """What the model's maker allows next, or None for anything."""
        mask = self._sayable
        for length in self._lengths:
            if len(tokens) >= length and (forbidden := self._forbidden_after.get(tuple(tokens[-length:]))):
                mask = both(mask, ~self.only(forbidden))
        return mask

    def only(self, tokens: Iterable[int]) -> np.ndarray:
        numbers = np.fromiter(tokens, np.uint32)
        mask = np.zeros(self.words, np.uint32)
        np.bitwise_or.at(mask, numbers >> 5, np.uint32(1) << (numbers & 31))
        return mask.view(np.int32)

    def text(self, tokens: Sequence[int]) -> str:
        spoken = [token for token in tokens if token not in self.silent]
        return str(self.tokenizer.decode(spoken, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self.text([token])
        return self._pieces[token]

    def index(self, needed_by: str) -> Any:
        """llguidance's view of the tokens. It takes a second to make, so the first request that needs it does that."""
        with self._indexing:
            if self._index is None:
                try:
                    from llguidance.hf import from_tokenizer

                    width = max(self.logit_width, len(self.tokenizer))
                    self._index = from_tokenizer(self.tokenizer, width, list(self.stops))
                except ImportError as error:
                    raise FoveaError(f"{needed_by} needs llguidance: pip install llguidance") from error
                except ValueError as error:
                    raise FoveaError(f"{needed_by} does not work with this model's tokenizer: {error}") from error
            return self._index


def both(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    """The tokens that two masks allow. None allows all."""
    return second if first is None else first if second is None else first & second
