"""Tells an answer that is stuck, as in "red, red, red", and what to ask in its place."""

from dataclasses import replace

from ..limits import MAX_PRESENCE_PENALTY
from ..request import Request
from .vocabulary import Vocabulary

RETRY_PENALTY = 2.0  # the most that Qwen's guide advises against endless repetition
_CHECK_EVERY = 16  # tokens
_LONGEST_PERIOD = 96
_REPEATS = 5
_SPAN = 128  # tokens
_SPAN_WITHOUT_LETTERS = 384  # a page may well have a row of dots, or a table of zeros


def is_looping(tokens: list[int], vocabulary: Vocabulary) -> bool:
    if len(tokens) % _CHECK_EVERY or len(tokens) < _SPAN:
        return False
    for period in range(1, _LONGEST_PERIOD + 1):
        if tokens[-1] == tokens[-1 - period] and _repeats(tokens, period, max(_SPAN, _REPEATS * period)):
            has_letters = any(map(str.isalpha, vocabulary.text(tokens[-2 * period :])))
            return has_letters or _repeats(tokens, period, _SPAN_WITHOUT_LETTERS)
    return False


def _repeats(tokens: list[int], period: int, span: int) -> bool:
    return len(tokens) >= span and tokens[period - span :] == tokens[-span:-period]


def second_try(request: Request) -> Request:
    return replace(request, presence_penalty=min(request.presence_penalty + RETRY_PENALTY, MAX_PRESENCE_PENALTY))
