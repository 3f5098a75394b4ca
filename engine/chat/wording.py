"""A request's `start_with` and `banned_phrases`, as tokens of one model."""

import threading
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ..limits import without_editor_marks
from ..request import Request
from .bans import Bans, banned
from .literals import Literals
from .spellings import Spellings
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class Wording:
    opening: tuple[int, ...] = ()
    after_opening: np.ndarray | None = None  # the tokens that may follow it
    bans: Bans | None = None


class Wordings:
    """Serves one model, from any number of threads."""

    def __init__(self, vocabulary: Vocabulary, literals: Literals, answers_after_space: bool) -> None:
        self._vocabulary, self._literals, self._answers_after_space = vocabulary, literals, answers_after_space
        self._lock = threading.Lock()
        self._spellings: Spellings | None = None
        self._spaced: np.ndarray | None = None
        self._bans = lru_cache(4)(self._compile)

    def of(self, request: Request, is_json: bool) -> Wording:
        start = without_editor_marks(request.start_with).lstrip()
        phrases = banned(request.banned_phrases)
        # A space belongs to the next word's token. Written alone, it would leave the model only odd ways to go on.
        ends_with_space = start.endswith(" ") and not is_json
        start = start.rstrip(" ")
        if start and self._answers_after_space and not is_json:
            start = f" {start}"
        with self._lock:
            return Wording(
                opening=tuple(self._literals.encode(start)),
                after_opening=self._spaced_tokens() if ends_with_space else None,
                bans=self._bans(phrases) if phrases else None,
            )

    def _spelt(self, needed_by: str) -> Spellings:
        self._spellings = self._spellings or Spellings(self._vocabulary, needed_by)
        return self._spellings

    def _spaced_tokens(self) -> np.ndarray:
        if self._spaced is None:
            spellings = self._spelt("A space at the end of start_with").bytes
            self._spaced = self._vocabulary.only(token for token, text in enumerate(spellings) if text[:1] == b" ")
        return self._spaced

    def _compile(self, phrases: frozenset[str]) -> Bans:
        return Bans(self._vocabulary, self._spelt("banned_phrases"), phrases)
