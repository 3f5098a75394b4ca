"""For the tests: a folder run whose answers are given, in this process or in one that is killed midway."""

import itertools
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .pack import load_pack

load_pack()

from fovea_vlm.engine.request import Reply, Request  # noqa: E402
from fovea_vlm.engine.tasks.dataset_commit import commit  # noqa: E402
from fovea_vlm.engine.tasks.dataset_report import Tally  # noqa: E402
from fovea_vlm.engine.tasks.dataset_survey import Options, Survey  # noqa: E402

_AT_ONCE = 3  # as from a writer that has fallen behind


def reply(text: str, truncated: bool = False) -> Reply:
    return Reply(text, "", "length" if truncated else "stop", 0, 0, 0, 0.0, 0.0)


def surveyed(folder: Path, prompt: str = "Describe it.", allowed: Sequence[Path] | None = None, **options: Any) -> Any:
    return Survey(folder, Request(prompt), Options(**options), "model", allowed)


def finish(survey: Any, answer: str | Callable[[str], Any] = "new") -> dict[str, Any]:
    """`answer` is a text, or gives the reply for a file's name."""
    tally = Tally(survey)
    for start in range(0, len(survey.pending), _AT_ONCE):
        jobs = survey.pending[start : start + _AT_ONCE]
        answered = [(job, reply(answer) if isinstance(answer, str) else answer(job.file)) for job in jobs]
        for outcome in commit(survey, answered):
            tally.add(outcome)
    return dict(tally.conclude())


def _die_at(step: int) -> None:
    """Before or after the system call of that number, among those that make a write last."""
    steps = itertools.count()

    def pass_a_step() -> None:
        if next(steps) == step:
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    def mortal(call: Callable[..., Any]) -> Callable[..., Any]:
        def calling(*arguments: Any) -> None:
            pass_a_step()
            call(*arguments)
            pass_a_step()

        return calling

    os.fsync, os.replace = mortal(os.fsync), mortal(os.replace)


if __name__ == "__main__":  # FOLDER STEP OPTIONS. Each answer holds the number of its process.
    _die_at(int(sys.argv[2]))
    planned = surveyed(Path(sys.argv[1]), **json.loads(sys.argv[3]))
    print(flush=True)
    sys.stdin.read()  # so that several can be made to start together
    print(json.dumps(finish(planned, f"new{os.getpid()}")))
