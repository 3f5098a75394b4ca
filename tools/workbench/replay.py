"""CUDA graphs, imitated on the CPU: operations are recorded without their effects, and replayed as they were."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fovea_vlm.engine.decoder import graph
from fovea_vlm.engine.decoder.state import DecodeState

Operation = tuple[Any, Any, Any, Any]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[list[Operation]] = [[]]
        self.overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        assert function is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value on the host"
        given = dict(zip((each.name for each in function._schema.arguments), args, strict=False)) | kwargs
        written = [given[each.name] for each in function._schema.arguments if each.alias_info and each.is_write]
        self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = function(*args, **kwargs)
        self.pieces[-1].append((function, args, kwargs, None if written else result))
        return result


def _replay(operations: list[Operation]) -> None:
    for function, args, kwargs, result in operations:
        again = function(*args, **kwargs)
        for old, new in zip(tree_leaves(result), tree_leaves(again), strict=False):
            if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                old.copy_(new)


def _captured_pieces(work: Callable[[Callable[[], None]], None], rehearsal: Callable[[], None]) -> list[graph.Replay]:
    rehearsal()
    with _Recorder() as recorder:
        work(lambda: recorder.pieces.append([]))
    for tensor, before in reversed(recorder.overwritten):
        tensor.copy_(before)
    return [partial(_replay, piece) for piece in recorder.pieces]


@contextmanager
def imitated_graphs() -> Iterator[list[DecodeState]]:
    """Gives the states that were made meanwhile."""
    states, create = [], DecodeState.__init__

    def capturing(state: DecodeState, *arguments: Any, **keywords: Any) -> None:
        create(state, *arguments, **keywords)
        state.captures = state.captures_prompts = True
        states.append(state)

    with patch.object(DecodeState, "__init__", capturing), patch.object(graph, "captured_pieces", _captured_pieces):
        yield states
