from types import SimpleNamespace

import torch
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLMLP

from fovea_vlm.kernels.dispatch import Kernels
from fovea_vlm.patches.vision.qwen import qwen_forward


@torch.no_grad()
def test_an_mlp_of_odd_width_gives_the_same_when_it_is_padded():
    mlp = Qwen2_5_VLMLP(SimpleNamespace(hidden_size=32, intermediate_size=108, hidden_act="silu"), bias=True)
    kernels, x = Kernels(torch.device("cpu")), torch.randn(5, 32)
    kernels.device = torch.device("cuda")  # only a GPU gains by it
    torch.testing.assert_close(qwen_forward(mlp, kernels, None)(x), mlp(x))
