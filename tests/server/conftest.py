"""One real ComfyUI on the CPU, which all the tests of this folder share."""

import json
import shutil
from pathlib import Path

import pytest

from workbench.checkpoints import tiny_checkpoint
from workbench.hosting import Flow, add_model, start_server
from workbench.mock_hub import mock_hub
from workbench.text_encoders import add_encoder

# The example workflows then run unchanged.
STAND_INS = {
    "Qwen/Qwen3-VL-4B-Instruct": "qwen3_vl",
    "Qwen/Qwen3.5-4B": "qwen3_5",
    "google/gemma-4-E2B-it": "gemma4_e2b",
}


@pytest.fixture(scope="session")
def hub():
    with mock_hub() as hub:
        yield hub


@pytest.fixture(scope="session")
def second_drive(tmp_path_factory):
    """Named in extra_model_paths.yaml, with LLM/ and sets/ inside."""
    return tmp_path_factory.mktemp("second drive")


@pytest.fixture(scope="session")
def server(tmp_path_factory, second_drive, hub):
    home = tmp_path_factory.mktemp("comfyui")
    paths = home / "extra_model_paths.yaml"
    paths.write_text(json.dumps({"second": {"base_path": str(second_drive), "LLM": "LLM", "datasets": "sets"}}))
    arguments = ["--cpu", "--extra-model-paths-config", paths]
    with start_server(home, *arguments, HF_ENDPOINT=hub.url, HF_HOME=str(home / "hub")) as server:
        for name, family in STAND_INS.items():
            add_model(home, name, tiny_checkpoint(family))
        add_encoder(home, "qwen_3_4b.safetensors")
        add_media(home / "input")
        server.wait_until_ready()
        server.modules_at_start = server.ask("/neighbour/process")["modules"]
        yield server


@pytest.fixture
def flow(server):
    return Flow(server)


@pytest.fixture
def vlm(flow):
    """A tiny Qwen3-VL. Being node 1 of every workflow, it stays in ComfyUI's cache."""
    return flow.add("FoveaLoadModel")


def add_media(folder):
    import av
    import numpy as np
    import skimage.data
    from PIL import Image

    cat = Path(skimage.data.__path__[0], "chelsea.png")
    shutil.copy(cat, folder / "cat.png")
    Image.open(cat).resize((150, 100)).save(folder / "example.png")
    (folder / "dataset").mkdir()
    shutil.copy(folder / "example.png", folder / "dataset")
    with av.open(folder / "example.mp4", "w") as file:  # 3 seconds
        stream = file.add_stream("h264", rate=8, width=160, height=96)
        for index in range(24):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((96, 160, 3), index * 10, np.uint8))))
        file.mux(stream.encode())
    with av.open(folder / "example.wav", "w") as file:
        stream = file.add_stream("pcm_s16le", rate=44100, layout="mono")
        tone = av.AudioFrame.from_ndarray((np.sin(np.arange(44100)[None] / 16) * 9000).astype(np.int16), layout="mono")
        tone.sample_rate = 44100
        file.mux(stream.encode(tone))


@pytest.fixture(scope="session")
def smolvlm(server):
    from fovea_vlm.engine.hub.resolve import resolve

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    link = server.home / "models" / "LLM" / name
    link.parent.mkdir()
    link.symlink_to(resolve(name))
    return name
