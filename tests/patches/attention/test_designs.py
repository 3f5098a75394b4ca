"""Which design runs on which GPU, and what happens when it cannot."""

import sys
from types import SimpleNamespace

import pytest
import torch

from fovea_vlm.errors import FoveaError
from fovea_vlm.journal import Journal
from fovea_vlm.kernels.dispatch import Kernels
from fovea_vlm.kernels.reference import attention as plain
from fovea_vlm.patches.attention import designs
from fovea_vlm.patches.attention.contract import AttentionCall, Operands
from fovea_vlm.patches.attention.masks import CAUSAL, OPEN
from fovea_vlm.patches.attention.selector import Selector
from workbench.backend_trials import references_for_kernels
from workbench.cross_compile import gpu_named

CPU, FMHA, H72 = torch.device("cpu"), "blackwell_fmha", "rdna4_h72"


@pytest.fixture
def trial(monkeypatch, tmp_path):
    """Puts a few lines in place of the child's program. The result counts its starts."""
    pytest.importorskip("triton")
    from fovea_vlm.kernels.gluon.fmha import trial

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(trial, "PROGRAM", tmp_path / "child.py")
    (starts := tmp_path / "starts").touch()

    def child_does(lines=""):
        trial.PROGRAM.write_text(f"open({str(starts)!r}, 'a').write('.')\n{lines}")
        return lambda: len(starts.read_text())

    return SimpleNamespace(child_does=child_does, module=trial)


def served(arch, choice, dim, strict=False, kernel=None, **traits):
    """The backend and the design that ran, and the notes."""
    gpu, journal = gpu_named(arch), Journal()
    phase, sight = ("vision", OPEN) if dim < 128 else ("prefill", CAUSAL)
    q, k, v = torch.randn(3, 1, 2, 9, dim)
    with references_for_kernels(gpu):
        if kernel:
            sys.modules["fovea_vlm.kernels.gluon.rdna4"] = SimpleNamespace(attention=kernel)
        call = AttentionCall(gpu, phase, torch.float32, 2, 2, dim, sight.kind)._replace(**traits)
        out = Selector(choice, Kernels(CPU), torch.float32, strict).attend(call, Operands(q, k, v, 0.1, sight), journal)
    assert torch.allclose(out, plain.attention(q, k, v, 0.1, sight.mask, None, None), atol=1e-5)
    return *journal.calls[phase], *journal.designs[phase], *journal.notes


@pytest.mark.parametrize(
    ("arch", "choice", "dim", "traits", "expected"),
    [
        ("gfx1201", "auto", 72, {}, (H72, "rdna4")),
        ("gfx1200", H72, 80, {"mask": "packed"}, (H72, "rdna4")),
        ("gfx1201", H72, 64, {"mask": "holes"}, (H72, "generic")),
        ("gfx1201", FMHA, 72, {}, (FMHA, "generic")),
        ("gfx1100", H72, 72, {}, (H72, "generic")),
        ("sm_90", FMHA, 128, {"many_keys": True}, (FMHA, "hopper")),
        ("sm_90", "auto", 256, {"many_keys": True}, (FMHA, "hopper")),
        ("sm_90", FMHA, 128, {}, (FMHA, "generic")),
        ("sm_90", "auto", 72, {"many_patches": True, "dtype": torch.bfloat16}, (FMHA, "hopper")),
        ("sm_90", "auto", 72, {"many_patches": True, "dtype": torch.float16}, (FMHA, "generic")),
        ("sm_90", "auto", 72, {"many_keys": True, "dtype": torch.bfloat16}, (FMHA, "generic")),
        ("sm_90", FMHA, 512, {"many_keys": True}, (FMHA, "generic")),
        ("sm_120", FMHA, 128, {"many_keys": True}, (FMHA, "generic")),
        ("sm_100", "auto", 256, {"mask": "spans", "many_keys": True}, (FMHA, "generic")),
    ],
)
def test_a_design_runs_only_where_it_belongs_and_needs_no_trial(trial, arch, choice, dim, traits, expected):
    starts = trial.child_does()
    assert served(arch, choice, dim, **traits) == expected
    assert starts() == 0


def test_a_triton_without_gluon_leaves_the_generic_kernel_and_a_note(monkeypatch):
    monkeypatch.setattr(designs, "gluon_problem", lambda _: "no Gluon")
    note = "rdna4_h72 ran its generic kernel in the vision encoder: the rdna4 design cannot run (no Gluon)."
    assert served("gfx1201", H72, 72) == (H72, "generic", note)


def test_a_wrong_design_gives_way_to_the_generic_kernel_unless_strict():
    def wrong(q, k, v, *rest):
        return plain.attention(q, k, v.flip(2), *rest)

    *ran, note = served("gfx1201", H72, 72, kernel=wrong)
    assert ran == [H72, "generic"] and "the rdna4 design failed its self-check" in note
    with pytest.raises(FoveaError, match="rdna4 design failed its self-check"):
        served("gfx1201", H72, 72, strict=True, kernel=wrong)


def test_blackwell_is_tried_once_for_each_head_dim(trial):
    starts = trial.child_does()
    assert [served("sm_100", FMHA, dim) for dim in (128, 128, 256)] == [(FMHA, "blackwell")] * 3
    assert starts() == 2


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("raise SystemExit('its result was wrong')", "its result was wrong"),
        ("import os; os._exit(134)", "status 134"),
        ("import faulthandler, time; faulthandler.dump_traceback_later(0.01, exit=True); time.sleep(60)", "hung"),
    ],
)
def test_a_failed_trial_is_remembered_until_it_is_asked_for_again(trial, lines, reason):
    starts = trial.child_does(lines)
    *ran, note = served("sm_100", FMHA, 128)
    assert ran == [FMHA, "generic"] and reason in note and "fovea doctor" in note
    trial.child_does()
    assert served("sm_100", FMHA, 128) == (*ran, note) and starts() == 1
    assert trial.module.trial_problem(CPU, torch.float32, 128, again=True) is None
    assert served("sm_100", FMHA, 128) == (FMHA, "blackwell") and starts() == 2


def test_a_child_that_never_ends_is_stopped(trial, monkeypatch):
    trial.child_does("import time; time.sleep(600)")
    monkeypatch.setattr(trial.module, "_SECONDS", 0.5)
    assert "did not end within" in served("sm_100", FMHA, 128)[2]


def test_a_trial_that_took_its_process_with_it_is_not_repeated(trial, monkeypatch):
    def dies(*_):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(trial.module, "_verdict", dies)
        served("sm_100", FMHA, 128)
    starts = trial.child_does()
    assert "started and never ended" in served("sm_100", FMHA, 128)[2] and starts() == 0
