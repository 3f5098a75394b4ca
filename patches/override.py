"""Replaces a method on one module, or an entry of a table, for a while. No class is changed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn

Override = tuple[nn.Module, str, Callable[..., Any]]
Attend = Callable[..., tuple[Tensor, None]]  # an attention function of transformers' registry
Entry = tuple[dict[Any, Any], Any, Any]  # a table, a key and its value

_ABSENT = object()


def overridden(overrides: Iterable[Override]) -> AbstractContextManager[None]:
    return entered((vars(module), name, method) for module, name, method in overrides)


@contextmanager
def entered(entries: Iterable[Entry]) -> Iterator[None]:
    earlier = []
    try:
        for table, key, value in entries:
            earlier.append((table, key, table.get(key, _ABSENT)))
            table[key] = value
        yield
    finally:
        for table, key, previous in reversed(earlier):
            if previous is _ABSENT:
                del table[key]
            else:
                table[key] = previous
