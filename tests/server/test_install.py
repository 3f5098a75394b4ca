"""Each way of installing, tried from outside the checkout, and hosts that are too old.

The new environments borrow the checks' packages, so that torch is not installed again.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from workbench.checkpoints import tiny_checkpoint
from workbench.comfyui import pinned_comfyui
from workbench.environment import overlay, pip, python_in
from workbench.hosting import Flow, add_model, start_server
from workbench.pack import ROOT, copy_pack
from workbench.parity import noise
from workbench.server import Server

pytestmark = [pytest.mark.server, pytest.mark.full, pytest.mark.xdist_group("install")]
NODES = {"FoveaLoadModel", "FoveaGenerate", "FoveaCaptionFolder", "FoveaDetect", "FoveaCompareBackends"}
PROGRAM = """
import sys, fovea_vlm
assert "torch" not in sys.modules and fovea_vlm.__file__.startswith(sys.prefix)
request = fovea_vlm.Request("What?", images=["image.png"], max_tokens=4, sampling="greedy")
(reply,) = fovea_vlm.load(sys.argv[1], device="cpu").generate([request])
assert isinstance(reply, fovea_vlm.Reply)
print(reply.text)
"""


def output(*command, cwd):
    return subprocess.check_output(command, cwd=cwd, encoding="utf-8", env={**os.environ, "PYTHONUTF8": "1"})


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it is now, committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in output("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-q", "-m", "Test"]):
        output("git", *command, cwd=folder)
    return folder


@pytest.fixture
def python(tmp_path):
    venv.create(tmp_path / "venv", symlinks=os.name != "nt")
    own = Path(sysconfig.get_path("purelib", "venv", {"base": str(tmp_path / "venv")}))
    (own / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python_in(tmp_path / "venv")


def install(python, *what):
    """The names of the packages that pip installed or replaced."""
    report = json.loads(pip(python, "install", "--quiet", "--report", "-", *what))
    return [each["metadata"]["name"] for each in report["install"]]


def test_a_clone_in_custom_nodes(tmp_path, repository, python):
    clone = tmp_path / "custom_nodes" / "ComfyUI Fovea v1.0 (é)"
    output("git", "clone", "-q", repository, clone, cwd=tmp_path)
    assert install(python, "-r", clone / "requirements.txt") == []
    add_model(tmp_path, "tiny", tiny_checkpoint("qwen3_vl"))
    with Server(tmp_path, "--cpu", python=python) as server:
        noise(96, 64).save(tmp_path / "input" / "image.png")
        server.wait_until_ready()
        flow = Flow(server)
        asked = flow.ask(flow.add("FoveaLoadModel", model="tiny"), images=flow.add("LoadImage", image="image.png"))
        flow.run()
    assert flow.shown(asked)[0] and flow.report(asked)["decoder"] == "fast"


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_pip_gives_the_command_and_the_api(tmp_path, repository, python, route):
    source = f"git+{repository.as_uri()}"
    if route == "wheel":
        pip(python, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        (source,) = tmp_path.glob("*.whl")
    assert install(python, source) == ["fovea-vlm"]
    noise(96, 64).save(tmp_path / "image.png")
    model = tiny_checkpoint("qwen3_vl")
    flags = ["--model", model, "--prompt", "What?", "--max-tokens", "4", "--sampling", "greedy", "--device", "cpu"]
    described = output(python.with_name("fovea"), "describe", "image.png", *flags, cwd=tmp_path)
    assert described.strip() and described == output(python, "-c", PROGRAM, model, cwd=tmp_path)


def test_without_triton_sageattention_and_bitsandbytes_every_node_is_there_and_int4_answers(tmp_path):
    absent = ["triton", "sageattention", "bitsandbytes", "accelerate"]
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    add_model(tmp_path, "tiny", tiny_checkpoint("qwen3_vl"))
    with start_server(tmp_path, "--cpu", PYTHONPATH=str(tmp_path / "site")) as server:
        server.wait_until_ready()
        assert server.ask("/object_info").keys() >= NODES
        flow = Flow(server)
        vlm = flow.add("FoveaLoadModel", model="tiny", precision="int4", attention="sage")
        asked = flow.ask(vlm, images=flow.add("NeighbourImages"))
        flow.run()
        assert not [name for name in server.ask("/neighbour/process")["modules"] if name.startswith("triton.")]
    report = flow.report(asked)
    assert flow.shown(asked)[0] and (report["precision"], report["decoder"]) == ("int4", "fast")
    assert any("sage attention cannot run" in note for note in report["notes"])


def refusal(server):
    server.wait_until_ready()
    known = server.ask("/object_info")
    assert known.keys() >= NODES
    flow = Flow(server)
    flow.add("FoveaCompareBackends", vlm=flow.add("FoveaLoadModel"), images=flow.add("EmptyImage"))
    message = server.outcome(server.queue(flow.prompt)).error["exception_message"]
    assert known["FoveaLoadModel"]["description"] == message.strip()
    return message


def test_with_an_old_transformers_the_nodes_say_what_to_upgrade(tmp_path):
    old = overlay(sys.executable, "too-old", ["transformers==4.57.1", "huggingface-hub==0.36.0", "tokenizers==0.22.1"])
    with start_server(tmp_path, "--cpu", PYTHONPATH=str(old)) as server:
        assert "needs transformers 5.17 or newer, and this is 4.57.1" in refusal(server)


def test_in_an_old_comfyui_the_nodes_say_what_to_upgrade(tmp_path):
    """The pinned copy, under an old number."""
    relabelled = shutil.copytree(pinned_comfyui(), tmp_path / "ComfyUI")
    (relabelled / "comfyui_version.py").write_text('__version__ = "0.3.40"\n')
    copy_pack(tmp_path / "custom_nodes" / "Fovea")
    with Server(tmp_path, "--cpu", comfyui=relabelled) as server:
        assert "needs ComfyUI 0.30.0 or newer, and this is 0.3.40" in refusal(server)
