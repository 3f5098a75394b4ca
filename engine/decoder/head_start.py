"""Compiles the products of one token on other threads, while the parity check compiles what a prompt needs."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch

from ...kernels.dispatch import Kernels, triton_namesake
from ...kernels.formats.matrix import Matrix
from ...kernels.reference.activation import Activation
from ...kernels.reference.linear import gated_linear, linear
from ...kernels.samples.compression import round_trip
from .compression import Compression
from .feed_forward import Mlp
from .layers import Decoder, matrices_of

_THREADS = 4


@contextmanager
def compiling_products(decoder: Decoder, compression: Compression | None, kernels: Kernels) -> Iterator[None]:
    """Results and errors are dropped: each kernel still has its self-check. No graph may be captured meanwhile."""
    launches = {} if kernels.missing else _products(decoder)
    if compression and compression.matrices:
        launches |= _products(compression.compressed_decoder)
        launches |= {each: partial(triton_namesake(each), *given) for each, given in round_trip(kernels.device)}
    with ThreadPoolExecutor(_THREADS, "fovea") as pool:
        for launch in launches.values():
            pool.submit(_on_device, launch, kernels.device)
        yield


def _products(decoder: Decoder) -> dict[Hashable, Callable[[], None]]:
    """One for each compiled variant."""
    found: dict[Hashable, Callable[[], None]] = {}
    for part, matrix in (each for layer in decoder.layers for each in matrices_of(layer)):
        activation = part.activation if isinstance(part, Mlp) and matrix is part.gate_up else None
        # The others would take the workspace from the check.
        if matrix.values.ndim == 2 and matrix.order is None and matrix.below is None and not matrix.on_host:
            found[matrix.columns, matrix.format, activation] = partial(_product, matrix, activation, decoder.dtype)
    return found


def _product(matrix: Matrix, activation: Activation | None, dtype: torch.dtype) -> None:
    x, out = (matrix.values.new_empty(1, size, dtype=dtype) for size in (matrix.columns, matrix.rows))
    if activation:
        triton_namesake(gated_linear)(x, matrix, activation, out, out[:, : matrix.rows // 2])
    else:
        triton_namesake(linear)(x, matrix, out)


def _on_device(launch: Callable[[], None], device: torch.device) -> None:
    with torch.cuda.device(device), torch.inference_mode():
        launch()
