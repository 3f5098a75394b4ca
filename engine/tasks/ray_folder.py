"""Captions a folder on Ray Data. Workers answer, and this process alone commits, so no caption is written twice."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from time import monotonic
from typing import TYPE_CHECKING, Any

from ...errors import FoveaError
from ..request import Reply
from .dataset import status_line
from .dataset_commit import commit
from .dataset_report import Tally
from .dataset_survey import Survey
from .ray_session import workers_on
from .ray_worker import FolderWorker
from .reports import Report, merged

if TYPE_CHECKING:
    from ..vlm import Vlm

_FILES_A_CALL = {True: 64, False: 8}  # on a GPU and on the CPU
_MOST_CALLS = 8192  # before anything runs, Ray spends a millisecond and 6 KiB on each
_CALLS_AT_ONCE = 6  # in each worker: while a call waits for its longest answer, the next ones fill the batch
_FILES_TO_LOOK_FOR = 16


class RayCaptioning:
    """Needs a `ray_session`. `tally` may be read while it runs."""

    def __init__(self, survey: Survey, use_gpus: bool) -> None:
        import ray

        self.survey, self.tally = survey, Tally(survey)
        workers = workers_on([node["Resources"] for node in ray.nodes() if node["Alive"]], use_gpus)
        self.workers = workers._replace(number=min(workers.number, len(survey.pending)))
        self._seconds_left: float | None = None

    def run(self, load: Callable[[], Vlm], progress: Callable[[], None] = lambda: None) -> Report:
        """`load` is called once in each worker, and `progress` here after each caption."""
        survey, jobs, begun = self.survey, self.survey.pending, None
        reports: dict[str, Report] = {}
        try:
            with closing(self._results(load)) as results:
                for result in results:
                    if "problem" in result:
                        raise FoveaError(result["problem"])
                    begun = begun or monotonic() - result["seconds"]  # loading the model does not come again
                    known = reports.get(result["worker"], result["report"])  # calls end in any order
                    reports[result["worker"]] = max(result["report"], known, key=lambda each: each["seconds"]["total"])
                    done = self.tally.done + len(result["replies"])
                    self._seconds_left = (monotonic() - begun) / done * (len(jobs) - done)
                    answered = [
                        (jobs[index], FoveaError(reply) if isinstance(reply, str) else Reply(**reply))
                        for index, reply in enumerate(result["replies"], result["first"])
                    ]
                    for outcome in commit(survey, answered):
                        self.tally.add(outcome)
                        progress()
        except BaseException:
            self._seconds_left = None
            raise
        return self.tally.completed(merged(list(reports.values())) | {"workers": len(reports)})

    def status(self, separator: str) -> str:
        return status_line(self.tally, separator, self._seconds_left)

    def _results(self, load: Callable[[], Vlm]) -> Generator[dict[str, Any], None, None]:
        import ray.data
        from ray.exceptions import RayError

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.execution_no_progress_timeout_s = -1  # a download may take longer than Ray's half hour
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # what stops a run is raised as well
        survey, workers = self.survey, self.workers
        some_files = [job.file for job in survey.pending[:_FILES_TO_LOOK_FOR]]
        answers = ray.data.from_blocks(list(self._blocks())).map_batches(
            FolderWorker,
            fn_constructor_args=(load, survey.dataset.root, some_files, survey.template, survey.options.batch_size),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(
                size=workers.number,
                max_tasks_in_flight_per_actor=_CALLS_AT_ONCE,
                max_concurrent_calls_per_actor=_CALLS_AT_ONCE,
                enable_true_multi_threading=True,
            ),
            num_gpus=int(workers.on_gpu),
            num_cpus=0 if workers.on_gpu else workers.threads,
            # Ray would leave a GPU's worker one thread, and each worker's bars would break up the status line.
            runtime_env={"env_vars": {"OMP_NUM_THREADS": str(workers.threads), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}},
        )
        try:
            for batch in answers.iter_batches(batch_size=None, prefetch_batches=0):
                yield from map(json.loads, batch["json"])
        except RayError as error:
            raise FoveaError(
                f"A worker failed: {error}\nEvery machine needs the same Fovea, PyTorch and Ray. The captions so far "
                "are written, and the same command goes on with the rest."
            ) from error

    def _blocks(self) -> Iterator[Any]:
        import pyarrow

        jobs, workers = self.survey.pending, self.workers
        # Smaller for a small folder, so that the first worker to be ready does not take it all.
        size = max(1, min(_FILES_A_CALL[workers.on_gpu], len(jobs) // (workers.number * _CALLS_AT_ONCE)))
        size = max(size, -(-len(jobs) // _MOST_CALLS))
        for first in range(0, len(jobs), size):
            files = [(job.file, job.old_caption) for job in jobs[first : first + size]]
            yield pyarrow.table({"json": [json.dumps({"first": first, "files": files})]})
