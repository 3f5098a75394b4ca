"""Adds up what became of a folder's files, closes the run, and says so."""

import logging
from typing import Any

from ...printable import printable
from .dataset_commit import Outcome
from .dataset_export import export
from .dataset_files import EXPORT, MASKS
from .dataset_history import ADDING, HISTORY, History
from .dataset_marks import compact_marks
from .dataset_survey import Survey

_NAMES_IN_A_NOTE = 3


class Tally:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.done = self.written = 0
        self.failed = dict(survey.failed)
        self.truncated: list[str] = []
        self.changed_meanwhile: list[str] = []
        self.same: list[str] = []

    def add(self, outcome: Outcome) -> None:
        file = outcome.job.file
        if outcome.state == "failed":
            self.failed[file] = outcome.text
        elif outcome.state == "changed_meanwhile":
            self.changed_meanwhile.append(file)
        else:
            self.written += 1
            self.same += [file] * outcome.same
        if outcome.truncated:
            self.truncated.append(file)
            # Logged at once, because a run that is stopped leaves no report.
            logging.getLogger("fovea").warning("Fovea: max_tokens truncated the caption of %s", printable(file, ""))
        self.done += 1

    def completed(self, report: dict[str, Any]) -> dict[str, Any]:
        """Concludes, and adds the folder's part to the model's report."""
        folder = self.conclude()
        return report | folder | {"notes": report["notes"] + folder["notes"]}

    def conclude(self) -> dict[str, Any]:
        """The folder's part of the report. From here on, the same settings start a new run."""
        survey, history = self.survey, History(self.survey.dataset)
        left_out = survey.left_out
        not_exported = export(survey.dataset) if survey.options.export != "none" else {}
        if survey.pending:
            compact_marks(survey.dataset)
        adds_nothing = survey.options.existing in ADDING and not self.written
        did_something = (self.written or survey.run.before) and not adds_nothing
        if (did_something or survey.shard) and not survey.beyond_limit:  # a run ends only when each shard has said so
            history.end(survey.run.name, survey.shard)
        return {
            "notes": self._notes(not_exported),
            "written": self.written,
            "skipped": survey.skipped + len(self.changed_meanwhile),
            "cut": sorted(self.truncated),
            "failed": [{"file": file, "reason": reason} for file, reason in sorted(self.failed.items())],
            "ignored": dict(left_out.ignored),
            "subfolders": left_out.subfolders,
            "remaining": survey.beyond_limit,
            "backup": str(history.store.path(HISTORY)) if self.written or survey.resumed else None,
        }

    def _notes(self, more: dict[str, list[str]]) -> list[str]:
        survey, left_out = self.survey, self.survey.left_out
        some = {
            "Not captioned": list(self.failed),
            "Truncated by max_tokens (raise it, then mark or delete these captions, and run again)": self.truncated,
            "Captioned again with the same result (change the seed, the sampling or the prompt)": self.same,
            "Left as they are, since you or another run changed their captions meanwhile": self.changed_meanwhile,
            "Empty captions, left as they are (delete them to have them written)": survey.empty,
            **more,
        }
        kinds = sorted(left_out.ignored.items())
        every = {
            "Subfolders, left out (turn on recursive for them)": left_out.subfolders,
            "Links to other folders, not followed": left_out.links,
            "OneTrainer's masks, left out": [f"{count} {kind}" for kind, count in kinds if kind in MASKS],
            "Other files, left out": [
                f"{count} {kind or 'without an extension'}" for kind, count in kinds if kind not in MASKS
            ],
        }
        notes = [f"{remark}: {_first_of(names)}." for remark, names in some.items() if names]
        notes += [f"{remark}: {', '.join(names)}." for remark, names in every.items() if names]
        if survey.options.export != "none" and not survey.pending:
            notes.append(f"There was nothing to caption. {EXPORT} is up to date.")
        if survey.resumed:
            notes.append(
                f"Already done with these settings, and skipped: {survey.resumed:,}. To do them again, undo that run "
                "or change a setting, such as the seed."
            )
        if survey.beyond_limit:
            notes.append(f"Files left for a later run: {survey.beyond_limit:,}. Set limit to 0 to do them all.")
        return [printable(note, "") for note in notes]


def _first_of(names: list[str]) -> str:
    rest = len(names) - _NAMES_IN_A_NOTE
    return ", ".join(sorted(names)[:_NAMES_IN_A_NOTE]) + (f" and {rest} more" if rest > 0 else "")
