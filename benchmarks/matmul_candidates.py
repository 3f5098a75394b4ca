"""Our matmuls and the libraries', each as a layer made from a bf16 weight, and how one is timed."""

import json
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fovea_vlm.engine.decoder.graph import captured
from fovea_vlm.kernels.dispatch import triton_namesake
from fovea_vlm.kernels.formats import torch_matmuls
from fovea_vlm.kernels.formats.layouts import GROUP
from fovea_vlm.kernels.formats.matrix import Matrix
from fovea_vlm.kernels.formats.packing import Bits, pack
from fovea_vlm.kernels.formats.planes import from_planes
from fovea_vlm.kernels.reference.linear import linear

Layer = Callable[[Tensor], Tensor]

# Rows by columns. gemlite ships tiles tuned on an H100 for these.
SHAPES = (4096, 4096), (14336, 4096)
TOKENS = 1, 4, 32
_ROTATED_WEIGHTS = 1 << 28  # 128 MiB at four bits
_MOST_ERROR = 0.15  # rounding to four bits gives 0.1, and a wrong layout 1.4


def _run(operation: Callable[..., None], matrix: Matrix, outs: dict[int, Tensor], x: Tensor) -> Tensor:
    operation(x, matrix, outs[len(x)])
    return outs[len(x)]


def fovea(weight: Tensor, bits: Bits | None, triton: bool = True) -> Layer:
    matrix = Matrix(weight, weight.shape[1]) if bits is None else pack(weight, bits, weight.device)
    if bits == 4 and not triton:
        matrix = torch_matmuls.tile(matrix)
    outs = {tokens: weight.new_empty(tokens, len(weight)) for tokens in TOKENS}
    return partial(_run, triton_namesake(linear) if triton else linear, matrix, outs)


def _int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    matrix = pack(weight, 8, weight.device)
    assert matrix.scales is not None
    return matrix.values, matrix.scales


def _int4(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A code from 0 to 15 for each weight, and a step and a centre for each group."""
    matrix = pack(weight, 4, weight.device)
    assert matrix.scales is not None
    codes = from_planes(matrix.values, matrix.columns, matrix.layout).to(torch.uint8)
    return codes, matrix.scales[..., 0], matrix.scales[..., 1]


def torch_packed_int8(weight: Tensor) -> Layer:
    codes, scales = _int8(weight)
    rounded = scales.to(weight.dtype)
    return lambda x: torch._weight_int8pack_mm(x, codes, rounded)


def torch_packed_int4(weight: Tensor) -> Layer:
    codes, step, centre = _int4(weight)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    scales = torch.stack((step.T, centre.T), dim=-1).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, scales)


def torchao(weight: Tensor, bits: int) -> Layer:
    from torchao.quantization import Int4WeightOnlyConfig, Int8WeightOnlyConfig, quantize_

    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    four_bits = partial(Int4WeightOnlyConfig, group_size=GROUP, int4_packing_format="tile_packed_to_4d")
    quantize_(layer, Int8WeightOnlyConfig() if bits == 8 else four_bits())
    return layer


def gemlite(weight: Tensor, bits: int) -> Layer:
    from gemlite.helper import A16W8, A16Wn

    if bits == 8:
        return A16W8(dtype=weight.dtype).from_weights(weight)
    codes, step, centre = _int4(weight)
    zeros = 8 - centre.float() / step
    return A16Wn(dtype=weight.dtype).from_weights(codes, step.reshape(-1, 1), zeros.reshape(-1, 1), 4, GROUP)


def kitchen(weight: Tensor, bits: int) -> Layer:
    import comfy_kitchen

    if bits == 8:
        codes, scales = _int8(weight)
        return lambda x: comfy_kitchen.int8_linear(x, codes, scales, out_dtype=x.dtype)
    codes, step, centre = _int4(weight)
    parts = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8), step.T.contiguous(), centre.T.contiguous()
    return lambda x: comfy_kitchen.gemv_awq_w4a16(x, *parts)


def bitsandbytes(weight: Tensor, bits: int) -> Layer:
    from bitsandbytes.nn import Int8Params, Linear4bit, Linear8bitLt, Params4bit

    rows, columns = weight.shape
    if bits == 4:
        layer = Linear4bit(columns, rows, False, weight.dtype, False, "nf4", device="meta")
        layer.weight = Params4bit(weight, False, compress_statistics=False, quant_type="nf4", module=layer)
    else:
        # Its search for outliers reads the GPU's result on the host, which a graph cannot record.
        layer = Linear8bitLt(columns, rows, False, has_fp16_weights=False, threshold=0.0, device="meta")
        layer.weight = Int8Params(weight.cpu(), requires_grad=False, has_fp16_weights=False)
    return layer.to(weight.device).eval()


CANDIDATES: dict[str, Callable[[Tensor], Layer]] = {
    "cuBLAS bf16": lambda weight: partial(functional.linear, weight=weight),
    "Fovea bf16": partial(fovea, bits=None),
    **{f"Fovea int{bits}": partial(fovea, bits=bits) for bits in (8, 4)},
    "Fovea fp8": partial(fovea, bits="fp8"),
    **{f"Fovea int{bits} without Triton": partial(fovea, bits=bits, triton=False) for bits in (8, 4)},
    "torch int8": torch_packed_int8,
    "torch int4": torch_packed_int4,
    **{
        f"{library.__name__} int{bits}": partial(library, bits=bits)
        for library in (torchao, bitsandbytes, kitchen, gemlite)
        for bits in (8, 4)
    },
}


def microseconds(layers: list[Layer], x: Tensor) -> float:
    def work() -> None:
        for layer in layers:
            layer(x)

    replay, times = captured(work), []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        replay()  # keeps the GPU busy while the timed replay is launched
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / len(layers))
    return median(times)


@torch.no_grad()
def measure(name: str) -> dict[str, Any]:
    generator, found = torch.Generator("cuda").manual_seed(0), {}
    random = partial(torch.randn, generator=generator, device="cuda", dtype=torch.bfloat16)
    for rows, columns in SHAPES:
        weights = [0.02 * random(rows, columns) for _ in range(_ROTATED_WEIGHTS // (rows * columns) + 1)]
        layers = [CANDIDATES[name](weight) for weight in weights]
        for tokens in TOKENS:
            x = random(tokens, columns)
            expected = x.float() @ weights[0].float().T
            if not (error := float((layers[0](x) - expected).norm() / expected.norm())) < _MOST_ERROR:
                raise ValueError(f"its result is {error:.0%} off")
            found[f"{rows}x{columns}, {tokens} tokens"] = round(microseconds(layers, x), 1)
    return found


def compare(names: list[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in names:
        try:
            found[name] = measure(name)
        except Exception as error:
            found[name] = f"{type(error).__name__}: {error}"
        print(name, json.dumps(found[name]), flush=True)
    return found
