"""A model whose weights are partly in host memory gives the very logits that it gives when it fits."""

import gc
import mmap
import weakref
from dataclasses import replace

import pytest
import torch

from fovea_vlm import Request, load
from fovea_vlm.engine.decoder.expert_cache import least_bytes
from fovea_vlm.engine.decoder.layers import Decoder
from fovea_vlm.engine.families.registry import read_decoder
from fovea_vlm.engine.loading import pinned
from fovea_vlm.engine.loading.formats import Companions
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.errors import FoveaError
from fovea_vlm.kernels.formats.matrix import Matrix
from fovea_vlm.kernels.reference.expert_cache import assign_slots
from workbench.checkpoints import tiny_checkpoint
from workbench.drafting import Scripted, always_drafting, drafting_with, tokens_of
from workbench.gguf_files import rewritten, tiny_ggufs
from workbench.offloading import expert_cache_of, expert_room_of, logits_of, offloaded
from workbench.parity import uneven_requests

CPU = torch.device("cpu")
TEXT = Request("Hi", max_tokens=12, sampling="custom", temperature=1.5, seed=6)


def whole(family, **options):
    return load(tiny_checkpoint(family), precision="int4", device="cpu", **options)


def kinds_on_host(weights):
    return {"experts" if len(weight.shape) == 3 else "layers" for weight in weights.host_weights}


@pytest.mark.parametrize(
    ("family", "share", "kinds"),
    [
        ("qwen3_vl_moe", 0.1, {"experts"}),
        ("qwen3_5_moe", 0.5, {"experts", "layers"}),
        ("gemma4_26b", 0.05, {"experts"}),
        ("qwen3_vl", 0.6, {"layers"}),
        pytest.param("gemma4_e2b", 0.6, {"layers"}, marks=pytest.mark.full),
    ],
)
def test_a_batch_has_the_logits_of_the_model_that_fits(family, share, kinds):
    fits, weights = whole(family, speculation="off"), offloaded(tiny_checkpoint(family), CPU, share)
    requests = uneven_requests(True, tokens=9)
    assert kinds_on_host(weights) == kinds
    assert weights.nbytes + weights.host_bytes == fits.weights.nbytes
    found, report = logits_of(Vlm(weights, speculation="off"), requests)
    assert torch.equal(found, logits_of(fits, requests)[0]) and report["decoder"] == "fast"
    assert report["host_weights_gib"] == round(weights.host_bytes / 2**30, 3)
    stock = (Vlm(each, decoder="stock").prompt_logits(requests[0]) for each in (weights, fits.weights))
    assert torch.equal(*stock)


def test_a_gguf_whose_layers_differ_in_format(tmp_path):
    made = tiny_ggufs(["qwen3_vl_moe"])["qwen3_vl_moe"]
    file = rewritten(made.model, tmp_path / "mixed.gguf", ["Q4_0", "Q8_0", "Q5_1"])
    weights = offloaded(file, CPU, 0.3, Companions(mmproj=made.mmproj))
    assert "experts" in kinds_on_host(weights)
    expected, _ = logits_of(load(file, device="cpu", mmproj=made.mmproj, speculation="off"), [TEXT])
    assert torch.equal(logits_of(Vlm(weights, speculation="off"), [TEXT])[0], expected)


def test_a_larger_cache_fetches_less_and_changes_no_logit():
    weights = offloaded(tiny_checkpoint("qwen3_vl_moe"), CPU, 0.3)
    least, found = least_bytes(read_decoder(weights.model, weights.dtype).host_experts), []
    for room in (0, 2 * least, 2**40):
        weights.resident.clear()
        with expert_room_of(room):
            logits, _ = logits_of(Vlm(weights, speculation="off"), [TEXT])
        cache = expert_cache_of(weights)
        assert least <= cache.nbytes <= max(room, least)
        found.append((cache.fetched_bytes(), logits))
    (most, first), (some, second), (none, third) = found
    assert most > some > none == 0 and torch.equal(first, second) and torch.equal(first, third)


