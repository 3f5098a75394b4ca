import pytest
from huggingface_hub import constants

from workbench.hub_files import FILES, ID
from workbench.mock_hub import mock_hub


@pytest.fixture
def root(tmp_path):
    return tmp_path / "LLM"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_nobody")
        server.publish(ID, FILES)
        yield server
