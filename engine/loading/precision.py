"""Chooses a precision from a config or a header, so that a model that cannot fit is refused before it is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ...errors import FoveaError
from ...kernels.formats.packing import Bits, packed_bytes
from ...kernels.profiles.gpu import describe
from ...patches.quantised.quantise import BITS, PER_LAYER_TABLE, bits_by_weight
from .devices import capacity_of
from .formats import ALONE, Companions, open_source
from .offload import Offload, offload_for
from .pinned import pinnable_bytes
from .precision_names import PRECISIONS
from .source import Architecture
from .weights import cache_bytes_per_token

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# One image of a megapixel and a long answer.
_CACHED_TOKENS = 2048
_ACTIVATION_BYTES = 640 << 20
_READS_HOST_MEMORY = ("cuda",)
# What a refusal suggests, with the GiB that each needs in int4.
SMALLER_MODELS = {"Qwen3-VL-8B": 6.35, "Qwen3-VL-4B": 4.25}
_TINY_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@dataclass(frozen=True)
class Plan:
    architecture: Architecture
    precision: str
    dtype: torch.dtype  # of activations and of the weights that stay dense
    nbytes: int  # the weights on the device
    working_bytes: int
    host_tables: frozenset[str] = frozenset()  # the embeddings that stay in host memory
    notes: tuple[str, ...] = ()
    bits: Mapping[str, Bits] = field(default_factory=dict)  # the weights that are quantised as they load
    kept: frozenset[str] = frozenset()  # the weights that stay as their maker quantised them
    encoder_dtype: torch.dtype | None = None  # of a vision encoder that would overflow in `dtype`
    has_coarse_head: bool = False  # in four bits: the last way to fit whole
    offload: Offload = field(default_factory=Offload)
    spare_bytes: int = 0  # of the device, beyond what it needs
    sizes: Mapping[str, int] = field(default_factory=dict)  # of each weight

    @property
    def needs(self) -> int:
        return self.nbytes + self.working_bytes

    @property
    def host_bytes(self) -> int:
        return self.offload.nbytes + sum(self.sizes[name] for name in self.host_tables)


def plan(
    path: Path,
    precision: str,
    device: torch.device,
    capacity: int | None = None,
    companions: Companions = ALONE,
    whole: bool = False,
) -> Plan:
    """`capacity` is the bytes that the model may have on the device, where the caller knows better than torch.

    A draft model must fit `whole`, where another would be kept partly in host memory.
    """
    return plan_for(open_source(path, companions).architecture, precision, device, capacity, whole)


def plan_for(
    architecture: Architecture, precision: str, device: torch.device, capacity: int | None = None, whole: bool = False
) -> Plan:
    if precision not in PRECISIONS:
        raise FoveaError(f"There is no precision {precision!r}. Choose one of: {', '.join(PRECISIONS)}.")
    capacity = capacity_of(device) if capacity is None else capacity
    sizes, stored = _Sizes(architecture, device), architecture.quantisation
    if fixed := architecture.library_format or (stored.name if stored and not stored.converts else None):
        if precision in BITS:
            raise FoveaError(
                f"This checkpoint is already quantised with {fixed}. "
                f"Set precision to auto, or choose the original model for {precision}."
            )
        ladder = [sizes.half if device.type != "cpu" else "fp32"]
    elif device.type == "cpu":
        ladder = ["fp32", "bf16", stored.name if stored else "int8", "int4"]
    else:
        # A quantised checkpoint was chosen for its size.
        ladder = [stored.name, "int4"] if stored else [sizes.half, "int8", "int4"]
    if precision != "auto":
        _refuse_unsafe(precision, architecture, device)
    wanted = [option for name in (ladder if precision == "auto" else [precision]) for option in sizes.options(name)]
    every = [option for name in ladder for option in sizes.options(name)]
    fitting, cure = [option for option in every if option.needs <= capacity], _smaller(capacity)
    if not (fitting or whole) and (split := _offloaded(wanted, every, device, capacity)):
        host, room = split.host_bytes, pinnable_bytes()
        if host > room:
            cure = (
                f"The rest would take {_gib(host)} of pinned host memory, and {_gib(room)} can be had (the free RAM "
                f"less 2 GiB; on Windows at most 40% of all RAM). {cure.removesuffix('.')}. Or free some RAM."
            )
        elif split.precision == wanted[-1].precision:
            wanted.append(split)
        else:
            cure = f"Set precision to auto, which keeps part of it in host memory. Or c{cure[1:]}"
    for option in wanted:
        if option.needs <= capacity:
            notes = _notes(option, wanted[0] if precision == "auto" else None, capacity)
            return replace(option, notes=notes, spare_bytes=capacity - option.needs)
    if whole:
        cure = "That is what the main model leaves. Choose a smaller one, or none."
    elif fitting:
        cure = f"Set precision to {'auto' if fixed else fitting[0].precision} ({_gib(fitting[0].needs)})."
    raise FoveaError(
        f"This model needs {_gib(wanted[-1].needs)} in {wanted[-1].precision}, with its cache and activations, and "
        f"{describe(device).name} has room for {_gib(capacity)}. {cure}"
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
        self.quantised = architecture.quantisation.nbytes(self.model) if architecture.quantisation else {}
        self.half = (
            "bf16"
            if describe(device).bf16
            else "fp32"
            if torch.float16 in architecture.family.unsafe_dtypes
            else "fp16"
        )

    def options(self, precision: str) -> list[Plan]:
        """The plan with every weight on the device, then those that save memory in other ways."""
        architecture = self.architecture
        dtype = DTYPES.get(precision) or (torch.float32 if self.device.type == "cpu" else DTYPES[self.half])
        stored, bits, kept = architecture.quantisation, bits_by_weight(self.model, precision), frozenset[str]()
        if stored and (not stored.converts or precision == stored.name):
            precision, (bits, kept) = stored.name, self._as_stored()
        sizes = self._bytes_by_weight(bits, dtype) | {name: self.quantised[name] for name in kept}
        encoder_dtype = None
        if dtype == torch.float16 and (encoder := architecture.family.overflows_in_fp16):
            encoder_dtype = torch.bfloat16 if describe(self.device).bf16 else torch.float32
            sizes |= {name: sizes[name] // 2 * encoder_dtype.itemsize for name in sizes if name.startswith(encoder)}
        working = _ACTIVATION_BYTES + _CACHED_TOKENS * cache_bytes_per_token(self.model, dtype)
        precision = architecture.library_format or precision
        whole = Plan(architecture, precision, dtype, sum(sizes.values()), working, bits=bits, kept=kept)
        whole = replace(whole, encoder_dtype=encoder_dtype, sizes=sizes)
        tables = {name for name in sizes if name.endswith(PER_LAYER_TABLE)}
        head = self.model.get_output_embeddings()
        smallest = precision == "int4" or (stored is not None and not stored.converts)
        if smallest and head is not None and head.weight is not self.embeddings:
            # This fits an 8B model beside a desktop on a GPU of 8 GB.
            tables |= {name for name, weight in self.model.named_parameters() if weight is self.embeddings}
        if not tables or self.device.type != "cuda" or architecture.library_format:
            return [whole]
        nbytes = whole.nbytes - sum(sizes[name] for name in tables)
        options = [whole, replace(whole, nbytes=nbytes, host_tables=frozenset(tables))]
        if precision == "int4" and head is not None and head.weight is not self.embeddings:
            name = next(name for name, weight in self.model.named_parameters() if weight is head.weight)
            nbytes += packed_bytes(head.weight.shape, 4) - sizes[name]
            options.append(replace(options[1], nbytes=nbytes, bits=bits | {name: 4}, has_coarse_head=True))
        return options

    def _as_stored(self) -> tuple[dict[str, Bits], frozenset[str]]:
        """What int8 would leave dense is unpacked. What an adapter changes has to be rounded again."""
        own = dict(self.model.named_parameters())  # without a tied head
        quantised = self.quantised.keys() & bits_by_weight(self.model, "int8").keys() & own.keys()
        adapted = {name for adapter in self.architecture.adapters for name in adapter.changes}
        return dict.fromkeys(quantised & adapted, 8), frozenset(quantised - adapted)

    def _bytes_by_weight(self, bits: Mapping[str, Bits], dtype: torch.dtype) -> dict[str, int]:
        weights = dict(self.model.named_parameters())
        sizes = {name: weight.numel() * dtype.itemsize for name, weight in weights.items()}
        if library_bits := self.architecture.library_bits:  # those libraries leave the embeddings and the head dense
            layers = (name for name in bits_by_weight(self.model, "int8") if ".layers." in name)
            return sizes | {name: weights[name].numel() * library_bits // 8 for name in layers}
        return sizes | {name: packed_bytes(weights[name].shape, bits[name]) for name in bits.keys() & weights}


def _offloaded(wanted: list[Plan], ladder: list[Plan], device: torch.device, capacity: int) -> Plan | None:
    """The smallest precision, with what does not fit in host memory. The head keeps its quality."""
    options = wanted if wanted[-1].precision == ladder[-1].precision else ladder
    base = [option for option in options if not option.has_coarse_head][-1]
    if device.type not in _READS_HOST_MEMORY or base.architecture.library_format:
        return None
    sizes = {name: size for name, size in base.sizes.items() if name in base.bits or name in base.kept}
    if not (offload := offload_for(sizes, base.needs - capacity, pinnable_bytes() - base.host_bytes)):
        return None
    return with_offload(base, offload)


def with_offload(base: Plan, offload: Offload) -> Plan:
    working = base.working_bytes + offload.cache_bytes + offload.staging_bytes
    return replace(base, nbytes=base.nbytes - offload.nbytes, working_bytes=working, offload=offload)


def _refuse_unsafe(precision: str, architecture: Architecture, device: torch.device) -> None:
    if DTYPES.get(precision) in architecture.family.unsafe_dtypes:
        raise FoveaError(
            f"This model's activations overflow in {precision}, which ruins its answers. Set precision to auto."
        )
    if precision == "bf16" and not describe(device).bf16:
        raise FoveaError(f"{describe(device).name} has no bf16 arithmetic. Set precision to auto.")


def _notes(chosen: Plan, best: Plan | None, capacity: int) -> tuple[str, ...]:
    """Where the plan departs from the checkpoint as it is stored. `best` is what `auto` would have liked."""
    notes, stored = list(chosen.architecture.notes), chosen.architecture.quantisation
    if best is not None and best.precision != chosen.precision:
        needs = chosen.needs + chosen.offload.saved_bytes
        notes.append(
            f"Precision auto chose {chosen.precision} ({_gib(needs)} with cache and activations): "
            f"{best.precision} needs {_gib(best.needs)}, and there is room for {_gib(capacity)}."
        )
    if stored and stored.name != chosen.precision:
        notes.append(
            f"The checkpoint's {stored.name.upper()} weights were converted to {chosen.precision} while loading."
        )
    elif stored:
        notes += stored.notes
        if chosen.bits:
            notes.append(
                f"The {len(chosen.bits)} quantised matrices that the LoRA changes were rounded again, to int8."
            )
    if chosen.architecture.library_format and not chosen.architecture.library_bits:
        notes.append(
            f"transformers unpacks {chosen.precision} weights to their full size, so they save no memory. "
            "To save some, choose the original model in int8 or int4."
        )
    if chosen.encoder_dtype:
        safe = next(name for name, dtype in DTYPES.items() if dtype == chosen.encoder_dtype)
        notes.append(f"The vision encoder runs in {safe}, since it overflows in fp16.")
    if chosen.offload.weights:
        notes.append(_offload_note(chosen, capacity))
    elif chosen.host_tables:
        notes.append("An embedding table stays in host memory, since VRAM is short.")
    if chosen.has_coarse_head:
        notes.append("The output head has 4 bits and not 8, since VRAM is short. That costs some quality.")
    return tuple(notes)


def _offload_note(chosen: Plan, capacity: int) -> str:
    layers, smaller = chosen.offload.layer_bytes, _smaller_model(capacity)
    cost = (
        f"Every token reads {_gib(layers)} of them"
        if layers
        else "The GPU keeps the most used experts and reads the others"
    )
    return (
        f"The model is larger than VRAM, so {_gib(chosen.host_bytes)} of its weights stay in host memory. {cost} over "
        f"the bus, which is slower. {f'{smaller} would fit whole, in int4' if smaller else f'{_TINY_MODEL} is small'}."
    )


def _smaller_model(capacity: int) -> str | None:
    return next((f"Qwen/{name}-Instruct" for name, gib in SMALLER_MODELS.items() if int(gib * 2**30) <= capacity), None)


def _smaller(capacity: int) -> str:
    if name := _smaller_model(capacity):
        return f"Choose a smaller model: {name} fits."
    return f"Choose a smaller model, such as {_TINY_MODEL}, or another device."


def _gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB"
