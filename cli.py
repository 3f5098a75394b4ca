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
from functools import partial
from pathlib import Path
from typing import Any

from .cli_flags import CUSTOM_SAMPLING, parser
from .cli_model import load_model
from .cli_parts import Status, say
from .engine.chat.presets import prompt_for
from .engine.limits import MAX_COUNT, validate
from .engine.request import Clip, Reply, Request
from .engine.tasks.dataset_files import Dataset, about_file, is_video
from .engine.tasks.enhancement import enhancement
from .errors import FoveaError
from .printable import printable


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # redirected on Windows, they would use the old code page
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    flags = parser().parse_args(argv)
    try:
        commands = {"describe": _describe, "caption": _caption, "restore": _restore, "doctor": _doctor}
        return commands[flags.command](flags)
    except FoveaError as error:
        say(str(error))
        return 1
    except ModuleNotFoundError as error:
        say(f"{error}. Install PyTorch and torchvision for your GPU, and Fovea's requirements.txt.")
        return 1
    except KeyboardInterrupt:
        say("Stopped.")
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _describe(flags: argparse.Namespace) -> int:
    if not 1 <= flags.count <= MAX_COUNT:
        raise FoveaError(f"--count must be from 1 to {MAX_COUNT}, not {flags.count}.")
    questions = _requests(flags)
    for question in questions:
        validate(question)  # a mistake should not cost a download
    requests = [variation for question in questions for variation in question.variations(flags.count)]
    _check_report_file(flags.report)
    files = [f"{printable(str(file), '')}: " for file in flags.files] if len(questions) > 1 else [""]
    names = [file for file in files for _ in range(flags.count)]
    outcomes, shown, answered = {}, 0, 0
    with closing(load_model(flags).run(requests)) as run:
        for index, outcome in run:
            outcomes[index] = outcome
            while shown in outcomes:
                answered += _print_answer(names[shown], outcomes[shown])
                shown += 1
        replies = [reply for _, reply in sorted(outcomes.items()) if not isinstance(reply, FoveaError)]
        _conclude(run.report(replies), flags)
    return int(answered < len(requests))


def _print_answer(name: str, reply: Reply | FoveaError) -> bool:
    if isinstance(reply, FoveaError):
        say(printable(f"{name}{reply}", ""))
        return False
    if reply.finish_reason == "length":
        say(f"{name}The answer was truncated. Raise --max-tokens.")
    if not reply.text.strip():
        say(f"{name}The answer is empty. Ask in other words, or try another --seed.")
    print(f"{name}{printable(reply.text)}", flush=True)
    return bool(reply.text.strip())


def _requests(flags: argparse.Namespace) -> list[Request]:
    question, files = _question(flags), flags.files
    if missing := [file for file in files if not os.path.isfile(file)]:
        raise FoveaError(f"There is no file {missing[0]}. Check the path; for a folder, use `fovea caption`.")
    if flags.target:
        return [_enhancement(flags, question)]
    if not files:
        if not flags.prompt.strip():
            raise FoveaError("Name an image or a video, or ask about text alone with --prompt.")
        return [question]
    if flags.batch_mode == "each":
        return [about_file(question, file) for file in files]
    if any(map(is_video, files)):
        raise FoveaError(f"--batch-mode {flags.batch_mode} takes images only. Leave it out for video files.")
    if flags.batch_mode == "together":
        return [replace(question, images=files)]
    if not flags.fps > 0:
        raise FoveaError("--fps must be above 0.")
    from .engine.media.images import as_rgb

    frames = [as_rgb(file) for file in files]
    return [replace(question, video=Clip(frames, [index / flags.fps for index in range(len(frames))]))]


def _enhancement(flags: argparse.Namespace, question: Request) -> Request:
    """As Enhance Prompt asks, but for the flags that were given."""
    if any(map(is_video, flags.files)):
        raise FoveaError("--target takes images only. Leave out the video files.")
    given = {
        field.name: value
        for field in fields(Request)
        if field.name != "prompt" and (value := getattr(question, field.name)) != field.default
    }
    return replace(enhancement(flags.prompt, flags.target, flags.files), **given)


def _caption(flags: argparse.Namespace) -> int:
    from .cli_ray import caption_on_ray, check_ray_flags
    from .engine.tasks.dataset import Captioning
    from .engine.tasks.dataset_report import Tally
    from .engine.tasks.dataset_shard import shard_named
    from .engine.tasks.dataset_survey import Options, Survey
    from .engine.tasks.reports import without_a_model

    options = Options(**{field.name: getattr(flags, field.name) for field in fields(Options)})
    shard = None if flags.shard is None else shard_named(flags.shard)
    if flags.ray is not None:
        check_ray_flags(flags)
    model = flags.model + ("" if flags.lora == "none" else f" + {flags.lora} x {flags.lora_strength:g}")
    survey = Survey(flags.folder, _question(flags), options, model, shard=shard)  # a mistake should not cost a download
    _check_report_file(flags.report)
    if not survey.pending:
        say("There is nothing to caption, so no model was loaded.")
        report = without_a_model(flags.model) | Tally(survey).conclude()
    elif flags.ray is not None:
        report = caption_on_ray(survey, flags)
    else:
        captioning, vlm = Captioning(survey), load_model(flags)
        with Status().following(partial(captioning.status, ", ")) as show:
            report = captioning.run(vlm, watch=show)
    for failure in report["failed"]:
        say(printable(f"{failure['file']}: {failure['reason']}", ""))
    _conclude(report, flags)
    print(
        f"{report['written']} written ({len(report['cut'])} truncated), "
        f"{report['skipped']} skipped, {len(report['failed'])} failed"
    )
    return int(bool(report["failed"]))


def _restore(flags: argparse.Namespace) -> int:
    from .engine.tasks.dataset_history import History

    history = History(Dataset(flags.folder))
    undo = history.last()
    say(printable(f"Undoing {undo}.", ""))
    result = history.restore(undo)
    for line in (*(f"{caption} was edited since, and stays." for caption in result.changed_since), *result.failed):
        say(printable(line, ""))
    print(result)
    return int(bool(result.failed))


def _doctor(flags: argparse.Namespace) -> int:
    from .engine.diagnostics.doctor import diagnose

    if not flags.model and vars(flags) != vars(parser().parse_args(["doctor", f"--device={flags.device}"])):
        raise FoveaError("--precision, --mmproj and --lora describe a model. Name it with --model.")
    say("Checking the kernels. On a GPU, the first run compiles them all, which can take minutes.")
    findings = diagnose(flags.device)
    if flags.model:
        from .engine.diagnostics.model_check import examine_model

        try:
            findings["model"] = examine_model(load_model(flags), lambda name: say(f"Trying {name}."))
        except FoveaError as error:  # a model that does not load is what a bug report is about
            say(str(error))
            findings["model"] = {"ok": False, "model": flags.model, "error": str(error)}
        findings["ok"] = findings["ok"] and findings["model"]["ok"]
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
    custom = flags.sampling == "custom" or getattr(flags, "target", None)
    if not custom and any(values[name] != getattr(Request, name) for name in CUSTOM_SAMPLING):
        say("--temperature and its like have no effect without --sampling custom.")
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
        say(note)
    if flags.report:
        try:
            flags.report.write_text(_as_json(report) + "\n", "utf-8", "backslashreplace")
        except OSError as error:
            raise FoveaError(f"The report cannot be written to {flags.report}: {error.strerror}.") from error


def _as_json(value: dict[str, Any]) -> str:
    return printable(json.dumps(value, indent=2, ensure_ascii=False))
