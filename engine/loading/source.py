"""What the loader needs of a model, whatever its files are."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from ..families.family import Family
from ..families.registry import family_of, is_text_only


@dataclass(frozen=True)
class Architecture:
    config: Any
    model_class: Any
    fp8_block: tuple[int, int] | None = None  # the weights that share a scale in an FP8 checkpoint
    library_format: str | None = None  # another library's quantisation, which transformers runs
    library_bits: int | None = None  # None where the weights are unpacked as they load

    @property
    def text_only(self) -> bool:
        return is_text_only(self.config)

    @property
    def family(self) -> Family:
        return family_of(self.config)

    def skeleton(self) -> Any:
        """The model's modules and shapes, without memory."""
        with torch.device("meta"):
            return self.model_class(type(self.config).from_dict(self.config.to_dict()))


@dataclass(frozen=True)
class Stored:
    """transformers reads a lazy tensor by indexing it with `...`."""

    read: Callable[[str], Tensor]
    key: str

    def __getitem__(self, index: Any) -> Tensor:
        return self.read(self.key)[index]


class ModelSource(Protocol):
    path: Path

    @property
    def architecture(self) -> Architecture:
        """Read from little enough that a model can be refused before its download."""

    def stamp(self) -> Hashable:
        """Changes when the files do."""

    def processor(self) -> Any:
        """Raises if any file is missing, so that nothing is evicted for a partial model."""

    def generation_config(self) -> Any: ...

    def tensors(self, dtype: torch.dtype, watch: Callable[[], None]) -> AbstractContextManager[dict[str, Stored]]:
        """By transformers' names. `watch()` is called before each is read, and may raise."""
