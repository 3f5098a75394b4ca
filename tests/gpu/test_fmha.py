"""The warp-specialised kernel on a GPU that has a form of it."""

import subprocess
import sys
from itertools import product

import pytest
import torch

from fovea_vlm import Request, load
from fovea_vlm.kernels.gluon.fmha.shape import BLACKWELL, HEAD_DIMS, HOPPER
from fovea_vlm.kernels.profiles.gpu import describe
from fovea_vlm.kernels.reference.attention import Mask
from workbench.attention_cases import SPAN_MASKS, Cases, error, exact
from workbench.checkpoints import tiny_checkpoint
from workbench.environment import with_path
from workbench.pack import ROOT
from workbench.parity import logit_errors

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
HEADS = {128: (14, 2), 256: (8, 2)}


@pytest.fixture(autouse=True)
def has_a_form():
    if describe(GPU).sm not in HOPPER + BLACKWELL:
        pytest.skip("needs Hopper or a B200")


@pytest.mark.parametrize(("dim", "dtype"), [*product(HEAD_DIMS, [torch.bfloat16]), (128, torch.float16)], ids=str)
def test_every_kind_of_span_matches_float64_and_repeats(dim, dtype):
    from fovea_vlm.kernels.gluon.fmha.attention import attention

    cases = Cases(dim, "cuda", dtype)
    for kind, longest in product(SPAN_MASKS, [40, 300, 1500]):
        call = *cases.attention(kind, *HEADS[dim], dim, longest), None
        actual = attention(*call, None)
        assert error(actual, exact(*call)) < (4e-3 if dtype == torch.bfloat16 else 5e-4), (kind, longest)
        assert torch.equal(actual, attention(*call, None))


@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_key_masks_sinks_and_broadcast_keys(dim):
    from fovea_vlm.kernels.gluon.fmha.attention import attention

    cases = Cases(dim, "cuda", torch.bfloat16)
    for longest in (30, 300, 900):
        q, k, v, scale, mask = cases.attention("holes", *HEADS[dim], dim, longest)
        call = q, k[:1].expand_as(k), v, scale, mask, cases.normal(q.shape[1]) + 3
        assert error(attention(*call, None), exact(*call)) < 4e-3


@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_long_calls_repeat_exactly(dim):
    """They last long enough to be preempted, where other processes share the GPU."""
    from fovea_vlm.kernels.gluon.fmha.attention import attention

    cases = Cases(dim, "cuda", torch.bfloat16)
    q, k, v = (cases.heads(1, heads, 16384, dim, "transposed") for heads in (16, 4, 4))
    first = attention(q, k, v, dim**-0.5, Mask("bottom_right"), None, None)
    differing = sum(
        (attention(q, k, v, dim**-0.5, Mask("bottom_right"), None, None) != first).any() for _ in range(300)
    )
    assert differing == 0


def test_a_long_prompt_runs_on_it_and_the_report_says_so():
    vlm = load(tiny_checkpoint("qwen3_vl"), precision="bf16", attention="blackwell_fmha")
    words = 4600 // len(vlm.weights.processor.tokenizer.encode(" a red cat"))
    (errors,), report = logit_errors(vlm, [Request(" a red cat" * words, max_tokens=4)])
    assert errors.median() < 0.04 and report["notes"] == []
    assert {"hopper", "blackwell"} & set(report["attention"]["designs"]["prefill"]), report


def test_the_trial_in_a_child_process_passes():
    from fovea_vlm.kernels.gluon.fmha import trial

    assert trial._verdict(GPU, torch.bfloat16, 128) == "passed"


@pytest.mark.parametrize("arguments", ["128", "256", "128 --planted"])
def test_tritons_race_checker_finds_only_a_planted_fault(arguments):
    command = [sys.executable, ROOT / "tools" / "check_races.py", *arguments.split()]
    done = subprocess.run(command, env=with_path(ROOT / "tools"), capture_output=True, text=True, timeout=400)
    said = (done.stdout + done.stderr)[-3000:]
    if "planted" in arguments:
        assert done.returncode and "outstanding" in done.stdout + done.stderr, said
    else:
        assert done.returncode == 0, said
