"""Builds a model one tensor at a time: each is read, quantised and put on the device before the next.

transformers still renames, merges and ties the checkpoint's tensors. Its hook for quantisers hands each one over.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...errors import FoveaError
from ...kernels.dispatch import Kernels
from ...kernels.formats.packing import pack
from ...kernels.preload import preload_torch_kernels
from ...kernels.profiles.gpu import triton_problem
from ...kernels.transfer import upload_paced
from ...patches.quantised.matrices import join_weights
from ...patches.quantised.quantise import install, quantise
from ...patches.quantised.weights import HostTable, HostWeight, QuantisedWeight
from ...patches.transformers_internals import ConversionOps
from .pinned import move_to_pinned
from .precision import Plan
from .source import Quantised, Stored, Tensors

_CPU = torch.device("cpu")
# The projections that the fast decoder runs as one matrix.
_JOINED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("in_proj_qkv", "in_proj_z")


class _Stopped(BaseException):
    """Carries an error past transformers, which would log it and go on to the next tensor."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def owned(tensor: Tensor) -> Tensor:
    """A tensor that is mapped from a file would change with that file, and on Windows would lock it."""
    return tensor if tensor.untyped_storage().resizable() else tensor.clone()


class _Placer(ConversionOps):
    def __init__(self, plan: Plan, tensors: Tensors, device: torch.device, watch: Callable[[], None]) -> None:
        self.plan, self.tensors, self.device, self.watch = plan, tensors, device, watch
        self.kernels = Kernels(device) if plan.bits or plan.kept else None
        if self.kernels:
            self.kernels.workspace.staging = plan.offload.staging_bytes
        self.shapes: dict[str, torch.Size] = {}
        self.large: set[str] = set()
        self._groups: dict[str, list[str]] = {}  # for each of the _JOINED weights, the names of all in its matrix
        self._unjoined: dict[str, Any] = {}

    def survey(self, model: Any) -> None:
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        weights = model.named_parameters(remove_duplicate=False)
        self.large = {name for name, weight in weights if weight.ndim >= 2 and weight.dtype == self.plan.dtype}
        language = set(model.get_decoder().modules())
        for parent in (name for name, module in model.named_modules() if module in language):
            for members in _JOINED:
                group = [name for member in members if (name := f"{parent}.{member}.weight") in self.large]
                self._groups |= dict.fromkeys(group, group)

    def read(self, key: str) -> Tensor:
        self.watch()
        stored, dtype = self.tensors[key], self.plan.dtype
        if not isinstance(stored, Quantised):
            return stored.read(stored.key)
        if key in self.plan.kept:  # transformers gets its shape, and `_place` reads it
            return torch.zeros((), dtype=dtype).expand(self.shapes[key])
        return stored.unpacked() if stored.unpacked else stored.matrix(_CPU).dense(dtype)

    def adapted(self, name: str, tensor: Tensor) -> Tensor:
        for adapter in self.plan.architecture.adapters:
            tensor = adapter.merged(name, tensor) if name in adapter.changes else tensor
        return tensor

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        try:
            placed = {name: self._place(name, v[0] if isinstance(v, list) else v) for name, v in input_dict.items()}
            return {name: self._join(name, tensor) for name, tensor in placed.items()}
        except Exception as error:
            raise _Stopped(error) from None

    def check_shape(self, name: str, shape: torch.Size) -> None:
        if shape != self.shapes[name]:
            raise FoveaError(
                f"The checkpoint's {name} has shape {tuple(shape)}, and its config.json calls for "
                f"{tuple(self.shapes[name])}. They belong to different models: download it again."
            )

    def _join(self, name: str, tensor: Tensor) -> Tensor:
        """Now, the next layer fills the holes that this leaves. Later, ComfyUI's allocator would lose a GiB to them."""
        if name not in self._groups:
            self._send_to_host([getattr(tensor, "stands_for", tensor)])
            return tensor
        parameter = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)
        self._unjoined[name] = getattr(parameter, "stands_for", parameter)
        if all(member in self._unjoined for member in self._groups[name]):
            join_weights(weights := [self._unjoined.pop(member) for member in self._groups[name]])
            self._send_to_host(weights)
        return parameter

    def _send_to_host(self, weights: list[Any]) -> None:
        own = (weight for weight in weights if isinstance(weight, HostWeight))
        if not move_to_pinned(part for weight in own for part in (weight.values, weight.scales)):
            raise FoveaError(
                "This model is larger than VRAM, and the system would not pin the "
                f"{self.plan.offload.nbytes / 2**30:.1f} GiB of host memory that the rest needs. Unload other models "
                "(ComfyUI pins memory for its own), close other programs, or choose a smaller model."
            )

    def _place(self, name: str, tensor: Tensor) -> Tensor:
        self.check_shape(name, tensor.shape)
        on_host, stored = name in self.plan.host_tables, self.tensors.get(name)
        tensor = self.adapted(name, tensor)
        kind = HostWeight if name in self.plan.offload.weights else QuantisedWeight
        weight: QuantisedWeight | HostTable
        if self.kernels is not None and name in self.plan.kept and isinstance(stored, Quantised):
            matrix = stored.matrix(_CPU if on_host else self.device)
            self.check_shape(name, torch.Size((*matrix.values.shape[:-1], matrix.columns)))
            if matrix.scales is None:
                return matrix.values.to(self.device, self.plan.dtype)
            weight = kind(matrix, self.plan.dtype, self.kernels)
            weight = HostTable(weight) if on_host else weight
        elif self.kernels is not None and kind is HostWeight:
            weight = HostWeight(pack(tensor, self.plan.bits[name], self.device), tensor.dtype, self.kernels)
        elif self.kernels is not None and name in self.plan.bits:
            weight = quantise(tensor, self.plan.bits[name], self.kernels, on_host=on_host)
            weight = HostTable(weight) if on_host else weight
        elif on_host:
            weight = HostTable(owned(tensor))
        else:
            return owned(upload_paced(tensor, self.device))
        # transformers needs a parameter until it has tied the weights, which it does if their values are equal.
        token: Any = nn.Parameter(tensor[..., :4].clone(), requires_grad=False)
        token.stands_for = weight
        return token


