"""Running out of memory on a GPU that is really full."""

from dataclasses import replace

import pytest
import torch

from fovea_vlm import Request, load
from fovea_vlm.engine.loading.load import load_weights
from fovea_vlm.engine.runtime import sizing
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.errors import FoveaError
from workbench.ballast import all_but
from workbench.checkpoints import full_size_checkpoint, tiny_checkpoint
from workbench.parity import noise

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]
MIB, GIB = 2**20, 2**30
# Its cache is large, and its schema ends it early.
ROOMY = Request(
    "Pick.", max_tokens=16000, sampling="custom", temperature=2, json_schema={"type": "string", "maxLength": 12}
)
IMAGES = Request("Describe them.", [noise(1024, 1024, seed) for seed in range(4)], max_tokens=8, sampling="greedy")


@pytest.fixture
def vlm():
    return load(tiny_checkpoint("qwen3_vl"), precision="fp32")  # so that no batch size rounds to another token


def answered(vlm, requests):
    run = vlm.run(requests, reuse_features=False)
    return [reply.text for reply in run.in_order()], run.report()


def test_the_batch_is_sized_to_what_is_free_and_halved_if_that_is_taken(vlm, monkeypatch):
    requests = [replace(ROOMY, seed=seed) for seed in range(32)]
    expected, roomy = answered(vlm, requests)
    assert roomy["batch_size"] == 32 and len(set(expected)) > 1
    with all_but(2 * GIB):
        texts, sized = answered(vlm, requests)
        assert texts == expected and 1 < sized["batch_size"] < 32
        assert not any("Memory ran out" in note for note in sized["notes"])
        monkeypatch.setattr(sizing, "free_bytes", lambda *_, **__: 60 * GIB)  # as if another program took it since
        texts, halved = answered(vlm, requests)
    assert texts == expected and halved["graph"]
    assert "Memory ran out at batch 32, so the run went on at 16." in halved["notes"]


@pytest.mark.parametrize("offloaded", [False, True])
def test_one_request_that_does_not_fit_names_the_cure_and_the_next_is_right(vlm, offloaded):
    expected, _ = answered(vlm, [IMAGES])
    before = torch.cuda.memory_allocated()
    if offloaded:
        vlm.weights.offload()
    with all_but(32 * MIB), pytest.raises(FoveaError, match="smaller precision"):
        answered(vlm, [IMAGES])
    texts, report = answered(vlm, [IMAGES])
    assert texts == expected and report["graph"] and report["notes"] == []
    assert torch.cuda.memory_allocated() <= before + MIB


def test_the_8b_model_runs_in_what_windows_leaves_of_8_gb():
    folder, room, reserve = full_size_checkpoint("Qwen3-VL-8B"), int(6.35 * GIB), 600 * MIB
    with all_but(room + reserve):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        weights = load_weights(folder, name="8B", device=torch.device("cuda", 0), capacity=room)
        weights.reserved_bytes = reserve
        run = Vlm(weights).run([Request("Describe it.", [noise(1024, 1024)])])
        report = run.report(list(run.in_order()))
        peak = torch.cuda.max_memory_allocated() - before
    print(f"Peak: {peak / GIB:.2f} GiB. {report}")
    assert (report["decoder"], report["graph"], report["replies"][0]["tokens"]) == ("fast", True, 512)
    assert peak <= room
