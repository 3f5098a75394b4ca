"""The flags of the `fovea` command, named after the nodes' inputs."""

import argparse
import glob
import os
from pathlib import Path
from typing import Any

from .cli_model import add_model_flags, add_weight_flags
from .cli_parts import choice, flag, lines_flag
from .engine.chat.presets import presets
from .engine.request import Request
from .engine.tasks.dataset_survey import CHOICES
from .engine.tasks.enhancement import TARGETS

CUSTOM_SAMPLING = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="fovea", description="Fast captions and answers from vision-language models.")
    commands = top.add_subparsers(dest="command", required=True)

    describe = commands.add_parser("describe", help="print an answer about each image or video")
    describe.add_argument("files", nargs="*", action=_Files, metavar="FILE", help="none asks about text alone")
    choice(describe, "batch_mode", ("each", "together", "video"), "one answer each, one for all, or as a clip")
    flag(describe, "fps", 24.0, "the frame rate under --batch-mode video")
    flag(describe, "count", 1, "answers to each question, from --seed, --seed + 1 and so on")
    describe.add_argument("--target", choices=TARGETS, help="turn --prompt, and any images, into a prompt for this")

    caption = commands.add_parser("caption", help="write name.txt beside each image and video in a folder")
    caption.add_argument("folder", type=_path, metavar="FOLDER")
    flag(caption, "prefix", "", "put before every caption, such as a trigger word")
    flag(caption, "suffix", "", "put after every caption")
    choice(caption, "existing", CHOICES["existing"], "for files that have a caption")
    caption.add_argument("--recursive", action="store_true", help="caption the subfolders too")
    flag(caption, "batch_size", 0, "files at once; 0 follows the free memory")
    flag(caption, "extension", ".txt", "of the caption files, such as .caption")
    flag(caption, "pattern", "", 'only the files that match, such as "*.png" or "cats/*"')
    flag(caption, "limit", 0, "stop after this many files; 0 does all")
    lines_flag(caption, "redo_if", "of the files that have a caption, do those whose caption has this phrase")
    choice(caption, "line_breaks", CHOICES["line_breaks"], "auto joins an answer's lines, except for OCR and JSON")
    choice(caption, "export", CHOICES["export"], "also list all captions in one file, for Hugging Face datasets")
    caption.add_argument("--shard", metavar="I/N", help="do one of N parts of the folder; I counts from 0")
    caption.add_argument(
        "--ray", nargs="?", const="local", metavar="ADDRESS", help="use every GPU of this machine, or of a Ray cluster"
    )

    restore = commands.add_parser("restore", help="undo the last run in a folder; repeat it to go further back")
    restore.add_argument("folder", type=_path, metavar="FOLDER")

    for command in (describe, caption):
        command.add_argument("--report", type=_path, metavar="FILE", help="write the JSON report here")
        add_model_flags(command.add_argument_group("model"))
        _add_question_flags(command.add_argument_group("question"))
        _add_wording_flags(command.add_argument_group("wording"))

    doctor = commands.add_parser("doctor", help="check every kernel on this machine, and with --model, that model")
    add_weight_flags(doctor, "")
    return top


def _add_question_flags(group: argparse._ActionsContainer) -> None:
    ids = presets(None)
    flag(group, "preset", ids[0], f"{', '.join(ids)}, or your own .txt file")
    choice(group, "sampling", ("model", "greedy", "custom"), "the maker's settings, none, or the five below")
    choice(group, "thinking", ("auto", "on", "off"), "whether the model reasons first")
    for name, text in {
        "prompt": "your own question, in place of the preset",
        "system_prompt": "standing instructions",
        "max_tokens": "the longest answer, reasoning included",
        "seed": "change it for another answer",
        "max_megapixels": "larger images are shrunk to this",
        "max_frames": "a longer video is sampled evenly to this",
        "thinking_budget": "the most tokens of reasoning; 0 sets none",
        "json_schema": "a JSON Schema for the answer, or a .json file that holds one",
        **dict.fromkeys(CUSTOM_SAMPLING, "for custom sampling"),
    }.items():
        flag(group, name, getattr(Request, name), text)


def _add_wording_flags(group: argparse._ActionsContainer) -> None:
    flag(group, "instructions", "", "added to the preset or the prompt")
    flag(group, "start_with", "", "the answer's first words")
    lines_flag(group, "banned_phrases", "a phrase that the answer never has")
    flag(group, "presence_penalty", Request.presence_penalty, "above 0 discourages words that were already used")
    group.add_argument("--trim", action="store_true", help="end a truncated answer at its last whole sentence")


def _path(typed: str) -> Path:
    """Windows' shells leave ~ as it is, and turn the end of "C:\\photos\\" into a quote."""
    if not typed.strip('" '):  # an unset shell variable must not mean the current folder
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(typed.strip('"')))


class _Files(argparse.Action):
    """Expands *.jpg, which Windows' shells leave to the program."""

    def __call__(self, _: argparse.ArgumentParser, flags: argparse.Namespace, typed: Any, __: Any = None) -> None:
        flags.files = []
        for name in typed:
            matches = [] if os.path.exists(name) else sorted(glob.glob(os.path.expanduser(name)))
            flags.files += map(Path, matches or [name])
