"""The folder, detection and comparison nodes, and what another pack can use."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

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
    events, outcome = flow.follow(cancel_at=lambda live: live["node"] == node[0])
    done = len(list(folder.glob("*.txt")))
    assert outcome.cancelled and 0 < done < 24
    assert any("of 24" in event["data"].get("text", "") for event in events)
    flow.run()
    assert (flow.report(node)["skipped"], flow.report(node)["written"]) == (done, 24 - done)


def test_the_folder_node_stays_inside_its_roots(server, flow, vlm, tmp_path):
    outside = dataset(server, tmp_path / "private", 1)
    beside = dataset(server, server.home / "input_old", 1)
    (server.home / "input" / "link").symlink_to(outside)
    for root in ("input", "output"):
        dataset(server, server.home / root / "twice", 1)
    node = captioning(flow, vlm, "")
    refusals = dict.fromkeys([str(outside), "../input_old", str(beside), "link"], "extra_model_paths.yaml")
    for typed, words in {**refusals, " ": "Type the folder", "typo": "no folder", "twice": "could mean"}.items():
        flow.prompt[node[0]]["inputs"]["folder"] = typed
        assert words in flow.failure()[1]
    assert not [*outside.glob("*.txt"), *beside.glob("*.txt")]
    flow.prompt[node[0]]["inputs"]["folder"] = "output/twice"
    flow.run()
    assert (server.home / "output" / "twice" / "00.txt").exists()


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
