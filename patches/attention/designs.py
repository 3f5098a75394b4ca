"""The kernels made for one chip each. One runs under its backend's name, in place of the generic kernel."""

from abc import ABC, abstractmethod

import torch

from ...kernels.gluon import rdna4_support
from ...kernels.gluon.availability import gluon_problem
from ...kernels.gluon.fmha.shape import BLACKWELL, HEAD_DIMS, HOPPER, VISION_HEAD_DIMS
from .contract import AttentionCall
from .triton_kernels import Fmha


class Design(Fmha, ABC):
    automatic = True  # whether `auto` may pick it

    @abstractmethod
    def suits(self, call: AttentionCall) -> bool:
        """Whether it is made for this GPU and call. The generic kernel takes the others, and that is no fallback."""

    def obstacle(self, call: AttentionCall, device: torch.device, again: bool = False) -> str | None:
        """Why it may not even be self-checked. `again` repeats a trial that failed."""
        return gluon_problem(self.module.removeprefix("gluon."))


class Rdna4(Design):
    name, design, module = "rdna4_h72", "rdna4", "gluon.rdna4"

    def suits(self, call: AttentionCall) -> bool:
        plain = call.mask != "holes" and not call.sinks
        return call.gpu.arch in rdna4_support.ARCHES and call.head_dim in rdna4_support.HEAD_DIMS and plain


class Hopper(Design):
    design, module = "hopper", "gluon.fmha.attention"

    def suits(self, call: AttentionCall) -> bool:
        return call.gpu.sm in HOPPER and call.head_dim in HEAD_DIMS and call.many_keys


class HopperVision(Design):
    design, module = "hopper", "gluon.fmha.vision"

    def suits(self, call: AttentionCall) -> bool:
        plain = call.dtype == torch.bfloat16 and call.mask in ("none", "packed") and not call.sinks
        return call.gpu.sm in HOPPER and call.head_dim in VISION_HEAD_DIMS and call.many_patches and plain


class Blackwell(Design):
    design, module = "blackwell", "gluon.fmha.attention"
    automatic = False  # it has never been run, and a wrong barrier hangs the GPU

    def suits(self, call: AttentionCall) -> bool:
        return call.gpu.sm in BLACKWELL and call.head_dim in HEAD_DIMS

    def obstacle(self, call: AttentionCall, device: torch.device, again: bool = False) -> str | None:
        if problem := super().obstacle(call, device):
            return problem
        from ...kernels.gluon.fmha.trial import trial_problem

        problem = trial_problem(device, call.dtype, call.head_dim, again)
        return problem and f"its trial in a child process failed: {problem}; fovea doctor tries it again"


def all_designs() -> list[Design]:
    return [Rdna4(), Hopper(), HopperVision(), Blackwell()]
