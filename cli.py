"""The `fovea` command. Heavy libraries are imported only once the arguments are known to be good."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import fields, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .cli_flags import CUSTOM_SAMPLING, parser
from .cli_model import load_model
from .cli_parts import Status
from .engine.chat.presets import prompt_for
from .engine.request import Clip, Request
from .engine.tasks.dataset_files import VIDEOS, about_file, survey
from .errors import FoveaError

if TYPE_CHECKING:
    pass


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # redirected on Windows, they would use the old code page
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    flags = parser().parse_args(argv)
    try:
        return {"describe": _describe, "caption": _caption, "doctor": _doctor}[flags.command](flags)
    except FoveaError as error:
        _say(str(error))
        return 1
    except ModuleNotFoundError as error:
        _say(f"{error}. Install PyTorch and torchvision for your GPU, and Fovea's requirements.txt.")
        return 1
    except KeyboardInterrupt:
        _say("Stopped.")
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _describe(flags: argparse.Namespace) -> int:
    requests = _requests(flags)
    _check_report_file(flags.report)
    names = [f"{file}: " for file in flags.files] if len(requests) > 1 else [""]
    outcomes, shown = {}, 0
    with closing(load_model(flags).run(requests)) as run:
        for index, outcome in run:
            outcomes[index] = outcome
            while shown in outcomes:
                reply, name = outcomes[shown], names[shown]
                shown += 1
                if isinstance(reply, FoveaError):
                    _say(f"{name}{reply}")
                    continue
                if reply.finish_reason == "length":
                    _say(f"{name}The answer was truncated. Raise --max-tokens.")
                print(f"{name}{reply.text}", flush=True)
        replies = [reply for _, reply in sorted(outcomes.items()) if not isinstance(reply, FoveaError)]
        _conclude(run.report(replies), flags)
    return int(len(replies) < len(requests))


def _requests(flags: argparse.Namespace) -> list[Request]:
    question, files = _question(flags), flags.files
    if missing := [file for file in files if not os.path.isfile(file)]:
        raise FoveaError(f"There is no file {missing[0]}. Check the path; for a folder, use `fovea caption`.")
    if not files:
        if not flags.prompt.strip():
            raise FoveaError("Name an image or a video, or ask about text alone with --prompt.")
        return [question]
    if flags.batch_mode == "each":
        return [about_file(question, file) for file in files]
    if any(file.suffix.lower() in VIDEOS for file in files):
        raise FoveaError(f"--batch-mode {flags.batch_mode} takes images only. Leave it out for video files.")
    if flags.batch_mode == "together":
        return [replace(question, images=files)]
    if not flags.fps > 0:
        raise FoveaError("--fps must be above 0.")
    from .engine.media.images import as_rgb

    frames = [as_rgb(file) for file in files]
    return [replace(question, video=Clip(frames, [index / flags.fps for index in range(len(frames))]))]


def _caption(flags: argparse.Namespace) -> int:
    from .engine.tasks.dataset import caption_folder

    question = _question(flags)
    survey(flags.folder, flags.existing, flags.recursive)  # a wrong path should not cost a download
    _check_report_file(flags.report)
    status = Status()

    def show(done: int, total: int, seconds_left: float) -> None:
        status.show(f"{done} of {total}, {timedelta(seconds=round(seconds_left))} left", done == total)

    options = {name: getattr(flags, name) for name in ("prefix", "suffix", "existing", "recursive", "batch_size")}
    report = caption_folder(load_model(flags), flags.folder, question, progress=show, **options)
    for failure in report["failed"]:
        _say(f"{failure['file']}: {failure['reason']}")
    _conclude(report, flags)
    print(
        f"{report['written']} written ({len(report['cut'])} truncated), "
        f"{report['skipped']} skipped, {len(report['failed'])} failed"
    )
    return int(bool(report["failed"]))


def _doctor(flags: argparse.Namespace) -> int:
    from .engine.diagnostics.doctor import diagnose

    findings = diagnose(flags.device)
    print(_as_json(findings))
    return int(not findings["ok"])


def _question(flags: argparse.Namespace) -> Request:
    values = {field.name: getattr(flags, field.name) for field in fields(Request) if field.name in flags}
    own = Path(os.path.expanduser(flags.preset))
    preset, folder = (own.stem, own.parent) if own.suffix.lower() == ".txt" else (flags.preset, None)
    if folder and not os.path.isfile(own):
        raise FoveaError(f"There is no file {own}. Check the path of the preset.")
    values["prompt"] = prompt_for(preset, flags.prompt, folder)
    if flags.json_schema.lower().endswith(".json"):
        try:
            values["json_schema"] = Path(os.path.expanduser(flags.json_schema)).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise FoveaError(f"The schema {flags.json_schema} cannot be read as UTF-8 text: {error}") from error
        if not values["json_schema"].strip():
            raise FoveaError(f"The schema {flags.json_schema} is empty. Write a JSON Schema in it.")
    if flags.sampling != "custom" and any(values[name] != getattr(Request, name) for name in CUSTOM_SAMPLING):
        _say("--temperature and its like have no effect without --sampling custom.")
    return Request(**values)


def _check_report_file(file: Path | None) -> None:
    """`--report *.png`, typed as if it were a switch, must not cost a photo."""
    if file and not os.path.isdir(file.parent):
        raise FoveaError(f"The report cannot be written to {file}: there is no folder {file.parent}.")
    if file and os.path.isfile(file) and os.access(file, os.R_OK):
        with open(file, "rb") as earlier:
            if earlier.read(1) not in b"{":
                raise FoveaError(f"--report would replace {file}, which is no report. Name a new file after it.")


def _conclude(report: dict[str, Any], flags: argparse.Namespace) -> None:
    for note in report["notes"]:
        _say(note)
    if flags.report:
        try:
            flags.report.write_text(_as_json(report) + "\n", "utf-8", "backslashreplace")
        except OSError as error:
            raise FoveaError(f"The report cannot be written to {flags.report}: {error.strerror}.") from error


def _as_json(value: dict[str, Any]) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _say(text: str) -> None:
    print(f"fovea: {text}", file=sys.stderr)
