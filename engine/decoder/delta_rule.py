"""A gated delta-rule layer (Qwen3.5), which keeps a state of fixed size in place of keys and values."""

from dataclasses import dataclass

from torch import Tensor

from ...kernels.formats.matrix import Matrix
from ...kernels.reference.delta import conv_step, delta_step
from ...kernels.reference.delta_chunk import conv_chunk, delta_chunk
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

    def _mix(self, step: Step) -> None:
        channels, (recent, recurrent) = len(self.convolution), step.caches[self.cache]
        projected, rates = step.buffer("delta inputs", self.inputs.rows), step.buffer("rates", self.rates.rows)
        x, gate, qkv = projected[:, :channels], projected[:, channels:], step.buffer("convolved", channels)
        weights, mixed = (self.decay_log, self.decay_bias, self.norm), step.mixer_output(self.output.columns)
        if step.rows:
            own = slice(step.rows)
            step.run(conv_step, x[own], self.convolution, recent[own], step.live, qkv[own])
            step.run(delta_step, qkv[own], gate[own], rates[own], *weights, recurrent[own], step.live, mixed[own])
        for segment in step.segments:
            own = segment.place
            step.run(conv_chunk, x[own], self.convolution, recent[segment.row], qkv[own])
            step.run(delta_chunk, qkv[own], gate[own], rates[own], *weights, recurrent[segment.row], mixed[own])
