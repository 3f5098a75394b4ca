"""The doctor and the comparison on a real GPU, and with them every backend under the fast decoder's graph."""

from itertools import product

import pytest

from fovea_vlm.engine.diagnostics.compare import compare_backends
from fovea_vlm.engine.diagnostics.doctor import diagnose
from fovea_vlm.engine.diagnostics.model_check import examine_model
from fovea_vlm.engine.vlm import load
from workbench.checkpoints import tiny_checkpoint
from workbench.parity import noise

pytestmark = pytest.mark.gpu
STEP = "blackwell_fmha_split_kv"
KERNELS = {  # in the vision encoder and in the fast decoder
    "sdpa": ("sdpa", "sdpa"),
    "sage": ("sage_int8", STEP),
    "rdna4_h72": ("rdna4_h72", STEP),
    "blackwell_fmha": ("blackwell_fmha", STEP),
    "eager": ("eager", "eager"),
}


def test_the_doctor_finds_nothing_wrong():
    findings = diagnose()
    assert {name: result for name, result in findings["checks"].items() if result != "passed"} == {}
    assert findings["ok"] and set(findings["skipped"]) <= {"sage_package"}


def test_the_doctor_runs_a_model_on_every_backend_and_both_decoders():
    findings = examine_model(load(tiny_checkpoint("qwen3_vl"), precision="bf16"))
    assert findings["ok"] and set(findings["parity"].values()) == {"passed"} and not findings["skipped"], findings
    for backend, decoder in product(KERNELS, ("stock", "fast")):
        run = findings["runs"][f"{backend}, {decoder} decoder"]
        assert run["decoder"] == decoder and list(run["attention"]["vision"]) == [KERNELS[backend][0]], run
        assert run["tokens_per_second"] > 0 and run["peak_vram_gib"] > 0, run


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4_31b"])
def test_the_comparison_runs_every_backend_on_its_own_kernels(family):
    results = compare_backends(load(tiny_checkpoint(family), precision="bf16"), noise(224, 160))["backends"]
    assert {name: result["not_run"] for name, result in results.items() if "not_run" in result} == {}
    for name, result in results.items():
        assert result["decoder"] == "fast" and not [note for note in result["notes"] if "failed" in note], result
        assert result["error"] < 0.1 and result["peak_vram_gib"] > 0, result
        if name in KERNELS:
            assert (*result["attention"]["vision"], *result["attention"]["decode"]) == KERNELS[name]
