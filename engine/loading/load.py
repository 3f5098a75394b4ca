"""A folder in, `Weights` out. Only safetensors are read, and no code is fetched or run."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
import transformers

from ...errors import FoveaError
from ...kernels.profiles.gpu import describe
from ...patches.vision.forwards import QWEN_FAMILIES
from ..hub.model_folders import stamp
from .checkpoint import lazy_state, weight_files
from .precision import Plan, plan
from .streaming import stream_model
from .weights import Weights, tokenizer_of

# ComfyUI builds a loader's new output while the old one is alive, so the two must share their weights.
_loaded: WeakValueDictionary[Hashable, Weights] = WeakValueDictionary()


def load_weights(
    folder: Path,
    *,
    name: str,
    precision: str = "auto",
    device: torch.device,
    capacity: int | None = None,
    make_room: Callable[[int], None] | None = None,
    watch: Callable[[], None] | None = None,
) -> Weights:
    """Load onto the device, or return the weights that are already loaded, wherever they are now.

    `make_room(bytes)` is called before any VRAM is used, and `watch()` before each tensor; it may raise to cancel.
    """
    identity = (folder.resolve(), stamp(folder), device)
    if weights := _loaded.get((*identity, precision)):
        return weights
    chosen = plan(folder, precision, device, capacity)
    resolved = (*identity, chosen.precision, chosen.dtype)
    weights = _loaded.get(resolved)
    if weights is None:
        weight_files(folder)  # a partial download is refused before anything is evicted for it
        processor = _load_processor(folder, chosen)
        if make_room and device.type != "cpu":
            make_room(chosen.needs)
        model, notes = _load_model(folder, chosen, device, watch or (lambda: None))
        weights = Weights(model, processor, name=name, precision=chosen.precision, device=device, notes=notes)
        weights.to_device()
    _loaded[resolved] = _loaded[(*identity, precision)] = weights
    return weights


def _load_processor(folder: Path, chosen: Plan) -> Any:
    loader: Any = transformers.AutoTokenizer if chosen.architecture.text_only else transformers.AutoProcessor
    try:
        processor = loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except ImportError as error:
        raise FoveaError(f"This model's processor needs a package that is not installed: {error}") from error
    except Exception as error:
        raise FoveaError(
            f"The tokenizer or processor in {folder} cannot be loaded ({type(error).__name__}: {error}). "
            "Copy its files from the original model, or download it again."
        ) from error
    # Without their files, transformers makes a tokenizer with no vocabulary, or leaves the images' part out.
    tokenizer = tokenizer_of(processor)
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise FoveaError(
            f"{folder} lacks its tokenizer files. Copy them from the original model, or download it again."
        )
    if not (chosen.architecture.text_only or hasattr(processor, "image_processor")):
        raise FoveaError(
            f"transformers finds no processor for both images and text in {folder}. If its processor files are "
            "missing, copy them from the original model. Otherwise this model takes no prompt: choose another."
        )
    if stranger := _of_another_model(processor, chosen.architecture.config):
        raise FoveaError(
            f"The {stranger} files in {folder} belong to another model. Copy them from the one that it was made from."
        )
    return processor


def _of_another_model(processor: Any, config: Any) -> str | None:
    """The Qwen-VL generations' files load for each other, and then fail in the middle of a run."""
    if config.model_type not in QWEN_FAMILIES:
        return None
    if getattr(processor.image_processor, "patch_size", None) != config.vision_config.patch_size:
        return "processor"
    return "tokenizer" if processor.image_token_id != config.image_token_id else None


def _generation_config(folder: Path, chosen: Plan) -> Any:
    if not (folder / "generation_config.json").is_file():
        return transformers.GenerationConfig.from_model_config(chosen.architecture.config)
    try:
        return transformers.GenerationConfig.from_pretrained(folder, local_files_only=True)
    except (OSError, ValueError, TypeError) as error:
        raise FoveaError(f"generation_config.json in {folder} is not valid ({error}). Download it again.") from error


@torch.inference_mode(False)  # so that the weights can be used and moved in any mode
@torch.no_grad()
def _load_model(folder: Path, chosen: Plan, device: torch.device, watch: Callable[[], None]) -> tuple[Any, list[str]]:
    architecture = chosen.architecture
    options = {
        "dtype": chosen.dtype,
        "generation_config": _generation_config(folder, chosen),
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
                with lazy_state(folder, architecture.fp8_block, chosen.dtype, watch) as state:
                    model, account = stream_model(chosen, state, device, options)
    except torch.OutOfMemoryError:
        model = None  # raised below, once the traceback has let go of the half-loaded model
    except FoveaError:
        raise
    except RuntimeError as error:
        raise FoveaError(
            f"The checkpoint in {folder} cannot be loaded ({error}). Check that it is whole, and that memory is free."
        ) from error
    if model is None:
        raise FoveaError(
            f"{describe(device).name} ran out of memory while loading {chosen.nbytes / 2**30:.1f} GiB of weights. "
            "Close other programs that use it, or choose a smaller precision or model."
        )
    if lacking := sorted({*account["missing_keys"], *(key for key, *_ in account["mismatched_keys"])}):
        raise FoveaError(
            f"The checkpoint in {folder} lacks {len(lacking)} of the model's weights, or has them in another shape "
            f"({', '.join(lacking[:3])}). Download it again; a LoRA must be merged into its model first."
        )
    notes = list(chosen.notes)
    if unused := sorted(account["unexpected_keys"]):
        notes.append(f"The model has no place for {len(unused)} of the checkpoint's tensors, such as {unused[0]}.")
    return model, notes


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
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise FoveaError(
            f"transformers cannot load this {chosen.precision} checkpoint ({type(error).__name__}: {error}). "
            "Choose the original model, and set precision to int8 or int4."
        ) from error
    # transformers 5.17 leaves the tensors that it renames or unpacks in the type that they were stored in.
    for weight in model.parameters():
        if type(weight) is torch.nn.Parameter and weight.dtype in (torch.float16, torch.bfloat16):
            weight.data = weight.data.to(model.config.dtype)
    return model, account
