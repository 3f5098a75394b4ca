"""Turns the model's answer about one file into its caption on disk. Any process may do so, and do so twice."""

from typing import Literal, NamedTuple

from ...errors import FoveaError
from ..limits import check_characters
from ..request import Reply
from .dataset_files import caption_text, version_of
from .dataset_history import ADDING, Change, ChangedMeanwhile, History
from .dataset_marks import Mark, set_marks
from .dataset_store import DiskError
from .dataset_survey import Job, Survey, placeholders
from .dataset_text import compose, filled


class Outcome(NamedTuple):
    job: Job
    state: Literal["written", "changed_meanwhile", "failed"]
    text: str  # the caption, or why there is none
    truncated: bool = False
    same: bool = False  # as the caption that it replaced


def commit(survey: Survey, job: Job, reply: Reply | FoveaError) -> Outcome:
    """Raises only if the disk takes no more."""
    dataset = survey.dataset
    try:
        if isinstance(reply, FoveaError):
            raise reply.with_traceback(None)
        text = _caption(survey, job, reply)
        content = text.encode()
        for error in History(dataset).change(survey.run.name, [Change(job.caption, job.version, content)]).values():
            raise error
    except DiskError:
        raise
    except ChangedMeanwhile as error:
        return Outcome(job, "changed_meanwhile", str(error))
    except FoveaError as error:
        set_marks(dataset, [Mark(job.file, "failed", job.version, str(error))])
        return Outcome(job, "failed", str(error))
    version, truncated = version_of(content), reply.finish_reason == "length"
    # The old caption's truncation stays on record, for a restore.
    lifted = [Mark(job.file, kind, None) for kind in job.marks if kind != "truncated" or version == job.version]
    set_marks(dataset, lifted + [Mark(job.file, "truncated", version)] * truncated)
    return Outcome(job, "written", text, truncated, version == job.version)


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
