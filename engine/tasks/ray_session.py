"""Starts a private Ray on this machine or joins a cluster, and decides how many workers it can hold."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from ...errors import FoveaError

LOCAL = "local"
# Ray reads these when it is imported, and its processes inherit them.
_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}  # the second uploads the current folder
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # in spite of its name, on Linux too
_ONE_TRY = {"RAY_NUM_REDIS_GET_RETRIES": "1"}  # by default, a mistyped address is tried for a quarter of an hour


class Workers(NamedTuple):
    number: int
    threads: int  # of each
    on_gpu: bool


def check_ray(address: str) -> None:
    """Imports nothing, so that it can come before the survey of a large folder."""
    if not all(map(find_spec, ("ray", "pyarrow", "pandas"))):
        raise FoveaError('--ray needs Ray Data. Install it in Fovea\'s folder with: pip install ".[ray]"')
    if not address.strip() or "://" in address:
        raise FoveaError(
            f"--ray takes HOST:PORT of a cluster's head, or auto, not {address!r}. Run it on a machine of the cluster. "
            "For this machine alone, give no address."
        )


@contextmanager
def ray_session(address: str) -> Iterator[Any]:
    """For a process of its own: it sets environment variables, and Ray takes over SIGTERM."""
    os.environ.update(_ALWAYS | (_LOOPBACK if address == LOCAL else _ONE_TRY))
    import ray

    try:
        yield _connect(address)
    finally:
        ray.shutdown()


def _connect(address: str) -> Any:
    import ray

    # Ray puts the current folder on its workers' import path, where a dataset's or a checkout's files must not be.
    folder = os.getcwd()
    os.chdir(Path(sys.executable).parent)
    try:
        if address != LOCAL:
            return ray.init(address, logging_level=logging.ERROR)
        # With the dashboard and usage statistics off, Ray still starts their server, which asks the metadata
        # addresses of three clouds where it runs. No setting prevents that.
        with (
            patch("ray._private.node.Node.start_api_server"),
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # if Ray was imported earlier
        ):
            return ray.init(LOCAL, include_dashboard=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        cure = "Check the address with `ray status`, and run this on a machine of the cluster."
        what = f"started: {error}" if address == LOCAL else f"reached at {address}: {str(error).rstrip('.')}. {cure}"
        raise FoveaError(f"Ray cannot be {what}") from error
    finally:
        os.chdir(folder)


def workers_on(machines: Sequence[Mapping[str, float]], use_gpus: bool) -> Workers:
    """`machines` are Ray's resources. One worker a GPU; without any, one a machine or one for each OMP_NUM_THREADS."""
    typed = os.environ.get("OMP_NUM_THREADS", "")
    asked = int(typed) if typed.isdecimal() else 0
    if use_gpus and (
        shares := [(each.get("CPU", 0), int(each["GPU"])) for each in machines if each.get("GPU", 0) >= 1]
    ):
        threads = asked or max(1, min(int(cores // gpus) for cores, gpus in shares))
        return Workers(sum(gpus for _, gpus in shares), threads, True)
    if not (cores := [int(each["CPU"]) for each in machines if each.get("CPU", 0) >= 1]):
        raise FoveaError("This Ray has no machine that can run a worker. Add one with `ray start`, and run again.")
    threads = min(asked, max(cores)) or min(cores)
    return Workers(sum(each // threads for each in cores) if asked else len(cores), threads, False)
