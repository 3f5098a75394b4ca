"""A full-size Qwen3-VL-8B inside the real server, with its default allocator and dynamic VRAM.

Each test has a server of its own. They share one checkpoint of 17 GB.
"""

import json
import os
import shutil
import time

import pytest
import torch

from workbench import drawn_experts
from workbench.ballast import all_but
from workbench.checkpoints import full_size_checkpoint
from workbench.checkpoints.architectures import RELEASES
from workbench.hosting import Flow, freed, start_gpu_server
from workbench.parity import noise

pytestmark = [pytest.mark.gpu, pytest.mark.server]
GIB = 2**30
LIBRARY_WORKSPACES = GIB // 8  # cuBLAS keeps 32 MiB for each stream, whatever is unloaded


def install_model(server):
    """The server boots while the checkpoint is written."""
    checkpoint = full_size_checkpoint("Qwen3-VL-8B")
    folder = shutil.copytree(checkpoint, server.home / "models" / "LLM" / "full", copy_function=os.link)
    server.wait_until_ready()
    return folder


def caption(server, precision, sampler_gib=None, seed=0, image=0):
    """The text, the report, and what a sampler saw that ran first."""
    flow = Flow(server)
    vlm = flow.add("FoveaLoadModel", model="full", precision=precision)
    images = flow.add("NeighbourImages", first=image, width=1024, height=1024)
    if sampler_gib:
        vlm = flow.add("NeighbourSampler", after=vlm, gib=sampler_gib, seed=seed)
        seen = flow.add("PreviewAny", source=(vlm[0], 1))
    asked = flow.ask(vlm, images=images, max_tokens=32, seed=seed)
    flow.run()
    return flow.shown(asked)[0], flow.report(asked), json.loads(flow.shown(seen)[0]) if sampler_gib else None


def assert_fast(report):
    assert (report["decoder"], report["graph"]) == ("fast", True), report
    assert set(report["kernels"].values()) == {"triton"}, report
    assert set(report["attention"]["decode"]) == {"blackwell_fmha_split_kv"}, report
    assert report["replies"][0]["tokens"] == 32


def test_it_answers_is_evicted_and_answers_the_same(tmp_path):
    with start_gpu_server(tmp_path) as server:
        folder = install_model(server)
        start = server.ask("/neighbour/memory")["vram"]
        first, report, _ = caption(server, "bf16")
        loaded = server.ask("/neighbour/memory")["vram"]
        shutil.rmtree(folder)  # from here on, reading it again would fail
        evicted = freed(server, forget=False)["vram"]
        again, report_again, _ = caption(server, "bf16", seed=1)
        other, warm, _ = caption(server, "bf16", image=1)  # not in the feature cache, so the vision encoder runs again
        process = server.ask("/neighbour/process")

    print(f"VRAM in GiB: start {start / GIB:.3f}, loaded {loaded / GIB:.3f}, evicted {evicted / GIB:.3f}")
    print(f"first {report}\nafter eviction {report_again}\nwarm {warm}")
    assert first and again == first != other
    assert loaded - start > 16 * GIB
    assert evicted - start < LIBRARY_WORKSPACES
    assert_fast(report)
    assert_fast(report_again)
    assert warm["attention"]["vision"] and warm["attention"]["prefill"]
    assert report["notes"] == []
    assert (process["allocator"], process["dynamic_vram"]) == ("cudaMallocAsync", True)


@pytest.mark.whole_gpu
def test_it_takes_turns_with_a_sampler_on_a_12_gb_gpu(tmp_path):
    full_size_checkpoint("Qwen3-VL-8B")  # made on the GPU, while that is still large
    with all_but(12 * GIB), start_gpu_server(tmp_path) as server:
        folder = install_model(server)
        start = server.ask("/neighbour/memory")["vram"]
        first, _, _ = caption(server, "int4")
        shutil.rmtree(folder)
        began = time.monotonic()
        turns = [caption(server, "int4", sampler_gib=9.0, seed=seed) for seed in range(20)]
        seconds = (time.monotonic() - began) / len(turns)
        end = freed(server, forget=False)["vram"]
        with pytest.raises(RuntimeError, match="out of memory"):  # the GPU really is that small
            caption(server, "int4", sampler_gib=12.5)

    texts, reports, seen = zip(*turns, strict=True)
    print(f"VRAM in GiB: start {start / GIB:.3f}, end {end / GIB:.3f}; {seconds:.1f} s a turn; last {reports[-1]}")
    assert first and set(texts) == {first}
    assert all(turn["places"] == ["cpu"] for turn in seen)
    assert seen[-1]["vram"] <= seen[1]["vram"] + 2**20
    assert end - start < LIBRARY_WORKSPACES
    for report in reports:
        assert_fast(report)


