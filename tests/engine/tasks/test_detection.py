import json
from random import Random

import numpy as np
import pytest
from PIL import Image

from fovea_vlm.engine.families.family import BoxConvention
from fovea_vlm.engine.request import Reply, Request
from fovea_vlm.engine.tasks import box_drawing
from fovea_vlm.engine.tasks import detection as boxes
from fovea_vlm.engine.tasks.box_drawing import mask, preview
from fovea_vlm.engine.tasks.detection import detect
from fovea_vlm.engine.vlm import load
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import tiny_checkpoint

WIDE = Image.new("RGB", (1600, 400), "grey")
BOX = {"x": 400, "y": 200, "width": 800, "height": 200, "label": "猫"}
QWEN = {"bbox_2d": [250, 500, 750, 1000], "label": "猫"}
GEMMA = {"box_2d": [500, 250, 1000, 750], "label": "猫"}


def tiny(family, **options):
    return load(tiny_checkpoint(family), device="cpu", precision="fp32", **options)


@pytest.fixture(scope="module")
def qwen():
    return tiny("qwen3_vl")


@pytest.fixture
def dictate(monkeypatch):
    """A random model sees nothing, so the schema is narrowed to the answer that a trained one would give."""
    return lambda *entries: monkeypatch.setattr(boxes, "_schema", lambda _: {"const": list(entries)})


def find(vlm, images=(WIDE,), max_tokens=200, target="cat {0}"):
    return detect(vlm, images, target, max_megapixels=0.05, max_tokens=max_tokens)


@pytest.mark.parametrize(
    ("family", "entry"),
    [
        *[(family, QWEN) for family in ("qwen2_vl", "qwen3_vl", "qwen3_5")],
        *[(family, GEMMA) for family in ("gemma3", "gemma4_e2b")],
        *[pytest.param(family, QWEN, marks=pytest.mark.full) for family in ("qwen3_vl_moe", "qwen3_5_moe")],
        *[pytest.param(family, GEMMA, marks=pytest.mark.full) for family in ("gemma4_12b", "gemma4_26b")],
    ],
)
def test_every_family_gives_the_same_pixels(dictate, family, entry):
    dictate(entry)
    found, report = find(tiny(family))
    assert found == [[BOX]]
    assert any("check" in note for note in report["notes"]) == (family in ("qwen2_vl", "gemma3"))


