"""The custom ops and the soak, on the GPU inside the real server."""

import pytest

from workbench.hosting import assert_custom_ops_work, freed, start_gpu_server
from workbench.soak import soak

pytestmark = [pytest.mark.gpu, pytest.mark.server, pytest.mark.xdist_group("gpu server")]
MIB = 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_gpu_server(tmp_path_factory.mktemp("comfyui")) as server:
        yield server


def test_another_pack_calls_the_custom_ops(server):
    server.wait_until_ready()
    assert_custom_ops_work(server, "cuda")


def test_2000_mixed_runs_leave_memory_flat(server):
    rounds = soak(server, rounds=5, backends=10)
    end = freed(server, forget=True)
    settled, last = rounds[1], rounds[-1]
    assert last["vram"] > end["vram"]  # so it did run on the GPU
    assert last["vram"] - max(rounds[0]["vram"], settled["vram"]) < 2 * MIB
    assert last["host"] - settled["host"] < 128 * MIB
    assert last["alive"] == settled["alive"]
