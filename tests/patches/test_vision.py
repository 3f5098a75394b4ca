from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForImageTextToText
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLMLP

from fovea_vlm.journal import Journal
from fovea_vlm.kernels.dispatch import Kernels
from fovea_vlm.kernels.reference.norm import add_norm
from fovea_vlm.patches.attention.patch import Adapters, AttentionPatch
from fovea_vlm.patches.vision import qwen_blocks
from fovea_vlm.patches.vision.qwen import qwen_forward
from workbench.checkpoints import tiny_checkpoint

gelu = torch.nn.GELU("tanh")


@torch.no_grad()
def test_an_mlp_of_odd_width_gives_the_same_when_it_is_padded():
    mlp = Qwen2_5_VLMLP(SimpleNamespace(hidden_size=32, intermediate_size=108, hidden_act="silu"), bias=True)
    kernels, x = Kernels(torch.device("cpu")), torch.randn(5, 32)
    kernels.device = torch.device("cuda")  # only a GPU gains by it
    torch.testing.assert_close(qwen_forward(mlp, kernels, None)(x), mlp(x))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("form", ["plain", "joined gelu", "other layers"])
@torch.no_grad()
def test_blocks_that_share_their_buffers_give_the_encoders_own_features(family, form, monkeypatch):
    model = AutoModelForImageTextToText.from_pretrained(tiny_checkpoint(family), dtype=torch.float32)
    encoder, grids = model.model.visual, torch.tensor([[1, 4, 6], [1, 8, 4]])
    patches = torch.randn(56, encoder.patch_embed.proj.weight[0].numel())
    expected = encoder(patches, grids)
    if form == "joined gelu":
        monkeypatch.setattr(qwen_blocks, "joins_gelu", lambda *_: True)
        monkeypatch.setattr(qwen_blocks, "gelu_product", lambda w, b, x, out: out.copy_(gelu(x @ w.T + b)))
    elif form == "other layers":
        monkeypatch.setattr(qwen_blocks, "is_plain", lambda _: False)
    kernels = Kernels(torch.device("cpu"))
    kernels.missing, kernels.choose = None, Mock(side_effect=lambda reference, *_: reference)
    with AttentionPatch(model, kernels, "sdpa", "same", False, Adapters(qwen_forward)).applied(Journal()):
        found = encoder(patches, grids)
    assert add_norm in [call.args[0] for call in kernels.choose.call_args_list]
    torch.testing.assert_close(dict(found), dict(expected), atol=1e-4, rtol=1e-4)
