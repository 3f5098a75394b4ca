"""Which backends are tried for a call, and in what order."""

import torch

from ...kernels.profiles.attention_tiles import unsupported
from ...kernels.profiles.gpu import Gpu, describe, triton_problem
from .contract import AttentionCall
from .names import CHOICES

SDPA, EAGER, H72, FMHA, SPLIT_KV = "sdpa", "eager", "rdna4_h72", "blackwell_fmha", "blackwell_fmha_split_kv"
SAGE_PACKAGE, SAGE_INT8 = "sage_package", "sage_int8"
TRITON_CHOICES = ("sage", H72, FMHA)

# What `auto` tries first. A plain call is one that torch's fused kernels take as it is: no mask but the causal one,
# and heads up to 256. Only the sm_90 row is measured. Elsewhere torch keeps the calls that it has a tuned kernel for.
# fmt: off
AUTO = {
    #           -- vision encoder --   ---- text ----
    # GPU       plain       other     plain     other
    "sm_90":    (FMHA,      FMHA,     FMHA,     FMHA),
    "sm_80+":   (SDPA,      H72,      SDPA,     FMHA),
    "rdna":     (H72,       H72,      FMHA,     FMHA),  # SDPA often has no tiled kernel here
    "cdna":     (SDPA,      H72,      SDPA,     FMHA),
    "other":    (SDPA,      SDPA,     SDPA,     SDPA),  # no matrix units that Triton uses
}
# fmt: on


def auto_row(gpu: Gpu) -> str:
    if gpu.vendor == "amd":
        if gpu.arch.startswith(("gfx11", "gfx12")):
            return "rdna"
        return "cdna" if gpu.arch.startswith(("gfx908", "gfx90a", "gfx94", "gfx95")) else "other"
    return "sm_90" if gpu.sm == 90 else "sm_80+" if gpu.sm >= 80 else "other"


def asked_for(choice: str, call: AttentionCall) -> tuple[str, ...]:
    """The backends that a choice names for this call. Where it names none, the call runs as under `auto`."""
    if choice == "sage":
        return () if call.one_query else (SAGE_PACKAGE, SAGE_INT8)
    if choice == H72:
        return (H72,) if call.phase == "vision" else ()
    if choice == FMHA:
        return (SPLIT_KV,) if call.one_query and call.mask == "none" else (FMHA,)
    return () if choice == "auto" else (choice,)


def automatic(call: AttentionCall) -> tuple[str, ...]:
    """Exact backends only. Eager comes last, and declines nothing."""
    row = auto_row(call.gpu)
    vision_plain, vision_other, text_plain, text_other = AUTO[row]
    if call.one_query:
        # transformers' `generate` waits for the host at every step, and SDPA is the cheapest to launch.
        first = SPLIT_KV if row != "other" and (row == "rdna" or not call.plain) else SDPA
    elif call.phase == "vision":
        first = vision_plain if call.plain else vision_other
    else:
        first = text_plain if call.plain else text_other
    return (first, FMHA, SDPA, EAGER) if first == H72 else (first, SDPA, FMHA, EAGER)


def cannot_run(choice: str, gpu: Gpu, no_triton: str | None, dtype: torch.dtype) -> str | None:
    """Why a choice can serve no call at all on this GPU and in this type, or None."""
    return (
        (no_triton or unsupported(gpu, dtype, head_dim=64, int8=choice == "sage")) if choice in TRITON_CHOICES else None
    )


def availability(device: torch.device) -> dict[str, str | None]:
    """For each choice, why it cannot run on this device, or None."""
    return {choice: cannot_run(choice, describe(device), triton_problem(device), torch.float16) for choice in CHOICES}
