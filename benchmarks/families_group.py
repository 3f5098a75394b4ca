"""Decoding, and the first token, in every family."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from rivals import at_its_best, transformers_generate, with_cudnn
from subject import CAPTION, build, check, decoding, first_token, limit, typical

# Layers, where a model is cut in depth to build quickly.
RELEASES = {
    "gemma-4-E4B": None,
    "Qwen2.5-VL-3B": None,
    "Qwen3-VL-4B": None,
    "Qwen3-VL-30B-A3B": 24,
    "Qwen3.5-4B": None,
    "gemma-3-4b": None,
    "gemma-4-26B-A4B": 18,
}
_RIVAL_TOKENS = 16  # it is bound by the host, so its rate does not depend on the length


def measure(release: str) -> dict[str, Any]:
    vlm = build(release, layers=RELEASES[release])
    rival = partial(transformers_generate, vlm.weights.model, vlm.weights.processor, CAPTION.prompt, CAPTION.images)
    return {
        "cut_to_layers": RELEASES[release],
        "error": check(vlm),
        "ours": decoding(vlm),
        "stock": at_its_best(rival, _RIVAL_TOKENS, _RIVAL_TOKENS),
        "ours_first_token": first_token(vlm, 5),
        "stock_first_token": min(
            (with_cudnn(enabled, partial(typical, partial(rival, 2), "first_token", 3)) for enabled in (False, True)),
            key=lambda each: each["first_token"],
        ),
        "limit": None if RELEASES[release] else limit(vlm),
    }


def run() -> Iterator[dict[str, Any]]:
    raw: dict[str, Any] = {}
    for release in RELEASES:
        raw[release] = measure(release)
        yield _summary(raw)


def _summary(raw: dict[str, Any]) -> dict[str, Any]:
    gemma = raw["gemma-4-E4B"]
    ratios = {
        name: each["ours"]["tokens_per_second"] / each["stock"]["tokens_per_second"] for name, each in raw.items()
    }
    leads = {
        name: each["stock_first_token"]["first_token"] / each["ours_first_token"]["first_token"]
        for name, each in raw.items()
    }
    found = {
        "family_first_token_vs_stock": leads,
        "gemma_decode_share_of_limit": gemma["ours"]["tokens_per_second"] / gemma["limit"],
        "family_vs_stock": ratios,
        "raw": raw,
    }
    worst = {"worst_family_first_token_vs_stock": min(leads.values()), "worst_family_vs_stock": min(ratios.values())}
    return found | worst if len(raw) == len(RELEASES) else found
