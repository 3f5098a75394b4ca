"""What runs beside each GPU in a folder run on Ray. It only reads, so Ray may repeat whatever it was doing."""

from __future__ import annotations

import json
import os
import socket
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from ...errors import FoveaError
from ..request import Request
from .dataset_survey import request_about
from .shared_run import SharedRun

if TYPE_CHECKING:
    from ..vlm import Vlm


class FolderWorker:
    """A batch is one row of JSON, which unlike Arrow's strings can hold a file name that is not UTF-8."""

    def __init__(
        self, load: Callable[[], Vlm], root: Path, some_files: Sequence[str], template: Request, batch_size: int
    ) -> None:
        self._root, self._template, self._name = root, template, uuid.uuid4().hex
        self._problem = ""
        try:
            if not any(os.path.lexists(root / file) for file in some_files):
                raise FoveaError(f"The files in {root} are not there. Mount it at that path on every machine.")
            self._run = SharedRun(load, template, batch_size)
        except FoveaError as error:  # raised here, it would reach the user inside pages of Ray's tracebacks
            self._problem = f"On {socket.gethostname()}: {error}"

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, list[str]]:
        result = {"problem": self._problem} if self._problem else self._answer(**json.loads(batch["json"][0]))
        return {"json": [json.dumps(result)]}

    def _answer(self, first: int, files: list[tuple[str, str]]) -> dict[str, Any]:
        started = monotonic()
        replies = self._run.answer(request_about(self._root, self._template, *file) for file in files)
        return {
            "first": first,
            "replies": [str(reply) if isinstance(reply, FoveaError) else vars(reply) for reply in replies],
            "seconds": monotonic() - started,
            "worker": self._name,
            "report": self._run.report,
        }
