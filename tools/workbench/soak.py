"""Mixed runs through a real server: models, backends, folders, cancels, evictions and planted faults."""

import json
from copy import deepcopy
from itertools import count, cycle, islice
from pathlib import Path
from time import monotonic
from typing import Any

from fovea_vlm.patches.attention.names import CHOICES

from .checkpoints import tiny_checkpoint
from .hosting import Flow, add_model
from .parity import noise
from .server import Outcome, Prompt, Server

_MODELS = [("qwen3_vl", "auto"), ("gemma4_e2b", "auto"), ("qwen3_vl", "int4"), ("qwen3_5", "int8")]
_PHOTOS = 4
_LOADER, _FAULT, _ASKED = "1", "2", "4"
# Each run's node, its number of images, its decoder, and what goes wrong in it.
_TEN_RUNS = [
    ("FoveaGenerate", 1, "auto", ""),
    ("FoveaGenerate", 1, "auto", "cancel"),
    ("FoveaGenerate", 1, "auto", "memory"),
    ("FoveaGenerate", 1, "auto", ""),
    ("FoveaGenerate", 1, "auto", "evict"),
    ("FoveaGenerate", 3, "auto", ""),
    ("FoveaCaptionFolder", 0, "auto", "cancel"),
    ("FoveaCaptionFolder", 0, "auto", "memory"),
    ("FoveaGenerate", 3, "auto", "memory"),
    ("FoveaGenerate", 1, "stock", ""),
]


def soak(server: Server, rounds: int, backends: int) -> list[dict[str, Any]]:
    """The server's memory after each round of 40 runs a backend. Every round must get the same answers."""
    for family in {family for family, _ in _MODELS}:
        add_model(server.home, f"soak/{family}", tiny_checkpoint(family))
    server.wait_until_ready()
    numbers = count()  # greedy answers ignore the seed, and ComfyUI's cache does not
    templates = [_template(server, *run) for run in _TEN_RUNS]
    memory, answers, started = [], [], monotonic()
    for _ in range(rounds):
        choices, texts = cycle(CHOICES), []
        for family, precision in _MODELS:
            for backend in islice(choices, backends):
                loader = {"model": f"soak/{family}", "precision": precision, "attention": backend}
                texts.append(_ten_runs(server, templates, loader, next(numbers)))
        answers.append(texts)
        server.fetch("/history", {"clear": True})
        memory.append(server.ask("/neighbour/memory"))
        print(f"Round {len(memory)}, at {monotonic() - started:.0f} s: {memory[-1]}", flush=True)
    assert all(texts == answers[0] for texts in answers), answers
    return memory


def _template(server: Server, node: str, images: int, decoder: str, fault: str) -> Prompt:
    flow = Flow(server)
    loaded = flow.add("FoveaLoadModel", decoder=decoder)
    faulty = flow.add("NeighbourFault", vlm=loaded, what=fault)
    shown, vlm = flow.add("NeighbourImages", count=images), faulty if fault else loaded
    if images:
        flow.ask(vlm, images=shown)
    else:
        settings = {"existing": "append", "batch_size": 2, "max_tokens": 4, "sampling": "greedy", "thinking": "off"}
        flow.add("PreviewAny", source=flow.add(node, vlm=vlm, **settings))
    return flow.prompt


def _ten_runs(server: Server, templates: list[Prompt], loader: dict[str, str], number: int) -> list[Any]:
    folder, queued = _folder(server.home / "input" / f"soak {number}"), []
    for index, prompt in enumerate(deepcopy(templates)):
        seed, is_folder = 10 * number + index, not _TEN_RUNS[index][1]
        prompt[_LOADER]["inputs"] |= loader
        prompt[_FAULT]["inputs"] |= {"seed": seed, "step": 2 + number % 6 if is_folder else 3}
        prompt[_ASKED]["inputs"] |= {"seed": seed} | (
            {"folder": str(folder), "suffix": f"<{index}>"} if is_folder else {}
        )
        queued.append(server.queue(prompt))
    texts = [_checked(server.outcome(each), *run) for each, run in zip(queued, _TEN_RUNS, strict=True)]
    assert texts[0] == texts[3] == texts[4], texts
    for photo in range(_PHOTOS):
        caption = (folder / f"{photo}.txt").read_text(encoding="utf-8")
        assert caption.startswith(f"old {photo}") and caption.count("<6>") <= 1 == caption.count("<7>"), caption
    assert (folder / "damaged.txt").read_text(encoding="utf-8") == "old"
    return texts


def _folder(folder: Path) -> Path:
    folder.mkdir()
    for photo in range(_PHOTOS):
        noise(96, 64, photo).save(folder / f"{photo}.jpg")
        (folder / f"{photo}.txt").write_text(f"old {photo}", encoding="utf-8")
    (folder / "damaged.jpg").write_bytes((folder / "0.jpg").read_bytes()[:900])
    (folder / "damaged.txt").write_text("old", encoding="utf-8")
    return folder


def _checked(outcome: Outcome, node: str, images: int, decoder: str, fault: str) -> Any:
    if fault == "cancel":
        assert outcome.cancelled, outcome.error
    elif (fault, images) == ("memory", 1):
        assert outcome.error and "ran out of memory" in outcome.error["exception_message"], outcome
    else:
        assert not outcome.error, outcome.error
        report = json.loads(outcome.shown[str(int(_ASKED) + 1)]["text"][0])
        assert (report["decoder"] == "stock") == (decoder == "stock"), report["notes"]
        assert any("Memory ran out" in note for note in report["notes"]) == (fault == "memory"), report["notes"]
        if images:
            return outcome.shown[_ASKED]["text"]
        assert (report["written"], [each["file"] for each in report["failed"]]) == (_PHOTOS, ["damaged.jpg"]), report
    return None
