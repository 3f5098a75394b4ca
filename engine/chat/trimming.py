"""Ends a truncated answer where its last whole sentence, line or tag does."""

import re

_CLOSERS = "[\"'\u201d\u2019\u00bb\u300d\u300f\uff09)\\]*_]*"
_NO_ABBREVIATION = "".join(rf"(?<!\b{short})" for short in ("Mr", "Mrs", "Ms", "Dr", "St", "vs", "[A-Z]", r"\w\.\w"))
_SENTENCE_END = re.compile(
    # Not the dot of a list's "2.", nor a last one after a digit, which may be half of "2.5".
    rf"(?:{_NO_ABBREVIATION}(?<!^\d)(?<!^\d\d)(?:(?<!\d)\.|\.(?!\Z))|[!?\u2026\u061f\u0964]){_CLOSERS}(?=\s|\Z)"
    rf"|[\u3002\uff01\uff1f]{_CLOSERS}|(?<![:\s])(?=[ \t]*\n)",
    re.MULTILINE,
)
_TAG_END = re.compile(r"(?<!\d),|,(?=\D)|[\uff0c\u3001]")


def trimmed(text: str) -> str:
    """Unchanged if not even one is whole."""
    if ends := [found.end() for found in _SENTENCE_END.finditer(text)]:
        return text[: ends[-1]]
    ends = [found.start() for found in _TAG_END.finditer(text)]
    return (text[: ends[-1]].rstrip() if ends else "") or text
