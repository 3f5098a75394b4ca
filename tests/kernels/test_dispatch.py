"""An operation's kernel runs only after it has matched its reference implementation."""

import pytest
import torch

from fovea_vlm.kernels import dispatch
from fovea_vlm.kernels.reference.activation import gated
from fovea_vlm.kernels.reference.linear import gated_linear
from fovea_vlm.kernels.samples.matmul import random_matrix


def slightly_wrong(gate, up, activation, out):
    gated(gate, up * 1.01, activation, out)


def skips_a_row(gate, up, activation, out):
    gated(gate[1:], up[1:], activation, out[1:])


def broken(gate, up, activation, out):
    raise ImportError("no compiler")


def run_twice(monkeypatch, kernel):
    monkeypatch.setattr(dispatch, "triton_problem", lambda _: None)
    monkeypatch.setattr(dispatch, "triton_namesake", lambda _: kernel)
    kernels = dispatch.Kernels(torch.device("cpu"))
    gate, up = torch.randn(2, 300, 8, generator=torch.Generator().manual_seed(0))
    for _ in range(2):
        out = torch.full_like(up, torch.nan)
        kernels(gated, gate, up, "silu", out)
        assert torch.equal(out, torch.nn.functional.silu(gate) * up)
    return kernels


def test_a_right_kernel_is_checked_once_on_a_few_rows(monkeypatch):
    rows = []
    kernels = run_twice(monkeypatch, lambda gate, *rest: (rows.append(len(gate)), gated(gate, *rest)))
    assert (kernels.used, kernels.problems, rows) == ({"gated": "triton"}, [], [256, 300, 300])


@pytest.mark.parametrize(
    ("kernel", "reason"), [(slightly_wrong, "`out` differs"), (skips_a_row, "`out` differs"), (broken, "no compiler")]
)
def test_a_wrong_kernel_is_not_used_and_is_reported(monkeypatch, kernel, reason):
    kernels = run_twice(monkeypatch, kernel)
    assert kernels.used == {"gated": "torch"}
    assert len(kernels.problems) == 1 and reason in kernels.problems[0]


@pytest.mark.parametrize(("tokens", "checked"), [(1, 256), (2, 8192)])
@pytest.mark.parametrize("factor", [1, 1.1])
def test_a_compressed_product_is_checked_on_its_first_outputs(monkeypatch, tokens, checked, factor):
    rows = []

    def kernel(x, matrix, *rest):
        rows.append(matrix.rows)
        gated_linear(x * factor, matrix, *rest)

    monkeypatch.setattr(dispatch, "triton_problem", lambda _: None)
    monkeypatch.setattr(dispatch, "triton_namesake", lambda _: kernel)
    kernels, values = dispatch.Kernels(torch.device("cpu")), torch.randn(9000, 32).bfloat16()
    outputs = values.new_empty(tokens, 9000), values.new_empty(tokens, 4500)
    kernels.choose(gated_linear, values[:tokens], random_matrix("compressed", values), "silu", *outputs)
    assert (rows, bool(kernels.problems)) == ([checked], factor != 1)
