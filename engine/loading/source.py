"""What the loader needs of a model, whatever its files are."""

from collections.abc import Callable, Hashable, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from ...kernels.formats.matrix import Matrix
from ..families.family import Family
from ..families.key_names import bare_name
from ..families.registry import family_of, is_text_only


@dataclass(frozen=True)
class Stored:
    """transformers reads a lazy tensor by indexing it with `...`."""

    read: Callable[[str], Tensor]
    key: str

    def __getitem__(self, index: Any) -> Tensor:
        return self.read(self.key)[index]


@dataclass(frozen=True)
class Quantised:
    """A weight that its maker quantised. The plan says whether it is kept so, or unpacked."""

    matrix: Callable[[torch.device], Matrix]
    nbytes: int
    unpacked: Callable[[], Tensor] | None = None  # its exact values, where `matrix` has to round them again


Tensors = dict[str, Stored | Quantised]


class Adapter(Protocol):
    @property
    def changes(self) -> Set[str]: ...

    def merged(self, name: str, weight: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Quantisation:
    """How a model's files are quantised, where Fovea's kernels can read them as they are."""

    name: str  # the report's `precision`
    nbytes: Callable[[Any], dict[str, int]]  # given a skeleton, of each weight that is quantised
    converts: bool = False  # another precision converts the weights, and does not only set the activations' type
    notes: tuple[str, ...] = ()  # for when they are kept


@dataclass(frozen=True)
class Architecture:
    config: Any
    model_class: Any
    quantisation: Quantisation | None = None
    library_format: str | None = None  # another library's quantisation, which transformers runs
    library_bits: int | None = None  # None where the weights are unpacked as they load
    adapters: tuple[Adapter, ...] = ()
    notes: tuple[str, ...] = ()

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


def places_in(skeleton: Any) -> dict[str, tuple[str, torch.Size]]:
    """The name and the shape of each of a model's tensors, by its bare name."""
    return {bare_name(name): (name, tensor.shape) for name, tensor in skeleton.state_dict().items()}


class ModelSource(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def architecture(self) -> Architecture:
        """Read from little enough that a model can be refused before its weights are."""

    def stamp(self) -> Hashable:
        """Changes when the files do."""

    def processor(self) -> Any:
        """Raises if any file is missing, so that nothing is evicted for a partial model."""

    def generation_config(self) -> Any: ...

    def tensors(self) -> AbstractContextManager[Tensors]:
        """By transformers' names; a quantised weight by the name that it has in the model."""

    def head(self) -> AbstractContextManager[Tensors]:
        """Those of its multi-token head, if it has one, by their names less `mtp.`."""
