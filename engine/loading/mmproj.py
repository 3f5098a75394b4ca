"""Finds the mmproj, the file with the vision encoder, that belongs to a GGUF model."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import FoveaError
from ..families.blueprint import Blueprint
from ..families.registry import BLUEPRINTS
from ..hub.gguf_file_names import best_mmproj, model_words
from ..hub.gguf_header import ARCHITECTURE, MMPROJ, Header, architecture_of
from .gguf_tensors import read_whole


class Pair(NamedTuple):
    blueprint: Blueprint
    mmproj: Path | None = None
    note: str = ""


def pair(path: Path, model: Header, chosen: Path | None) -> Pair:
    blueprints = [each for each in BLUEPRINTS if model.metadata[ARCHITECTURE] in each.architectures]
    template = str(model.metadata.get("tokenizer.chat_template", ""))
    seeing = [
        each
        for each in blueprints
        if each.projectors
        and model.metadata[ARCHITECTURE] not in each.blind
        and (each.template or each.image_mark in template)
    ]
    if chosen:
        fit = _fit(model, chosen, seeing)
        if isinstance(fit, str):
            raise FoveaError(
                f"{chosen} does not belong to {path.name}: {fit}. "
                "Set mmproj to auto, or choose the mmproj that was published with the model."
            )
        return Pair(fit, chosen)
    if not seeing:
        return Pair(blueprints[0])
    fits = dict(_neighbours(path, model, seeing))
    if not (fitting := {file.name: (file, fit) for file, fit in fits.items() if not isinstance(fit, str)}):
        reasons = "".join(f" {file.name} does not fit: {fit}." for file, fit in list(fits.items())[:3])
        note = f"No mmproj beside {path.name} fits it, so it answers text only.{reasons} For images, put its own there."
        return Pair(blueprints[0], note=note)
    if (name := best_mmproj(path.name, fitting)) is None:
        raise FoveaError(
            f"Several mmproj files fit {path.name}, and their names do not say which is its own: "
            f"{', '.join(fitting)}. Choose one as mmproj."
        )
    file, blueprint = fitting[name]
    alike = model_words(name) in ((), model_words(path.name))
    return Pair(
        blueprint, file, "" if alike else f"The vision encoder is from {name}, which fits but has another name."
    )


def _neighbours(path: Path, model: Header, seeing: list[Blueprint]) -> Iterator[tuple[Path, Blueprint | str]]:
    folders = [path.parent]
    if not model_words(path.parent.name):  # the parts of a large file are published in a folder such as Q4_K_M
        folders.append(path.parent.parent)
    for file in (file for folder in folders for file in sorted(folder.iterdir()) if file.suffix.lower() == ".gguf"):
        try:
            if architecture_of(file) == MMPROJ:
                yield file, _fit(model, file, seeing)
        except FoveaError:
            if "mmproj" in file.name.lower():
                yield file, "it is truncated or damaged"


def _fit(model: Header, file: Path, seeing: list[Blueprint]) -> Blueprint | str:
    """The blueprint by which the two make a model, or why they do not."""
    if architecture_of(file) != MMPROJ:
        return "it is not an mmproj"
    mmproj = read_whole(file)
    projector = mmproj.metadata.get("clip.projector_type") or mmproj.metadata.get("clip.vision.projector_type", "mlp")
    blueprint = next((each for each in seeing if projector in each.projectors), None)
    if blueprint is None:
        return f"it is for another family ({projector})" if seeing else "the model reads only text"
    key, axis = blueprint.projection
    given = mmproj.tensors[key].shape[axis] if key in mmproj.tensors else 0  # old files state a wrong width
    if given != (wanted := model.tensors["token_embd.weight"].shape[-1]):
        return f"it is for a model {given} wide, and this one is {wanted}"
    levels = sum(key.startswith("v.deepstack.") and key.endswith(".fc1.weight") for key in mmproj.tensors)
    if levels != model.metadata.get(f"{model.metadata[ARCHITECTURE]}.n_deepstack_layers", 0):
        return "it is for another generation of the model"
    return blueprint
