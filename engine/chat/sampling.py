"""A request's `sampling` choice as numbers."""

from dataclasses import replace
from typing import Any

from ...journal import Journal
from ..decoder.sampler import Sampling
from ..families.registry import family_of
from ..request import Request


def sampling_for(request: Request, thinks: bool, model: Any, journal: Journal) -> Sampling:
    if request.sampling == "greedy":
        return Sampling()
    if request.sampling == "custom":
        return replace(_numbers(request, samples=True), seed=request.seed)
    samples = bool(model.generation_config.do_sample)
    chosen = _numbers(model.generation_config, samples)
    if advice := family_of(model.config).sampling_advice(chosen, samples, thinks):
        chosen, reason = advice
        numbers = f"temperature {chosen.temperature}, top_p {chosen.top_p}, top_k {chosen.top_k}"
        journal.note(f"{reason}: {numbers}, with no presence penalty.")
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
