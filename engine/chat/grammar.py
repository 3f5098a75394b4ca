"""Holds an answer to a JSON schema, with llguidance."""

import json
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...errors import FoveaError
from ..limits import MAX_SCHEMA_CHARACTERS, typed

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
_SHAPES = {"type", "properties", "items", "prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_LIST_KEYWORD = re.compile(r"\$\w+|title|description|items|(min|max|additional)Items")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def schema_text(schema: str | dict[str, Any]) -> str:
    """The schema on one line, or "" when there is none."""
    try:
        text = typed(schema) if isinstance(schema, str) else json.dumps(schema)
        if len(text) > MAX_SCHEMA_CHARACTERS:
            raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_SCHEMA_CHARACTERS:,}")
        if not text:
            return ""
        parsed = json.loads(schema.removeprefix("\ufeff") if isinstance(schema, str) else text)
        is_schema = _is_schema(parsed)
        _state_types(parsed)
        text = json.dumps(parsed, ensure_ascii=False, allow_nan=False)
        text.encode()
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise FoveaError(
            f"json_schema is not valid JSON at {place}: {error.msg}. Give the schema with nothing round it."
        ) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise FoveaError(f"json_schema cannot be used: {error}.") from None
    if not is_schema:
        raise FoveaError(
            "json_schema must be a JSON Schema, not an example of the answer. For instance: "
            '{"type": "object", "properties": {"caption": {"type": "string"}}, "required": ["caption"]}'
        )
    return text


def _is_schema(parsed: Any) -> bool:
    if not isinstance(parsed, dict):
        return False
    shapes = _SHAPES & parsed.keys()
    if shapes == {"items"} and isinstance(parsed["items"], list):  # more often a receipt than a schema
        return all(map(_LIST_KEYWORD.fullmatch, parsed))
    return bool(shapes or not parsed)


def _state_types(schema: Any) -> None:
    """By the standard, `properties` without a `type` also allows 1.5 and null, which its author never means."""
    if not isinstance(schema, dict):
        return
    shapes = _SHAPES & schema.keys()
    if shapes == {"properties"}:
        schema["type"] = "object"
    elif shapes and shapes <= {"items", "prefixItems"}:
        schema["type"] = "array"
    for step, child in _children(schema):
        if step.startswith(("properties/", "items")):
            _state_types(child)


class Grammar:
    """Follows one answer."""

    def __init__(self, matcher: Any, words: int) -> None:
        self._matcher = matcher
        self._words = words

    def allowed(self) -> np.ndarray:
        from llguidance.numpy import fill_next_token_bitmask

        mask = np.empty((1, self._words), np.int32)
        fill_next_token_bitmask(self._matcher, mask)
        return mask[0]

    def push(self, token: int) -> bool:
        """Whether the document is complete, so that nothing may follow."""
        self._matcher.consume_token(token)
        return bool(self._matcher.is_stopped())

    @property
    def failure(self) -> str:
        """Why llguidance gave up, as it does at its limits of effort; "" while it has not."""
        return _first_line(self._matcher.get_error()) if self._matcher.is_error() else ""


class Grammars:
    """Compiles schemas for one model. Indexing its vocabulary takes a second, so the first schema does that."""

    def __init__(self, tokenizer: Any, logit_width: int, stops: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._logit_width = logit_width
        self._stops = list(stops)
        self._vocabulary: Any = None
        self._lock = threading.Lock()
        self._latest: tuple[str, Any] = ("", None)  # the requests of a run share their schema

    def start(self, schema: str) -> Grammar:
        with self._lock:
            if self._latest[0] != schema:
                self._latest = schema, self._compile(schema)
            return Grammar(self._latest[1].deep_copy(), -(-self._vocabulary.vocab_size // 32))

    def _compile(self, schema: str) -> Any:
        try:
            from llguidance import LLMatcher
            from llguidance.hf import from_tokenizer
        except ImportError as error:
            raise FoveaError("json_schema needs llguidance: pip install llguidance") from error
        parsed = json.loads(schema)
        if mistake := _mistake(schema):
            raise FoveaError(f"json_schema has a mistake at {_place(parsed, parsed, mistake, '#')}: {mistake}.")
        if self._vocabulary is None:
            width = max(self._logit_width, len(self._tokenizer))
            try:
                self._vocabulary = from_tokenizer(self._tokenizer, width, self._stops)
            except ValueError as error:
                raise FoveaError(f"json_schema does not work with this model's tokenizer: {error}") from error
        return LLMatcher(self._vocabulary, LLMatcher.grammar_from_json_schema(schema, overrides=_OPTIONS), log_level=0)


def _mistake(schema: str) -> str:
    from llguidance import LLMatcher

    try:
        grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_OPTIONS)
    except ValueError as error:
        return _first_line(str(error))
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return _first_line(messages[0]) if failed else ""


def _place(root: dict[str, Any], schema: Any, mistake: str, path: str) -> str:
    """llguidance seldom says where. The place is the innermost schema that has the same mistake on its own."""
    shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
    for step, child in _children(schema):
        if _mistake(json.dumps(shared | child if isinstance(child, dict) else {"allOf": [child]})) == mistake:
            return _place(root, child, mistake, f"{path}/{step}")
    return path


def _children(schema: Any) -> Iterator[tuple[str, Any]]:
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            yield from ((f"{key}/{name}", child) for name, child in value.items())
        elif key in _NESTED_SCHEMAS and isinstance(value, list):
            yield from ((f"{key}/{index}", child) for index, child in enumerate(value))
        elif key in _NESTED_SCHEMAS:
            yield key, value


def _first_line(message: str) -> str:
    return message.strip().splitlines()[0].rstrip(".:")
