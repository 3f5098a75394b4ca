"""Readies the fast decoder for a run: reads the model once, checks it, and keeps a small state for the next run."""

from collections import Counter
from dataclasses import dataclass, field

from ...patches.norms import fused_mlp, fused_norm
from ...patches.override import Override
from ..decoder.layers import Decoder
from ..decoder.sampler import Sampler
from ..decoder.state import DecodeState
from ..families.reader import Declined
from ..families.registry import read_decoder
from ..loading.weights import Weights
from .context import Context
from .parity import mismatch

_KEPT_BYTES = 384 * 2**20  # a larger state goes back to the GPU after its run


@dataclass
class _Resident:
    """Valid until the weights move."""

    decoder: Decoder
    fused: list[Override]
    verdicts: dict[tuple[str, ...], str | None] = field(default_factory=dict)  # by the step's attention kernels
    spare: tuple[tuple[str, ...], DecodeState, Sampler] | None = None


def _resident(weights: Weights) -> _Resident:
    if _Resident not in weights.resident:
        decoder, read = read_decoder(weights.model, weights.dtype)
        run, fused = weights.kernels, []
        if run.missing is None:
            fused = [(module, "forward", fused_norm(run, norm)) for module, norm in read.norms.items()]
            for module, mlp in read.mlps.items():
                fused.append((module, "forward", fused_mlp(run, mlp.gate_up, mlp.down, mlp.activation)))
        weights.resident[_Resident] = _Resident(decoder, fused)
    resident: _Resident = weights.resident[_Resident]
    return resident


class Runner:
    """Raises Declined, with the reason, for a model that the fast decoder must not serve."""

    def __init__(self, context: Context) -> None:
        self._context, weights = context, context.weights
        self._resident = _resident(weights)
        self.decoder = self._resident.decoder
        shapes = Counter(attention.shape for attention in self.decoder.attentions)
        chosen = {shape: context.patch.step_attention(weights.dtype, *shape, context.journal) for shape in shapes}
        self._names = tuple(name for name, _ in chosen.values())
        self._attend = {shape: operation for shape, (_, operation) in chosen.items()}
        self._calls = [(chosen[shape][0], layers) for shape, layers in shapes.items()]
        self.graphed = False

        verdicts = self._resident.verdicts
        if self._names not in verdicts:
            verdicts[self._names] = mismatch(weights, self.decoder, self._attend)
        if verdicts[self._names]:
            raise Declined(verdicts[self._names])
        context.fused = self._resident.fused
        if weights.kernels.missing and weights.device.type == "cuda":
            context.journal.note(f"The decoder ran on plain torch, which is slower: {weights.kernels.missing}.")

    def take(self, rows: int, capacity: int) -> tuple[DecodeState, Sampler]:
        spare, self._resident.spare = self._resident.spare, None
        # A larger cache would do, but it is summed in another order, and a seed must not depend on earlier runs.
        if spare and (spare[0], spare[1].rows, spare[1].capacity) == (self._names, rows, capacity):
            _, state, sampler = spare
        else:
            del spare  # before its successor is allocated
            kernels = self._context.weights.kernels
            state = DecodeState(self.decoder, kernels, self._attend, rows, capacity)
            if problem := state.warm_up():
                self._context.journal.note(problem)
            sampler = Sampler(kernels, rows, self.decoder.head.rows)
        self.graphed = bool(state.graphs)
        return state, sampler

    def give_back(self, state: DecodeState, sampler: Sampler) -> None:
        """Keep a state whose rows are all free, as capturing takes as long as ten tokens."""
        # One that failed to capture is tried again, so that each run reports the reason.
        usable = state.graphs or state.kernels.device.type != "cuda"
        if usable and state.rows * self.decoder.row_bytes(state.capacity) <= _KEPT_BYTES:
            self._resident.spare = self._names, state, sampler

    def count_step(self) -> None:
        for name, layers in self._calls:
            self._context.journal.count("decode", name, layers)
