"""The text of one file's question and caption: placeholders, line breaks, trigger words and the old caption."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..chat.presets import prompt_for
from ..limits import typed
from ..request import Request

_PLACEHOLDER = re.compile(r"\{(file_name|folder_name|old_caption)\}")
_TEXT_FIELDS = "prompt", "system_prompt", "instructions", "start_with", "banned_phrases"
_PUNCTUATION = ",.;:!?，。、；：！？"  # noqa: RUF001
_CLOSERS = "\"')]*”’」"  # noqa: RUF001


def filled(text: str, values: Mapping[str, str]) -> str:
    """In one pass, so that braces in a file's name or an old caption stay text."""
    return _PLACEHOLDER.sub(lambda found: values[found[1]], text)


def filled_request(template: Request, values: Mapping[str, str]) -> Request:
    texts: dict[str, Any] = {}
    for name in _TEXT_FIELDS:
        text = getattr(template, name)
        texts[name] = filled(text, values) if isinstance(text, str) else [filled(each, values) for each in text]
    return replace(template, **texts)


def uses_old_caption(template: Request, *more: str) -> bool:
    return any("{old_caption}" in str(text) for text in (*more, *(getattr(template, name) for name in _TEXT_FIELDS)))


def keeps_lines(line_breaks: str, template: Request) -> bool:
    """Trainers such as kohya's read only the first line, but in a transcript or in JSON the lines mean something."""
    if line_breaks != "auto":
        return line_breaks == "keep"
    schema = template.json_schema
    return bool(typed(schema) if isinstance(schema, str) else schema) or prompt_for("ocr", "", None) in template.prompt


def compose(answer: str, old: str, *, existing: str, prefix: str, suffix: str, keep_lines: bool) -> str:
    """`prefix` and `suffix` stand once, at the ends of the whole caption."""
    text, old = answer.strip(), typed(old) if existing in ("append", "prepend") else ""
    if not keep_lines and len(lines := text.splitlines()) > 1:
        text = _in_a_row(*(re.sub(r"^[-*•]\s+", "", line.strip()) for line in lines))
    if old:
        old = _without_ends(old, prefix.strip(), suffix.strip())
        parts = (old, text) if existing == "append" else (text, old.lstrip(", "))
        text = "\n".join(parts).strip() if keep_lines else _in_a_row(*parts)
    # A trigger word never runs into the caption, whether or not it was typed with a space.
    before = " " if prefix and not prefix[-1].isspace() and not (old and text.startswith(",")) else ""
    after = " " if suffix and not suffix[0].isspace() and suffix[0] not in _PUNCTUATION else ""
    return f"{prefix}{before}{text}{after}{suffix}".strip()


def _in_a_row(*parts: str) -> str:
    """Sentences follow one another after a space, and tags after a comma."""
    row = ""
    for part in filter(None, parts):
        ended = row.rstrip(_CLOSERS)[-1:] in _PUNCTUATION or row[-1] in "{[" or part[0] in "}]"
        row += ("" if not row or part[0] in _PUNCTUATION else " " if ended else ", ") + part
    return row


def _without_ends(old: str, prefix: str, suffix: str) -> str:
    if prefix and old.startswith(prefix) and not _within_word(old, len(prefix)):
        old = old[len(prefix) :].strip()
    if suffix and old.endswith(suffix) and not _within_word(old, len(old) - len(suffix)):
        old = old[: -len(suffix)].strip()
    return old


def _within_word(text: str, place: int) -> bool:
    return 0 < place < len(text) and text[place - 1 : place + 1].isalnum()
