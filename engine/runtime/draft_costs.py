"""What drafting a token and checking a draft cost, in plain steps of the model.

In 16 bits a check rounds otherwise than a plain step, so where drafts fall sways the text. For a seed to give one text,
the clock must not decide that. `Estimates` therefore go by the bytes that are read, at rates measured on an H100.
"""

from collections import defaultdict, deque
from collections.abc import Container, Hashable, Iterator
from typing import Protocol

from ...kernels.formats.matrix import Matrix
from ...kernels.profiles.gpu import Gpu
from ..decoder.layers import Decoder, Layer, matrices_of
from ..decoder.lookahead import MOST_TOKENS
from ..loading.weights import Weights

_BUS = 25e9  # bytes a second over PCIe 4
_MISSED = 0.3  # of the experts in host memory that a token chooses
_LAYER_SECONDS = 15e-6  # of its small kernels
_IN_TURN_SECONDS = 10e-6  # for a recurrent layer to take one token, and after a wrong draft to take it again
_ROUND_SECONDS = 3e-4  # in which the GPU waits for the host
_EAGER_LAYER_SECONDS = 1.1e-3  # of one that transformers launches


class Costs(Protocol):
    def check(self, drafted: int) -> float: ...

    def token(self, drafter: Hashable) -> float: ...


class Timings:
    """What was never timed seems cheap, and so gets tried."""

    def __init__(self) -> None:
        self._latest: defaultdict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=3))

    def record(self, work: Hashable, steps: float) -> None:
        self._latest[work].append(steps)

    def is_settled(self, work: Hashable) -> bool:
        """The first two times may compile and capture."""
        return len(self._latest[work]) == 3

    def check(self, drafted: int) -> float:
        return max(1.0, min(self._latest[drafted], default=0.0))  # other programs only ever add time

    def token(self, drafter: Hashable) -> float:
        return min(self._latest[drafter], default=0.0)


class Estimates:
    def __init__(self, decoder: Decoder, gpu: Gpu, compressed: Container[Matrix] = ()) -> None:
        self._gpu, self._head, self._layers = gpu, decoder.head, len(decoder.layers)
        self._recurrent = len(decoder.layers) - len(decoder.attentions)
        self._bandwidth = gpu.typical_bandwidth
        self._reads = defaultdict[float, float](float)  # seconds, by the share of those weights that a token reads
        for matrix, share in ((decoder.head, 1.0), *(each for layer in decoder.layers for each in _matrices(layer))):
            fetched = matrix.on_host * (1 if share == 1 else _MISSED)
            read = matrix.nbytes * (0.75 if matrix in compressed else 1)
            self._reads[share] += read * (1 / self._bandwidth + fetched / _BUS)
        self._tokens = defaultdict[Hashable, float](float)
        self.step_seconds = max(self._seconds(1), _ROUND_SECONDS)  # the host launches no faster
        self._checks = [self._check_seconds(drafted) / self.step_seconds for drafted in range(MOST_TOKENS)]

    def check(self, drafted: int) -> float:
        return self._checks[drafted]

    def token(self, drafter: Hashable) -> float:
        return self._tokens[drafter]

    def add_draft_model(self, drafter: Hashable, decoder: Decoder) -> None:
        self._tokens[drafter] = (Estimates(decoder, self._gpu).step_seconds + _ROUND_SECONDS) / self.step_seconds

    def add_companion(self, drafter: Hashable, companion: Weights) -> None:
        read = companion.nbytes + (0 if companion.family.is_assistant else self._head.nbytes)
        launches = _EAGER_LAYER_SECONDS * companion.model.config.get_text_config().num_hidden_layers
        self._tokens[drafter] = (read / self._bandwidth + launches + _ROUND_SECONDS) / self.step_seconds

    def _check_seconds(self, drafted: int) -> float:
        """Only NVIDIA's GPUs multiply a few tokens nearly as fast as one."""
        slower = 1.15 if self._gpu.sm >= 80 else 1.4 + 0.05 * drafted
        return slower * self._seconds(1 + drafted) + (1 + drafted) * self._recurrent * _IN_TURN_SECONDS + _ROUND_SECONDS

    def _seconds(self, tokens: int) -> float:
        reading = sum(seconds * (1 - (1 - share) ** tokens) for share, seconds in self._reads.items())
        return reading + self._layers * _LAYER_SECONDS


def _matrices(layer: Layer) -> Iterator[tuple[Matrix, float]]:
    """Each with the share of it that a token reads."""
    for part, matrix in matrices_of(layer):
        yield matrix, part.top_k / matrix.experts if matrix.values.ndim == 3 else 1.0
