"""Holds an answer to a JSON schema, with llguidance."""

import json
import re
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ...errors import FoveaError
from .schema import nearest_keyword, parts, referred_to, unknown_keywords, without_children
from .vocabulary import Vocabulary

# At most one space after a comma or a colon: given free whitespace, a model can spend all its tokens on it.
# A schema's own x-guidance cannot loosen these, or its answer might not validate.
_OPTIONS: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": False,
    "coerce_one_of": False,
}
_VERSIONED_UUID = re.compile(r"uuid([1-8])")  # pydantic's own formats
_MOST_NOTES = 5


class Grammar:
    """Follows one answer."""

    def __init__(self, matcher: Any, words: int, notes: list[str]) -> None:
        self._matcher = matcher
        self._words = words
        self.notes = notes

    def allowed(self) -> np.ndarray:
        from llguidance.numpy import fill_next_token_bitmask

        mask = np.empty((1, self._words), np.int32)
        fill_next_token_bitmask(self._matcher, mask)
        return mask[0]

    def admits(self, tokens: Sequence[int]) -> bool:
        return bool(self._matcher.validate_tokens(list(tokens)) == len(tokens))

    def push(self, token: int) -> bool:
        """Whether the document is complete, so that nothing may follow."""
        self._matcher.consume_token(token)
        return bool(self._matcher.is_stopped())

    @property
    def failure(self) -> str:
        """Why llguidance gave up, as it does at its limits of effort; "" while it has not."""
        return _first_line(self._matcher.get_error()) if self._matcher.is_error() else ""


class Grammars:
    """Compiles schemas for one model."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._compiled = lru_cache(4)(self._compile)

    def start(self, schema: str) -> Grammar:
        index = self._vocabulary.index("json_schema")
        with self._lock:
            matcher, notes = self._compiled(schema, index)
            return Grammar(matcher.deep_copy(), -(-index.vocab_size // 32), notes)

    def _compile(self, text: str, index: Any) -> tuple[Any, list[str]]:
        from llguidance import LLMatcher

        schema = json.loads(text)
        notes = [_ignored(path, key) for path, key in unknown_keywords(schema)]
        if loosened := list(_make_enforceable(schema)):
            more = f" and {len(loosened) - _MOST_NOTES} more" if len(loosened) > _MOST_NOTES else ""
            notes.insert(
                0, f"The answer is not held to this of json_schema: {', '.join(loosened[:_MOST_NOTES])}{more}."
            )
        if mistake := _mistake(schema):
            path, part = _place(schema, mistake)
            quoted = json.dumps(part, ensure_ascii=False)
            raise FoveaError(f"json_schema has a mistake at {path}: {mistake}: `{quoted[:120]}`.")
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_OPTIONS)
        return LLMatcher(index, grammar, log_level=0), notes[:_MOST_NOTES]


def _ignored(path: str, key: str) -> str:
    hint = f' Did you mean "{nearest}"?' if (nearest := nearest_keyword(key)) else ""
    return f'"{key}" at {path} of json_schema is no keyword, so it has no effect.{hint}'


def _make_enforceable(schema: dict[str, Any]) -> Iterator[str]:
    """Rewrite what pydantic writes and llguidance refuses. Yields each rule that had to be dropped."""
    for path, part in parts(schema):
        if not isinstance(part, dict):
            continue
        if part.pop("uniqueItems", False):
            yield f"uniqueItems at {path}"
        if (names := part.pop("propertyNames", None)) is not None and not _list_names(schema, part, names):
            yield f"propertyNames at {path}"
        if isinstance(form := part.get("format"), str) and not _knows_format(form):
            del part["format"]
            if uuid := _VERSIONED_UUID.fullmatch(form):
                part["pattern"] = "^H{8}-H{4}-VH{3}-[89ab]H{3}-H{12}$".replace("H", "[0-9a-f]").replace("V", uuid[1])
            else:
                yield f'format "{form}" at {path}'


def _list_names(root: dict[str, Any], part: dict[str, Any], names: Any) -> bool:
    """Turn a choice of keys into optional properties, if that is all the part says about its keys."""
    if not isinstance(names, dict) or part.keys() & {"properties", "patternProperties"}:
        return False
    names = referred_to(root, names.get("$ref")) or names
    keys = names.get("enum", [names.get("const")]) if isinstance(names, dict) else None
    if not isinstance(keys, list) or not all(isinstance(key, str | int) for key in keys):
        return False
    values = json.dumps(part.get("additionalProperties", True))
    if "propertyNames" in values:  # each level would multiply the copies
        return False
    part |= {"properties": {str(key): json.loads(values) for key in keys}, "additionalProperties": False}
    return True


@lru_cache(64)
def _knows_format(form: str) -> bool:
    return not _mistake({"type": "string", "format": form})


def _mistake(schema: Any) -> str:
    from llguidance import LLMatcher

    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_OPTIONS)
    except ValueError as error:
        return _first_line(str(error))
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return _first_line(messages[0]) if failed else ""


def _place(root: dict[str, Any], mistake: str) -> tuple[str, Any]:
    """llguidance seldom says where. The place is the innermost part whose own keywords have the same mistake."""
    for path, part in reversed(list(parts(root))):
        if not isinstance(part, dict):
            alone = {"allOf": [part]}
        elif "oneOf" in part and "oneOf" in mistake:  # whether its choices overlap depends on all of them
            alone = {key: root[key] for key in ("$defs", "definitions") if key in root} | part
        else:
            alone = without_children(part)
            if referred_to(root, part.get("$ref")) is not None:
                del alone["$ref"]
        if _mistake(alone) == mistake:
            return path, part
    return "#", root


def _first_line(message: str) -> str:
    return message.strip().splitlines()[0].rstrip(".:")
