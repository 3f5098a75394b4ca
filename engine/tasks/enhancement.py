"""Turns an idea into a prompt for an image or video model, after its maker's advice. Imports nothing heavy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...errors import FoveaError
from ..limits import typed
from ..request import Request

if TYPE_CHECKING:
    from ..request import ImageSource

_MAX_TOKENS = 640  # the longest advice is for 250 words, and Chinese takes more tokens


@dataclass(frozen=True)
class Target:
    from_text: str
    from_images: str
    edits: bool = False  # given images, it changes them, and so has to be told what to change


def _drawing(advice: str) -> Target:
    return Target(advice, f"{advice} Take from the images whatever the idea leaves open, and never refer to them.")


_FIRST_FRAME = "The first image is the video's first frame. If there are more, the last is its last frame."
_EDIT = (
    "Write a short, direct order for an image editing model. Name what is to change, where it is, and what it "
    "becomes. Then say what must stay as it is, such as a face, a pose or the background. Put lettering in double "
    "quotes, exactly as given. Ask for no change that the idea does not ask for."
)
_LTX = (
    "Write a prompt for a model that makes video with audio, as one paragraph of under 200 words, in the present "
    "tense and in the order in which things happen. Mention each sound where it occurs, and put spoken words in "
    "double quotes. Add no speech, camera moves or cuts that the idea does not ask for."
)
TARGETS = {
    "general image": _drawing(
        "Write a prompt for a text-to-image model, as one paragraph of under 150 words. Begin with the subject, and "
        "add concrete details of its appearance, the setting, the composition, the light and the style. Put "
        "lettering that must appear in double quotes."
    ),
    "general video": Target(
        "Write a prompt for a text-to-video model, as one paragraph of under 150 words. Describe one continuous shot: "
        "the subject and the setting, the motion in the order it happens, the camera, the light and the style.",
        f"Write a prompt for an image-to-video model, as one paragraph of under 120 words. {_FIRST_FRAME} Name the "
        "subject briefly, then describe its motion in the order it happens, and how the camera moves.",
    ),
    "Qwen-Image": _drawing(
        "Write a prompt for a text-to-image model, in under 200 words: in Chinese if the idea is in Chinese, else in "
        "English. Cover the subject's features, one fitting style, where things are in the frame, and the kind of "
        "shot. Put lettering in double quotes, exactly as given, and say where it is and how it looks. Say only what "
        "is there, never what is absent."
    ),
    "Qwen-Image-Edit": Target(
        _EDIT,
        f"{_EDIT} Name things as they look in the images. If there are several, call them Picture 1, Picture 2 and "
        "so on, and say which one each thing comes from.",
        edits=True,
    ),
    "Z-Image": _drawing(
        "Write a long, literal description for a text-to-image model, in 120 to 250 words. First state the subjects, "
        "their number and their action, then the composition, the light, the materials and the colours. Put all "
        "lettering in double quotes, and say where it is. Use no metaphors, no feelings and no quality tags such as "
        "8K or masterpiece."
    ),
    "FLUX.2": Target(
        "Write a prompt for a text-to-image model in concrete prose, the most important thing first: forms, "
        "materials, light, and where things are. If the idea is JSON or a list of fields, keep that structure and "
        "enrich its values. Give every sign, label or screen its exact text, in double quotes.",
        "Write one order of 30 to 80 words for an image editing model. Say what changes, naming things as they look "
        "in the images, and what stays as it is. Put everything positively: write what to keep, never what to avoid. "
        "If there are several images, call them image 1, image 2 and so on.",
        edits=True,
    ),
    "Wan": Target(
        "Write a prompt for a text-to-video model, in 60 to 200 words. If the idea names a style, begin with it. Then "
        "give at most four terms for the light and the shot, then the subject, and then how the motion unfolds, step "
        "by step. Describe only what can be seen, and write nothing about mood.",
        f"Write a prompt for an image-to-video model, in at most 100 words. {_FIRST_FRAME} Describe only how the "
        "subjects move and how the camera moves. Leave out what the image already shows.",
    ),
    "LTX": Target(_LTX, f"{_LTX} {_FIRST_FRAME} Describe only what changes from there."),
}
_ALWAYS = "Keep every subject, name, number and quoted text of the idea. Answer with the prompt and nothing else."


def enhancement(idea: str, target: str, images: Sequence[ImageSource] = (), seed: int = 0) -> Request:
    if target not in TARGETS:
        raise FoveaError(f"There is no target {target!r}. Choose one of: {', '.join(TARGETS)}.")
    chosen, idea = TARGETS[target], typed(idea)
    if not idea and not images:
        raise FoveaError("There is nothing to enhance. Type your idea as the prompt.")
    if not idea and chosen.edits:
        raise FoveaError(f"{target} edits the images. Type what should change as the prompt.")
    advice = chosen.from_images if images else chosen.from_text
    prompt = f"{advice} {_ALWAYS}\n\nIdea: {idea or 'whatever suits the images best'}"
    # Some makers' own settings are greedy, and would give the same prompt from every seed.
    return Request(prompt, images, max_tokens=_MAX_TOKENS, sampling="custom", seed=seed, thinking="off")
