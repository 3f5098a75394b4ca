"""A request's `sampling` choice as numbers."""

from dataclasses import replace
from typing import Any

from ...journal import Journal
from ..decoder.sampler import Sampling
from ..request import Request

# From Qwen's model cards, by whether it thinks. The first is their one setting that needs no presence penalty.
_QWEN_GUIDE = {True: Sampling(0.6, 20, 0.95), False: Sampling(0.7, 20, 0.8)}
# What Qwen ships with a model that can think, though it is meant for thinking alone.
_QWEN_SHIPPED_FOR_THINKING = Sampling(0.6, 20, 0.95), Sampling(1.0, 20, 0.95)


def sampling_for(request: Request, thinks: bool, model: Any, journal: Journal) -> Sampling:
    if request.sampling == "greedy":
        return Sampling()
    if request.sampling == "custom":
        return replace(_numbers(request, samples=True), seed=request.seed)
    kind, samples = model.config.model_type, bool(model.generation_config.do_sample)
    chosen, reason = _numbers(model.generation_config, samples), ""
    if kind.startswith("qwen3_5") and not samples:  # greedy thinking loops
        reason = "The model's folder has no sampling settings"
    elif kind.startswith("qwen3") and not thinks and chosen in _QWEN_SHIPPED_FOR_THINKING:
        reason = "The model's own sampling settings are meant for thinking"
    if reason:
        chosen = _QWEN_GUIDE[thinks]
        journal.note(
            f"{reason}, so those of Qwen's guide were used: temperature {chosen.temperature}, top_p {chosen.top_p}, "
            f"top_k {chosen.top_k}, with no presence penalty."
        )
    return replace(chosen, seed=request.seed)


def _numbers(source: Any, samples: bool) -> Sampling:
    def value(name: str, default: float) -> Any:
        """What a model's maker leaves out has transformers' default."""
        given = getattr(source, name, None)
        return default if given is None else given

    penalty, temperature = value("repetition_penalty", 1.0), value("temperature", 1.0)
    if temperature == 0 or not samples:
        return Sampling(repetition_penalty=penalty)
    return Sampling(temperature, value("top_k", 50), value("top_p", 1.0), value("min_p", 0.0), penalty)
