"""What Fovea takes from ComfyUI outside comfy_api. Only versions.py, which must load on any ComfyUI, takes more."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy import model_management
from comfy.cli_args import args
from comfy.model_patcher import ModelPatcher as ModelPatcher
from comfy.utils import ProgressBar as ProgressBar  # comfy_api's set_progress sends API clients no "progress" event
from server import PromptServer as PromptServer


def register_folders() -> None:
    folder_paths.add_model_folder_path("LLM", os.path.join(folder_paths.models_dir, "LLM"))
    with suppress(OSError):  # on a read-only install, the built-in presets still work
        preset_folder().mkdir(parents=True, exist_ok=True)


def model_roots() -> list[Path]:
    """Downloads go into the first."""
    return [Path(root) for root in folder_paths.get_folder_paths("LLM")]


def encoder_roots() -> list[Path]:
    return [Path(root) for root in folder_paths.get_folder_paths("text_encoders")]


def comfyui_folder() -> Path:
    """Where its code is, which --base-directory does not move."""
    return Path(folder_paths.__file__).parent


def files_of(clip: Any) -> list[Path]:
    """What a CLIP was read from, as ComfyUI keeps it for making copies. A checkpoint's is one string."""
    _, (paths, *_), *_ = getattr(clip.patcher, "cached_patcher_init", None) or (None, [[]])
    return [Path(paths)] if isinstance(paths, str) else [Path(path) for path in paths]


def is_patched(clip: Any) -> bool:
    return bool(clip.patcher.patches)


def preset_folder() -> Path:
    return Path(folder_paths.get_user_directory(), "fovea", "presets")


def dataset_roots() -> list[Path]:
    own = folder_paths.get_input_directory(), folder_paths.get_output_directory()
    return [Path(os.path.abspath(root)) for root in (*own, *folder_paths.get_folder_paths("datasets"))]


def extra_paths_file() -> Path:
    """ComfyUI reads it from beside its main.py, whatever --base-directory says."""
    return Path(folder_paths.__file__).resolve().with_name("extra_model_paths.yaml")


def watch_for_cancel(*_: object) -> None:
    model_management.throw_exception_if_processing_interrupted()


def default_device() -> torch.device:
    return model_management.get_torch_device()


def reserved_bytes() -> int:
    """What --reserve-vram, or its default, keeps for the desktop and other programs."""
    return int(model_management.extra_reserved_memory())


def allows_graphs() -> bool:
    return not getattr(args, "disable_cuda_graphs", False)  # ComfyUI 0.30.0 has no such flag


def capacity(device: torch.device) -> int | None:
    """The bytes that a model could have once ComfyUI has evicted everything else, less what --reserve-vram keeps."""
    if device.type not in ("cuda", "xpu"):
        return None
    from ..engine.loading.devices import capacity_of

    # Dynamic VRAM holds its models outside torch's allocator, where they look like another program's.
    paged = [model for model in model_management.loaded_models() if model is not None and model.is_dynamic()]
    room = capacity_of(device) + sum(model.loaded_size() for model in paged if model.load_device == device)
    return int(room - reserved_bytes())


def make_room(device: torch.device, size: int) -> None:
    model_management.free_memory(size + reserved_bytes(), device)


def load_whole(patchers: list[Any], room_beside: int = 0) -> None:
    model_management.load_models_gpu(patchers, memory_required=room_beside, force_full_load=True)
