import gc
import json

import pytest

from fovea_vlm import load
from fovea_vlm.engine.diagnostics.model_check import examine_model
from fovea_vlm.engine.families.reader import Reader
from fovea_vlm.engine.runtime import runner
from workbench.checkpoints import tiny_checkpoint


def examined(model):
    gc.collect()
    vlm = load(model, precision="fp32", device="cpu")
    vlm.weights.verdicts.clear()
    vlm.weights.resident.clear()
    try:
        return json.loads(json.dumps(examine_model(vlm)))
    finally:
        vlm.weights.verdicts.clear()


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3"])
def test_a_right_model_agrees_on_every_backend_and_both_decoders(family):
    findings = examined(tiny_checkpoint(family))
    assert findings["ok"] and set(findings["parity"].values()) == {"passed"}
    assert findings["reference"] == "sdpa, stock decoder" and "Triton" in findings["skipped"]["sage"]
    assert [run["decoder"] for run in findings["runs"].values()] == ["stock", "fast"] * 3
    for run in findings["runs"].values():
        assert run["logit_error"] < 1e-4 and run["same_tokens"] == "24 of 24" and run["tokens_per_second"] > 0


def test_a_wrong_decoder_fails_the_parity_check(monkeypatch):
    monkeypatch.setattr(Reader, "activation", "gelu_tanh")
    findings = examined(tiny_checkpoint("qwen3"))
    assert not findings["ok"] and all("FAILED: its layer" in verdict for verdict in findings["parity"].values())


def test_wrong_image_features_which_the_parity_check_cannot_see(monkeypatch):
    encode = runner.encode
    monkeypatch.setattr(runner, "encode", lambda *given: -encode(*given))
    findings = examined(tiny_checkpoint("qwen3_vl"))
    assert not findings["ok"] and set(findings["parity"].values()) == {"passed"}
    assert findings["runs"]["auto, fast decoder"]["verdict"].startswith("FAILED")
    assert findings["runs"]["auto, stock decoder"]["verdict"] == "passed"


@pytest.mark.hub
@pytest.mark.full
def test_smolvlm_sees_what_was_drawn():
    findings = examined("HuggingFaceTB/SmolVLM-256M-Instruct")
    assert findings["ok"]
    assert all("circle" in run["text"].lower() for run in findings["runs"].values())
