"""Formats that other tools wrote unpack to exactly what those tools give."""

import gguf
import pytest
import torch

from fovea_vlm.kernels.formats import packing
from fovea_vlm.kernels.formats.gguf_blocks import GGUF_TYPES, from_gguf
from fovea_vlm.kernels.formats.layouts import LAYOUTS
from fovea_vlm.kernels.formats.matrix import concatenated
from fovea_vlm.kernels.formats.published import from_affine, from_fp8_blocks, from_rows, from_table
from fovea_vlm.kernels.formats.workspace import Workspace
from fovea_vlm.kernels.samples.matmul import random_matrix

CPU = torch.device("cpu")


def gaussian(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def integers(end, *shape):
    return torch.randint(end, shape, generator=torch.Generator().manual_seed(1), dtype=torch.uint8)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("blocks", [1, 3, 8])
@pytest.mark.parametrize("format", GGUF_TYPES)
def test_any_gguf_bytes_unpack_as_the_gguf_package_does(format, blocks, monkeypatch):
    monkeypatch.setitem(packing._SLAB, "cpu", 4096)
    kind = gguf.GGMLQuantizationType[format]
    assert GGUF_TYPES[format][:2] == gguf.GGML_QUANT_SIZES[kind]
    data = integers(256, 2, 20, blocks * GGUF_TYPES[format][1])
    expected = torch.from_numpy(gguf.dequantize(data.numpy(), kind))
    matrix, finite = from_gguf(data, format, CPU), expected.isfinite()
    assert finite.float().mean() > 0.8
    assert torch.equal(matrix.dense(torch.float32).isfinite(), finite)
    assert torch.equal(matrix.dense(torch.float32)[finite], expected[finite])
    assert blocks < 8 or matrix.nbytes <= 1.06 * data.nbytes


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("group", "columns"), [(32, 96), (128, 320), (96, 288), (256, 512), (200, 200)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_affine_groups_are_exact(bits, group, columns, dtype):
    groups = -(-columns // group)
    codes, zeros, steps = integers(1 << bits, 5, columns), integers(1 << bits, 5, groups), gaussian(5, groups).to(dtype)
    of_column = torch.arange(columns) // group
    expected = (codes.float() - zeros[:, of_column]) * steps[:, of_column]
    assert torch.equal(from_affine(codes, steps, zeros, bits, group, CPU).dense(torch.float32), expected)


@pytest.mark.parametrize(("bits", "group", "zero"), [(3, 32, 4), (4, 16, 8), (8, 32, 256)])
def test_affine_weights_that_would_change_are_refused(bits, group, zero):
    steps = torch.ones(2, 64 // group)
    with pytest.raises(ValueError, match=r"not supported|zero point"):
        from_affine(integers(8, 2, 64), steps, steps * zero, bits, group, CPU)


@pytest.mark.parametrize(("format", "group"), [("nf4", 64), ("nf4", 128), ("fp4", 64)])
def test_tables_equal_bitsandbytes(format, group):
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(gaussian(6, 256), blocksize=group, quant_type=format)
    codes = torch.cat((packed >> 4, packed & 15), dim=1).view(6, 256)
    matrix = from_table(codes, state.absmax.view(6, -1), format, group, CPU)
    torch.testing.assert_close(
        matrix.dense(torch.float32), functional.dequantize_4bit(packed, state), rtol=1e-6, atol=0
    )


def test_eight_bit_values_keep_their_scales():
    values, scales = (gaussian(200, 300) * 20).to(torch.float8_e4m3fn), gaussian(2, 3)
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:200, :300]
    assert torch.equal(from_fp8_blocks(values, scales, (128, 128), CPU).dense(torch.float32), values.float() * each)
    assert torch.equal(from_rows(values, scales[0, 0], CPU).dense(torch.float32), values.float() * scales[0, 0])
    whole = values.float().to(torch.int8)
    assert torch.equal(from_rows(whole, each[:, 0], CPU).dense(torch.float32), whole * each[:, :1])


@pytest.mark.parametrize("format", sorted(LAYOUTS.keys() - {"int4_tiled", "dense", "compressed"}))
def test_rows_and_columns_move_without_unpacking(format):
    matrix = random_matrix(format, gaussian(6, 256))
    weight, rows, columns = matrix.dense(torch.float32), torch.tensor([[5, 0], [2, 2]]), gaussian(256).argsort()
    assert torch.equal(matrix[rows].dense(torch.float32), weight[rows])
    assert torch.equal(concatenated([matrix[4:], matrix[:4]], 0).dense(torch.float32), weight.roll(2, 0))
    twice = matrix.with_columns(columns).with_columns(columns.flip(0))
    assert torch.equal(twice[rows].dense(torch.float32), weight[:, columns][:, columns.flip(0)][rows])
    with pytest.raises(ValueError, match="cannot be joined"):
        concatenated([matrix, twice], 0)


def test_a_workspace_keeps_what_graphs_may_hold_until_it_is_released():
    workspace = Workspace()
    address = workspace.take("a", 10, torch.float32, CPU, room=100).data_ptr()
    assert workspace.take("a", 50, torch.float16, CPU).data_ptr() == address
    assert workspace.take("a", 50, torch.float32, CPU).data_ptr() != address
    assert workspace.nbytes == 100 + 256
    workspace.release()
    assert workspace.nbytes == 0
