"""Finds tokens by their text, whatever its capitals, spaces and quotation marks."""

import codecs
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import accumulate

from .vocabulary import Vocabulary

_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_NO_LETTER = "\ud800"
_SPACES = re.compile(r"\s+")
# Thai, Lao, Burmese, Khmer, Chinese, Japanese and Korean: here a word may begin or end at any letter.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u11ff\u1780-\u17ff\u2e80-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]")


def folded(text: str) -> str:
    return _SPACES.sub(" ", text).casefold().translate(_PLAIN_QUOTES)


@cache
def is_in_word(letter: str) -> bool:
    return bool(letter) and unicodedata.category(letter)[0] in "LMN" and not _UNSPACED.match(letter)


class Spellings:
    def __init__(self, vocabulary: Vocabulary, needed_by: str) -> None:
        index, added = vocabulary.index(needed_by), vocabulary.tokenizer.added_tokens_decoder
        known = len(vocabulary.tokenizer)
        self.bytes: list[bytes] = [
            vocabulary.piece(token).encode() if token in added or token >= known else index.decode_bytes([token])
            for token in range(vocabulary.logit_width)
        ]
        self.finishers = [token for token, spelling in enumerate(self.bytes) if b"\x80" <= spelling[:1] < b"\xc0"]
        decoded = [codecs.utf_8_decode(spelling, "replace", False) for spelling in self.bytes]
        texts = folded(_NO_LETTER.join(text for text, _ in decoded)).split(_NO_LETTER)  # in one go, which is faster
        self._alone = [(text, own[used:]) for text, own, (_, used) in zip(texts, self.bytes, decoded, strict=True)]
        self._tokens = sorted(range(len(texts)), key=texts.__getitem__)
        self._texts = [texts[token] for token in self._tokens]
        self._joined = "\n".join(self._texts)  # no folded text has a line break
        self._starts = [0, *accumulate(len(text) + 1 for text in self._texts)]

    def read(self, unfinished: bytes, token: int) -> tuple[str, bytes]:
        """A token's folded text after the first bytes of a letter, and those that it leaves to the next token."""
        if not unfinished:
            return self._alone[token]
        spelling = unfinished + self.bytes[token]
        text, used = codecs.utf_8_decode(spelling, "replace", False)
        return folded(text), spelling[used:]

    def starting_with(self, start: str) -> Iterator[tuple[int, str]]:
        """Each such token, and the letter that follows in it, if any."""
        for place in range(bisect_left(self._texts, start), len(self._texts)):
            if not self._texts[place].startswith(start):
                return
            yield self._tokens[place], self._texts[place][len(start) : len(start) + 1]

    def holding(self, part: str) -> Iterator[tuple[str, int, str]]:
        """Each token that holds `part`, between the letters on either side of it in that token, if any."""
        found = -1
        while (found := self._joined.find(part, found + 1)) >= 0:
            place = bisect_right(self._starts, found) - 1
            text, start = self._texts[place], found - self._starts[place]
            yield text[:start][-1:], self._tokens[place], text[start + len(part) :][:1]
