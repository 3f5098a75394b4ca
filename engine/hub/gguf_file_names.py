"""What the names of published GGUF files say: the model, its quantisation, and which mmproj goes with it."""

import re
from collections.abc import Iterable

from .gguf_header import PART

_QUANTISATION = re.compile(r"(?<![a-z0-9])(ud-|i1-)?([it]?q\d(_[a-z0-9]+)*|b?fp?(16|32)|mxfp4(_moe)?)(?![a-z0-9])")
_FILLER = ("mmproj", "model", "gguf")
_BEST_FIRST = ("bf16", "f16", "f32")  # as exact as the release, and the smaller first


def quantisation_in(name: str) -> str:
    """Such as `q4_k_m` or `ud-q4_k_xl`."""
    found = list(_QUANTISATION.finditer(name.lower()))
    return found[-1][0].removeprefix("i1-") if found else ""


def model_words(name: str) -> tuple[str, ...]:
    words = re.findall(r"[^\W_]+", _QUANTISATION.sub("", PART.sub("", name).lower()))
    return tuple(word for word in words if word not in _FILLER)


def best_mmproj(model: str, names: Iterable[str]) -> str | None:
    """None if the names are those of several models, and none stands out as this one's."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        groups.setdefault(model_words(name), []).append(name)
    own = model_words(model)
    # A fine-tune's name goes on where its base's ends.
    related = sorted((words for words in groups if words and own[: len(words)] == words), key=len)
    if not related and len(groups) != 1:
        return None
    ranks = {kind: rank for rank, kind in enumerate(_BEST_FIRST)}
    group = groups[related[-1] if related else next(iter(groups))]
    return min(sorted(group), key=lambda name: ranks.get(quantisation_in(name), len(ranks)))
