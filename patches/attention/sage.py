"""The `sageattention` package, for the calls that it gets right. It would drop a mask without a word."""

import sys
from functools import cached_property
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import pad

from .contract import AttentionCall, Operands, unhonoured

_FP8_BLACKWELL = ("sageattn_qk_int8_pv_fp8_cuda", {"qk_quant_gran": "per_warp", "pv_accum_dtype": "fp32+fp16"})
# Version 2's entry point and accumulator for each architecture, as its own dispatch chooses them.
ENTRIES: dict[str, tuple[str, dict[str, str]]] = {
    "sm_80": ("sageattn_qk_int8_pv_fp16_cuda", {"pv_accum_dtype": "fp32"}),
    "sm_86": ("sageattn_qk_int8_pv_fp16_triton", {}),
    # Its own choice, fp32+fp16, kills the process if the package was built with a CUDA older than 12.8.
    "sm_89": ("sageattn_qk_int8_pv_fp8_cuda", {"pv_accum_dtype": "fp32+fp32"}),
    "sm_90": ("sageattn_qk_int8_pv_fp8_cuda_sm90", {"pv_accum_dtype": "fp32+fp32"}),
    "sm_120": _FP8_BLACKWELL,
    "sm_121": _FP8_BLACKWELL,
}
_CAUSAL_TILE = 128


class SagePackage:
    name = "sage_package"
    tolerance: float | None = 0.06  # version 2 also rounds V to fp8

    def declines(self, call: AttentionCall) -> str | None:
        if call.gpu.sm < 80:
            return "the package needs an NVIDIA GPU from Ampere on"
        if isinstance(self._core, str):
            return self._core
        if self._version_2 and call.gpu.arch not in ENTRIES:
            return f"the package has no kernel for {call.gpu.arch}"
        if call.dtype not in (torch.float16, torch.bfloat16):
            return "the package takes fp16 and bf16"
        if call.head_dim not in (64, 128):
            return f"the package has kernels for head dims 64 and 128, and this is {call.head_dim}"
        if not call.plain:
            return "the package would ignore this call's mask or sinks"
        if not self._version_2 and call.mask == "none" and not call.whole_tiles:
            return "version 1 of the package is wrong unless the keys are a multiple of 64"
        return unhonoured(call)

    def run(self, call: AttentionCall, operands: Operands) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in operands[:3])
        queries, causal = q.shape[1], call.mask == "causal"
        entry, options = ENTRIES[call.gpu.arch] if self._version_2 else ("sageattn", {})
        # Left to the package, version 1 would centre K in the cache itself, and any would count the padding below.
        k = k - k.mean(1, keepdim=True)
        if causal and (missing := -queries % _CAUSAL_TILE):
            # Its Triton kernel reads past K's scales on a partial tile. No real query sees tokens added at the end.
            q, k, v = (pad(tensor, (0, 0, 0, 0, 0, missing)) for tensor in (q, k, v))
        with torch.cuda.device_of(q):  # version 2 changes the current device
            out: Tensor = getattr(self._core, entry)(
                q, k, v, tensor_layout="NHD", is_causal=causal, sm_scale=operands.scale, smooth_k=False, **options
            )
        return out[:, :queries]

    @cached_property
    def _core(self) -> ModuleType | str:
        """The package's module, or why there is none."""
        try:
            return import_module("sageattention.core")
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and (error.name or "").startswith("sageattention"):
                return (
                    f'the package is not installed (install it with: "{sys.executable}" -m pip install sageattention)'
                )
            return f"the package fails on import ({type(error).__name__}: {error})"

    @property
    def _version_2(self) -> bool:
        return hasattr(self._core, "sageattn_qk_int8_pv_fp16_triton")
