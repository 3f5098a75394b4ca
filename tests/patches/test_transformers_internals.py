"""What Fovea takes from inside transformers still means what it did. The checks run this on the oldest and newest."""

import torch

from fovea_vlm.patches import transformers_internals as internals
from workbench.backend_trials import load_unpatched


def test_a_models_private_attributes():
    model, _ = load_unpatched("qwen3_vl_moe", torch.float32, torch.device("cpu"))
    text = model.get_decoder()
    assert internals.takes_backends(text) and internals.written_for_sdpa(text)
    assert internals.has_plain_experts(text.layers[0].mlp.experts) and not internals.has_plain_experts(text.layers[0])
    vars(text.config)[internals.ATTENTION_NAME] = "sdpa"
    assert text.config._attn_implementation == "sdpa"


def test_the_private_functions():
    assert internals.smart_resize(100, 200, 32, 1024, 2**20) == (96, 192)
    assert internals.get_aspect_ratio_preserving_size(500, 500, 16, 2520, 3) == (768, 768)
    assert internals.vision_utils.get_vision_cu_seqlens(torch.tensor([[2, 4, 6]])).tolist() == [0, 24, 48]
    mask = internals.sdpa_mask(batch_size=1, q_length=2, kv_length=2, allow_is_causal_skip=False)
    assert mask.tolist() == [[[[True, False], [True, True]]]]
    assert callable(internals.ConversionOps.convert)
