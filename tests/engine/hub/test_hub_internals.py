"""What Fovea relies on in huggingface-hub, and why it copies a model's bytes itself. Runs on the oldest version too.

When a test of what hf_hub_download cannot do fails, the library has learnt it, and our code for it can go.
"""

import re
from pathlib import Path

import pytest
from huggingface_hub import constants, get_session, hf_hub_download
from huggingface_hub.utils import tqdm

from fovea_vlm.engine.hub import hub_internals
from fovea_vlm.engine.hub.resolve import resolve
from fovea_vlm.errors import FoveaError
from workbench.mock_hub import mock_hub
from workbench.pack import ROOT

ID, WEIGHTS = "maker/model", "model.safetensors"
CHUNK = constants.DOWNLOAD_CHUNK_SIZE
CONTENT = bytes(range(256)) * (3 * CHUNK // 256)


class Cancel(BaseException):
    pass


class CancelsAtTheSecondChunk(tqdm):
    chunks = 0

    def update(self, n=1):
        self.chunks += 1
        if self.chunks == 2:
            raise Cancel


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_nobody")
        server.commit = server.publish(ID, {WEIGHTS: CONTENT, "config.json": b"{}"})
        yield server


@pytest.fixture(params=["folder", "cache"])
def fetch(hub, tmp_path, request):
    folder = tmp_path / "model" if request.param == "folder" else None
    return lambda **options: Path(hf_hub_download(ID, WEIGHTS, revision=hub.commit, local_dir=folder, **options))


def test_hf_hub_download_can_be_cancelled_but_cannot_resume_in_the_next_run(hub, fetch):
    with pytest.raises(Cancel):
        fetch(tqdm_class=CancelsAtTheSecondChunk)
    assert fetch().read_bytes() == CONTENT
    assert hub.fetched == [(WEIGHTS, 0), (WEIGHTS, 0)]


def test_hf_hub_download_resumes_a_dropped_connection_within_one_run(hub, fetch):
    hub.bytes_per_connection = 2 * CHUNK
    assert fetch().read_bytes() == CONTENT
    assert hub.fetched == [(WEIGHTS, 0), (WEIGHTS, 2 * CHUNK)]


def test_hf_hub_download_keeps_damaged_bytes(hub, fetch):
    hub.garbles = True
    kept = fetch().read_bytes()
    assert len(kept) == len(CONTENT) and kept != CONTENT


def test_a_refusal_that_hf_hub_download_wraps_is_still_explained(hub, tmp_path):
    hub.file_status = 403
    with pytest.raises(FoveaError, match=r"status 403\. Check its spelling and that you may use it"):
        resolve(ID, [tmp_path / "LLM"])


def test_the_headers_carry_the_users_token(hub):
    assert hub_internals.build_hf_headers()["authorization"] == "Bearer hf_nobody"


def test_the_http_library_is_the_one_behind_the_session():
    assert isinstance(get_session(), hub_internals.httpx.Client)


def test_the_constants_name_the_cache_and_a_timeout(hub):
    fetched = Path(hf_hub_download(ID, "config.json", revision=hub.commit))
    assert fetched.parent == Path(hub_internals.constants.HF_HUB_CACHE, "models--maker--model/snapshots", hub.commit)
    assert hub_internals.constants.HF_HUB_DOWNLOAD_TIMEOUT > 0


def test_no_other_file_imports_the_librarys_internals():
    internal = re.compile(r"huggingface_hub(\.\w+ import| import .*\b(constants|utils)\b)|\bhub\.(constants|utils)\b")
    sources = [*ROOT.glob("*.py"), *(file for top in ("engine", "nodes") for file in (ROOT / top).rglob("*.py"))]
    assert [file.name for file in sources if internal.search(file.read_text("utf-8"))] == ["hub_internals.py"]
