"""Reads the small files of a model's folder, past what trainers, quantisers and editors leave in them."""

import json
import re
import shutil
import tempfile
from codecs import BOM_UTF8, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import transformers

_SETTINGS = "config.json", "*processor_config.json", "tokenizer_config.json", "chat_template.json", "special_tokens*"
_TEXTS = "tokenizer.json", "vocab.*", "merges.txt", "added_tokens.json", "*.jinja"
_BINARIES = "*.model", "*.tiktoken"
_CLASS_NAMES = "processor_class", "image_processor_type", "video_processor_type"
_OLDER_TOKEN_LISTS = "special_tokens_map.json", "added_tokens.json"
_BEFORE_VOCABULARY = 2 << 20  # characters of tokenizer.json; Gemma 3's 6,415 added tokens need about half of them


def read_settings(file: Path) -> Any:
    return json.loads(file.read_bytes(), object_hook=_mended)


def _mended(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("use_cache", True) is None:
        del settings["use_cache"]
    if not settings.get("do_resize", True):  # its trainer resized the images itself
        settings["do_resize"] = True
    for key in _CLASS_NAMES:  # without a retired name, transformers goes by the model's type
        if isinstance(name := settings.get(key), str) and not hasattr(transformers, name.removesuffix("Fast")):
            del settings[key]
    return settings


@contextmanager
def mended_folder(folder: Path) -> Iterator[Path]:
    """transformers reads a processor only from a folder, so one that needs mending is copied, without its weights."""
    mended = {}
    for file in _files(folder, *_SETTINGS, *_TEXTS):
        with open(file, "rb") as opened, suppress(ValueError):  # transformers says what is wrong with it
            if (start := opened.read(3)).startswith((BOM_UTF8, BOM_UTF16_LE)):  # as Notepad and PowerShell save
                mended[file.name] = file.read_bytes().decode("utf-8-sig" if start == BOM_UTF8 else "utf-16")
    for file in _files(folder, *_SETTINGS):
        with suppress(ValueError):
            if (settings := read_settings(file)) != json.loads(file.read_bytes()):
                mended[file.name] = json.dumps(settings)
    if not mended:
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for file in _files(folder, *_SETTINGS, *_TEXTS, *_BINARIES):
            shutil.copyfile(file, Path(copy, file.name))
        for name, text in mended.items():
            Path(copy, name).write_bytes(text.encode())
        yield Path(copy)


def added_tokens(folder: Path) -> dict[str, Any]:
    """As a keyword for `from_pretrained`, where it would parse all of tokenizer.json once more just to find them."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # transformers says what is wrong with the files
        settings = read_settings(folder / "tokenizer_config.json")
        if {"added_tokens_decoder", "fast_tokenizer_files"} & set(settings) or _files(folder, *_OLDER_TOKEN_LISTS):
            return {}
        with open(folder / "tokenizer.json", encoding="utf-8") as file:
            start = file.read(_BEFORE_VOCABULARY)
        if found := re.search(r'"added_tokens"\s*:\s*(?=\[)', start):
            tokens, _ = json.JSONDecoder().raw_decode(start, found.end())
            return {"added_tokens_decoder": {token.pop("id"): token for token in tokens}}
    return {}


def _files(folder: Path, *patterns: str) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]
