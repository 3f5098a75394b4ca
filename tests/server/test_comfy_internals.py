"""What Fovea takes from ComfyUI outside comfy_api: where it may be imported, and that the real server still has it."""

import ast
import json
import shutil
from pathlib import Path

import pytest

from workbench.comfyui import pinned_comfyui
from workbench.hosting import PACK_FOLDER, Flow
from workbench.pack import ROOT, copy_pack
from workbench.server import Server


def packages_imported_by(file):
    nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


@pytest.mark.server
@pytest.mark.xdist_group("server")
def test_only_one_file_imports_comfyuis_internals():
    internals = {entry.stem for entry in pinned_comfyui().iterdir()} - {"comfy_api"}
    taken = {file.name: found for file in ROOT.glob("nodes/*.py") if (found := packages_imported_by(file) & internals)}
    assert taken == {"comfy_internals.py": {"comfy", "folder_paths", "server"}, "versions.py": {"comfyui_version"}}


@pytest.mark.server
@pytest.mark.xdist_group("server")
def test_the_internals_work_in_the_real_server(tmp_path):
    copy_pack(tmp_path / "custom_nodes" / PACK_FOLDER)
    shutil.copy(Path(__file__).with_name("internals_probe.py"), tmp_path / "custom_nodes")
    with Server(tmp_path, "--cpu", "--reserve-vram", "2") as server:
        server.wait_until_ready()
        flow = Flow(server)
        shown = flow.add("PreviewAny", source=flow.add("InternalsProbe"))
        events, outcome = flow.follow()
    assert not outcome.error
    assert json.loads(flow.shown(shown)[0]) == {
        "model_roots": [str(tmp_path / "models" / "LLM")],
        "preset_folder": str(tmp_path / "user" / "fovea" / "presets"),
        "dataset_roots": [str(tmp_path / "input"), str(tmp_path / "output")],
        "device": "cpu",
        "loaded_bytes": 1000,
        "dynamic": False,
        "moves": ["to_device", "offload"],
        "cancelled": True,
        "reserved_bytes": 2 * 2**30,
        "graphs": [True, False],
    }

    def steps(kind):
        return [event["data"] for event in events if event["type"] == kind]

    # Why ProgressBar stays: comfy_api's set_progress, given 5 of 7, is missing from the "progress" events.
    assert [(step["value"], step["max"]) for step in steps("progress")] == [(1, 3)]
    assert any(state["nodes"].get("1", {}).get("max") == 7 for state in steps("progress_state"))
    assert steps("fovea.text") == [{"prompt_id": steps("progress")[0]["prompt_id"], "node": "1", "text": "live"}]
