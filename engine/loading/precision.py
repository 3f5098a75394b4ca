"""Chooses a precision from config.json alone, so that a model that cannot fit is refused before its download."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ...errors import FoveaError
from ...kernels.formats.packing import packed_bytes
from ...kernels.profiles.gpu import describe
from ...patches.quantised.quantise import BITS, PER_LAYER_TABLE, bits_by_weight
from .devices import capacity_of
from .formats import open_source
from .precision_names import PRECISIONS
from .source import Architecture
from .weights import cache_bytes_per_token

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# One image of a megapixel and a long answer.
_CACHED_TOKENS = 2048
_ACTIVATION_BYTES = 640 << 20
# What a refusal suggests, with the GiB that each needs in int4.
SMALLER_MODELS = {"Qwen3-VL-8B": 6.75, "Qwen3-VL-4B": 4.25}


@dataclass(frozen=True)
class Plan:
    architecture: Architecture
    precision: str
    dtype: torch.dtype  # of activations and of the weights that stay dense
    nbytes: int  # the weights on the device
    working_bytes: int
    host_tables: frozenset[str] = frozenset()  # the embeddings that stay in host memory
    notes: tuple[str, ...] = ()

    @property
    def needs(self) -> int:
        return self.nbytes + self.working_bytes


def plan(path: Path, precision: str, device: torch.device, capacity: int | None = None) -> Plan:
    """`capacity` is the bytes that the model may have on the device, where the caller knows better than torch."""
    if precision not in PRECISIONS:
        raise FoveaError(f"There is no precision {precision!r}. Choose one of: {', '.join(PRECISIONS)}.")
    architecture = open_source(path).architecture
    capacity = capacity_of(device) if capacity is None else capacity
    sizes = _Sizes(architecture, device)
    if architecture.library_format:
        if precision in BITS:
            raise FoveaError(
                f"This checkpoint is already quantised with {architecture.library_format}. "
                f"Set precision to auto, or choose the original model for {precision}."
            )
        ladder = [sizes.half if device.type != "cpu" else "fp32"]
    elif device.type == "cpu":
        ladder = ["fp32", "bf16", "int8", "int4"]
    else:
        # An FP8 checkpoint was chosen for its size, which int8 keeps.
        ladder = ["int8", "int4"] if architecture.fp8_block else [sizes.half, "int8", "int4"]
    if precision != "auto":
        _refuse_unsafe(precision, architecture, device)
    wanted = [option for name in (ladder if precision == "auto" else [precision]) for option in sizes.options(name)]
    for option in wanted:
        if option.needs <= capacity:
            return replace(option, notes=_notes(option, wanted[0] if precision == "auto" else None, capacity))
    fitting = [option for name in ladder for option in sizes.options(name) if option.needs <= capacity]
    raise FoveaError(
        f"This model needs {_gib(wanted[-1].needs)} in {wanted[-1].precision}, with its cache and activations, and "
        f"{describe(device).name} has room for {_gib(capacity)}. "
        + (f"Set precision to {fitting[0].precision} ({_gib(fitting[0].needs)})." if fitting else _smaller(capacity))
    )


class _Sizes:
    """What one model takes on one device in each precision."""

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        self.architecture, self.device = architecture, device
        try:
            self.model = architecture.skeleton()
            self.embeddings = self.model.get_input_embeddings().weight
        except ImportError as error:
            raise FoveaError(f"This model needs a package that is not installed: {error}") from error
        except Exception as error:
            raise FoveaError(
                f"transformers cannot build this model ({type(error).__name__}: {error}). "
                "Update transformers, or choose another model."
            ) from error
        self.half = (
            "bf16"
            if describe(device).bf16
            else "fp32"
            if torch.float16 in architecture.family.unsafe_dtypes
            else "fp16"
        )

    def options(self, precision: str) -> list[Plan]:
        """The plan with every weight on the device, then any that leaves embedding tables on the host."""
        architecture = self.architecture
        dtype = _DTYPES.get(precision) or (torch.float32 if self.device.type == "cpu" else _DTYPES[self.half])
        sizes = self._bytes_by_weight(precision, dtype)
        working = _ACTIVATION_BYTES + _CACHED_TOKENS * cache_bytes_per_token(self.model, dtype)
        whole = Plan(architecture, architecture.library_format or precision, dtype, sum(sizes.values()), working)
        tables = {name for name in sizes if name.endswith(PER_LAYER_TABLE)}
        head = self.model.get_output_embeddings()
        if precision == "int4" and head is not None and head.weight is not self.embeddings:
            # The last resort, which fits an 8B model beside a desktop on a GPU of 8 GB.
            tables |= {name for name, weight in self.model.named_parameters() if weight is self.embeddings}
        if not tables or self.device.type != "cuda" or architecture.library_format:
            return [whole]
        nbytes = whole.nbytes - sum(sizes[name] for name in tables)
        return [whole, replace(whole, nbytes=nbytes, host_tables=frozenset(tables))]

    def _bytes_by_weight(self, precision: str, dtype: torch.dtype) -> dict[str, int]:
        weights = dict(self.model.named_parameters())
        sizes = {name: weight.numel() * dtype.itemsize for name, weight in weights.items()}
        if library_bits := self.architecture.library_bits:  # those libraries leave the embeddings and the head dense
            layers = (name for name in bits_by_weight(self.model, "int8") if ".layers." in name)
            return sizes | {name: weights[name].numel() * library_bits // 8 for name in layers}
        bits = bits_by_weight(self.model, precision)
        return sizes | {name: packed_bytes(weights[name].shape, bits[name]) for name in bits.keys() & weights}


def _refuse_unsafe(precision: str, architecture: Architecture, device: torch.device) -> None:
    if _DTYPES.get(precision) in architecture.family.unsafe_dtypes:
        raise FoveaError(
            f"This model's activations overflow in {precision}, which ruins its answers. Set precision to auto."
        )
    if precision == "bf16" and not describe(device).bf16:
        raise FoveaError(f"{describe(device).name} has no bf16 arithmetic. Set precision to auto.")


def _notes(chosen: Plan, best: Plan | None, capacity: int) -> tuple[str, ...]:
    """Where the plan departs from the checkpoint as it is stored. `best` is what `auto` would have liked."""
    notes = []
    if best is not None and best.precision != chosen.precision:
        notes.append(
            f"Precision auto chose {chosen.precision} ({_gib(chosen.needs)} with cache and activations): "
            f"{best.precision} needs {_gib(best.needs)}, and there is room for {_gib(capacity)}."
        )
    if chosen.architecture.fp8_block:
        notes.append(f"The checkpoint's FP8 weights were converted to {chosen.precision} while loading.")
    if chosen.architecture.library_format and not chosen.architecture.library_bits:
        notes.append(
            f"transformers unpacks {chosen.precision} weights to their full size, so they save no memory. "
            "To save some, choose the original model in int8 or int4."
        )
    if chosen.host_tables:
        notes.append("An embedding table stays in host memory, since VRAM is short.")
    return tuple(notes)


def _smaller(capacity: int) -> str:
    for name, gib in SMALLER_MODELS.items():
        if gib * 2**30 <= capacity:
            return f"Choose a smaller model: Qwen/{name}-Instruct fits."
    return "Choose a smaller model, such as HuggingFaceTB/SmolVLM-256M-Instruct, or another device."


def _gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB"
