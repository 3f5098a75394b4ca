"""`fovea doctor --model`: one model on every backend and both decoders, on the user's own GPU and weights."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ...errors import FoveaError
from ...kernels.profiles.gpu import describe
from ...patches.attention.names import CHOICES
from ...patches.attention.priority import EAGER, SDPA, cannot_run
from ..chat.answer import Answer
from ..request import Request
from ..vlm import DECODERS, Vlm

_TOKENS = 24
# Rounding in bf16 or INT8 attention leaves the logits a few hundredths apart. Unrelated ones are about 1.4 apart.
_MOST_ERROR = 0.25


def drawn_image() -> Image.Image:
    image = Image.new("RGB", (512, 384), "white")
    pen = ImageDraw.Draw(image)
    pen.ellipse((40, 100, 220, 280), fill="red")
    pen.rectangle((290, 100, 470, 280), fill="blue")
    return image


def examine_model(vlm: Vlm, announce: Callable[[str], None] = lambda _: None) -> dict[str, Any]:
    """`ok` is false if the parity check fails, a run fails, or a run's first logits are far from transformers'."""
    weights, sees = vlm.weights, hasattr(vlm.weights.processor, "image_processor")
    question = "Name the shapes in this image and their colours." if sees else "Name three colours."
    request = Request(question, [drawn_image()] * sees, max_tokens=_TOKENS, sampling="greedy", thinking="off")
    runs: dict[str, dict[str, Any]] = {}
    skipped: dict[str, str] = {}
    reference: tuple[Tensor, list[int]] | None = None
    for backend, decoder in _settings(vlm, skipped):
        name = f"{backend}, {'stock' if decoder == 'stock' else 'fast'} decoder"
        announce(name)  # before the run, so that one which hangs is known
        try:
            candidate = Vlm(weights, attention=backend, decoder=decoder, speculation="off")
            runs[name], logits, tokens = _caption(candidate, request)
        except (FoveaError, RuntimeError) as error:
            runs[name] = {"verdict": f"FAILED: {error}"}
            continue
        finally:
            weights.resident.clear()  # its graphs and caches would count towards the next one's memory
        reference = reference or (logits, tokens)
        runs[name] = _agreement(logits, tokens, *reference, is_judged=backend != EAGER) | runs[name]
    parity = {" and ".join(sorted(set(names))): problem for names, problem in weights.verdicts.items()}
    return {
        "ok": not any(parity.values()) and not any(run["verdict"].startswith("FAILED") for run in runs.values()),
        "model": weights.name,
        "precision": weights.precision,
        "weights_gib": round(weights.nbytes / 2**30, 2),
        "image": "a red circle and a blue square" if sees else None,
        "parity": {name: f"FAILED: {problem}" if problem else "passed" for name, problem in parity.items()},
        "reference": next((name for name, run in runs.items() if "text" in run), None),
        "runs": runs,
        "skipped": skipped,
    }


def _settings(vlm: Vlm, skipped: dict[str, str]) -> Iterator[tuple[str, str]]:
    """The reference comes first: transformers' `generate` on SDPA, which keeps its scores in fp32."""
    weights = vlm.weights
    for backend in dict.fromkeys((SDPA, *CHOICES)):
        if reason := cannot_run(backend, describe(weights.device), weights.kernels.missing, weights.dtype):
            skipped[backend] = reason
        else:
            yield from ((backend, decoder) for decoder in reversed(DECODERS))


def _caption(vlm: Vlm, request: Request) -> tuple[dict[str, Any], Tensor, list[int]]:
    device, tokens = vlm.weights.device, list[int]()
    logits = vlm.prompt_logits(request).cpu()  # this also compiles, checks and captures

    def watch(_: int, answer: Answer | None) -> None:
        tokens[:] = answer.tokens if answer else []

    if on_gpu := device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with closing(vlm.run([request], watch=watch, reuse_features=False)) as run:
        (reply,) = run.in_order()
        report = run.report()
    findings = {
        "text": reply.text or reply.reasoning,
        "tokens_per_second": report["tokens_per_second"],
        "peak_vram_gib": round(torch.cuda.max_memory_allocated(device) / 2**30, 2) if on_gpu else None,
        **{key: report[key] for key in ("decoder", "graph", "attention", "notes")},
    }
    return findings, logits, tokens


def _agreement(logits: Tensor, tokens: list[int], exact: Tensor, wanted: list[int], is_judged: bool) -> dict[str, Any]:
    """Eager attention is not judged: it rounds its scores, which is known to move some models' logits a long way."""
    error = float((logits - exact).norm() / exact.norm())
    same = next((index for index, pair in enumerate(zip(tokens, wanted, strict=False)) if pair[0] != pair[1]), None)
    verdict = "passed" if error <= _MOST_ERROR else f"{'FAILED: ' * is_judged}its logits are {error:.0%} off"
    return {
        "verdict": verdict,
        "logit_error": round(error, 5),
        "same_tokens": f"{min(len(tokens), len(wanted)) if same is None else same} of {len(wanted)}",
    }
