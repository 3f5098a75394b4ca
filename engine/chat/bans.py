"""Keeps phrases out of an answer, however it would split or capitalise them, by barring each token that ends one.

A phrase counts as whole words: "art" leaves "part" and "artist" alone. The token that would reach the phrase's end is
barred even if a later one might go on with the word, since by then the model could no longer choose another word.
"""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..limits import phrases_of
from .spellings import Spellings, folded, is_in_word
from .vocabulary import Vocabulary


class Place(NamedTuple):
    """All that matters of an answer so far. Answers meet few places, so the mask of each is made once."""

    begun: tuple[str, ...] = ()  # the starts of phrases that the text ends with
    in_word: bool = False
    unfinished: bytes = b""  # of a letter


def banned(phrases: str | Sequence[str]) -> frozenset[str]:
    forms = (unicodedata.normalize(form, phrase) for phrase in phrases_of(phrases) for form in ("NFC", "NFD"))
    return frozenset(map(folded, forms))


class Bans:
    """Shared by all the answers with the same phrases."""

    def __init__(self, vocabulary: Vocabulary, spellings: Spellings, phrases: frozenset[str]) -> None:
        self._vocabulary, self._spellings, self._phrases = vocabulary, spellings, phrases
        self._endings: dict[str, list[str]] = {}  # by a phrase's start
        for phrase in phrases:
            for length in range(1, len(phrase) + 1):
                self._endings.setdefault(phrase[:length], []).append(phrase[length:])
        self._whole = {in_word: self._without_whole_phrases(in_word) for in_word in (False, True)}
        self.allowed = lru_cache(1024)(self._allowed)  # 19 kB each
        self._enders = lru_cache(4096)(self._tokens_that_end)

    def after(self, place: Place, token: int) -> Place:
        text, unfinished = self._spellings.read(place.unfinished, token)
        return self._after(place, text, unfinished)

    def _after(self, place: Place, text: str, unfinished: bytes = b"") -> Place:
        begun, in_word, _ = place
        if begun and begun[0].endswith(" "):
            text = text.removeprefix(" ")
        if not text:
            return Place(begun, in_word, unfinished)
        starts = [start + text for start in begun if start + text in self._endings]
        for index, letter in enumerate(text):
            if text[index:] in self._endings:
                follows_word = is_in_word(text[index - 1]) if index else in_word
                if not (follows_word and is_in_word(letter)):
                    starts.append(text[index:])
        return Place(tuple(starts), is_in_word(text[-1]), unfinished)

    def _ends_phrase(self, place: Place, token: int) -> bool:
        text = self._spellings.read(place.unfinished, token)[0]
        ends = (
            end for end in range(1, len(text) + 1) if not (is_in_word(text[end - 1]) and is_in_word(text[end:][:1]))
        )
        return any(self._phrases.intersection(self._after(place, text[:end]).begun) for end in ends)

    def _allowed(self, place: Place) -> np.ndarray:
        only = self._vocabulary.only
        if place.unfinished:  # any other token leaves a broken letter, after which a word may begin
            finishers = self._spellings.finishers
            harmless = only(token for token in finishers if not self._ends_phrase(place, token))
            return self._whole[False] & ~only(finishers) | harmless
        barred = [token for start in place.begun for token in self._enders(start)]
        return self._whole[place.in_word] & ~only(barred) if barred else self._whole[place.in_word]

    def _tokens_that_end(self, start: str) -> list[int]:
        gaps = ("", " ") if start.endswith(" ") else ("",)
        return [
            token
            for ending in filter(None, self._endings[start])
            for gap in gaps
            for token, following in self._spellings.starting_with(gap + ending)
            if not (is_in_word(ending[-1]) and is_in_word(following))
        ]

    def _without_whole_phrases(self, in_word: bool) -> np.ndarray:
        return ~self._vocabulary.only(
            token
            for phrase in self._phrases
            for before, token, following in self._spellings.holding(phrase)
            if not (is_in_word(phrase[0]) and (is_in_word(before) if before else in_word))
            and not (is_in_word(phrase[-1]) and is_in_word(following))
        )
