"""Ready-made prompts: those of presets.json, and the user's own, one UTF-8 .txt file each. Imports nothing heavy."""

import json
import unicodedata
from contextlib import suppress
from pathlib import Path

from ...errors import FoveaError
from ..limits import typed

SLOT = "{prompt}"  # a preset that has it wraps the typed prompt; any other is replaced by it


def presets(user_folder: Path | None) -> list[str]:
    """Their ids, the default first. No user's file is read, so a bad one troubles only the runs that choose it."""
    return list(_built_in() | _user_files(user_folder))


def presets_that_take_a_prompt(user_folder: Path | None) -> list[str]:
    taking = []
    for preset in presets(user_folder):
        with suppress(FoveaError):  # it is reported when it is chosen
            if SLOT in _text(preset, user_folder):
                taking.append(preset)
    return taking


def prompt_for(preset: str, prompt: str, user_folder: Path | None) -> str:
    text = _text(unicodedata.normalize("NFC", preset), user_folder)
    if SLOT not in text:
        return prompt if typed(prompt) else text
    if not typed(prompt):
        raise FoveaError(f"The preset {preset} works on your text. Type that text as the prompt.")
    return text.replace(SLOT, prompt)


def _text(preset: str, user_folder: Path | None) -> str:
    if file := _user_files(user_folder).get(preset):
        try:
            text = file.read_text("utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            raise FoveaError(f"The preset {file} cannot be read ({error}). Save it with the encoding UTF-8.") from error
        if not text or "\0" in text:
            raise FoveaError(
                f"The preset {file} is empty, or is not plain text. Write a prompt in it, and save it as UTF-8."
            )
        return text
    if preset not in _built_in():
        own = f", or write it in {user_folder / preset}.txt" if user_folder else ""
        raise FoveaError(f"There is no preset {preset}. Choose one of {', '.join(presets(user_folder))}{own}.")
    return _built_in()[preset]


def _built_in() -> dict[str, str]:
    return json.loads(Path(__file__).with_name("presets.json").read_bytes())


def _user_files(folder: Path | None) -> dict[str, Path]:
    files = sorted(folder.glob("[!.]*.[tT][xX][tT]")) if folder else []
    return {unicodedata.normalize("NFC", file.stem): file for file in files}  # macOS stores accents decomposed
