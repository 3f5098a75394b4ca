"""Fovea Wording, Enhance Prompt and JSON Field, on tiny random models."""

import json

import pytest

pytestmark = [pytest.mark.server, pytest.mark.xdist_group("server")]


def test_json_fields_drive_a_switch_and_the_unused_branch_never_runs(flow, vlm):
    answer = flow.ask(vlm, prompt="Say.", max_tokens=80, json_schema='{"const": {"a": [{"n": 2.6}], "long": "No"}}')
    number, long = (flow.add("FoveaJsonField", json=answer, path=path) for path in ("a[0].n", "long"))
    shown = [flow.add("PreviewAny", source=(number[0], output)) for output in range(4)]
    unused = flow.add("FoveaEnhancePrompt", vlm=vlm, prompt="")  # which would be an error
    chosen = flow.add("ComfySwitchNode", switch=(long[0], 3), on_true=unused, on_false=long)
    shown.append(flow.add("PreviewAny", source=chosen))
    flow.run()
    assert [flow.shown(node)[0] for node in shown] == ["2.6", "3", "2.6", "True", "No"]


@pytest.mark.full
def test_enhance_prompt_gives_variations_of_one_prompt_about_all_its_images(flow, vlm):
    images, wording = flow.add("NeighbourImages", count=2), flow.add("FoveaWording", start_with="Make")
    node = flow.add(
        "FoveaEnhancePrompt", vlm=vlm, images=images, wording=wording, prompt="red", target="FLUX.2", count=2
    )
    texts, report = (flow.add("PreviewAny", source=(node[0], output)) for output in (0, 1))
    flow.run()
    first, second = flow.shown(texts)
    assert first != second and first.startswith("Make") and second.startswith("Make")
    found = json.loads(flow.shown(report)[0])
    assert found["batch_size"] == 2 and [reply["frames"] for reply in found["replies"]] == [2, 2]


def test_wording_reaches_generate(flow, vlm):
    start = flow.ask(vlm, prompt="Say.", wording=flow.add("FoveaWording", start_with="It is. A "), max_tokens=20)
    flow.run()
    (text,) = flow.shown(start)
    assert text.startswith("It is. A ")
    word = next(word for word in text.split()[3:] if word.isascii() and word.isalpha())
    banned, trimmed, instructed = (
        flow.ask(vlm, prompt="Say.", wording=flow.add("FoveaWording", start_with="It is. A ", **more), max_tokens=20)
        for more in ({"banned_phrases": f"other\n{word.upper()}"}, {"trim": True}, {"instructions": "Be brief."})
    )
    flow.run()
    assert word not in flow.shown(banned)[0].split()[3:]
    assert text.startswith(flow.shown(trimmed)[0]) and flow.shown(trimmed)[0] != text
    plain, longer = (flow.report(node)["replies"][0]["prompt_tokens"] for node in (start, instructed))
    assert longer > plain
