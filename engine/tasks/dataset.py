"""Captions a folder: a Survey chooses the files, the model answers, and each answer is committed as it ends."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from ..request import Request
from .dataset_commit import Answered, Outcome, commit
from .dataset_pace import Pace
from .dataset_report import Tally
from .dataset_survey import Options, Survey

if TYPE_CHECKING:
    from ..chat.answer import Answer
    from ..runtime.context import Watch
    from ..vlm import Vlm

Progress = Callable[[int, int, float], None]  # files done, their total, and seconds left
_MOST_UNWRITTEN = 256  # two full batches; beyond that the GPU waits for the disk
_LATEST = 6


def caption_folder(
    vlm: Vlm,
    folder: Path,
    template: Request,
    *,
    progress: Progress | None = None,
    watch: Watch | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Asks `template` about every file, and returns the report. `options` are the fields of Options."""
    survey = Survey(folder, template, Options(**options), vlm.weights.name + vlm.weights.lora)
    return Captioning(survey).run(vlm, progress, watch)


def check_question(vlm: Vlm, template: Request) -> None:
    """A bad schema or a model that cannot see is said once, not blamed on every file."""
    vlm.prompter.build(replace(template, images=(Image.new("RGB", (64, 64)),)))


def status_line(tally: Tally, separator: str, seconds_left: float | None, is_upper_bound: bool = False) -> str:
    """Such as "12 of 300, 0:01:30 left"."""
    count = f"{tally.done:,} of {len(tally.survey.pending):,}"
    if seconds_left is None:
        return count
    return f"{count}{separator}{'at most ' * is_upper_bound}{timedelta(seconds=round(seconds_left))} left"


class Captioning:
    """One process's pass over a survey. `tally`, `pace` and `latest` may be read while it runs."""

    def __init__(self, survey: Survey) -> None:
        self.survey, self.tally = survey, Tally(survey)
        self.pace = Pace(len(survey.pending), survey.template.max_tokens)
        self.latest: tuple[Outcome, ...] = ()  # a few, the newest first
        self._unwritten: deque[tuple[Answered, float]] = deque()  # each with the seconds left at its end
        self._failure: BaseException | None = None
        self._stopped = False

    def run(self, vlm: Vlm, progress: Progress | None = None, watch: Watch | None = None) -> dict[str, Any]:
        """`watch` sees every token. `progress` follows each file to the disk, on that thread. Either may raise."""
        try:
            report = self._answer(vlm, progress, watch)
        except BaseException:
            self._stopped = True
            raise
        return self.tally.completed(report)

    def _answer(self, vlm: Vlm, progress: Progress | None, watch: Watch | None) -> dict[str, Any]:
        survey, jobs = self.survey, self.survey.pending

        def follow(index: int, answer: Answer | None) -> None:
            self._stop_on_failure()
            if answer is not None:
                self.pace.token(index, len(answer.tokens))
            if watch:
                watch(index, answer)

        check_question(vlm, survey.template)
        requests, batch_size = map(survey.request, jobs), survey.options.batch_size
        run = vlm.run(requests, count=len(jobs), batch_size=batch_size, watch=follow, reuse_features=False)
        writes: deque[Future[None]] = deque()
        # Leaving the block waits for the writer, so a cancelled run keeps every answer that had ended.
        with ThreadPoolExecutor(1, "fovea-writer") as writer, closing(run):
            for index, reply in run:
                self.pace.end(index)
                self._unwritten.append(((jobs[index], reply), self.pace.seconds_left()))
                writes.append(writer.submit(self._write, progress))
                if len(writes) > _MOST_UNWRITTEN:
                    writes.popleft().result()
                self._stop_on_failure()
            report = run.report()
        self._stop_on_failure()
        return report

    def status(self, separator: str) -> str:
        """Call it from `watch`, or after the run."""
        known = self.pace.is_measured and not self._stopped
        return status_line(self.tally, separator, self.pace.seconds_left() if known else None, self.pace.is_upper_bound)

    def _write(self, progress: Progress | None) -> None:
        """All that have ended by now, so a disk that falls behind has less to do for each."""
        if self._failure or not self._unwritten:
            return
        try:
            answered, estimates = zip(*[self._unwritten.popleft() for _ in range(len(self._unwritten))], strict=True)
            first = self.tally.done + 1
            for outcome in commit(self.survey, answered):
                self.latest = (outcome, *self.latest[: _LATEST - 1])
                self.tally.add(outcome)
            for done, seconds_left in enumerate(estimates, first):
                if progress:
                    progress(done, len(self.survey.pending), seconds_left)
        except BaseException as error:  # ComfyUI's cancel is no Exception
            self._failure = error

    def _stop_on_failure(self) -> None:
        if self._failure:
            raise self._failure
