"""Models that Fovea knows nothing about keep their answers under the patch."""

import pytest
import torch
import transformers as hf

from fovea_vlm.journal import Journal
from fovea_vlm.kernels.dispatch import Kernels
from fovea_vlm.kernels.profiles.gpu import Gpu
from workbench.backend_trials import attention_patch, forced_logits, references_for_kernels, relative_error

LAYERS = dict(hidden_size=128, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.1)
TEXT = LAYERS | dict(vocab_size=128, num_key_value_heads=1, head_dim=64)
ENCODER = LAYERS | dict(image_size=28, patch_size=14)
TOKENS = torch.tensor([[0, 0, 0, 5, 9, 9, 9, 9, 6, 7], [3, 9, 9, 9, 9, 4, 5, 6, 7, 8]])
IMAGES = dict(pixel_values=torch.linspace(-9, 9, 2 * 3 * 28 * 28).sin().view(2, 3, 28, 28))
F = "blackwell_fmha"


def llava():
    encoder, text = hf.CLIPVisionConfig(**ENCODER), hf.MistralConfig(**TEXT, sliding_window=4)
    config = hf.LlavaConfig(vision_config=encoder, text_config=text, image_token_index=9)
    return hf.LlavaForConditionalGeneration(config), IMAGES


def pixtral():
    """Its vision encoder builds an additive mask of its own."""
    encoder, text = hf.PixtralVisionConfig(**ENCODER), hf.MistralConfig(**TEXT)
    config = hf.Mistral3Config(vision_config=encoder, text_config=text, image_token_index=9, spatial_merge_size=1)
    return hf.Mistral3ForConditionalGeneration(config), IMAGES | dict(image_sizes=torch.tensor([[28, 28]] * 2))


def sinks():
    config = hf.GptOssConfig(**TEXT, num_local_experts=2, num_experts_per_tok=1, sliding_window=4)
    return hf.GptOssForCausalLM(config), {}


def own_attention():
    return hf.BloomForCausalLM(hf.BloomConfig(vocab_size=128, hidden_size=64, n_layer=1, n_head=2)), {}


@pytest.mark.parametrize("attention", ["sdpa", "eager", F])
@pytest.mark.parametrize("build", [llava, pixtral, sinks, own_attention])
def test_an_unknown_model_keeps_its_logits(build, attention):
    torch.manual_seed(0)
    model, media = build()
    model.eval().generation_config.pad_token_id = 0
    inputs = dict(input_ids=TOKENS, attention_mask=(TOKENS > 0).long(), **media)
    expected, journal = forced_logits(model, inputs), Journal()
    with (
        references_for_kernels(Gpu("nvidia", "sm_90")),
        attention_patch(model, Kernels(torch.device("cpu")), attention, "same", strict=False).applied(journal),
    ):
        assert relative_error(forced_logits(model, inputs), expected) < 1e-4
    if build is own_attention:
        assert journal.notes == ["BloomModel takes no attention backend, and ran its own attention."]
    else:
        assert set(journal.calls["prefill"]) == {"eager" if (build, attention) == (sinks, "sdpa") else attention}
        assert bool(journal.calls["vision"]) == bool(media)
