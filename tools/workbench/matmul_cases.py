"""Checks of the matmuls against float64, for the reference implementations, the interpreter and real GPUs alike."""

from dataclasses import replace
from importlib import import_module
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from fovea_vlm.kernels.formats.layouts import Format
from fovea_vlm.kernels.formats.matrix import Matrix
from fovea_vlm.kernels.reference.experts import scratch_for
from fovea_vlm.kernels.reference.linear import rounded_inputs
from fovea_vlm.kernels.reference.norm import Norm
from fovea_vlm.kernels.samples.matmul import random_matrix

Kind = Literal["reference", "triton"]
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


class _Inputs:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator(device).manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device).to(self.dtype)

    def blank(self, *shape: int) -> Tensor:
        return torch.full(shape, torch.nan, device=self.device, dtype=self.dtype)

    def matrix(self, format: Format, *shape: int) -> Matrix:
        return random_matrix(format, self.random(*shape) * shape[-1] ** -0.5)


def operations_of(kind: Kind, module: str) -> Any:
    return import_module(f"fovea_vlm.kernels.{kind}.{module}")


def _assert_close(got: Tensor, expected: Tensor) -> None:
    error = float((got - expected).norm() / expected.norm())
    assert error < _TOLERANCE[got.dtype], f"{error:.2%} off"


def _gated(wide: Tensor) -> Tensor:
    gate, up = wide.chunk(2, dim=-1)
    return functional.silu(gate) * up


