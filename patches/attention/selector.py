"""Finds the backend for each kind of call, once, and remembers why the ones before it did not run."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import FoveaError
from ...journal import Journal
from ...kernels.dispatch import Kernels, Operation
from ...kernels.profiles.gpu import describe, is_out_of_memory
from ...kernels.reference.decode_attention import decode_attention
from . import matmul_step
from .contract import AttentionCall, Backend, Operands
from .designs import Design, all_designs
from .eager import Eager
from .names import CHOICES
from .priority import EAGER, SDPA, SPLIT_KV, TRITON_CHOICES, asked_for, auto_row, automatic, cannot_run
from .sage import SagePackage
from .sdpa import Sdpa, sdpa_step
from .trials import check_backend, check_step
from .triton_kernels import Fmha, Int8, SplitKv, VisionH72

_WHERE = {"vision": "in the vision encoder", "prefill": "in prefill", "decode": "in decoding"}


def all_backends() -> dict[str, Backend]:
    backends: list[Backend] = [Sdpa(), Eager(), SagePackage(), Int8(), VisionH72(), Fmha(), SplitKv()]
    return {backend.name: backend for backend in backends}


class _Route(NamedTuple):
    backend: Backend
    notes: list[str]


class Selector:
    """One value of `attention` on one device."""

    def __init__(self, choice: str, kernels: Kernels, dtype: torch.dtype, strict: bool) -> None:
        if choice not in CHOICES:
            raise FoveaError(f"There is no attention backend called {choice!r}. Choose one of {', '.join(CHOICES)}.")
        self.gpu = describe(kernels.device)
        self.notes: list[str] = []  # true of every run
        self._kernels, self._strict = kernels, strict
        self._backends, self._designs = all_backends(), all_designs()
        self._routes: dict[AttentionCall, _Route] = {}
        self._steps: dict[AttentionCall, tuple[str, Operation, list[str]]] = {}
        self._faults: dict[tuple[Backend, AttentionCall], str] = {}
        if reason := cannot_run(choice, self.gpu, kernels.missing, dtype):
            self._refuse_if_strict(choice, f"cannot run: {reason}")
            self.notes.append(f"{choice} attention cannot run: {reason}. It ran as auto.")
            choice = "auto"
        elif choice == "auto" and kernels.missing and auto_row(self.gpu) != "other":
            self.notes.append(f"Attention ran on torch: {kernels.missing}.")
        self._choice = choice
        # Only the kernels have a use for spans, and finding them waits for the device.
        self.wants_spans = choice in TRITON_CHOICES or (
            choice == "auto" and auto_row(self.gpu) != "other" and not kernels.missing
        )

    def attend(self, call: AttentionCall, operands: Operands, journal: Journal) -> Tensor:
        route = self._routes.get(call)
        if route is None:
            route = self._routes[call] = self._choose(call, operands)
        backend = route.backend
        try:
            out = backend.run(call, operands)
        except Exception as error:
            if is_out_of_memory(error) or backend.name in (SDPA, EAGER):  # nothing is left to try after those
                raise
            self._faults[backend, call] = f"failed when called ({type(error).__name__}: {error})"
            del self._routes[call]
            return self.attend(call, operands, journal)
        journal.calls[call.phase][backend.name] += 1
        if isinstance(backend, Fmha):
            journal.designs[call.phase][backend.design] += 1
        if route.notes:
            journal.note(*route.notes)
        return out

    def step(self, call: AttentionCall, journal: Journal) -> tuple[str, Operation]:
        """The fast decoder's attention over its own cache."""
        if call not in self._steps:
            self._steps[call] = self._choose_step(call)
        name, step, notes = self._steps[call]
        journal.note(*self.notes, *notes)
        return name, step

    def _choose(self, call: AttentionCall, operands: Operands) -> _Route:
        asked = asked_for(self._choice, call)
        # Whoever chose a torch backend does not get a Triton kernel in its place.
        fallbacks = (EAGER,) if self._choice == SDPA else automatic(call)
        passed_over = []
        for name in dict.fromkeys((*asked, *fallbacks)):
            backend = self._backends[name]
            if self._kernels.missing and name not in (SDPA, EAGER):
                continue
            if reason := backend.declines(call):
                # That `auto` passes over a kernel is no fallback, but being left with eager attention is.
                if name in asked or name == SDPA:
                    passed_over.append(f"{name} declined calls {_WHERE[call.phase]}: {reason}")
                continue
            design, notes = self._design(name, name in asked, call, operands)
            fault = None if design else self._fault(backend, call, operands)
            if fault is None:
                return _Route(design or backend, [*(f"{text}. They ran on {name}." for text in passed_over), *notes])
            # `sage` still runs as asked when only the package is broken.
            if asked and name == asked[-1]:
                self._refuse_if_strict(name, fault)
            passed_over.append(f"{name} {fault} on calls {_WHERE[call.phase]}")
        raise AssertionError("eager declines nothing")

    def _design(
        self, name: str, asked: bool, call: AttentionCall, operands: Operands
    ) -> tuple[Design | None, list[str]]:
        """The kernel made for this chip, if there is one and it works. If it does not, a note."""
        for design in self._designs:
            if design.name == name and design.suits(call) and (asked or design.automatic):
                obstacle = design.obstacle(call, self._kernels.device)
                fault = f"cannot run ({obstacle})" if obstacle else self._fault(design, call, operands)
                if fault is None:
                    return design, []
                if asked:
                    self._refuse_if_strict(name, f"in its {design.design} design {fault}")
                return None, [
                    f"{name} ran its generic kernel {_WHERE[call.phase]}: the {design.design} design {fault}."
                ]
        return None, []

    def _fault(self, backend: Backend, call: AttentionCall, operands: Operands) -> str | None:
        key = (backend, call)
        if key not in self._faults and (problem := check_backend(backend, call, self._kernels.device, operands)):
            self._faults[key] = f"failed its self-check ({problem})"
        return self._faults.get(key)

    def _choose_step(self, call: AttentionCall) -> tuple[str, Operation, list[str]]:
        steps: dict[str, Operation] = {}
        passed_over = []
        if self._choice not in (SDPA, EAGER) and not self._kernels.missing:
            split_kv = SplitKv()
            if reason := split_kv.declines(call):
                passed_over.append(f"{SPLIT_KV} declined calls in decoding: {reason}")
            else:
                steps[SPLIT_KV] = split_kv.step
        elif self._choice not in (SDPA, EAGER) and matmul_step.suits(call):
            steps[matmul_step.NAME] = matmul_step.matmul_step
        if self._choice != EAGER:
            steps[SDPA] = sdpa_step
        chosen: tuple[str, Operation] = (EAGER, decode_attention)
        for name, step in steps.items():
            problem = check_step(step, call, self._kernels.device)
            if problem is None:
                chosen = (name, step)
                break
            if name in asked_for(self._choice, call):
                self._refuse_if_strict(name, f"failed its self-check ({problem})")
            passed_over.append(f"{name} failed its self-check ({problem}) on calls in decoding")
        return *chosen, [f"{text}. They ran on {chosen[0]}." for text in passed_over]

    def _refuse_if_strict(self, name: str, fault: str) -> None:
        if self._strict:
            raise FoveaError(f"{name} attention {fault}. Choose another backend, or turn strict off to fall back.")
