"""For the tests and the benchmark: the pack as Ray's workers need it, and a Ray in a process of its own."""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from .environment import with_path
from .pack import ROOT, copy_pack
from .parity import noise

# A background job ignores Ctrl+C, and its children would inherit that.
COMMAND_LINE = """
import signal
from fovea_vlm.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
raise SystemExit(main())
"""
_HOLD = """
import sys
from fovea_vlm.engine.tasks.ray_session import LOCAL, ray_session
with ray_session(LOCAL) as session:
    print(session.address_info["gcs_address"], flush=True)
    sys.stdin.read()
"""


@contextmanager
def as_installed() -> Iterator[dict[str, str]]:
    """An environment in which any process can import `fovea_vlm`, and Ray leaves no logs or token behind."""
    with TemporaryDirectory(prefix="ray") as home:  # short, since the paths of Ray's sockets must be
        copy_pack(Path(home, "site", "fovea_vlm"))
        own = {"RAY_TMPDIR": home, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        yield with_path(Path(home, "site"), ROOT / "tools") | own


@dataclass
class LocalRay:
    address: str
    environment: dict[str, str]  # for a program that joins it
    holder: psutil.Process

    def processes(self) -> list[psutil.Process]:
        return [self.holder, *self.holder.children(recursive=True)]


@contextmanager
def local_ray(environment: dict[str, str]) -> Iterator[LocalRay]:
    """Started as `fovea caption --ray` starts it."""
    command, home = [sys.executable, "-c", _HOLD], environment["RAY_TMPDIR"]
    with subprocess.Popen(command, cwd=home, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdin and holder.stdout
        if not (address := holder.stdout.readline().decode().strip()):
            raise RuntimeError("Ray did not start.")
        # Without the first, a program that joins would take 127.0.0.1 to mean this machine's outer address.
        joining = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        ray = LocalRay(address, environment | joining, psutil.Process(holder.pid))
        try:
            yield ray
        finally:
            processes = ray.processes()
            holder.stdin.close()
            if left := survivors(processes):
                raise RuntimeError(f"Ray left processes behind: {left}")


def survivors(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Those that do not end by themselves, which are then killed."""
    for _ in range(1800):  # after a kill, two of them take over a minute
        if not (processes := list(filter(_is_alive, psutil.wait_procs(processes, 0.1)[1]))):
            break
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return processes


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)  # in a container, nobody may collect orphans
    return False


def million_names(folder: Path) -> None:
    """Hard links to a few small images, so that they cost no space."""
    folder.mkdir()
    for first in range(0, 1_000_000, 1000):
        noise(64, 64, first).save(image := f"{folder}/{first:07}.png")
        for number in range(first + 1, first + 1000):
            os.link(image, f"{folder}/{number:07}.png")


def peak_gib(process: psutil.Process) -> float:
    """The most memory that it has held. Linux only."""
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20