def check_linear(
    kind: Kind, device: torch.device, dtype: torch.dtype, format: Format, *, tokens: int, rows: int, columns: int
) -> None:
    make, operations = _Inputs(device, dtype), operations_of(kind, "linear")
    x, bias = make.random(tokens, columns), make.random(rows)
    matrix = replace(make.matrix(format, rows, columns), bias=bias)
    weight = matrix.dense(torch.float64)
    expected = x.double() @ weight.T + bias
    operations.linear(x, matrix, out := make.blank(tokens, rows))
    _assert_close(out, expected)
    if rows % 2 == 0:
        operations.gated_linear(x, matrix, "silu", make.blank(tokens, rows), out := make.blank(tokens, rows // 2))
        _assert_close(out, _gated(expected))
    if matrix.scales is not None:
        operations.unpack(out := make.blank(rows, columns), matrix.values, matrix.scales, matrix.format)
        _assert_close(out, weight)


def check_batch_gated(device: torch.device, dtype: torch.dtype, *, tokens: int, rows: int, columns: int) -> bool:
    """Says whether the gates and up projections were kept out of memory."""
    make, operations = _Inputs(device, dtype), operations_of("triton", "linear")
    x, matrix, wide = make.random(tokens, columns), make.matrix("dense", rows, columns), make.blank(tokens, rows)
    for bias in (None, make.random(rows)):
        operations.batch_gated_linear(x, replace(matrix, bias=bias), "silu", wide, out := make.blank(tokens, rows // 2))
        _assert_close(out, _gated(x.double() @ matrix.values.double().T + (0 if bias is None else bias)))
    return bool(wide.isnan().all())


def check_thin(
    device: torch.device, dtype: torch.dtype, format: Format, *, tokens: int, rows: int, columns: int
) -> None:
    """The kernel for a few tokens, whether or not this device would choose it."""
    make, thin_gemm = _Inputs(device, dtype), operations_of("triton", "thin_gemm").thin_gemm
    x, bias = make.random(tokens, columns), make.random(rows)
    matrix = replace(make.matrix(format, rows, columns), bias=bias)
    expected, wide = x.double() @ matrix.dense(torch.float64).T + bias, make.blank(tokens + 1, rows + 3)
    thin_gemm(x, matrix, None, wide[:-1, 1:-2])
    _assert_close(wide[:-1, 1:-2], expected)
    assert wide.isnan().sum() == wide.numel() - expected.numel()
    x[-1] = torch.nan  # a token spoils no other
    thin_gemm(x, matrix, "silu", out := make.blank(tokens, rows // 2))
    _assert_close(out[:-1], _gated(expected)[:-1])
    assert out[-1].isnan().all()


def check_joined(kind: Kind, device: torch.device, dtype: torch.dtype, *, tokens: int, columns: int) -> None:
    """Rows in three formats, of which one has its columns in another order."""
    make, operations = _Inputs(device, dtype), operations_of(kind, "linear")
    top, middle, bottom = (make.matrix(format, 16, columns) for format in ("Q4_K", "Q6_K", "dense"))
    index, x = make.random(columns).argsort(), make.random(tokens, columns)
    weight = torch.cat((top.dense(torch.float64)[:, index], middle.dense(torch.float64), bottom.dense(torch.float64)))
    matrix = replace(top.with_columns(index), below=replace(middle, below=bottom))
    assert torch.equal(matrix.dense(torch.float64), weight)
    operations.gated_linear(x, matrix, "silu", make.blank(tokens, 48), out := make.blank(tokens, 24))
    _assert_close(out, _gated(x.double() @ weight.T))


def check_rounded_inputs(
    kind: Kind, device: torch.device, format: Format, *, tokens: int, rows: int, columns: int
) -> None:
    """Many tokens are rounded as the reference says, each by itself, and a NaN stays in its own row."""
    make = _Inputs(device, torch.bfloat16)
    x, bias = make.random(tokens, columns) * make.random(tokens, 1).exp(), make.random(rows)
    matrix = replace(make.matrix(format, rows, columns), bias=bias, rounds_inputs=True)
    x[0, -1], x[1] = torch.nan, 0
    operations = operations_of(kind, "linear")
    operations.linear(x, matrix, out := make.blank(tokens, rows))
    operations.gated_linear(x, matrix, "silu", make.blank(tokens, rows), inner := make.blank(tokens, rows // 2))
    assert out[0].isnan().all() and inner[0].isnan().all()
    rounded = rounded_inputs(x[1:].double(), format)
    assert 0.003 < (rounded - x[1:]).norm() / x[1:].norm() < 0.03
    _assert_close(out[1:], rounded @ matrix.dense(torch.float64).T + bias)
    _assert_close(inner[1:], _gated(out[1:].double()))


def check_fused_norm(kind: Kind, device: torch.device, format: Format, *, tokens: int, width: int, inner: int) -> None:
    """The stream is added to, the products are right, and a NaN stays in its own row."""
    make = _Inputs(device, torch.bfloat16)
    hidden, update, norm = (
        make.random(tokens, width),
        make.random(tokens, width),
        Norm(make.random(width), 1e-6, "round_last"),
    )
    bias = make.random(2 * inner)
    gate_up = replace(make.matrix(format, 2 * inner, width), bias=bias, rounds_inputs=True)
    down = replace(make.matrix(format, width, inner), rounds_inputs=True)
    scratches = make.blank(tokens, 2 * inner), make.blank(tokens, inner)
    update[0, -1] = torch.nan
    total, streams, operations = hidden + update, [hidden.clone(), hidden], operations_of(kind, "norm_linear")
    operations.add_norm_linear(streams[0], gate_up, update, None, None, norm, wide := make.blank(tokens, 2 * inner))
    operations.add_norm_mlp(streams[1], gate_up, update, None, None, norm, "silu", down, *scratches, update)
    assert wide[0].isnan().all() and update[0].isnan().all()
    expected = rounded_inputs(norm(total[1:]).double(), format) @ gate_up.dense(torch.float64).T + bias
    for stream in streams:
        _assert_close(stream[1:], total[1:].double())
    _assert_close(wide[1:], expected)
    expected = _gated(expected) @ down.dense(torch.float64).T
    assert ((update[1:] - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.06  # fp8 has three bits


def check_experts(
    kind: Kind,
    device: torch.device,
    dtype: torch.dtype,
    format: Format,
    *,
    tokens: int,
    count: int,
    top_k: int,
    width: int,
    inner: int,
) -> None:
    make, operations = _Inputs(device, dtype), operations_of(kind, "experts")
    gate_up, down = make.matrix(format, count, 2 * inner, width), make.matrix(format, count, width, inner)
    x, logits = make.random(tokens, width), make.random(tokens, count)
    chosen = torch.full((tokens, top_k), -1, dtype=torch.int32, device=device)
    weights = make.blank(tokens, top_k).float()
    operations.route(logits, None, chosen, weights)
    assert torch.equal(logits.gather(1, chosen.long()), logits.topk(top_k).values)
    _assert_close(weights, logits.double().topk(top_k).values.softmax(dim=1))
    scratch = scratch_for(tokens + 1, top_k, gate_up, dtype, device).fill_(torch.nan)
    operations.experts(x, gate_up, down, chosen, weights, "silu", scratch, out := make.blank(tokens, width))
    # Padding tokens may hold anything, and results repeat exactly.
    if tokens > 1:
        spoilt = torch.cat((x[:-1], make.blank(1, width)))
        operations.experts(spoilt, gate_up, down, chosen, weights, "silu", scratch, again := make.blank(tokens, width))
        assert torch.equal(again[:-1], out[:-1]) and again[-1].isnan().all()
    for token, picks in list(enumerate(chosen))[:: -(-tokens // 70)]:
        hidden = _gated(gate_up[picks].dense(torch.float64) @ x[token].double())
        outputs = down[picks].dense(torch.float64) @ hidden[..., None]
        _assert_close(out[token], weights[token].double() @ outputs[..., 0])


def check_routing_of_nan(kind: Kind, device: torch.device) -> None:
    """A bad index would read outside the weights, and finite weights would hide the fault."""
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[nan] * 5, [1, nan, 0, 2, 3], [-inf] * 5], device=device)
    chosen, weights = torch.full((3, 2), -1, dtype=torch.int32, device=device), torch.zeros(3, 2, device=device)
    operations_of(kind, "experts").route(logits, None, chosen, weights)
    assert all(len({*picks} & {*range(5)}) == 2 for picks in chosen.tolist())
    assert weights.isnan().all()
