"""Every backend on a tiny model of every family, on the real kernels."""

import pytest
import torch

from fovea_vlm.journal import Journal
from fovea_vlm.kernels.dispatch import Kernels
from fovea_vlm.patches.attention import sdpa
from fovea_vlm.patches.attention.eager import Eager
from fovea_vlm.patches.attention.selector import Selector
from workbench.backend_trials import STEPS, attention_patch, forced_logits, load_unpatched, prompts, relative_error
from workbench.checkpoints import FAMILIES, TEXT_ONLY

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda", 0)
SAGE = {"sage_package", "sage_int8"}
FMHA = {"blackwell_fmha", "blackwell_fmha_split_kv"}
EXACT = FMHA | {"sdpa", "rdna4_h72"}
# What may run under each choice: in the vision encoder, in prefill, and in transformers' decoding.
ALLOWED = {
    "auto": (EXACT, EXACT, EXACT),
    "sdpa": ({"sdpa"}, {"sdpa"}, {"sdpa"}),
    "sage": (SAGE, SAGE | EXACT, EXACT),  # Gemma 4's shared layers may get one query in prefill, which stays exact
    "rdna4_h72": ({"rdna4_h72"}, EXACT, EXACT),
    "blackwell_fmha": (FMHA, FMHA, FMHA),
}


@pytest.fixture
def call_errors(monkeypatch):
    """Repeats every call on the model's own eager attention in float32, and collects (kernel, error)."""
    errors, attend = [], Selector.attend

    def compared(self, call, operands, journal):
        q, k, v = (tensor.float() for tensor in operands[:3])
        before = journal.calls[call.phase].copy()
        got = attend(self, call, operands, journal)
        assert torch.equal(operands.k.float(), k) and torch.equal(operands.v.float(), v), "the cache was written to"
        assert got.isfinite().all()
        want = Eager().run(call, operands._replace(q=q, k=k, v=v))
        # What a padding token, which sees nothing, gets is of no account.
        mask = operands.model_mask
        real = slice(None) if mask is None else mask[:, 0].any(-1)
        (kernel,) = journal.calls[call.phase] - before
        errors.append((kernel, relative_error(got[real], want[real])))
        return got

    monkeypatch.setattr(Selector, "attend", compared)
    return errors


def run(model, inputs, attention):
    journal, kernels = Journal(), Kernels(DEVICE)
    with attention_patch(model, kernels, attention, "same", strict=True).applied(journal):
        logits = forced_logits(model, inputs)
    assert not kernels.problems
    assert not [note for note in journal.notes if "failed" in note]
    return logits, journal


def typical_error(got, want):
    """The median over steps and rows, since rounding alone can send one token to another expert."""
    return float(((got - want).norm(dim=-1) / want.norm(dim=-1)).median())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_backend_matches_eager(family, call_errors):
    model, processor = load_unpatched(family, torch.float32, DEVICE)
    batches = [prompts(family, processor, rows) for rows in (1, 2)]
    exact = torch.cat([forced_logits(model, inputs) for inputs in batches], 1)
    model, _ = load_unpatched(family, torch.bfloat16, DEVICE)
    rounding = typical_error(torch.cat([forced_logits(model, inputs) for inputs in batches], 1), exact)
    text = model.config.get_text_config()
    layers = text.num_hidden_layers - getattr(text, "layer_types", []).count("linear_attention")
    expected_calls = (0 if family in (*TEXT_ONLY, "gemma4_12b") else 2, layers, layers * (STEPS - 1))

    sage = 0.1 if family.startswith("qwen2") else 0.05  # its large biases make large scores

    for attention, allowed in ALLOWED.items():
        call_errors.clear()
        if family == "paligemma2":  # its softcap
            allowed = (allowed[0], {"eager"}, {"eager"})
        results = [run(model, inputs, attention) for inputs in batches]
        for _, journal in results:
            for (phase, calls), names, count in zip(journal.calls.items(), allowed, expected_calls, strict=True):
                assert set(calls) <= names and calls.total() == count, (attention, phase, calls, journal.notes)
            assert attention != "sage" or family == "paligemma2" or SAGE & set(journal.calls["prefill"])
        for kernel, error in call_errors:
            assert error < (sage if kernel in SAGE else 0.02 if kernel == "eager" else 0.01), (attention, kernel)
        error = typical_error(torch.cat([logits for logits, _ in results], 1), exact)
        assert error < 2 * rounding + (sage if attention == "sage" else 0.01), (attention, rounding)


@pytest.mark.parametrize(("family", "phases"), [("qwen3_vl", ["prefill"]), ("smolvlm", ["vision", "prefill"])])
def test_the_real_sageattention_serves_the_calls_that_it_gets_right(family, phases, call_errors):
    pytest.importorskip("sageattention")
    model, processor = load_unpatched(family, torch.bfloat16, DEVICE)
    inputs = prompts(family, processor, 1)
    inputs.pop("pixel_attention_mask", None)
    _, journal = run(model, inputs, "sage")
    assert [phase for phase, calls in journal.calls.items() if set(calls) == {"sage_package"}] == phases
    assert max(error for _, error in call_errors) < 0.05

    _, journal = run(model, prompts(family, processor, 2), "sage")
    assert set(journal.calls["prefill"]) == {"sage_int8"}
    assert any("would ignore this call's mask" in note for note in journal.notes)


@pytest.mark.parametrize(("queries", "masked", "kv_heads"), [(75, False, 2), (75, True, 8), (4, True, 8)])
def test_short_sdpa_calls_are_right_and_avoid_cudnn_without_its_switch(queries, masked, kv_heads):
    q, k, v = (torch.randn(2, *shape, 64, device="cuda") for shape in ((8, queries), (kv_heads, 75), (kv_heads, 75)))
    mask = torch.rand(2, 1, queries, 75, device="cuda") < 0.7 if masked else None
    exact = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask, is_causal=not masked, scale=0.1, enable_gqa=True
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = sdpa._sdpa(q.bfloat16(), k.bfloat16(), v.bfloat16(), mask, 0.1, not masked, cudnn=False)
    assert (found - exact).norm() / exact.norm() < 0.01
    assert not [event.name for event in profile.events() if "cudnn" in event.name or "math" in event.name]
