"""One value out of a JSON answer. Imports nothing heavy."""

import json
import re
from typing import Any

from ...errors import FoveaError
from ..limits import typed

_FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)
_STEP = re.compile(r'\[\s*(?P<index>-?\d{1,9})\s*\]|\["(?P<quoted>[^"]*)"\]|(?:^|\.)(?P<name>[^.\[\]]+)')


def parsed(answer: str) -> Any:
    """Asked for JSON without a schema, models often put it in a Markdown fence."""
    text = typed(answer)
    if not text.startswith(("{", "[", '"')) and (fenced := _FENCED.search(text)):
        text = fenced[1].strip()
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FoveaError(
            f"`json` is not valid JSON ({error}): {text[:80]!r}. "
            "Give Generate a json_schema, and enough max_tokens to finish its answer."
        ) from None


def field(document: Any, path: str) -> Any:
    """`path` is such as a.b[0], and empty for the whole document."""
    path, end, value = typed(path), 0, document
    while end < len(path):
        if not (step := _STEP.match(path, end)):
            raise FoveaError(f'The path {path} cannot be read from {path[end:]!r} on. Write it as a.b[0] or ["a.b"].')
        key = int(step["index"]) if step["index"] else step["name"] or step["quoted"]
        if not _holds(value, key):
            raise FoveaError(f"There is no {path[: step.end()]}: {path[:end] or 'the JSON'} {_contents(value)}.")
        value, end = value[key], step.end()
    return value


def _holds(value: Any, key: int | str) -> bool:
    if isinstance(key, int):
        return isinstance(value, list) and -len(value) <= key < len(value)
    return isinstance(value, dict) and key in value


def _contents(value: Any) -> str:
    if isinstance(value, dict):
        return f"has the keys {', '.join(map(str, list(value)[:20]))}" if value else "is empty"
    if isinstance(value, list):
        return f"is a list, from [0] to [{len(value) - 1}]" if value else "is an empty list"
    return f"is {json.dumps(value, ensure_ascii=False)[:80]}"


def as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)  # tags, ready for a text encoder
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def as_number(value: Any) -> int | float | None:
    """A list counts its items. None where there is no number."""
    if isinstance(value, list):
        return len(value)
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None
    return value + 0 if isinstance(value, int | float) and abs(value) < 1e308 else None


def as_boolean(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().rstrip(".").lower() not in ("", "false", "no", "none", "null") and as_number(value) != 0
    return bool(value)
