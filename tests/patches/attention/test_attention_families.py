"""The patch on a tiny model of every family, against transformers' own eager attention in float32."""

from functools import lru_cache

import pytest
import torch

from fovea_vlm.journal import Journal
from fovea_vlm.kernels.dispatch import Kernels
from fovea_vlm.kernels.profiles.gpu import Gpu
from workbench.backend_trials import (
    STEPS,
    attention_patch,
    forced_logits,
    load_unpatched,
    prompts,
    references_for_kernels,
    relative_error,
)
from workbench.checkpoints import FAMILIES, TEXT_ONLY

CPU = torch.device("cpu")
H100 = Gpu("nvidia", "sm_90")
# The rest repeat the layers of one of these.
DISTINCT = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4_e4b", "gemma4_26b", "smolvlm", "qwen3", "paligemma2")


@lru_cache(maxsize=1)
def unpatched(family):
    model, processor = load_unpatched(family, torch.float32, CPU)
    inputs = {rows: prompts(family, processor, rows) for rows in (1, 2)}
    return model, inputs, {rows: forced_logits(model, inputs[rows]) for rows in inputs}


def patched(family, rows, attention, vision_attention="same"):
    model, inputs, expected = unpatched(family)
    journal = Journal()
    with attention_patch(model, Kernels(CPU), attention, vision_attention, strict=True).applied(journal):
        error = relative_error(forced_logits(model, inputs[rows]), expected[rows])
    return error, journal


@pytest.mark.parametrize(
    "family", [pytest.param(family, marks=() if family in DISTINCT else pytest.mark.full) for family in FAMILIES]
)
def test_every_path_gives_the_transformers_logits_and_is_counted(family):
    model, inputs, _ = unpatched(family)
    text = model.config.get_text_config()
    layers = text.num_hidden_layers - getattr(text, "layer_types", []).count("linear_attention")
    encoder_layers = 0 if family in (*TEXT_ONLY, "gemma4_12b") else 2
    assert not inputs[2]["attention_mask"].all() and inputs[1]["input_ids"].shape[1] > 32

    for attention, rows in [("sdpa", 1), ("sdpa", 2), ("eager", 2), ("blackwell_fmha", 1), ("blackwell_fmha", 2)]:
        with references_for_kernels(H100):
            error, journal = patched(family, rows, attention)
        assert error < 1e-4, (attention, rows)
        text_kernel = "eager" if family == "paligemma2" else attention
        assert +journal.calls["vision"] == ({attention: encoder_layers} if encoder_layers else {})
        assert journal.calls["prefill"].total() == layers
        assert journal.calls["decode"].total() == layers * (STEPS - 1)
        assert all(name.startswith(text_kernel) for name in journal.calls["prefill"] + journal.calls["decode"])
        assert all("softcap" in note for note in journal.notes), journal.notes
        assert bool(journal.notes) == (text_kernel != attention)


def test_the_softcap_of_the_tiny_paligemma_is_large_enough_to_miss():
    model, inputs, expected = unpatched("paligemma2")
    with pytest.MonkeyPatch.context() as patch:
        for layer in model.model.language_model.layers:
            patch.setattr(layer.self_attn, "attn_logit_softcapping", None)
        assert relative_error(forced_logits(model, inputs[1]), expected[1]) > 1e-2


def test_the_encoder_has_its_own_choice():
    with references_for_kernels(H100):
        error, journal = patched("qwen3_vl", 2, "eager", vision_attention="rdna4_h72")
    assert error < 1e-4
    assert set(journal.calls["vision"]) == {"rdna4_h72"}
    assert set(journal.calls["prefill"] + journal.calls["decode"]) == {"eager"}


def test_two_patches_on_one_model_take_turns_and_leave_it_as_it_was():
    model, inputs, expected = unpatched("qwen3_vl")
    _, fresh = patched("qwen3_vl", 2, "sdpa")
    with references_for_kernels(H100):
        sage, sdpa = (attention_patch(model, Kernels(CPU), name, "same", strict=False) for name in ("sage", "sdpa"))
        journals = [Journal(), Journal(), Journal()]
        for patch, journal in zip((sage, sdpa, sage), journals, strict=True):
            with patch.applied(journal):
                forced_logits(model, inputs[2])
        with pytest.raises(KeyboardInterrupt), sage.applied(Journal()):
            raise KeyboardInterrupt
    assert set(journals[0].calls["prefill"]) == {"sage_int8"}
    assert journals[1] == fresh
    assert journals[2] == journals[0] and journals[2].notes
    assert not any("forward" in vars(module) for module in model.modules())
    assert model.config.text_config._attn_implementation == model.config.vision_config._attn_implementation == "eager"
    assert torch.equal(forced_logits(model, inputs[2]), expected[2])


def test_another_model_of_the_same_class_is_not_patched():
    model, inputs, expected = unpatched("qwen3_vl")
    other, _ = load_unpatched("qwen3_vl", torch.float32, CPU)
    journal = Journal()
    with attention_patch(other, Kernels(CPU), "sdpa", "same", strict=False).applied(journal):
        assert torch.equal(forced_logits(model, inputs[1]), expected[1])
    assert journal == Journal()


def test_the_qwen_encoder_runs_no_convolution_and_takes_clips(monkeypatch):
    model, _, _ = unpatched("qwen3_vl")
    grids = torch.tensor([[3, 4, 6], [1, 18, 16], [2, 4, 6]])
    patches = torch.randn(int(grids.prod(1).sum()), 1536, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model.model.visual(patches, grids).pooler_output
        monkeypatch.setattr(torch.nn.Conv3d, "forward", lambda *_: pytest.fail("Conv3d ran"))
        with attention_patch(model, Kernels(CPU), "auto", "same", strict=False).applied(Journal()):
            assert relative_error(model.model.visual(patches, grids).pooler_output, expected) < 1e-5


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4_26b"])
def test_the_fused_encoder_rope_is_bit_exact_in_bf16(family):
    model, processor = load_unpatched(family, torch.bfloat16, CPU)
    inputs = prompts(family, processor, 1)
    pixels = inputs["pixel_values"].bfloat16()
    positions = inputs.get("image_grid_thw", inputs.get("image_position_ids"))
    if (
        family == "qwen3_vl"
    ):  # the linear patch embedding adds in another order, so both runs are given transformers' one
        embedded = model.model.visual.patch_embed(pixels).detach()
        model.model.visual.patch_embed.register_forward_hook(lambda *_: embedded)
    kernels = Kernels(CPU)
    with torch.no_grad():
        expected = model.model.get_image_features(pixels, positions).last_hidden_state
        with attention_patch(model, kernels, "eager", "same", strict=False).applied(Journal()):
            assert torch.equal(model.model.get_image_features(pixels, positions).last_hidden_state, expected)
    assert "qk_rope" in kernels.used


@pytest.mark.parametrize("attention", ["sdpa", "blackwell_fmha"])
def test_gemma_4_may_drop_queries_before_its_shared_layers(attention):
    model, inputs, _ = unpatched("gemma4_e4b")
    tokens = inputs[1]["input_ids"][:, -12:]  # short enough for transformers to pass no mask
    with torch.no_grad(), references_for_kernels(H100):
        expected = model(tokens).logits[:, -5:]
        with attention_patch(model, Kernels(CPU), attention, "same", strict=True).applied(Journal()):
            assert relative_error(model(tokens, logits_to_keep=5).logits, expected) < 1e-4
