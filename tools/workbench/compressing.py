"""Makes a tiny model compress its weights, early and on any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor

from fovea_vlm.engine.decoder import compression
from fovea_vlm.engine.runtime import scheduler
from fovea_vlm.engine.vlm import Vlm

PLAIN_TOKENS = 4  # few, as plain torch unpacks the weights for every token


@contextmanager
def compressing_any_size() -> Iterator[None]:
    with (
        patch.multiple(compression, _LEAST_MATRIX_BYTES=0, _LEAST_BYTES=0, _has_kernels=lambda _: True),
        patch.object(scheduler, "BREAK_EVEN_TOKENS", PLAIN_TOKENS),
    ):
        yield


def weight_bytes(vlm: Vlm) -> Tensor:
    return torch.cat([each.flatten().view(torch.uint8).cpu() for each in vlm.weights.model.parameters()])
