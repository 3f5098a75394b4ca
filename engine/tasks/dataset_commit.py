"""Turns the model's answers into captions on disk. Any process may do so, and do so twice."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from ...errors import FoveaError
from ..limits import check_characters
from ..request import Reply
from .dataset_files import caption_text, version_of
from .dataset_history import ADDING, Change, ChangedMeanwhile, History
from .dataset_marks import Mark, set_marks
from .dataset_survey import Job, Survey, placeholders
from .dataset_text import compose, filled

Answered = tuple[Job, Reply | FoveaError]
_State = Literal["written", "changed_meanwhile", "failed"]


class Outcome(NamedTuple):
    job: Job
    state: _State
    text: str  # the caption, or why there is none
    truncated: bool = False
    same: bool = False  # as the caption that it replaced


def commit(survey: Survey, answered: Iterable[Answered]) -> list[Outcome]:
    """Several share one wait for the history to reach the disk. Raises only if the disk takes no more."""
    dataset = survey.dataset
    outcomes = {job.caption: _outcome(survey, job, reply) for job, reply in answered}
    ready = [each for each in outcomes.values() if each.state == "written"]
    changes = [Change(each.job.caption, each.job.version, each.text.encode()) for each in ready]

    def mark(caption: str) -> None:  # at once, or a crash would leave truncated captions unmarked
        set_marks(dataset, _marks_of(outcomes[caption]), has_lock=True)

    for caption, error in History(dataset).change(survey.run.name, changes, mark).items():
        state: _State = "changed_meanwhile" if isinstance(error, ChangedMeanwhile) else "failed"
        outcomes[caption] = Outcome(outcomes[caption].job, state, str(error))
    failed = (each for each in outcomes.values() if each.state == "failed")
    set_marks(dataset, (Mark(each.job.file, "failed", each.job.version, each.text) for each in failed))
    return list(outcomes.values())


def _outcome(survey: Survey, job: Job, reply: Reply | FoveaError) -> Outcome:
    """As it will be if the caption can be written."""
    if isinstance(reply, FoveaError):
        return Outcome(job, "failed", str(reply))
    try:
        text = _caption(survey, job, reply)
    except FoveaError as error:
        return Outcome(job, "failed", str(error))
    return Outcome(job, "written", text, reply.finish_reason == "length", version_of(text.encode()) == job.version)


def _marks_of(written: Outcome) -> list[Mark]:
    """The old caption's truncation stays on record, for a restore."""
    job = written.job
    lifted = [Mark(job.file, kind, None) for kind in job.marks if kind != "truncated" or written.same]
    return lifted + [Mark(job.file, "truncated", version_of(written.text.encode()))] * written.truncated


def answer_of(reply: Reply) -> str:
    if not reply.text.strip():
        if reply.finish_reason == "length":
            raise FoveaError("max_tokens ran out before the answer began. Raise it, or set a thinking_budget.")
        raise FoveaError("The model gave an empty answer. Try another prompt or seed.")
    return reply.text


def _caption(survey: Survey, job: Job, reply: Reply) -> str:
    answer, options = answer_of(reply), survey.options
    values = placeholders(survey.dataset.root, job.file, job.old_caption)
    old = caption_text(job.caption, survey.dataset.read(job.caption)) if options.existing in ADDING else ""
    prefix, suffix = filled(options.prefix, values), filled(options.suffix, values)
    check_characters(prefix + suffix)
    return compose(answer, old, existing=options.existing, prefix=prefix, suffix=suffix, keep_lines=survey.keep_lines)
