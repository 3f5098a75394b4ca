"""The whole rivals group on the CPU: a narrow model, the real ComfyUI and conda-forge's llama.cpp."""

import json
import os
import socket
from pathlib import Path
from statistics import median

import pytest
import rival_comfyui
import rival_engine
import rivals_group
from rival_files import RELEASE, Workload
from run import record

from workbench.checkpoints.architectures import RELEASES
from workbench.checkpoints.shrink import smaller
from workbench.gguf_files import run_program
from workbench.pack import WORK

pytestmark = [pytest.mark.full, pytest.mark.server]
SINGLE = "first_token", "second_question", "caption"


def test_every_engine_is_checked_and_timed_though_one_is_down(tmp_path, monkeypatch):
    run_program("llama-server", "--version")  # installs it
    monkeypatch.setenv("PATH", str(next(WORK.glob("llama.cpp-*/bin"))), prepend=os.pathsep)
    monkeypatch.setattr(
        rival_comfyui, "NODE_FILES", [*rival_comfyui.NODE_FILES, Path(__file__).with_name("narrow_core.py")]
    )
    monkeypatch.setattr(rival_engine, "RUNS", 2)
    config = smaller(RELEASES[RELEASE], encoder_heads=4)
    workload = Workload(tmp_path / "files", config, side=256, caption_tokens=4, folder_images=2, folder_tokens=3)
    file = tmp_path / "results.json"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        servers = {"down": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        record("rivals", lambda: rivals_group.run(servers, [2], workload), {"failed": [], "raw": {}}, file)

    results = json.loads(file.read_text())
    raw = results["raw"]["rivals"]
    assert results["failed"] == ["rivals: down"], {name: each.get("errors") for name, each in raw.items()}
    works = {
        "core": (*SINGLE, "cold_start", "turn"),
        "llama_cpp": (*SINGLE, "cold_start", "folder"),
        "llama_cpp_q4_k_m": SINGLE,
    }
    expected = {f"{work}_vs_{rival}" for rival in works for work in works[rival]} | {"caption_vs_llama_cpp_16_bits"}
    assert results.keys() - {"failed", "raw"} == expected
    assert results["turn_vs_core"] == raw["core"]["turn"] / raw["fovea"]["turn"]
    assert raw["fovea"]["caption"] == median(raw["fovea"]["caption_runs"])
    assert raw["fovea_q4_k_m"]["caption_report"]["precision"] == "Q4_K_M"
    for name, loader in (("fovea", "FoveaLoadModel"), ("core", "CLIPLoader")):
        runs = raw[name]["first_runs"]
        assert len(runs) == 2 and raw[name]["cold_start"] == sum(run["seconds"] for run in runs) / 2
        for run in runs:
            assert any(node.startswith(loader) for node in run["nodes"])  # only a server's first run executes it
            assert sum(run["nodes"].values()) <= run["seconds"]
