"""Answers under a JSON schema."""

import enum
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from fovea_vlm import Request, load
from fovea_vlm.engine.chat import grammar
from fovea_vlm.engine.chat.schema import schema_text
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import tiny_checkpoint

SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "dog", "猫"]}, "count": {"type": "integer", "minimum": 0, "maximum": 999}},
    "required": ["kind", "count"],
    "additionalProperties": False,
}
RICH = {
    "type": "array",
    "items": {"$ref": "#/$defs/entry"},
    "minItems": 1,
    "maxItems": 3,
    "$defs": {"entry": {"anyOf": [SCHEMA, {"type": "string", "maxLength": 12}, {"type": "null"}]}},
    "x-guidance": {"whitespace_flexible": True, "whitespace_pattern": "[ \\n]+"},
}


def wander(answer, seed):
    """Takes any token that is allowed, which is harder on a grammar than any model."""
    random = np.random.default_rng(seed)
    while not answer.finish_reason:
        mask = answer.allowed()
        assert (mask.dtype, mask.shape) == (np.int32, (32,))
        answer.push(int(random.choice(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")))))
    return answer


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_e2b", "smolvlm"])
@pytest.mark.parametrize("schema", [RICH, {"type": "integer", "minimum": 1, "maximum": 500}], ids=["rich", "integer"])
def test_whatever_is_allowed_validates(kit, name, schema):
    prompt = kit(name).build("Hi", json_schema=schema)
    for seed in range(30):
        answer = wander(kit(name).prompter.answer(prompt), seed)
        assert answer.finish_reason == "stop"
        jsonschema.validate(json.loads(answer.text), schema)
        assert "\n" not in answer.text


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_e2b"])
def test_the_schema_holds_after_the_reasoning(kit, name):
    prompt = kit(name).build("Hi", json_schema=SCHEMA, thinking="on", thinking_budget=200)
    answers = [wander(kit(name).prompter.answer(prompt), seed) for seed in range(20)]
    assert {bool(answer.notes) for answer in answers} == {True, False}  # ended by the budget, and by the model
    for answer in answers:
        jsonschema.validate(json.loads(answer.text), SCHEMA)
        assert answer.reasoning


def test_properties_without_a_type_mean_an_object(kit):
    tags = {"items": {"enum": ["a"]}, "maxItems": 2}
    schema = {"properties": {"tags": tags}, "required": ["tags"], "additionalProperties": False}
    prompt = kit("qwen2").build("Hi", json_schema=schema)
    for seed in range(20):
        assert isinstance(json.loads(wander(kit("qwen2").prompter.answer(prompt), seed).text)["tags"], list)
    assert "type" not in schema


def test_a_cut_document_is_flagged_and_one_that_just_fits_is_not(kit):
    whole = wander(kit("qwen2").answer("Hi", json_schema=SCHEMA), 0)
    for spare, reason in ((0, "stop"), (-1, "length")):
        answer = kit("qwen2").answer("Hi", json_schema=SCHEMA, max_tokens=len(whole.tokens) + spare)
        assert wander(answer, 0).finish_reason == reason


def test_a_grammar_that_gives_up_cuts_the_answer(kit):
    answer = kit("qwen2").answer("Hi", json_schema=SCHEMA)
    answer.push(*kit("qwen2").ids("x"))
    assert answer.finish_reason == "length"
    assert "json_schema" in answer.notes[0]


def test_the_model_reads_the_schema_unless_the_prompt_speaks_of_json(kit):
    model, saved = kit("qwen2"), "\ufeff" + json.dumps(SCHEMA, indent=2).replace("\n", "\r\n")
    assert json.dumps(SCHEMA, ensure_ascii=False) in model.shown(model.build("Count them.", json_schema=saved))
    assert "enum" not in model.shown(model.build("Count them, in JSON.", json_schema=saved))
    assert model.answer("Hi", json_schema=" \n").allowed() is None


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ('\n{"type": "object",\n "required": [kind]}', "line 3, column 15"),
        ({"properties": {"a": {"type": "string"}, "b": {"items": {"type": "int"}}}}, "at #/properties/b/items:"),
        ({"anyOf": [{"type": "null"}, {"type": "string", "pattern": "("}]}, "at #/anyOf/1:"),
        ({"properties": {"tags": {"type": "array", "contains": {}}}}, "at #/properties/tags:"),
        ({"properties": {"tags": "string"}}, "at #/properties/tags:"),
        ({"items": {"$ref": "#/$defs/absent"}}, "at #/items:"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "at #:"),
        ({"type": "array", "contains": {}, "x-guidance": {"lenient": True}}, "contains"),
        ({"caption": "a cat"}, "not an example"),
        ({"shop": "string", "items": []}, "not an example"),
        ("[1]", "not an example"),
        ("[" * 50_000, "cannot be used"),
        ({"const": {1}}, "cannot be used"),
        ('{"type": "object", "required": [kind]}', '"required": [ <here> kind]}'),
        (
            {"items": {"type": "object", "propertys": {}}},
            '"propertys" at #/items is no keyword. Did you mean "properties"?',
        ),
        ({"propertys": {"a": {}}}, 'Did you mean "properties"?'),
        ({"type": "string", "max_length": 3}, 'Did you mean "maxLength"?'),
        ({"$defs": {"a": {"type": "int"}}, "items": {"$ref": "#/$defs/a"}}, "at #/$defs/a:"),
        ({"items": {"oneOf": [{"type": "string"}, {"maxLength": 3}]}}, "at #/items:"),
        ({"name": "x", "schema": {"items": {"type": "int"}}}, '`{"type": "int"}`'),
    ],
    ids=range(20),
)
def test_a_bad_schema_is_refused_with_its_place(kit, schema, message):
    with pytest.raises(FoveaError, match=re.escape(message)):
        kit("qwen2").build("Hi", json_schema=schema)


def test_the_search_for_a_mistake_reads_the_schema_a_fixed_number_of_times(kit, monkeypatch):
    shared = {f"d{number}": {"type": "string", "description": "x" * 40} for number in range(150)}
    properties = {"bad": {"type": "int"}} | {name: {"$ref": f"#/$defs/{name}"} for name in shared}
    schema = {"properties": properties}
    for _ in range(20):
        schema = {"items": schema}
    schema["$defs"] = shared
    read, check = [], grammar._mistake
    monkeypatch.setattr(grammar, "_mistake", lambda part: read.append(len(json.dumps(part))) or check(part))
    with pytest.raises(FoveaError, match="/items/properties/bad:"):
        kit("qwen2").build("Hi", json_schema=schema)
    assert sum(read) < 3 * len(json.dumps(schema))


NAMED = {"name": "x", "strict": True, "schema": SCHEMA}
FORMAT = {"type": "json_schema", "json_schema": NAMED}


@pytest.mark.parametrize("wrapped", [NAMED, FORMAT, {"response_format": FORMAT}, {"type": "json_schema", **NAMED}])
def test_openais_wrappers_mean_the_schema_inside(wrapped):
    assert schema_text(wrapped) == schema_text(json.dumps(wrapped)) == schema_text(SCHEMA)


def test_a_property_may_be_named_like_a_wrapper_or_nearly_like_a_keyword():
    schema = {"type": "object", "properties": {"schema": SCHEMA, "propertys": {"const": {"tipe": 1}}}}
    assert json.loads(schema_text(schema)) == schema


def test_an_unknown_keyword_is_named(kit):
    (note,) = kit("qwen2").answer("Hi", json_schema={"type": "string", "descripton": "", "x-own": 1}).notes
    assert '"descripton" at #' in note and 'Did you mean "description"?' in note


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


@pytest.mark.parametrize(
    ("kind", "unenforced"),
    [
        (set[bool], "uniqueItems"),
        (frozenset[Colour], "uniqueItems"),
        (dict[Colour, bool], None),
        (dict[Literal["a", "b"], Colour], None),
        (dict[Literal["a"], bool], None),
        (pydantic.UUID4, None),
        (Path, 'format "path"'),
        (bytes, 'format "binary"'),
        (pydantic.SecretStr, 'format "password"'),
    ],
    ids=range(9),
)
def test_what_pydantic_writes_is_accepted(kit, kind, unenforced):
    model = pydantic.create_model("Model", __config__={"extra": "forbid"}, value=(kind, ...))
    prompt = kit("qwen2").build("Hi", json_schema=model.model_json_schema())
    answers = [wander(kit("qwen2").prompter.answer(prompt), seed) for seed in range(4)]
    whole = [model.model_validate_json(answer.text) for answer in answers if answer.finish_reason == "stop"]
    expected = f"The answer is not held to this of json_schema: {unenforced} at #/properties/value."
    assert whole and answers[0].notes == ([expected] if unenforced else [])


@pytest.mark.parametrize("decoder", ["auto", "stock"])
def test_a_random_model_gives_50_valid_documents_from_50_seeds(decoder):
    vlm = load(tiny_checkpoint("qwen3"), precision="fp32", device="cpu", decoder=decoder)
    request = Request("JSON", thinking="off", json_schema=SCHEMA, sampling="custom", temperature=2.0, top_p=1, top_k=0)
    replies = list(vlm.generate(replace(request, seed=seed) for seed in range(50)))
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert [reply.finish_reason for reply in replies] == ["stop"] * 50
    assert len({reply.text for reply in replies}) > 25
