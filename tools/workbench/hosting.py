"""For the tests: a server with the pack and a neighbouring pack, and workflows built in Python."""

import asyncio
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp

from .pack import ROOT, copy_pack
from .server import Outcome, Prompt, Server

PACK_FOLDER = "My-Fovea"  # any name must do


def start_server(home: Path, *arguments: Path | str, **variables: str) -> Server:
    copy_pack(home / "custom_nodes" / PACK_FOLDER)
    shutil.copy(ROOT / "tests" / "server" / "neighbour.py", home / "custom_nodes")
    # The allocator is left to ComfyUI, as it is for users.
    environment = {name: value for name, value in os.environ.items() if name != "PYTORCH_CUDA_ALLOC_CONF"}
    return Server(home, *arguments, environment=environment | variables)


def start_gpu_server(home: Path) -> Server:
    """With a blank page, since the frontend is too large to take to an offline machine."""
    page = home / "page"
    page.mkdir(parents=True)
    (page / "index.html").touch()
    return start_server(home, "--front-end-root", page, HF_HUB_OFFLINE="1")


def add_model(home: Path, name: str, checkpoint: Path) -> Path:
    return Path(shutil.copytree(checkpoint, home / "models" / "LLM" / name))


class Flow:
    """A workflow. A node is the link to its first output, and `(node[0], 2)` that to its third."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.prompt: Prompt = {}

    def add(self, kind: str, **inputs: Any) -> tuple[str, int]:
        """Widgets that are not given take their defaults."""
        required = self.server.ask(f"/object_info/{quote(kind)}")[kind]["input"]["required"]
        options = {name: spec[1] for name, spec in required.items() if len(spec) > 1}
        defaults = {name: spec["options"][0] for name, spec in options.items() if spec.get("options")}
        defaults |= {name: spec["default"] for name, spec in options.items() if "default" in spec}
        node = str(len(self.prompt) + 1)
        self.prompt[node] = {"class_type": kind, "inputs": defaults | inputs}
        return node, 0

    def ask(self, vlm: tuple[str, int], **inputs: Any) -> tuple[str, int]:
        """A short greedy Generate, whose report can be read."""
        node = self.add("FoveaGenerate", vlm=vlm, **{"max_tokens": 6, "sampling": "greedy", **inputs})
        self.add("PreviewAny", source=(node[0], 2))
        return node

    def run(self) -> Outcome:
        self._outcome = self.server.run(self.prompt)
        return self._outcome

    def failure(self) -> tuple[str, str]:
        """Run a workflow that must stop with one of Fovea's errors, and give its node's type and its message."""
        error = self.server.outcome(self.server.queue(self.prompt)).error
        assert error and error["exception_type"].endswith("FoveaError"), error
        return error["node_type"], error["exception_message"]

    def shown(self, node: tuple[str, int], key: str = "text") -> list[Any]:
        return self._outcome.shown[node[0]][key]

    def report(self, asked: tuple[str, int]) -> dict[str, Any]:
        return dict(json.loads(self.shown((str(int(asked[0]) + 1), 0))[0]))

    def follow(self, cancel_at: Callable[[dict[str, Any]], bool] | None = None) -> tuple[list[dict[str, Any]], Outcome]:
        """Run it as the page does, and give what the page is sent. `cancel_at` sees Fovea's live text."""
        events: list[dict[str, Any]] = []

        async def listen() -> str:
            waiting = cancel_at
            async with (
                aiohttp.ClientSession() as session,
                session.ws_connect(f"{self.server.url}/ws?clientId=follower") as socket,
            ):
                await socket.receive(timeout=60)  # the greeting: from here on nothing is missed
                prompt_id = self.server.queue(self.prompt, "follower")
                while True:
                    events.append(event := await socket.receive_json(timeout=600))
                    if waiting and event["type"] == "fovea.text" and waiting(event["data"]):
                        self.server.fetch("/interrupt", {})
                        waiting = None
                    if event["type"] in ("execution_success", "execution_error", "execution_interrupted"):
                        return prompt_id

        self._outcome = self.server.outcome(asyncio.run(listen()))
        return events, self._outcome


def freed(server: Server, *, forget: bool) -> dict[str, Any]:
    """The server's memory once it has offloaded its models, or dropped them and its cache too."""
    for _ in range(6):  # ComfyUI sleeps through a request that comes while it collects garbage
        server.fetch("/free", {"unload_models": True, "free_memory": forget})
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            memory = dict(server.ask("/neighbour/memory"))
            if not (memory["loaded"] or (forget and memory["alive"])):
                return memory
            time.sleep(0.3)
    raise AssertionError(f"Models were not let go: {memory}")


def assert_custom_ops_work(server: Server, device: str) -> None:
    flow = Flow(server)
    shown = flow.add("PreviewAny", source=flow.add("NeighbourKernels"))
    flow.run()
    findings = json.loads(flow.shown(shown)[0])
    assert findings["device"] == device and findings["rope_is_exact"], findings
    assert findings["attention_error"] < 0.005 and "fp16 or all in bf16" in findings["refusal"], findings
