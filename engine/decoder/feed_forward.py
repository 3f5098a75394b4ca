"""The halves of a layer that work on each token alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.formats.matrix import Matrix
from ...kernels.reference.activation import Activation
from ...kernels.reference.experts import experts, route, scratch_for
from ...kernels.reference.linear import BATCH_TOKENS, batch_gated_linear, gated_linear
from ...kernels.reference.norm import Norm, add_norm
from ...kernels.reference.norm_linear import add_norm_mlp
from .step import Step


@dataclass(frozen=True)
class Mlp:
    gate_up: Matrix
    down: Matrix
    activation: Activation

    @property
    def fusing_matrices(self) -> tuple[Matrix, ...]:
        return self.gate_up, self.down

    def __call__(self, step: Step) -> Tensor:
        wide, inner = step.buffer("gate and up", self.gate_up.rows), step.buffer("inner", self.down.columns)
        if addition := step.take_addition():
            out = step.buffer("update", self.down.rows)
            step.run(add_norm_mlp, step.hidden, self.gate_up, *addition, self.activation, self.down, wide, inner, out)
            return out
        product = batch_gated_linear if step.tokens >= BATCH_TOKENS else gated_linear
        step.run(product, step.normed, self.gate_up, self.activation, wide, inner)
        return step.project(inner, self.down, "update")


@dataclass(frozen=True)
class Experts:
    router: Matrix
    gate_up: Matrix
    down: Matrix
    top_k: int
    activation: Activation
    expert_scale: Tensor | None = None

    def __call__(self, step: Step) -> Tensor:
        return self.mix(step, step.normed, step.normed)

    def mix(self, step: Step, x: Tensor, router_input: Tensor) -> Tensor:
        chosen = step.buffer("chosen", self.top_k, dtype=torch.int32)
        weights = step.buffer("weights", self.top_k, dtype=torch.float32)
        step.run(route, step.project(router_input, self.router, "router"), self.expert_scale, chosen, weights)
        scratch = step.buffers.get(
            "experts", lambda: scratch_for(step.buffers.tokens, self.top_k, self.gate_up, x.dtype, x.device)
        )
        out = step.buffer("from experts", x.shape[1])
        gate_up, down = self.gate_up, self.down
        if gate_up.on_host:
            gate_up, down = step.expert_cache.fetch(gate_up, chosen)
        step.run(experts, x, gate_up, down, chosen, weights, self.activation, scratch, out)
        return out


@dataclass(frozen=True)
class ExpertsWithSharedMlp:
    """Qwen3.5: every token also takes one shared expert, through a gate of its own."""

    routed: Experts
    shared: Mlp
    shared_gate: Matrix

    def __call__(self, step: Step) -> Tensor:
        gate = step.project(step.normed, self.shared_gate, "shared gate").sigmoid_()
        return self.routed(step).addcmul_(gate, self.shared(step))


@dataclass(frozen=True)
class ExpertsBesideMlp:
    """Gemma 4: a dense MLP and the experts read the stream through separate norms, and their normed outputs add."""

    dense: Mlp
    dense_output_norm: Norm
    routed: Experts
    router_norm: Norm
    routed_norm: Norm
    routed_output_norm: Norm
    output_norm: Norm

    def __call__(self, step: Step) -> Tensor:
        total = step.normalise(self.dense(step), self.dense_output_norm, "total")
        width = step.hidden.shape[1]
        router_input = step.normalise(step.hidden, self.router_norm, "router input").mul_(width**-0.5)
        routed = self.routed.mix(step, step.normalise(step.hidden, self.routed_norm, "routed input"), router_input)
        out = step.buffer("update", width)
        step.run(add_norm, total, routed, self.routed_output_norm, None, self.output_norm, out)
        return out
