"""tools/check.py finds or gets a browser before its first step."""

import sys
from pathlib import Path

import check
import pytest

from workbench import chromium
from workbench.mock_hub import mock_hub

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere an empty PATH does not hide a browser")


@pytest.fixture
def steps_run(tmp_path, monkeypatch):
    """On a machine with no browser and no apt-get, whose downloads are refused."""
    ran = []
    monkeypatch.setattr(check, "python_with", lambda _: Path(sys.executable))
    monkeypatch.setattr(check, "STEPS", {name: lambda *_, name=name: not ran.append(name) for name in check.STEPS})
    with mock_hub() as refuser:
        refuser.status = 404
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("PLAYWRIGHT_BROWSERS_PATH", str(tmp_path))
        monkeypatch.setenv("PLAYWRIGHT_CHROMIUM_DOWNLOAD_HOST", refuser.url)
        monkeypatch.setenv("PLAYWRIGHT_DOWNLOAD_HOST", refuser.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield ran


def test_without_a_browser_it_stops_at_the_start_with_the_cure(steps_run, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["check.py"])
    with pytest.raises(SystemExit, match="Install Chrome, Edge or Chromium"):
        check.main()
    assert not steps_run


def test_the_other_steps_need_no_browser(steps_run, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["check.py", "--only", "lint", "types", "oldest"])
    assert (check.main(), steps_run) == (0, ["lint", "types", "oldest"])


def test_edge_on_the_path_will_do(tmp_path, monkeypatch):
    (tmp_path / "microsoft-edge").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert chromium.installed_browser() == str(tmp_path / "microsoft-edge")
