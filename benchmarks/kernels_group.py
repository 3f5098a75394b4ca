"""The attention and RoPE kernels beside their rivals, in microseconds on the device."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import torch
from device_time import device_microseconds
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fovea_vlm.journal import Journal
from fovea_vlm.kernels.dispatch import Kernels
from fovea_vlm.kernels.profiles.gpu import describe
from fovea_vlm.kernels.reference.attention import Mask, attend
from fovea_vlm.kernels.reference.decode_attention import decode_attention, scratch_for
from fovea_vlm.kernels.reference.rope import qk_rope
from fovea_vlm.patches.attention.contract import (
    LONG_TEXT,
    LONG_VISION,
    MANY_KEYS,
    MANY_PATCHES,
    AttentionCall,
    Operands,
)
from fovea_vlm.patches.attention.masks import CAUSAL, OPEN
from fovea_vlm.patches.attention.selector import Selector, all_backends
from workbench.attention_cases import Cases, error

DEVICE, DTYPE = torch.device("cuda", 0), torch.bfloat16
Times = dict[str, float]

# Query heads, KV heads, head dim, length. Heads of 128 and more are causal.
PREFILLS = {
    "vision encoder 16x72, 4096": (16, 16, 72, 4096),
    "vision encoder 16x72, 16384": (16, 16, 72, 16384),
    "vision encoder 16x64, 4096": (16, 16, 64, 4096),
    "vision encoder 16x80, 4096": (16, 16, 80, 4096),
    "causal 32/8x128, 1056": (32, 8, 128, 1056),
    "causal 32/8x128, 16384": (32, 8, 128, 16384),
    "causal 16/8x256, 4096": (16, 8, 256, 4096),
    "causal 16/2x512, 4096": (16, 2, 512, 4096),
}
# The same, and rows.
STEPS = {
    "one token 32/8x128, 1280": (32, 8, 128, 1280, 1),
    "one token 32/8x128, 16384": (32, 8, 128, 16384, 1),
    "one token 32/8x128, 32 rows of 1280": (32, 8, 128, 1280, 32),
    "one token 16/2x512, 4096": (16, 2, 512, 4096, 1),
}
_ALSO = {72: ("rdna4_h72", "sage_int8"), 128: ("sage_int8",)}
_LOSSY = ("sage_int8", "sageattention")
_COLD_BYTES = 200_000_000  # a step takes turns among this much cache, as layers do, so that L2 does not hold it


def _sdpa(backend: SDPBackend, causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if backend == SDPBackend.EFFICIENT_ATTENTION:  # it cannot share KV heads
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


def _sdpa_rivals(dim: int, causal: bool) -> dict[str, Callable[..., Tensor]]:
    fused = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
    wide = {"efficient": SDPBackend.EFFICIENT_ATTENTION, "math": SDPBackend.MATH}
    return {name: partial(_sdpa, backend, causal) for name, backend in (fused if dim <= 256 else wide).items()}


def _check(name: str, actual: Tensor, expected: Tensor) -> None:
    found = error(actual, expected)
    if not found < (0.02 if name in _LOSSY else 0.005):
        raise RuntimeError(f"{name} is {found:.1%} away from float64")


def _prefill(heads: int, kv_heads: int, dim: int, length: int) -> Times:
    from sageattention import sageattn

    cases, causal, scale = Cases(0, "cuda", DTYPE), dim >= 128, dim**-0.5
    q, k, v = (cases.heads(1, count, length, dim, "transposed") for count in (heads, kv_heads, kv_heads))
    phase: Any = "prefill" if causal else "vision"
    sight, long = (CAUSAL, length >= LONG_TEXT) if causal else (OPEN, length >= LONG_VISION)
    call = AttentionCall(describe(DEVICE), phase, DTYPE, heads, kv_heads, dim, sight.kind, long=long)
    call = call._replace(many_keys=length >= MANY_KEYS, many_patches=not causal and length >= MANY_PATCHES)
    operands, backends = Operands(q, k, v, scale, sight), all_backends()
    runs: dict[str, Callable[[], Tensor]] = {
        **{name: partial(rival, q, k, v) for name, rival in _sdpa_rivals(dim, causal).items()},
        **{name: partial(backends[name].run, call, operands) for name in _ALSO.get(dim, ())},
        "generic": partial(backends["blackwell_fmha"].run, call, operands),
        **{
            choice: partial(Selector(choice, Kernels(DEVICE), DTYPE, strict=True).attend, call, operands, Journal())
            for choice in ("blackwell_fmha", "auto")
        },
    }
    if dim == 128:
        spare = k.clone()  # the package overwrites K
        runs["sageattention"] = lambda: sageattn(q, spare, v, is_causal=causal).transpose(1, 2)
    rows = torch.arange(0, length, 61, device=DEVICE)
    seen = Mask("top_left" if causal else "none").visible(rows, length, length)
    expected = attend(q[:, :, rows].double(), k, v, scale, seen, None).transpose(1, 2)
    for name, call_once in runs.items():
        _check(name, call_once()[:, rows], expected)
    return _in_turn(runs)


def _in_turn(runs: dict[str, Callable[[], Any]]) -> Times:
    """Forwards and backwards, since the GPU slows as it warms."""
    times = dict.fromkeys(runs, 0.0)
    for name in (*runs, *reversed(runs)):
        times[name] += device_microseconds(runs[name]) / 2
    return times


def _step(heads: int, kv_heads: int, dim: int, length: int, rows: int) -> Times:
    cases = Cases(0, "cuda", DTYPE)
    q, out = cases.normal(2, rows, heads, dim)
    layers = cases.normal(-(-_COLD_BYTES // (4 * rows * kv_heads * length * dim)), 2, rows, kv_heads, length, dim)
    caches = [layer.unbind() for layer in layers]
    lengths = torch.full((rows,), length, dtype=torch.int32, device=DEVICE)
    rest = lengths, dim**-0.5, None, scratch_for(rows, heads, dim, DEVICE)
    call = AttentionCall(describe(DEVICE), "decode", DTYPE, heads, kv_heads, dim, one_query=True, square=False)

    def chosen(choice: str) -> Callable[[Tensor, Tensor], Tensor]:
        _, step = Selector(choice, Kernels(DEVICE), DTYPE, strict=True).step(call, Journal())

        def attend_once(k: Tensor, v: Tensor) -> Tensor:
            step(q, k, v, *rest, out)
            return out

        return attend_once

    runs: dict[str, Callable[..., Tensor]] = {
        **{name: partial(rival, q[:, :, None]) for name, rival in _sdpa_rivals(dim, False).items()},
        **{choice: chosen(choice) for choice in ("sdpa", "blackwell_fmha", "auto")},
    }
    expected = out.double()
    decode_attention(q.double(), layers[0, 0], layers[0, 1], *rest, expected)
    for name, call_once in runs.items():
        out.fill_(torch.nan)
        _check(name, call_once(*caches[0]).reshape(out.shape), expected)
    turns = cycle(caches)
    return _in_turn({name: partial(lambda f: f(*next(turns)), call_once) for name, call_once in runs.items()})


def _rope() -> Times:
    cases, kernels = Cases(0, "cuda", DTYPE), Kernels(DEVICE)
    q, k, *outputs = cases.normal(4, 4608, 24, 128)
    cos, sin = cases.normal(2, 4608, 128).float()

    def eager() -> list[Tensor]:
        partners = (torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) for x in (q, k))
        pairs = zip((q, k), partners, strict=True)
        return [(x.float() * cos[:, None] + partner.float() * sin[:, None]).to(DTYPE) for x, partner in pairs]

    def fused() -> None:
        kernels(qk_rope, q, k, cos, sin, "interleaved", "once", *outputs)

    fused()
    if kernels.used != {"qk_rope": "triton"} or not all(map(torch.equal, outputs, eager())):
        raise RuntimeError(f"the RoPE kernel did not run, or is not exact: {kernels.missing or kernels.problems}")
    return _in_turn({"eager": eager, "fused": fused})


def run() -> dict[str, Any]:
    raw = {name: _prefill(*shape) for name, shape in PREFILLS.items()}
    raw |= {name: _step(*shape) for name, shape in STEPS.items()}
    behind = {
        shape: times["auto"] / min(time for name, time in times.items() if name not in _LOSSY) - 1
        for shape, times in raw.items()
    }
    encoder, long, rope = raw["vision encoder 16x72, 4096"], raw["causal 32/8x128, 16384"], _rope()
    *steps, wide_step = (raw[name] for name in STEPS)

    def against_sdpa(times: Times) -> float:
        return min(times[name] for name in ("efficient", "math", "sdpa") if name in times) / times["blackwell_fmha"]

    wide = raw["causal 16/8x256, 4096"]
    return {
        "causal128_vs_cudnn": long["cudnn"] / long["blackwell_fmha"],
        "causal256_vs_cudnn": wide["cudnn"] / wide["blackwell_fmha"],
        "h72_vs_cudnn": encoder["cudnn"] / min(encoder["blackwell_fmha"], encoder["rdna4_h72"]),
        "h72_pointers_vs_flash": encoder["flash"] / encoder["rdna4_h72"],
        "h512_prefill_vs_sdpa": against_sdpa(raw["causal 16/2x512, 4096"]),
        "h512_decode_vs_sdpa": against_sdpa(wide_step),
        "decode_attention_vs_flash": min(times["flash"] / times["blackwell_fmha"] for times in steps),
        "sage_vs_package": long["sageattention"] / long["sage_int8"],
        "rope_vs_eager": rope["eager"] / rope["fused"],
        "auto_behind_best": max(behind.values()),
        "raw": {"microseconds": {**raw, "rope 24x128, 4608": rope}, "auto_behind_best": behind},
    }
