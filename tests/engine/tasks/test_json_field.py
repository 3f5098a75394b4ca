import re

import pytest

from fovea_vlm.engine.tasks.json_field import as_boolean, as_number, as_text, field, parsed
from fovea_vlm.errors import FoveaError

DOCUMENT = {"a": {"b": [1, {"c d": "猫"}]}, "x.y": 2, "": 3}


@pytest.mark.parametrize(
    ("path", "value"),
    [("a.b[0]", 1), (" a.b[-1].c d\n", "猫"), ('["x.y"]', 2), ('a["b"][ 0 ]', 1), ('[""]', 3), ("", DOCUMENT)],
)
def test_a_path_leads_to_its_value(path, value):
    assert field(DOCUMENT, path) == value


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("a.c", "There is no a.c: a has the keys b."),
        ("a.b[2]", "a.b is a list, from [0] to [1]"),
        ("a.b[0].z", "a.b[0] is 1."),
        ("a[0]", "has the keys"),
        ("a..b", "cannot be read from '..b' on"),
        ("a.b[x]", "cannot be read"),
    ],
)
def test_a_wrong_path_says_what_is_there(path, message):
    with pytest.raises(FoveaError, match=re.escape(message)):
        field(DOCUMENT, path)


@pytest.mark.parametrize(
    ("json", "typed"),
    [
        ("2.6", ("2.6", 2.6, True)),
        ('"12"', ("12", 12, True)),
        ('"0"', ("0", 0, False)),
        ("true", ("true", 1, True)),
        ('"No."', ("No.", None, False)),
        ('"cat"', ("cat", None, True)),
        ("null", ("", None, False)),
        ("NaN", ("NaN", None, True)),
        ('Here:\r\n```json\r\n["red", "猫"]\r\n```', ("red, 猫", 2, True)),
        ('\ufeff{"a": "```x```"}', ('{"a": "```x```"}', None, True)),
        ("[]", ("", 0, False)),
    ],
)
def test_a_value_in_each_type(json, typed):
    value = parsed(json)
    assert (as_text(value), as_number(value), as_boolean(value)) == typed


@pytest.mark.parametrize("answer", ["", '{"a": "cut', "[" * 100_000], ids=range(3))
def test_an_answer_that_is_no_json_names_the_cure(answer):
    with pytest.raises(FoveaError, match="json_schema"):
        parsed(answer)
