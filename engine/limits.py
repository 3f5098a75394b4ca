"""What a request may hold. Checked before any file is read."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

from ..errors import FoveaError
from .request import Audio, Request, Turn

MAX_MEGAPIXELS = 64
MAX_IMAGES = 1024  # in one prompt
MAX_FRAMES = 1024
MAX_VIDEO_MEGAPIXELS = 512  # of all the frames of a video together, which are held in memory
MAX_TOKENS = 262_144  # of an answer
MAX_COUNT = 256  # of answers to one question
MAX_SEED = 2**64 - 1
MAX_PRESENCE_PENALTY = 10
MAX_PROMPT_TOKENS = 262_144
MAX_TEXT_CHARACTERS = 1_000_000
MAX_SCHEMA_CHARACTERS = 100_000
MAX_PHRASES = 2000  # banned ones
MAX_PHRASE_CHARACTERS = 200

_CHOICES = {"sampling": ("model", "greedy", "custom"), "thinking": ("auto", "on", "off")}
_WHOLE = {
    "max_tokens": (1, MAX_TOKENS),
    "seed": (0, MAX_SEED),
    "max_frames": (1, MAX_FRAMES),
    "thinking_budget": (0, MAX_TOKENS),
    "top_k": (0, 2**31 - 1),
}
_FRACTIONAL = {
    "max_megapixels": (0.001, MAX_MEGAPIXELS),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (0, MAX_PRESENCE_PENALTY),
}


def validate(request: Request) -> None:
    if not isinstance(request, Request):
        raise FoveaError(f"A request must be a Request, not {type(request).__name__}.")
    if not _is_list(request.history) or not all(_is_turn(turn) for turn in request.history):
        raise FoveaError("history must be a list of Turn, each with a Request and the text of its answer.")
    asked = [*(turn.request for turn in request.history), request]
    for question in asked:
        _check_settings(question)
        _check_media(question)
    texts = [request.system_prompt, *(question.prompt for question in asked), *(t.answer for t in request.history)]
    texts += [request.start_with, *phrases_of(request.banned_phrases), *(question.instructions for question in asked)]
    if (length := sum(map(len, texts))) > MAX_TEXT_CHARACTERS:
        raise FoveaError(f"The text has {length:,} characters; the limit is {MAX_TEXT_CHARACTERS:,}. Shorten it.")
    check_characters("".join(texts))
    if (count := sum(len(question.images) for question in asked)) > MAX_IMAGES:
        raise FoveaError(f"One prompt can hold {MAX_IMAGES} images, not {count}. Ask about each on its own.")
    if not (typed(request.prompt) or request.images or request.video is not None or request.audio is not None):
        raise FoveaError("The request is empty. Type a prompt, or give an image, a video or audio.")


def check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise FoveaError("The text holds half of a character, such as a cut emoji. Type that part again.") from None


def without_editor_marks(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def typed(text: str) -> str:
    return without_editor_marks(text).strip()


def phrases_of(banned_phrases: str | Sequence[str]) -> list[str]:
    lines = typed(banned_phrases).splitlines() if isinstance(banned_phrases, str) else banned_phrases
    return [phrase for phrase in map(typed, lines) if phrase]


def _check_settings(request: Request) -> None:
    _check_phrases(request.banned_phrases)
    if not isinstance(request.trim, bool):
        raise FoveaError(f"trim must be True or False, not {request.trim!r}.")
    for name in ("prompt", "system_prompt", "instructions", "start_with"):
        if not isinstance(value := getattr(request, name), str):
            raise FoveaError(f"{name} must be text, not {type(value).__name__}.")
    if not isinstance(request.json_schema, str | dict):
        raise FoveaError(f"json_schema must be text or a dict, not {type(request.json_schema).__name__}.")
    for name, choices in _CHOICES.items():
        if (value := getattr(request, name)) not in choices:
            raise FoveaError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    for ranges, kind, wanted in ((_WHOLE, Integral, "a whole number"), (_FRACTIONAL, Real, "a number")):
        for name, (least, most) in ranges.items():
            value = getattr(request, name)
            is_number = isinstance(value, kind) and not isinstance(value, bool)
            if not (is_number and least <= value <= most):
                raise FoveaError(f"{name} must be {wanted} from {least:,} to {most:,}, not {value!r}.")


def _check_phrases(banned: str | Sequence[str]) -> None:
    if not isinstance(banned, str) and not (_is_list(banned) and all(isinstance(each, str) for each in banned)):
        raise FoveaError("banned_phrases must be text with one phrase a line, or a list of texts.")
    phrases = phrases_of(banned)
    if len(phrases) > MAX_PHRASES:
        raise FoveaError(f"banned_phrases can hold {MAX_PHRASES:,} phrases, not {len(phrases):,}. Keep fewer.")
    if len(longest := max(phrases, key=len, default="")) > MAX_PHRASE_CHARACTERS:
        raise FoveaError(
            f"Each of banned_phrases can have {MAX_PHRASE_CHARACTERS} characters, and {longest[:40]!r}... has "
            f"{len(longest):,}. Put each phrase on a line of its own."
        )


def _check_media(request: Request) -> None:
    if not _is_list(request.images):
        raise FoveaError(f"images must be a list of images, not {type(request.images).__name__}: put it in [ ].")
    if (audio := request.audio) is None:
        return
    if not isinstance(audio, Audio) or getattr(audio.samples, "ndim", 0) != 2:
        raise FoveaError("audio must be an Audio whose samples are an array of (channels, samples).")
    if not isinstance(audio.rate, Real) or not math.isfinite(audio.rate) or not 1000 <= audio.rate <= 768_000:
        raise FoveaError(f"The rate of audio must be from 1,000 to 768,000 samples a second, not {audio.rate!r}.")


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_turn(turn: object) -> bool:
    return isinstance(turn, Turn) and isinstance(turn.request, Request) and isinstance(turn.answer, str)
