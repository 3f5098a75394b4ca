"""`fovea doctor`: every kernel's self-check on the user's own GPU, with no model."""

from collections.abc import Iterator
from contextlib import nullcontext
from importlib import import_module
from itertools import product
from pkgutil import iter_modules
from typing import Any

import torch

from ...kernels import samples
from ...kernels.dispatch import mismatch
from ...kernels.profiles.gpu import Gpu, describe, triton_problem
from ...patches.attention.contract import AttentionCall
from ...patches.attention.designs import all_designs
from ...patches.attention.priority import EAGER, H72, SDPA, SPLIT_KV
from ...patches.attention.selector import all_backends
from ...patches.attention.trials import check_backend
from ..loading.devices import resolve_device
from .machine import machine_facts

Check = tuple[str, str | None]  # what was checked, and what is wrong with it
_PHASES = {H72: ("vision",), SPLIT_KV: ("decode",), SDPA: ("vision", "prefill", "decode")}


def diagnose(device: str = "auto") -> dict[str, Any]:
    """`ok` is false if any check fails, or if Triton does not launch on an NVIDIA or AMD GPU."""
    place = resolve_device(device)
    gpu, no_triton = describe(place), triton_problem(place)
    dtype = torch.float32 if gpu.vendor == "cpu" else torch.bfloat16 if gpu.bf16 else torch.float16
    checks: list[Check] = [("triton", no_triton)] if place.type == "cuda" else []
    skipped: dict[str, str] = {}
    with torch.inference_mode(), torch.cuda.device(place) if place.type == "cuda" else nullcontext():
        checks += _backend_checks(place, dtype, skipped)
        if no_triton:
            skipped["Triton kernels"] = no_triton
        else:
            checks += _design_checks(place, dtype)
            checks += _operation_checks(place, dtype)
    return {
        "ok": not any(problem for _, problem in checks),
        **machine_facts(place),
        "precision": str(dtype).removeprefix("torch."),
        "checks": {name: f"FAILED: {problem}" if problem else "passed" for name, problem in checks},
        "skipped": skipped,
    }


def _typical_calls(gpu: Gpu, dtype: torch.dtype) -> list[AttentionCall]:
    """Every head dim and every kind of mask that the supported families bring."""
    return [
        AttentionCall(gpu, "vision", dtype, 16, 16, 64, "none", whole_tiles=True),
        AttentionCall(gpu, "vision", dtype, 16, 16, 72, "packed"),
        AttentionCall(gpu, "vision", dtype, 16, 16, 80, "packed"),
        AttentionCall(gpu, "vision", dtype, 16, 16, 64, "holes"),
        AttentionCall(gpu, "prefill", dtype, 32, 8, 128, "causal"),
        AttentionCall(gpu, "prefill", dtype, 8, 4, 256, "spans"),
        AttentionCall(gpu, "prefill", dtype, 8, 2, 512, "causal"),
        AttentionCall(gpu, "decode", dtype, 32, 8, 128, one_query=True, square=False),
        AttentionCall(gpu, "decode", dtype, 8, 2, 512, one_query=True, square=False),
    ]


def _backend_checks(device: torch.device, dtype: torch.dtype, skipped: dict[str, str]) -> Iterator[Check]:
    for name, backend in all_backends().items():
        if name == EAGER or (name != SDPA and triton_problem(device)):
            continue
        phases = _PHASES.get(name, ("vision", "prefill"))
        calls = [call for call in _typical_calls(describe(device), dtype) if call.phase in phases]
        taken = [call for call in calls if not backend.declines(call)]
        if not taken:
            skipped[name] = str(backend.declines(calls[0]))
        for call in taken:
            yield f"{name}: {_described(call)}", check_backend(backend, call, device)


def _design_checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    for design, call in product(all_designs(), _typical_calls(describe(device), dtype)):
        large = call._replace(many_keys=True, many_patches=True)
        if not call.one_query and design.suits(large) and not design.declines(call):
            problem = design.obstacle(call, device, again=True) or check_backend(design, call, device)
            yield f"{design.name}, {design.design} design: {_described(call)}", problem


def _described(call: AttentionCall) -> str:
    return f"{call.phase}, {call.heads}/{call.kv_heads} x {call.head_dim}, mask {call.mask}"


def _operation_checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    """One entry an operation, with the first of its samples that fails."""
    problems: dict[str, str | None] = {}
    for module in iter_modules(samples.__path__):
        for reference, arguments in import_module(f"{samples.__name__}.{module.name}").samples(device, dtype):
            problems[reference.__name__] = problems.get(reference.__name__) or mismatch(reference, *arguments)
    yield from problems.items()
