"""A model's files in, `Weights` out. No code is fetched or run."""

from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from ...errors import FoveaError
from ...garbage import making_lasting_objects
from ...kernels.profiles.gpu import describe, is_out_of_memory
from .formats import ALONE, Companions, open_source
from .multi_token_head import HeadSource
from .precision import Plan, plan_for
from .precision_names import PRECISIONS
from .source import ModelSource
from .streaming import stream_model
from .weights import Weights

_ANY_SIZE = 2**62
# ComfyUI builds a loader's new output while the old one is alive, so the two must share their weights.
_loaded: WeakValueDictionary[Hashable, Weights] = WeakValueDictionary()


def load_weights(
    path: Path,
    *,
    name: str,
    precision: str = "auto",
    device: torch.device,
    companions: Companions = ALONE,
    capacity: int | None = None,
    make_room: Callable[[int], None] | None = None,
    watch: Callable[[], None] | None = None,
    whole: bool = False,
) -> Weights:
    """Load onto the device, or return the weights that are already loaded, wherever they are now.

    `make_room(bytes)` is called before any VRAM is used, and `watch()` before each tensor; it may raise to cancel.
    """
    source = open_source(path, companions)
    identity = (path.resolve(), source.stamp(), device)
    if weights := _loaded.get((*identity, precision)):
        return weights
    with making_lasting_objects():
        chosen = plan_for(source.architecture, precision, device, capacity, whole)
    resolved = (*identity, chosen.precision, chosen.dtype)
    weights = _loaded.get(resolved)
    if weights is None:
        with making_lasting_objects():
            processor = source.processor()
        if make_room and device.type != "cpu":
            make_room(chosen.needs)
        model, notes = _load_model(source, chosen, device, watch or (lambda: None))
        weights = Weights(model, processor, name=name, precision=chosen.precision, device=device, notes=notes)
        weights.spare_bytes = chosen.spare_bytes
        if companions.lora and companions.lora_strength:
            weights.lora = f" + {companions.lora} x {companions.lora_strength:g}"
        if weights.family.has_head and _holds_head(source):
            room = chosen.spare_bytes
            weights.load_head = partial(_load_head, path, companions, chosen.precision, device, room, make_room)
        weights.to_device()
    _loaded[resolved] = _loaded[(*identity, precision)] = weights
    return weights


def _holds_head(source: ModelSource) -> bool:
    with source.head() as tensors:
        return bool(tensors)


def _load_head(
    path: Path,
    companions: Companions,
    precision: str,
    device: torch.device,
    room: int,
    make_room: Callable[[int], None] | None,
) -> Weights:
    source = HeadSource(open_source(path, companions))
    chosen = plan_for(source.architecture, precision if precision in PRECISIONS else "int8", device, _ANY_SIZE)
    if chosen.nbytes > room:
        raise FoveaError("It does not fit beside the model.")
    if make_room and device.type != "cpu":
        make_room(chosen.needs)
    model, _ = _load_model(source, chosen, device, lambda: None)
    source.add_entrance(model)
    return Weights(model, None, name="The multi-token head", precision=chosen.precision, device=device)


@torch.inference_mode(False)  # so that the weights can be used and moved in any mode
@torch.no_grad()
def _load_model(
    source: ModelSource, chosen: Plan, device: torch.device, watch: Callable[[], None]
) -> tuple[Any, list[str]]:
    architecture, folder = chosen.architecture, source.path
    options = {
        "dtype": chosen.dtype,
        "generation_config": source.generation_config(),
        # config.json may name kernels to fetch, and newer transformers fetch some by default.
        "attn_implementation": None,
        "experts_implementation": None,
        "use_kernels": False,
        "trust_remote_code": False,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # reported below
    }
    try:
        # transformers draws random values for whatever it does not find in the checkpoint.
        with torch.random.fork_rng(devices=[]):
            if architecture.library_format:
                model, account = _through_library(folder, chosen, device, options)
            else:
                with source.tensors() as tensors:
                    model, account = stream_model(chosen, tensors, device, watch, options)
    except FoveaError:
        raise
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise FoveaError(
                f"The checkpoint in {folder} cannot be loaded ({error}). Check that it is whole."
            ) from error
        model = None  # raised below, once the traceback has let go of the half-loaded model
    if model is None:
        raise FoveaError(
            f"{describe(device).name} ran out of memory while loading {chosen.nbytes / 2**30:.1f} GiB of weights. "
            "Close other programs that use it, or choose a smaller precision or model."
        )
    if lacking := sorted({*account["missing_keys"], *(key for key, *_ in account["mismatched_keys"])}):
        raise FoveaError(
            f"The checkpoint in {folder} lacks {len(lacking)} of the model's weights, or has them in another shape "
            f"({', '.join(lacking[:3])}). Download it again."
        )
    if chosen.encoder_dtype:
        _widen(model.get_submodule(architecture.family.overflows_in_fp16), chosen.encoder_dtype, chosen.dtype)
    notes = list(chosen.notes)
    if unused := sorted(account["unexpected_keys"]):
        notes.append(f"The model has no place for {len(unused)} of the checkpoint's tensors, such as {unused[0]}.")
    return model, notes


def _widen(encoder: torch.nn.Module, safe: torch.dtype, outside: torch.dtype) -> None:
    """transformers casts the pixels to the encoder's type. Its features are small again, and are cast back here."""
    for weight in encoder.parameters():
        if weight.dtype == outside:
            weight.data = weight.data.to(safe)

    def narrow(_: Any, __: Any, output: Any) -> None:
        output.pooler_output = output.pooler_output.to(outside)

    encoder.register_forward_hook(narrow)


def _through_library(folder: Path, chosen: Plan, device: torch.device, options: dict[str, Any]) -> Any:
    try:
        model, account = chosen.architecture.model_class.from_pretrained(
            folder,
            config=chosen.architecture.config,
            device_map={"": device},
            use_safetensors=True,
            local_files_only=True,
            **options,
        )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise FoveaError(
            f"transformers cannot load this {chosen.precision} checkpoint ({type(error).__name__}: {error}). "
            "Choose the original model, and set precision to int8 or int4."
        ) from error
    # transformers 5.17 leaves the tensors that it renames or unpacks in the type that they were stored in.
    for weight in model.parameters():
        if type(weight) is torch.nn.Parameter and weight.dtype in (torch.float16, torch.bfloat16):
            weight.data = weight.data.to(model.config.dtype)
    return model, account