def test_the_most_used_experts_stay_through_prompts_and_rare_ones():
    slots, uses = torch.arange(24, dtype=torch.int32).view(3, 8), torch.zeros(3, 8, dtype=torch.int32)
    slots[slots >= 14], moves = -1, torch.zeros(2, 9, dtype=torch.int32)

    def step(*picks):
        fetched = []
        for layer in range(3):
            assign_slots(torch.tensor(picks, dtype=torch.int32), slots, uses, layer, moves)
            assert sorted(slots[slots >= 0].tolist()) == list(range(14)) and (slots[layer, picks] >= 0).all()
            fetched += moves[0, 1 : 1 + moves[0, 0]].tolist()
        return fetched

    assert 7 in step([7, 0])
    for rare in (1, 2, 3, 4, 5, 6):
        assert 7 not in step([7, rare])
    assert 7 not in step([0, 1], [2, 3], [4, 5], [6, 7]) + step([7, 0])


def test_a_chunk_of_a_prompt_fetches_each_matrix_once(monkeypatch):
    vlm, fetched = Vlm(offloaded(tiny_checkpoint("qwen3"), CPU, 0.6)), []
    request = replace(TEXT, prompt="word " * 150, max_tokens=1)
    vlm.prompt_logits(TEXT)  # the parity check
    fetch, forward = Matrix.fetched, Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda *given: fetched.append(0) or forward(*given))

    def counted(matrix, device):
        fetched[-1] += matrix.nbytes
        return fetch(matrix, device)

    monkeypatch.setattr(Matrix, "fetched", counted)
    vlm.prompt_logits(request)
    assert set(fetched) == {vlm.weights.host_bytes} and len(fetched) <= 2


def test_the_host_memory_goes_with_the_model(monkeypatch):
    blocks, allocate = [], pinned.np.frombuffer

    def noted(pages, *given, **options):
        if isinstance(pages, mmap.mmap):
            blocks.append(weakref.ref(pages))
        return allocate(pages, *given, **options)

    monkeypatch.setattr(pinned.np, "frombuffer", noted)
    vlm = Vlm(offloaded(tiny_checkpoint("qwen3_5_moe"), CPU, 0.5))
    tokens_of(vlm, TEXT)
    assert sum(len(block()) for block in blocks if block()) >= vlm.weights.host_bytes
    del vlm
    gc.collect()
    assert not any(block() for block in blocks)


def test_drafts_change_no_token():
    vlm = Vlm(offloaded(tiny_checkpoint("qwen3_5_moe"), CPU, 0.5))
    expected = tokens_of(whole("qwen3_5_moe", speculation="off"), TEXT)[0]
    with drafting_with(Scripted(expected, lambda place: place % 5 == 0)), always_drafting(3):
        tokens, report = tokens_of(vlm, TEXT)
    assert tokens == expected and report["speculation"]["accepted"]


def test_when_memory_runs_out_the_cache_gives_way_before_the_request():
    vlm = Vlm(offloaded(tiny_checkpoint("qwen3_vl_moe"), CPU, 0.3), speculation="off")
    with expert_room_of(2**40):
        expected, faults = tokens_of(vlm, TEXT)[0], []

        def strike(*_):
            if faults and faults.pop():
                raise torch.OutOfMemoryError("planted")

        with vlm.weights.model.get_input_embeddings().register_forward_hook(strike):
            faults[:] = [True, False, False]
            tokens, report = tokens_of(vlm, TEXT)
            assert tokens == expected and any("fewer experts" in note for note in report["notes"])
            tokens_of(vlm, TEXT)
            assert expert_cache_of(vlm.weights).share == 1
            faults[:] = [True, True]
            with pytest.raises(FoveaError, match="ran out of memory"):
                tokens_of(vlm, TEXT)
