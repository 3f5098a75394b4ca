"""Fovea Load Model: finding, downloading, sharing and letting go of models."""

import json
import shutil

import pytest

from workbench.checkpoints import tiny_checkpoint
from workbench.hosting import PACK_FOLDER, Flow, add_model, freed
from workbench.soak import soak

pytestmark = [pytest.mark.server, pytest.mark.xdist_group("server")]


def answer(server, seed=0, **loader):
    flow = Flow(server)
    asked = flow.ask(flow.add("FoveaLoadModel", **loader), images=flow.add("NeighbourImages"), seed=seed)
    flow.run()
    return flow.shown(asked)[0]


def listed_models(server):
    return server.ask("/object_info/FoveaLoadModel")["FoveaLoadModel"]["input"]["required"]["model"][1]["options"]


def publish(hub, hub_id):
    hub.publish(hub_id, {file.name: file.read_bytes() for file in tiny_checkpoint("qwen3_vl").iterdir()})


def test_loading_the_pack_imports_no_model_code(server):
    own = {name.partition(PACK_FOLDER)[2] for name in server.modules_at_start}
    assert ".nodes.generate" in own
    assert not own & {".engine.vlm", ".engine.loading.load", ".kernels.triton"}
    assert not [name for name in server.modules_at_start if "modeling_qwen" in name or "modeling_gemma" in name]


