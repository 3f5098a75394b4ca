from types import SimpleNamespace

import torch
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLMLP

from fovea_vlm import load
from fovea_vlm.kernels.dispatch import Kernels
from fovea_vlm.patches.vision.qwen import qwen_forward
from workbench.checkpoints import tiny_checkpoint


@torch.no_grad()
def test_an_mlp_of_odd_width_gives_the_same_when_it_is_padded():
    mlp = Qwen2_5_VLMLP(SimpleNamespace(hidden_size=32, intermediate_size=108, hidden_act="silu"), bias=True)
    kernels, x = Kernels(torch.device("cpu")), torch.randn(5, 32)
    kernels.device = torch.device("cuda")  # only a GPU gains by it
    torch.testing.assert_close(qwen_forward(mlp, kernels, None)(x), mlp(x))


@torch.no_grad()
def test_the_position_table_is_mixed_as_transformers_mixes_it():
    encoder = load(tiny_checkpoint("qwen3_vl"), precision="fp32", device="cpu").weights.model.model.visual
    grids = torch.tensor([[1, 4, 6], [2, 10, 2]])
    patches = torch.zeros(int(grids.prod(1).sum()), encoder.patch_embed.proj.weight[0].numel())
    found = qwen_forward(encoder, Kernels(torch.device("cpu")), None)(patches, grids).last_hidden_state
    torch.testing.assert_close(found, encoder(patches, grids).last_hidden_state, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(found[0], found[1], atol=1e-2)  # only their positions differ
