"""Finds or gets a browser for the page tests. Needs only the standard library."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

_ON_PATH = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "google-chrome-stable",
    "chrome",
    "microsoft-edge",
    "msedge",
)
_ON_MACOS = [
    f"{folder}/{name}.app/Contents/MacOS/{name}"
    for folder in ("/Applications", os.path.expanduser("~/Applications"))
    for name in ("Chromium", "Google Chrome", "Microsoft Edge")
]
_ON_WINDOWS = [
    os.path.expandvars(rf"%{folder}%\{maker}\Application\{program}.exe")
    for folder in ("ProgramFiles", "ProgramFiles(x86)", "LocalAppData")
    for maker, program in (("Chromium", "chrome"), (r"Google\Chrome", "chrome"), (r"Microsoft\Edge", "msedge"))
]
_APT = "apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core"


def installed_browser() -> str | None:
    return next(filter(None, map(shutil.which, (*_ON_PATH, *_ON_MACOS, *_ON_WINDOWS))), None)


def ensure_browser(python: Path) -> None:
    """Exits with the cure unless a browser starts. `python` has Playwright."""
    installers: list[str | list[str]] = [[str(python), "-I", "-m", "playwright", "install", "--no-shell", "chromium"]]
    if shutil.which("apt-get") and os.geteuid() == 0:
        installers.insert(0, _APT)  # first, since it brings the system libraries too
    while failure := _failure_to_start(python):
        if not installers:
            sys.exit(
                f"{failure}\nThe page tests need a browser, and none could be started or installed. Install Chrome, "
                "Edge or Chromium (on Debian: sudo apt-get install chromium), and run this again. "
                "The other steps need none: --only lint types oldest"
            )
        print("Installing Chromium for the page tests", flush=True)
        command = installers.pop(0)
        subprocess.call(command, shell=isinstance(command, str))


def _failure_to_start(python: Path) -> str | None:
    command = [str(python), "-m", "workbench.browser"]
    trial = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, errors="replace")
    return f"No browser starts:\n{trial.stderr[-1500:]}" if trial.returncode else None
