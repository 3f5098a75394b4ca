"""Ready-made prompts: those of presets.json, and the user's own, one UTF-8 .txt file each. Imports nothing heavy."""

import json
import unicodedata
from contextlib import suppress
from functools import cache
from pathlib import Path

from ...errors import FoveaError
from ..limits import typed

SLOT = "{prompt}"  # a preset that has it wraps the typed prompt; any other is replaced by it


def presets(user_folder: Path | None) -> list[str]:
    """Their ids, the default first. No user's file is read, so a bad one troubles only the runs that choose it."""
    return list(_sources(user_folder))


def presets_that_take_a_prompt(user_folder: Path | None) -> list[str]:
    """ComfyUI asks for a node's inputs several times in each run, so this lists the folder only once."""
    taking = []
    for preset, source in _sources(user_folder).items():
        with suppress(FoveaError):  # it is reported when it is chosen
            if SLOT in _text(source):
                taking.append(preset)
    return taking


def prompt_for(preset: str, prompt: str, user_folder: Path | None) -> str:
    sources, name = _sources(user_folder), unicodedata.normalize("NFC", preset)
    if name not in sources:
        own = f", or write it in {user_folder / name}.txt" if user_folder else ""
        raise FoveaError(f"There is no preset {name}. Choose one of {', '.join(sources)}{own}.")
    text = _text(sources[name])
    if SLOT not in text:
        return prompt if typed(prompt) else text
    if not typed(prompt):
        raise FoveaError(f"The preset {preset} works on your text. Type that text as the prompt.")
    return text.replace(SLOT, prompt)


def _text(source: str | Path) -> str:
    if isinstance(source, str):
        return source
    try:
        text = source.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise FoveaError(f"The preset {source} cannot be read ({error}). Save it with the encoding UTF-8.") from error
    if not text or "\0" in text:
        raise FoveaError(
            f"The preset {source} is empty, or is not plain text. Write a prompt in it, and save it as UTF-8."
        )
    return text


def _sources(user_folder: Path | None) -> dict[str, str | Path]:
    return {**_built_in(), **_user_files(user_folder)}


@cache
def _built_in() -> dict[str, str]:
    return json.loads(Path(__file__).with_name("presets.json").read_bytes())


def _user_files(folder: Path | None) -> dict[str, Path]:
    files = sorted(folder.glob("[!.]*.[tT][xX][tT]")) if folder else []
    return {unicodedata.normalize("NFC", file.stem): file for file in files}  # macOS stores accents decomposed
