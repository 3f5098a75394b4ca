"""The custom ops and the soak, on the GPU inside the real server."""

import pytest

from workbench.checkpoints import tiny_checkpoint
from workbench.hosting import Flow, add_model, assert_custom_ops_work, freed, start_gpu_server
from workbench.soak import soak
from workbench.tiny_drafters import with_head

pytestmark = [pytest.mark.gpu, pytest.mark.server, pytest.mark.xdist_group("gpu server")]
MIB = 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_gpu_server(tmp_path_factory.mktemp("comfyui")) as server:
        yield server


def test_another_pack_calls_the_custom_ops(server):
    server.wait_until_ready()
    assert_custom_ops_work(server, "cuda")


def test_a_draft_model_and_a_head_leave_the_gpu_and_come_back_with_the_model(server):
    with_head(tiny_checkpoint("qwen3_5"), server.home / "models" / "LLM" / "headed")
    add_model(server.home, "small", tiny_checkpoint("qwen3_5_moe"))
    server.wait_until_ready()
    for draft_model in ("none", "small"):
        texts = []
        for seed in range(2):
            flow = Flow(server)
            asked = flow.ask(
                flow.add("FoveaLoadModel", model="headed", draft_model=draft_model), prompt="Hi", seed=seed
            )
            flow.run()
            assert server.ask("/neighbour/memory")["loaded"] == 2 and flow.report(asked)["graph"]
            assert freed(server, forget=False)["vram"] < 96 * MIB  # cuBLAS's workspaces
            texts.append(flow.shown(asked))
        assert texts[0] == texts[1]
    freed(server, forget=True)


def test_2000_mixed_runs_leave_memory_flat(server):
    rounds = soak(server, rounds=5, backends=10)
    end = freed(server, forget=True)
    settled, last = rounds[1], rounds[-1]
    assert last["vram"] > end["vram"]  # so it did run on the GPU
    # What the last run leaves varies in a cycle of three rounds, as do the steps at which faults strike.
    assert last["vram"] - max(rounds[0]["vram"], settled["vram"]) < 2 * MIB
    assert last["heap"] - settled["heap"] < 16 * MIB and last["host"] - settled["host"] < 128 * MIB
    assert last["alive"] == settled["alive"]
