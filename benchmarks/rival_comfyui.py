"""Fovea's nodes and core's Generate Text, each in a ComfyUI server of its own, timed as whole queued runs."""

import asyncio
import json
import shutil
from abc import abstractmethod
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import Any

import aiohttp
import torch
from rival_engine import SAMPLING, Engine, Question, WrongAnswer, check_length, median_seconds
from rival_files import PROMPT, RELEASE, Workload

from workbench.hosting import Flow, start_server
from workbench.server import Server

NODE_FILES = [Path(__file__).with_name("rival_nodes.py")]
Node = tuple[str, int]


def boot(home: Path, workload: Workload) -> Server:
    """With ComfyUI's default settings. Its GGUF files need not exist yet."""
    links = {
        "LLM/checkpoint": workload.home / RELEASE,
        "LLM/gguf": workload.home / "gguf",
        "text_encoders/qwen3vl": workload.home / RELEASE,
    }
    for name, target in links.items():
        (home / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        (home / "models" / name).symlink_to(target, target_is_directory=True)
    for folder in ("page", "custom_nodes"):
        (home / folder).mkdir()
    (home / "page" / "index.html").touch()
    for file in NODE_FILES:
        shutil.copy(file, home / "custom_nodes")
    device = [] if torch.cuda.is_available() else ["--cpu"]
    return start_server(home, "--front-end-root", home / "page", *device, HF_HUB_OFFLINE="1")


class InComfyUI(Engine):
    def __init__(self, workload: Workload, server: Server) -> None:
        super().__init__(workload)
        server.wait_until_ready(180)
        self.server = server
        self._evicting = False
        self._last: Flow | None = None
        self.first_run: dict[str, float] = {}  # the seconds of each node

    @abstractmethod
    def _generate(self, flow: Flow, image: Node, question: Question) -> Node:
        """Add the loader and the node that answers, and give the node that shows the text."""

    def answer(self, question: Question) -> tuple[str, float]:
        flow = Flow(self.server)
        image = self._load(flow, question.image)
        text = self._generate(flow, flow.add("BenchmarkEvict", image=image) if self._evicting else image, question)
        if self._last:  # all cached: this waits out the garbage collection that ComfyUI does after a run
            self._run(self._last)
        self._shown, seconds = self._run(flow)
        self._last = flow
        return self._shown[text[0]]["text"][0], seconds

    def after_eviction(self, tokens: int) -> float:
        self._evicting = True
        try:
            return self.about_new_image(tokens)
        finally:
            self._evicting = False

    def turn(self) -> float:
        return median_seconds(lambda: self.after_eviction(self.workload.caption_tokens))

    def _load(self, flow: Flow, image: Path) -> Node:
        shutil.copy(image, self.server.home / "input")
        return flow.add("LoadImage", image=image.name)

    def _run(self, flow: Flow) -> tuple[dict[str, Any], float]:
        """What the nodes show, and the seconds. It listens as the page does, since polling would slow the run."""

        begun: list[tuple[str | None, float]] = []

        async def listen() -> tuple[str, float]:
            url = f"{self.server.url}/ws?clientId=workbench"
            async with aiohttp.ClientSession() as session, session.ws_connect(url) as socket:
                await socket.receive()  # the greeting, after which the server knows this client
                started = perf_counter()
                prompt_id = self.server.queue(flow.prompt)
                async for message in socket:
                    event = message.json() if message.type == aiohttp.WSMsgType.TEXT else {}
                    if event.get("type") == "executing" and event["data"].get("prompt_id") == prompt_id:
                        begun.append((event["data"]["node"], perf_counter()))
                        if event["data"]["node"] is None:
                            return prompt_id, perf_counter() - started
            raise RuntimeError(f"ComfyUI hung up:\n{self.server.log[-6000:]}")

        prompt_id, seconds = asyncio.run(asyncio.wait_for(listen(), 180))
        outcome = self.server.outcome(prompt_id)
        if error := outcome.error:
            raise RuntimeError(f"{error['node_type']}: {error['exception_message']}\n{''.join(error['traceback'])}")
        self.first_run = self.first_run or {
            f"{flow.prompt[node]['class_type']} {node}": stop - start
            for (node, start), (_, stop) in pairwise(begun)
            if node
        }
        return outcome.shown, seconds


class Core(InComfyUI):
    def prompt_tokens(self) -> int:
        flow, self._last = Flow(self.server), None
        image = self._load(flow, self.workload.images("single")[0])
        length = flow.add("BenchmarkPromptTokens", clip=self._clip(flow), image=image, prompt=PROMPT)
        shown = flow.add("PreviewAny", source=length)
        return int(self._run(flow)[0][shown[0]]["text"][0])

    def _clip(self, flow: Flow) -> Node:
        return flow.add("CLIPLoader", clip_name=str(Path("qwen3vl", "model.safetensors")), type="stable_diffusion")

    def _generate(self, flow: Flow, image: Node, question: Question) -> Node:
        sampling = {} if question.greedy else {f"sampling_mode.{name}": value for name, value in SAMPLING.items()}
        text = flow.add(
            "TextGenerate",
            clip=self._clip(flow),
            image=image,
            prompt=question.prompt,
            max_length=question.tokens,
            thinking=True,  # or core ends the prompt with an empty thought, which the model's template lacks
            sampling_mode="off" if question.greedy else "on",
            **sampling,
        )
        return flow.add("PreviewAny", source=text)


class Fovea(InComfyUI):
    def __init__(self, workload: Workload, server: Server, gguf: Path | None = None) -> None:
        super().__init__(workload, server)
        self._loader = {"model": f"gguf/{gguf.name}"} if gguf else {"model": "checkpoint", "precision": "bf16"}

    def report(self) -> dict[str, Any]:
        return dict(json.loads(self._shown[self._report[0]]["text"][0]))

    def prompt_tokens(self) -> int:
        return int(self.report()["replies"][0]["prompt_tokens"])

    def caption(self) -> float:
        seconds = super().caption()
        _check_fast(self.report())
        return seconds

    def folder(self, images: list[Path], tokens: int) -> float:
        folder = self.server.home / "input" / f"{images[0].stem}-{tokens}"
        folder.mkdir()
        for image in images:
            shutil.copy(image, folder)
        flow = Flow(self.server)
        settings = dict(folder=str(folder), prompt=PROMPT, max_tokens=tokens, sampling="custom", **SAMPLING)
        report = flow.add("PreviewAny", source=flow.add("FoveaCaptionFolder", vlm=self._vlm(flow), **settings))
        self._shown, seconds = self._run(flow)
        self._report, self._last = report, None
        _check_fast(self.report())
        for image in images:
            check_length((folder / f"{image.stem}.txt").read_text(encoding="utf-8"), tokens)
        return seconds

    def _vlm(self, flow: Flow) -> Node:
        # Random weights may repeat themselves, which drafts would turn into speed.
        return flow.add("FoveaLoadModel", speculation="off", **self._loader)

    def _generate(self, flow: Flow, image: Node, question: Question) -> Node:
        settings = dict(prompt=question.prompt, max_tokens=question.tokens, **SAMPLING)
        sampling = "greedy" if question.greedy else "custom"
        text = flow.add("FoveaGenerate", vlm=self._vlm(flow), images=image, sampling=sampling, **settings)
        self._report = flow.add("PreviewAny", source=(text[0], 2))
        return text


def _check_fast(report: dict[str, Any]) -> None:
    if (report["decoder"], report["graph"]) != ("fast", torch.cuda.is_available()):
        raise WrongAnswer(f"Fovea fell back: {report}")
