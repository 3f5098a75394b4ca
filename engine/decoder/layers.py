"""A decoder: layers over a loaded model's own weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...kernels.dispatch import Kernels
from ...kernels.formats.matrix import Matrix
from ...kernels.reference.activation import Activation, gated
from ...kernels.reference.linear import linear
from ...kernels.reference.norm import Norm
from .attention import Attention
from .delta_rule import DeltaRule
from .expert_cache import Stacks
from .feed_forward import Experts
from .step import RopeTable, Step


@dataclass(frozen=True)
class PerLayerInput:
    """Gemma 4's extra embedding of the token for each layer, let in through a gate."""

    index: int
    gate: Matrix
    projection: Matrix
    activation: Activation
    norm: Norm

    def __call__(self, step: Step) -> Tensor:
        assert step.per_layer_inputs is not None
        gate, inner = step.project(step.hidden, self.gate, "input gate"), step.buffer("let in", self.gate.rows)
        step.run(gated, gate, step.per_layer_inputs[:, self.index], self.activation, inner)
        return step.project(inner, self.projection, "update")


@dataclass(frozen=True)
class Layer:
    mixer_norm: Norm
    mixer: Attention | DeltaRule
    feed_forward_norm: Norm
    feed_forward: Callable[[Step], Tensor]
    mixer_output_norm: Norm | None = None
    feed_forward_output_norm: Norm | None = None
    per_layer_input: PerLayerInput | None = None
    scale: Tensor | None = None

    def __call__(self, step: Step, next_norm: Norm) -> None:
        self.after_mixer(step, self.mixer(step), next_norm)

    def after_mixer(
        self, step: Step, update: Tensor, next_norm: Norm, next_mixer: Attention | DeltaRule | None = None
    ) -> None:
        step.add(update, self.feed_forward_norm, self.mixer_output_norm, reader=self.feed_forward)
        if self.per_layer_input is None:
            step.add(self.feed_forward(step), next_norm, self.feed_forward_output_norm, self.scale, next_mixer)
        else:
            step.add(self.feed_forward(step), next_norm, self.feed_forward_output_norm)
            step.add(self.per_layer_input(step), next_norm, self.per_layer_input.norm, self.scale, next_mixer)


def matrices_of(part: Any) -> Iterator[tuple[Any, Matrix]]:
    """Those of a layer, each after the part that holds it."""
    for value in vars(part).values():
        if isinstance(value, Matrix):
            yield part, value
        elif is_dataclass(value):
            yield from matrices_of(value)


@dataclass(frozen=True)
class Decoder:
    embed: Callable[[Tensor], Tensor]
    per_layer_inputs: Callable[[Tensor, Tensor], Tensor | None]  # from the tokens and their embeddings
    rope_table: Callable[[str, int], RopeTable]  # by its name, for so many positions
    layers: Sequence[Layer]
    norm: Norm
    head: Matrix
    logit_cap: float | None
    dtype: torch.dtype
    deepstack_levels: int = 0
    has_tied_head: bool = False  # `embed` reads its memory
    table: Matrix | None = None  # where a token's only input is its row of this, on the device

    @cached_property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @cached_property
    def borrowing_attentions(self) -> list[Attention]:
        return [each.mixer for each in self.layers[self._last_with_cache + 1 :] if isinstance(each.mixer, Attention)]

    @cached_property
    def host_experts(self) -> list[Stacks]:
        routed = (getattr(layer.feed_forward, "routed", layer.feed_forward) for layer in self.layers)
        return [(each.gate_up, each.down) for each in routed if isinstance(each, Experts) and each.gate_up.on_host]

    @cached_property
    def norms(self) -> list[Norm]:
        """The norm in front of each layer, then the one in front of the head."""
        return [*(layer.mixer_norm for layer in self.layers), self.norm]

    @cached_property
    def _last_with_cache(self) -> int:
        """Gemma 4 E2B's and E4B's later layers read the caches of earlier ones."""
        return max(layer.mixer.cache for layer in self.layers)

    def __call__(self, step: Step) -> None:
        step.normalise(step.hidden, self.norms[0], "normed")
        for index, layer in enumerate(self.layers[: self._last_with_cache]):
            self._after_mixer(step, index, layer.mixer(step))
        update = self.layers[self._last_with_cache].mixer(step)
        if step.has_results:
            self.finish(step, update)

    def finish(self, step: Step, update: Tensor) -> None:
        """All that follows the last mixer with a cache. Only a token whose logits are wanted needs it."""
        self._after_mixer(step, self._last_with_cache, update)
        for index in range(self._last_with_cache + 1, len(self.layers)):
            self._after_mixer(step, index, self.layers[index].mixer(step))

    def _after_mixer(self, step: Step, index: int, update: Tensor) -> None:
        layer, next_norm = self.layers[index], self.norms[index + 1]
        next_mixer = self.layers[index + 1].mixer if index + 1 < len(self.layers) else None
        if index < len(step.deepstack):
            layer.after_mixer(step, update, next_norm)
            step.add(step.deepstack[index], next_norm, reader=next_mixer)
        else:
            layer.after_mixer(step, update, next_norm, next_mixer)

    def logits(self, run: Kernels, normed: Tensor, out: Tensor) -> None:
        run(linear, normed, self.head, out)
        if self.logit_cap:
            out.div_(self.logit_cap).tanh_().mul_(self.logit_cap)