@pytest.mark.whole_gpu
def test_a_30b_model_on_a_12_gb_gpu_is_evicted_and_comes_back(tmp_path):
    folder = tmp_path / "models" / "LLM" / "full"
    drawn_experts.narrow_checkpoint(RELEASES["Qwen3-VL-30B-A3B"], folder, torch.device("cuda"))
    with all_but(12 * GIB), start_gpu_server(tmp_path) as server:
        server.wait_until_ready()
        flow = Flow(server)
        flow.add("PreviewAny", source=flow.add("NeighbourDrawnExperts", file=drawn_experts.__file__))
        flow.run()
        start = server.ask("/neighbour/memory")
        first, report, _ = caption(server, "auto")
        shutil.rmtree(folder)
        began = time.monotonic()
        turns = [caption(server, "auto", sampler_gib=9.0, seed=seed) for seed in range(3)]
        seconds = (time.monotonic() - began) / len(turns)
        evicted = freed(server, forget=False)
        forgotten, deadline = freed(server, forget=True), time.monotonic() + 20
        while evicted["host"] - forgotten["host"] < 15 * GIB and time.monotonic() < deadline:
            forgotten = server.ask("/neighbour/memory")  # the server's other thread may still be unpinning

    print(f"{seconds:.1f} s a turn; start {start}, evicted {evicted}, forgotten {forgotten}; {turns[-1][1]}")
    assert first and {text for text, _, _ in turns} == {first}
    assert all(seen["places"] == ["cpu"] for _, _, seen in turns)
    assert report["precision"] == "int4" and report["host_weights_gib"] > 15
    assert [note for note in report["notes"] if "auto chose" not in note and "host memory" not in note] == []
    assert evicted["vram"] - start["vram"] < LIBRARY_WORKSPACES and evicted["host"] - forgotten["host"] > 15 * GIB
    for each in (report, *(report for _, report, _ in turns)):
        assert_fast(each)


@pytest.mark.whole_gpu
def test_a_folder_on_an_8_gb_gpu_whose_batch_recovers_after_an_oversized_request(tmp_path):
    full_size_checkpoint("Qwen3-VL-8B")
    (folder := tmp_path / "input" / "photos").mkdir(parents=True)
    for number in range(24):
        noise(1024, 1024, number).save(folder / f"{number:02}.jpg")
    (folder / "00.txt").write_text(oversized := "A cat. " * 7000)  # in the prompt, it needs gigabytes of KV cache
    with all_but(8 * GIB), start_gpu_server(tmp_path) as server:
        install_model(server)
        flow = Flow(server)
        vlm = flow.add("FoveaLoadModel", model="full")
        settings = {"prompt": "Describe it. {old_caption}", "existing": "overwrite", "max_tokens": 16}
        shown = flow.add("PreviewAny", source=flow.add("FoveaCaptionFolder", vlm=vlm, folder=str(folder), **settings))
        flow.run()
    print(report := json.loads(flow.shown(shown)[0]))
    assert (report["precision"], report["decoder"], report["graph"], report["written"]) == ("int4", "fast", True, 23)
    assert [(each["file"], "ran out of memory" in each["reason"]) for each in report["failed"]] == [("00.jpg", True)]
    assert (folder / "00.txt").read_text() == oversized
    assert not any("Memory ran out at batch" in note for note in report["notes"])
    assert report["batch_size"] > 1  # the oversized one came first, and had the only row
