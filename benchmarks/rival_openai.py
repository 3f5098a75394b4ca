"""Servers on loopback that speak OpenAI's chat protocol, and llama.cpp's among them."""

import base64
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from rival_engine import SAMPLING, Engine, Question, check_length
from rival_files import Workload

from workbench.llama_server import llama_program, with_cuda_libraries

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_SLOT_TOKENS = 1536
_LLAMA_SETTINGS = [
    *("--n-gpu-layers", "999", "--fit", "off", "--flash-attn", "on", "--offline"),
    *("--batch-size", "4096", "--ubatch-size", "2048"),  # an image's tokens in one pass
    *("--cache-ram", "0"),  # or it copies each finished answer's KV cache to the host
]


class OpenAiServer(Engine):
    def __init__(self, workload: Workload, url: str) -> None:
        super().__init__(workload)
        self.url = url.rstrip("/").removesuffix("/v1")
        self.options: dict[str, Any] = {"model": self._ask("models")["data"][0]["id"]}

    def answer(self, question: Question) -> tuple[str, float]:
        started = time.perf_counter()
        image = {"url": f"data:image/jpeg;base64,{base64.b64encode(question.image.read_bytes()).decode()}"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question.prompt}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": question.tokens, "ignore_eos": True}
        reply = self._ask(
            "chat/completions", body | self.options | ({"temperature": 0} if question.greedy else SAMPLING)
        )
        self._usage = reply["usage"]
        return reply["choices"][0]["message"]["content"], time.perf_counter() - started

    def prompt_tokens(self) -> int:
        return int(self._usage["prompt_tokens"])

    def folder(self) -> float:
        """Every request is sent at once, so that the server never waits for one."""
        images, tokens = self.workload.images("folder"), self.workload.folder_tokens
        started = time.perf_counter()
        with ThreadPoolExecutor(len(images)) as pool:
            answers = list(pool.map(lambda image: self.answer(Question(image, tokens)), images))
        seconds = time.perf_counter() - started
        for text, _ in answers:
            check_length(text, tokens)
        return seconds

    def _ask(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/v1/{path}", data, {"Content-Type": "application/json"})
        try:
            with _DIRECT.open(request, timeout=180) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"{request.full_url}: {error.code} {error.read().decode()}") from None


@contextmanager
def llama_server(workload: Workload, kind: str, slots: int) -> Iterator[tuple[OpenAiServer, float]]:
    """llama-server with the GGUF file of this kind, and the seconds that it took to start."""
    program, (model, mmproj) = llama_program("llama-server"), workload.gguf(kind)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        *(program, "--model", model, "--mmproj", mmproj, "--host", "127.0.0.1", "--port", port, *_LLAMA_SETTINGS),
        *("--parallel", slots, "--ctx-size", slots * _SLOT_TOKENS, "--threads-http", slots + 16),
        *("--device", "CUDA0" if torch.cuda.is_available() else "none"),  # so a build for the CPU is refused
    ]
    with TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), env=with_cuda_libraries(), stdout=log, stderr=log)
        try:
            _wait_until_healthy(process, f"http://127.0.0.1:{port}/health")
            seconds = time.perf_counter() - started
            yield OpenAiServer(workload, f"http://127.0.0.1:{port}"), seconds
        except Exception as error:
            said = Path(log.name).read_text(encoding="utf-8", errors="replace")[-3000:]
            raise RuntimeError(f"{error}\nllama-server's log ends:\n{said}") from error
        finally:
            process.kill()
            process.wait()


def _wait_until_healthy(process: subprocess.Popen[bytes], url: str) -> None:
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), _DIRECT.open(url, timeout=5):
            return
        time.sleep(0.02)
    raise RuntimeError("llama-server did not start.")
