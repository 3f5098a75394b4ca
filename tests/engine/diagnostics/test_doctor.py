import json
import sys
from types import SimpleNamespace

import pytest
import torch

from fovea_vlm.engine.diagnostics import doctor
from fovea_vlm.kernels import dispatch
from fovea_vlm.kernels.profiles.gpu import Gpu
from workbench.backend_trials import references_for_kernels


@pytest.fixture
def radeon(monkeypatch):
    """The CPU passing for an RDNA4 GPU whose kernels are the reference implementations."""
    gpu = Gpu("amd", "gfx1201")
    monkeypatch.setattr(doctor, "describe", lambda _: gpu)
    monkeypatch.setattr(doctor, "triton_problem", lambda _: None)
    monkeypatch.setattr(dispatch, "triton_namesake", lambda reference: reference)
    with references_for_kernels(gpu):
        yield


def test_without_a_gpu_it_checks_torch_and_says_what_it_skipped():
    findings = json.loads(json.dumps(doctor.diagnose("cpu")))
    assert findings["ok"] and findings["versions"]["torch"] == torch.__version__ and findings["versions"]["fovea"]
    assert {name.split(":")[0] for name in findings["checks"]} == {"sdpa"}
    assert "NVIDIA or AMD" in findings["skipped"]["Triton kernels"]


def test_on_a_gpu_it_checks_every_backend_and_operation(radeon):
    findings = doctor.diagnose("cpu")
    assert findings["ok"] and set(findings["checks"].values()) == {"passed"}
    checked = {name.split(":")[0] for name in findings["checks"]}
    assert checked >= {"rdna4_h72", "blackwell_fmha", "blackwell_fmha_split_kv", "sage_int8", "qk_rope", "linear"}
    assert "NVIDIA" in findings["skipped"]["sage_package"]


def test_it_names_the_kernels_that_are_wrong(radeon, monkeypatch):
    def idle(*arguments):
        """Leaves its outputs as they were."""

    monkeypatch.setattr(
        dispatch, "triton_namesake", lambda reference: idle if reference.__name__ == "qk_rope" else reference
    )
    sys.modules["fovea_vlm.kernels.triton.attention_int8"] = SimpleNamespace(attention=lambda q, *_: q.transpose(1, 2))
    findings = doctor.diagnose("cpu")
    assert not findings["ok"]
    failed = {name.split(":")[0] for name, result in findings["checks"].items() if result != "passed"}
    assert failed == {"qk_rope", "sage_int8"}
