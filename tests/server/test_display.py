from fovea_vlm.engine.request import Reply
from fovea_vlm.nodes.display import answers_panel

REPORT = {"tokens_per_second": 0, "attention": {"vision": {}, "prefill": {}}, "notes": []}


def shown(*answers):
    return answers_panel([Reply(text, "", reason, 1, 0, 1, 0, 0) for text, reason in answers], [REPORT])


def test_an_empty_answer_gets_a_warning(caplog):
    assert shown(("A cat.", "stop"))["warnings"] == []
    (warning,) = shown(("", "stop"))["warnings"]
    assert warning.startswith("The answer was empty.") and warning in caplog.text


def test_the_one_truncated_answer_of_a_batch_is_named():
    panel = shown(("A cat.", "stop"), ("A d", "length"), ("A hen.", "stop"))
    assert panel["marks"] == ["", "truncated", ""] and panel["warnings"][0].startswith("Answer 2 of 3 was truncated")
