"""Every GPU, from the description that its driver gives."""

import sys
from types import SimpleNamespace

import pytest
import torch

from fovea_vlm.kernels.profiles import gpu as platform
from fovea_vlm.kernels.profiles.attention_tiles import Profile, fmha_profile
from fovea_vlm.kernels.profiles.gpu import Gpu
from fovea_vlm.patches.attention.contract import AttentionCall
from fovea_vlm.patches.attention.priority import automatic, availability, cannot_run
from fovea_vlm.patches.attention.selector import all_backends

CUDA = torch.device("cuda", 0)
S, H, F, K = "sdpa", "rdna4_h72", "blackwell_fmha", "blackwell_fmha_split_kv"
CALLS = (
    dict(phase="vision", heads=16, kv_heads=16, head_dim=72),
    dict(phase="vision", heads=16, kv_heads=16, head_dim=80, mask="packed"),
    dict(phase="prefill", heads=32, kv_heads=8, head_dim=128, mask="causal"),
    dict(phase="prefill", heads=32, kv_heads=8, head_dim=128, mask="causal", long=True),
    dict(phase="prefill", heads=8, kv_heads=4, head_dim=256, mask="spans"),
    dict(phase="prefill", heads=8, kv_heads=2, head_dim=512, mask="causal"),
    dict(phase="decode", heads=32, kv_heads=8, head_dim=128, one_query=True, square=False),
    dict(phase="decode", heads=8, kv_heads=2, head_dim=512, one_query=True, square=False),
)
TORCH, MIXED, OURS = (S,) * 8, (S, H, S, S, F, F, S, K), (H, H, F, F, F, F, K, K)
# The driver's name for the architecture: capability, bf16, fp8, and what `auto` runs for each of CALLS.
GPUS = {
    "sm_61": ((6, 1), False, False, TORCH),
    "sm_75": ((7, 5), False, False, TORCH),
    "sm_80": ((8, 0), True, False, MIXED),
    "sm_86": ((8, 6), True, False, MIXED),
    "sm_89": ((8, 9), True, True, MIXED),
    "sm_90": ((9, 0), True, True, (F, F, F, F, F, F, S, K)),
    "sm_100": ((10, 0), True, True, MIXED),
    "sm_103": ((10, 3), True, True, MIXED),
    "sm_120": ((12, 0), True, True, MIXED),
    "sm_121": ((12, 1), True, True, MIXED),
    "gfx906:sramecc+:xnack-": ((9, 0), False, False, TORCH),
    "gfx90a:sramecc+:xnack-": ((9, 0), True, False, MIXED),
    "gfx942:sramecc+:xnack-": ((9, 4), True, True, MIXED),
    "gfx1030": ((10, 3), False, False, TORCH),
    "gfx1100": ((11, 0), True, False, OURS),
    "gfx1151": ((11, 5), True, False, OURS),
    "gfx1200": ((12, 0), True, True, OURS),
    "gfx1201": ((12, 0), True, True, OURS),
}


@pytest.fixture
def gpu_named(monkeypatch):
    def plug_in(arch):
        major, minor = GPUS[arch][0]
        properties = SimpleNamespace(name="GPU", major=major, minor=minor, gcnArchName=arch, multi_processor_count=64)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(torch.version, "hip", "7.1" if arch.startswith("gfx") else None)
        return platform.describe.__wrapped__(CUDA)

    return plug_in


def chosen(gpu, dtype=torch.float16):
    backends = all_backends()
    calls = [AttentionCall(gpu=gpu, dtype=dtype, **call) for call in CALLS]
    return tuple(next(name for name in automatic(call) if not backends[name].declines(call)) for call in calls)


@pytest.mark.parametrize("arch", GPUS)
def test_a_gpu_is_recognised_and_gets_its_row_of_the_table(gpu_named, arch):
    gpu = gpu_named(arch)
    assert (gpu.vendor, gpu.arch) == ("amd" if arch.startswith("gfx") else "nvidia", arch.split(":")[0])
    assert (gpu.bf16, gpu.fp8, chosen(gpu)) == GPUS[arch][1:]


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_apple_and_the_cpu_run_on_torch(device):
    gpu = platform.describe(torch.device(device))
    assert gpu.vendor == {"cpu": "cpu", "mps": "apple"}[device]
    assert chosen(gpu) == TORCH
    reasons = availability(torch.device(device))
    assert [choice for choice, reason in reasons.items() if reason is None] == ["auto", "sdpa", "eager"]
    assert "NVIDIA or AMD" in reasons["rdna4_h72"]


def test_capability_12_is_neither_sm_100_nor_confused_with_rdna4(gpu_named):
    assert fmha_profile(gpu_named("sm_120")).table == "sm_120"
    assert fmha_profile(gpu_named("sm_100")).table == "sm_100"
    assert fmha_profile(gpu_named("gfx1201")) == Profile("gfx12", descriptors=False)


def test_a_choice_says_why_a_gpu_or_a_type_rules_it_out(gpu_named):
    assert "INT8" in cannot_run("sage", gpu_named("sm_75"), None, torch.float16)
    assert cannot_run("rdna4_h72", gpu_named("sm_75"), None, torch.float16) is None
    assert "gfx1030" in cannot_run("rdna4_h72", gpu_named("gfx1030"), None, torch.float16)
    assert "float32" in cannot_run("blackwell_fmha", gpu_named("sm_120"), None, torch.float32)


def test_fp32_prefill_stays_on_torch():
    assert chosen(Gpu("nvidia", "sm_90"), torch.float32)[:6] == (S,) * 6


def test_a_missing_triton_is_reported_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "fovea_vlm.kernels.triton.probe", raising=False)
    assert "-m pip install triton" in platform.triton_problem.__wrapped__(CUDA)
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        assert "pip install triton-windows" in platform.triton_problem.__wrapped__(CUDA)


@pytest.mark.parametrize(
    "error", [RuntimeError("no C compiler"), ModuleNotFoundError("no setuptools", name="setuptools")]
)
def test_a_triton_that_cannot_launch_is_reported_with_its_error(monkeypatch, error):
    def launch_probe(device):
        raise error

    monkeypatch.setitem(sys.modules, "fovea_vlm.kernels.triton.probe", SimpleNamespace(launch_probe=launch_probe))
    assert str(error) in platform.triton_problem.__wrapped__(CUDA)


def test_an_old_triton_is_named_with_the_cure(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.3.1"))
    problem = platform.triton_problem.__wrapped__(CUDA)
    assert "3.3.1 is too old" in problem and ">=3.6" in problem


def test_a_portable_python_is_told_which_folders_triton_needs(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.10.0"))
    monkeypatch.setitem(sys.modules, "fovea_vlm.kernels.triton.probe", SimpleNamespace(launch_probe=lambda _: None))
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.setattr(sys, "base_prefix", str(tmp_path))
        found = []
        for file in ("include/Python.h", "libs/python312.lib"):
            found.append(platform.triton_problem.__wrapped__(CUDA))
            (tmp_path / file).parent.mkdir()
            (tmp_path / file).touch()
        assert platform.triton_problem.__wrapped__(CUDA) is None
    assert "Python's include and libs," in found[0] and "Python's libs," in found[1] and str(tmp_path) in found[1]
