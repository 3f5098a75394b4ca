"""Which runs get a new decode state. The CPU's attention stands in for the split-KV kernel."""

import gc
from unittest.mock import patch

import pytest

from fovea_vlm import Request, load
from fovea_vlm.engine.decoder.state import DecodeState
from fovea_vlm.engine.runtime import kept_state, sizing
from workbench.checkpoints import tiny_checkpoint
from workbench.drafting import saying

SPARE = 2**30


@pytest.fixture
def vlm(monkeypatch):
    gc.collect()
    monkeypatch.setattr(kept_state, "SPLIT_KV", "sdpa")
    monkeypatch.setattr(sizing, "spare_bytes", lambda _, beside: SPARE - beside)
    vlm = load(tiny_checkpoint("qwen3"), precision="fp32", device="cpu", speculation="off")
    list(vlm.generate(Request("Hi", max_tokens=1)))
    vlm.weights.resident.clear()
    return vlm


def made(vlm, *lengths, rows=1):
    """The capacities of the states that runs made, which may have answers of these lengths and end at once."""
    end = vlm.weights.processor.eos_token_id
    with patch.object(DecodeState, "__init__", autospec=True, side_effect=DecodeState.__init__) as init, saying([end]):
        for length in lengths:
            list(vlm.generate([Request("Hi", max_tokens=length)] * rows))
    return [call.args[5] for call in init.call_args_list]


def test_a_state_has_room_to_grow_and_serves_shorter_runs(vlm):
    assert made(vlm, 1100, 1400, 10, 1600, 1900, 1100, 2100, 2900) == [1536, 2048, 3072]


def test_a_long_runs_state_is_exact_and_serves_only_its_like(vlm):
    assert made(vlm, 3100, 3200, 10) == [3328, 256]


def test_a_batch_gets_what_it_needs(vlm):
    assert made(vlm, 1100, 1200, 10, rows=2) == [1280, 256]


@pytest.mark.parametrize("hindrance", ["attention", "failed check", "host weights", "memory"])
def test_no_more_slots_than_needed_where_they_would_change_sums_or_take_wanted_memory(vlm, monkeypatch, hindrance):
    assert made(vlm, 1600) == [2048]
    owner, name, value = {
        "attention": (kept_state, "SPLIT_KV", "another"),
        "failed check": (vlm.weights.kernels, "problems", ["A kernel failed."]),
        "host weights": (vlm.weights, "host_weights", [object()]),
        "memory": (sizing, "spare_bytes", lambda *_: -1),
    }[hindrance]
    monkeypatch.setattr(owner, name, value)
    assert made(vlm, 1100, 1200, 10) == [1280, 256]


def test_no_room_is_added_that_would_keep_the_state_from_being_kept(vlm, monkeypatch):
    monkeypatch.setattr(kept_state, "_ROOMY_CACHE_BYTES", 1)
    assert made(vlm, 1100) == [1280]
