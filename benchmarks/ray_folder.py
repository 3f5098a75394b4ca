"""A folder through one Ray worker against a plain run, and the start of a run over a million files.

python benchmarks/ray_folder.py [--million]
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, sleep, time
from typing import Any
from unittest.mock import patch

import psutil

if __name__ == "__main__":
    from run import prepare

    prepare()

from fovea_vlm.engine.request import Request
from fovea_vlm.engine.tasks.dataset import Captioning
from fovea_vlm.engine.tasks.dataset_survey import Options, Survey
from fovea_vlm.engine.tasks.ray_folder import RayCaptioning
from fovea_vlm.engine.tasks.ray_session import LOCAL, ray_session
from fovea_vlm.engine.vlm import Vlm, load
from workbench.checkpoints import tiny_checkpoint
from workbench.local_ray import COMMAND_LINE, as_installed, million_names, peak_gib
from workbench.parity import noise

QUESTION = Request("Describe it.", max_tokens=16, sampling="greedy")


def ray_vs_plain(model: Path, device: str, images: int = 512, side: int = 128, rounds: int = 3) -> dict[str, Any]:
    """`device` is cpu or gpu:0. Each side is timed from a warm model to its last caption on disk, in turns."""
    pairs = []
    with TemporaryDirectory() as home, as_installed() as environment:
        (folder := Path(home, "images")).mkdir()
        for seed in range(images):
            noise(side, side, seed).save(folder / f"{seed:05}.jpg", quality=92)
        loader = partial(_warm, model, device, folder / "00000.jpg", ready := Path(home, "ready"))
        vlm = loader()
        environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent)

        def plain(survey: Survey) -> dict[str, Any]:
            ready.write_text(str(time()))
            return Captioning(survey).run(vlm)

        def on_ray(survey: Survey) -> dict[str, Any]:
            captioning = RayCaptioning(survey, use_gpus=device != "cpu")
            captioning.workers = captioning.workers._replace(number=1)
            return captioning.run(loader)

        for _ in range(rounds):
            pair = {"plain": _timed(plain, folder, ready)}
            with patch.dict(os.environ, environment), ray_session(LOCAL):  # gone again, so that it costs plain nothing
                pairs.append(pair | {"ray": _timed(on_ray, folder, ready)})
    ratios = [pair["ray"]["images_per_second"] / pair["plain"]["images_per_second"] for pair in pairs]
    return {"ray_vs_plain": median(ratios), "ratios": ratios, "device": device, "raw": pairs}


def _warm(model: Path, device: str, image: Path, ready: Path) -> Vlm:
    vlm = load(model, device=device, precision="fp32" if device == "cpu" else "auto")
    uneven = [Request("Describe it.", [image], max_tokens=2 + row) for row in range(8 if device == "cpu" else 64)]
    list(vlm.generate(uneven))  # compiles for every size of batch
    ready.write_text(str(time()))
    return vlm


def _timed(caption: Callable[[Survey], dict[str, Any]], folder: Path, ready: Path) -> dict[str, Any]:
    survey = Survey(folder, QUESTION, Options(), "model")
    report = caption(survey)
    seconds = time() - float(ready.read_text())
    if (report["written"], report["decoder"]) != (len(survey.pending), "fast"):
        raise SystemExit(f"Not every image got its caption on the fast path: {report}")
    shutil.rmtree(folder / ".fovea")
    for file in folder.glob("*.txt"):
        file.unlink()
    return {
        "images_per_second": report["written"] / seconds,
        "truncated": len(report["cut"]),
        "engine_seconds": report["seconds"]["total"],
        "load_average": psutil.getloadavg()[0],
    }


def million_files(model: Path) -> dict[str, float]:
    """The whole command, until its first caption is on disk. Linux only."""
    with TemporaryDirectory() as home, as_installed() as environment:
        million_names(folder := Path(home, "million"))
        launch = [sys.executable, "-c", COMMAND_LINE]
        flags = ["--ray", "--model", str(model), "--max-tokens", "4", "--max-megapixels", "0.005"]
        started = perf_counter()
        with psutil.Popen(
            [*launch, "caption", folder, *flags], cwd=home, env=environment, stderr=subprocess.PIPE
        ) as run:
            while not (folder / ".fovea" / "history.jsonl").exists():
                if run.poll() is not None:
                    raise SystemExit(run.stderr.read().decode())
                sleep(0.1)
            found = {"first_caption_seconds": perf_counter() - started, "driver_gib": peak_gib(run)}
            found["load_average"] = psutil.getloadavg()[0]
            run.send_signal(signal.SIGINT)
            run.communicate()
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--million", action="store_true", help="the start of a large run instead")
    million, tiny = parser.parse_args().million, tiny_checkpoint("qwen3_vl")
    print(json.dumps(million_files(tiny) if million else ray_vs_plain(tiny, "cpu"), indent=1))
