"""A request's `sampling` choice as numbers."""

from dataclasses import replace
from typing import Any

from ...journal import Journal
from ..decoder.sampler import Sampling
from ..families.registry import family_of, is_text_only
from ..request import Request


def sampling_for(request: Request, thinks: bool, model: Any, journal: Journal) -> Sampling:
    if request.sampling == "greedy":
        return Sampling(presence_penalty=request.presence_penalty)
    chosen = _numbers(request, samples=True) if request.sampling == "custom" else _makers(model, thinks, journal)
    return replace(chosen, seed=request.seed, presence_penalty=request.presence_penalty or chosen.presence_penalty)


def _makers(model: Any, thinks: bool, journal: Journal) -> Sampling:
    family, samples = family_of(model.config), bool(model.generation_config.do_sample)
    chosen = _numbers(model.generation_config, samples)
    if advice := family.sampling_advice(chosen, samples, thinks):
        chosen, reason = advice
        journal.note(f"{reason}: temperature {chosen.temperature}, top_p {chosen.top_p}, top_k {chosen.top_k}.")
    presence = getattr(model.generation_config, "presence_penalty", None)
    if presence is None and not is_text_only(model.config):
        presence = dict(family.presence_penalties).get(chosen)
    return replace(chosen, presence_penalty=presence or 0.0)


def _numbers(source: Any, samples: bool) -> Sampling:
    def value(name: str, default: float) -> Any:
        """What a model's maker leaves out has transformers' default."""
        given = getattr(source, name, None)
        return default if given is None else given

    penalty, temperature = value("repetition_penalty", 1.0), value("temperature", 1.0)
    if temperature == 0 or not samples:
        return Sampling(repetition_penalty=penalty)
    return Sampling(temperature, value("top_k", 50), value("top_p", 1.0), value("min_p", 0.0), penalty)
