"""The chunked delta rule against the recurrence itself."""

import pytest
import torch

from workbench.delta_cases import chunk_error
from workbench.interpreter import interpreted


@pytest.mark.parametrize("repeated", [False, True])
def test_the_reference(repeated):
    assert chunk_error("reference", "cpu", torch.float32, repeated) < 1e-4


@pytest.mark.xdist_group("interpreter")
@interpreted
def test_the_kernel_on_keys_that_repeat():
    assert chunk_error("triton", "cpu", torch.float32, repeated=True) < 1e-4
