"""A gated delta-rule layer (Qwen3.5), which keeps a state of fixed size in place of keys and values."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ...kernels.formats.matrix import Matrix
from ...kernels.reference.delta import conv_step, delta_step
from ...kernels.reference.delta_chunk import conv_chunk, delta_chunk
from ...kernels.reference.lookahead_attention import SPARE_SLOTS
from ...kernels.reference.norm import Norm
from .step import Step


@dataclass(frozen=True)
class DeltaRule:
    cache: int
    inputs: Matrix  # queries, keys, values, output gate
    rates: Matrix  # write strength, decay
    output: Matrix
    convolution: Tensor  # (channels, taps)
    decay_log: Tensor
    decay_bias: Tensor
    norm: Norm
    shape: tuple[int, int, int]  # value heads, key dim, value dim

    def __call__(self, step: Step) -> Tensor:
        step.project(step.normed, self.inputs, "delta inputs")
        step.project(step.normed, self.rates, "rates")
        step.beyond_graph(self._mix, step)
        return step.project(step.mixer_output(self.output.columns), self.output, "update")

    def replay(self, step: Step) -> None:
        """A state cannot be rewound, so it takes the first `step.tokens` of the pending tokens anew."""
        self._in_turn(step, *self._pending_inputs(step))

    def _pending_inputs(self, step: Step) -> list[Tensor]:
        widths = self.inputs.rows, self.rates.rows
        return [
            step.buffers.get(("pending", self.cache, part), partial(step.hidden.new_zeros, SPARE_SLOTS, width))
            for part, width in enumerate(widths)
        ]

    def _in_turn(self, step: Step, projected: Tensor, rates: Tensor) -> None:
        """Row 0's tokens, on the kernels of an answer: those of a chunk allocate, which a graph must not."""
        channels, (recent, recurrent) = len(self.convolution), step.caches[self.cache]
        x, gate, qkv = projected[:, :channels], projected[:, channels:], step.buffer("convolved", channels)
        weights, mixed = (self.decay_log, self.decay_bias, self.norm), step.mixer_output(self.output.columns)
        for own in (slice(token, token + 1) for token in range(step.tokens)):
            step.run(conv_step, x[own], self.convolution, recent[:1], step.live, qkv[own])
            step.run(delta_step, qkv[own], gate[own], rates[own], *weights, recurrent[:1], step.live, mixed[own])

    def _mix(self, step: Step) -> None:
        channels, (recent, recurrent) = len(self.convolution), step.caches[self.cache]
        projected, rates = step.buffer("delta inputs", self.inputs.rows), step.buffer("rates", self.rates.rows)
        x, gate, qkv = projected[:, :channels], projected[:, channels:], step.buffer("convolved", channels)
        weights, mixed = (self.decay_log, self.decay_bias, self.norm), step.mixer_output(self.output.columns)
        if step.rows:
            own = slice(step.rows)
            step.run(conv_step, x[own], self.convolution, recent[own], step.live, qkv[own])
            step.run(delta_step, qkv[own], gate[own], rates[own], *weights, recurrent[own], step.live, mixed[own])
        if step.pending:
            for kept, inputs in zip(self._pending_inputs(step), (projected, rates), strict=True):
                kept.index_copy_(0, step.pending.places, inputs)
            self._in_turn(step, projected, rates)
        for segment in step.segments:
            own = segment.place
            step.run(conv_chunk, x[own], self.convolution, recent[segment.row], qkv[own])
            step.run(delta_chunk, qkv[own], gate[own], rates[own], *weights, recurrent[segment.row], mixed[own])
