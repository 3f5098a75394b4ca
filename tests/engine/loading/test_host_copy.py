"""The host's copy of the weights, as far as it can be tried without a GPU."""

from types import SimpleNamespace

import pytest
import torch

from fovea_vlm.engine.loading import host_copy
from fovea_vlm.engine.loading.host_copy import HostCopy

CPU = torch.device("cpu")


def weights():
    joined = torch.arange(24.0).view(6, 4)
    return [torch.nn.Parameter(joined[:2], False), joined[2:].T, torch.arange(7, dtype=torch.int8)]


def test_what_shared_memory_goes_on_sharing_it_and_only_the_first_eviction_copies():
    tensors, copy = weights(), HostCopy()
    copy.move(tensors, CPU)
    assert all(map(torch.equal, tensors, weights())) and tensors[1].stride() == (1, 4)
    assert tensors[1].data_ptr() == tensors[0].data_ptr() + tensors[0].nbytes
    tensors[2].data = torch.zeros(7, dtype=torch.int8)  # as a return to the GPU would, but with other values
    copy.move(tensors, CPU)
    assert all(map(torch.equal, tensors, weights()))


def test_weights_that_were_joined_since_are_copied_again():
    tensors, copy = [torch.ones(3), torch.zeros(3)], HostCopy()
    copy.move(tensors, CPU)
    tensors[0].data, tensors[1].data = torch.arange(6.0).chunk(2)
    copy.move(tensors, CPU)
    assert torch.cat(tensors).tolist() == list(range(6))


@pytest.mark.parametrize(("available", "kept"), [(50, True), (5, False)])
def test_the_copy_is_kept_only_while_ram_allows(monkeypatch, available, kept):
    tensors, copy = weights(), HostCopy()
    copy.move(tensors, CPU)
    copy._is_in_use = False
    monkeypatch.setattr(host_copy.psutil, "virtual_memory", lambda: SimpleNamespace(available=available, total=100))
    copy.drop_if_memory_is_short()
    assert (copy._memory is not None) == kept and all(map(torch.equal, tensors, weights()))
