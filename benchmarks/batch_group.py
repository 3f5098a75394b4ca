"""Captioning a folder, through the code of the folder node."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import psutil
import torch
from rivals import at_its_best, transformers_generate
from subject import BANNED, CAPTION, build, check

from fovea_vlm.engine.tasks.dataset import caption_folder
from fovea_vlm.engine.vlm import Vlm
from workbench.parity import noise

IMAGES, TOKENS = 128, 128
_RIVAL_BATCH = 32
_FEW = 64  # one batch, which ten times as many are held against


def write_images(folder: Path, count: int) -> list[Path]:
    paths = [folder / f"{number:04}.jpg" for number in range(count)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda seed: noise(1024, 1024, seed).save(paths[seed], quality=92), range(count)))
    return paths


def caption_images(vlm: Vlm, count: int, tokens: int = TOKENS, batch_size: int = 0) -> dict[str, Any]:
    process, host_bytes = psutil.Process(), []
    with TemporaryDirectory() as folder:
        write_images(Path(folder), count)
        torch.cuda.reset_peak_memory_stats()
        started = perf_counter()
        report = caption_folder(
            vlm,
            Path(folder),
            replace(CAPTION, images=(), max_tokens=tokens),
            batch_size=batch_size,
            progress=lambda *_: host_bytes.append(process.memory_info().rss),
        )
        seconds = perf_counter() - started
    if (report["written"], len(report["cut"]), report["decoder"], report["graph"]) != (count, count, "fast", True):
        raise SystemExit(f"Not every image got its full caption on the fast path: {report}")
    return {
        "seconds": seconds,
        "images_per_second": count / seconds,
        "peak_vram_gib": torch.cuda.max_memory_allocated() / 2**30,
        "peak_host_gib": max(host_bytes) / 2**30,
        "report": {key: report[key] for key in ("batch_size", "seconds", "tokens_per_second", "attention", "kernels")},
    }


def warm_batch(vlm: Vlm) -> dict[str, Any]:
    error = check(vlm, rows=5)
    caption_images(vlm, _FEW + 4, tokens=4)  # compiles for a large batch
    return {**caption_images(vlm, IMAGES), "error": error}


def full_batch_rate(vlm: Vlm, banned: str) -> float:
    """Tokens a second. The prompts are short, so that the steps are at their fastest and the host's share largest."""
    requests = [replace(CAPTION, images=(), seed=seed, max_tokens=96, banned_phrases=banned) for seed in range(_FEW)]
    runs = (vlm.run(requests) for _ in range(2))
    return float([run.report(list(run.in_order()))["tokens_per_second"] for run in runs][-1])


def run() -> Iterator[dict[str, Any]]:
    vlm = build()
    raw: dict[str, Any] = {"ours": warm_batch(vlm)}
    raw["plain_rate"], raw["banned_rate"] = full_batch_rate(vlm, ""), full_batch_rate(vlm, BANNED)
    with TemporaryDirectory() as folder:
        paths = write_images(Path(folder), _RIVAL_BATCH)
        rival = partial(transformers_generate, vlm.weights.model, vlm.weights.processor, CAPTION.prompt)
        raw["one_at_a_time"] = at_its_best(partial(rival, paths[:1]), TOKENS)
        raw["stock_batch"] = at_its_best(partial(rival, paths), TOKENS, trial=8)
    each = raw["ours"]["seconds"] / IMAGES
    ratios = {
        "folder_images_per_second": raw["ours"]["images_per_second"],
        "batch_vs_one_at_a_time": raw["one_at_a_time"]["seconds"] / each,
        "batch_vs_stock_batch": raw["stock_batch"]["seconds"] / _RIVAL_BATCH / each,
        "banned_share_of_batch_decode": raw["banned_rate"] / raw["plain_rate"],
    }
    yield ratios | {"raw": raw}
    raw["few"], raw["many"] = (caption_images(vlm, count, batch_size=_FEW) for count in (_FEW, 10 * _FEW))
    tenfold = {key: raw["many"][key] / raw["few"][key] for key in ("seconds", "peak_vram_gib", "peak_host_gib")}
    yield ratios | {"tenfold": tenfold, "raw": raw}
