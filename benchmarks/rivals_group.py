"""Against ComfyUI core's Generate Text, llama.cpp's server and any OpenAI-style server, on the same files.

What is not timed runs side by side, at the start. Then one engine is timed at a time, the shortest work first.
"""

import gc
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import rival_engine
import torch
from rival_comfyui import Core, Fovea, boot
from rival_engine import Engine
from rival_files import Workload
from rival_openai import OpenAiServer, llama_server

from workbench.llama_server import llama_program
from workbench.server import Server

Figures = Iterator[tuple[str, Any]]  # a time is in seconds
_AT_Q4 = "_q4_k_m"


def run(servers: Mapping[str, str], slots: Sequence[int], workload: Workload | None = None) -> Iterator[dict[str, Any]]:
    """All results so far, after each new figure. `servers` are further rivals' URLs, by name."""
    workload = workload or Workload()
    gc.collect()
    torch.cuda.empty_cache()
    raw: dict[str, dict[str, Any]] = defaultdict(dict)
    failed: list[str] = []
    with ExitStack() as stack:
        homes = Path(stack.enter_context(TemporaryDirectory()))
        workload.checkpoint()  # before ComfyUI lists its text encoders, which it does once
        newcomers = ["fovea", "core"] * rival_engine.RUNS  # in turns, each in a server of its own
        warm, q4, core, *cold = (stack.enter_context(boot(homes / str(n), workload)) for n in range(3 + len(newcomers)))
        with ThreadPoolExecutor() as pool:
            ours = pool.submit(_warmed_up, workload, warm)
            ours_q4 = pool.submit(_warmed_up_q4, workload, q4)
            for server in (core, *cold):
                pool.submit(server.wait_until_ready, 180)
        steps: list[tuple[str, Callable[[], Figures]]] = [
            ("fovea", partial(_fovea, ours, warm)),
            (f"fovea{_AT_Q4}", partial(_fovea_q4, ours_q4, q4)),
            *(
                (name, partial(_first_run, name, workload, server, raw[name]))
                for name, server in zip(newcomers, cold, strict=True)
            ),
            ("core", partial(_core, workload, core)),
            ("llama_cpp", partial(_llama_cpp, workload, "F16")),
            (f"llama_cpp{_AT_Q4}", partial(_llama_cpp, workload, "Q4_K_M")),
            *((name, partial(further_rival, workload, url)) for name, url in servers.items()),
            *(("llama_cpp", partial(_llama_cpp_folder, workload, count)) for count in slots),
        ]
        for name, step in steps:
            try:
                for key, value in step():
                    raw[name][key] = value
                    if isinstance(value, float):
                        print(f"  {name}, {key}: {value:.3f} s", flush=True)
                    yield {**ratios(raw), "failed": list(failed), "raw": raw}
            except Exception as error:
                traceback.print_exc()
                raw[name].setdefault("errors", []).append(str(error))
                failed.append(f"rivals: {name}")
                yield {**ratios(raw), "failed": list(failed), "raw": raw}


def ratios(raw: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """Each rival's time over Fovea's, for the work that both have done. A rival's best settings count."""
    found = {}
    for name in (name for name in raw if not name.startswith("fovea")):
        ours = raw.get(f"fovea{_AT_Q4}" if name.endswith(_AT_Q4) else "fovea", {})
        for work in ("cold_start", "first_token", "second_question", "caption", "turn", "folder"):
            theirs = [seconds for key, seconds in raw[name].items() if key.partition(" ")[0] == work]
            if theirs and work in ours:
                found[f"{work}_vs_{name}"] = min(theirs) / ours[work]
    if "caption_vs_llama_cpp" in found:
        found["caption_vs_llama_cpp_16_bits"] = found.pop("caption_vs_llama_cpp")
        if q4 := found.get(f"caption_vs_llama_cpp{_AT_Q4}"):
            found["caption_vs_llama_cpp"] = min(found["caption_vs_llama_cpp_16_bits"], q4)
    return found


def _warmed_up(workload: Workload, server: Server) -> Fovea:
    """Every kernel is compiled, and the first eviction is over."""
    fovea = Fovea(workload, server)
    fovea.check()
    fovea.folder(workload.images("warm-up"), workload.folder_tokens)
    fovea.after_eviction(4)
    return fovea


def _warmed_up_q4(workload: Workload, server: Server) -> Fovea:
    fovea = Fovea(workload, server, workload.gguf("Q4_K_M")[0])
    fovea.check()
    fovea.about_new_image(4)
    return fovea


def _warm_figures(engine: Engine) -> Figures:
    yield "caption", engine.caption()
    yield "caption_runs", engine.caption_runs
    if isinstance(engine, Fovea):
        yield "caption_report", engine.report()
    yield "first_token", engine.first_token()
    yield "second_question", engine.second_question()


def _fovea(warmed_up: Future[Fovea], server: Server) -> Figures:
    with server:
        fovea = warmed_up.result()
        yield from _warm_figures(fovea)
        yield "turn", fovea.turn()
        yield "folder", fovea.folder(fovea.workload.images("folder"), fovea.workload.folder_tokens)
        yield "folder_report", {key: value for key, value in fovea.report().items() if not isinstance(value, list)}


def _fovea_q4(warmed_up: Future[Fovea], server: Server) -> Figures:
    with server:
        yield from _warm_figures(warmed_up.result())


def _first_run(name: str, workload: Workload, server: Server, known: Mapping[str, Any]) -> Figures:
    with server:
        engine = Fovea(workload, server) if name == "fovea" else Core(workload, server)
        latest: dict[str, Any] = {"seconds": engine.check(), "nodes": engine.first_run}
    runs = [*known.get("first_runs", ()), latest]
    yield "first_runs", runs
    yield "cold_start", median(each["seconds"] for each in runs)


def _core(workload: Workload, server: Server) -> Figures:
    with server:
        core = Core(workload, server)
        core.check()
        yield from _warm_figures(core)
        core.after_eviction(1)
        yield "turn", core.turn()


def _llama_cpp(workload: Workload, kind: str) -> Figures:
    yield "program", str(llama_program("llama-server"))
    with llama_server(workload, kind, slots=1) as (server, starting):
        yield "cold_start", starting + server.check()
        yield from _warm_figures(server)
        server.options["backend_sampling"] = True  # experimental there, so it comes last
        yield "caption with sampling on the GPU", server.caption()


def _llama_cpp_folder(workload: Workload, slots: int) -> Figures:
    with llama_server(workload, "F16", slots) as (server, _):
        server.check()
        yield f"folder in {slots} slots", server.folder()


def further_rival(workload: Workload, url: str) -> Figures:
    server = OpenAiServer(workload, url)
    server.check()
    yield from _warm_figures(server)
    yield "folder", server.folder()
