"""Weights in pinned host memory, read inside the graphs."""

import pytest
import torch

from fovea_vlm import Request, load
from fovea_vlm.engine.loading import pinned
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.errors import FoveaError
from fovea_vlm.kernels.dispatch import mismatch
from fovea_vlm.kernels.reference.expert_cache import assign_slots
from workbench.checkpoints import tiny_checkpoint
from workbench.hidden import triton_hidden
from workbench.offloading import expert_cache_of, expert_room_of, logits_of, offloaded
from workbench.parity import logit_errors, uneven_requests

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(("family", "share"), [("qwen3_5_moe", 0.5), ("gemma4_26b", 0.07), ("qwen3_vl", 0.6)])
def test_graphed_logits_equal_those_of_the_model_that_fits_also_after_an_eviction(family, share):
    fits, weights = load(tiny_checkpoint(family), precision="int4"), offloaded(tiny_checkpoint(family), GPU, share)
    assert all(each.values.is_pinned() and each.scales.is_pinned() for each in weights.host_weights)
    for requests in (uneven_requests(True), [Request("Count to ten. " * 60, max_tokens=24)]):
        expected, _ = logits_of(fits, requests)
        weights.offload()
        for _ in range(2):  # the second time, prompts have graphs too
            with expert_room_of(600_000):
                found, report = logits_of(Vlm(weights), requests)
            assert (report["graph"], set(report["kernels"].values())) == (True, {"triton"}), report
            assert not [note for note in report["notes"] if "graph" in note]
            assert torch.equal(found, expected)
        assert family == "qwen3_vl" or expert_cache_of(weights).fetched_bytes()


@pytest.mark.parametrize(("family", "graphed"), [("qwen3_vl_moe", False), ("qwen3_vl", True)])
def test_without_triton_only_experts_lose_the_graph(family, graphed):
    with triton_hidden():
        errors, report = logit_errors(Vlm(offloaded(tiny_checkpoint(family), GPU, 0.5)), uneven_requests(True))
    assert (report["decoder"], report["graph"]) == ("fast", graphed) and torch.cat(errors).median() < 0.04
    assert any("only Triton can fetch" in note for note in report["notes"]) != graphed


@pytest.mark.parametrize(("layers", "experts"), [(48, 128), (40, 256)])
def test_slots_are_assigned_as_the_reference_does_at_full_size(layers, experts):
    dice = torch.Generator().manual_seed(0)
    slots = torch.randperm(layers * experts, generator=dice).view(layers, experts).int().to(GPU)
    slots[slots >= 11 * experts] = -1
    uses, moves = torch.zeros_like(slots), slots.new_zeros(2, 1 + experts)
    for turn in range(300):
        tokens = 1100 if turn % 25 == 0 else 1 + turn % 3
        chosen = torch.rand(tokens, experts, generator=dice).topk(8).indices.int().to(GPU)
        assert mismatch(assign_slots, chosen, slots, uses, turn % layers, moves) is None
        assign_slots(chosen, slots, uses, turn % layers, moves)
    assert moves[1, 0] > 2000


def test_memory_that_cannot_be_pinned_is_refused_with_its_cure(monkeypatch):
    monkeypatch.setattr(pinned, "_PORTABLE_AND_MAPPED", 2**20)  # no such flag, so the driver really refuses
    with pytest.raises(FoveaError, match=r"would not pin.*smaller model"):
        offloaded(tiny_checkpoint("qwen3"), GPU, 0.6)
    assert torch.ones(1, device=GPU).item() == 1