def test_a_sharded_fine_tune_on_a_second_drive_needs_no_hub(server, hub, second_drive):
    from transformers import AutoModelForImageTextToText

    name = "my tunes/v1.2 (café)"
    source, folder = tiny_checkpoint("qwen3_vl"), second_drive / "LLM" / name
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForImageTextToText.from_pretrained(source).save_pretrained(folder, max_shard_size="2MB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    models, requests = listed_models(server), hub.requests
    assert models.index(name) < models.index("Qwen/Qwen3-VL-8B-Instruct") and len(set(models)) == len(models)
    assert answer(server, model=name) == answer(server)
    assert hub.requests == requests


def test_a_download_shows_progress_can_be_cancelled_and_happens_once(server, hub, flow, monkeypatch):
    publish(hub, "someone/tiny")
    flow.ask(flow.add("FoveaLoadModel", hub_id=" someone/tiny "), prompt="Hello")
    with monkeypatch.context() as slow:
        slow.setattr(hub, "bytes_per_connection", 2**18)
        events, outcome = flow.follow(cancel_at=lambda live: live["text"].startswith("Downloading someone/tiny"))
    assert outcome.cancelled and any(event["type"] == "progress" for event in events)
    assert "someone/tiny" not in listed_models(server)
    assert answer(server, hub_id="someone/tiny") == answer(server)
    requests = hub.requests
    assert "someone/tiny" in listed_models(server)
    assert answer(server, model="someone/tiny") and hub.requests == requests


def test_models_that_cannot_be_had_are_explained_on_the_node(server, hub, monkeypatch):
    partial = add_model(server.home, "partial", tiny_checkpoint("qwen3_vl")) / "model.safetensors"
    partial.write_bytes(partial.read_bytes()[:100_000])
    alien = add_model(server.home, "alien", tiny_checkpoint("qwen3_vl")) / "config.json"
    alien.write_text(json.dumps({**json.loads(alien.read_text()), "model_type": "alien"}))
    publish(hub, "someone/gated")
    monkeypatch.setattr(hub, "token", "accepted")
    cases = {
        "neither a folder": {"model": "not here"},
        "no model nobody/nothing": {"hub_id": "nobody/nothing"},
        "truncated": {"model": "partial"},
        "Accept its licence": {"hub_id": "someone/gated"},
        "model type 'alien'": {"model": "alien"},
        "neither a folder under": {"hub_id": str(tiny_checkpoint("qwen3_vl"))},  # outside the model folders
        "no device 'gpu:7'": {"device": "gpu:7"},
        "Triton": {"attention": "blackwell_fmha", "strict": True},
    }
    for words, loader in cases.items():
        flow = Flow(server)
        flow.ask(flow.add("FoveaLoadModel", **loader), prompt="Hello")
        node, message = flow.failure()
        assert node == "FoveaLoadModel" and words in message
    assert answer(server)


def test_changing_attention_reloads_nothing(server):
    def identity(**loader):
        flow = Flow(server)
        shown = flow.add("PreviewAny", source=flow.add("NeighbourIdentity", vlm=flow.add("FoveaLoadModel", **loader)))
        flow.run()
        return flow.shown(shown)

    first = identity(attention="sdpa")
    assert identity(attention="eager") == identity(attention="auto", decoder="stock") == first
    assert identity(precision="bf16") != first


def test_two_loaders_on_one_model_keep_their_own_backends(server, flow):
    image = flow.add("NeighbourImages")
    asked = {
        choice: flow.ask(flow.add("FoveaLoadModel", attention=choice), images=image)
        for choice in ("sage", "eager", "sdpa")
    }
    flow.run()
    for choice in ("eager", "sdpa"):
        assert set(flow.report(asked[choice])["attention"]["prefill"]) == {choice}
    assert any("sage" in warning and "Triton" in warning for warning in flow.shown(asked["sage"], "warnings"))
    assert not any("sage" in warning for warning in flow.shown(asked["sdpa"], "warnings"))
    assert flow.shown(asked["sdpa"], "summary")[0].endswith("tok/s · vision sdpa · prefill sdpa")
    assert freed(server, forget=True)["alive"] == 0
    assert flow.shown(asked["sdpa"]) == [answer(server, attention="sdpa")]


def test_an_unloaded_model_comes_back_without_its_files(server):
    folder = add_model(server.home, "passing", tiny_checkpoint("qwen3_vl"))
    first = answer(server, model="passing")
    shutil.rmtree(folder)
    assert server.ask("/neighbour/memory")["loaded"] == 1
    assert freed(server, forget=False)["alive"] == 1
    assert answer(server, seed=1, model="passing") == first
    assert server.ask("/neighbour/memory")["loaded"] == 1
    assert "memory leak" not in server.log


def test_a_model_saved_over_a_loaded_one_is_loaded(server):
    folder = add_model(server.home, "tuned", tiny_checkpoint("qwen2_5_vl"))
    old = answer(server, model="tuned")
    shutil.rmtree(folder)
    add_model(server.home, "tuned", tiny_checkpoint("qwen3_vl"))
    assert old != answer(server, model="tuned") == answer(server)


@pytest.mark.full
def test_200_mixed_runs_leave_host_memory_flat(server):
    rounds = soak(server, rounds=5, backends=1)
    assert min(each["heap"] for each in rounds[-2:]) - rounds[1]["heap"] < 32 * 2**20
    assert rounds[-1]["alive"] == rounds[1]["alive"]
    assert "memory leak" not in server.log


def test_a_number_wired_into_hub_id_is_taken_as_its_text(flow):
    source = flow.add("PrimitiveInt", value=42)
    number = flow.add("ComfySwitchNode", switch=True, on_true=source, on_false=source)
    flow.ask(flow.add("FoveaLoadModel", hub_id=number), prompt="Say.")
    assert "The model 42 is neither" in flow.failure()[1]


def test_a_draft_model_changes_no_text_and_is_in_the_report(server):
    def answered(**loader):
        flow = Flow(server)
        vlm = flow.add("FoveaLoadModel", device="cpu", precision="fp32", **loader)
        asked = flow.ask(vlm, images=flow.add("NeighbourImages"), max_tokens=40)
        flow.run()
        return flow.shown(asked)[0], flow.report(asked)["speculation"]

    add_model(server.home, "small drafter", tiny_checkpoint("qwen3_vl"))
    plain, nothing = answered(speculation="off", draft_model="small drafter")
    drafted, counts = answered(draft_model="small drafter")
    assert nothing == {"method": None, "drafted": 0, "accepted": 0}
    assert drafted == plain and "draft_model" in counts["method"] and counts["accepted"] > 0
