"""What the layers see of one step: a flat list of tokens, in buffers whose addresses never change."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...kernels.dispatch import Kernels, Operation
from ...kernels.formats.matrix import Matrix
from ...kernels.reference.linear import linear
from ...kernels.reference.norm import Norm, add_norm, rms_norm
from ...kernels.reference.norm_linear import add_norm_linear, fuses
from ...patches.attention.masks import Sight
from .expert_cache import ExpertCache

HeadShape = tuple[int, int, int]  # query heads, KV heads, head dim
Window = int | None
AttendPrompt = Callable[[Tensor, Tensor, Tensor, float, Sight, Tensor], None]
# What an image's token sees of that image: only what came before, all that its window reaches, or all of it.
ImageSight = Literal["causal", "two_way", "whole"]


class RopeTable(NamedTuple):
    cos: Tensor  # (positions, rotated dims)
    sin: Tensor
    axes: Tensor  # under M-RoPE, whether time, height or width turns each dim


class Buffers:
    """Scratch tensors, made on first use by an uncaptured step and shared by all layers."""

    def __init__(self, tokens: int, rows: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tokens, self.rows, self.dtype, self.device = tokens, rows, dtype, device
        self.made: dict[Hashable, Tensor] = {}

    def get(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if key not in self.made:
            # Under ComfyUI's allocator, handing Triton such a tensor aborts the whole server.
            assert self.device.type != "cuda" or not torch.cuda.is_current_stream_capturing(), key
            self.made[key] = make()
        return self.made[key]

    def per_token(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        kind = dtype or self.dtype
        return self.get((name, shape), lambda: torch.zeros(self.tokens, *shape, dtype=kind, device=self.device))


@dataclass
class Segment:
    """The tokens of one prompt's chunk within a step."""

    row: int
    place: slice  # in the step
    start: int  # in its sequence
    stop: int
    images: Sequence[tuple[int, int]]  # the runs of image tokens, likewise
    sights: dict[Hashable, Sight] = field(default_factory=dict)
    unrolled: dict[int, Tensor] = field(default_factory=dict)  # the last ring's keys and values in order, by its layer


class Pending(NamedTuple):
    """The tokens of a step that runs ahead of row 0's cache."""

    cached: Tensor  # (1,): how many tokens the row holds
    places: Tensor  # how far each token is past those


class Addition(NamedTuple):
    """The arguments of an `add_norm`."""

    update: Tensor
    update_norm: Norm | None
    scale: Tensor | None
    norm: Norm


@dataclass
class Step:
    """Token i is the newest of the answer in row i, for the first `rows`. Then come the segments, and then padding."""

    tokens: int
    rows: int
    run: Kernels
    attend: Mapping[HeadShape, Operation]  # for the answers' tokens
    buffers: Buffers
    expert_cache: ExpertCache
    tables: Mapping[str, RopeTable]
    caches: Mapping[int, Sequence[Tensor] | Tensor]  # keys and values, or recent inputs and a recurrent state
    hidden: Tensor  # the residual stream
    normed: Tensor  # the stream through the norm of whatever reads it next
    positions: Tensor  # (tokens, 3)
    cache_rows: Tensor
    slots: Mapping[Window, Tensor]
    lengths: Mapping[Window, Tensor]  # the slots that each answer sees
    live: Tensor  # 0 for a row with no answer, whose token must change nothing
    per_layer_inputs: Tensor | None
    segments: Sequence[Segment] = ()
    pending: Pending | None = None  # in place of answers and segments
    attend_prompt: AttendPrompt | None = None
    deepstack: Sequence[Tensor] = ()  # Qwen3-VL adds these image features after its first layers
    has_results: bool = True  # else it only fills the cache
    # A graph cannot hold work that depends on the segments' lengths, so a capture ends there and goes on after it.
    beyond_graph: Callable[[Callable[["Step"], None], "Step"], None] = lambda work, step: work(step)
    _addition: Addition | None = field(default=None, init=False)
    _views: dict[Hashable, Tensor] = field(default_factory=dict, init=False)

    def buffer(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        if (view := self._views.get((name, shape))) is None:
            view = self._views[name, shape] = self.buffers.per_token(name, *shape, dtype=dtype)[: self.tokens]
        return view

    def mixer_output(self, *shape: int) -> Tensor:
        """No mixer writes the padding's part, where a NaN of an earlier step must not linger."""
        is_new = ("mixed", shape) not in self._views
        mixed = self.buffer("mixed", *shape)
        if is_new and self.segments and self.segments[-1].place.stop < self.tokens:
            mixed[self.segments[-1].place.stop :].zero_()
        return mixed

    def project(self, x: Tensor, matrix: Matrix, name: str) -> Tensor:
        out = self.buffer(name, matrix.rows)
        self.run(linear, x, matrix, out)
        return out

    def project_stream(self, matrix: Matrix, name: str) -> Tensor:
        if (addition := self.take_addition()) is None:
            return self.project(self.normed, matrix, name)
        out = self.buffer(name, matrix.rows)
        self.run(add_norm_linear, self.hidden, matrix, *addition, out)
        return out

    def normalise(self, x: Tensor, norm: Norm, name: str) -> Tensor:
        out = self.buffer(name, x.shape[1])
        self.run(rms_norm, x, norm, out)
        return out

    def add(
        self,
        update: Tensor,
        next_norm: Norm,
        update_norm: Norm | None = None,
        scale: Tensor | None = None,
        reader: object = None,
    ) -> None:
        """Add to the residual stream, and normalise it. A `reader` that can fuse the two is left to do them itself."""
        matrices = getattr(reader, "fusing_matrices", ())
        if matrices and all(fuses(self.hidden, each) for each in matrices):
            self._addition = Addition(update, update_norm, scale, next_norm)
        else:
            self.run(add_norm, self.hidden, update, update_norm, scale, next_norm, self.normed)

    def take_addition(self) -> Addition | None:
        """What `add` has left to the caller. Then `normed` is out of date."""
        addition, self._addition = self._addition, None
        return addition