@pytest.mark.parametrize("decoder", ["auto", "stock"])
def test_qwen_2_5_speaks_in_the_pixels_that_it_was_given(dictate, decoder):
    vlm = tiny("qwen2_5_vl", decoder=decoder)
    prompt = vlm.prompter.build(Request("?", [WIDE], max_megapixels=0.05))
    height, width = (prompt.inputs["image_grid_thw"][0, 1:] * 14).tolist()
    assert width < 1000
    dictate({"bbox_2d": [width // 4, height // 2, width * 3 // 4, height + 50], "label": "猫"})
    assert find(vlm)[0] == [[BOX]]


def test_each_image_gets_its_own_pixels(qwen, dictate):
    dictate(QWEN)
    found, report = find(qwen, [WIDE, Image.new("RGB", (40, 80))])
    assert found == [[BOX], [{"x": 10, "y": 40, "width": 20, "height": 40, "label": "猫"}]]
    assert len(report["replies"]) == 2


def test_nothing_found_is_empty(qwen, dictate):
    dictate()
    assert find(qwen)[0] == [[]]
    assert not np.asarray(mask(WIDE.size, [])).any() and preview(WIDE, []).tobytes() == WIDE.tobytes()


def test_a_box_without_a_label_is_named_after_the_target(qwen, dictate):
    dictate(QWEN | {"label": " "})
    assert find(qwen, target=" cat ")[0] == [[BOX | {"label": "cat"}]]


@pytest.mark.parametrize("seed", range(20))
def test_any_answer_cut_anywhere_gives_its_whole_boxes_inside_the_image(seed):
    random = Random(seed)
    size, seen = ((random.randint(1, 4000), random.randint(1, 4000)) for _ in range(2))
    convention = BoxConvention("", "box", y_first=random.random() < 0.5, seen_pixels=random.random() < 0.5)
    extent = seen if convention.seen_pixels else (1000, 1000)
    entries, expected = [], []
    for number in range(5):
        xs, ys = ([random.randint(0, side + 50) for _ in range(2)] for side in extent)
        pairs = zip(ys, xs, strict=True) if convention.y_first else zip(xs, ys, strict=True)
        label = str(number) + "".join(random.choices('{}[]"\\,猫 ', k=6))
        entries.append(json.dumps({"box": [value for pair in pairs for value in pair], "label": label}))
        scaled = [
            np.minimum(np.sort(ends) / side, 1) * pixels
            for ends, side, pixels in zip((xs, ys), extent, size, strict=True)
        ]
        expected.append((label, np.concatenate(scaled)))
    text = f"[{', '.join(entries)}]"
    for cut in range(len(text) + 1):
        found = boxes.read_boxes(Reply(text[:cut], "", "length", 0, 0, 0, 0, 0, (seen,)), convention, size)
        assert len(found) == sum(entry in text[:cut] for entry in entries)
    for box, (label, edges) in zip(found, expected, strict=True):
        got = box["x"], box["x"] + box["width"], box["y"], box["y"] + box["height"]
        assert box["label"] == label and np.abs(got - edges).max() <= 0.501


def test_swapped_repeated_and_flat_boxes(qwen, dictate):
    dictate(QWEN | {"bbox_2d": [750, 1000, 250, 500]}, QWEN, QWEN | {"bbox_2d": [5, 5, 5, 9]})
    found, report = find(qwen)
    assert found == [[BOX]] and any("left out" in note for note in report["notes"])


def test_a_cut_answer_keeps_its_whole_boxes_and_is_flagged(qwen, dictate):
    dictate(QWEN | {"label": '{"}'}, {"bbox_2d": [1, 2, 300, 400], "label": "a {long} label " * 4})
    whole, report = find(qwen, max_tokens=400)
    assert len(whole[0]) == 2 and not any("truncated" in note for note in report["notes"])
    found, report = find(qwen, max_tokens=report["replies"][0]["tokens"] - 10)
    assert found == [[BOX | {"label": '{"}'}]] and any("truncated" in note for note in report["notes"])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma4_e2b"])
def test_the_schema_makes_even_a_random_model_give_boxes(family, monkeypatch):
    schema = boxes._schema
    monkeypatch.setattr(boxes, "_LONGEST_LABEL", 4)
    monkeypatch.setattr(boxes, "_schema", lambda convention: schema(convention) | {"minItems": 1, "maxItems": 1})
    [found], report = find(tiny(family))
    assert report["replies"][0]["finish_reason"] == "stop"
    assert len(found) + any("left out" in note for note in report["notes"]) == 1
    assert all(box["x"] + box["width"] <= 1600 and box["y"] + box["height"] <= 400 for box in found)


def test_refusals(qwen):
    with pytest.raises(FoveaError, match="no box convention"):
        find(tiny("smolvlm"))
    with pytest.raises(FoveaError, match="what to find"):
        find(qwen, target=" ")


def test_the_mask_is_the_union_of_the_boxes():
    expected = np.zeros((400, 1600), np.uint8)
    expected[200:400, 400:1200] = expected[100:201, 399:401] = 255
    assert np.array_equal(mask(WIDE.size, [BOX, BOX | {"x": 399, "y": 100, "width": 2, "height": 101}]), expected)


def drawn(label):
    return preview(WIDE, [BOX | {"label": label}]).tobytes()


def test_the_preview_outlines_and_labels_a_copy():
    shown = preview(WIDE, [BOX | {"label": "two\nlines"}])
    assert shown.getpixel((400, 300)) != shown.getpixel((800, 300)) == WIDE.getpixel((400, 300))
    assert len({drawn("cat"), drawn("dog"), drawn("")}) == 3


def test_other_scripts_are_written_in_a_system_font():
    if not any(box_drawing._font(name, 12) for name in box_drawing._FONTS):
        pytest.skip("no system font")
    assert len({drawn("кот"), drawn("лев"), drawn("été"), drawn("")}) == 4


def test_a_label_without_a_font_becomes_the_boxs_number(monkeypatch):
    monkeypatch.setattr(box_drawing, "_FONTS", ())
    assert drawn("猫") == drawn("#1") != drawn("cat")
