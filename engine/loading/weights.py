"""One loaded model, and its moves between host memory and the device."""

import threading
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import FoveaError
from ...kernels.dispatch import Kernels
from ...kernels.profiles.gpu import is_out_of_memory
from ...patches.quantised.weights import HostTable, HostWeight, QuantisedWeight
from ..decoder.compression import Compression
from ..families.registry import family_of
from .host_copy import HostCopy


def tokenizer_of(processor: Any) -> Any:
    """A text-only model's processor is its tokenizer."""
    return getattr(processor, "tokenizer", processor)


def cache_bytes_per_token(model: Any, dtype: torch.dtype) -> int:
    layers = (module for name, module in model.get_decoder().named_modules() if name.endswith("k_proj"))
    return 2 * dtype.itemsize * sum(getattr(layer, "out_features", 0) for layer in layers)


class Weights:
    """Shared by every `Vlm` over the same checkpoint, precision and device."""

    def __init__(
        self, model: Any, processor: Any, *, name: str, precision: str, device: torch.device, notes: Iterable[str] = ()
    ) -> None:
        self.model = model.eval().requires_grad_(False)
        self.processor = processor
        self.name = name
        self.lora = ""  # such as " + folder x 0.5": with the name, it tells which model wrote a caption
        self.precision = precision
        self.device = torch.empty(0, device=device).device  # with its index, so that it equals a tensor's
        self.notes = tuple(notes)
        self.dtype: torch.dtype = model.get_input_embeddings().weight.dtype
        self.nbytes = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
        self.family = family_of(model.config)
        self.cache_bytes_per_token = cache_bytes_per_token(model, self.dtype)
        # Whatever depends on the weights' addresses: graphs, caches and views.
        self.resident: dict[Hashable, Any] = {}
        self.compression: Compression | None = None  # while a long answer has them compressed
        self.verdicts: dict[tuple[str, ...], str | None] = {}  # of the parity check, which a move does not change
        self.reserved_bytes, self.allows_graphs = 0, True  # ComfyUI's flags set these
        self.spare_bytes = 0  # of the device when it was loaded: room for a drafter, or for experts from the host
        self._host_copy = HostCopy()
        self.turn = threading.RLock()  # a run patches the model, so threads take turns with it
        self._place: torch.device | None = None
        self.load_head: Callable[[], Weights] | None = None

    @cached_property
    def head(self) -> "Weights | None":
        """Its multi-token head, which takes no memory until something would draft with it."""
        try:
            return self.load_head() if self.load_head else None
        except FoveaError as error:
            self.notes += (f"The model's multi-token head was left out, so it drafts by lookup alone. {error}",)
            return None

    @cached_property
    def kernels(self) -> Kernels:
        """Quantised layers share these, so that one report covers prefill and decoding."""
        quantised = (module for module in self.model.modules() if isinstance(module, QuantisedWeight))
        return next((weight.kernels for weight in quantised), None) or Kernels(self.device)

    @cached_property
    def host_bytes(self) -> int:
        """Of the weights that stay in host memory while the rest is on the GPU."""
        weights = [getattr(module, "weight", None) for module in self.model.modules()]
        tables = sum(weight.nbytes for weight in weights if isinstance(weight, HostTable))
        return tables + sum(weight.nbytes for weight in self.host_weights)

    @cached_property
    def host_weights(self) -> list[HostWeight]:
        return [module for module in self.model.modules() if isinstance(module, HostWeight)]

    @property
    def on_device(self) -> bool:
        return self._place == self.device

    def to_device(self) -> None:
        try:
            self._move(self.device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        else:
            return self._host_copy.drop_if_memory_is_short()
        self.offload()
        raise FoveaError(
            f"{self.name} needs {self.nbytes / 2**30:.1f} GiB in {self.precision}, and the device "
            "has less than that free. Close other programs that use it, or choose a smaller precision or model."
        )

    def expand(self) -> None:
        """Undo the compression of a long answer. Only a run that has the `turn` may leave the weights compressed."""
        if self.compression:
            self.compression.expand()
            self.compression = None

    def offload(self) -> None:
        self._move(torch.device("cpu"))

    def _move(self, target: torch.device) -> None:
        if self._place == target:
            return
        self.expand()
        self._place = None
        self.resident.clear()
        if "kernels" in vars(self):
            self.kernels.workspace.release()
        tensors = list(chain(self.model.parameters(), self.model.buffers()))
        # A tensor's new memory must be of the same kind, or it fails outside inference mode.
        with torch.inference_mode(tensors[0].is_inference()), torch.no_grad():
            if self.device.type == "cuda" and all(type(each) in (Tensor, nn.Parameter) for each in tensors):
                self._host_copy.move(tensors, target)
            else:  # another library's weights know how to move. transformers' own `to` refuses some of them
                nn.Module.to(self.model, target)
        self._place = target
