"""Copies from the host through pinned memory."""

import pytest
import torch

from fovea_vlm.kernels.transfer import upload, upload_paced

pytestmark = pytest.mark.gpu
GPU, MIB = torch.device("cuda", 0), 2**20


@pytest.mark.parametrize("copy", [upload, upload_paced])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize("rows", [0, 3, 9_000, 70_001])
def test_values_arrive_whole_whatever_their_size_and_strides(copy, dtype, rows):
    values = torch.randint(256, (rows, 1025), dtype=torch.uint8).to(dtype)
    for view in (values, values[:, 1:]):
        assert torch.equal(copy(view, GPU).cpu(), view)


def most_pinned_behind_a_busy_gpu(copy):
    values = torch.ones(16 * MIB, dtype=torch.uint8)
    before = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    for _ in range(24):
        torch.cuda._sleep(200_000_000)
        copy(values, GPU)
    return torch.cuda.host_memory_stats()["allocated_bytes.current"] - before


def test_weights_do_not_pile_up_in_pinned_memory_when_the_gpu_is_behind():
    upload(torch.ones(1), GPU)  # there are no statistics before CUDA has started
    assert most_pinned_behind_a_busy_gpu(upload_paced) <= 3 * 16 * MIB
    assert most_pinned_behind_a_busy_gpu(upload) > 3 * 16 * MIB
