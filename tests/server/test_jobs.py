"""The folder, detection and comparison nodes, and what another pack can use."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from workbench.comfyui import pinned_comfyui
from workbench.hosting import assert_custom_ops_work

pytestmark = [pytest.mark.server, pytest.mark.xdist_group("server")]


def dataset(server, folder, count):
    folder.mkdir(parents=True)
    for index in range(count):
        shutil.copy(server.home / "input" / "example.png", folder / f"{index:02}.png")
    return folder


def captioning(flow, vlm, folder, **inputs):
    node = flow.add("FoveaCaptionFolder", vlm=vlm, folder=folder, **{"max_tokens": 4, "sampling": "greedy", **inputs})
    flow.add("PreviewAny", source=node)
    return node


def test_a_folder_is_captioned_around_its_bad_and_finished_files(server, flow, vlm, second_drive):
    folder = dataset(server, second_drive / "sets" / "chats d'été", 5)
    (folder / "00.png").write_bytes(b"not an image")
    (folder / "01.txt").write_text("mine")
    from_explorer = '\u202a"' + str(folder).replace("/", "\\") + '"'
    node = captioning(flow, vlm, from_explorer, prefix="ohwx,", suffix="end")
    flow.run()
    report = flow.report(node)
    assert (report["written"], report["skipped"], [each["file"] for each in report["failed"]]) == (3, 1, ["00.png"])
    assert flow.shown(node) == ["3 written, 1 skipped, 1 failed"]
    assert any(warning.startswith("00.png: ") for warning in flow.shown(node, "warnings"))
    assert (folder / "01.txt").read_text() == "mine"
    caption = (folder / "02.txt").read_text(encoding="utf-8")
    assert caption.startswith("ohwx, ") and caption.endswith(" end")

    shutil.copy(folder / "02.png", folder / "new.PNG")
    flow.run()
    assert flow.report(node)["written"] == 1
    assert (folder / "new.txt").read_text(encoding="utf-8") == caption


def test_a_cancelled_folder_keeps_its_captions_and_resumes(server, flow, vlm):
    folder = dataset(server, server.home / "output" / "many", 24)
    node = captioning(flow, vlm, "many", batch_size=1, max_tokens=12)
    events, outcome = flow.follow(cancel_at=lambda live: live["node"] == node[0] and live["folder"]["latest"])
    done = len(list(folder.glob("*.txt")))
    assert outcome.cancelled and 0 < done < 24
    live = [event["data"] for event in events if event["type"] == "fovea.text" and event["data"]["node"] == node[0]]
    assert (live[0]["text"], live[-1]["text"]) == ("0 of 24", f"{done} of 24")
    assert any(each["text"].endswith(" left") for each in live)
    newest = live[-1]["folder"]["latest"][0]
    assert newest["text"] == (folder / newest["file"]).with_suffix(".txt").read_text("utf-8")
    flow.run()
    assert (flow.report(node)["skipped"], flow.report(node)["written"]) == (done, 24 - done)


def test_the_folder_node_stays_inside_its_roots(server, flow, vlm, tmp_path):
    outside = dataset(server, tmp_path / "private", 1)
    beside = dataset(server, server.home / "input_old", 1)
    (server.home / "input" / "link").symlink_to(outside)
    for root in ("input", "output"):
        dataset(server, server.home / root / "twice", 1)
    (server.home / "input" / "loop").symlink_to("loop")
    node = captioning(flow, vlm, "")
    refusals = dict.fromkeys([str(outside), "../input_old", str(beside), "link"], "extra_model_paths.yaml")
    refusals |= {"loop": "back at itself", "a\0": "invisible character"}
    for typed, words in {**refusals, " ": "Type the folder", "typo": "no folder", "twice": "could mean"}.items():
        flow.prompt[node[0]]["inputs"]["folder"] = typed
        assert words in flow.failure()[1]
    assert not [*outside.glob("*.txt"), *beside.glob("*.txt")]
    flow.prompt[node[0]]["inputs"]["folder"] = "output/twice"
    flow.run()
    assert (server.home / "output" / "twice" / "00.txt").exists()


def test_the_advice_for_another_drive_is_read_by_comfyui(server, flow, vlm, tmp_path):
    folder = tmp_path / "sets" / "#2"
    captioning(flow, vlm, f'"{folder}"')
    advice, line = flow.failure()[1].strip().splitlines()
    assert str(pinned_comfyui().resolve() / "extra_model_paths.yaml") in advice
    (tmp_path / "paths.yaml").write_text(line, "utf-8")
    read = "import folder_paths as f, sys, utils.extra_config as c; c.load_extra_path_config(sys.argv[1]); "
    command = [sys.executable, "-c", read + "print(f.get_folder_paths('datasets')[-1])", tmp_path / "paths.yaml"]
    assert subprocess.check_output(command, cwd=pinned_comfyui(), text=True).strip() == str(folder)


def test_the_presets_folder_is_there(server):
    assert (server.home / "user" / "fovea" / "presets").is_dir()


def test_the_folder_node_chooses_builds_on_and_lists_everything(server, flow, vlm, tmp_path):
    folder = dataset(server, server.home / "input" / "Mika", 8)
    for name in ("00.png", "01.png", "02.png", "03.png", "raw.CR2"):
        (folder / name).write_bytes(b"not an image")
    (folder / "more").mkdir()
    (folder / "04.caption").write_text("hat")
    (folder / "linked.png").symlink_to(shutil.copy(folder / "04.png", tmp_path))
    wording = flow.add("FoveaWording", start_with="{folder_name} in")
    choices = {"existing": "append", "extension": ".caption", "limit": 6, "export": "metadata.jsonl"}
    node = captioning(flow, vlm, "Mika", wording=wording, max_tokens=16, prefix="{file_name}", **choices)
    files, captions = (flow.add("PreviewAny", source=(node[0], output)) for output in (1, 2))
    flow.run()
    assert flow.shown(node) == ["2 written, 0 skipped, 5 failed"]
    warnings = "\n".join(flow.shown(node, "warnings"))
    listed = "00.png: ", "01.png: ", "02.png: ", "03.png: ", "linked.png is a link", ": more.", "1 .cr2", "later run: 2"
    assert not [words for words in listed if words not in warnings]
    assert flow.shown(files) == [str(folder / name) for name in ("04.png", "05.png")]
    texts = flow.shown(captions)
    assert texts[0].startswith("04 hat, Mika in") and texts[1].startswith("05 Mika in")
    assert [json.loads(line)["text"] for line in (folder / "metadata.jsonl").read_bytes().splitlines()] == texts
    assert flow.report(node)["backup"] == str(folder / ".fovea" / "history.jsonl")


def image_shown(server, flow, node):
    files = flow.shown(node, "images")
    return [np.asarray(Image.open(server.home / "temp" / file["filename"]).convert("RGB")) for file in files]


def test_boxes_wire_into_cores_nodes(server, flow, vlm):
    answers = ['[{"bbox_2d": [250, 500, 750, 1000], "label": "cat"}]', "[]"]
    images = flow.add("NeighbourImages", count=2, width=400, height=100)
    scripted = flow.add("NeighbourScript", vlm=vlm, answers=json.dumps(answers))
    boxes = flow.add("FoveaDetect", vlm=scripted, images=images, target="cat", max_tokens=4)
    listed = flow.add("PreviewAny", source=(boxes[0], 3))
    views = {
        "original": images,
        "mask": flow.add("MaskToImage", mask=(boxes[0], 1)),
        "preview": (boxes[0], 2),
        "drawn": flow.add("DrawBBoxes", image=images, bboxes=boxes),
        "crop": flow.add("CropByBBoxes", image=images, bboxes=boxes, output_width=200, output_height=64),
    }
    previews = {name: flow.add("PreviewImage", images=link) for name, link in views.items()}
    flow.run()
    seen = {name: image_shown(server, flow, node) for name, node in previews.items()}
    assert json.loads(flow.shown(listed)[0]) == [[{"x": 100, "y": 50, "width": 200, "height": 50, "label": "cat"}], []]
    assert flow.shown(boxes) == ["cat", "Nothing found"]
    assert seen["mask"][0][50:, 100:300].all() and np.count_nonzero(seen["mask"]) == 200 * 50 * 3
    for name in ("preview", "drawn"):
        changes = [
            np.abs(new.astype(int) - old).max(-1) > 1 for new, old in zip(seen[name], seen["original"], strict=True)
        ]
        assert changes[0][75, 100] and not changes[0][:, :90].any() and not changes[1].any()
    assert len(seen["crop"]) == 1
    assert (seen["crop"][0][-1, 100] == seen["original"][0][-1, 200]).all()


def test_backends_are_compared(server, flow, vlm):
    node = flow.add("FoveaCompareBackends", vlm=vlm, images=flow.add("NeighbourImages"))
    report, chart = flow.add("PreviewAny", source=(node[0], 1)), flow.add("PreviewImage", images=node)
    flow.run()
    results = json.loads(flow.shown(report)[0])["backends"]
    assert results["sdpa"]["error"] < 1e-3 and "Triton" in results["blackwell_fmha"]["not_run"]
    assert any("blackwell_fmha was not run" in warning for warning in flow.shown(node, "warnings"))
    assert image_shown(server, flow, chart)[0].std() > 10


def test_another_pack_calls_the_custom_ops(server):
    assert_custom_ops_work(server, "cpu")