class _Settings(QuantizationConfigMixin):
    def __init__(self, placer: Callable[[], _Placer]) -> None:
        self.quant_method: Any = __name__
        self.placer = placer  # behind a function, which transformers' deep copies of the config leave alone

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantizer(__name__)
class _Hook(HfQuantizer):
    is_trainable = False
    quantization_config: Any

    def preprocess_model(self, model: Any, dtype: Any = None, **_: Any) -> None:
        self.quantization_config.placer().survey(model)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.quantization_config.placer().large

    def get_quantize_ops(self) -> Any:
        return self.quantization_config.placer()

    def postprocess_model(self, model: Any, **_: Any) -> None:
        self.remove_quantization_config(model)

    def is_serializable(self) -> bool:
        return False


def stream_model(
    plan: Plan, tensors: Tensors, device: torch.device, watch: Callable[[], None], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' account of missing and unexpected tensors."""
    placer = _Placer(plan, tensors, device, watch)
    state = {key: Stored(placer.read, key) for key in tensors}
    config = plan.architecture.config
    try:
        with ThreadPoolExecutor(2, "fovea") as pool:
            pool.submit(triton_problem, device)  # Triton's first launch takes half a second, and the verdict is kept
            if device.type == "cuda":
                pool.submit(preload_torch_kernels, device, plan.dtype)
            model, account = plan.architecture.model_class.from_pretrained(
                None, config=config, state_dict=state, quantization_config=_Settings(lambda: placer), **options
            )
    except _Stopped as stopped:
        raise stopped.error from None
    finally:
        vars(config).pop("quantization_config", None)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if hasattr(tensor, "stands_for"):
            install(model, name, tensor.stands_for)
        else:
            placer.check_shape(name, tensor.shape)  # transformers leaves this to the quantiser
            tensor.data = owned(tensor.data if name in placer.large else placer.adapted(name, tensor.data))
    return model, account
