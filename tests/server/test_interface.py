"""The public interface is frozen in frozen/interface.json. It may grow at its ends; nothing in it may change."""

import argparse
import inspect
import json
import re
from pathlib import Path

import pytest

import fovea_vlm
from fovea_vlm.cli_flags import parser
from fovea_vlm.engine.hub.catalogue import CATALOGUE
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.nodes.versions import notice_nodes
from workbench.hosting import PACK_FOLDER
from workbench.pack import ROOT

pytestmark = [pytest.mark.server, pytest.mark.xdist_group("server")]
FROZEN = json.loads((Path(__file__).with_name("frozen") / "interface.json").read_bytes())


@pytest.fixture(scope="module")
def nodes(server):
    return {name: info for name, info in server.ask("/object_info").items() if info["category"] == "Fovea"}


def inputs_of(info):
    return {
        name: (group, *info["input"][group][name])
        for group in ("required", "optional")
        for name in info["input_order"].get(group, ())
    }


def test_nodes_keep_their_inputs_order_values_and_outputs(nodes):
    assert nodes.keys() >= FROZEN["nodes"].keys()
    for name, frozen in FROZEN["nodes"].items():
        info, inputs = nodes[name], inputs_of(nodes[name])
        for group in ("required", "optional"):
            assert info["input_order"].get(group, [])[: len(frozen[group])] == list(frozen[group])
            for key, (kind, *default) in frozen[group].items():
                _, now, options = inputs[key]
                assert now == kind
                if default:
                    assert options.get("default", options.get("options", [None])[0]) == default[0], key
                if kind == "COMBO":
                    assert set(FROZEN["values"][key]) <= set(options["options"]), key
        # A new required input would refuse the prompts that API users have saved.
        assert info["input_order"]["required"] == list(frozen["required"])
        outputs = zip(info["output_name"], info["output"], info["output_is_list"], strict=True)
        assert [list(output) for output in outputs][: len(frozen["outputs"])] == frozen["outputs"]


def test_reports_keep_their_keys(flow, vlm):
    asked = flow.ask(vlm, prompt="Hello")
    folder = flow.add("FoveaCaptionFolder", vlm=vlm, folder="dataset", max_tokens=2)
    flow.add("PreviewAny", source=folder)
    flow.run()
    report, keys = flow.report(asked), FROZEN["report"]
    assert {*keys["all"], "replies"} <= report.keys()
    assert {*keys["all"], *keys["folder"]} <= flow.report(folder).keys()
    for part in ("attention", "seconds", "speculation"):
        assert set(keys[part]) <= report[part].keys()
    assert set(keys["replies"]) <= report["replies"][0].keys()


def test_python_keeps_its_names():
    for name, frozen in FROZEN["python"].items():
        exported = Vlm.generate if name == "Vlm.generate" else getattr(fovea_vlm, name)
        assert list(inspect.signature(exported).parameters)[: len(frozen)] == frozen, name


def test_the_command_keeps_its_flags():
    (commands,) = (action.choices for action in parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, flags in FROZEN["flags"].items():
        assert set(flags.split()) <= commands[command]._option_string_actions.keys()


def test_everything_has_a_tooltip_and_is_in_the_help_and_the_manual(server, nodes):
    manual = "".join((ROOT / "docs" / f"{page}.md").read_text("utf-8") for page in ("nodes", "models", "datasets"))
    for name, info in nodes.items():
        inputs = inputs_of(info)
        assert info["description"] and all(info["output_tooltips"])
        assert all(options["tooltip"] for _, _, options in inputs.values())
        assert server.fetch(f"/extensions/{PACK_FOLDER}/docs/{name}.md").startswith(
            b"# " + info["display_name"].encode()
        )
        assert not [word for word in (name, *inputs, *info["output_name"]) if f"`{word}`" not in manual]


def test_the_loaders_help_has_the_size_of_every_release():
    page = (ROOT / "web" / "docs" / "FoveaLoadModel.md").read_text(encoding="utf-8")
    sizes = {name: float(size) for name, size in re.findall(r"^\| (\S+/\S+) \| ([\d.]+) \|", page, re.MULTILINE)}
    assert sizes == {release.hub_id: release.gigabytes for release in CATALOGUE}


def test_the_notices_for_an_old_comfyui_match_the_nodes(nodes):
    outputs = {name: list(notice.RETURN_TYPES) for name, notice in notice_nodes("").items()}
    assert outputs == {name: info["output"] for name, info in nodes.items()}
