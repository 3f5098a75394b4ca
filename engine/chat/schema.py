"""Reads the JSON schema that a user gave, and refuses one that cannot be what they meant."""

import json
import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from ...errors import FoveaError
from ..limits import MAX_SCHEMA_CHARACTERS, typed

_SHAPES = {"type", "properties", "items", "prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_LIST_KEYWORD = re.compile(r"\$\w+|title|description|items|(min|max|additional)Items")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_RULES = {
    *(*_SHAPES, *_NAMED_SCHEMAS, *_NESTED_SCHEMAS),
    *("required", "propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
    *("minItems", "maxItems", "uniqueItems", "additionalItems", "contains", "minContains", "maxContains"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "not", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties", "dependencies"),
}
_REMARKS = {
    *("title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly", "id"),
    *("$schema", "$id", "$anchor", "$comment", "contentEncoding", "contentMediaType", "contentSchema"),
    *("discriminator", "propertyOrdering"),
}
_KEYWORDS = {keyword.lower(): keyword for keyword in sorted(_RULES | _REMARKS)}


def schema_text(schema: str | dict[str, Any]) -> str:
    """The schema on one line, or "" when there is none."""
    try:
        return _read(schema.removeprefix("\ufeff") if isinstance(schema, str) else json.dumps(schema))
    except json.JSONDecodeError as error:
        before, after = error.doc[: error.pos][-30:], error.doc[error.pos :][:30]
        quoted = " ".join(f"{before} <here> {after}".split())
        raise FoveaError(
            f"json_schema is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}: `{quoted}`. "
            "Give the schema with nothing round it."
        ) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise FoveaError(f"json_schema cannot be used: {error}.") from None


@lru_cache(4)  # the requests of a run share their schema
def _read(text: str) -> str:
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_SCHEMA_CHARACTERS:,}")
    if not typed(text):
        return ""
    schema = _unwrapped(json.loads(text))
    misspelt = [
        f'"{key}" at {path} is no keyword. Did you mean "{nearest}"?'
        for path, key in unknown_keywords(schema)
        if (nearest := nearest_keyword(key)) in _RULES
    ]
    if not _is_schema(schema):
        raise FoveaError(
            f"json_schema must be a JSON Schema, not an example of the answer. {' '.join([*misspelt[:1], 'For'])} "
            'instance: {"type": "object", "properties": {"caption": {"type": "string"}}, "required": ["caption"]}'
        )
    if misspelt:
        raise FoveaError(f"json_schema has a mistake: {misspelt[0]}")
    _state_types(schema)
    text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
    text.encode()
    return text


def _unwrapped(given: Any) -> Any:
    """The schema inside OpenAI's `response_format`, or inside any part of that."""
    if not isinstance(given, dict):
        return given
    if given == {"type": "json_object"}:
        return {"type": "object"}
    if given.get("type") == "json_schema" or not _SHAPES & given.keys():
        for key in ("response_format", "json_schema", "schema"):
            if isinstance(given.get(key), dict):
                return _unwrapped(given[key])
    return given


def unknown_keywords(schema: Any) -> Iterator[tuple[str, str]]:
    """Each one's place and name."""
    for path, part in parts(schema):
        for key in part if isinstance(part, dict) else ():
            if key not in _RULES and key not in _REMARKS and not key.startswith("x-"):
                yield path, key


@lru_cache(256)
def nearest_keyword(key: str) -> str | None:
    found = get_close_matches(key.lower().replace("_", ""), _KEYWORDS, 1, 0.75)
    return _KEYWORDS[found[0]] if found else None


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
    for step, child in children(schema):
        if step.startswith(("properties/", "items")):
            _state_types(child)


def parts(schema: Any) -> Iterator[tuple[str, Any]]:
    """A schema and all those inside it, each with its place, outer ones first. Changes to one are followed."""
    waiting = [("#", schema)]
    while waiting:
        path, part = waiting.pop()
        yield path, part
        waiting += reversed([(f"{path}/{step}", child) for step, child in children(part)])


def children(schema: Any) -> Iterator[tuple[str, Any]]:
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            yield from ((f"{key}/{name}", child) for name, child in value.items())
        elif key in _NESTED_SCHEMAS and isinstance(value, list):
            yield from ((f"{key}/{index}", child) for index, child in enumerate(value))
        elif key in _NESTED_SCHEMAS:
            yield key, value


def without_children(schema: dict[str, Any]) -> dict[str, Any]:
    """Its own keywords, with each schema inside it allowing anything."""

    def emptied(key: str, value: Any) -> Any:
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            return dict.fromkeys(value, True)
        if key in _NESTED_SCHEMAS:
            return [True] * len(value) if isinstance(value, list) else True
        return value

    return {key: emptied(key, value) for key, value in schema.items()}


def referred_to(root: Any, reference: object) -> Any:
    """What a `$ref` such as #/$defs/Colour names, or None."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step) if isinstance(root, dict) else None
    return root
